"""One call of an op: the user's forward and backward, as functions on flat lists.

Saved values are extra results. They get a cotangent only in a higher derivative, and then it is pulled
back through a second run of the forward. So a first derivative never records the forward, and all
engines agree on higher ones.

An eager engine runs this code at every call, so a lone tensor skips the code for nests, and plain
loops stand where `map` or a comprehension would cost more.
"""

import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.cache import Cache
from multigrad.base.errors import Unsupported
from multigrad.base.mode import thread
from multigrad.base.stateless_trainer import refill_variables
from multigrad.core.checks import check_complex, check_rule_names
from multigrad.core.declaration import BACKWARD, Declaration, Saved
from multigrad.core.gradients import check_gradients, input_paths
from multigrad.core.layout import Arguments, Layout, SavedForm
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Backward, Gradients, Rule, Tensor, Tensors
from multigrad.engine.rules import gradients_of
from multigrad.engine.tensors import (
    Spec,
    as_tensors,
    form_of,
    has_unknown,
    is_differentiable,
    is_tensor,
    refuse_narrowed_float64,
)

# The results, their layout, and the saved values that are not tensors.
_Evaluation = tuple[list[Tensor], Layout, Sequence[Any]]
_HOLD_NO_TENSORS = (numbers.Number, str, bytes, np.ndarray, np.generic, np.dtype, range, type)


class InputForm:
    """What all calls on one kind of input share: shapes and positions, but never tensors.

    `in_forward_mode` returns what replaces `Call.through_backward` in a pull that is to be transposed.
    """

    def __init__(
        self,
        declaration: Declaration,
        structure: nests.Structure,
        inputs: Tensors,
        in_forward_mode: Callable[["Call"], Backward],
    ) -> None:
        self.declaration, self.structure = declaration, structure
        self.in_forward_mode = in_forward_mode
        self.specs = [Spec.of(x) for x in inputs]
        refuse_narrowed_float64()
        check_complex(declaration, self.specs, input_paths(declaration, structure))
        self.is_flat = structure == declaration.flat_structure
        self.tensor_type = plugin().tensor_type
        # Eager code can return another form for other values, so there may be several.
        self.layouts: Cache[Layout] = Cache()
        is_plain = all(is_differentiable(x.dtype) and not has_unknown(x.shape) for x in self.specs)
        self._forms = list(map(form_of, inputs)) if self.is_flat and is_plain else None

    def is_exact(self, gradients: Sequence[Any]) -> bool:
        """Whether these gradients have the inputs' shapes and dtypes, and so need no check or cast."""
        forms = []
        for dx in gradients:
            if not isinstance(dx, self.tensor_type):
                return False
            forms.append((dx.shape, dx.dtype))
        return forms == self._forms


class Call(Rule):
    """The rule for one call of an op. Because it outlives the forward pass, it never holds tensors."""

    constants: Sequence[Any]

    def __init__(self, form: InputForm, options: Mapping[str, Any]) -> None:
        self.form, self.options = form, options
        self.declaration = op = form.declaration
        self.name, self.label = op.name, op.label

    def forward(self, inputs: Tensors) -> list[Tensor]:
        form, declaration = self.form, self.declaration
        arguments = inputs if form.is_flat else nests.unflatten(form.structure, inputs)
        try:
            returned = declaration.forward(*arguments, **self.options)
        except Exception as error:
            if declaration.forward_hint:
                add_hint(error, repr(declaration.name), declaration.forward_hint)
            raise
        if isinstance(returned, form.tensor_type):
            layout = form.layouts.find((returned.shape, returned.dtype))
            if layout is not None:
                self.layout, self.constants = layout, ()
                return [returned]
        results, self.layout, constants = self._laid_out(returned, arguments)
        self.constants = () if self.layout.hides_tensors else constants
        return results

    def count_saved(self) -> int:
        return self.layout.saved_count

    def residuals(self, inputs: Tensors, results: Tensors) -> list[Tensor]:
        values, layout, kept = [*inputs, *results], self.layout, []
        for position in layout.kept:
            kept.append(values[position])
        for position, axis in layout.open_axes:
            kept.append(ops.shape(values[position])[axis])
        return kept

    def backward(
        self, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        layout, gradients = self.layout, None
        # An engine may pull through one call many times, so only now is the purpose known.
        is_transposing = thread.mode.pull.is_transposing
        pull = self.form.in_forward_mode(self) if is_transposing else self.through_backward
        try:
            for dy in (of_outputs := cotangents[: layout.output_count]):
                if dy is not None:
                    gradients = pull(residuals, of_outputs, needs)
                    break
            if layout.saved_count:
                gradients = self._with_saved(gradients, residuals, cotangents, needs)
        except BaseException:
            refill_variables()
            raise
        if gradients is None:
            return [None] * len(needs)
        if all(needs):
            return gradients
        return [each if needed else None for each, needed in zip(gradients, needs, strict=True)]

    def through_backward(
        self, residuals: Tensors, cotangents: Gradients, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Pulls the outputs' cotangents through the user's backward."""
        layout, form = self.layout, self.form
        if (arguments := layout.arguments.get(BACKWARD)) is None:
            raise Unsupported.of(
                "derivative",
                f"{self.label} has no backward, and a gradient was asked for. "
                f"{self.declaration.no_backward_remedy}",
            )
        dy = cotangents[0]
        if layout.output_structure is not nests.LEAF:
            dy = nests.unflatten(
                layout.output_structure, dense(cotangents, self.specs(residuals)[1])
            )
        returned = arguments.function(dy, **self.named_by(arguments, residuals, needs))
        flat = (returned,) if len(self.declaration.inputs) == 1 else returned
        if type(flat) is tuple and form.is_exact(flat):
            return list(flat)
        return check_gradients(returned, self.declaration, form.structure, *self.specs(residuals))

    def _with_saved(
        self,
        gradients: list[Tensor | None] | None,
        residuals: Tensors,
        cotangents: Gradients,
        needs: Sequence[bool],
    ) -> list[Tensor | None] | None:
        """Adds the gradients that flow through saved values, which only a higher derivative has."""
        count = self.layout.output_count
        if all(dy is None for dy in cotangents[count:]):
            return gradients
        # A kernel may be opaque to the engine, so the op's own forward runs.
        forward = self.declaration.portable_forward or self.declaration.forward
        extras = gradients_of(
            lambda inputs: self._run_again(forward, inputs)[0][count:],
            residuals[: len(needs)],
            cotangents[count:],
            needs,
        )
        pairs = zip(gradients or [None] * len(needs), extras, strict=True)
        return [b if a is None else a if b is None else a + b for a, b in pairs]

    def specs(self, residuals: Tensors) -> tuple[list[Spec], list[Spec]]:
        """The specs of the inputs and outputs, with the sizes that were unknown until run time."""
        inputs, outputs = self.form.specs, self.layout.outputs
        if not self.layout.open_axes:
            return inputs, outputs
        sizes = iter(residuals[len(self.layout.kept) :])
        return [x.with_sizes(sizes) for x in inputs], [y.with_sizes(sizes) for y in outputs]

    def named_by(
        self, arguments: Arguments, residuals: Tensors, needs: Sequence[bool]
    ) -> dict[str, Any]:
        """The values that a rule asks for by name."""
        layout, constants = self.layout, self.constants
        if layout.hides_tensors:  # Such tensors belong to the forward's trace, so make them anew.
            constants = self._run_again(self.declaration.forward, residuals[: len(needs)])[2]
        values = [*residuals[: len(layout.kept)], *constants] if constants else residuals
        known = {}
        for name, index in arguments.leaves:
            known[name] = values[index]
        for name, structure, indices in arguments.nests:
            known[name] = nests.unflatten(structure, [values[index] for index in indices])
        for name in arguments.options:
            known[name] = self.options[name]
        for name in arguments.names_of_needs:
            flags = nests.unflatten(self.form.structure, needs)
            pairs = zip(self.declaration.inputs, flags, strict=True)
            known[name] = frozenset(each for each, nest in pairs if any(nests.flatten(nest)[0]))
        return known

    def _run_again(self, forward: Callable[..., Any], inputs: Tensors) -> _Evaluation:
        arguments = nests.unflatten(self.form.structure, inputs)
        return self._laid_out(forward(*arguments, **self.options), arguments)

    def _laid_out(self, returned: Any, arguments: Sequence[Any]) -> _Evaluation:
        form, declaration = self.form, self.declaration
        results, structure, saved_form, constants = self._split(returned)
        if isinstance(returned, form.tensor_type):
            key: Hashable = form_of(returned)  # The one that `forward` looks up.
        else:
            key = (structure, saved_form, *map(form_of, results))
        if (layout := form.layouts.find(key)) is None:
            saved = returned.values if isinstance(returned, Saved) else {}
            check_rule_names(declaration, arguments, self.options, saved)
            layout = Layout(declaration, form.structure, form.specs, structure, saved_form, results)
            layout = form.layouts.keep(key, layout)
        return results, layout, constants

    def _split(self, returned: Any) -> tuple[list[Tensor], nests.Structure, SavedForm, list[Any]]:
        declaration, saved = self.declaration, {}
        if isinstance(returned, Saved):
            returned, saved = returned.output, returned.values
        leaves, output_structure = nests.flatten(returned)
        if not leaves:
            raise TypeError(
                f"{declaration.label} returned {returned!r}. Return a tensor or a nest."
            )
        results = as_tensors(leaves, lambda _: f"An output of op {declaration.name!r}")
        if not saved:
            return results, output_structure, SavedForm(), []
        named = {name: saved[name] for name in declaration.wanted if name in saved}
        leaves, structure = nests.flatten(named)
        is_result, constants = tuple(map(is_tensor, leaves)), []
        for leaf, flag in zip(leaves, is_result, strict=True):
            if flag:
                results.append(plugin().as_tensor(leaf))
            else:
                constants.append(leaf)
        saved_form = SavedForm(structure, is_result, any(map(_may_hold_tensors, constants)))
        return results, output_structure, saved_form, constants


def dense(values: Gradients, specs: Sequence[Spec]) -> list[Tensor]:
    """The values, with zeros in place of each `None`."""
    return [spec.zeros() if x is None else x for x, spec in zip(values, specs, strict=True)]


def _may_hold_tensors(value: Any) -> bool:
    """Whether a saved value that is not a tensor may refer to some, as a pullback does."""
    if inspect.isfunction(value):
        return bool(value.__closure__) or any(map(is_tensor, value.__defaults__ or ()))
    return not isinstance(value, _HOLD_NO_TENSORS)
