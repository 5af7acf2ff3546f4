"""Watches a function while it is differentiated, for the ways in which it can lose a gradient."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.flags import setting
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import in_layer_call
from multigrad.core.modes import Pull, pulling
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.variables.lifting import is_varied
from multigrad.variables.watch import READS, WRITES

_KERAS_ESCAPES = (
    (ops, "convert_to_numpy"),
    (keras.Model, "predict"),
    (keras.Model, "predict_on_batch"),
)
_SHAPE_ONLY = (np.shape, np.ndim, np.size, np.result_type, np.zeros_like, np.ones_like)
_running: contextvars.ContextVar[tuple["Watch", ...]] = contextvars.ContextVar(
    "watches", default=()
)


@functools.cache
def _escapes() -> Interception:
    return Interception(*_KERAS_ESCAPES, *plugin().escapes)


def is_differentiated(nest: Any) -> bool:
    """Whether a running transform would want a gradient through one of these tensors."""
    return any(watch.reaches(nest) for watch in _running.get())


def in_transform() -> bool:
    return bool(_running.get())


class Watch:
    """For one run of a function on `primals`, the tensors that the engine differentiates by.

    `given` are what the caller passed for each of them, which may be variables.
    """

    def __init__(self, primals: Sequence[Tensor], given: Sequence[Any]) -> None:
        self._primals = primals
        self._index_of = {id(x): i for i, x in enumerate(given) if isinstance(x, keras.Variable)}
        self._read_by_closure: dict[int, keras.Variable] = {}
        self._assigned: set[int] = set()
        self._has_warned = self._sees_reads = False

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        with contextlib.ExitStack() as self._open:
            self._open.enter_context(setting(_running, (*_running.get(), self)))
            self._open.enter_context(_escapes().by(self._on_escape))
            self._open.enter_context(WRITES.by(self._on_write))
            if self._index_of:
                self._see_reads()
            result = function(*arguments)
        self._warn_of_closures(result)
        return result

    def reaches(self, nest: Any, primals: Sequence[Tensor] | None = None) -> bool:
        leaves = (x for x in nests.flatten(nest)[0] if not isinstance(x, keras.Variable))
        floats = (x for x in leaves if ops.is_tensor(x) and is_differentiable(dtype_of(x)))
        with pulling(Pull.GRADIENT):  # An engine may find out by taking one.
            return any(plugin().depends_on(x, primals or self._primals) for x in floats)

    def _on_escape(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        needs_values = not any(each is function for each in args[1:2] for function in _SHAPE_ONLY)
        if not self._has_warned and needs_values and self.reaches((args[:2], kwargs)):
            self._has_warned = True
            warnings.warn(
                "A value that is being differentiated leaves the engine here, for NumPy or Python, "
                "and no gradient comes back that way. Use `keras.ops`, or wrap that code in "
                "`multigrad.host_op`; call a model as `model(x)`. If the value is only for logging, "
                "pass it through `keras.ops.stop_gradient` first.",
                stacklevel=3,
            )
        return proceed(*args, **kwargs)

    def _on_write(self, proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
        # A layer may normalize its own weight, as `SpectralNormalization` does.
        if is_varied(variable) and not in_layer_call():
            raise ValueError(
                f"The function assigns to {variable.path!r} while it is differentiated by it, but no "
                "gradient flows through `assign`. Assign before or after `wrt=`. For a gradient "
                "through an update, use `multigrad.lift`."
            )
        self._assigned.discard(id(variable))
        result = proceed(variable, value)
        if variable.trainable and not is_varied(variable) and self.reaches(value):
            self._assigned.add(id(variable))
            self._see_reads()
        return result

    def _see_reads(self) -> None:
        if not self._sees_reads:
            self._sees_reads = True
            self._open.enter_context(READS.by(self._on_read))

    def _on_read(self, proceed: Callable[..., Any], variable: keras.Variable) -> Any:
        if id(variable) in self._assigned:
            raise ValueError(
                f"The function assigns a differentiated value to {variable.path!r} and reads it "
                "back, but no gradient flows through `assign`. For the gradient by a weight, use "
                "`wrt=`. To run a model on other weights, use `multigrad.lift`."
            )
        if id(variable) in self._index_of:
            self._read_by_closure[id(variable)] = variable
        return proceed(variable)

    def _warn_of_closures(self, result: Any) -> None:
        for key, variable in self._read_by_closure.items():
            if not self.reaches(result, [self._primals[self._index_of[key]]]):
                return warn_of_closure(variable)
        return None


def warn_of_closure(variable: keras.Variable) -> None:
    warnings.warn(
        f"The function reads the variable {variable.path!r} itself, and not the argument that holds "
        "its value, so that gradient is zero. For the gradient by weights, use `wrt=`, as in "
        "`multigrad.grad(f, wrt=model)`.",
        stacklevel=2,
    )
