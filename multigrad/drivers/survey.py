"""Runs a model once, outside any trace, to learn what its loss reads, writes and draws.

The drivers need a loss that depends on the weights alone. The survey finds what else must be held
fixed for that, and refuses a model whose `fit` does more than descend its loss.
"""

from typing import Any

import keras
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import all_layers
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import whole_batch
from multigrad.optimizers.bounds import is_box
from multigrad.parametrizations import Prune, Quantize
from multigrad.variables.functional import functional, noticing_dropout
from multigrad.variables.models import build_on, has_own_step, loss_of_model
from multigrad.variables.scope import Scope


class Survey:
    """What one call on `sample`, a nest (x, y, sample_weight), shows. It builds the model and its loss.

    Attributes:
        weights: The trainable variables.
        constants: The variables that the loss reads, and nothing trains or advances. Some may not
            belong to the model.
        others: The constants and the model's non-trainable variables, each once.
        is_seed: For each of `others`, whether it belongs to a random generator.
        written: The model's variables that a call writes, without its metrics.
        norms: The batch normalizations that run in training mode.
        inexact_norms: Those whose moving statistics can't be made the ones that they train with.
        renewed: By `id`, the share of each moving statistic that one call of the model replaces.
        uses_dropout: Whether Keras's dropout draws a mask in training.
        adds_losses: Whether a layer adds a loss in training.
        hides_losses: Whether some losses are added only along with the random draws, in training.
    """

    def __init__(self, model: keras.Model, sample: Any) -> None:
        if has_own_step(model):
            raise Unsupported.of(
                "solver",
                f"fit_full_batch would not run the `train_step` of {type(model).__name__}. Override "
                "`compute_loss` in its place, or use `fit`.",
            )
        with whole_batch():
            build_on(model, sample[0])
        self.weights: list[keras.Variable] = model.trainable_variables
        if not self.weights:
            raise ValueError("The model has no trainable weights to fit. Unfreeze some.")

        self.uses_dropout = False
        with noticing_dropout(lambda: setattr(self, "uses_dropout", True)):
            run = _run(model, sample, training=True)
        for weight in self.weights:
            if id(weight) in run.written:
                raise Unsupported.of(
                    "solver",
                    f"The model assigns to its trainable weight {weight.path!r} when it is called, "
                    "as `SpectralNormalization` does, and fit_full_batch would undo that. Use `fit`.",
                )
        for layer in all_layers(model):
            if isinstance(layer, (Prune, Quantize)) and layer.awaits_steps():
                raise Unsupported.of(
                    "solver",
                    f"The model's `{type(layer).__name__}` is waiting for training steps, but "
                    "fit_full_batch holds its state fixed. Take those steps with `fit` first.",
                )
        self.written = [variable for variable in model.variables if id(variable) in run.written]
        moving = {*run.written, *map(id, self.weights)}
        self.constants = [each for each in run.reads.values() if id(each) not in moving]
        others = {id(each): each for each in [*model.non_trainable_variables, *self.constants]}
        seeds = {*map(id, model.non_trainable_variables)} - {*map(id, model.non_trainable_weights)}
        self.others, self.is_seed = list(others.values()), [key in seeds for key in others]
        self.adds_losses = bool(run.losses)
        self.hides_losses = bool(seeds and run.losses) and (
            len(run.losses) != len(_run(model, sample, training=False).losses)
        )

        calls = [
            (layer, count)
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization)
            and (count := run.write_counts[id(layer.moving_mean)])
        ]
        self.norms = [layer for layer, _ in calls]
        self.inexact_norms = [layer for layer, count in calls if count > 1 or layer.momentum >= 1]
        self.renewed: dict[int, float] = {
            id(variable): 1 - layer.momentum**count
            for layer, count in calls
            for variable in (layer.moving_mean, layer.moving_variance)
            if layer.momentum < 1
        }


def _run(model: keras.Model, sample: Any, training: bool) -> Scope:
    variables, engine = model.variables, plugin()
    pairs = zip(variables, map(engine.as_tensor, variables), strict=True)
    values = [each.constraint(x) if is_box(each.constraint) else x for each, x in pairs]
    loss = engine.compile(loss_of_model, "eager")
    with whole_batch():
        pure = functional(loss, variables, differentiated_by="fit_full_batch")
        return pure(values, model, *sample, training=training).scope
