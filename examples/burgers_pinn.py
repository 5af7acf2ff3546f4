"""A physics-informed network for Burgers' equation, trained by Levenberg-Marquardt.

u_t + u·u_x = ν·u_xx,   u(x, 0) = −sin πx,   u(±1, t) = 0,   ν = 0.01/π

It computes in float64. The exact solution only measures the error, and so tells when to stop. For two
more digits, pass `--target 1e-8 --iterations 200`.
"""

import argparse
import time

import multigrad as mg
import keras
import numpy as np
from keras import ops
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

NU = 0.01 / np.pi


def exact(t, x):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = np.expand_dims(x, -1) - 2 * np.sqrt(NU * np.expand_dims(t, -1)) * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * NU))
    return -np.sum(density * np.sin(np.pi * y), -1) / np.sum(density, -1)


def constant(value):
    """JAX would round a Python float to float32."""
    return ops.convert_to_tensor(np.array(value), "float64")


def distance(x):
    """From the shock at x = 0, rounded off over the shock's width, which is a few ν."""
    return ops.sqrt(x * x + constant((3 * NU) ** 2))


class Burgers(keras.Model):
    """Maps points (t, x) to the equation's residual, which training drives to zero."""

    def __init__(self, depth, width):
        super().__init__()
        start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
        hidden = [keras.layers.Dense(width, "tanh", kernel_initializer=start) for _ in range(depth)]
        self.net = keras.Sequential(
            [keras.Input((3,)), *hidden, keras.layers.Dense(1, kernel_initializer=start)]
        )
        self.built = True  # Spares Keras a slow eager call.

    def solution(self, t, x):
        """This form is odd in x, and right at t = 0 and x = ±1, so the loss needs no other terms."""
        sine, r = ops.sin(constant(np.pi) * x), distance(x)
        # Each is within about ±1. The logarithm stretches the shock.
        features = ops.concatenate([2 * t - 1, 2 * r - 1, 1 + ops.log(r) / 2], axis=1)
        return t * sine / r * self.net(features) - sine

    def call(self, points):
        t, x = ops.split(points, 2, axis=1)

        def slopes(x):  # Rows are independent, so the gradient of their sum has each one's own.
            u, (u_t, u_x) = mg.value_and_grad(self.solution, (0, 1))(t, x)
            return u_x, (u, u_t)

        u_x, u_xx, (u, u_t) = mg.jvp(slopes, (x,), (ops.ones_like(x),), has_aux=True)
        # Unweighted, the shock's far larger terms would drown the rest.
        return distance(x) * (u_t + u * u_x - constant(NU) * u_xx)


def draw_points(model, count, random):
    """Favours the shock, and places where the residual is large. Fixed points would be overfitted."""
    candidates = random.uniform(size=(10 * count, 2)) ** [1, 2]  # By symmetry, x > 0 is enough.
    residual = np.abs(model.predict(candidates, batch_size=count, verbose=0)).ravel()
    chance = residual + residual.mean()
    return random.choice(candidates, count, replace=False, p=chance / chance.sum())


def plot(u, truth, errors, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, values, title in ((left, u, "Solution"), (middle, u - truth, "Error")):
        image = axes.imshow(
            values, "RdBu_r", CenteredNorm(), origin="lower", extent=(0, 0.99, -1, 1), aspect="auto"
        )
        axes.set(title=title, xlabel="t", ylabel="x")
        figure.colorbar(image)
    right.semilogy(list(errors), list(errors.values()), "o-")
    right.set(title="Relative L2 error", xlabel="Iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help="the most sets of points to draw")
    parser.add_argument("--iterations", type=int, default=40, help="per set of points")
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--target", type=float, default=1e-6, help="stop at this error")
    parser.add_argument("--plot", default="burgers_pinn.png")
    args = parser.parse_args()

    mg.use_float64()
    model = Burgers(args.depth, args.width)
    model.compile(mg.optimizers.LevenbergMarquardt(scaled=False), "mse")

    t, x = np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256))
    grid = [constant(each.reshape(-1, 1)) for each in (t, x)]
    truth, random, start = exact(t, x), np.random.default_rng(0), time.perf_counter()
    solution, errors, iterations = mg.jit(model.solution), {}, 0
    for _ in range(args.rounds):
        points, zeros = draw_points(model, args.points, random), np.zeros((args.points, 1))
        result = mg.fit_full_batch(model, points, zeros, max_iterations=args.iterations, verbose=0)
        u = ops.convert_to_numpy(solution(*grid)).reshape(t.shape)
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
