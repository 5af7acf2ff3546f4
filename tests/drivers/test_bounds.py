"""`Bounds` on each engine, as a driver's argument and as a weight's constraint."""

import math

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.optimizers import LBFGS, LevenbergMarquardt
from scipy import optimize
from small_models import COLUMN, line
from support import close, reloaded


@pytest.mark.parametrize("optimizer", [mg.optimizers.LBFGS, lambda: keras.optimizers.SGD(0.25)])
def test_nothing_is_evaluated_outside(optimizer):
    seen = []
    spy = mg.host_op("(n)->(n)")(lambda x: seen.append(np.float64(x)) or x)
    spy.backward(lambda dy: dy)
    bounds = mg.Bounds({"v": [None, 0.7, 0.3, 0.25]}, {"v": [0.1, None, 0.9, 0.25], "w": 2})

    def f(p):
        return ops.sum((spy(p["v"]) - 0.5) ** 2) + (p["w"] - 3) ** 2

    result = mg.minimize(f, {"v": np.float32([5, 5, -5, 0]), "w": 0.0}, optimizer(), bounds=bounds)
    assert result.success and result.x["w"] == 2
    close(result.x["v"], [0.1, 0.7, 0.5, 0.25], 1e-5)
    close(result.jac["v"], [-0.8, 0.4, 0, -0.5], 1e-4)
    assert (np.array(seen) >= [-9, 0.7, 0.3, 0.25]).all() and (
        np.array(seen) <= [0.1, 9, 0.9, 0.25]
    ).all()


def test_least_squares_evaluates_nothing_outside():
    seen = []
    spy = mg.host_op("(n)->(n)")(lambda p: seen.append(p) or p)
    spy.jvp(lambda dx: dx)
    result = mg.least_squares(
        lambda p: spy(p) - 3, np.float32([9, -1]), bounds=mg.Bounds(0, [2, 5])
    )
    assert result.success and seen[0].tolist() == [2, 0]
    close(result.x, [2, 3], 1e-5)
    assert (np.array(seen) >= 0).all() and (np.array(seen) <= [2, 5]).all()


@pytest.mark.parametrize("driver", [mg.minimize, mg.least_squares])
@pytest.mark.parametrize("factor", [1, -2], ids=["the unknown", "computed from it"])
def test_differences_stop_at_a_bound(driver, factor):
    seen = []

    @mg.host_op("()->()", gradient=mg.FiniteDifference())
    def cost(p):
        seen.append(p)
        return p * math.sqrt(p) + p + 1

    bounds = mg.Bounds(0, None) if factor > 0 else mg.Bounds(None, 0)
    result = driver(lambda p: cost(factor * p), 1 / factor, bounds=bounds)
    assert result.success and result.x == 0 and result.fun == 1
    close(
        result.jac, factor if driver is mg.minimize else 2 * factor, 0.05
    )  # p√p adds about √step / 2.
    assert factor != 1 or min(seen) >= 0


def test_each_entry_s_difference_keeps_to_its_own_side_and_its_accuracy():
    seen = []
    square = mg.host_op("()->()", gradient=mg.FiniteDifference(), vectorized=True)(
        lambda x: seen.append(x) or (x - 2.0) ** 2
    )
    lower, upper = np.float32([3, 0, 1.999, 1.5]), np.float32([4, 1, 3, 1.501])
    result = mg.minimize(lambda x: ops.sum(square(x)), lower + 0.25, bounds=mg.Bounds(lower, upper))
    assert result.success and (lower <= seen).all() and (seen <= upper).all()
    close(result.x, [3, 1, 2, 1.501], 1e-4)
    close(result.jac, [2, -2, 0, -0.998], 1e-3)


def test_a_model_s_differences_stop_at_its_constraint():
    cost = mg.host_op("()->()", gradient=mg.FiniteDifference())(lambda p: p * math.sqrt(p) + p + 1)
    model = line(None, keras.layers.Activation(cost), kernel_constraint="non_neg")
    assert mg.fit_full_batch(model, COLUMN, 0 * COLUMN, verbose=0).success
    close(model.weights[0], [[0]], 0)


def test_least_squares_stays_just_inside_a_bound_where_the_slope_is_infinite():
    def residual(p):
        return [ops.sqrt(p[0]) + 1, ops.exp(p[1]) - 20]

    result = mg.least_squares(residual, np.float32([1, 2]), bounds=mg.Bounds(0))
    assert result.success, result.message
    close(result.x, [0, np.log(20)], 1e-3)


@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_a_start_that_was_moved_onto_a_bound_is_named(driver):
    with pytest.raises(
        ValueError, match=r"not finite.*on its bound, 0,.*outside the bounds is moved"
    ):
        driver(lambda p: ops.sqrt(p) + 1, -1.0, bounds=mg.Bounds(0))


X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
Y = X @ np.float32([[1], [-1], [2]])


def linear(optimizer, constraint):
    start = keras.initializers.Constant(-3)
    layer = keras.layers.Dense(1, None, False, start, kernel_constraint=constraint)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    ("optimizer", "upper"), [(LBFGS, np.float32([[9], [9], [1.5]])), (LevenbergMarquardt, None)]
)
def test_fit_full_batch_honours_constraints_that_were_saved(optimizer, upper, tmp_path):
    model = reloaded(
        linear(optimizer(), "non_neg" if upper is None else mg.Bounds(0, upper)), tmp_path
    )
    result = mg.fit_full_batch(model, X, Y, verbose=0)
    wanted = optimize.lsq_linear(
        X, Y[:, 0], (0, np.inf if upper is None else upper[:, 0]), "bvls"
    ).x
    assert result.success and model.get_weights()[0][1] == 0
    close(model.get_weights()[0][:, 0], wanted, 1e-3)


@pytest.mark.parametrize("optimizer", [mg.optimizers.LBFGS, lambda: keras.optimizers.SGD(0.3)])
def test_plain_fit_honours_constraints(optimizer):
    model = linear(optimizer(), mg.Bounds(0, 1.5))
    losses = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"]))
    )
    x, y = np.tile(X, (40, 1)), np.tile(Y, (40, 1))
    model.fit(x, y, batch_size=len(X), shuffle=False, callbacks=[note], verbose=0)
    close(model.get_weights()[0][:, 0], optimize.lsq_linear(X, Y[:, 0], (0, 1.5), "bvls").x, 1e-3)
    if optimizer is mg.optimizers.LBFGS:
        close(losses[0], np.mean(Y**2), 1e-5)


def minimize(x0, bounds, optimizer=None):
    return mg.minimize(
        lambda x: ops.sum(ops.abs(keras.tree.flatten(x)[0])), x0, optimizer, bounds=bounds
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.Bounds(1, 0), "crossed"),
        (lambda: mg.Bounds([0, 3], [1, 2]), r"crossed at \[1\]"),
        (lambda: mg.Bounds(np.nan), "`lower` holds nan"),
        (lambda: mg.Bounds(0, "1"), "`upper` holds '1'"),
        (lambda: minimize({"a": 1.0}, mg.Bounds({"a": 1}, 0)), r"x0\['a'\] are crossed"),
        (lambda: minimize({"a": 1.0}, mg.Bounds({"b": 1})), "`bounds` has {'b'"),
        (lambda: minimize(np.ones(2, "float32"), mg.Bounds([0, 0, 0])), r"shape \(3,\), and x0"),
        (lambda: minimize({"a": 1.0}, mg.Bounds(np.zeros(1))), "one number, or such a nest"),
        (lambda: minimize([X[0, :2], X[1, :2]], mg.Bounds(np.zeros(2))), "Give a list"),
        (lambda: minimize(1.0, [(0, 1)]), "SciPy reads them in two ways"),
        (lambda: minimize(1j, mg.Bounds(0)), "complex"),
        (lambda: minimize(1.0, mg.Bounds(0), mg.optimizers.BFGS()), "BFGS takes no `bounds`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        mistake()
    assert caught.type in (TypeError, ValueError)


def test_a_list_of_bounds_follows_a_list_of_values():
    def lowest(x0, *bounds):
        return mg.least_squares(lambda x: x, x0, bounds=mg.Bounds(*bounds)).x

    close(np.array(lowest([X[0, :2], X[1, :2]], [1, 5], [[2, 2], [9, 9]])), [[1, 1], [5, 5]], 0)
    close(np.array(lowest([9.0, 9.0], np.array([1, 5]))), [1, 5], 0)


def test_spsa_evaluates_nothing_outside():
    seen = []
    total = mg.host_op("(n)->()", gradient=mg.SPSA(8))(lambda x: seen.append(x.copy()) or x.sum())
    bounds = mg.Bounds(np.float32([0, 2]), np.float32([1, 2]))
    start, optimizer = np.float32([0.5, 2]), keras.optimizers.SGD(0.25)
    close(mg.minimize(total, start, optimizer, bounds=bounds, max_iterations=4).x, [0, 2])
    assert np.min(seen, 0).tolist() == [0, 2] and np.max(seen, 0)[1] == 2


def test_any_optimizer_goes_on_from_beside_a_maximum():
    result = mg.minimize(lambda x: (x * x - 1) ** 2, 0.0, keras.optimizers.SGD(0.1))
    close(abs(result.x), 1, 1e-3)
    assert result.success
