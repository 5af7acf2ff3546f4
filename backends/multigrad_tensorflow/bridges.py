"""Puts JAX code into TensorFlow's own graph, by `jax2tf.convert`. It then runs under XLA, and exports."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf
from multigrad.extend import ForeignFunction, ResultSpec, Tensor, Unsupported

from multigrad_tensorflow.exports import under_xla


def call_jax(
    foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
) -> Sequence[Tensor] | None:
    """Calls JAX code in a graph. Returns `None` if only a callback can, or eagerly, where one is quicker."""
    if tf.executing_eagerly():
        return None
    import jax
    from jax.experimental import jax2tf
    from multigrad_jax.versions import enable_x64

    is_wide = any(x.dtype in (tf.float64, tf.complex128) for x in inputs)
    with enable_x64(True) if is_wide else contextlib.nullcontext():
        narrowed = (
            inputs if jax.config.jax_enable_x64 else [_narrowed(x, foreign.label) for x in inputs]
        )
        for shapes in _namings(inputs):
            converted = jax2tf.convert(
                foreign.function,
                with_gradient=False,
                polymorphic_shapes=shapes,
                native_serialization_platforms=_platforms(),
            )
            try:
                return converted(*narrowed)
            except Exception as error:
                # The code has run on known sizes, so the fault is the converter's: the code needs a size,
                # or holds a callback. JAX reports those in exceptions of many types.
                failure = f"{type(error).__name__}: {error}"
    if under_xla():
        raise Unsupported.of(
            "compile",
            f"{foreign.label} can't run under XLA, as `jax2tf` can't convert it. If it needs a size that "
            "is not known yet, give that in `keras.Input`. Or pass `jit_compile=False` to `compile`. "
            f"The converter raised {failure}",
        )
    return None


def _platforms() -> list[str]:
    """Where TensorFlow may run the program. By default JAX would lower it only for its own device."""
    gpu = "rocm" if tf.test.is_built_with_rocm() else "cuda"
    kinds = {"GPU": gpu, "TPU": "tpu"}
    return ["cpu", *(name for kind, name in kinds.items() if tf.config.list_logical_devices(kind))]


def _namings(inputs: Sequence[Tensor]) -> list[list[str]]:
    """Ways to name the unknown sizes: first each by itself, and then one name per axis."""

    def named(name: Callable[[int, int], str]) -> list[str]:
        return [
            ", ".join(
                name(index, axis) if size is None else str(size)
                for axis, size in enumerate(x.shape)
            )
            for index, x in enumerate(inputs)
        ]

    apart, shared = named(lambda index, axis: f"n{index}_{axis}"), named(lambda _, axis: f"n{axis}")
    return [apart] if apart == shared else [apart, shared]


def _narrowed(x: Tensor, label: str) -> Tensor:
    if x.dtype != tf.int64:
        return x
    narrow = tf.cast(x, tf.int32)
    if under_xla():
        raise Unsupported.of(
            "compile",
            f"{label} got int64 values, which JAX narrows, and XLA drops the check that they fit. Cast "
            "them to int32, set `JAX_ENABLE_X64=1`, or pass `jit_compile=False` to `compile`.",
        )
    message = f"{label} got integers beyond int32. Set `JAX_ENABLE_X64=1`."
    with tf.control_dependencies(
        [tf.debugging.assert_equal(tf.cast(narrow, tf.int64), x, message)]
    ):
        return tf.identity(narrow)
