"""A compiled model's loss over a whole data set, as a function of its flat weights."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import all_layers
from multigrad.drivers.survey import LossDependencies
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, can_gather_rows, whole_batch
from multigrad.engine.tensors import cast, is_tensor
from multigrad.optimizers.bounds import box_of_weights
from multigrad.optimizers.methods.box import inside
from multigrad.optimizers.packing import Packing
from multigrad.variables.lifting import pull_without_weights, standing_in
from multigrad.variables.models import loss_of_model, row_count
from multigrad.variables.scope import VariableScope
from multigrad.variables.watch import being_trained

_EPSILONS = {"float64": 1e-6, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}
_LEAST_SCALE = 2.0**-10


class ModelObjective:
    """It is given data by `load`. An evaluation never changes the model's variables.

    The data is cut into chunks, and each chunk into one piece per replica. A piece is a nest (x, y,
    sample_weight). Its compiled loss counts in proportion to its mass, which is what that loss
    divides its sum by. Its added losses count in proportion to its rows.
    """

    def __init__(self, model: keras.Model, dependencies: LossDependencies) -> None:
        self.model, self.dependencies = model, dependencies
        self.weights, self.packing = model.trainable_variables, Packing(model.trainable_variables)
        self.box = box_of_weights(self.weights)
        self.epsilon = max(_EPSILONS.get(layer.compute_dtype, 0) for layer in all_layers(model))
        self.ids = set(map(id, self.weights))
        # These are passed as arguments too, or a compiler would keep the values that they have now.
        others = {
            id(each): each for each in [*model.non_trainable_variables, *dependencies.constants]
        }
        self.others = list(others.values())
        self.is_seed = [key in dependencies.seed_ids for key in others]
        self.norms = [
            layer
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization)
            and dependencies.write_counts[id(layer.moving_mean)]
        ]
        calls = [dependencies.write_counts[id(layer.moving_mean)] for layer in self.norms]
        # Those whose moving statistics may not come to equal the ones that they were trained with.
        self.inexact_norms = [
            layer
            for layer, count in zip(self.norms, calls, strict=True)
            if count > 1 or layer.momentum >= 1
        ]
        # The share of a moving statistic that one call of the model replaces.
        self.renewed = {
            id(variable): 1 - layer.momentum**count
            for layer, count in zip(self.norms, calls, strict=True)
            for variable in (layer.moving_mean, layer.moving_variance)
            if layer.momentum < 1
        }
        self.reductions = {
            getattr(loss, "reduction", None) for loss in nests.flatten(model.loss)[0]
        }
        self.with_gradient = self.compile(self._with_gradient)
        self.split_and_joined = self.compile(self._split_and_joined)

    def compile(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        def spread(chunk: Any, *shared: Any) -> list[Tensor]:
            return plugin().replicas.spread(lambda piece: function(piece, *shared), chunk)

        model = self.model
        compiled = plugin().compile(spread, eager=model.run_eagerly, jit=bool(model.jit_compile))

        def run(*arguments: Any) -> list[Tensor]:
            with plugin().full_precision():  # In TF32, a line search sees mostly rounding.
                return compiled(*arguments)

        return run

    def standing_in(
        self, vector: Tensor, others: Sequence[Tensor]
    ) -> contextlib.AbstractContextManager[VariableScope]:
        values = [*self.packing.split_and_cast(vector), *others]
        return standing_in(
            "fit_full_batch", zip([*self.weights, *self.others], values, strict=True)
        )

    def _forward(
        self, training: bool, piece: Any, vector: Tensor, others: Sequence[Tensor], totals: Tensor
    ) -> list[Tensor]:
        """Returns the piece's part of the loss, then the non-trainable variables' new values."""
        with self.standing_in(vector, others) as scope:
            loss = loss_of_model(self.model, *piece, training=training)
            if len(loss.shape):
                raise ValueError(
                    f"The loss has shape {tuple(loss.shape)}. Use a reduction that gives a scalar."
                )
            added = sum(ops.sum(cast(each, self.packing.dtype)) for each in self.model.losses)
        share, row_share = ops.unstack(self.sizes(piece) / totals)
        part = share * cast(loss, self.packing.dtype) + (row_share - share) * added
        return [part, *[scope.get_current_value(variable) for variable in self.others]]

    def sizes(self, piece: Any) -> Tensor:
        """The piece's mass, and its number of rows."""
        mass = rows = row_count(piece)
        if self.reductions == {"sum"}:
            mass = 1
        elif self.reductions == {"mean_with_sample_weight"} and is_tensor(piece[2]):
            mass = ops.sum(cast(piece[2], self.packing.dtype))
        return ops.stack([cast(each, self.packing.dtype) for each in (mass, rows)])

    def _with_gradient(self, piece: Any, scale: Tensor, vector: Tensor, *rest: Any) -> list[Tensor]:
        (part, *new), pull = plugin().vjp(
            lambda vector: self._forward(True, piece, vector, *rest), [vector]
        )
        (gradient,) = pull_without_weights(pull, [scale, *[None] * len(new)])
        return [*plugin().replicas.sum([gradient, part]), *new]

    def _split_and_joined(self, piece: Any, *rest: Any) -> list[Tensor]:
        """A chunk's loss as the replicas add it up, and as one device would have it."""
        training = not any(self.is_seed)  # Without dropout, if there is any.
        joined = split = self._forward(training, piece, *rest)[0]
        if can_gather_rows():
            chunk = Shard(nests.flatten(piece)[0][0], "fit_full_batch").gather(piece)
            with whole_batch():
                joined = self._forward(training, chunk, *rest)[0]
        return [*plugin().replicas.sum([split]), joined]

    def load(self, data: Any, batch_size: int | None, replica_count: int) -> None:
        engine, rows = plugin(), row_count(data)
        if batch_size:
            message = "With a `batch_size`, fit_full_batch needs as many rows in every process."
            engine.replicas.require_same([cast(rows, "int32")], message)
        (totals,) = engine.replicas.sum([own := self.sizes(data)])
        if self.reductions == {"sum"}:
            totals = ops.stack([own[0], totals[1]])
        self.totals = ops.where(totals == 0, ops.ones_like(totals), totals)
        self.held = [engine.read(variable) for variable in self.others]
        self.chunks = _cut(data, batch_size or rows)
        if len(self.chunks) > 1 or replica_count > 1:
            self._require_same_however_split(data, batch_size, replica_count)
        if self.renewed:
            self._require_loss_free_of_statistics()

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Scales the loss as `fit` does, or gradients would vanish in float16."""
        optimizer = self.model.optimizer
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return self._evaluate(x, optimizer.loss_scale_factor or 1)
        scale = optimizer.initial_scale
        while True:
            loss, gradient = self._evaluate(x, scale)
            if np.isfinite(gradient).all() or not np.isfinite(loss) or scale < _LEAST_SCALE:
                return loss, gradient
            scale /= 16

    def _evaluate(self, x: np.ndarray, scale: float) -> tuple[float, np.ndarray]:
        engine = plugin()
        vector, others = engine.from_numpy(x), self.held
        dy = engine.from_numpy(np.array(scale, x.dtype))
        loss, gradient = 0.0, np.zeros(x.shape, np.float64 if len(self.chunks) > 1 else x.dtype)
        with engine.replicas.of_model(self.model), engine.repeatable(), being_trained(self.ids):
            engine.replicas.require_same([vector], "The processes took different steps.")
            for chunk in self.chunks:
                part_gradient, part, *new = self.with_gradient(
                    chunk, dy, vector, others, self.totals
                )
                loss += float(engine.to_numpy(part))
                gradient += engine.to_numpy(part_gradient)
                # Each chunk gets its own dropout masks, and the same ones in every evaluation.
                choices = zip(new, others, self.is_seed, strict=True)
                others = [moved if is_seed else held for moved, held, is_seed in choices]
        gradient /= scale
        return float(x.dtype.type(loss)), gradient.astype(x.dtype, copy=False)

    def update_batch_statistics(self, x: np.ndarray) -> None:
        """Gives batch normalization the statistics of the data at `x`, which it was trained with."""
        if not self.renewed:
            return
        for variable, value in zip(self.others, self._run_from_statistics(x, 0)[1:], strict=True):
            if id(variable) in self.renewed:
                variable.assign(value / self.renewed[id(variable)])

    def _run_from_statistics(self, x: np.ndarray, start: float) -> list[Tensor]:
        """The loss and the new values of the variables, with each moving statistic at `start`."""
        others = [
            ops.full_like(value, start) if id(variable) in self.renewed else value
            for variable, value in zip(self.others, self.held, strict=True)
        ]
        dy, vector = map(plugin().from_numpy, (np.ones((), x.dtype), x))
        with plugin().repeatable():
            return self.with_gradient(self.chunks[0], dy, vector, others, self.totals)[1:]

    def _require_loss_free_of_statistics(self) -> None:
        x = self.near_start()
        first, second = (plugin().to_numpy(self._run_from_statistics(x, at)[0]) for at in (1, 9))
        has_renorm = any(getattr(each, "renorm", False) for each in self.norms)
        if abs(first - second) > 1e-5 * abs(first) or has_renorm:
            raise NotImplementedError(
                "The loss depends on moving statistics that training also updates, so it has no fixed "
                "minimum. A batch normalization with `renorm` does that, or one that is called both "
                "with and without `training`. Use `fit`."
            )

    def loss_in_inference(self, x: np.ndarray) -> float:
        others = [plugin().read(variable) for variable in self.others]
        evaluate = self.compile(lambda *arguments: self._forward(False, *arguments)[:1])
        (loss,) = evaluate(self.chunks[0], plugin().from_numpy(x), others, self.totals)
        return float(plugin().to_numpy(loss))

    def near_start(self) -> np.ndarray:
        """A point for checks. At the start itself, zero weights could hide a term."""
        x = self.packing.join([weight.numpy() for weight in self.weights])
        x += 0.1 * np.random.default_rng(0).normal(size=x.shape) * np.where(x, abs(x), 1)
        return inside(self.box, x)

    def _require_same_however_split(
        self, data: Any, batch_size: int | None, replica_count: int
    ) -> None:
        if self.dependencies.hides_losses:
            raise NotImplementedError(
                "This model draws random numbers and adds a loss only in training, so fit_full_batch "
                "can't check that the loss is the same however the rows are split. Add it in "
                "inference too, or use one device and `batch_size=None`."
            )
        shared = plugin().from_numpy(self.near_start()), self.held, self.totals

        def losses(chunks: Sequence[Any]) -> np.ndarray:
            parts = [self.split_and_joined(chunk, *shared) for chunk in chunks]
            return np.sum([[float(plugin().to_numpy(each)) for each in row] for row in parts], 0)

        split, joined = losses(self.chunks)
        if replica_count > 1 and not self._agree(split, joined):
            raise self._split_error("among the replicas", "Use one device")
        if batch_size and len(self.chunks) > 1:
            other, _ = losses(_cut(data, batch_size // 2 or 2))
            if not self._agree(split, other):
                raise self._split_error("by `batch_size`", "Pass `batch_size=None`")

    def _agree(self, a: float, b: float) -> bool:
        return not self.norms and not abs(a - b) > self.epsilon * max(abs(a), abs(b))

    def _split_error(self, how: str, remedy: str) -> Exception:
        cause = "a mask, a custom reduction or a summed `add_loss`"
        return ValueError(
            f"This loss depends on how the rows are split {how}, through "
            f"{'batch normalization' if self.norms else cause}. {remedy}, or make each term a mean "
            "over rows."
        )


def _cut(data: Any, size: int) -> list[Any]:
    def chunk(start: int) -> Any:
        return nests.map_leaves(lambda leaf: leaf[start : start + size], data)

    rows = row_count(data)
    return [data] if size >= rows else [chunk(start) for start in range(0, rows, size)]
