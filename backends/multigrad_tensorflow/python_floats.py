"""Keeps Python floats in 64 bits while Keras's `floatx` is float64, as the other engines do."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Tensor

from multigrad_tensorflow.hooks import PYTHON_FLOATS


def follow_floatx() -> None:
    PYTHON_FLOATS["convert_to_tensor"].always(_convert)
    PYTHON_FLOATS["cast"].always(_cast)


def _convert(
    proceed: Callable[..., Tensor], value: Any, dtype: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    return proceed(
        value, tf.float64 if dtype is None and _is_wide(value) else dtype, *args, **kwargs
    )


def _cast(proceed: Callable[..., Tensor], x: Any, *args: Any, **kwargs: Any) -> Tensor:
    return proceed(tf.constant(x, tf.float64) if _is_wide(x) else x, *args, **kwargs)


def _is_wide(value: Any) -> bool:
    """Whether it is a Python float, or lists of Python numbers with a float among them."""
    if not isinstance(value, (float, list, tuple)) or keras.config.floatx() != "float64":
        return False
    return float in (kinds := set(map(type, tf.nest.flatten(value)))) and kinds <= {float, int}
