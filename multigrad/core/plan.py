"""What all calls of an op with one kind of input have in common, worked out at the first.

Plans are kept for as long as the op, so they hold shapes and positions, never tensors or options.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from multigrad.core import guards, nests
from multigrad.core.contract import Tensor
from multigrad.core.declaration import Declaration
from multigrad.core.gradients import Spec, check_gradients, has_unknown, input_paths
from multigrad.core.options import check_options, fingerprint
from multigrad.core.tensors import are_tensors, form_of, is_float

# For generated backwards: the built-in values, under names that no user's name can hide.
OUTPUT, NEEDS = "<output>", "<needs>"
_DISCRETE = ("int", "uint", "bool")
_MOST_KEPT = 1024


def plan_for(constants: Sequence[Any], inputs: Sequence[Tensor]) -> "Plan":
    """`constants` are the declaration, the inputs' structure, and the options' structure and leaves."""
    declaration, structure, option_structure, *option_leaves = constants
    key = (structure, *map(form_of, inputs))
    if option_structure:
        key += (option_structure, *map(fingerprint, option_leaves))
    if (plan := _find(declaration.plans, key)) is None:
        check_options(declaration.label, nests.unflatten(option_structure, option_leaves) or {})
        plan = _keep(declaration.plans, key, Plan(declaration, structure, inputs))
    return plan


class Plan:
    def __init__(
        self, declaration: Declaration, structure: nests.Structure, inputs: Sequence[Tensor]
    ) -> None:
        self.declaration, self.structure = declaration, structure
        self.inputs = [Spec.of(x) for x in inputs]
        guards.refuse_complex(declaration, self.inputs, input_paths(declaration, structure))
        self.is_flat = structure == declaration.flat_structure
        self.forward_is_checked = self.backward_is_checked = self.is_rehearsed = False
        self._layouts: dict[Hashable, Layout] = {}
        is_plain = all(is_float(x.dtype) and not has_unknown(x.shape) for x in self.inputs)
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

        `saved` is the structure of the saved values that are wanted, and which leaves are tensors.
        """
        key = (output, saved, *map(form_of, results))
        layout = _find(self._layouts, key)
        return layout or _keep(
            self._layouts, key, Layout(self, output, saved[0], saved[1], results)
        )


class Layout:
    """Where the backward's arguments come from.

    Positions count through the inputs and then the results. `kept` lists those that the backward
    needs. Each of `sources` spells one argument from a pool: what was kept, then the saved values
    that are not tensors.
    """

    def __init__(
        self,
        plan: Plan,
        output_structure: nests.Structure,
        saved_structure: nests.Structure,
        is_tensor: Sequence[bool],
        results: Sequence[Tensor],
    ) -> None:
        declaration = plan.declaration
        self.output_structure, self.output_count = output_structure, nests.size(output_structure)
        specs = [Spec.of(y) for y in results]
        self.outputs, saved = specs[: self.output_count], specs[self.output_count :]
        guards.refuse_complex(declaration, self.outputs, nests.paths(output_structure, "output"))
        self.open_axes = [
            (position, axis)
            for position, spec in enumerate([*plan.inputs, *self.outputs])
            for axis, size in enumerate(spec.shape)
            if size is None
        ]

        count = len(plan.inputs)
        first_saved, end = count + self.output_count, count + len(specs)
        tensors, others = iter(range(first_saved, end)), iter(range(end, end + len(is_tensor)))
        saved_positions = [next(tensors if flag else others) for flag in is_tensor]
        # From the weakest name to the strongest. The user's own hide the built-in ones.
        output = nests.unflatten(output_structure, range(count, first_saved))
        places = {"output": output, OUTPUT: output}
        places = {name: each for name, each in places.items() if name not in declaration.options}
        places.update(
            zip(declaration.inputs, nests.unflatten(plan.structure, range(count)), strict=True)
        )
        places.update(nests.unflatten(saved_structure, saved_positions) or {})
        wanted = {
            name: nests.flatten(places[name]) for name in declaration.wanted if name in places
        }

        # A higher derivative through a saved float runs the forward again, on all the inputs.
        may_rerun = any(not spec.dtype.startswith(_DISCRETE) for spec in saved)
        used = {position for positions, _ in wanted.values() for position in positions}
        if may_rerun:
            used.update(range(count))
        self.kept = sorted(each for each in used if each < end)
        pool = {
            each: index
            for index, each in enumerate([*self.kept, *range(end, end + len(is_tensor))])
        }
        self.sources = [
            (name, structure, [pool[position] for position in positions])
            for name, (positions, structure) in wanted.items()
        ]
        rest = [name for name in declaration.wanted if name not in places]
        self.wanted_options = [name for name in rest if name in declaration.options]
        self.names_of_needs = {"needs", NEEDS}.intersection(rest).difference(declaration.options)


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
