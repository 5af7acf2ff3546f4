"""What every solver promises: a true result, a run that can go on, and errors that name the cause."""

import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.drivers.solver import Limits, solver_for
from multigrad.optimizers import BFGS, LBFGS, Ellipsoid, RAlgorithm, SSBroyden
from problems import Problem, finish, minimize, rosenbrock
from support import close

METHODS = [LBFGS, BFGS, SSBroyden, RAlgorithm, Ellipsoid]


def valley(start=(-1.2, 1)):
    return Problem(rosenbrock, np.float32(start))


@pytest.mark.parametrize("method", [*METHODS, lambda: keras.optimizers.SGD(1e-3)])
def test_the_result_describes_the_best_point_after_each_step(method):
    solver = solver_for(method(), problem := valley(), Limits(max_iterations=6))
    while solver.is_running and solver.step():
        result = solver.result
        loss, gradient = valley()(result.x)
        assert result.fun == loss == min(result.history) and result.nfev == len(problem.seen)
        close(result.jac, gradient, 0)
        solver.judge()
    assert result.nit == 6 and result.history == sorted(result.history, reverse=True)


@pytest.mark.parametrize("method", METHODS)
def test_four_short_runs_equal_one_long_one(method):
    optimizer, x, losses = method(), [-1.2, 1], []
    for _ in range(4):
        result = minimize(valley(x), optimizer, max_iterations=5)
        x, losses = result.x, losses + result.history
    assert np.all(np.diff(losses) <= 0)
    close(x, minimize(valley(), method(), max_iterations=20).x, 0)


@pytest.mark.parametrize("method", [RAlgorithm, Ellipsoid])
def test_a_run_goes_on_where_the_loss_is_rounded_differently(method):
    x = minimize(valley(), optimizer := method(), max_iterations=5).x
    elsewhere = Problem(lambda x: rosenbrock(x) * (1 + 1e-6), x)
    resumed = minimize(elsewhere, optimizer, max_iterations=5).x
    close(resumed, minimize(valley(), method(), max_iterations=10).x, 1e-3)


def test_a_run_from_another_point_does_not_use_the_last_state():
    minimize(valley(), used := LBFGS(), max_iterations=5)
    again, fresh = (minimize(valley([2, 2]), each, max_iterations=5) for each in (used, LBFGS()))
    assert again.history == fresh.history


def test_convergence_outranks_a_request_to_stop():
    for start, status in (([-1.2, 1], 99), ([1, 0], 0)):
        problem = valley() if status else Problem(lambda x: x @ x, start)
        solver = solver_for(LBFGS(), problem, Limits())
        assert solver.step()
        solver.judge(stop=True)
        assert not solver.is_running and solver.result.status == status


def test_a_resumed_run_counts_its_earlier_iterations():
    assert minimize(valley(), max_iterations=5, done=3).nit == 2
    assert minimize(valley(), max_iterations=5, done=5).nfev == 1


def test_an_interrupted_step_leaves_a_state_that_is_usable():
    class Interrupted(LBFGS):
        left = 5

        def step(self, state, x, g, loss):
            self.left -= 1
            if not self.left:
                state["steps"][...], state["pairs"][...] = -1, 99
                raise KeyboardInterrupt
            return super().step(state, x, g, loss)

    solver = solver_for(optimizer := Interrupted(), valley(), Limits())
    with pytest.raises(KeyboardInterrupt):
        finish(solver)
    solver.store()
    again, fresh = (minimize(valley(solver.result.x), each) for each in (optimizer, LBFGS()))
    assert again.history == fresh.history


def test_an_optimizer_that_was_built_for_weights_does_not_move_them():
    (optimizer := keras.optimizers.SGD()).build([weight := keras.Variable([5.0, 5.0])])
    with pytest.raises(ValueError, match="built for other weights than `x0`"):
        minimize(valley(), optimizer)
    close(weight, [5, 5], 0)


def run(optimizer=None, size=1, **limits):
    return minimize(
        Problem(np.sum, np.ones(size, "float32"), derivative=np.ones_like), optimizer, **limits
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: run("lbfgs"), "`optimizer` must be"),
        (lambda: run(max_iterations=-1), "`max_iterations`"),
        (lambda: run(tolerance=-1), "`tolerance`"),
        (lambda: run(BFGS(), 10**5), "40,000,000,000 bytes.*Use LBFGS"),
        (lambda: run(SSBroyden(max_matrix_bytes=99), 9), "Use LBFGS"),
        (lambda: run(Ellipsoid(), 10**5), "memory=k.*LBFGS"),
        (lambda: run(LBFGS(10**6), 3000), "is 1,073,741,824.*smaller `memory`"),
        (lambda: run(RAlgorithm(memory=10**6), 3000), "is 1,073,741,824.*smaller `memory`"),
        (lambda: run(Ellipsoid()), "at least two weights"),
        (lambda: run(RAlgorithm(clipnorm=1.0)), "`clipnorm`"),
        (lambda: run(LBFGS(learning_rate=lambda: 1.0)), "schedule only"),
        (lambda: LBFGS(clipvalue=1.0), "`clipvalue`: a line search needs"),
        (lambda: BFGS(weight_decay=0.1), "`weight_decay`"),
        (lambda: LBFGS(memory=0), "`memory=0`"),
        (lambda: Ellipsoid(radius=-1), "`radius=-1`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_result_reads_like_a_dict():
    result = mg.optimizers.Result(1.0, fun=2.0)
    assert "fun" in result and "hess" not in result and 0 not in result
    assert dict(result)["fun"] == 2 and list(result)[:2] == ["x", "fun"]
    with pytest.raises(KeyError, match="no 'hess'"):
        result["hess"]
