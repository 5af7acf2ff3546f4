"""Whether Keras computes in 64 bits. Its switch for that, the x64 mode, came with Keras 3.16."""

import contextlib
from collections.abc import Iterator

import keras
from multigrad.base.keras_internals import NARROWED_DTYPES

HAS_X64_MODE = hasattr(keras.config, "x64_mode")
X64_REMEDY = "`keras.config.set_x64_mode('explicit_x64')`" + (
    "" if HAS_X64_MODE else ", for which you need Keras 3.16 or later"
)


def keeps_64_bits() -> bool:
    """Whether `keras.ops` give 64-bit results for 64-bit inputs."""
    if HAS_X64_MODE:
        return keras.config.x64_mode() != "off"
    return NARROWED_DTYPES.get("float64") != "float32"


@contextlib.contextmanager
def keeping_64_bits() -> Iterator[None]:
    """A block in which they do, even in a Keras that has no x64 mode."""
    if HAS_X64_MODE:
        mode = keras.config.x64_mode()
        keras.config.set_x64_mode("explicit_x64")
        try:
            yield
        finally:
            keras.config.set_x64_mode(mode)
    else:
        narrowed = NARROWED_DTYPES.copy()
        NARROWED_DTYPES.clear()
        try:
            yield
        finally:
            NARROWED_DTYPES.update(narrowed)
