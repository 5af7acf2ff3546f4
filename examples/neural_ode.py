"""Keras layers learn the dynamics of predators and prey from noisy counts, as a neural ODE.

The solver is an op. Its backward solves the adjoint equation back in time (Chen et al., 2018), so it
keeps only the last state, however many steps it takes. `mg.lift` hands it the layers' weights.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from keras import ops, tree
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

INTERVAL = 0.25  # The time between two counts.


def runge_kutta(slope, state, duration, steps):
    """The classical fourth-order method, on a nest of tensors."""
    h = duration / steps

    def moved(state, by, rates):
        return tree.map_structure(lambda value, rate: value + by * rate, state, rates)

    def step(_, state):
        k1 = slope(state)
        k2 = slope(moved(state, h / 2, k1))
        k3 = slope(moved(state, h / 2, k2))
        k4 = slope(moved(state, h, k3))
        blend = tree.map_structure(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4)
        return moved(state, h / 6, blend)

    return ops.fori_loop(0, steps, step, state)


@mg.op
def flow(y, weights, *, dynamics, duration, steps):
    return runge_kutta(lambda y: dynamics(weights, y), y, duration, steps)


@flow.backward
def flow_backward(dy, weights, output, dynamics, duration, steps):
    def backwards(state):
        y, adjoint, _ = state
        rate, pull = mg.vjp(dynamics, weights, y)
        by_weights, by_y = pull(adjoint)
        return -rate, by_y, by_weights

    at_end = output, dy, [ops.zeros_like(each) for each in weights]
    return runge_kutta(backwards, at_end, duration, steps)[1:]


class Flow(keras.Layer):
    """Moves each row on by `duration`, with the rate of change that `net` gives it."""

    def __init__(self, net, duration, steps):
        super().__init__()
        self.net = net
        dynamics, self.used = mg.lift(net, ops.zeros((1, 2)))
        self.solve = flow.with_options(dynamics=dynamics, duration=duration, steps=steps)

    def call(self, y):
        return self.solve(y, list(self.used))


def network(width=32):
    start = mg.random.Initializer(seed=keras.random.SeedGenerator(0))
    hidden = keras.layers.Dense(width, "tanh", kernel_initializer=start)
    return keras.Sequential(
        [keras.Input((2,)), hidden, keras.layers.Dense(2, kernel_initializer="zeros")]
    )


def lotka_volterra(start, times):
    """The logarithms of the two populations."""

    def rates(_, logs):
        prey, predators = np.exp(logs)
        return 1.5 - predators, prey - 1

    return solve_ivp(rates, times[[0, -1]], np.log(start), t_eval=times, rtol=1e-9).y.T


def plot(times, truth, forecast, counts, path):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    for index, name in enumerate(["Prey", "Predators"]):
        left.plot(times, truth[:, index], "o", color=f"C{index}", markersize=3, label=name)
        left.plot(times, forecast[:, index], color=f"C{index}")
    left.set(title="From a new start: the truth (dots) and the model (lines)", xlabel="Time")
    left.set(ylabel="Population", ylim=(0, 3.8))
    left.legend(loc="upper right", ncols=2)
    right.plot(*counts.reshape(-1, 2).T, ".", color="gray", markersize=3)
    right.plot(*forecast.T, color="C2")
    right.set(title="Training counts, and that forecast", xlabel="Prey", ylabel="Predators")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--steps", type=int, default=4, help="of the solver, between two counts")
    parser.add_argument("--plot", default="neural_ode.png")
    args = parser.parse_args()

    times = INTERVAL * np.arange(49)
    logs = np.stack([lotka_volterra([prey, 1.5], times) for prey in (1.3, 1.7, 2.2, 2.8, 3.4)])
    logs = np.float32(logs + np.random.default_rng(0).normal(0, 0.01, logs.shape))
    before, after = logs[:, :-1].reshape(-1, 2), logs[:, 1:].reshape(-1, 2)

    model = keras.Sequential([keras.Input((2,)), Flow(network(), INTERVAL, args.steps)])
    model.compile(mg.optimizers.LBFGS(), "mse")
    result = mg.fit_full_batch(model, before, after, max_iterations=args.iterations, verbose=0)
    mg.testing.record("first losses", result.history[:5])  # For `multigrad compare`.
    print(f"Loss after {result.nit} iterations: {result.fun:.2e}")

    truth = lotka_volterra([2.5, 1.5], times)
    forecast = [np.float32(truth[:1])]
    for _ in times[1:]:
        forecast.append(model.predict_on_batch(forecast[-1]))
    forecast = np.concatenate(forecast)
    print(f"Forecast error, in percent: {100 * np.abs(forecast - truth).mean():.1f}")
    plot(times, np.exp(truth), np.exp(forecast), np.exp(logs), args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
