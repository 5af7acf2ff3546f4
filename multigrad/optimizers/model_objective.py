"""A compiled model's loss over a whole data set, as a function of its flat weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.core import nests
from multigrad.core.contract import Tensor
from multigrad.core.discovery import plugin
from multigrad.core.tensors import cast, is_float, is_tensor, widest
from multigrad.layers.traversal import all_layers
from multigrad.optimizers.vector import Packing

Chunk = tuple[Any, Tensor]  # (x, y, sample_weight), and the shares of the loss and of added losses.


class ModelObjective:
    """Made once per `compile`, and given data by `load`. It never changes the model's variables."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.weights, self.others = model.trainable_variables, model.non_trainable_variables
        self.packing = Packing(self.weights)
        stored = {id(weight) for weight in model.non_trainable_weights}
        self.is_seed = [id(variable) not in stored for variable in self.others]
        self.norms = [
            layer
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]
        jit, eager = bool(model.jit_compile), model.run_eagerly
        self.with_gradient = plugin().compile(self._with_gradient, eager=eager, jit=jit)
        self.in_inference = plugin().compile(
            functools.partial(self.forward, False), eager=eager, jit=jit
        )

    def forward(
        self, training: bool, vector: Tensor, others: Sequence[Tensor], chunk: Chunk
    ) -> list[Tensor]:
        """Returns the chunk's part of the loss, then the non-trainable variables' new values."""
        (x, y, sample_weight), shares = chunk
        values = [*self.packing.split_and_cast(vector), *others]
        mapping = list(zip([*self.weights, *self.others], values, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            loss = loss_of_model(self.model, x, y, sample_weight, training)
            if len(loss.shape):
                raise ValueError(
                    f"The loss has shape {tuple(loss.shape)}. Use a reduction that gives a scalar."
                )
            added = sum(ops.sum(cast(each, self.packing.dtype)) for each in self.model.losses)
        part = shares[0] * cast(loss, self.packing.dtype) + (shares[1] - shares[0]) * added
        return [part, *[scope.get_current_value(variable) for variable in self.others]]

    def _with_gradient(
        self, vector: Tensor, others: Sequence[Tensor], chunk: Chunk
    ) -> list[Tensor]:
        results, pull = plugin().vjp(
            lambda vector: self.forward(True, vector, others, chunk), [vector]
        )
        return [*pull([ops.ones_like(results[0]), *[None] * len(others)]), *results]

    def load(self, data: Any, batch_size: int | None) -> None:
        self.held = [plugin().read(variable) for variable in self.others]
        rows = nests.flatten(data)[0][0].shape[0]
        self.chunks = self._cut(data, rows, batch_size or rows)
        if len(self.chunks) > 1:
            self._require_same_in_other_chunks(self._cut(data, rows, (batch_size or 0) // 2 or 2))

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        with plugin().repeatable():
            return self._evaluate(x)

    def _evaluate(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        engine = plugin()
        vector, others = engine.from_numpy(x), self.held
        loss, gradient = 0.0, np.zeros(x.shape, np.float64 if len(self.chunks) > 1 else x.dtype)
        for chunk in self.chunks:
            part_gradient, part, *new = self.with_gradient(vector, others, chunk)
            loss += float(engine.to_numpy(part))
            gradient += engine.to_numpy(part_gradient)
            # Each chunk gets its own dropout masks, and the same ones in every evaluation.
            others = [
                a if seed else b for a, b, seed in zip(new, others, self.is_seed, strict=True)
            ]
        return float(x.dtype.type(loss)), gradient.astype(x.dtype, copy=False)

    def update_batch_statistics(self, x: np.ndarray) -> None:
        """Gives batch normalization the statistics of the data at `x`, which it was trained with."""
        momenta = {
            id(v): each.momentum
            for each in self.norms
            for v in (each.moving_mean, each.moving_variance)
        }
        if not momenta:
            return
        pairs = zip(self.others, self.held, strict=True)
        cleared = [ops.zeros_like(value) if id(each) in momenta else value for each, value in pairs]
        _, _, *new = self.with_gradient(plugin().from_numpy(x), cleared, self.chunks[0])
        for variable, value in zip(self.others, new, strict=True):
            if momenta.get(id(variable), 1) < 1:
                variable.assign(value / (1 - momenta[id(variable)]))

    def _cut(self, data: Any, rows: int, size: int) -> list[Chunk]:
        reductions = {
            getattr(loss, "reduction", None) for loss in nests.flatten(self.model.loss)[0]
        }
        is_weighted = reductions == {"mean_with_sample_weight"} and is_tensor(data[2])
        chunks = []
        for start in range(0, rows, size):
            part = data if size >= rows else nests.map_leaves(_rows(start, size), data)
            share = added_share = (min(start + size, rows) - start) / rows
            if reductions == {"sum"}:
                share = 1.0
            elif is_weighted:
                share = float(ops.sum(part[2])) / (float(ops.sum(data[2])) or 1.0)
            chunks.append((part, cast(np.array([share, added_share]), self.packing.dtype)))
        return chunks

    def _require_same_in_other_chunks(self, others: Sequence[Chunk]) -> None:
        # Off the start, where zero weights could hide a term; without dropout, if there is any.
        x = self.packing.join([weight.numpy() for weight in self.weights])
        x += 0.1 * np.random.default_rng(0).normal(size=x.shape) * np.where(x, abs(x), 1)
        vector = plugin().from_numpy(x)
        evaluate, place = (self.in_inference, 0) if any(self.is_seed) else (self.with_gradient, 1)
        first, second = (
            sum(
                float(plugin().to_numpy(evaluate(vector, self.held, each)[place]))
                for each in chunks
            )
            for chunks in (self.chunks, others)
        )
        coarsest = max(
            _EPSILONS[layer.compute_dtype]
            for layer in all_layers(self.model)
            if layer.compute_dtype in _EPSILONS
        )
        if self.norms or abs(first - second) > coarsest * max(abs(first), abs(second)):
            cause = (
                "batch normalization"
                if self.norms
                else "a mask, a custom reduction or a summed `add_loss`"
            )
            raise ValueError(
                f"`batch_size` may only bound memory, but this loss depends on how the rows are split, "
                f"through {cause}. Pass `batch_size=None`, or make each term a mean over rows."
            )


_EPSILONS = {"float64": 1e-6, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}


def loss_of_model(model: keras.Model, x: Any, y: Any, sample_weight: Any, training: bool) -> Tensor:
    # Keras passes `training` on to sublayers even if `call` does not name it.
    y_pred = model(x, training=training)
    takes_training = "training" in model.compute_loss.__code__.co_varnames
    return model.compute_loss(
        x, y, y_pred, sample_weight, **({"training": training} if takes_training else {})
    )


def to_tensors(data: Any, dtypes: Sequence[str]) -> Any:
    """Converts (x, y, sample_weight), with floats wide enough for weights of these dtypes."""
    floats = widest([keras.config.floatx(), *dtypes])

    def convert(leaf: Any) -> Tensor:
        if not hasattr(leaf, "shape") or not len(leaf.shape):
            raise TypeError(
                f"fit_full_batch takes arrays or tensors with rows, not {leaf!r:.60}. Use np.asarray."
            )
        leaf = leaf if is_tensor(leaf) else np.asarray(leaf)
        return cast(leaf, floats) if is_float(ops.dtype(leaf)) else ops.convert_to_tensor(leaf)

    tensors = nests.map_leaves(convert, data)
    counts = {leaf.shape[0] for leaf in nests.flatten(tensors)[0]}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"`x`, `y` and `sample_weight` need the same number of rows, and have {sorted(counts)}."
        )
    return tensors


def _rows(start: int, size: int) -> Callable[[Tensor], Tensor]:
    return lambda leaf: leaf[start : start + size]
