"""Replicas under `tf.distribute`: one thread each, on mirrored variables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Replicas, Tensor, Unsupported, mode, noting

from multigrad_tensorflow.hooks import GRADIENT_SUMS, LOSS_SCALING


class StrategyReplicas(Replicas):
    def devices(self) -> list[str]:
        found = tf.config.list_logical_devices()
        return [each.name.removeprefix("/device:").lower() for each in found]

    def position(self) -> tuple[int, int]:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return 0, 1
        index = tf.get_static_value(context.replica_id_in_sync_group)
        return int(index), context.num_replicas_in_sync

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.position()[1] == 1:
            return list(tensors)
        if "requests_to_repeat" in mode().notes:  # It is in the sample trace of a loop's body.
            raise Unsupported.of(
                "replicas",
                "On TensorFlow, replicas can't exchange values inside a multigrad loop or checkpoint, as "
                "`wrt=`, an optimizer, `mg.random.Dropout` or a stateful layer must. Use a Python loop.",
            )
        dense = [tf.convert_to_tensor(x) for x in tensors]
        return list(tf.distribute.get_replica_context().all_reduce("sum", dense))

    def update(self, apply: Callable[..., None], gradients: Sequence[Any], loss: Any) -> None:
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            return apply(gradients, loss)
        values = [*gradients, loss]  # Keras has divided them by the number of replicas.
        if mode().notes.get("gradients_are_whole"):
            values = [None if x is None else x / self.position()[1] for x in values]
        sums = self.sum([x for x in values if x is not None])

        def once(strategy: Any, sums: Any) -> None:
            """Between the replicas, an assignment reaches every copy of a variable."""
            first = iter(strategy.experimental_local_results(sums)[0])
            *gradients, loss = [None if x is None else next(first) for x in values]
            apply(gradients, loss)

        return tf.distribute.get_replica_context().merge_call(once, args=(sums,))

    def checked_same(self, tensors: Sequence[Tensor], message: str) -> list[Tensor]:
        if not tensors or (count := self.position()[1]) == 1:
            return list(tensors)
        wide = [tf.cast(tf.convert_to_tensor(x), tf.float64) for x in tensors]
        own = tf.stack([[tf.reduce_sum(x), tf.reduce_sum(x * x)] for x in wide])
        gaps = tf.abs(self.sum([own])[0] / count - own)
        (differing,) = self.sum([tf.reduce_sum(tf.cast(gaps > 1e-9 * tf.abs(own), tf.float32))])
        with tf.control_dependencies([tf.debugging.Assert(differing == 0, [message])]):
            return [tf.identity(x) for x in tensors]

    @contextlib.contextmanager
    def of_model(self, model: keras.Model) -> Iterator[int]:
        strategy = model.distribute_strategy
        is_entered = strategy is tf.distribute.get_strategy()
        with contextlib.nullcontext() if is_entered else strategy.scope():
            yield strategy.num_replicas_in_sync

    def spread(self, function: Callable[[Any], Any], rows: Any) -> Any:
        strategy = tf.distribute.get_strategy()
        count, size = strategy.num_replicas_in_sync, _row_count(rows)
        if count == 1 or size < count:
            return function(rows)

        @tf.autograph.experimental.do_not_convert
        def on_own_rows() -> Any:
            index, _ = self.position()
            own = slice(size * index // count, size * (index + 1) // count)
            return function(tf.nest.map_structure(lambda x: None if x is None else x[own], rows))

        return strategy.experimental_local_results(strategy.run(on_own_rows))[0]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        # TensorFlow has no public way to leave a strategy's scope for a while.
        graph = tf.compat.v1.get_default_graph()
        stack, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
        try:
            yield
        finally:
            graph._distribution_strategy_stack = stack


@contextlib.contextmanager
def with_whole_gradients(count: int) -> Iterator[None]:
    """A block on one of `count` replicas, in which a loss is a plain mean, and a gradient the batch's."""

    def average(proceed: Callable[..., Any], optimizer: Any, pairs: Any) -> Any:
        """An update needs mirrored values, so equal gradients must be summed all the same."""
        return proceed(optimizer, [(gradient / count, weight) for gradient, weight in pairs])

    if count == 1:
        yield
        return
    with (
        noting(gradients_are_whole=True),
        LOSS_SCALING.by(lambda _, loss: loss),
        GRADIENT_SUMS.by(average),
    ):
        yield


def _row_count(rows: Any) -> int:
    return next(x for x in tf.nest.flatten(rows) if x is not None).shape[0]
