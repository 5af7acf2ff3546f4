import zlib

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import close, numpy, reloaded, tensor
from sweeps import sweep_on

SLOPES = np.float32([1, -2, 3, 0.5])


def linear(calls=None, **settings):
    @mg.host_op("(n),(n)->()", name="dot", gradient=mg.SPSA(**settings))
    def dot(slopes, x):
        if calls is not None:
            calls.append(1)
        return slopes @ x

    return dot


def signs_of(seed, step, shape):
    draws = np.random.default_rng([seed, zlib.crc32(b"dot"), 1, step, 0]).random(shape)
    return np.where(draws < 0.5, -1, 1)


def test_the_directions_are_fixed_by_the_seed_the_count_the_row_and_the_input(run):
    gradient = run(mg.grad(linear(samples=2, step=0.5, seed=7), 1))
    for count in range(2):
        signs = signs_of(7, count, (3, 2, 4))
        close(
            gradient(tensor(SLOPES), ops.ones((3, 4))),
            np.mean(signs * (signs @ SLOPES)[..., None], 1),
        )


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 2])
@sweep_on("tensorflow", "1")
def test_a_saved_model_goes_on_with_the_next_directions(steps_per_execution, tmp_path):
    def check_steps(model, stop):
        model.fit(np.zeros((2, 1)), np.stack([SLOPES] * 2), batch_size=1, verbose=0)
        signs = np.stack([signs_of(0, step, 4) for step in range(stop)])
        close(model.layers[0].bias, -(signs @ SLOPES) @ signs)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4)])
    optimizer = keras.optimizers.SGD(1.0)
    model.compile(optimizer, linear(step=0.5), steps_per_execution=steps_per_execution)
    check_steps(model, 2)
    loaded = reloaded(model, tmp_path, custom_objects={"SGD": keras.optimizers.SGD})
    model.save_weights(tmp_path / "model.weights.h5")
    check_steps(model, 4)
    check_steps(loaded, 4)
    model.load_weights(tmp_path / "model.weights.h5")
    check_steps(model, 4)


@pytest.mark.parametrize("names", [("first", "second"), (None, None)])
def test_two_ops_in_a_row_are_right_on_average(names):
    first, second = (
        mg.host_op("(n)->(n)", name=name, gradient=mg.SPSA(), vectorized=True)(lambda x: x)
        for name in names
    )
    slopes = mg.grad(lambda x: second(first(x)) * tensor(SLOPES))(ops.zeros((20000, 4)))
    close(numpy(slopes).mean(0), SLOPES, 0.2)


@pytest.mark.slow
def test_it_is_right_on_average_at_a_cost_that_ignores_the_width():
    close(mg.grad(linear(samples=3000), 1)(SLOPES, ops.zeros(4)), SLOPES, 0.2)
    calls = []
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(200)])
    model.compile("sgd", linear(calls, samples=3))
    model.fit(np.ones((5, 1)), np.ones((5, 200)), verbose=0)
    assert len(calls) == 5 * (1 + 2 * 3)


@pytest.mark.slow
@sweep_on("tensorflow torch")
def test_it_needs_a_fifth_of_the_calls_of_finite_differences():
    target = np.random.default_rng(0).normal(size=200)

    def error_and_calls(gradient, steps, rate):
        noise, calls = np.random.default_rng(1), []

        @mg.host_op("(),(n)->()", gradient=gradient)
        def simulator(_, x):
            calls.append(1)
            return np.sum((x - target) ** 2) + noise.normal(0, 0.5)

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(200, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(rate), simulator)
        model.fit(np.ones((steps, 1)), np.zeros(steps), batch_size=1, verbose=0)
        return np.mean((numpy(model.weights[0]) - target) ** 2), len(calls)

    # The rate 1/(2t) averages the noise, and is the best for differences: they expect an error of 0.10.
    # SPSA shrinks its error fastest at 1/(2n), and expects 0.04.
    averaging = keras.optimizers.schedules.InverseTimeDecay(0.5, 1, 1)
    theirs = error_and_calls(mg.FiniteDifference(step=0.1), steps=30, rate=averaging)
    ours = error_and_calls(mg.SPSA(step=0.1), steps=750, rate=1 / 400)
    assert ours[0] <= theirs[0] < 0.2 and ours[1] < theirs[1] / 5


def test_what_needs_an_exact_gradient_refuses_it():
    def f(x):
        return linear(samples=2)(SLOPES, x) ** 2

    op, start = linear(), ops.ones(4)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4, bias_initializer="ones")])
    model.compile(mg.optimizers.LBFGS(), op)
    for refused in (
        lambda: mg.jvp(f, (start,), (start,)),
        lambda: mg.minimize(lambda x: op(SLOPES, x) ** 2, start),
        lambda: mg.least_squares(lambda x: op(SLOPES, x), start),
        lambda: model.fit(np.ones((1, 1)), SLOPES[None], epochs=3, verbose=0),
    ):
        with pytest.raises(NotImplementedError, match=r"dot'.*SPSA"):
            refused()
    assert mg.minimize(ops.square, 1.0).success


@pytest.mark.parametrize("setting", [{"samples": 0}, {"samples": 1.5}, {"step": 0}, {"seed": -1}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"SPSA's `{next(iter(setting))}`"):
        mg.SPSA(**setting)
