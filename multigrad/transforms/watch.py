"""Watches a function while it is differentiated, and refuses the ways in which it can lose a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.errors import RefusedType, RefusedValue
from multigrad.base.hooks import ESCAPES, LOSS_SCALES, with_handlers
from multigrad.base.keras_internals import in_layer_call
from multigrad.base.mode import Pull, changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable, is_tensor
from multigrad.variables.models import scales_loss
from multigrad.variables.scope import Scope, is_varied
from multigrad.variables.trainers import TRAINER_HANDLERS

_SHAPE_ONLY = (np.shape, np.ndim, np.size, np.result_type, np.zeros_like, np.ones_like)


def is_differentiated(nest: Any) -> bool:
    """Whether a running transform would want a gradient through one of these tensors."""
    return any(watch.reaches(nest) for watch in mode().watches)


def in_transform() -> bool:
    return bool(mode().watches)


class Watch:
    """Watches one run of a function for lost gradients.

    `primals` are the tensors that the engine differentiates by. `given` are what the caller passed for
    each of them, which may be variables.
    """

    def __init__(self, primals: Sequence[Tensor], given: Sequence[Any]) -> None:
        self._primals = primals
        self._index_of = {id(x): i for i, x in enumerate(given) if isinstance(x, keras.Variable)}
        # The reads of those variables that are among `given`.
        self._reads: dict[int, tuple[keras.Variable, Tensor]] = {}
        self._assigned: set[int] = set()
        self.scaling_refusal: Exception | None = None  # From an op that a loss scale would spoil.

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        scope = Scope(writes="pass", on_read=self._on_read, on_write=self._on_write)
        handlers = with_handlers(
            {ESCAPES: self._on_escape, LOSS_SCALES: self._on_scale, **TRAINER_HANDLERS}
        )
        with changed(watches=(*mode().watches, self), handlers=handlers):
            result = scope.run(function, *arguments)
        self._refuse_closures(result)
        return result

    def reaches(self, nest: Any, primals: Sequence[Tensor] | None = None) -> bool:
        leaves = filter(is_tensor, nests.flatten(nest)[0])
        floats = (plugin().as_tensor(x) for x in leaves if is_differentiable(dtype_of(x)))
        with changed(pull=Pull.GRADIENT):  # An engine may find out by taking a gradient.
            return any(plugin().depends_on(x, primals or self._primals) for x in floats)

    def refuse_escape(self, nest: Any) -> None:
        """Raises if a gradient is wanted through one of these tensors, which leave the engine."""
        if self.reaches(nest):
            raise RefusedType.of(
                "closure",
                "A value that is being differentiated leaves the engine here, for NumPy or Python, "
                "and no gradient comes back that way. Use `keras.ops`, or wrap that code in "
                "`multigrad.host_op`; call a model as `model(x)`. In arithmetic with an array, convert "
                "that by `keras.ops.convert_to_tensor`. If no gradient is wanted, as for "
                "logging or sampling, write `ops.convert_to_numpy(ops.stop_gradient(x))`.",
            )

    def _on_escape(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not any(each is function for each in args[1:2] for function in _SHAPE_ONLY):
            self.refuse_escape((args[:2], kwargs))
        return proceed(*args, **kwargs)

    def _on_scale(self, proceed: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        if self.scaling_refusal and scales_loss(optimizer):
            raise self.scaling_refusal
        return proceed(optimizer, loss)

    def _on_write(self, variable: keras.Variable, value: Any) -> None:
        # A layer may normalize its own weight, as `SpectralNormalization` does.
        if is_varied(variable) and not in_layer_call():
            raise RefusedValue.of(
                "closure",
                f"The function assigns to {variable.path!r} while it is differentiated by it, but no "
                "gradient flows through `assign`. Assign before or after `wrt=`. For a gradient "
                "through an update, use `multigrad.lift`.",
            )
        self._assigned.discard(id(variable))
        if variable.trainable and not is_varied(variable) and self.reaches(value):
            self._assigned.add(id(variable))

    def _on_read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if id(variable) in self._assigned:
            raise RefusedValue.of(
                "closure",
                f"The function assigns a differentiated value to {variable.path!r} and reads it "
                "back, but no gradient flows through `assign`. For the gradient by a weight, use "
                "`wrt=`. To run a model on other weights, use `multigrad.lift`.",
            )
        if id(variable) in self._index_of:
            self._reads[id(variable)] = variable, value
        return value

    def _refuse_closures(self, result: Any) -> None:
        for key, (variable, value) in self._reads.items():
            own = [self._primals[self._index_of[key]]]
            # Under `stateless_call`, a read finds the argument. Some engines can't tell at all.
            if self.reaches(own, own) and not self.reaches((value, result), own):
                raise RefusedValue.of(
                    "closure",
                    f"The function reads the variable {variable.path!r} itself, and not the argument "
                    "that holds its value, so that gradient would be zero. For the gradient by "
                    "weights, use `wrt=`, as in `multigrad.grad(f, wrt=model)`.",
                )
