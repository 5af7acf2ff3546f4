"""Each ready-made op against the plain way to the same gradient, at several sizes."""

import itertools
import resource
import subprocess
import sys

import multigrad as mg
import numpy as np
from harness import BACKEND, gpu_peak_megabytes, race, report, resident_megabytes
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.ops.dtw import _skew

CLASSES, ITERATIONS = 50_257, 200


def normal(*shape, scale=1.0):
    return ops.convert_to_tensor(
        scale * np.random.default_rng(shape).standard_normal(shape, "float32")
    )


def linear_cross_entropy(rows):
    labels = ops.convert_to_tensor(np.random.default_rng(0).integers(0, CLASSES, rows, "int32"))
    return (
        (normal(rows, 256), normal(256, CLASSES, scale=0.05)),
        lambda hidden, kernel: mg.ops.linear_cross_entropy(hidden, kernel, labels),
        lambda hidden, kernel: ops.sparse_categorical_crossentropy(labels, hidden @ kernel, True),
    )


def fixed_point(rows):
    def fn(z, w, x):
        return 0.9 * z + 0.1 * ops.tanh(z @ w + x)

    def unrolled(w, x):
        return ops.fori_loop(0, ITERATIONS, lambda _, z: fn(z, w, x), ops.zeros_like(x))

    return (
        (normal(128, 128, scale=0.02), normal(rows, 128)),
        lambda w, x: mg.ops.fixed_point(
            ops.zeros_like(x), (w, x), fn=fn, max_iterations=ITERATIONS
        ),
        unrolled,
    )


def soft_dtw(pairs, length):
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

    return (normal(pairs, length, 4), normal(pairs, length, 4) + 1), mg.ops.soft_dtw, plain


def keras_rule(forward, backward):
    @ops.custom_gradient
    def ruled(x):
        def pull(*args, upstream=None):
            return backward(args[0] if upstream is None else upstream, x)

        return forward(x), pull

    return ruled


def plain_block_relu(x):
    blocks = ops.reshape(x, (-1, 4))
    return ops.reshape(ops.where(ops.any(blocks > 0, 1, keepdims=True), blocks, 0.0), x.shape)


def plain_quantize(x, step):
    v = ops.clip(x / step, -128.0, 127.0)
    return step * (v + ops.stop_gradient(ops.round(v) - v))


# Each op, beside what one would write with Keras alone.
ELEMENTWISE = {
    "straight_through": (mg.ops.straight_through, keras_rule(ops.round, lambda dy, x: dy)),
    "reverse_gradient": (mg.ops.reverse_gradient, keras_rule(lambda x: x, lambda dy, x: -dy)),
    "clip_gradient": (
        mg.ops.clip_gradient.with_options(value=1.0),
        keras_rule(lambda x: x, lambda dy, x: ops.clip(dy, -1.0, 1.0)),
    ),
    "spike": (
        mg.ops.spike,
        keras_rule(
            lambda x: ops.cast(x > 1, x.dtype), lambda dy, x: dy * ops.relu(1 - ops.abs(x - 1))
        ),
    ),
    "block_relu": (mg.ops.block_relu.with_options(block_size=4), plain_block_relu),
    "learned_step_quantize": (
        mg.ops.learned_step_quantize.with_options(gradient_scale=1.0),
        plain_quantize,
    ),
}


def elementwise(name, rows):
    """The second input is the quantizer's step, and a factor on the result of the others."""
    inputs = normal(rows, 512), ops.convert_to_tensor(0.1)
    if name == "learned_step_quantize":
        return inputs, *ELEMENTWISE[name]
    return inputs, *(lambda x, factor, f=f: f(x) * factor for f in ELEMENTWISE[name])


def contenders(inputs, *functions):
    def timed(function):
        both = plugin().compile(mg.value_and_grad(function, (0, 1)))
        return lambda: [ops.convert_to_numpy(each) for each in both(*inputs)[1]]

    return dict(zip(("ours", "peer"), map(timed, functions), strict=True))


def peak_alone(case, size, who):
    """Measured in a new process, above what it held with the inputs made."""
    command = [sys.executable, __file__, case.__name__, str(size), who]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def report_time(title, case, at_most=None, seconds=3):
    report(title, *race(contenders(*case), seconds, rounds=3).values(), at_most=at_most)


def main():
    for case, size, limit in [(linear_cross_entropy, 4096, 0.25), (fixed_point, 4096, 0.2)]:
        peaks = [peak_alone(case, size, who) for who in ("ours", "peer")]
        report(f"{case.__name__}, memory / autodiff ({peaks[0]:.0f} MB)", *peaks, at_most=limit)
    for rows in (8, 128, 410, 1024, 4096):
        title = f"linear_cross_entropy, {rows} rows, time / autodiff"
        report_time(title, linear_cross_entropy(rows), 1.5 if rows < 1024 else 1.1, seconds=5)
    for rows in (8, 410, 4096):
        report_time(f"fixed_point, {rows} rows, time / autodiff", fixed_point(rows))
    for pairs, length in ((4, 16), (32, 128), (320, 128)):
        title = f"soft_dtw, {pairs} pairs of {length}, time / autodiff"
        report_time(title, soft_dtw(pairs, length), 0.5 if BACKEND == "torch" else 1)
    for name, rows in itertools.product(ELEMENTWISE, (1, 128, 1280)):
        title = f"{name}, {rows}×512, time / Keras alone"
        report_time(title, elementwise(name, rows), seconds=0.5)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        run = contenders(*globals()[sys.argv[1]](int(sys.argv[2])))[sys.argv[3]]
        idle = resident_megabytes()
        idle_on_gpu = gpu_peak_megabytes()
        run()
        on_gpu = gpu_peak_megabytes() - idle_on_gpu
        print(on_gpu or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - idle)
