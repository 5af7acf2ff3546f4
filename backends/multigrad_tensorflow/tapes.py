"""Runs a function under a `tf.GradientTape`, with the repairs that its gradients need."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from multigrad.extend import Pullback, Tensor, mode, noting

# Only private functions pause all tapes, start them again, and tell them of an operation.
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording

from multigrad_tensorflow.custom_gradients import checking_transposes
from multigrad_tensorflow.exports import exportable
from multigrad_tensorflow.gaps import (
    inlining_functions,
    inlining_in_scopes,
    with_missing_gradients,
    with_true_moments,
    without_remat,
)
from multigrad_tensorflow.hooks import STATIC_VALUES
from multigrad_tensorflow.images import with_differentiable_images
from multigrad_tensorflow.rules import is_inexact


def taped(
    function: Callable[..., list[Tensor]], primals: Sequence[Tensor], closed: Sequence[Tensor] = ()
) -> tuple[list[Tensor], Pullback]:
    """`Plugin.vjp`, whose pullback also returns gradients by `closed`, which the function closes over."""
    # A copy is a node of its own, so uses of the same tensor by closure don't count.
    inputs = [tf.identity(x) for x in primals]
    tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
    # A rule that keeps the mode would otherwise tie a cycle through C++, where nothing collects it.
    tapes = {**mode().notes.get("tapes", {}), **dict.fromkeys(map(id, inputs), weakref.ref(tape))}
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    is_nested, sources = could_possibly_record(), [*inputs, *closed]
    with (
        exportable("A derivative inside the model"),
        _recording(),
        tape,
        without_remat(),
        with_missing_gradients(),
        with_differentiable_images(),
        with_true_moments(),
        checking_transposes(),
        inlining_functions() if mode().forward_mode_errors else inlining_in_scopes(),
        STATIC_VALUES.by(_untaped),
        noting(tapes=tapes, graph_of_tape=graph, is_nested=is_nested),
    ):
        tape.watch(sources)
        for x in closed:
            # A graph tells the tapes of a capture only when it first makes it.
            if graph and (inner := graph.capture(x)) is not x:
                record_operation("captured_value", [inner], [x], lambda dy: [dy])
        # A tape seeds each tensor once, even if it is returned twice.
        outputs = [tf.identity(y) for y in function(*inputs)]

    def pull(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        seeds = zip(outputs, cotangents, strict=True)
        pairs = [(y, dy) for y, dy in seeds if dy is not None and is_inexact(y)]
        gradients = [None] * len(sources)
        if pairs and sources:
            ys, dys = map(list, zip(*pairs, strict=True))
            with with_missing_gradients():
                gradients = tape.gradient(ys, sources, dys)
        return [
            tf.zeros_like(x) if dx is None else tf.ensure_shape(_dense(dx), x.shape)
            for x, dx in zip(sources, gradients, strict=True)
        ]

    return outputs, pull


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """A block in which tapes record, even inside `stop_recording`, which also stops new tapes."""
    if not pywrap_tfe.TFE_Py_TapeSetIsStopped():
        yield
        return
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def _dense(x: Any) -> Tensor:
    return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)


def _untaped(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with stop_recording():
        return function(*args, **kwargs)
