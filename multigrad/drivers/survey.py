"""Runs a model once, outside any trace, to learn what its loss depends on."""

from typing import Any

import keras
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import whole_batch
from multigrad.optimizers.bounds import is_box
from multigrad.variables.lifting import noticing_dropout, standing_in
from multigrad.variables.models import build_on, has_own_step, loss_of_model
from multigrad.variables.scope import VariableScope


class LossDependencies:
    """Builds the model and its loss, and refuses one whose `fit` is more than a descent of that loss.

    Attributes:
        constants: The variables that the loss reads, and nothing trains or advances. Some may not
            belong to the model.
        seed_ids: The identities of its random generators' variables.
        write_counts: By `id`, how many times one call of the model writes each variable.
        written: Those of the model's own, without its metrics.
        uses_dropout: Whether Keras's dropout draws a mask in training.
        adds_losses: Whether a layer adds a loss in training.
        hides_losses: Whether some losses are added only along with the random draws, in training.
    """

    def __init__(self, model: keras.Model, sample: Any) -> None:
        if has_own_step(model):
            raise NotImplementedError(
                f"fit_full_batch would not run the `train_step` of {type(model).__name__}. Override "
                "`compute_loss` in its place, or use `fit`."
            )
        with whole_batch():
            build_on(model, sample[0])
        if not model.trainable_variables:
            raise ValueError("The model has no trainable weights to fit. Unfreeze some.")

        self.uses_dropout = False
        with noticing_dropout(lambda: setattr(self, "uses_dropout", True)):
            run = _run(model, sample, training=True)
        for weight in model.trainable_variables:
            if id(weight) in run.writes:
                raise NotImplementedError(
                    f"The model assigns to its trainable weight {weight.path!r} when it is called, "
                    "as `SpectralNormalization` does, and fit_full_batch would undo that. Use `fit`."
                )
        self.write_counts = run.write_counts
        self.written = [variable for variable in model.variables if id(variable) in run.writes]
        self.adds_losses = bool(run.losses)
        moving = {*run.writes, *map(id, model.trainable_variables)}
        self.constants = [each for each in run.reads.values() if id(each) not in moving]
        stored = set(map(id, model.non_trainable_weights))
        self.seed_ids = set(map(id, model.non_trainable_variables)) - stored
        self.hides_losses = bool(self.seed_ids and run.losses) and (
            len(run.losses) != len(_run(model, sample, training=False).losses)
        )


def _run(model: keras.Model, sample: Any, training: bool) -> VariableScope:
    values = [(variable, plugin().as_tensor(variable)) for variable in model.variables]
    values = [(each, each.constraint(x) if is_box(each.constraint) else x) for each, x in values]
    with whole_batch(), standing_in("fit_full_batch", values) as scope:
        plugin().compile(loss_of_model, eager=True)(model, *sample, training=training)
    return scope
