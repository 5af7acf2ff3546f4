"""Recovers the phase of a light wave from the intensities that a camera sees at three distances.

Propagation is a complex op with a rule of its own: the adjoint of propagating is propagating back.
"""

import argparse

import multigrad as mg
import numpy as np
from keras import ops
from matplotlib.figure import Figure

SIZE = 64  # Pixels along each side.
DISTANCES = (4.0, 20.0, 80.0)  # Each is λz over the area of a pixel.


def fft2(z):
    """Keras transforms pairs of real tensors."""
    return ops.view_as_complex(ops.stack(ops.fft2((ops.real(z), ops.imag(z))), axis=-1))


@mg.op
def propagate(field, *, distance):
    """Fresnel propagation, as a filter that turns the phase of each spatial frequency."""
    frequencies = np.fft.fftfreq(SIZE)
    turn = np.exp(-1j * np.pi * distance * np.add.outer(frequencies**2, frequencies**2))
    spectrum = fft2(field) * ops.convert_to_tensor(turn, "complex64")
    return ops.conj(fft2(ops.conj(spectrum))) / SIZE**2


@propagate.backward
def propagate_backward(dy, distance):
    return propagate(dy, distance=-distance)


def intensities(phase):
    field = ops.exp(ops.cast(phase, "complex64") * 1j)
    return ops.stack([ops.abs(propagate(field, distance=each)) ** 2 for each in DISTANCES])


def specimen():
    """Three transparent cells on a faint grating. A camera at the specimen would see nothing."""
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
    cells = [(-0.4, -0.3, 0.35, 1.5), (0.45, 0.1, 0.25, -1.0), (-0.1, 0.5, 0.2, 1.0)]
    bumps = [top * np.exp(-((np.hypot(x - a, y - b) / r) ** 4)) for a, b, r, top in cells]
    return (sum(bumps) + 0.15 * np.sin(6 * np.pi * x)).astype("float32")


def plot(truth, seen, found, path):
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    panels = {
        "True phase": (truth, "viridis"),
        "A measured intensity": (seen, "gray"),
        "Recovered phase": (found, "viridis"),
        "Error": (found - truth, "RdBu_r"),
    }
    for axes, (title, (image, colors)) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        figure.colorbar(axes.imshow(image, colors), location="bottom")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--noise", type=float, default=0.01, help="of the camera; the light is 1")
    parser.add_argument("--plot", default="phase_retrieval.png")
    args = parser.parse_args()

    truth = specimen()
    seen = intensities(truth) + mg.random.normal(
        (len(DISTANCES), SIZE, SIZE), 0, args.noise, seed=0
    )

    def misfit(phase):
        return ops.mean(ops.square(intensities(phase) - seen))

    start = np.zeros_like(truth)
    mg.testing.record("first gradient", SIZE * mg.grad(misfit)(start))  # For `multigrad compare`.
    result = mg.minimize(misfit, start, max_iterations=300)
    found = result.x + (truth - result.x).mean()  # No intensity shows a shift of the whole phase.
    print(f"{result.nit} iterations. {result.message}")
    print(
        f"Phase error, root mean square, in radians: {np.sqrt(np.mean((found - truth) ** 2)):.4f}"
    )
    plot(truth, ops.convert_to_numpy(seen[1]), found, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
