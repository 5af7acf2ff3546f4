"""The large ready-made ops against plain autodiff of the same forward, in time and in peak memory."""

import resource
import subprocess
import sys

import multigrad as mg
import numpy as np
from harness import BACKEND, gpu_peak_megabytes, race, report, resident_megabytes
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.ops.dtw import _skew

ITERATIONS = 200


def normal(*shape, scale=1.0):
    return ops.convert_to_tensor(
        scale * np.random.default_rng(shape).standard_normal(shape, "float32")
    )


def linear_cross_entropy():
    labels = ops.convert_to_tensor(np.random.default_rng(0).integers(0, 32_000, 4096, "int32"))
    return (
        (normal(4096, 256), normal(256, 32_000, scale=0.05)),
        lambda hidden, kernel: mg.ops.linear_cross_entropy(hidden, kernel, labels),
        lambda hidden, kernel: ops.sparse_categorical_crossentropy(labels, hidden @ kernel, True),
    )


def fixed_point():
    def fn(z, w, x):
        return 0.9 * z + 0.1 * ops.tanh(z @ w + x)

    def unrolled(w, x):
        return ops.fori_loop(0, ITERATIONS, lambda _, z: fn(z, w, x), ops.zeros_like(x))

    return (
        (normal(128, 128, scale=0.02), normal(4096, 128)),
        lambda w, x: mg.ops.fixed_point(
            ops.zeros_like(x), (w, x), fn=fn, max_iterations=ITERATIONS
        ),
        unrolled,
    )


def soft_dtw():
    def plain(a, b):
        """The same sweep, without what only our backward needs."""
        squares = ops.sum(a * a, 2)[:, :, None] + ops.sum(b * b, 2)[:, None]
        costs = _skew(squares - 2 * a @ ops.swapaxes(b, 1, 2))
        edge, far = ops.full_like(costs[0, :1], 1e30), ops.full_like(costs[0], 1e30)

        def advance(carry, cost):
            above = ops.concatenate([edge, carry[1, :-1]])
            sources = ops.concatenate([carry, above[None]])
            least = ops.stop_gradient(ops.min(sources, axis=0))
            near = ops.exp(ops.maximum(least - sources, -50.0))
            carry = ops.stack([above, cost + least - ops.log(near[0] + near[1] + near[2])])
            return carry, carry

        start = ops.stack([ops.concatenate([0 * edge, far[1:]]), far])
        return ops.scan(advance, start, costs)[0][1, -1]

    return (normal(32, 128, 4), normal(32, 128, 4) + 1), mg.ops.soft_dtw, plain


def contenders(case):
    inputs, *functions = case()

    def timed(function):
        both = plugin().compile(mg.value_and_grad(function, (0, 1)))
        return lambda: [plugin().to_numpy(each) for each in both(*inputs)[1]]

    return dict(zip(("ours", "autodiff"), map(timed, functions), strict=True))


def peak_alone(case, who):
    """Measured in a new process, above what it held with the inputs made."""
    command = [sys.executable, __file__, case.__name__, who]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    for case, memory in [(linear_cross_entropy, 0.25), (fixed_point, 0.2)]:
        peaks = [peak_alone(case, who) for who in ("ours", "autodiff")]
        report(f"{case.__name__}, memory / autodiff ({peaks[0]:.0f} MB)", *peaks, at_most=memory)
    seconds = race(contenders(linear_cross_entropy), seconds=0, rounds=3)
    report("linear_cross_entropy, time / autodiff", *seconds.values(), at_most=1.1)
    report(
        "fixed_point, time / autodiff", *race(contenders(fixed_point), seconds=0, rounds=3).values()
    )
    seconds = race(contenders(soft_dtw))
    report("soft_dtw, time / autodiff", *seconds.values(), at_most=0.5 if BACKEND == "torch" else 1)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        run = contenders(globals()[sys.argv[1]])[sys.argv[2]]
        idle = resident_megabytes()
        idle_on_gpu = gpu_peak_megabytes()
        run()
        on_gpu = gpu_peak_megabytes() - idle_on_gpu
        print(on_gpu or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - idle)
