"""One call of an op, as the flat `Rule` that a plugin compiles.

Saved values are extra results of the rule. They get a cotangent only in a higher derivative, and
then it is pulled back through a second run of the forward. So a first derivative never records the
forward, and all engines agree on higher ones.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from multigrad.core import guards, nests
from multigrad.core.contract import Tensor
from multigrad.core.declaration import Declaration, Saved
from multigrad.core.discovery import plugin
from multigrad.core.gradients import Spec, check_gradients, input_paths
from multigrad.core.options import check_options, fingerprint
from multigrad.core.scopes import VariableLog, is_building
from multigrad.core.tensors import as_tensors, is_float, is_tensor

# For generated backwards: the built-in values, under names that no user's name can hide.
OUTPUT, NEEDS = "<output>", "<needs>"
_TENSOR = object()  # Stands for a tensor among the saved values.
_rehearsing = contextvars.ContextVar("rehearsing", default=False)
_DISCRETE = ("int", "uint", "bool")


def run_op(constants: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
    """Applies an op to flat tensors. `constants` hold the rest of the call, also flat."""
    call = Call(constants, inputs)
    results = plugin().custom_vjp(call, inputs)
    # A backward may call its own op, so a rehearsal must not start another.
    if is_building() and not _rehearsing.get():
        token = _rehearsing.set(True)
        try:
            call.rehearse_backward(inputs, results)
        finally:
            _rehearsing.reset(token)
    return nests.unflatten(call.output_structure, results[: call.output_count])


class Call:
    """Implements `Rule`. It outlives the forward pass, so it holds shapes and never tensors."""

    def __init__(self, constants: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        declaration, self.structure, option_structure, *option_leaves = constants
        self.declaration: Declaration = declaration
        self.name = declaration.name
        self.options = nests.unflatten(option_structure, option_leaves)
        self.inputs = [Spec.of(tensor) for tensor in inputs]
        self.signature: Hashable = (
            self.structure,
            option_structure,
            *[fingerprint(leaf) for leaf in option_leaves],
            *[
                (spec.dtype, *[n if type(n) is int else None for n in spec.shape])
                for spec in self.inputs
            ],
        )
        self.first_call = self.signature not in declaration.checked
        if self.first_call:
            check_options(declaration.label, self.options)
            guards.refuse_complex(
                declaration, self.inputs, input_paths(declaration, self.structure)
            )

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        declaration = self.declaration
        arguments = nests.unflatten(self.structure, inputs)
        if not self.first_call:
            return self._split(declaration.forward(*arguments, **self.options), arguments)
        with self._watching() as log:
            results = self._split(declaration.forward(*arguments, **self.options), arguments)
        guards.refuse_variables(declaration, log, "forward")
        paths = nests.paths(self.output_structure, "output")
        guards.refuse_complex(declaration, self.outputs, paths)
        # A frozen variable may be thawed, and placeholders hide a closure: look again next time.
        if not log.reads and not is_building():
            declaration.mark_checked(self.signature)
        return results

    def _watching(self) -> contextlib.AbstractContextManager[Any]:
        log = VariableLog()
        return log if self.declaration.watches_variables else contextlib.nullcontext(log)

    def _split(self, returned: Any, arguments: Sequence[Any]) -> list[Tensor]:
        declaration = self.declaration
        saved: dict[str, Any] = {}
        if isinstance(returned, Saved):
            returned, saved = returned.output, returned.values
        if self.first_call:
            guards.check_backward_names(declaration, arguments, self.options, saved)
        leaves, self.output_structure = nests.flatten(returned)
        if not leaves:
            raise TypeError(
                f"{declaration.label} returned {returned!r}. Return a tensor or a nest."
            )
        outputs = as_tensors(leaves, lambda _: f"An output of op {self.name!r}")
        self.outputs = [Spec.of(tensor) for tensor in outputs]
        self.output_count = len(outputs)

        named = {name: saved[name] for name in declaration.wanted if name in saved}
        leaves, self.saved_structure = nests.flatten(named)
        self.saved_names = set(named)
        self.saved_constants = [_TENSOR if is_tensor(leaf) else leaf for leaf in leaves]
        tensors = [plugin().as_tensor(leaf) for leaf in leaves if is_tensor(leaf)]
        self.saved_specs = [Spec.of(tensor) for tensor in tensors]
        self.kept = self._indices_to_keep()
        return outputs + tensors

    def _indices_to_keep(self) -> list[int]:
        """Positions, in inputs followed by results, of what the backward will read."""
        declaration = self.declaration
        may_rerun = any(not spec.dtype.startswith(_DISCRETE) for spec in self.saved_specs)
        kept: list[int] = []
        start = 0
        for name, child in zip(declaration.inputs, self.structure[2], strict=True):
            stop = start + nests.size(child)
            if may_rerun or name in declaration.wanted:
                kept += range(start, stop)
            start = stop
        saved_start = start + self.output_count
        if OUTPUT in declaration.wanted or self._wants_builtin("output"):
            kept += range(start, saved_start)
        return [*kept, *range(saved_start, saved_start + len(self.saved_specs))]

    def _wants_builtin(self, name: str) -> bool:
        own = (self.saved_names, self.declaration.inputs, self.options)
        return name in self.declaration.wanted and not any(name in names for names in own)

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        values = [*inputs, *results]
        sizes = [size for spec in (*self.inputs, *self.outputs) for size in spec.run_time_sizes()]
        return [values[index] for index in self.kept] + sizes

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        inputs, outputs, saved = self._restore(residuals)
        of_outputs, of_saved = cotangents[: self.output_count], cotangents[self.output_count :]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if any(cotangent is not None for cotangent in of_outputs):
            run = self._bind_backward(inputs, outputs, saved, of_outputs, needs)
            gradients = self._run_checked(run)
        if any(cotangent is not None for cotangent in of_saved):
            for index, extra in self._pull_through_saved(inputs, of_saved, needs):
                gradients[index] = extra if gradients[index] is None else gradients[index] + extra
        return [each if needed else None for each, needed in zip(gradients, needs, strict=True)]

    def rehearse_backward(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Runs the backward on placeholders, so that its mistakes show when a model is built."""
        needs = [is_float(spec.dtype) for spec in self.inputs]
        if self.declaration.backward is None or not any(needs):
            return
        restored = self._restore(self.residuals(inputs, results))
        run = self._bind_backward(*restored, results[: self.output_count], needs)
        returned = None
        # A backward that needs real values can still work eagerly; if not, it fails again there.
        with VariableLog() as log, contextlib.suppress(Exception):
            returned = [run()]
        guards.refuse_variables(self.declaration, log, "backward")
        if returned:
            self._check_gradients(returned[0])

    def _restore(self, residuals: Sequence[Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
        first, second = len(self.inputs), len(self.inputs) + self.output_count
        values: list[Any] = [None] * (second + len(self.saved_specs))
        for index, residual in zip(self.kept, residuals, strict=False):
            values[index] = residual
        if len(residuals) > len(self.kept):
            sizes = iter(residuals[len(self.kept) :])
            self.inputs = [spec.with_sizes(sizes) for spec in self.inputs]
            self.outputs = [spec.with_sizes(sizes) for spec in self.outputs]
        return values[:first], values[first:second], values[second:]

    def _bind_backward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        saved: Sequence[Any],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> Callable[[], Any]:
        declaration = self.declaration
        backward = declaration.backward
        if backward is None:
            raise NotImplementedError(
                f"{declaration.label} has no backward, and a gradient was asked for. Declare one "
                "with the op's `backward` decorator, or pass its inputs through "
                "`keras.ops.stop_gradient`."
            )
        dense = [
            spec.zeros() if cotangent is None else cotangent
            for cotangent, spec in zip(cotangents, self.outputs, strict=True)
        ]
        known = dict.fromkeys(("output", OUTPUT), nests.unflatten(self.output_structure, outputs))
        if "needs" in declaration.wanted or NEEDS in declaration.wanted:
            flags = zip(declaration.inputs, nests.unflatten(self.structure, needs), strict=True)
            names = frozenset(name for name, nest in flags if any(nests.flatten(nest)[0]))
            known.update(dict.fromkeys(("needs", NEEDS), names))
        known.update(self.options)
        known.update(zip(declaration.inputs, nests.unflatten(self.structure, inputs), strict=True))
        if self.saved_names:
            tensors = iter(saved)
            leaves = [next(tensors) if each is _TENSOR else each for each in self.saved_constants]
            known.update(nests.unflatten(self.saved_structure, leaves))
        dy = nests.unflatten(self.output_structure, dense)
        return lambda: backward(dy, **{name: known[name] for name in declaration.wanted})

    def _run_checked(self, run: Callable[[], Any]) -> list[Tensor | None]:
        signature = (self.signature, "backward")
        if signature in self.declaration.checked:
            return self._check_gradients(run())
        with self._watching() as log:
            gradients = self._check_gradients(run())
        guards.refuse_variables(self.declaration, log, "backward")
        self.declaration.mark_checked(signature)
        return gradients

    def _check_gradients(self, returned: Any) -> list[Tensor | None]:
        return check_gradients(
            returned, self.declaration, self.structure, self.inputs, self.outputs
        )

    def _pull_through_saved(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> list[tuple[int, Tensor]]:
        varied = [index for index, needed in enumerate(needs) if needed]
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]

        def saved_values(*primals: Tensor) -> list[Tensor]:
            given = dict(zip(varied, primals, strict=True))
            results = self.forward([given.get(index, x) for index, x in enumerate(inputs)])
            return [results[self.output_count + index] for index in used]

        _, pull = plugin().vjp(saved_values, [inputs[index] for index in varied])
        return list(zip(varied, pull([cotangents[index] for index in used]), strict=True))

    def closure_error(self) -> Exception:
        return ValueError(
            f"{self.declaration.label} closes over a weight or tensor that is being "
            "differentiated, whose gradient would be lost. Pass it in as an input."
        )

    def forward_mode_error(self) -> Exception:
        return NotImplementedError(
            f"{self.declaration.label} has no forward-mode derivative, since a backward need not "
            "be linear in dy. Use `multigrad.vjp`, `grad` or `jacobian` in place of `jvp`."
        )
