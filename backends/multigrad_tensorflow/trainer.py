"""What Keras's TensorFlow trainer does differently."""

import tensorflow as tf
from multigrad.extend import Plugin


class TensorFlowTrainer(Plugin):
    def is_end_of_data(self, error: BaseException) -> bool:
        return isinstance(error, (StopIteration, tf.errors.OutOfRangeError))
