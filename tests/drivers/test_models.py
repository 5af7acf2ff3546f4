"""The ready-made optimizers on Keras models, in plain `fit` and in `fit_full_batch`."""

import csv

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.drivers.model_objective import ModelObjective
from sample_layers import Total
from support import close, numpy, reloaded

LBFGS = mg.optimizers.LBFGS
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(23, 3)).astype("float32")
Y = (X @ [[1], [-2], [0.5]] + RANDOM.normal(size=(23, 1))).astype("float32")
WEIGHTS = RANDOM.uniform(0, 2, 23).astype("float32")


def linear(optimizer, *before, loss="mse", **dense_kwargs):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **dense_kwargs)
    model = keras.Sequential([keras.Input((3,)), *before, dense])
    model.compile(optimizer, loss)
    return model


def network(optimizer):
    keras.utils.set_random_seed(0)
    return linear(optimizer, keras.layers.Dense(4, "tanh"))


def flat(model):
    return np.concatenate([numpy(weight).ravel() for weight in model.trainable_weights])


@pytest.mark.parametrize("method", [LBFGS, mg.optimizers.BFGS, mg.optimizers.SSBroyden])
def test_plain_fit_solves_least_squares(method):
    model = linear(method())
    model.fit(X, Y, batch_size=len(X), epochs=40, verbose=0)  # Shuffled, which only reorders a sum.
    close(model.weights[0], np.linalg.lstsq(X, Y)[0], 1e-3)


def test_plain_fit_ends_on_the_point_that_the_driver_accepts():
    driven, fitted = network(LBFGS()), network(LBFGS())
    result = mg.fit_full_batch(driven, X, Y, max_iterations=4, verbose=0)
    fitted.fit(X, Y, batch_size=len(X), epochs=result.nfev, shuffle=False, verbose=0)
    close(flat(fitted), flat(driven), 1e-4)
    with pytest.warns(UserWarning, match="accepted no step"):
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


@pytest.mark.parametrize("make", [lambda: mg.optimizers.Ellipsoid(5.0), mg.optimizers.RAlgorithm])
def test_shor_methods_take_mini_batches(make):
    model, truth = linear(make(), loss="mae"), np.float32([[1], [-2], [0.5]])
    x = np.tile(X, (100, 1))
    model.fit(x, x @ truth, batch_size=10, shuffle=False, verbose=0)
    close(model.weights[0], truth, 1e-2)


def test_frozen_and_unused_weights_stay_exactly():
    class Sum(keras.Model):
        def __init__(self):
            super().__init__()
            constant = keras.initializers.Constant
            self.a, self.c = self.add_weight((), "zeros"), self.add_weight((), constant(7.0))
            self.b = self.add_weight((), constant(2.0), trainable=False)

        def call(self, x):
            self.add_loss((self.a + self.b - 5) ** 2)
            return x

    for train in (
        lambda m: mg.fit_full_batch(m, X, verbose=0),
        lambda m: m.fit(X, epochs=9, verbose=0),
    ):
        model = Sum()
        model.compile(LBFGS())
        train(model)
        close(model.a, 3)
        assert (float(model.b), float(model.c)) == (2, 7)


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize(
    ("reduction", "divisor"),
    [("sum_over_batch_size", 23), ("sum", 1), ("mean_with_sample_weight", WEIGHTS.sum())],
)
def test_full_batch_is_weighted_ridge_regression_in_any_chunks(batch_size, reduction, divisor):
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    model = linear(LBFGS(), loss=loss, kernel_regularizer=keras.regularizers.L2(0.3))
    result = mg.fit_full_batch(model, X, Y, sample_weight=WEIGHTS, batch_size=batch_size, verbose=0)
    weighted = X.T * WEIGHTS / divisor
    best = np.linalg.solve(weighted @ X + 0.3 * np.eye(3), weighted @ Y)
    assert result.success
    close(model.weights[0], best, 1e-3)
    close(result.x[0], numpy(model.weights[0]), 0)
    close(result.fun, WEIGHTS @ (X @ best - Y).ravel() ** 2 / divisor + 0.3 * np.sum(best**2), 1e-5)


class Penalty(keras.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(self.reduce(ops.square(x)))
        return x


def test_added_losses_count_and_a_second_call_keeps_the_curvature():
    model = linear(LBFGS())
    model.add(Penalty(ops.mean))
    model.compile(LBFGS(), "mse")
    mg.fit_full_batch(model, X, Y, batch_size=8, verbose=0)
    close(model.weights[0], np.linalg.lstsq(X, Y)[0] / 2, 1e-3)
    result = mg.fit_full_batch(model, X, -Y, batch_size=8, verbose=0)
    close(model.weights[0], -np.linalg.lstsq(X, Y)[0] / 2, 1e-3)
    fresh = linear(LBFGS())
    fresh.add(Penalty(ops.mean))
    fresh.set_weights([-numpy(model.weights[0])])
    assert result.nit < mg.fit_full_batch(fresh, X, -Y, verbose=0).nit  # The curvature was kept.
    model.compile(model.optimizer, "mae")
    assert mg.fit_full_batch(model, X, Y, max_iterations=0, verbose=0).fun == pytest.approx(
        model.evaluate(X, Y, verbose=0)
    )


@pytest.mark.parametrize("layer", [lambda: Penalty(ops.sum), keras.layers.BatchNormalization])
def test_chunks_that_would_change_the_loss_are_refused(layer):
    with pytest.raises(ValueError, match="depends on how the rows are split"):
        mg.fit_full_batch(linear(LBFGS(), layer()), X, Y, batch_size=8)


def test_dropout_and_state_are_held_and_batch_statistics_are_set():
    layers = [
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3),
        total := Total(streams=23),
    ]
    model = linear(LBFGS(), *layers)
    result = mg.fit_full_batch(model, X, Y, verbose=0)
    assert result.success and result.nit > 3
    close(total.state, np.zeros((23, 3)))
    close(layers[0].moving_mean, X.mean(0), 1e-5)
    close(layers[0].moving_variance, X.var(0), 1e-5)


@pytest.mark.parametrize("name", sorted(set(mg.optimizers.__all__) - {"Result"}))
def test_resuming_from_a_file_equals_an_unbroken_run(name, tmp_path):
    method = getattr(mg.optimizers, name)
    whole, halves = network(method()), network(method())
    mg.fit_full_batch(whole, X, Y, max_iterations=10, verbose=0)
    mg.fit_full_batch(halves, X, Y, max_iterations=5, verbose=0)
    mg.fit_full_batch(halves := reloaded(halves, tmp_path), X, Y, max_iterations=5, verbose=0)
    close(flat(halves), flat(whole), 0)


def test_keras_callbacks(tmp_path):
    model = network(LBFGS())
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=0.01, patience=2),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras", "loss", save_best_only=True),
    ]
    result = mg.fit_full_batch(model, X, Y, callbacks=callbacks, verbose=0)
    assert result.message == "Stopped by a callback."
    rows = csv.DictReader((tmp_path / "log.csv").read_text("utf-8").splitlines())
    close([float(row["loss"]) for row in rows], result.history[1:])
    close(flat(keras.models.load_model(tmp_path / "last.keras")), flat(model), 0)


def test_ctrl_c_leaves_the_best_point(monkeypatch):
    reference, model = network(LBFGS()), network(LBFGS())
    result = mg.fit_full_batch(reference, X, Y, max_iterations=3, verbose=0)
    kind = ModelObjective
    evaluate, left = kind.__call__, iter(range(result.nfev))

    def interrupted(self, x):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return evaluate(self, x)

    monkeypatch.setattr(kind, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mg.fit_full_batch(model, X, Y, verbose=0)
    close(flat(model), flat(reference), 0)


def test_full_batch_with_a_stock_optimizer():
    model = linear(keras.optimizers.SGD(0.2))
    assert mg.fit_full_batch(model, X, Y, tolerance=1e-3, verbose=0).success
    close(model.weights[0], np.linalg.lstsq(X, Y)[0], 1e-2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.fit_full_batch(keras.Sequential(), X, Y), "needs a compiled model"),
        (lambda: mg.fit_full_batch(linear(LBFGS(), trainable=False), X, Y), "no trainable weights"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y[:5]), "same number of rows"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), iter(X), Y), "hold arrays"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y, batch_size=0), "`batch_size`"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y * np.nan), "not finite"),
        (lambda: linear(LBFGS()).fit(X, Y * np.nan, verbose=0), "not finite"),
        (
            lambda: linear(LBFGS(), kernel_constraint="max_norm").fit(X, Y, verbose=0),
            "constraint on",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake()


def test_zero_weights_do_not_hide_a_loss_that_depends_on_the_chunks():
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros"), Penalty(ops.sum)])
    model.compile(LBFGS(), "mse")
    with pytest.raises(ValueError, match="depends on how the rows are split"):
        mg.fit_full_batch(model, X, Y, batch_size=8)


@pytest.mark.parametrize("make", [lambda: mg.optimizers.Ellipsoid(10.0), mg.optimizers.RAlgorithm])
def test_shor_methods_start_afresh_on_new_data(make):
    model = linear(make(), loss="mae")
    for column in (0, 1):
        assert mg.fit_full_batch(model, X, X[:, [column]], verbose=0).fun < 1e-3


def test_a_new_compile_gives_a_new_objective():
    class OwnMetrics(keras.Sequential):
        metrics = property(lambda self: [])

    model = OwnMetrics([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    x, optimizer = np.ones((1, 1)), LBFGS()
    for target in (2, 3):
        model.compile(optimizer, lambda _, output, target=target: (output - target) ** 2)
        close(mg.fit_full_batch(model, x, x, verbose=0).x[0], [[target]], 1e-4)
