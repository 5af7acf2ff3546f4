"""Gives a model's objective the residuals and the Jacobian that Levenberg-Marquardt needs.

The loss is Σ w·(output − target)², where w blends sample weights, masks, loss weights and the
reduction. Keras's own loss is differentiated to find w, so none of that is worked out again here.

The Jacobian is made of each row's own gradient, a group of rows at a time. So a model whose rows
affect each other is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import data_loss, with_mask_of
from multigrad.drivers.model_objective import ModelObjective, dtype_users
from multigrad.drivers.objective import refuse_dropout, refuse_half_precision
from multigrad.drivers.survey import Survey
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, to_numpy
from multigrad.optimizers.methods.box import inside
from multigrad.optimizers.methods.gauss_newton import form_that_fits
from multigrad.optimizers.methods.method import require_room
from multigrad.transforms.gradients import grad, value_and_grad, vjp
from multigrad.transforms.jacobians import jacobian
from multigrad.transforms.mapping import vmap
from multigrad.variables.models import row_count, unwrapped
from multigrad.variables.scope import Scope

_LABEL = "LevenbergMarquardt"
_ENTRIES_AT_ONCE = 2**20  # Of the Jacobian.


def refuse_other_losses(model: keras.Model, survey: Survey, replica_count: int) -> None:
    """Refuses what is not a sum of squares over separate rows, as far as the model's parts show it."""
    problems = [
        f"the loss {getattr(loss, 'name', getattr(loss, '__name__', loss))!r}"
        for loss in nests.flatten(model.loss)[0]
        if not _is_squared_error(loss)
    ]
    if type(model).compute_loss is not keras.Model.compute_loss:
        problems.append("its own `compute_loss`")
    if survey.adds_losses:
        problems.append("a loss from `add_loss` or an activity regularizer")
    problems += [
        f"a regularizer other than L2 on {weight.path!r}"
        for weight in model.trainable_weights
        if _ridge_of(weight.regularizer) is None
    ]
    if problems:
        raise ValueError(
            f"{_LABEL} needs a sum of squares, and this model has {problems[0]}. Return each residual as "
            'an output, and compile with "mse". Or use LBFGS.'
        )
    refuse_half_precision(_LABEL, dtype_users(model))
    if survey.uses_dropout:
        refuse_dropout(_LABEL, "LBFGS")
    if survey.written:
        raise Unsupported.of(
            "solver",
            f"{_LABEL} differentiates each row alone, but this model writes {survey.written[0].path!r} "
            "when it is called, as dropout, batch normalization and stateful layers do. Call that layer "
            "with `training=False`, or use LBFGS.",
        )
    if replica_count > 1:
        raise Unsupported.of("replicas", f"{_LABEL} runs on one replica. On several, use LBFGS.")


def _is_squared_error(loss: Any) -> bool:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    return loss is keras.losses.mean_squared_error or type(loss) is keras.losses.MeanSquaredError


def _ridge_of(regularizer: Any) -> float | None:
    """The factor on a weight's squares, or `None` for another kind of penalty."""
    is_l2 = type(regularizer) in (keras.regularizers.L2, keras.regularizers.L1L2)
    if is_l2 and not getattr(regularizer, "l1", 0):
        return float(regularizer.l2)
    return 0.0 if regularizer is None else None


class ModelSquares(ModelObjective):
    """The objective of a model that `refuse_other_losses` has passed."""

    def __init__(
        self, model: keras.Model, survey: Survey, data: Any, batch_size: int | None
    ) -> None:
        super().__init__(model, survey, data, batch_size)
        factors = [_ridge_of(weight.regularizer) for weight in self.weights]
        self.ridge = np.repeat(np.array(factors, np.float64), self.packing.sizes)
        self.weighted = self._compile(self._weighted)
        self.row_jacobians = self._compile(self._row_jacobians)
        self.alone_and_together = self._compile(self._alone_and_together)
        self.roots: list[np.ndarray] = []  # Each chunk's √w, by rows. `residuals` sets them.
        x = self._near_start()
        residuals, roots, loss = self._weigh(x)
        self._require_room(roots, unwrapped(model.optimizer).max_matrix_bytes)
        self._require_one_target_each(residuals, loss)
        self._require_separate_rows(x, roots)

    def _outputs(self, x: Any, vector: Tensor, others: Sequence[Tensor]) -> Any:
        outputs, _ = self._at(vector, others, lambda: self.model(x, training=True))
        return nests.map_leaves(lambda y: with_mask_of(y, cast(y, self.packing.dtype)), outputs)

    def _weighted(self, piece: Any, vector: Tensor, others: Any, totals: Tensor) -> list[Tensor]:
        """Returns w·(output − target) and w, each by rows, and the piece's part of the loss."""
        x, y, sample_weight = piece
        outputs = self._outputs(x, vector, others)
        share = self._sizes(piece)[0] / totals[0]

        def loss(outputs: Any, y: Any) -> Tensor:
            # The scope drops the updates to each output's loss metric.
            value = Scope().run(data_loss, self.model, y, outputs, sample_weight)
            return share * cast(value, self.packing.dtype)

        part, slopes = value_and_grad(loss)(outputs, y)
        ones = nests.map_leaves(lambda each: with_mask_of(each, ops.ones_like(each)), outputs)
        weights = grad(loss)(ones, nests.map_leaves(ops.zeros_like, y))
        return [
            _by_rows(slopes, row_count(piece)) / 2,
            _by_rows(weights, row_count(piece)) / 2,
            part,
        ]

    def _outputs_of_row(self, row: Any, vector: Tensor, others: Any) -> Tensor:
        batch = nests.map_leaves(lambda leaf: leaf[None], row)
        return _by_rows(self._outputs(batch, vector, others), 1)[0]

    def _row_jacobians(self, x: Any, vector: Tensor, others: Any) -> list[Tensor]:
        def of_row(row: Any) -> Tensor:
            return jacobian(lambda at: self._outputs_of_row(row, at, others), mode="auto")(vector)

        return [vmap(of_row)(x)]

    def _alone_and_together(
        self, x: Any, vector: Tensor, others: Any, seeds: Tensor
    ) -> list[Tensor]:
        """The outputs row by row and as a batch, and the gradient of the batch's, blended by `seeds`."""
        batch, pull = vjp(lambda at: _by_rows(self._outputs(x, at, others), row_count(x)), vector)
        return [vmap(lambda row: self._outputs_of_row(row, vector, others))(x), batch, *pull(seeds)]

    def _run(
        self, function: Callable[..., Any], data: Any, x: np.ndarray, *rest: Any
    ) -> list[np.ndarray]:
        caller = self.caller_at(x, x.size)
        results = waiting_as(caller, function, data, plugin().as_tensor(x), self.held, *rest)
        return list(map(to_numpy, results))

    def residuals(self, x: np.ndarray) -> np.ndarray:
        residuals, self.roots, _ = self._weigh(x)
        return residuals

    def _weigh(self, x: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], float]:
        """The residuals, each chunk's √w, and the loss as Keras has it."""
        parts, roots, total = [], [], 0.0
        for chunk in self.chunks:
            slopes, weights, loss = self._run(self.weighted, chunk, x, self.totals)
            if (weights < 0).any():
                raise ValueError(
                    f"{_LABEL} needs a sum of squares, so no sample or loss weight below 0."
                )
            roots.append(root := np.sqrt(weights))
            parts.append(
                np.divide(slopes, root, out=np.zeros_like(slopes), where=root != 0).ravel()
            )
            total += float(loss)
        return np.concatenate(parts), roots, total

    def jacobian(self, x: np.ndarray) -> Iterator[np.ndarray]:
        for chunk, root in zip(self.chunks, self.roots, strict=True):
            for rows, block in self._blocks(chunk[0], root.size, x):
                yield (block * root[rows, :, None]).reshape(-1, x.size)

    def _blocks(
        self, inputs: Any, outputs: int, x: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Each group of rows, with the Jacobians of their outputs."""
        for group, start, repeated in _groups(inputs, outputs * x.size):
            block = self._run(self.row_jacobians, group, x)[0][repeated:]
            yield slice(start, start + len(block)), block

    def _require_room(self, roots: list[np.ndarray], limit: float) -> None:
        """Checks the memory for the linear system and for the largest block, before any Jacobian is taken."""
        unknowns, (rows, outputs) = self.start.size, roots[0].shape
        form_that_fits(_LABEL, sum(root.size for root in roots), unknowns, limit)
        block = _group_size(rows, rows * outputs * unknowns) * outputs, unknowns
        if math.prod(block) > 2 * _ENTRIES_AT_ONCE:  # Only then does one row set its size.
            require_room(_LABEL, block, 8, limit, "LBFGS")

    @property
    def _tolerance(self) -> float:
        return max(1e3 * self.epsilon, 1e-5)

    def _require_one_target_each(self, residuals: np.ndarray, loss: float) -> None:
        if abs(np.sum(residuals.astype(np.float64) ** 2) - loss) > self._tolerance * loss:
            raise ValueError(
                f"{_LABEL} needs one target for each entry of the outputs, and this loss broadcasts "
                "them. Give `y` the shape of the outputs."
            )

    def _require_separate_rows(self, x: np.ndarray, roots: list[np.ndarray]) -> None:
        """Compares each row alone with its chunk."""
        # Among many rows, rounding may put one on the other side of a kink. Twice is no chance.
        points = x, inside(self.box, x * x.dtype.type(1.001))
        for chunk, root in zip(self.chunks, roots, strict=True):
            if all(self._rows_interact(chunk[0], root.shape, at) for at in points):
                raise Unsupported.of(
                    "solver",
                    f"{_LABEL} differentiates each row alone, which for this model gives another result "
                    "than the batch does. Its rows affect each other, or a backward is not linear in dy. "
                    "Use LBFGS, or `multigrad.least_squares`.",
                )

    def _rows_interact(self, inputs: Any, shape: tuple[int, ...], x: np.ndarray) -> bool:
        """Compares the outputs one by one, and then the gradient of a random blend of them."""
        tolerance = 10 * self._tolerance
        seeds = np.random.default_rng(0).normal(size=shape).astype(x.dtype)
        alone, batch, gradient = self._run(
            self.alone_and_together, inputs, x, plugin().as_tensor(seeds)
        )
        typical = np.abs(np.where(np.isfinite(batch), batch, 0)).mean()
        if not np.isclose(alone, batch, tolerance, tolerance * typical, equal_nan=True).all():
            return True
        gap, squared_size = gradient.astype(np.float64), 0.0
        for rows, block in self._blocks(inputs, seeds.size, x):
            gap -= np.tensordot(seeds[rows], block, 2)
            squared_size += float(np.linalg.norm(block)) ** 2
        return bool(gap @ gap > tolerance**2 * squared_size)


def _by_rows(outputs: Any, rows: int) -> Tensor:
    """Joins all the outputs into one matrix."""
    leaves = nests.flatten(outputs)[0]
    if not all(len(y.shape) and y.shape[0] == rows for y in leaves):
        raise Unsupported.of(
            "solver",
            f"{_LABEL} needs outputs with one row per row of input. For {rows}, this model gave "
            f"{nests.outline_of(outputs):.200}. Use `multigrad.least_squares`.",
        )
    return ops.concatenate([ops.reshape(y, (rows, -1)) for y in leaves], axis=1)


def _group_size(rows: int, entries: int) -> int:
    return min(rows, max(2, math.ceil(rows / math.ceil(entries / _ENTRIES_AT_ONCE))))


def _groups(inputs: Any, entries: int) -> Iterator[tuple[Any, int, int]]:
    """Cuts rows whose Jacobian has so many entries into groups of one size, which compile once.

    Each comes with its first new row, and how many rows before that it repeats.
    """
    rows = row_count(inputs)
    size = _group_size(rows, entries)
    for start in range(0, rows, size):
        first = min(start, rows - size)
        group = nests.map_leaves(operator.itemgetter(slice(first, first + size)), inputs)
        yield group, start, start - first
