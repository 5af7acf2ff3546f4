"""A compiled model's loss over a whole data set, as an `Objective` of its flat weights.

The model runs with tensors in place of its variables, so an evaluation changes nothing in it. Seeds
and state are held at the values that they have at the start.

The data is cut into chunks, and each chunk into one piece per replica. A piece is a nest (x, y,
sample_weight). Its compiled loss counts in proportion to its mass, which is what that loss divides its
sum by. Its added losses count in proportion to its rows. A loss that depends on the cuts is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.keras_internals import all_layers
from multigrad.drivers.objective import Objective
from multigrad.drivers.survey import Survey
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.plugin import Purpose, plugin
from multigrad.engine.precision import full_precision
from multigrad.engine.rule import Pullback, Tensor
from multigrad.engine.shards import Shard, can_gather_rows, whole_batch
from multigrad.engine.tensors import cast, coarsest_epsilon, is_float, is_tensor, to_numpy
from multigrad.optimizers.bounds import box_of_weights
from multigrad.optimizers.methods.box import inside
from multigrad.optimizers.packing import Packing
from multigrad.transforms.jacobians import hvp
from multigrad.variables.functional import Outcome, functional
from multigrad.variables.models import loss_of_model, row_count

Compiled = Callable[..., list[Tensor]]
_EPSILONS = {"float64": 1e-6, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}
_LEAST_SCALE = 2.0**-10


class ModelObjective(Objective):
    """A model's loss, starting from its present weights. `data` is (x, y, sample_weight), as tensors."""

    def __init__(
        self, model: keras.Model, survey: Survey, data: Any, batch_size: int | None
    ) -> None:
        weights, engine = survey.weights, plugin()
        packing = Packing(weights)
        start = packing.join([_within_constraint(weight) for weight in weights])
        names = [weight.path for weight in weights]
        super().__init__(start, packing, box_of_weights(weights), weights, names)
        self.model, self.survey = model, survey
        self.epsilon = coarsest_epsilon(dtype_users(model))
        self.reductions = {
            getattr(loss, "reduction", None) for loss in nests.flatten(model.loss)[0]
        }
        self.with_gradient = self._compile(self._with_gradient)
        self.with_product = self._compile(self._with_product)
        with engine.replicas.of_model(model) as replica_count:
            self.totals = self._totals(data, batch_size)
            # These are arguments of each call, or a compiler would keep their first values.
            self.held = [engine.read(variable) for variable in survey.others]
            self.chunks = _cut(data, batch_size or row_count(data))
            if len(self.chunks) > 1 or replica_count > 1:
                self._require_same_however_split(data, batch_size, replica_count)
            if survey.renewed:
                self._require_loss_free_of_statistics()

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return self._scaled(self.with_gradient, x)

    def hvp(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        direction = plugin().as_tensor(v)
        return self._scaled(lambda *arguments: self.with_product(*arguments, direction), x)[1]

    def _scaled(self, derive: Compiled, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Scales the loss as `fit` does, or gradients would vanish in float16."""
        optimizer = self.model.optimizer
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return self._evaluate(derive, x, optimizer.loss_scale_factor or 1)
        scale = optimizer.initial_scale
        while True:
            loss, gradient = self._evaluate(derive, x, scale)
            if np.isfinite(gradient).all() or not np.isfinite(loss) or scale < _LEAST_SCALE:
                return loss, gradient
            scale /= 16

    def _evaluate(self, derive: Compiled, x: np.ndarray, scale: float) -> tuple[float, np.ndarray]:
        engine = plugin()
        vector, others = engine.as_tensor(x), self.held
        dy = engine.as_tensor(np.array(scale, x.dtype))
        loss, gradient = 0.0, np.zeros(x.shape, np.float64 if len(self.chunks) > 1 else x.dtype)
        with engine.replicas.of_model(self.model), engine.setting("repeatable"):
            engine.replicas.require_same([vector], "The processes took different steps.")
            for chunk in self.chunks:
                part_gradient, part, *new = waiting_as(
                    self.caller_at(x),
                    derive,
                    chunk,
                    dy,
                    vector,
                    others,
                    self.totals,
                )
                loss += float(to_numpy(part))
                gradient += to_numpy(part_gradient)
                # Each chunk gets its own dropout masks, and the same ones in every evaluation.
                choices = zip(new, others, self.survey.is_seed, strict=True)
                others = [moved if is_seed else held for moved, held, is_seed in choices]
        gradient /= scale
        return float(x.dtype.type(loss)), gradient.astype(x.dtype, copy=False)

    def current_point(self) -> np.ndarray:
        """What the model's weights hold now."""
        return self.packing.join([weight.numpy() for weight in self.weights])

    def set_weights(self, x: np.ndarray) -> None:
        plugin().assign(self.weights, self.packing.split_and_cast(x.copy()))

    # The model as a function of tensors.

    def _compile(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        def spread(chunk: Any, *shared: Any) -> list[Tensor]:
            return plugin().replicas.spread(lambda piece: function(piece, *shared), chunk)

        model = self.model
        purpose: Purpose = "xla" if model.jit_compile else "many calls"
        compiled = plugin().compile(spread, "eager" if model.run_eagerly else purpose)

        def run(*arguments: Any) -> list[Tensor]:
            with full_precision():  # In TF32, a line search sees mostly rounding.
                return compiled(*arguments)

        return run

    def _at(
        self, vector: Tensor, others: Sequence[Tensor], function: Callable[[], Any]
    ) -> Outcome[Any]:
        """Runs the function with these values in the weights and the other variables."""
        variables = [*self.weights, *self.survey.others]
        pure = functional(function, variables, differentiated_by="fit_full_batch")
        return pure([*self.packing.split_and_cast(vector), *others])

    def _forward(
        self, training: bool, piece: Any, vector: Tensor, others: Sequence[Tensor], totals: Tensor
    ) -> list[Tensor]:
        """Returns the piece's part of the loss, then the non-trainable variables' new values."""

        def losses() -> tuple[Tensor, Any]:
            loss = loss_of_model(self.model, *piece, training=training)
            if len(loss.shape):
                raise ValueError(
                    f"The loss has shape {tuple(loss.shape)}. Use a reduction that gives a scalar."
                )
            return loss, sum(ops.sum(cast(each, self.packing.dtype)) for each in self.model.losses)

        (loss, added), scope = self._at(vector, others, losses)
        share, row_share = ops.unstack(self._sizes(piece) / totals)
        part = share * cast(loss, self.packing.dtype) + (row_share - share) * added
        return [part, *[scope.get_current_value(variable) for variable in self.survey.others]]

    def _sizes(self, piece: Any) -> Tensor:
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
        (gradient,) = _pull_without_weights(pull, [scale, *[None] * len(new)])
        return [*plugin().replicas.sum([gradient, part]), *new]

    def _with_product(self, piece: Any, scale: Tensor, vector: Tensor, *rest: Any) -> list[Tensor]:
        """Like `_with_gradient`, for the Hessian's product with a direction, which is the last argument."""

        def scaled(vector: Tensor) -> tuple[Tensor, list[Tensor]]:
            results = self._forward(True, piece, vector, *rest[:-1])
            return scale * results[0], results

        (product,), (part, *new) = hvp(scaled, [vector], rest[-1:], has_aux=True)
        return [*plugin().replicas.sum([product, part]), *new]

    def _totals(self, data: Any, batch_size: int | None) -> Tensor:
        """The `_sizes` of all the data, in every process."""
        replicas = plugin().replicas
        if batch_size:
            message = "With a `batch_size`, fit_full_batch needs as many rows in every process."
            replicas.require_same([cast(row_count(data), "int32")], message)
        (totals,) = replicas.sum([own := self._sizes(data)])
        if self.reductions == {"sum"}:
            totals = ops.stack([own[0], totals[1]])
        return ops.where(totals == 0, ops.ones_like(totals), totals)

    def _near_start(self) -> np.ndarray:
        """A point for checks. At the start itself, zero weights could hide a term."""
        x = self.current_point()
        x += 0.1 * np.random.default_rng(0).normal(size=x.shape) * np.where(x, abs(x), 1)
        return inside(self.box, x)

    # Batch normalization.

    def update_batch_statistics(self, x: np.ndarray) -> None:
        """Gives batch normalization the statistics of the data at `x`, which it was trained with."""
        if renewed := self.survey.renewed:
            _, *values = self._run_from_statistics(x, 0)
            for variable, value in zip(self.survey.others, values, strict=True):
                if id(variable) in renewed:
                    variable.assign(value / renewed[id(variable)])

    def _run_from_statistics(self, x: np.ndarray, start: float) -> list[Tensor]:
        """The loss and the new values of the variables, with each moving statistic at `start`."""
        others = [
            ops.full_like(value, start) if id(variable) in self.survey.renewed else value
            for variable, value in zip(self.survey.others, self.held, strict=True)
        ]
        dy, vector = map(plugin().as_tensor, (np.ones((), x.dtype), x))
        with plugin().setting("repeatable"):
            return self.with_gradient(self.chunks[0], dy, vector, others, self.totals)[1:]

    def _require_loss_free_of_statistics(self) -> None:
        x = self._near_start()
        first, second = (to_numpy(self._run_from_statistics(x, at)[0]) for at in (1, 9))
        has_renorm = any(getattr(each, "renorm", False) for each in self.survey.norms)
        if abs(first - second) > 1e-5 * abs(first) or has_renorm:
            raise Unsupported.of(
                "solver",
                "The loss depends on moving statistics that training also updates, so it has no fixed "
                "minimum. A batch normalization with `renorm` does that, or one that is called both "
                "with and without `training`. Use `fit`.",
            )

    def loss_in_inference(self, x: np.ndarray) -> float:
        others = [plugin().read(variable) for variable in self.survey.others]
        evaluate = self._compile(lambda *arguments: self._forward(False, *arguments)[:1])
        (loss,) = evaluate(self.chunks[0], plugin().as_tensor(x), others, self.totals)
        return float(to_numpy(loss))

    # The check that the cuts don't matter.

    def _require_same_however_split(
        self, data: Any, batch_size: int | None, replica_count: int
    ) -> None:
        if self.survey.hides_losses:
            raise Unsupported.of(
                "solver",
                "This model draws random numbers and adds a loss only in training, so fit_full_batch "
                "can't check that the loss is the same however the rows are split. Add it in "
                "inference too, or use one device and `batch_size=None`.",
            )
        split_and_joined = self._compile(self._split_and_joined)
        shared = plugin().as_tensor(self._near_start()), self.held, self.totals

        def losses(chunks: Sequence[Any]) -> np.ndarray:
            parts = [split_and_joined(chunk, *shared) for chunk in chunks]
            return np.sum([[float(to_numpy(each)) for each in row] for row in parts], 0)

        split, joined = losses(self.chunks)
        if replica_count > 1:
            self._require_agreement(split, joined, "among the replicas", "Use one device")
        if batch_size and len(self.chunks) > 1:
            other, _ = losses(_cut(data, batch_size // 2 or 2))
            self._require_agreement(split, other, "by `batch_size`", "Pass `batch_size=None`")

    def _split_and_joined(self, piece: Any, *rest: Any) -> list[Tensor]:
        """A chunk's loss as the replicas add it up, and as one device would have it."""
        training = not any(self.survey.is_seed)  # Without dropout, if there is any.
        joined = split = self._forward(training, piece, *rest)[0]
        if can_gather_rows():
            chunk = Shard(nests.flatten(piece)[0][0], "fit_full_batch").gather(piece)
            with whole_batch():
                joined = self._forward(training, chunk, *rest)[0]
        return [*plugin().replicas.sum([split]), joined]

    def _require_agreement(self, a: float, b: float, how: str, remedy: str) -> None:
        rounding = max(_EPSILONS.get(layer.compute_dtype, 0) for layer in all_layers(self.model))
        if self.survey.norms or abs(a - b) > rounding * max(abs(a), abs(b)):
            cause = "a mask, a custom reduction or a summed `add_loss`"
            raise RefusedValue.of(
                "solver",
                f"This loss depends on how the rows are split {how}, through "
                f"{'batch normalization' if self.survey.norms else cause}. {remedy}, or make each "
                "term a mean over rows.",
            )


def dtype_users(model: keras.Model) -> dict[str, str]:
    """For each float dtype, a part that has it. A layer that only holds others computes nothing itself."""
    users = {
        layer.compute_dtype: f"the layer {layer.name!r}"
        for layer in reversed(all_layers(model))
        if not isinstance(layer, keras.layers.InputLayer)
        and (len(all_layers(layer)) == 1 or _has_own_weights(layer))
        and is_float(layer.compute_dtype)
    }
    weights = {weight.dtype: f"the weight {weight.path!r}" for weight in model.trainable_weights}
    return weights | users


def _has_own_weights(layer: keras.Layer) -> bool:
    inner = {
        id(weight) for each in all_layers(layer) if each is not layer for weight in each.weights
    }
    return any(id(weight) not in inner for weight in layer.weights)


def _pull_without_weights(pull: Pullback, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    gradients, scope = functional(pull)([], cotangents)
    for variable in scope.reads.values():
        if variable.trainable:
            raise RefusedValue.of(
                "closure",
                f"A custom gradient reads the weight {variable.path!r}, which does not hold the "
                "point being tried. Pass `weight.value` to that function as an argument.",
            )
    return gradients


def _within_constraint(weight: keras.Variable) -> np.ndarray:
    """Returns the weight with its constraint applied. A start outside could stay the best point for good."""
    if weight.constraint is None:
        return weight.numpy()
    return ops.convert_to_numpy(weight.constraint(plugin().read(weight)))


def _cut(data: Any, size: int) -> list[Any]:
    def chunk(start: int) -> Any:
        return nests.map_leaves(lambda leaf: leaf[start : start + size], data)

    rows = row_count(data)
    return [data] if size >= rows else [chunk(start) for start in range(0, rows, size)]
