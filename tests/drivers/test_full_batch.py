"""`fit_full_batch` minimizes the loss that `fit` would, over all the data, or refuses."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.optimizers import LBFGS
from small_models import COLUMN, WEIGHTS, X, Y, flat, line, linear, network, on_column
from support import close, numpy, reloaded
from sweeps import sweep_on


@pytest.mark.parametrize(
    ("reduction", "divisor", "batch_size"),
    [
        ("sum_over_batch_size", 23, None),
        ("sum_over_batch_size", 23, 5),
        ("sum", 1, 5),
        ("mean_with_sample_weight", WEIGHTS.sum(), 5),
    ],
)
def test_each_reduction_gives_weighted_ridge_regression_in_any_chunks(
    batch_size, reduction, divisor
):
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


@pytest.mark.slow
def test_added_losses_count_and_a_second_call_keeps_the_curvature():
    model = linear(LBFGS())
    model.add(Penalty(ops.mean))
    model.compile(LBFGS(), "mse")
    mg.fit_full_batch(model, X, Y, batch_size=8, verbose=0)
    best = np.linalg.lstsq(X, Y)[0] / 2
    close(model.weights[0], best, 1e-3)
    fresh = linear(LBFGS())
    fresh.add(Penalty(ops.mean))
    fresh.set_weights(model.get_weights())
    # One step shows the curvature. The number of steps to the end depends on rounding.
    for each in (model, fresh):
        mg.fit_full_batch(each, X, -Y, batch_size=8, max_iterations=1, verbose=0)
    kept, anew = (np.linalg.norm(numpy(each.weights[0]) + best) for each in (model, fresh))
    assert kept < anew / 2
    mg.fit_full_batch(model, X, -Y, batch_size=8, verbose=0)
    close(model.weights[0], -best, 1e-3)
    model.compile(model.optimizer, "mae")
    assert mg.fit_full_batch(model, X, Y, max_iterations=0, verbose=0).fun == pytest.approx(
        model.evaluate(X, Y, verbose=0)
    )


def test_chunks_are_refused_with_batch_normalization():
    with pytest.raises(ValueError, match=r"depends on how the rows are split.*batch normalization"):
        mg.fit_full_batch(linear(LBFGS(), layers.BatchNormalization()), X, Y, batch_size=8)


def test_zero_weights_do_not_hide_a_loss_that_depends_on_the_chunks():
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros"), Penalty(ops.sum)])
    model.compile(LBFGS(), "mse")
    with pytest.raises(ValueError, match="depends on how the rows are split"):
        mg.fit_full_batch(model, X, Y, batch_size=8)


@pytest.mark.parametrize("target", [0.001, 100])
def test_float16_gradients_neither_vanish_nor_overflow(target):
    keras.config.set_dtype_policy("mixed_float16")
    width, x = 1000, np.ones((100, 1))
    dense = keras.layers.Dense(width, use_bias=False, kernel_initializer="zeros")
    model = on_column(dense, optimizer=keras.optimizers.SGD(width / 2))  # One step solves it.
    mg.fit_full_batch(model, x, np.full((100, width), target), max_iterations=1, tolerance=0)
    close(numpy(model.weights[0]) / target, np.ones((1, width)), 2e-3)


def test_a_stock_optimizer_converges():
    model = linear(keras.optimizers.SGD(0.2))
    assert mg.fit_full_batch(model, X, Y, tolerance=1e-3, verbose=0).success
    close(model.weights[0], np.linalg.lstsq(X, Y)[0], 1e-2)


def test_a_stock_optimizer_carries_on_as_in_fit():
    halves, fitted = (line(keras.optimizers.Adam(0.05)) for _ in range(2))
    for _ in range(2):
        mg.fit_full_batch(halves, COLUMN, 3 * COLUMN, max_iterations=3, verbose=0)
    fitted.fit(COLUMN, 3 * COLUMN, epochs=6, verbose=0)
    assert int(halves.optimizer.iterations) == 6
    close(halves.weights[0], numpy(fitted.weights[0]))


def test_the_result_meets_the_constraints():
    model = line(keras.optimizers.SGD(0.1), kernel_constraint=keras.constraints.MaxNorm(0.5))
    mg.fit_full_batch(model, COLUMN, COLUMN, max_iterations=3, verbose=0)
    close(model.weights[0], [[0.5]])


@pytest.mark.parametrize(
    "name", sorted(set(mg.optimizers.__all__) - {"Result", "LevenbergMarquardt"})
)
@sweep_on("jax", "SOAP", "Sophia", "SAM")
@sweep_on("tensorflow", "BFGS", "Ellipsoid", "RAlgorithm", "SSBroyden", "Sophia")
def test_a_saved_run_goes_on_as_an_unbroken_one(name, tmp_path):
    def method():
        return getattr(mg.optimizers, name)(*[keras.optimizers.Adam()] * (name == "SAM"))

    whole, halves = network(method()), network(method())
    mg.fit_full_batch(whole, X, Y, max_iterations=10, verbose=0)
    mg.fit_full_batch(halves, X, Y, max_iterations=5, verbose=0)
    mg.fit_full_batch(halves := reloaded(halves, tmp_path), X, Y, max_iterations=5, verbose=0)
    close(flat(halves), flat(whole), 0)


def test_a_new_compile_gives_a_new_objective():
    class OwnMetrics(keras.Sequential):
        metrics = property(lambda self: [])

    model = OwnMetrics([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    x, optimizer = np.ones((1, 1)), LBFGS()
    for target in (2, 3):
        model.compile(optimizer, lambda _, output, target=target: (output - target) ** 2)
        close(mg.fit_full_batch(model, x, x, verbose=0).x[0], [[target]], 1e-4)


def test_a_changed_python_attribute_is_a_new_objective():
    class Times(keras.Layer):
        factor = 1.0

        def call(self, x):
            return self.factor * x

    mg.fit_full_batch(model := line(None, times := Times()), COLUMN, 4 * COLUMN, verbose=0)
    times.factor = 2.0
    assert mg.fit_full_batch(model, COLUMN, 4 * COLUMN, verbose=0).success
    close(model.weights[0], [[2]], 1e-4)


def test_a_gradient_through_fit_full_batch_is_refused():
    model = line()
    with pytest.raises(NotImplementedError, match=r"through `multigrad\.fit_full_batch`"):
        mg.grad(lambda y: mg.fit_full_batch(model, COLUMN, y).fun)(COLUMN)


class OwnStep(keras.Sequential):
    def train_step(self, *args):
        return super().train_step(*args)


class PenaltyInTraining(keras.Layer):
    def call(self, x, training=False):
        if training:
            self.add_loss(ops.sum(x * x))
        return x


def own_step():
    model = OwnStep([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (own_step, "would not run the `train_step` of OwnStep"),
        (lambda: line(keras.optimizers.SGD(use_ema=True)), "`use_ema`"),
        (
            lambda: on_column(keras.layers.SpectralNormalization(keras.layers.Dense(1))),
            "assigns to its trainable weight",
        ),
        (
            lambda: line(None, PenaltyInTraining(), keras.layers.Dropout(0.1)),
            "adds a loss only in training",
        ),
    ],
)
def test_what_only_fit_would_do_is_refused(make, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        mg.fit_full_batch(make(), COLUMN, COLUMN, batch_size=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.fit_full_batch(keras.Sequential(), X, Y), "needs a compiled model"),
        (lambda: mg.fit_full_batch(linear(LBFGS(), trainable=False), X, Y), "no trainable weights"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y[:5]), "same number of rows"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), iter(X), Y), "hold arrays"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y, batch_size=0), "`batch_size`"),
        (lambda: mg.fit_full_batch(linear(LBFGS()), X, Y * np.nan), "not finite"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake()
