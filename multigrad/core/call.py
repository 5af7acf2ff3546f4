"""One call of an op, as the flat `Rule` that a plugin compiles.

Saved values are extra results of the rule. They get a cotangent only in a higher derivative, and
then it is pulled back through a second run of the forward. So a first derivative never records the
forward, and all engines agree on higher ones.

A lone tensor skips the code for nests, which would add 3% to a small eager call.
"""

import contextlib
import contextvars
import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.flags import in_new_thread, setting
from multigrad.base.keras_internals import is_building
from multigrad.core import guards
from multigrad.core.declaration import BACKWARD, JVP, RULE_NAMES, Linearity, Saved
from multigrad.core.function_rule import engine_jvp_refusal, gradients_of
from multigrad.core.guards import check_options
from multigrad.core.linearity import probe, require_transpose
from multigrad.core.modes import TRANSPOSING, Pull, current_pull, obstacles, pulling, row_marker
from multigrad.core.plan import Arguments, Layout, plan_for
from multigrad.core.rows import apply_to_each_row
from multigrad.core.tangents import check_tangents, transposed
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    Spec,
    as_tensors,
    is_differentiable,
    is_tensor,
)
from multigrad.variables.scope import VariableScope

# The results, their layout, and the saved values that are not tensors.
_Evaluation = tuple[list[Tensor], Layout, list[Any]]
_HOLD_NO_TENSORS = (numbers.Number, str, bytes, np.ndarray, np.generic, np.dtype, range, type)
_NOTHING_SAVED = (None, (), False)
_is_given = functools.partial(operator.is_not, None)
_rehearsing = contextvars.ContextVar("rehearsing", default=False)


def run_op(constants: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
    """Applies an op to flat tensors. `constants` hold the rest of the call, also flat."""
    if (declaration := constants[0]).kernels:
        constants = (declaration := declaration.kernels.choose(constants, inputs)), *constants[1:]
    if declaration.is_direct:
        options = nests.unflatten(constants[2], constants[3:]) or {}
        check_options(declaration.label, options)
        return declaration.forward(*nests.unflatten(constants[1], inputs), **options)
    call = Call(constants, inputs)
    if (marker := row_marker.get()) is None:
        results = plugin().custom_vjp(call, inputs)
    else:
        results = apply_to_each_row(call, inputs, marker, call.plan.declaration.linearity)
    # A backward may call its own op, so its trial run at build time must not start another.
    if not call.plan.is_rehearsed and is_building() and not _rehearsing.get():
        with setting(_rehearsing, True):
            call.rehearse_backward(inputs, results)
    return nests.unflatten(call.layout.output_structure, results[: call.output_count])


class Call:
    """Implements `Rule`. It outlives the forward pass, so it never holds tensors."""

    def __init__(self, constants: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        self.plan = plan = plan_for(constants, inputs)
        self.name, self.first_call = plan.declaration.name, not plan.forward_is_checked
        self.constants = constants
        self.options = nests.unflatten(constants[2], constants[3:]) if constants[2] else {}

    @property
    def output_count(self) -> int:
        return self.layout.output_count

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results, self.layout, constants = self._evaluate(inputs)
        self.saved_constants = [] if self.layout.hides_tensors else constants
        return results

    def _evaluate(
        self, inputs: Sequence[Tensor], forward: Callable[..., Any] | None = None
    ) -> _Evaluation:
        plan, declaration = self.plan, self.plan.declaration
        forward = forward or declaration.forward
        arguments = inputs if plan.is_flat else nests.unflatten(plan.structure, inputs)
        try:
            if not self.first_call:
                return self._split(forward(*arguments, **self.options), arguments)
            with self._watching() as scope:
                found = self._split(forward(*arguments, **self.options), arguments)
        except Exception as error:
            if declaration.forward_hint:
                add_hint(error, repr(self.name), declaration.forward_hint)
            raise
        guards.refuse_variables(declaration, scope, "forward")
        # Check again next time if the forward read a frozen variable, which may become trainable,
        # or if it ran on placeholders, which can't show a closure.
        plan.forward_is_checked = not scope.reads and not is_building()
        return found

    def _watching(self) -> contextlib.AbstractContextManager[Any]:
        scope = VariableScope()
        return scope if self.plan.declaration.watches_variables else contextlib.nullcontext(scope)

    def _split(self, returned: Any, arguments: Sequence[Any]) -> _Evaluation:
        declaration = self.plan.declaration
        saved: dict[str, Any] = {}
        if isinstance(returned, Saved):
            returned, saved = returned.output, returned.values
        if self.first_call:
            guards.check_rule_names(declaration, arguments, self.options, saved)
        if not saved and isinstance(returned, plugin().tensor_type):
            return [returned], self.plan.layout_for(nests.LEAF, _NOTHING_SAVED, [returned]), []
        leaves, output_structure = nests.flatten(returned)
        if not leaves:
            raise TypeError(
                f"{declaration.label} returned {returned!r}. Return a tensor or a nest."
            )
        results = as_tensors(leaves, lambda _: f"An output of op {self.name!r}")

        saved_form: Any = _NOTHING_SAVED
        constants = []
        if saved:
            named = {name: saved[name] for name in declaration.wanted if name in saved}
            leaves, structure = nests.flatten(named)
            is_result = tuple(map(is_tensor, leaves))
            for leaf, flag in zip(leaves, is_result, strict=True):
                if flag:
                    results.append(plugin().as_tensor(leaf))
                else:
                    constants.append(leaf)
            saved_form = structure, is_result, any(map(_may_hold_tensors, constants))
        return results, self.plan.layout_for(output_structure, saved_form, results), constants

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        values, layout = [*inputs, *results], self.layout
        kept = list(map(values.__getitem__, layout.kept))
        if layout.open_axes:
            kept += [ops.shape(values[position])[axis] for position, axis in layout.open_axes]
        return kept

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        count = self.output_count
        of_outputs, of_saved = cotangents[:count], cotangents[count:]
        gradients: list[Tensor | None] = [None] * len(needs)
        if any(map(_is_given, of_outputs)):
            pull = current_pull.get()
            if pull in TRANSPOSING:
                gradients = self._pull_to_be_transposed(residuals, of_outputs, needs)
            else:
                if pull is Pull.UNKNOWN and obstacles.get() and plugin().traces_backward_early():
                    self._note_early_backward()
                gradients = self._pull_through_rule(residuals, of_outputs, needs)
        if any(map(_is_given, of_saved)):
            extras = gradients_of(self._saved_values, residuals[: len(needs)], of_saved, needs)
            pairs = zip(gradients, extras, strict=True)
            gradients = [b if a is None else a if b is None else a + b for a, b in pairs]
        if all(needs):
            return gradients
        return [each if needed else None for each, needed in zip(gradients, needs, strict=True)]

    def _pull_through_rule(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        plan = self.plan
        inputs, outputs = self._specs(residuals)
        if BACKWARD in plan.checked_rules:
            returned = self._run_backward(residuals, cotangents, needs, outputs)
        else:
            with self._checking(BACKWARD):
                returned = self._run_backward(residuals, cotangents, needs, outputs)
        return plan.gradients_from(returned, inputs, outputs)

    @contextlib.contextmanager
    def _checking(self, kind: str) -> Iterator[None]:
        with self._watching() as scope:
            yield
        guards.refuse_variables(self.plan.declaration, scope, RULE_NAMES[kind])
        self.plan.checked_rules.add(kind)

    def _pull_to_be_transposed(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        declaration = self.plan.declaration
        if JVP in self.layout.arguments and not self._must_match_backward():
            pairs = zip(self._specs(residuals)[0], needs, strict=True)
            inputs = [spec if needed else None for spec, needed in pairs]
            return transposed(self, self._push_through_rule, residuals, cotangents, inputs)
        if BACKWARD in self.layout.arguments:
            require_transpose(declaration, self.linearity())
        with pulling(Pull.GRADIENT):  # Any gradients that the backward takes are its own.
            return self._pull_through_rule(residuals, cotangents, needs)

    def _must_match_backward(self) -> bool:
        """No jvp rule can agree with a backward that is not linear."""
        is_asked = (
            current_pull.get() is Pull.IN_PLACE_OF_REVERSE and BACKWARD in self.layout.arguments
        )
        return is_asked and self.linearity() is Linearity.NOT_LINEAR

    def _push_through_rule(
        self, residuals: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        plan, arguments = self.plan, self.layout.arguments[JVP]
        inputs, outputs = self._specs(residuals)
        dx = nests.unflatten(plan.structure, _dense(tangents, inputs))
        known = self._named_by(arguments, residuals, list(map(_is_given, tangents)))
        with contextlib.nullcontext() if JVP in plan.checked_rules else self._checking(JVP):
            returned = arguments.function(dx[0] if len(dx) == 1 else dx, **known)
        return check_tangents(returned, plan.declaration, self.layout.output_structure, outputs)

    def linearity(self) -> Linearity:
        plan = self.plan
        if plan.declaration.linearity is not None:
            return plan.declaration.linearity
        if plan.linearity is None and not is_building():
            op = plan.declaration
            constants = op.portable() if op.kernels else op, *self.constants[1:]
            plan.linearity = in_new_thread(
                probe, lambda xs: nests.flatten(run_op(constants, xs))[0], plan.inputs
            )
        return plan.linearity or Linearity.LINEAR

    def _note_early_backward(self) -> None:
        """Forward mode would meet this plain run of the backward, with no rule and no check."""
        if JVP in self.layout.arguments or self.linearity() in (
            Linearity.NOT_LINEAR,
            Linearity.OPAQUE,
        ):
            error = NotImplementedError(
                f"{self.plan.declaration.label} has a jvp rule, or needs one, and on this backend forward "
                "mode can't reach it inside a traced loop or branch. Call it outside, or use reverse mode."
            )
            for found in obstacles.get():
                found.append(error)

    def rehearse_backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Runs the backward on placeholders, so that its mistakes show when a model is built."""
        plan, declaration = self.plan, self.plan.declaration
        needs = [is_differentiable(spec.dtype) for spec in plan.inputs]
        if BACKWARD not in declaration.rules or not any(needs):
            return
        residuals, returned = self.residuals(inputs, results), None
        specs = self._specs(residuals)
        # Errors are ignored here: the backward may need real values. A true fault shows when it runs.
        with VariableScope() as scope, contextlib.suppress(Exception):
            returned = [
                self._run_backward(residuals, results[: self.output_count], needs, specs[1])
            ]
        guards.refuse_variables(declaration, scope, "backward")
        if returned:
            plan.gradients_from(returned[0], *specs)
        plan.is_rehearsed = True

    def _specs(self, residuals: Sequence[Tensor]) -> tuple[list[Spec], list[Spec]]:
        """The specs of the inputs and outputs, with the sizes that were unknown until run time."""
        inputs, outputs = self.plan.inputs, self.layout.outputs
        if not self.layout.open_axes:
            return inputs, outputs
        sizes = iter(residuals[len(self.layout.kept) :])
        return [x.with_sizes(sizes) for x in inputs], [y.with_sizes(sizes) for y in outputs]

    def _run_backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
        outputs: Sequence[Spec],
    ) -> Any:
        layout, declaration = self.layout, self.plan.declaration
        if (arguments := layout.arguments.get(BACKWARD)) is None:
            raise NotImplementedError(
                f"{declaration.label} has no backward, and a gradient was asked for. "
                f"{declaration.no_backward_remedy}"
            )
        known = self._named_by(arguments, residuals, needs)
        if layout.output_structure == nests.LEAF:
            return arguments.function(cotangents[0], **known)
        dy = nests.unflatten(layout.output_structure, _dense(cotangents, outputs))
        return arguments.function(dy, **known)

    def _named_by(
        self, arguments: Arguments, residuals: Sequence[Tensor], needs: Sequence[bool]
    ) -> dict[str, Any]:
        layout, constants = self.layout, self.saved_constants
        if layout.hides_tensors:  # They belonged to the forward's trace, and had no gradient there.
            constants = self._evaluate(residuals[: len(needs)])[2]
        known = arguments.fill([*residuals[: len(layout.kept)], *constants], self.options)
        for name in arguments.names_of_needs:
            known[name] = self._needed_names(needs)
        return known

    def _needed_names(self, needs: Sequence[bool]) -> frozenset[str]:
        declaration = self.plan.declaration
        flags = zip(declaration.inputs, nests.unflatten(self.plan.structure, needs), strict=True)
        return frozenset(name for name, nest in flags if any(nests.flatten(nest)[0]))

    def _saved_values(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """For a higher derivative. A kernel may be opaque to the engine, so the op's own forward runs."""
        return self._evaluate(inputs, self.plan.declaration.portable_forward)[0][
            self.output_count :
        ]

    def closure_error(self) -> Exception:
        return ValueError(
            f"{self.plan.declaration.label} closes over a weight or tensor that is being "
            "differentiated, whose gradient would be lost. Pass it in as an input."
        )

    def forward_mode_error(self) -> Exception:
        return NotImplementedError(engine_jvp_refusal(self.plan.declaration.label))


def _dense(values: Sequence[Tensor | None], specs: Sequence[Spec]) -> list[Tensor]:
    return [spec.zeros() if x is None else x for x, spec in zip(values, specs, strict=True)]


def _may_hold_tensors(value: Any) -> bool:
    """True for a pullback, say, or for an object of the user's own class."""
    if inspect.isfunction(value):
        return bool(value.__closure__) or any(map(is_tensor, value.__defaults__ or ()))
    return not isinstance(value, _HOLD_NO_TENSORS)
