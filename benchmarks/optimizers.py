"""L-BFGS against each engine's usual choice, and flat Adam against Keras's own."""

import time

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, training_steps
from keras import ops

WARM, TIMED = 60, 60  # Iterations. The first ones compile, and fill the history.


def timed(iterate):
    """Seconds per iteration, for a function that calls `tick` after each."""
    times = []
    iterate(lambda *_: times.append(time.perf_counter()))
    return (times[WARM + TIMED - 1] - times[WARM - 1]) / TIMED


def ours(scales, memory, tick):
    scales = ops.convert_to_tensor(scales, "float64")
    start, optimizer = ops.ones_like(scales), mg.optimizers.LBFGS(memory)
    limits = {"max_iterations": WARM + TIMED, "tolerance": 0, "callback": tick}
    mg.minimize(lambda x: ops.sum(scales * x * x), start, optimizer, **limits)


def with_optax(scales, memory, tick):
    import jax
    import optax

    with jax.enable_x64(True):
        scales, solver = jax.numpy.asarray(scales), optax.lbfgs(memory_size=memory)

        def fun(x):
            return (scales * x * x).sum()

        @jax.jit
        def step(x, state):
            value, g = optax.value_and_grad_from_state(fun)(x, state=state)
            updates, state = solver.update(g, state, x, value=value, grad=g, value_fn=fun)
            return x + updates, state

        state = solver.init(x := jax.numpy.ones_like(scales))
        for _ in range(WARM + TIMED):
            x, state = step(x, state)
            tick(x.block_until_ready())


def with_torch(scales, memory, tick):
    import torch

    scales = ops.convert_to_tensor(scales, "float64")
    x = torch.ones_like(scales, requires_grad=True)
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    solver = torch.optim.LBFGS(
        [x], max_iter=WARM + TIMED + 1, max_eval=10**6, history_size=memory, **options
    )
    seen = [1]

    def closure():
        if (iteration := solver.state[x]["n_iter"]) > seen[0]:
            seen[0] = iteration
            tick()
        solver.zero_grad()
        (loss := (scales * x * x).sum()).backward()
        return loss.detach()

    solver.step(closure)


def with_scipy(scales, memory, tick):
    import tensorflow as tf
    from scipy import optimize

    @tf.function
    def both(x):
        loss = tf.reduce_sum(scales * x * x)
        return loss, tf.gradients(loss, x)[0]

    optimize.minimize(
        lambda x: [value.numpy() for value in both(tf.constant(x))],
        np.ones(len(scales)),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: tick(),
        options={"maxcor": memory, "maxiter": WARM + TIMED, "ftol": 0, "gtol": 0},
    )


class Adam(mg.FlatOptimizer):
    def initial_state(self, x):
        return ops.zeros_like(x), ops.zeros_like(x)

    def step(self, state, x, g, iteration, learning_rate):
        m, v = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
        t = ops.cast(iteration + 1, x.dtype)
        rate = learning_rate * ops.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        return x - rate * m / (ops.sqrt(v) + 1e-7), (m, v)


def step_with(optimizer):
    model = keras.Sequential([keras.Input((8,)), *[keras.layers.Dense(8) for _ in range(50)]])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
    return training_steps(model, x, x)


def main():
    seconds = race({"flat": step_with(Adam()), "stock": step_with(keras.optimizers.Adam())})
    report("flat Adam / Keras's Adam, step with 100 small weights", *seconds.values(), at_most=1)

    mg.use_float64()
    peer = {"jax": with_optax, "torch": with_torch, "tensorflow": with_scipy}[BACKEND]
    for n, memory, rounds in [(3_000, 50, 7), (300_000, 20, 2)]:
        scales = np.geomspace(1, 1e5, n)
        seconds = [
            [timed(lambda tick: each(scales, memory, tick)) for each in (ours, peer)]  # noqa: B023
            for _ in range(rounds)
        ]
        title = f"LBFGS / {peer.__name__[5:]}, n={n:,} ({np.median(seconds, 0)[0] * 1e3:.2f} ms an iteration)"
        report(title, *np.transpose(seconds), at_most=1)


if __name__ == "__main__":
    main()
