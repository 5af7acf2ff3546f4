"""A physics-informed network for Burgers' equation, trained by the self-scaled Broyden method.

u_t + u·u_x = ν·u_xx,   u(x, 0) = −sin πx,   u(±1, t) = 0,   ν = 0.01/π
"""

import argparse
import time

import multigrad as mg
import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure

NU = 0.01 / np.pi


def exact(t, x):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = np.expand_dims(x, -1) - 2 * np.sqrt(NU * np.expand_dims(t, -1)) * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * NU))
    return -np.sum(density * np.sin(np.pi * y), -1) / np.sum(density, -1)


class Burgers(keras.Model):
    """Maps points (t, x) to the equation's residual, which training drives to zero."""

    def __init__(self):
        super().__init__()
        start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
        hidden = [keras.layers.Dense(20, "tanh", kernel_initializer=start) for _ in range(3)]
        self.net = keras.Sequential(
            [keras.Input((3,)), *hidden, keras.layers.Dense(1, kernel_initializer=start)]
        )

    def solution(self, points):
        """Returns u, u_t, u_x and u_xx, where u = −sin πx + t·net(t, cos πx, sin πx).

        That form is periodic in x and right at t = 0, so the loss needs no other terms. Nested
        `mg.grad` gives the same derivatives, but carrying them forward is several times as fast.
        """
        t, x = ops.split(points, 2, axis=1)
        sine, cosine, zero = ops.sin(np.pi * x), ops.cos(np.pi * x), ops.zeros_like(t)
        h = ops.concatenate([t, cosine, sine], axis=1)
        h_t = ops.concatenate([zero + 1, zero, zero], axis=1)
        h_x = np.pi * ops.concatenate([zero, -sine, cosine], axis=1)
        h_xx = -(np.pi**2) * ops.concatenate([zero, cosine, sine], axis=1)
        for layer in self.net.layers:
            h, h_t, h_x, h_xx = (
                layer(h),
                *(ops.matmul(each, layer.kernel) for each in (h_t, h_x, h_xx)),
            )
            if layer is not self.net.layers[-1]:
                slope = 1 - h * h  # Of tanh.
                h_t, h_x, h_xx = slope * h_t, slope * h_x, slope * (h_xx - 2 * h * h_x * h_x)
        return t * h - sine, h + t * h_t, t * h_x - np.pi * cosine, t * h_xx + np.pi**2 * sine

    def call(self, points):
        u, u_t, u_x, u_xx = self.solution(points)
        return u_t + u * u_x - NU * u_xx


def draw_points(model, count, random):
    """Favours places where the residual is large. Fixed points would be overfitted."""
    candidates = random.uniform([0, -1], [1, 1], (10 * count, 2))
    residual = np.abs(model.predict(candidates, batch_size=count, verbose=0)).ravel()
    chance = residual + residual.mean()
    return random.choice(candidates, count, replace=False, p=chance / chance.sum())


def plot(u, truth, errors, path):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, values, title in ((left, u, "Solution"), (middle, u - truth, "Error")):
        image = axes.imshow(
            values, "RdBu_r", origin="lower", extent=(0, 0.99, -1, 1), aspect="auto"
        )
        axes.set(title=title, xlabel="t", ylabel="x")
        figure.colorbar(image)
    right.semilogy(list(errors), list(errors.values()))
    right.set(title="Relative L2 error", xlabel="Iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help="the most sets of points to draw")
    parser.add_argument("--iterations", type=int, default=250, help="per set of points")
    parser.add_argument("--points", type=int, default=6000)
    parser.add_argument("--target", type=float, default=2e-5, help="stop at this error")
    parser.add_argument("--plot", default="burgers_pinn.png")
    args = parser.parse_args()

    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    model = Burgers()
    model.compile(mg.optimizers.SSBroyden(), "mse")

    t, x = np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256))
    grid = ops.convert_to_tensor(np.c_[t.ravel(), x.ravel()], "float64")
    truth, random, start = exact(t, x), np.random.default_rng(0), time.perf_counter()
    errors, iterations = {}, 0
    for _ in range(args.rounds):
        points, zeros = draw_points(model, args.points, random), np.zeros((args.points, 1))
        result = mg.fit_full_batch(model, points, zeros, max_iterations=args.iterations, verbose=0)
        u = ops.convert_to_numpy(model.solution(grid)[0]).reshape(t.shape)
        mg.testing.record("losses", result.history)
        iterations += result.nit
        errors[iterations] = error = np.linalg.norm(u - truth) / np.linalg.norm(truth)
        seconds = time.perf_counter() - start
        print(
            f"{iterations:6} iterations {seconds:5.0f} s  loss {result.fun:.1e}  error {error:.1e}",
            flush=True,
        )
        if error <= args.target:
            break
    print(f"Relative L2 error on {keras.config.backend()}: {error:.2e}")
    plot(u, truth, errors, args.plot)


if __name__ == "__main__":
    main()
