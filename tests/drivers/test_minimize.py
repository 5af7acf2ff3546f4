"""`minimize` on each engine: a function of tensors reaches the solver, and its result comes back."""

import math

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.optimizers import LBFGS
from sample_host_ops import host
from sample_ops import declare
from sample_optimizers import Momentum
from small_models import COLUMN, line
from support import close, compiled, no_warning, numpy, tensor
from sweeps import sweep_on


def test_float64_is_kept_from_the_start_to_the_result(float64):
    def rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    result = mg.minimize(rosenbrock, tensor([-1.2, 1], "float64"), tolerance=1e-12)
    assert result.success and result.status == 0 and result.x.dtype == np.float64
    close(result.x, [1, 1], 1e-10)


def test_nests_callbacks_and_the_progress_bar(capsys):
    def fun(p):
        return ops.sum((p["w"] - 2) ** 4) + (p["b"][0] + 1) ** 2

    seen, x0 = [], {"w": ops.zeros((2, 2)), "b": (3.0,)}
    result = mg.minimize(fun, x0, callback=lambda r: seen.append(r.fun) or r.nit == 3, verbose=1)
    assert (result.message, seen) == ("Stopped by a callback.", result.history[1:])
    assert result.x["w"].shape == (2, 2)
    close(fun(result.x), result.fun)
    assert "3/1000" in capsys.readouterr().out
    assert mg.minimize(fun, x0, max_iterations=0).fun == 80


def test_what_a_callback_returns_stops_a_run_only_if_it_is_true():
    def fun(p):
        return ops.sum((p - 3) ** 4)

    with no_warning():
        assert mg.minimize(fun, ops.zeros(2), callback=lambda result: result.x).success
    assert mg.minimize(fun, ops.zeros(2), callback=lambda result: result.x[0] > 0).nit == 1
    assert mg.minimize(fun, ops.zeros(2), callback=lambda _: next(iter(()))).status == 99


def test_aux_and_jac_are_those_at_the_best_point():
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
    assert result.status == 1


@pytest.mark.parametrize(
    "make", [lambda: Momentum(0.1, clipvalue=1.0), lambda: keras.optimizers.SGD(0.2)]
)
def test_any_optimizer_can_be_driven(make):
    result = mg.minimize(lambda x: ops.sum((x - 3) ** 2), ops.zeros(2), make(), tolerance=1e-3)
    assert result.success
    close(result.x, [3, 3], 1e-3)


@pytest.mark.parametrize("make", [LBFGS, lambda: keras.optimizers.Adam(0.1)])
def test_the_same_optimizer_carries_on_from_its_last_result(make):
    def run(x, optimizer, count):
        return mg.minimize(lambda x: ops.sum((x - 3) ** 4), x, optimizer, max_iterations=count).x

    start, optimizer = tensor([0, 1]), make()
    close(run(run(start, optimizer, 2), optimizer, 2), run(start, make(), 4), 0)


def test_a_loss_scale_optimizer_takes_the_steps_of_its_inner_one():
    wrapped = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
    close(mg.minimize(lambda p: (p - 1) ** 2, 0.0, wrapped, max_iterations=5).x, 1 - 0.8**5)


def test_an_eager_objective_may_branch_in_python():
    def huber(x):
        return (x - 3) ** 2 if abs(x - 3) < 1 else 2 * ops.abs(x - 3) - 1

    close(mg.minimize(huber, tensor(0), run_eagerly=True).x, 3, 1e-4)


def test_a_function_that_writes_variables_leaves_them_alone():
    model = keras.Sequential(
        [keras.Input((1,)), layers.BatchNormalization(), layers.Dense(1, kernel_regularizer="l2")]
    )
    before = model.get_weights()
    mg.minimize(
        lambda x: ops.sum(model(x, training=True) ** 4) + sum(model.losses),
        COLUMN,
        max_iterations=3,
    )
    for found, expected in zip(model.get_weights(), before, strict=True):
        close(found, expected, 0)
    assert np.isfinite(model.predict(COLUMN, verbose=0)).all()


def test_a_layer_may_be_built_inside_the_function():
    dense = layers.Dense(1, bias_initializer="ones")
    result = mg.minimize(lambda x: ops.sum(dense(x) ** 2), ops.zeros((1, 1)))
    close(result.x, -1 / numpy(dense.kernel), 1e-4)


def test_a_gradient_through_minimize_is_refused():
    with pytest.raises(NotImplementedError, match=r"through `multigrad\.minimize`"):
        mg.grad(lambda a: mg.minimize(lambda p: (p - a) ** 2, 0.0).x)(2.0)


def test_a_host_op_s_own_exception_leaves_each_driver():
    def check(x):
        raise ZeroDivisionError("its own")

    failing = host("()->()", check, gradient=mg.FiniteDifference())
    for driver in (mg.minimize, mg.least_squares):
        with pytest.raises(ZeroDivisionError, match="its own"):
            driver(failing, 1.0)
    (model := line()).compile(LBFGS(), lambda y, predicted: failing(predicted))
    with pytest.raises(ZeroDivisionError, match="its own"):
        mg.fit_full_batch(model, COLUMN, COLUMN)


def test_a_number_that_leaves_the_engine_is_refused():
    with pytest.raises(TypeError, match=r"leaves the engine.*host_op"):
        mg.minimize(lambda p: p * p + math.exp(p), 1.0, run_eagerly=True, max_iterations=1)


@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_with_floatx_at_float64_a_narrower_start_is_widened(driver, float64):
    result = driver(lambda p: (p - 0.1) ** 2 if driver is mg.minimize else p - 0.1, np.float32(1))
    assert result.x.dtype == np.float64
    close(result.x, 0.1, 1e-12)


def test_with_floatx_at_float64_narrower_weights_are_refused(float64):
    with pytest.raises(mg.Refusal, match=r"kernel' is float32.*use_float64"):
        mg.fit_full_batch(line(dtype="float32"), COLUMN, COLUMN)


def test_dropout_masks_are_held_fixed():
    dropout = layers.Dropout(0.5)
    result = mg.minimize(lambda p: ops.sum((dropout(p, training=True) - 1) ** 2), ops.zeros(20))
    assert result.success and set(result.x.round(4)) == {0, 0.5}


SOLVES = {
    "minimize": lambda a: mg.minimize(lambda p: ops.sum((p - 2 * a) ** 2), 0 * a),
    "BFGS": lambda a: mg.minimize(lambda p: ops.sum((p - 2 * a) ** 2), 0 * a, mg.optimizers.BFGS()),
    "least_squares": lambda a: mg.least_squares(lambda p: p - 2 * a, np.zeros(a.shape, "float32")),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_driver_runs_in_an_op_s_forward(name):
    solved = declare(lambda a: tensor(SOLVES[name](a).x), lambda dy: 2 * dy)
    close(mg.grad(lambda a: ops.sum(solved(a) ** 2))(tensor([1, 2])), [8, 16], 1e-5)


def test_in_compiled_code_a_driver_runs_in_a_host_op():
    solved = host("(n)->(n)", lambda a: SOLVES["minimize"](tensor(a)).x, lambda dy: 2 * dy)
    close(compiled(mg.grad(lambda a: ops.sum(solved(a) ** 2)))(tensor([1, 2])), [8, 16], 1e-5)


@pytest.mark.parametrize("name", ["minimize", "least_squares"])
@pytest.mark.parametrize("transform", [mg.vmap, compiled])
def test_a_driver_on_traced_values_is_right_or_points_to_host_ops(name, transform):
    solved = declare(lambda a: tensor(SOLVES[name](a).x), lambda dy: 2 * dy)
    try:
        close(transform(solved)(tensor([[1, 2]])), [[2, 4]], 1e-5)
    except mg.Refusal as refusal:
        assert "Call it in a `multigrad.host_op`" in str(refusal)


def test_the_function_sees_the_values_of_an_enclosing_scope():
    target = keras.Variable(1.0)
    with keras.StatelessScope([(target, 3.0)]):
        close(mg.minimize(lambda p: (p - target) ** 2, 0.0).x, 3, 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_numpy_in_the_function_points_to_host_ops(driver):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"NumPy.*`multigrad\.host_op`"):
        driver(lambda p: np.exp(p) - 2, 1.0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.minimize(ops.square, ops.ones(2)), "Return a float scalar"),
        (lambda: mg.minimize(ops.log, -1.0), "starting point.*not finite"),
        (lambda: mg.minimize(ops.square, 1), "must hold floats"),
        (lambda: mg.minimize(ops.square, 1.0, tolerance=-1), "`tolerance`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize("loss", [lambda p: -p * p, lambda p: -ops.log(1 + p * p)])
@sweep_on("tensorflow torch", "<lambda>0")
def test_a_loss_with_no_minimum_is_a_failure(loss):
    result = mg.minimize(loss, 1.0)
    assert not result.success and "no minimum" in result.message
