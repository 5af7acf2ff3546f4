"""The ready-made optimizers in Keras's own `fit`, which gives them one evaluation per step."""

import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.optimizers import LBFGS
from sample_layers import Total
from small_models import X, Y, flat, linear, network
from support import close
from sweeps import sweep_on


@pytest.mark.parametrize("method", [LBFGS, mg.optimizers.BFGS, mg.optimizers.SSBroyden])
@sweep_on("tensorflow", "BFGS", "SSBroyden")
def test_plain_fit_solves_least_squares(method):
    model = linear(method())
    random = np.random.default_rng(0)  # Each batch is all the rows. Shuffling only reorders a sum.
    rows = np.concatenate([random.permutation(len(X)) for _ in range(20)])
    model.fit(X[rows], Y[rows], batch_size=len(X), epochs=2, shuffle=False, verbose=0)
    close(model.weights[0], np.linalg.lstsq(X, Y)[0], 1e-3)


@pytest.mark.slow
def test_plain_fit_ends_on_the_point_that_the_driver_accepts():
    driven, fitted = network(LBFGS()), network(LBFGS())
    result = mg.fit_full_batch(driven, X, Y, max_iterations=4, verbose=0)
    fitted.fit(X, Y, batch_size=len(X), epochs=result.nfev, shuffle=False, verbose=0)
    close(flat(fitted), flat(driven), 1e-4)
    with pytest.raises(ValueError, match=r"trained nothing.*more epochs"):
        fitted.fit(X, Y, batch_size=len(X), epochs=2, verbose=0)
    close(flat(fitted), flat(driven), 1e-4)


@pytest.mark.parametrize("cause", ["batches", "dropout", "state"])
def test_mini_batches_are_refused_and_nothing_is_lost(cause):
    before = {"dropout": [keras.layers.Dropout(0.5)], "state": [Total(streams=23)]}.get(cause, [])
    model = linear(LBFGS(), *before)
    model.weights[-1].assign(np.full((3, 1), 0.3))
    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append(epoch))
    with pytest.raises(
        ValueError, match=r"fixed objective.*Mini-batches, dropout and changing state"
    ):
        model.fit(X, Y, 8 if cause == "batches" else 23, epochs=50, callbacks=[count], verbose=0)
    assert len(epochs) < 5
    assert flat(model).tobytes() == np.full(3, 0.3, "float32").tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: mg.optimizers.Ellipsoid(5.0), mg.optimizers.RAlgorithm])
@sweep_on("tensorflow", "RAlgorithm")
def test_shor_methods_take_mini_batches(make):
    model, truth = linear(make(), loss="mae"), np.float32([[1], [-2], [0.5]])
    x = np.tile(X, (100, 1))
    model.fit(x, x @ truth, batch_size=10, shuffle=False, verbose=0)
    close(model.weights[0], truth, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
@pytest.mark.parametrize("kind", ["checkpoint", "stopping"])
@sweep_on("tensorflow", "stopping-val_loss", "checkpoint-loss")
def test_in_fit_the_kept_weights_have_the_loss_that_chose_them(kind, monitor, tmp_path):
    path, model = tmp_path / "best.weights.h5", linear(LBFGS())
    keeper = keras.callbacks.EarlyStopping(monitor, patience=9, restore_best_weights=True)
    if kind == "checkpoint":
        keeper = keras.callbacks.ModelCheckpoint(
            path, monitor, save_best_only=True, save_weights_only=True
        )
    settings = {"epochs": 5, "validation_data": (X, Y), "callbacks": [keeper], "verbose": 0}
    if monitor == "loss":
        with pytest.raises(ValueError, match=r"would keep the next point.*fit_full_batch"):
            model.fit(X, Y, **settings)
        return close(model.weights[0], np.ones((3, 1)), 0)
    model.fit(X, Y, **settings)
    if kind == "checkpoint":
        model.load_weights(path)
    close(model.evaluate(X, Y, verbose=0), keeper.best, 1e-5)


@pytest.mark.parametrize(
    ("y", "constraint", "message"),
    [(Y * np.nan, None, "not finite"), (Y, "max_norm", "constraint on")],
)
def test_mistakes_are_named(y, constraint, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        linear(LBFGS(), kernel_constraint=constraint).fit(X, y, verbose=0)
