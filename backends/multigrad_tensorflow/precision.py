"""Full float32 products, for TensorFlow as the backend and as a guest."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from multigrad.extend import SharedSetting


def without_tf32() -> SharedSetting:
    return _tf32_off


@SharedSetting
@contextlib.contextmanager
def _tf32_off() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
