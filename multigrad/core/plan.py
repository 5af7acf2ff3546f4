"""What all calls of an op with one kind of input have in common, worked out at the first.

Plans are kept for as long as the op, so they hold shapes and positions, never tensors or options.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from multigrad.base import nests
from multigrad.core import guards
from multigrad.core.declaration import Declaration, DeclaredRule, Linearity
from multigrad.core.gradients import check_gradients, input_paths
from multigrad.core.guards import check_options
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    Spec,
    are_tensors,
    form_of,
    has_unknown,
    is_differentiable,
    warn_if_float64_is_narrowed,
)

# A host op's own backward asks for the built-in values by these names, which no user's can hide.
OUTPUT, NEEDS = "<output>", "<needs>"
_DISCRETE = ("int", "uint", "bool")
_MOST_KEPT = 1024
_UNHASHABLE: Any = []


def plan_for(constants: Sequence[Any], inputs: Sequence[Tensor]) -> "Plan":
    """`constants` are the declaration, the inputs' structure, and the options' structure and leaves."""
    declaration, structure, option_structure, *option_leaves = constants
    key = (structure, *map(form_of, inputs))
    if option_structure:
        key += (option_structure, *map(_fingerprint, option_leaves))
    if (plan := _find(declaration.plans, key)) is None:
        check_options(declaration.label, nests.unflatten(option_structure, option_leaves) or {})
        plan = _keep(declaration.plans, key, Plan(declaration, structure, inputs))
        plan.watchers = _forget_with_options(declaration.plans, key)
    return plan


class Plan:
    """The inputs' form, and which of the one-time checks have been made for it."""

    def __init__(
        self, declaration: Declaration, structure: nests.Structure, inputs: Sequence[Tensor]
    ) -> None:
        self.declaration, self.structure = declaration, structure
        self.inputs = [Spec.of(x) for x in inputs]
        warn_if_float64_is_narrowed()
        guards.check_complex(declaration, self.inputs, input_paths(declaration, structure))
        self.is_flat = structure == declaration.flat_structure
        self.forward_is_checked = self.is_rehearsed = False
        self.checked_rules: set[str] = set()
        self.chosen: Declaration | None = None  # A kernel's or the op's own, if it has kernels.
        self.linearity: Linearity | None = None  # Of the backward, once it has been probed.
        self.watchers: list[weakref.ref[Any]] = []  # They remove the plan when an option dies.
        self._layouts: dict[Hashable, Layout] = {}
        is_plain = all(is_differentiable(x.dtype) and not has_unknown(x.shape) for x in self.inputs)
        # A backward that returns tensors of these forms leaves nothing to check or convert.
        self._exact = list(map(form_of, inputs)) if self.is_flat and is_plain else None

    def gradients_from(
        self, returned: Any, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> list[Tensor | None]:
        """One gradient per input leaf, from what the backward returned."""
        flat = [returned] if len(self.declaration.inputs) == 1 else returned
        is_dense = isinstance(flat, (list, tuple)) and are_tensors(flat)
        if is_dense and list(map(form_of, flat)) == self._exact:
            return list(flat)
        return check_gradients(returned, self.declaration, self.structure, inputs, outputs)

    def layout_for(
        self, output: nests.Structure, saved: Any, results: Sequence[Tensor]
    ) -> "Layout":
        """Eager code can return another form for other values, so a plan may have several.

        `saved` is the structure of the saved values that are wanted, which leaves are tensors, and
        whether another leaf might hold some.
        """
        key = (output, saved, *map(form_of, results))
        layout = _find(self._layouts, key)
        return layout or _keep(
            self._layouts, key, Layout(self, output, saved[0], saved[1], saved[2], results)
        )


class Layout:
    """The form of a call's results, and where each value that a rule may name is found.

    Positions count through the inputs, the outputs, the saved tensors, and then the saved values
    that are not tensors.
    """

    def __init__(
        self,
        plan: Plan,
        output_structure: nests.Structure,
        saved_structure: nests.Structure,
        is_tensor: Sequence[bool],
        hides_tensors: bool,
        results: Sequence[Tensor],
    ) -> None:
        declaration = plan.declaration
        self.hides_tensors = hides_tensors
        self.output_structure, self.output_count = output_structure, nests.size(output_structure)
        specs = [Spec.of(y) for y in results]
        self.outputs, saved = specs[: self.output_count], specs[self.output_count :]
        guards.check_complex(declaration, self.outputs, nests.paths(output_structure, "output"))
        # The (position, axis) of each size that is known only at run time.
        self.open_axes = [
            (position, axis)
            for position, spec in enumerate([*plan.inputs, *self.outputs])
            for axis, size in enumerate(spec.shape)
            if size is None
        ]

        inputs = range(len(plan.inputs))
        outputs = range(inputs.stop, inputs.stop + self.output_count)
        saved_tensors = range(outputs.stop, outputs.stop + len(saved))
        constants = range(saved_tensors.stop, saved_tensors.stop + is_tensor.count(False))
        following = {True: iter(saved_tensors), False: iter(constants)}
        saved_positions = [next(following[flag]) for flag in is_tensor]

        # A later entry hides an earlier one, so the user's own names hide the built-in ones.
        output = nests.unflatten(output_structure, outputs)
        places = {name: output for name in ("output", OUTPUT) if name not in declaration.options}
        places.update(zip(declaration.inputs, nests.unflatten(plan.structure, inputs), strict=True))
        places.update(nests.unflatten(saved_structure, saved_positions) or {})

        # A higher derivative through a saved float runs the forward again, on all the inputs.
        may_rerun = hides_tensors or any(not spec.dtype.startswith(_DISCRETE) for spec in saved)
        named = nests.flatten([places[name] for name in declaration.wanted if name in places])[0]
        # The positions of the tensors to keep for the rules, in order.
        self.kept = sorted({*named, *(inputs if may_rerun else ())}.difference(constants))
        self.arguments = {
            kind: Arguments(declaration, rule, places, [*self.kept, *constants])
            for kind, rule in declaration.rules.items()
        }


class Arguments:
    """How to fill the names that one rule asks for.

    Attributes:
        names_of_needs: The names under which it asks which inputs need a gradient.
    """

    def __init__(
        self,
        declaration: Declaration,
        rule: DeclaredRule,
        places: Mapping[str, Any],
        available: Sequence[int],
    ) -> None:
        """`places` maps each name to its nest of positions. `fill` gets the values at `available`."""
        self.function = rule.function
        found = {name: nests.flatten(places[name]) for name in rule.wanted if name in places}
        index_of = {position: index for index, position in enumerate(available)}
        self._sources = [
            (name, structure, [index_of[position] for position in positions])
            for name, (positions, structure) in found.items()
        ]
        rest = [name for name in rule.wanted if name not in places]
        self._options = [name for name in rest if name in declaration.options]
        self.names_of_needs = {"needs", NEEDS}.intersection(rest).difference(declaration.options)

    def fill(self, values: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """`values` are the kept tensors, and then the saved values that are not tensors."""
        known = {}
        for name, structure, indices in self._sources:
            if structure == nests.LEAF:
                known[name] = values[indices[0]]
            else:
                known[name] = nests.unflatten(structure, [values[index] for index in indices])
        for name in self._options:
            known[name] = options[name]
        return known


def _find(cache: dict[Hashable, Any], key: Hashable) -> Any:
    try:
        return cache.get(key)
    except TypeError:  # A compiler's symbolic sizes may have no hash.
        return None


def _keep(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    try:
        return cache.setdefault(key, value)
    except TypeError:
        return value


def _fingerprint(value: Any) -> Hashable:
    """Identifies one leaf of an option without keeping it, or a model behind it, alive."""
    if isinstance(value, guards.PLAIN):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):  # Its values change neither what is kept nor what is checked.
        return value.shape, value.dtype
    if isinstance(value, types.MethodType):  # Like a partial, it is a new object at each mention.
        return _fingerprint(value.__self__), _fingerprint(value.__func__)
    if isinstance(value, functools.partial):
        leaves, structure = nests.flatten([value.func, value.args, value.keywords])
        return structure, *map(_fingerprint, leaves)
    with contextlib.suppress(TypeError):
        reference = weakref.ref(value)
        hash(reference)
        return reference
    return _UNHASHABLE  # No plan is kept, so such a call is checked every time.


def _forget_with_options(plans: dict[Hashable, Any], key: Any) -> list["weakref.ref[Any]"]:
    """An option made anew for each call, such as a lambda, would otherwise leave a plan each time."""
    options = [each() for each in nests.flatten(key)[0] if isinstance(each, weakref.ref)]
    is_kept = _find(plans, key) is not None
    return [weakref.ref(each, lambda _: plans.pop(key, None)) for each in options if is_kept]
