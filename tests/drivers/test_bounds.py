import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.engine.plugin import plugin
from problems import PROBLEMS, c, sum_of_squares
from scipy import optimize
from support import close, numpy, reloaded, tensor


def obstacle(x):
    """A string under load, which rests on the bound in its middle."""
    x = ops.pad(x, [(1, 1)])
    return ops.sum((x[1:] - x[:-1]) ** 2) + ops.sum(x) / 128


def rosenbrock(x):
    return ops.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def non_negative_fit(x):
    random = np.random.default_rng(0)
    return ops.sum(
        (ops.matmul(c(random.normal(size=(60, 40))), x) - c(random.normal(size=60))) ** 2
    )


def classic(number):
    residual, start, _ = PROBLEMS[number]
    return sum_of_squares(residual), start


BOUNDED = {
    "obstacle": (obstacle, [0] * 50, -0.5, np.inf),
    "rosenbrock": (rosenbrock, [-1.2, 1], -2, [0.5, 2]),
    "long rosenbrock": (rosenbrock, [3] * 25, [1.1, -9] * 12 + [1.1], 100),
    "inactive": (rosenbrock, [-1.2, 1], -5, 5),
    "non-negative fit": (non_negative_fit, [1] * 40, 0, np.inf),
    "box": (*classic(3), [0, 5, 0], [2, 9.5, 20]),
    "powell": (*classic(4), [0.1, -20, -1, -1], [100, 20, 1, 50]),
    "wood": (*classic(5), -100, [0, 10, 100, 100]),
    "watson": (*classic(9), [-0.1, 0, -1, -1, -1, -1], [100, 0.9, 0.1, 0, 0, 0]),
    "penalty": (*classic(10), [0, 1, 0, 0, 0, 1, 0, 0, 0, 1], 100),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_lbfgs_matches_scipy_s_in_few_evaluations(float64, name):
    f, start, lower, upper = BOUNDED[name]
    both = plugin().compile(mg.value_and_grad(f))
    theirs = optimize.minimize(
        lambda x: tuple(map(numpy, both(c(x)))),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(lower, upper),
        options={"gtol": 1e-5, "ftol": 0},
    )
    ours = mg.minimize(f, np.float64(start), bounds=mg.Bounds(lower, upper), tolerance=1e-5)
    assert ours.success and ours.fun == pytest.approx(theirs.fun, rel=1e-7, abs=1e-8)
    assert ours.nfev <= 1.5 * theirs.nfev
    assert mg.minimize(f, np.float64(start), bounds=mg.Bounds(lower, upper)).success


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


X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
Y = X @ np.float32([[1], [-1], [2]])


def linear(optimizer, constraint):
    start = keras.initializers.Constant(-3)
    layer = keras.layers.Dense(1, None, False, start, kernel_constraint=constraint)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("optimizer", [mg.optimizers.LBFGS, mg.optimizers.LevenbergMarquardt])
@pytest.mark.parametrize("upper", [None, np.float32([[9], [9], [1.5]])])
def test_constraints_in_fit_full_batch_after_saving(optimizer, upper, tmp_path):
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
def test_constraints_in_plain_fit(optimizer):
    model = linear(optimizer(), mg.Bounds(0, 1.5))
    losses = model.fit(X, Y, epochs=40, shuffle=False, verbose=0).history["loss"]
    close(model.get_weights()[0][:, 0], optimize.lsq_linear(X, Y[:, 0], (0, 1.5), "bvls").x, 1e-3)
    if optimizer is mg.optimizers.LBFGS:
        close(losses[0], np.mean(Y**2), 1e-5)


def test_aux_jac_and_status():
    def f(x):
        return ops.sum((x - 3) ** 4), {"double": 2 * x}

    for optimizer in (None, keras.optimizers.SGD(1.0), mg.optimizers.RAlgorithm()):
        seen = []
        result = mg.minimize(
            f, tensor([0, 1]), optimizer, has_aux=True, max_iterations=2, callback=seen.append
        )
        for each in (*seen, result):
            close(each.aux["double"], 2 * each["x"])
            close(each.jac, 4 * (each.x - 3) ** 3, 1e-5)
    assert result.status == 1 and mg.minimize(ops.square, 1.0).status == 0
    with pytest.raises(KeyError, match="no 'hess'"):
        result["hess"]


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
        (lambda: minimize(np.ones(2), mg.Bounds([0, 0, 0])), r"shape \(3,\), and x0"),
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
