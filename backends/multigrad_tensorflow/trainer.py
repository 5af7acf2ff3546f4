"""What Keras's TensorFlow trainer does differently."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from multigrad.extend import Plugin
from multigrad.extend._bundled import OwnStep

_NO_LOGS = "<no logs>"
_as_written = tf.autograph.experimental.do_not_convert


class TensorFlowTrainer(Plugin):
    def step_function(
        self, step: OwnStep, make: Callable[[Callable[..., Any]], Callable[..., Any]]
    ) -> Callable[..., Any]:
        """Keras passes the logs through a `tf.Optional`, which must hold something."""

        def method(data: Any) -> Any:
            logs = step(data)
            return {_NO_LOGS: tf.zeros(())} if isinstance(logs, dict) and not logs else logs

        function = make(_as_written(method))

        def run(*args: Any) -> Any:
            logs = function(*args)
            return {} if isinstance(logs, dict) and _NO_LOGS in logs else logs

        return step.guarded(run)

    def is_end_of_data(self, error: BaseException) -> bool:
        return isinstance(error, (StopIteration, tf.errors.OutOfRangeError))
