"""Full float32 products, for TensorFlow as the backend and as a guest."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from multigrad.extend import shared_by_threads


@shared_by_threads
@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
