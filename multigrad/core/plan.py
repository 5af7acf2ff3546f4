"""The plan: all that calls of one kind have in common, prepared at the first and then only run.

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
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import changed, thread
from multigrad.base.stateless_trainer import refill_variables
from multigrad.core.call import Call, InputForm
from multigrad.core.checks import PLAIN, check_options, checking
from multigrad.core.declaration import BACKWARD, Declaration, Linearity
from multigrad.core.forward_mode import before_forward_mode, to_be_transposed
from multigrad.core.gradients import check_gradients
from multigrad.core.linearity import linearity_of
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Backward, Rule, Tensor, Tensors
from multigrad.engine.rules import ignoring_last
from multigrad.engine.tensors import dtype_of, is_differentiable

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
    """For a forward that the engine differentiates itself, with no rule."""

    def __init__(self, declaration: Declaration, structure: nests.Structure) -> None:
        self.forward, self.structure = declaration.forward, structure

    def run(self, inputs: Tensors, options: Options) -> Any:
        return self.forward(*nests.unflatten(self.structure, inputs), **options)


class Plan:
    """Kept for as long as the op, so it holds no tensors and no options."""

    watchers: list["weakref.ref[Any]"]  # They remove the plan when an option dies.

    def __init__(
        self, declaration: Declaration, structure: nests.Structure, inputs: Tensors
    ) -> None:
        self.declaration, self.form = declaration, InputForm(declaration, structure, inputs)
        self.form.in_forward_mode = self._in_forward_mode
        self.linearity = declaration.linearity  # Of the backward. `None` until it has been probed.
        self.apply: Callable[[Rule, Tensors], Tensors] = plugin().custom_vjp
        self.wrappers: tuple[Callable[[Rule, Call], Rule], ...] = (self._checking,)
        if thread.mode.forward_mode_errors:
            self.wrappers += (self._before_forward_mode,)
        if thread.mode.row_marker is not None:
            self.apply = functools.partial(_apply_to_each_row, self.linearity)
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

    def _in_forward_mode(self, call: Call) -> Backward:
        return to_be_transposed(call, functools.partial(self._find_linearity, call.options))

    def _checking(self, rule: Rule, call: Call) -> Rule:
        return checking(rule, self.declaration, self._stop_checking)

    def _stop_checking(self) -> None:
        self.wrappers = tuple(each for each in self.wrappers if each != self._checking)

    def _before_forward_mode(self, rule: Rule, call: Call) -> Rule:
        linearity = functools.partial(self._find_linearity, call.options)
        return before_forward_mode(rule, call, linearity)

    def _find_linearity(self, options: Options) -> Linearity:
        if self.linearity is None and not is_building():
            op = self.declaration.portable() if self.declaration.kernels else self.declaration
            constants = op, self.form.structure, *op.flat_options(options)
            self.linearity = linearity_of(
                lambda xs: nests.flatten(run_op(constants, xs))[0], self.form.specs
            )
        return self.linearity or Linearity.LINEAR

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


def _apply_to_each_row(linearity: Linearity | None, rule: Rule, inputs: Tensors) -> Tensors:
    """Makes an op under `vmap` run its backward once per row, as it would in a loop.

    An engine keeps a result that doesn't depend on the row as one shared value, and sums the rows'
    cotangents before the backward sees them. That is the same only if the backward is linear. So any
    other op also gets the row's marker, on which all its results then depend.
    """

    def tied_to_row(inputs: Tensors) -> list[Tensor]:
        results = rule.forward(inputs[:-1])
        return [
            ops.where(inputs[-1], y, y) if is_differentiable(dtype_of(y)) else y for y in results
        ]

    marker = thread.mode.row_marker
    with changed(row_marker=None):
        if linearity is Linearity.LINEAR:
            return plugin().custom_vjp(rule, inputs)
        return plugin().custom_vjp(ignoring_last(rule, 1, tied_to_row), [*inputs, marker])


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
    """An option made anew for each call, such as a lambda, would otherwise leave a plan each time."""
    options = [each() for each in nests.flatten(key)[0] if isinstance(each, weakref.ref)]
    is_kept = plans.find(key) is not None
    return [weakref.ref(each, lambda _: plans.pop(key, None)) for each in options if is_kept]
