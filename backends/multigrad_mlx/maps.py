"""Maps by `mx.vmap`, or by a loop where that can't run the code, or would get it wrong."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from keras import ops
from multigrad.extend import Plugin, Tensor, noting

from multigrad_mlx.custom_gradients import keeping_backwards
from multigrad_mlx.hooks import CONVOLUTIONS, KERAS_MAPS
from multigrad_mlx.retention import retaining
from multigrad_mlx.rules import computed_after
from multigrad_mlx.traces import needs_values, open_traces, or_else, tracing

Function = Callable[..., list[Tensor]]


class MlxMaps(Plugin):
    def vmap(
        self, function: Function, inputs: Sequence[Tensor], at_once: int | None = None
    ) -> Sequence[Tensor]:
        if at_once is not None and at_once < len(inputs[0]):
            return self._in_groups(function, inputs, at_once)
        placeholders: list[Tensor] = []

        def on_rows(rows: list[Tensor]) -> list[Tensor]:
            placeholders.extend(map(copy.copy, rows))
            return retaining(lambda: list(function(*rows)))

        with noting(rows=placeholders):
            return _mapped_or_looped(
                lambda: mx.vmap(on_rows)(list(inputs)), lambda: Plugin.vmap(self, function, inputs)
            )

    def _in_groups(self, function: Function, inputs: Sequence[Tensor], size: int) -> list[Tensor]:
        groups: list[Sequence[Tensor]] = []
        for start in range(0, len(inputs[0]), size):
            rows = [x[start : start + size] for x in inputs]
            # Or else MLX would compute them all side by side.
            groups.append(self.vmap(function, computed_after(rows, groups[-1]) if groups else rows))
        return [mx.concatenate(parts) for parts in zip(*groups, strict=True)]


@contextlib.contextmanager
def guarding_maps() -> Iterator[None]:
    """A block around a function to differentiate. A pull may be mapped, and Keras has a map too."""

    def guarded(proceed: Callable[..., Any], function: Callable[..., Any], elements: Any) -> Any:
        return _mapped_or_looped(
            lambda: proceed(function, elements), lambda: ops.map(function, elements)
        )

    with KERAS_MAPS.by(guarded), CONVOLUTIONS.by(_loop_if_grouped):
        yield


def _mapped_or_looped(run_map: Callable[[], Any], run_loop: Callable[[], Any]) -> Any:
    def guarded() -> Any:
        with keeping_backwards(), tracing("map"), CONVOLUTIONS.by(_loop_if_grouped):
            return run_map()

    return or_else(guarded, run_loop)


def _loop_if_grouped(
    convolve: Callable[..., Tensor], x: Tensor, kernel: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if x.shape[-1] != kernel.shape[-1] and "map" in open_traces():
        raise needs_values("A grouped convolution must keep its channels apart")
    return convolve(x, kernel, *args, **kwargs)
