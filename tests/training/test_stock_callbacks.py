"""Keras's callbacks and averages, on a step that applies two optimizers to parts of the weights."""

import csv

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import callbacks, ops
from own_steps import SGD
from support import close, no_warning

ONE, QUIET = np.ones((1, 1), "float32"), {"verbose": 0}


@keras.saving.register_keras_serializable("tests")
class Three(mg.Model):
    """Each step takes 1 from `a` by the compiled optimizer, and 2 from `c` by a held one, at a rate of 1."""

    def __init__(self, held=None, **kwargs):
        super().__init__(**kwargs)
        self.idle, self.c, self.a = (self.add_weight((), "zeros", name=x) for x in ("i", "c", "a"))
        self.idle.assign(7.0)
        self.held = SGD(1.0, **held or {})

    def train_step(self, x):
        self.optimizer.apply(mg.grad(lambda: 1 * self.a, wrt=[self.a])(), [self.a])
        self.held.apply(mg.grad(lambda: 2 * self.c, wrt=[self.c])(), [self.c])
        return {"loss": ops.abs(self.c + 4)}

    def test_step(self, x):
        return {"loss": ops.abs(self.c + 4), "a": self.a * 1}

    def values(self):
        return [each.numpy() for each in (self.a, self.c, self.idle)]


class OnlyHeld(Three):
    def train_step(self, x):
        self.held.apply([ops.ones(())], [self.a])
        return {"loss": self.a * 1}


def three(**settings):
    (model := Three(settings)).compile(SGD(1.0, **settings))
    return model


EMA = {"use_ema": True, "ema_momentum": 0.5}
# Keras's average starts at the first step's value: −1, −1.5, −2.25 for steps of 1.
AVERAGED = [-2.25, -4.5, 7]


def test_each_weight_gets_its_own_average():
    (model := three(**EMA)).fit(ONE, epochs=3, **QUIET)
    close(model.values(), AVERAGED)


def test_weights_in_another_order_get_their_own_averages():
    class Reversed(Three):
        def train_step(self, x):
            self.optimizer.apply([ops.ones(()), 2 * ops.ones(())], [self.a, self.c])
            return {}

    (model := Reversed()).compile(SGD(1.0, **EMA))
    model.fit(ONE, epochs=3, **QUIET)
    close(model.values(), AVERAGED)


def test_the_parts_of_a_multi_optimizer_give_their_own_averages():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has none.")

    class Together(Three):
        def train_step(self, x):
            self.optimizer.apply([ops.ones(()), 2 * ops.ones(())], [self.a, self.c])
            return {}

    parts = {"a": SGD(1.0, **EMA), "c": SGD(1.0)}
    (model := Together()).compile(keras.optimizers.MultiOptimizer(lambda w: parts[w.name]))
    model.fit(ONE, epochs=3, **QUIET)
    close(model.values(), [-2.25, -6, 7])


@pytest.mark.parametrize("swaps", [False, True])
def test_an_optimizer_that_sat_idle_does_not_bring_back_its_old_averages(swaps):
    class Phased(Three):
        def train_step(self, x):
            (self.held if self.is_early else self.optimizer).apply([ops.ones(())], [self.a])
            return {}

    (model := Phased(EMA)).compile(SGD(1.0, use_ema=swaps, ema_momentum=0.0))
    for model.is_early in (True, False):
        swap = [callbacks.SwapEMAWeights(swap_on_epoch=True)] * swaps
        model.fit(ONE, epochs=3, callbacks=swap, **QUIET)
    close(model.a, -2.25 - 3)


def test_early_stopping_has_the_last_word_over_the_averages():
    stop = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model = three(**EMA)
    model.fit(ONE, epochs=9, validation_data=(ONE,), callbacks=[stop], **QUIET)
    close(model.values(), [-2, -4, 7])


def test_a_model_may_be_compiled_with_no_optimizer():
    (model := OnlyHeld(EMA)).compile(optimizer=None)
    stop = callbacks.EarlyStopping("loss", patience=2, mode="max", restore_best_weights=True)
    model.fit(ONE, epochs=9, callbacks=[stop], **QUIET)
    close(model.a, -1)


def test_validation_sees_the_averages_of_all_optimizers():
    model, swap = three(**EMA), callbacks.SwapEMAWeights()
    history = model.fit(ONE, epochs=3, validation_data=(ONE,), callbacks=[swap], **QUIET).history
    close(history["val_a"], [-1, -1.5, -2.25]), close(history["val_loss"], [2, 1, 0.5])
    close(model.values(), AVERAGED)


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5"])
def test_a_checkpoint_holds_the_averages_and_goes_on(name, tmp_path):
    path, only_weights = str(tmp_path / name), name.endswith("h5")
    swap = callbacks.SwapEMAWeights(swap_on_epoch=True)
    save = callbacks.ModelCheckpoint(path, save_weights_only=only_weights)
    three(**EMA).fit(ONE, epochs=3, callbacks=[swap, save], **QUIET)
    with no_warning():
        if only_weights:
            (model := three(**EMA)).load_weights(path)
        else:
            model = keras.saving.load_model(path)
    close(model.values(), AVERAGED)
    assert int(model.held.iterations) == int(model.optimizer.iterations) == 3


def test_a_backup_resumes_both_optimizers(tmp_path):
    def fit(*others):
        model = three(momentum=0.5)
        backup = callbacks.BackupAndRestore(str(tmp_path / "backup"))
        model.fit(ONE, epochs=3, callbacks=[backup, *others], **QUIET)
        return model

    with pytest.raises(ZeroDivisionError):
        fit(callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch)))
    with no_warning():
        model = fit()
    close(model.values(), [-(1 + 1.5 + 1.75), -2 * (1 + 1.5 + 1.75), 7])


SCHEDULES = {
    "LearningRateScheduler": lambda: callbacks.LearningRateScheduler(
        lambda epoch, _: 0.5 ** max(epoch - 1, 0)
    ),
    "ReduceLROnPlateau": lambda: callbacks.ReduceLROnPlateau("loss", 0.5, 0, mode="max"),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_sets_the_compiled_optimizer_s_rate(name):
    (model := three()).fit(ONE, epochs=3, callbacks=[SCHEDULES[name]()], **QUIET)
    close(model.values(), [-2.5, -6, 7])


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_for_an_unused_optimizer_is_refused(name, has_run):
    (model := OnlyHeld()).compile()
    if has_run:
        model.fit(ONE, **QUIET)
    with pytest.raises(mg.Refusal, match=f"`{name}` sets the learning rate.*schedules"):
        model.fit(ONE, callbacks=[SCHEDULES[name]()], **QUIET)
    close(model.a, -has_run)
    model.fit(ONE, **QUIET)
    close(model.a, -has_run - 1)


def test_the_callbacks_that_only_watch(tmp_path, capsys):
    path = tmp_path / "log.csv"
    watchers = [callbacks.CSVLogger(path), callbacks.TerminateOnNaN(), callbacks.ProgbarLogger()]
    (model := three()).fit(ONE, epochs=3, callbacks=watchers, verbose=2)
    close(model.values(), [-3, -6, 7])
    with path.open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == [2, 0, 2]
    assert "loss: 2.0000" in capsys.readouterr().out


def test_a_nan_ends_the_run():
    (model := three()).c.assign(np.nan)
    history = model.fit(ONE, epochs=3, callbacks=[callbacks.TerminateOnNaN()], **QUIET).history
    assert len(history["loss"]) == 1


def test_the_state_tree_holds_both_optimizers():
    keras.backend.clear_session()
    (first := three(momentum=0.5)).fit(ONE, epochs=2, **QUIET)
    tree = first.get_state_tree("numpy_array")
    keras.backend.clear_session()  # The tree goes by names.
    (second := three(momentum=0.5)).set_state_tree(tree)
    second.fit(ONE, **QUIET)
    close(second.values(), [-(1 + 1.5 + 1.75), -2 * (1 + 1.5 + 1.75), 7])


@pytest.mark.slow
@pytest.mark.extras
def test_an_orbax_checkpoint_resumes_both_optimizers(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    save = callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    keras.backend.clear_session()
    three(momentum=0.5).fit(ONE, epochs=2, callbacks=[save], **QUIET)
    keras.backend.clear_session()
    (model := keras.saving.load_model(str(tmp_path))).fit(ONE, **QUIET)
    close(model.values(), [-(1 + 1.5 + 1.75), -2 * (1 + 1.5 + 1.75), 7])


@pytest.mark.slow
@pytest.mark.extras
def test_tensorboard_shows_the_rate_and_the_steps_of_an_optimizer_that_is_used(tmp_path):
    tf, _ = pytest.importorskip("tensorflow"), pytest.importorskip("tensorboard")
    (model := OnlyHeld()).compile()
    board = callbacks.TensorBoard(str(tmp_path))
    model.fit(ONE, epochs=2, validation_data=(ONE,), callbacks=[board], **QUIET)
    shown = {
        (value.tag, event.step): tf.make_ndarray(value.tensor)
        for file in tmp_path.glob("*/events*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        for value in event.summary.value
    }
    assert shown["epoch_learning_rate", 1] == 1 and shown["evaluation_a_vs_iterations", 2] == -2
