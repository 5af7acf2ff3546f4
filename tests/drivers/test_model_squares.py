"""`LevenbergMarquardt` in `fit_full_batch`: a model's loss as residuals, and their Jacobian by rows."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.drivers.model_squares import ModelSquares
from multigrad.optimizers import LevenbergMarquardt
from multigrad.optimizers.methods import linear_systems
from sample_ops import dense_layer
from support import close, reloaded
from sweeps import sweep_on

_random = np.random.default_rng(0)
X, Y = (_random.normal(size=(24, width)).astype("float32") for width in (3, 2))
WEIGHTS = _random.uniform(0, 2, 24).astype("float32") * (np.arange(24) > 0)


def compiled(*parts, loss="mse", width=3, **settings):
    model = keras.Sequential([keras.Input((width,)), *parts])
    model.compile(LevenbergMarquardt(**settings), loss)
    return model


def fit(model, x=X, y=Y, **settings):
    return mg.fit_full_batch(model, x, y, verbose=0, **settings)


def ridge(x, y, weights, penalty):
    weighted = np.float64(x).T * weights
    return np.linalg.solve(weighted @ x + penalty * np.eye(x.shape[1]), weighted @ y)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 10])
@sweep_on("jax tensorflow", "None")
def test_sample_weights_several_outputs_and_l2(batch_size):
    x = keras.Input((3,))
    first = layers.Dense(2, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.1))
    model = keras.Model(x, {"b": first(x), "a": layers.Dense(1, use_bias=False)(x)})
    summed = keras.losses.MeanSquaredError(
        reduction="sum" if batch_size is None else "sum_over_batch_size"
    )
    model.compile(LevenbergMarquardt(), {"a": summed, "b": "mse"}, loss_weights={"a": 1, "b": 3})
    y, weights = {"a": Y[:, 0], "b": Y}, {"a": 2 - WEIGHTS, "b": WEIGHTS}
    result = fit(model, y=y, sample_weight=weights, batch_size=batch_size)
    assert result.success and result.nit < 8
    close(first.kernel, ridge(X, Y, 3 * WEIGHTS / 48, 0.1), 1e-3)
    other = next(each for each in model.weights if each is not first.kernel)
    close(other, ridge(X, Y[:, :1], 2 - WEIGHTS, 0), 1e-3)
    close(
        result.fun,
        model.evaluate(X, y, sample_weight=weights, verbose=0, return_dict=True)["loss"],
        1e-5,
    )


def test_a_jacobian_in_groups_of_rows_gives_ridge_regression(monkeypatch):
    monkeypatch.setattr(
        "multigrad.drivers.model_squares._ENTRIES_AT_ONCE", 60
    )  # Five groups, which overlap.
    monkeypatch.setattr(linear_systems, "KEPT_ENTRIES", 0)
    model = compiled(layers.Dense(2, use_bias=False, kernel_regularizer="l2"))
    assert fit(model).success
    close(model.weights[0], ridge(X, Y, 1 / 48, 0.01), 1e-3)


def test_masked_steps_do_not_count():
    x, y = X.reshape(8, 3, 3).copy(), Y.reshape(8, 3, 2)
    x[::2, -1] = 0
    model = keras.Sequential([keras.Input((3, 3)), layers.Masking(), layers.Dense(2)])
    model.compile(LevenbergMarquardt(), "mse")
    fit(model, x, y)
    kept = x.any(-1)
    close(np.vstack(model.get_weights()), ridge(np.c_[x[kept], np.ones(20)], y[kept], 1, 0), 1e-3)


def network():
    start = mg.random.Initializer(seed=keras.random.SeedGenerator(0))
    weights = {"w": mg.Weight((3, 4), start), "b": mg.Weight((4,), "zeros")}
    hidden = mg.OpLayer(dense_layer(4, "tanh").op, weights)
    return compiled(hidden, layers.Dense(2, kernel_initializer=start))


@pytest.mark.slow
def test_a_saved_run_goes_on_as_an_unbroken_one(tmp_path):
    whole, halved = fit(network(), max_iterations=8), network()
    fit(halved, max_iterations=4)
    rest = fit(reloaded(halved, tmp_path), max_iterations=4)
    assert whole.status == 1 and whole.fun < whole.history[0] / 2
    close(rest.history, whole.history[4:], 0)


@pytest.mark.slow
@sweep_on("tensorflow")
def test_finite_differences_are_shared_among_the_outputs():
    calls = []
    mixing = np.float32([[1, 2, 0, 1], [0, 1, 1, 3]])

    @mg.host_op("(2)->(4)", gradient=mg.FiniteDifference())
    def black_box(x):
        calls.append(1)
        return x @ mixing

    model = compiled(layers.Dense(2, use_bias=False), mg.OpLayer(black_box))
    fit(model, y=Y @ mixing, max_iterations=0)
    at_start = len(calls)
    result = fit(model, y=Y @ mixing)
    close(model.weights[0], ridge(X, Y, 1, 0), 1e-3)
    assert len(calls) - 2 * at_start <= 24 * (result.nfev - 1 + (result.njev - 1) * (1 + 2 * 2))


def after_dense(layer=None, **settings):
    return compiled(
        layers.Dense(2, bias_constraint=mg.Bounds(1)), layer or layers.Identity(), **settings
    )


def centered(y):
    return y - ops.mean(y, axis=0)


@pytest.mark.parametrize(
    ("make", "run", "message"),
    [
        (lambda: after_dense(loss="huber"), fit, "sum of squares.*the loss 'huber'"),
        (lambda: compiled(layers.Dense(2, kernel_regularizer="l1")), fit, "other than L2"),
        (lambda: after_dense(layers.ActivityRegularization(0, 1)), fit, "activity regularizer"),
        (lambda: after_dense(layers.BatchNormalization()), fit, "writes.*moving_mean"),
        (lambda: after_dense(mg.random.Dropout(0.5, seed=0)), fit, "as dropout"),
        (lambda: after_dense(layers.Dropout(0.5)), fit, "LevenbergMarquardt.*as dropout"),
        (lambda: compiled(layers.Dense(2, dtype="mixed_bfloat16")), fit, "half precision.*layer"),
        (lambda: after_dense(layers.Lambda(centered)), fit, "rows affect each other"),
        (lambda: compiled(layers.Dense(2, kernel_constraint="max_norm")), fit, "only `Bounds`"),
        (lambda: after_dense(max_matrix_bytes=100), fit, "8-by-8 matrix"),
        (lambda: compiled(layers.Dense(1)), fit, "broadcasts"),
        (after_dense, lambda model: fit(model, y=Y * np.nan), "not finite"),
        (after_dense, lambda model: fit(model, sample_weight=-WEIGHTS), "below 0"),
        (after_dense, lambda model: model.fit(X, Y, verbose=0), "Use `multigrad.fit_full_batch`"),
        (
            after_dense,
            lambda _: mg.minimize(ops.square, 1.0, LevenbergMarquardt()),
            "least_squares",
        ),
    ],
)
def test_a_refusal_changes_no_weight(make, run, message):
    model = make()
    before = model.get_weights()
    with pytest.raises((ValueError, NotImplementedError), match=message):
        run(model)
    for old, new in zip(before, model.get_weights(), strict=True):
        close(new, old, 0)


def in_late_rows(y):
    return ops.concatenate([y[:23], y[23:] + ops.sum(y[22:23], axis=0)])


def between_distant_rows(y):
    return y + ops.pad(y, [(12, 0), (0, 0)])[: y.shape[0]]


def in_the_gradient_alone(y):
    return in_late_rows(y) + ops.stop_gradient(y - in_late_rows(y))


@pytest.mark.parametrize("mix", [in_late_rows, between_distant_rows, in_the_gradient_alone])
def test_rows_that_interact_anywhere_are_refused(mix, monkeypatch):
    monkeypatch.setattr("multigrad.drivers.model_squares._ENTRIES_AT_ONCE", 64)
    with pytest.raises(NotImplementedError, match="rows affect each other"):
        fit(compiled(layers.Dense(2), layers.Lambda(mix, output_shape=(2,))))


@pytest.mark.slow
@sweep_on("tensorflow")
def test_a_model_with_a_fixed_point_is_fitted():
    class Solved(keras.Layer):
        def call(self, x):
            return mg.ops.fixed_point(0 * x, (x,), fn=lambda z, x: z / 4 + x)  # 4x/3

    model = compiled(layers.Dense(1, use_bias=False), Solved())
    assert fit(model, y=Y[:, :1]).success
    close(model.weights[0], 0.75 * ridge(X, Y[:, :1], 1, 0), 1e-3)


@pytest.mark.parametrize(
    ("outputs", "limit", "shape"), [(2, 100, "8-by-8"), (1000, 10**6, "4,000-by-4,000")]
)
def test_a_matrix_above_the_limit_is_refused_before_any_jacobian(
    outputs, limit, shape, monkeypatch
):
    monkeypatch.delattr(ModelSquares, "_blocks")
    with pytest.raises(mg.Refusal, match=f"{shape} matrix.*`max_matrix_bytes` is {limit:,}"):
        fit(compiled(layers.Dense(outputs), max_matrix_bytes=limit), y=np.zeros((24, outputs)))


def test_one_row_s_jacobian_counts_against_the_limit(monkeypatch):
    monkeypatch.delattr(ModelSquares, "_blocks")
    wide = layers.Dense(25), layers.RepeatVector(1000)
    with pytest.raises(mg.Refusal, match="50,000-by-100 matrix"):
        fit(compiled(*wide, max_matrix_bytes=10**7), X[:2], np.zeros((2, 1000, 25)))
