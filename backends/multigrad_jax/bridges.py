"""Puts TensorFlow code into JAX's own compiled program, by `jax2tf.call_tf`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from multigrad.extend import ForeignFunction, ResultSpec, Tensor


def call_tensorflow(
    foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
) -> Sequence[Tensor] | None:
    """Calls TensorFlow code in a trace. Returns `None` if only a callback can, as for 64-bit values."""
    values: list[Any] = [*inputs, *results]
    is_narrow = not any(np.dtype(x.dtype).name.endswith(("t64", "128")) for x in values)
    is_staged = any(isinstance(x, jax.core.Tracer) for x in inputs)
    if not (is_narrow and is_staged):
        return None
    if "call_tf" not in foreign.bridges:
        foreign.bridges["call_tf"] = _bridge(foreign, inputs, results)
    return foreign.bridges["call_tf"] and foreign.bridges["call_tf"](*inputs)


def _bridge(
    foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
) -> Callable[..., list[Tensor]] | None:
    import tensorflow as tf
    from jax.experimental import jax2tf

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
    function = tf.function(foreign.function, jit_compile=True, autograph=False)
    try:
        if function.get_concrete_function(*specs).variables:
            return None  # They would be frozen at their values.
        function.experimental_get_compiler_ir(*specs)("hlo")
    except (ValueError, tf.errors.OpError):  # XLA can't compile it.
        return None
    shapes = [jax.ShapeDtypeStruct(y.shape, np.dtype(y.dtype)) for y in results]
    call = jax2tf.call_tf(foreign.function, has_side_effects=False, output_shape_dtype=shapes)
    return jax.custom_batching.sequential_vmap(call)
