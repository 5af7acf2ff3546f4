"""The table of cases, and how one is evaluated."""

import keras
import numpy as np
from keras import ops
from support import BACKEND, compiled

CASES = {}
"""By "module.Name" or "module.Name, variant": a function of `is_compiled`, which returns arrays by label."""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def unit(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.05, 0.95, shape)


def tied(*shape, seed=0):
    """Many zeros and ties."""
    return np.random.default_rng([seed, *shape]).integers(-1, 3, shape).astype(float)


def find(name):
    """The public object, or `None` in a Keras that lacks it."""
    found = keras
    for part in name.partition(",")[0].split("."):
        found = getattr(found, part, None)
    return found


def script(name, function):
    """Adds a case that computes its own arrays."""
    assert name not in CASES, name
    if find(name) is not None:
        CASES[name] = function


def case(name, *args, call=None, is_traceable=True, by_entry=False, **options):
    """Adds a call. Each array of floats among the arguments is differentiated.

    Args:
        call: Gets the public object, and then the arguments.
        by_entry: Whether an entry of the result depends on that of each argument alone.
    """

    def evaluate(is_compiled):
        leaves = keras.tree.flatten(args)
        places = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) and x.dtype == float]

        def function(*floats):
            given = dict(zip(places, floats, strict=True))
            filled = [given[i] if i in given else _tensor(x) for i, x in enumerate(leaves)]
            arguments = keras.tree.pack_sequence_as(args, filled)
            target = find(name)
            return call(target, *arguments, **options) if call else target(*arguments, **options)

        inputs = [leaves[i] for i in places]
        arrays = with_gradients(function, inputs, is_compiled and is_traceable)
        is_finite = np.isfinite(arrays["value 0"].astype(float))
        for label in arrays:
            if label.startswith(
                "gradient"
            ):  # Without a finite value, there is no slope to agree on.
                arrays[label] = np.where(
                    is_finite if by_entry else is_finite.all(), arrays[label], 0
                )
        return arrays | ({"at": np.stack(inputs, -1)} if by_entry else {})

    script(name, evaluate)


def _tensor(x):
    if not isinstance(x, np.ndarray):
        return x
    return ops.convert_to_tensor(x, "int32" if x.dtype.kind == "i" else None)


def as_array(x):
    return np.array(ops.convert_to_numpy(x))


def with_gradients(function, inputs, is_compiled):
    """The function's results, and the gradients of a sum of them with fixed weights."""

    def total_and_values(*xs):
        total, values = ops.zeros(()), []
        for y in keras.tree.flatten(function(*xs)):
            y = ops.convert_to_tensor(y, ops.dtype(y) if ops.is_tensor(y) else None)
            values += [ops.real(y), ops.imag(y)] if "complex" in ops.dtype(y) else [y]
        for y in values:
            if "float" in ops.dtype(y):
                flat = ops.cast(ops.reshape(y, (-1,)), total.dtype)
                total += ops.sum(flat * (2 + ops.sin(ops.cumsum(ops.ones_like(flat)))))
        return total, values

    def run(f):
        f = compiled(f) if is_compiled and BACKEND != "torch" else f
        return f(*[ops.convert_to_tensor(x, keras.config.floatx()) for x in inputs])

    try:
        values, gradients = run(_ENGINES[BACKEND](total_and_values))
        arrays = {
            f"gradient {i}": np.zeros(x.shape) if gradient is None else as_array(gradient)
            for i, (x, gradient) in enumerate(zip(inputs, gradients, strict=True))
        }
    except Exception as error:  # The values can still be compared.
        values, arrays = run(total_and_values)[1], {"error": np.array(describe(error))}
    return {f"value {i}": as_array(y) for i, y in enumerate(values)} | arrays


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _on_jax(function):
    import jax

    return lambda *xs: jax.grad(lambda xs: function(*xs), has_aux=True)(xs)[::-1]


def _on_tensorflow(function):
    import tensorflow as tf

    @tf.autograph.experimental.do_not_convert
    def both(*xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            total, values = function(*xs)
        gradients = tape.gradient(total, xs) if xs else []
        return values, [x if x is None else tf.convert_to_tensor(x) for x in gradients]

    return both


def _on_torch(function):
    import torch

    def both(*xs):
        total, values = function(*[x.requires_grad_() for x in xs])
        if not (xs and total.requires_grad):
            return values, [None] * len(xs)
        return values, torch.autograd.grad(total, xs, allow_unused=True)

    return both


def _on_mlx(function):
    import mlx.core as mx

    def both(*xs):
        if not xs:
            return function()[1], []
        (_, values), gradients = mx.value_and_grad(lambda xs: function(*xs))(list(xs))
        return values, gradients

    return both


_ENGINES = {"jax": _on_jax, "mlx": _on_mlx, "tensorflow": _on_tensorflow, "torch": _on_torch}
