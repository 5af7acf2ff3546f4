"""Host calls by `tf.numpy_function`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from multigrad.extend import (
    ForeignFunction,
    HostFunction,
    Plugin,
    ResultSpec,
    Tensor,
    Unsupported,
    export_refusal,
    mode,
)
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from multigrad_tensorflow.bridges import call_jax
from multigrad_tensorflow.exports import frozen_file, under_xla
from multigrad_tensorflow.hooks import DATASETS, FUNCTIONS, GRAPHS

_MANY_THREADS = 16
_from_graphs: list[str] = []  # The host calls that a graph is waiting for.


class TensorFlowHostCalls(Plugin):
    def foreign_call(
        self, foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
    ) -> Sequence[Tensor] | None:
        # JAX code enters the graph as one XLA program, which a converter can't read.
        has_bridge = foreign.guest.name == "jax" and not frozen_file()
        return call_jax(foreign, inputs, results) if has_bridge else None

    def compiles_calls_to(self, callee: str) -> bool:
        return callee == "jax"

    def check(self, failure: Tensor, messages: Sequence[str]) -> Tensor:
        if tf.executing_eagerly():
            return super().check(failure, messages)
        if under_xla():  # It drops assertions.
            return failure
        message = tf.gather(tf.constant(["", *messages]), failure)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=failure <= 0, data=[message])]):
            return tf.identity(failure)

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            with _hosting(), _outside_replicas():
                return [tf.constant(y) for y in function([np.asarray(x) for x in inputs], False)]
        if frozen_file():
            raise Unsupported.of("export", export_refusal(label))
        if under_xla():
            raise Unsupported.of(
                "compile",
                f"{label} calls Python, which TensorFlow can't do under XLA. Pass `jit_compile=False` "
                "to `compile`, or to `multigrad.jit`.",
            )
        # Exported, the call would look up whatever function had the same number in the new process.
        tf.compat.v1.get_default_graph().mark_as_unsaveable(export_refusal(label))

        def callback(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            _from_graphs.append(label)
            try:
                with _hosting():
                    return function([np.asarray(x) for x in arrays], True)
            finally:
                _from_graphs.remove(label)

        outputs = tf.numpy_function(
            callback,
            inputs,
            [tf.as_dtype(spec.dtype) for spec in results],
            stateful=mode().has_effects,  # Otherwise the graph can drop a call whose results are unused.
        )
        for y, spec in zip(outputs, results, strict=True):
            y.set_shape(spec.shape)
        return outputs


@contextlib.contextmanager
def _hosting() -> Iterator[None]:
    """A block that keeps graphs in host code from waiting for a thread that the host calls are holding."""
    if not _from_graphs or _pool_size() > max(_MANY_THREADS, 2 * len(_from_graphs)):
        yield
        return
    with FUNCTIONS.by(_call_eagerly), GRAPHS.by(_require_a_thread), DATASETS.by(_iterate):
        yield


@contextlib.contextmanager
def _outside_replicas() -> Iterator[None]:
    """A block outside the step's replica context, in which host code can run another model's steps."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def _pool_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tf.config.threading.get_inter_op_parallelism_threads() or cores or 1


def _call_eagerly(
    proceed: Callable[..., Any], function: Function, *args: Any, **kwargs: Any
) -> Any:
    def as_in_a_graph(value: Any) -> Any:
        return tf.convert_to_tensor(value) if isinstance(value, (np.ndarray, np.generic)) else value

    if function.input_signature is not None or not tf.executing_eagerly():
        return proceed(function, *args, **kwargs)  # Only a trace would convert to that signature.
    args, kwargs = tf.nest.map_structure(as_in_a_graph, (args, kwargs))
    try:
        return function.python_function(*args, **kwargs)
    except RuntimeError as error:
        if "eager execution" not in str(error):
            raise
    return proceed(function, *args, **kwargs)  # It works only as a graph, as `tf.gradients` does.


def _require_a_thread(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly() and len(_from_graphs) >= _pool_size():
        raise RuntimeError(
            f"{_from_graphs[-1]} runs a TensorFlow graph, which would wait for ever: host calls hold "
            "all the threads. At the program's start, ask for more with "
            "`tf.config.threading.set_inter_op_parallelism_threads`."
        )
    return proceed(*args, **kwargs)


def _iterate(proceed: Callable[..., Any], dataset: tf.data.Dataset) -> Any:
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    return proceed(dataset.with_options(options))
