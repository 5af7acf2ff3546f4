"""The verbs of the plugin contract, on JAX."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from multigrad.extend import Plugin, Pullback, Rule, Tensor, VariableLog

from multigrad_jax.custom_vjp import custom_vjp


class JaxPlugin(Plugin):
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return custom_vjp(rule, inputs)

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        log = VariableLog()

        # Values written to variables must leave the trace as results, or they leak as tracers.
        def pure(*args: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with log:
                outputs = function(*args)
            return outputs, [value for _, value in log.writes.values()]

        outputs, pull, written = jax.vjp(pure, *primals, has_aux=True)
        if log.losses and getattr(log.original_scope, "collect_losses", False):
            raise NotImplementedError(
                "On JAX, a loss can't be added from inside a multigrad transform, by `add_loss` or "
                "an activity regularizer. Return it from the function and add it outside."
            )
        for (variable, _), value in zip(log.writes.values(), written, strict=True):
            variable.assign(value)
        return outputs, lambda cotangents: list(pull([_as_cotangent(x) for x in cotangents]))

    def as_tensor(self, value: Any) -> Tensor:
        tensor = super().as_tensor(value)
        return tensor.todense() if hasattr(tensor, "todense") else tensor

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        return jax.vmap(function)(rows)

    @contextlib.contextmanager
    def float64(self) -> Iterator[None]:
        with jax.enable_x64(True):
            yield


def _as_cotangent(x: Tensor) -> Any:
    inexact = jax.dtypes.issubdtype(x.dtype, jax.numpy.inexact)
    return x if inexact else np.zeros(x.shape, jax.dtypes.float0)
