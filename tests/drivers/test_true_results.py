"""`success` means a minimum, and `fun` is the loss that the model has afterwards."""

import contextlib
import math

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_host_ops import host
from support import close, no_warning, numpy, tensor

LBFGS, BFGS, SSBroyden = mg.optimizers.LBFGS, mg.optimizers.BFGS, mg.optimizers.SSBroyden
Dense, Norm = keras.layers.Dense, keras.layers.BatchNormalization
X = np.random.default_rng(0).normal(5, 2, (16, 1)).astype("float32")


def fitted(inputs, output, x, y, **kwargs):
    model = keras.Model(inputs, output)
    model.compile(LBFGS(), "mse")
    return model, mg.fit_full_batch(model, x, y, verbose=0, **kwargs)


def line(optimizer=None):
    model = keras.Sequential([keras.Input((1,)), Dense(1, kernel_initializer="ones")])
    model.compile(optimizer or LBFGS(), "mse")
    return model


class InInference(keras.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x, training=False)


@pytest.mark.parametrize("batch_size", [None, 5])
def test_statistics_that_a_run_does_not_update_stay(batch_size):
    (norm := Norm()).build((None, 1))
    norm.moving_mean.assign([5.0]), norm.moving_variance.assign([4.0])
    x = keras.Input((1,))
    model, result = fitted(x, Dense(1)(InInference(norm)(x)), X, 3 * X, batch_size=batch_size)
    close(norm.get_weights()[2:], [[5], [4]], 0)
    close(model.evaluate(X, 3 * X, verbose=0), result.fun)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_normalization_that_is_called_twice(shift):
    a, b, norm = keras.Input((1,)), keras.Input((1,)), Norm()
    x, y = [X, X[::-1] + shift], 3 * X + np.sin(X)
    model, result = fitted([a, b], Dense(1)(norm(a) - 2 * norm(b)), x, y)
    close(norm.moving_mean, [X.mean() + shift / 1.99], 1e-4)  # The later call counts a little more.
    close(model.evaluate(x, y, verbose=0), result.fun, 1e-5)
    assert result.success == (not shift)
    assert ("different statistics" in result.message) == bool(shift)


@pytest.mark.parametrize("both_modes", [False, True])
def test_a_loss_that_reads_the_moving_statistics_is_refused(both_modes):
    x, norm = keras.Input((1,)), Norm() if both_modes else Norm(renorm=True)
    with pytest.raises(NotImplementedError, match="depends on moving statistics"):
        fitted(x, norm(x) + (InInference(norm)(x) if both_modes else 0), X, X)
    close(norm.moving_mean, [0], 0)


def test_a_changed_python_attribute_is_a_new_objective():
    class Times(keras.Layer):
        factor = 1.0

        def call(self, x):
            return self.factor * x

    x, times = keras.Input((1,)), Times()
    model, _ = fitted(x, Dense(1, use_bias=False)(times(x)), X, 4 * X)
    times.factor = 2.0
    assert mg.fit_full_batch(model, X, 4 * X, verbose=0).success
    close(model.weights[0], [[2]], 1e-4)


@pytest.mark.parametrize("method", [LBFGS, BFGS, SSBroyden])
def test_success_is_claimed_at_the_minimum_and_only_there(method):
    for seed in range(3):
        random = np.random.default_rng(seed)
        a = np.float32(np.c_[np.ones(60), random.normal(size=(60, 3))])
        y = np.exp(a @ np.float32([1, 0.5, -1, 1]))

        def fun(v, a=a, y=y):
            return ops.sum(ops.square(ops.exp(ops.sum(tensor(a) * v, 1)) - tensor(y)))

        for start in (3, 4, 5):
            result = mg.minimize(fun, ops.full((4,), float(start)), method())
            assert result.success and result.fun < 1e-4, (seed, start, result)


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1, 1e6])
@pytest.mark.parametrize(
    "make", [LBFGS, BFGS, SSBroyden, mg.optimizers.RAlgorithm, lambda: mg.optimizers.Ellipsoid(9)]
)
def test_the_scale_of_the_loss_does_not_matter(make, scale):
    weights = tensor(scale * np.array([1, 3, 0.1]))
    result = mg.minimize(lambda p: ops.sum(weights * (p - 1) ** 2), ops.zeros(3), make())
    assert result.success
    close(result.x, np.ones(3), 1e-2 if "excess" in result.message else 1e-3)


def test_a_small_gradient_alone_is_no_success():
    def small(p):
        return 1e-6 * ops.sum((p - 1) ** 2)

    assert not mg.minimize(small, ops.zeros(2), keras.optimizers.SGD(0.1), max_iterations=5).success
    assert mg.minimize(small, ops.ones(2), keras.optimizers.SGD(0.1)).success
    given = mg.minimize(small, ops.zeros(2), tolerance=1e-5)
    assert given.success and given.nit == 0
    flat = mg.minimize(lambda p: p[0] ** 2 + 1e-6 * (p[1] - 1) ** 2, tensor([1, 0]))
    close(flat.x, [0, 1], 1e-2)


@pytest.mark.parametrize("method", [LBFGS, BFGS])
def test_one_steep_entry_does_not_make_a_floor_for_the_others(method):
    def fun(x):
        steep = (1e6 * x[0] - 1) ** 2
        return steep * steep + steep + ops.exp(x[1]) - 3 * x[1] + (x[2] - x[1]) ** 2

    result = mg.minimize(fun, tensor([0, 3, 0]), method())
    close(result.fun, 3 - 3 * np.log(3), 1e-2)


def test_an_optimizer_inside_a_loss_scale_optimizer():
    wrapped = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
    close(mg.minimize(lambda p: (p - 1) ** 2, 0.0, wrapped, max_iterations=5).x, 1 - 0.8**5)


def test_a_function_that_writes_variables_leaves_them_alone():
    model = keras.Sequential([keras.Input((1,)), Norm(), Dense(1, kernel_regularizer="l2")])
    before = model.get_weights()
    mg.minimize(
        lambda x: ops.sum(model(x, training=True) ** 4) + sum(model.losses), X[:3], max_iterations=3
    )
    for found, expected in zip(model.get_weights(), before, strict=True):
        close(found, expected, 0)
    assert np.isfinite(model.predict(X, verbose=0)).all()


def test_a_layer_may_be_built_inside_the_function():
    dense = Dense(1, bias_initializer="ones")
    result = mg.minimize(lambda x: ops.sum(dense(x) ** 2), ops.zeros((1, 1)))
    close(result.x, -1 / numpy(dense.kernel), 1e-4)


def test_a_gradient_through_a_driver_is_refused():
    with pytest.raises(NotImplementedError, match=r"through `multigrad\.minimize`"):
        mg.grad(lambda a: mg.minimize(lambda p: (p - a) ** 2, 0.0).x)(2.0)
    model = line()
    with pytest.raises(NotImplementedError, match=r"through `multigrad\.fit_full_batch`"):
        mg.grad(lambda y: mg.fit_full_batch(model, X, y).fun)(X)


def test_a_host_op_s_own_exception_leaves_a_driver():
    def check(x):
        raise ZeroDivisionError("its own")

    failing = host("()->()", check, gradient=mg.FiniteDifference())
    with pytest.raises(ZeroDivisionError, match="its own"):
        mg.minimize(failing, 1.0)
    (model := line()).compile(LBFGS(), lambda y, predicted: failing(predicted))
    with pytest.raises(ZeroDivisionError, match="its own"):
        mg.fit_full_batch(model, X, X)


def test_a_number_that_leaves_the_engine_is_pointed_out():
    with pytest.warns(UserWarning, match="host_op"), contextlib.suppress(TypeError):
        mg.minimize(lambda p: p * p + math.exp(p), 1.0, run_eagerly=True, max_iterations=1)


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
@pytest.mark.parametrize("kind", ["checkpoint", "stopping"])
def test_in_fit_the_kept_weights_have_the_loss_that_chose_them(kind, monitor, tmp_path):
    path, model, y = tmp_path / "best.weights.h5", line(), 3 * X + np.sin(X)
    keeper = keras.callbacks.EarlyStopping(monitor, patience=9, restore_best_weights=True)
    if kind == "checkpoint":
        keeper = keras.callbacks.ModelCheckpoint(
            path, monitor, save_best_only=True, save_weights_only=True
        )
    settings = {"epochs": 5, "validation_data": (X, y), "callbacks": [keeper], "verbose": 0}
    if monitor == "loss":
        with pytest.raises(ValueError, match=r"would keep the next point.*fit_full_batch"):
            model.fit(X, y, **settings)
        return close(model.weights[0], [[1]], 0)
    model.fit(X, y, **settings)
    if kind == "checkpoint":
        model.load_weights(path)
    close(model.evaluate(X, y, verbose=0), keeper.best, 1e-5)


def test_what_a_callback_returns_stops_a_run_only_if_it_is_true():
    def fun(p):
        return ops.sum((p - 3) ** 4)

    with no_warning():
        assert mg.minimize(fun, ops.zeros(2), callback=lambda result: result.x).success
    assert mg.minimize(fun, ops.zeros(2), callback=lambda result: result.x[0] > 0).nit == 1


def test_checkpoints_by_batch_and_resuming_from_a_backup(tmp_path):
    def run(*callbacks):
        model, y = line(keras.optimizers.Adam(0.1)), 3 * X
        mg.fit_full_batch(model, X, y, max_iterations=5, callbacks=list(callbacks), verbose=0)
        return model

    whole = run(keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_freq=2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2.keras", "4.keras"]
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 3))
    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), crash)
    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    resumed = run(keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), count)
    assert epochs == [3, 4]
    close(resumed.weights[0], numpy(whole.weights[0]))


@pytest.mark.parametrize("make", [LBFGS, lambda k: mg.optimizers.RAlgorithm(memory=k)])
def test_a_memory_past_reason_is_refused(make):
    with pytest.raises(ValueError, match=r"`max_matrix_bytes` is 1,073,741,824.*smaller `memory`"):
        mg.minimize(ops.sum, ops.ones(3000), make(10**6))


def test_the_result_follows_weights_that_a_callback_puts_back():
    stopping = keras.callbacks.EarlyStopping("loss", 1e3, 50, restore_best_weights=True)
    result = mg.fit_full_batch(model := line(), X, 3 * X, callbacks=[stopping], verbose=0)
    assert not result.success and result.fun > result.history[-1]
    close(model.evaluate(X, 3 * X, verbose=0), result.fun, 1e-5)


def test_statistics_that_never_move_are_no_success():
    x = keras.Input((1,))
    model, result = fitted(x, Norm(momentum=1.0)(x), X, 3 * X)
    assert not result.success
    close(model.evaluate(X, 3 * X, verbose=0), result.fun, 1e-5)


def test_a_kink_on_the_way_is_no_floor():
    result = mg.minimize(
        lambda p: 10 * ops.abs(p[0] - p[1]) + 0.1 * ops.sum((p - 3) ** 2), tensor([0, 1])
    )
    assert result.fun < 1e-2 or not result.success
