"""Keras's version, and whether it computes in 64 bits, for which Keras 3.16 has the x64 mode."""

import contextlib

import keras
from multigrad.base.keras_internals import NARROWED_DTYPES

KERAS_VERSION = tuple(map(int, keras.version().split(".")[:2]))
HAS_X64_MODE = hasattr(keras.config, "x64_mode")
X64_REMEDY = "`multigrad.use_float64()`"


def keeps_64_bits() -> bool:
    """Whether `keras.ops` give 64-bit results for 64-bit inputs."""
    if HAS_X64_MODE:
        return keras.config.x64_mode() != "off"
    return NARROWED_DTYPES.get("float64") != "float32"


def keeping_64_bits() -> contextlib.ExitStack:
    """Makes `keras.ops` keep 64 bits until the result is closed, even in a Keras with no x64 mode."""
    if not HAS_X64_MODE:
        return _not_narrowing(*NARROWED_DTYPES)
    undo = contextlib.ExitStack()
    undo.callback(keras.config.set_x64_mode, keras.config.x64_mode())
    keras.config.set_x64_mode("explicit_x64")
    return undo


def defaulting_to_float64() -> contextlib.ExitStack:
    """Like `keeping_64_bits`, and also makes float64 the dtype of layers and of Python floats."""
    undo = keeping_64_bits()
    # Even in the x64 mode, Keras narrows a result that only Python floats went into.
    undo.push(_not_narrowing("float64", "complex128"))
    undo.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
    undo.callback(keras.config.set_floatx, keras.config.floatx())
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    return undo


def _not_narrowing(*dtypes: str) -> contextlib.ExitStack:
    removed = {each: NARROWED_DTYPES.pop(each) for each in dtypes if each in NARROWED_DTYPES}
    undo = contextlib.ExitStack()
    undo.callback(NARROWED_DTYPES.update, removed)
    return undo
