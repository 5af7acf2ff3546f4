"""Plans: what all calls of an op on one kind of input share, prepared once at the first such call.

A call makes a key, looks its plan up, and runs it. The plan builds the plain `Rule`, and passes it through
its wrappers: functions from a rule to a rule. A plain call that has passed its checks has none.

Whatever a plan depends on must be in the key, or a later call gets a wrong answer without a word. So the
engine's own settings, such as the device and autocast, are left to the plugin, which reads them each time.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import thread
from multigrad.base.stateless_trainer import refill_variables
from multigrad.core.call import Call, InputForm
from multigrad.core.checks import PLAIN, check_options, checking
from multigrad.core.declaration import BACKWARD, Declaration, Linearity
from multigrad.core.forward_mode import before_forward_mode, to_be_transposed
from multigrad.core.gradients import check_gradients
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Rule, Tensors
from multigrad.engine.rules import apply_to_each_row
from multigrad.engine.tensors import is_differentiable

Options = Mapping[str, Any]
_NO_OPTIONS: Options = {}
_UNHASHABLE: Any = []


def run_op(constants: Sequence[Any], inputs: Tensors) -> Any:
    """Applies an op to flat tensors.

    `constants` hold the rest of the call, flat so that a compiler can keep them: the declaration, the
    inputs' structure, and the options' structure and leaves.
    """
    declaration, structure, option_structure = constants[:3]
    mode, options = thread.mode, _NO_OPTIONS
    key: tuple[Any, ...]
    key = structure, is_building(), not mode.forward_mode_errors, mode.row_marker is None
    for x in inputs:
        key += x.shape, x.dtype
    if option_structure:
        options = nests.unflatten(option_structure, constants[3:])
        key += (option_structure, *map(_fingerprint, constants[3:]))
    try:
        if (plan := declaration.plans.find(key)) is None:
            plan = declaration.plans.keep(key, _prepare(declaration, structure, inputs, options))
            plan.watchers = _forget_with_options(declaration.plans, key)
        return plan.run(inputs, options)
    except BaseException:
        refill_variables()
        raise


def _prepare(
    op: Declaration, structure: nests.Structure, inputs: Tensors, options: Options
) -> "Plan | _DirectPlan":
    check_options(op.label, options)
    # Forward mode and Keras's shape inference get the op's own code.
    if op.kernels and not is_building() and not thread.mode.forward_mode_errors:
        op = op.kernels.choose(op, nests.unflatten(structure, inputs), options)
    return _DirectPlan(op, structure) if op.is_direct else Plan(op, structure, inputs)


class _DirectPlan:
    """The plan for a forward that the engine differentiates itself, with no rule."""

    watchers: list["weakref.ref[Any]"]  # As for `Plan`.

    def __init__(self, declaration: Declaration, structure: nests.Structure) -> None:
        self.forward, self.structure = declaration.forward, structure

    def run(self, inputs: Tensors, options: Options) -> Any:
        return self.forward(*nests.unflatten(self.structure, inputs), **options)


class Plan:
    """How to run an op on one kind of input.

    A plan lives as long as its op, so it holds no tensors and no options.
    """

    watchers: list["weakref.ref[Any]"]  # Their callbacks remove the plan when an option dies.

    def __init__(
        self, declaration: Declaration, structure: nests.Structure, inputs: Tensors
    ) -> None:
        self.declaration = declaration
        self.form = InputForm(declaration, structure, inputs, to_be_transposed)
        self.apply: Callable[[Rule, Tensors], Tensors] = plugin().custom_vjp
        self.wrappers: tuple[Callable[[Rule, Call], Rule], ...] = (self._checking,)
        if thread.mode.forward_mode_errors:
            self.wrappers += (before_forward_mode,)
        if thread.mode.row_marker is not None:
            self.apply = functools.partial(
                apply_to_each_row, is_linear=declaration.linearity is Linearity.LINEAR
            )
        self.needs_rehearsal = is_building() and BACKWARD in declaration.rules

    def run(self, inputs: Tensors, options: Options) -> Any:
        rule: Rule
        rule = call = Call(self.form, options)
        for wrap in self.wrappers:
            rule = wrap(rule, call)
        results = self.apply(rule, inputs)
        if self.needs_rehearsal and not thread.mode.is_probing:
            self._rehearse(call, inputs, results)
        if (structure := call.layout.output_structure) is nests.LEAF:
            return results[0]
        return nests.unflatten(structure, results[: call.layout.output_count])

    def _checking(self, rule: Rule, call: Call) -> Rule:
        return checking(rule, self.declaration, self._stop_checking)

    def _stop_checking(self) -> None:
        self.wrappers = tuple(each for each in self.wrappers if each != self._checking)

    def _rehearse(self, call: Call, inputs: Tensors, results: Tensors) -> None:
        """Runs the backward on placeholders, so that its mistakes show when a model is built."""
        needs = [is_differentiable(spec.dtype) for spec in self.form.specs]
        residuals, outputs = call.residuals(inputs, results), results[: call.layout.output_count]
        arguments = call.layout.arguments[BACKWARD]
        dy = nests.unflatten(call.layout.output_structure, outputs)
        # As a probe, so that a backward that calls its own op starts no other rehearsal.
        probing = thread.mode._replace(is_probing=True)
        try:
            known = call.named_by(arguments, residuals, needs)
            returned = [probing.run(arguments.function, dy, **known)] if any(needs) else []
        except RefusedValue:
            raise
        except Exception:  # The backward may need real values. A true fault shows when it runs.
            returned = []
        for gradients in returned:
            check_gradients(
                gradients, self.declaration, self.form.structure, *call.specs(residuals)
            )
        self.needs_rehearsal = False


def _fingerprint(value: Any) -> Any:
    """Identifies one leaf of an option without keeping it, or a model behind it, alive."""
    if isinstance(value, PLAIN):
        return type(value), value
    if isinstance(value, np.ndarray | np.generic):  # A kernel's `when` sees its values.
        return type(value), value.shape, value.dtype, hash(value.tobytes())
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


def _forget_with_options(plans: Any, key: Any) -> list["weakref.ref[Any]"]:
    """Returns weak references that drop the plan when one of its options dies.

    An option made anew for each call, such as a lambda, would otherwise leave a plan behind each time.
    """
    options = [each() for each in nests.flatten(key)[0] if isinstance(each, weakref.ref)]
    is_kept = plans.find(key) is not None
    return [weakref.ref(each, lambda _: plans.pop(key, None)) for each in options if is_kept]
