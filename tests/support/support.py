"""Helpers shared by the tests. What differs between engines is kept here."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops
from multigrad.startup import installed_engines
from packaging.version import Version

BACKEND = keras.config.backend()
KERAS = Version(keras.__version__).release
ENGINES = ("jax", "tensorflow", "torch", "mlx")
# Those that `tests/cross` compares.
BACKENDS = tuple(
    os.environ.get("BACKENDS", "").split() or [x for x in ENGINES if x in installed_engines()]
)
GUESTS = ENGINES[:3]  # Those that foreign code can be written for.
GUEST = BACKEND if BACKEND in GUESTS else "jax"  # One that the backend's environment has.
IS_STATELESS = BACKEND in ("jax", "mlx")  # Keras's trainer passes the variables in and out.
HAS_REMAT = BACKEND != "mlx"  # There, `keras.remat` only warns, and returns its function.
ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
_PATH = os.pathsep.join([str(SUPPORT), str(ROOT / "examples")])
_NO_TF32 = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "NVIDIA_TF32_OVERRIDE": "0"}


def tensor(value, dtype="float32"):
    return ops.convert_to_tensor(np.asarray(value), dtype)


def numpy(value):
    if hasattr(value, "dtype") and "bfloat16" in str(value.dtype):
        value = ops.cast(value, "float32")
    return ops.convert_to_numpy(value)


def on_gpu():
    if BACKEND == "mlx":
        import mlx.core as mx

        return mx.default_device() == mx.gpu
    return any(kind in str(ops.zeros(()).device).lower() for kind in ("cuda", "gpu"))


def as_numpy_takes(x):
    """Unlike `numpy`, it leaves any graph in place. torch lends NumPy no tensor from a GPU."""
    return np.asarray(x.cpu() if BACKEND == "torch" else x)


def close(actual, expected, tolerance=1e-6):
    actual = numpy(actual) if hasattr(actual, "shape") else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def compiled(function, variables=(), *, fullgraph=False, xla=False):
    """On JAX, the values of `variables` become arguments, as in Keras's own steps."""
    if BACKEND == "jax":
        import jax

        @jax.jit
        def pure(values, *args):
            with keras.StatelessScope(zip(variables, values, strict=True), collect_losses=True):
                return function(*args)

        if variables:
            return lambda *args: pure([each.value for each in variables], *args)
        return jax.jit(function)
    if BACKEND == "mlx":
        return _compiled_by_mlx(function, variables)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla)
    import torch

    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def _compiled_by_mlx(function, variables):
    """MLX compiles no code that needs values. As in Keras's steps, that then runs as it is."""
    import mlx.core as mx

    def pure(values, *args):
        with keras.StatelessScope(zip(variables, values, strict=True), collect_losses=True):
            return function(*args)

    in_mlx = mx.compile(pure if variables else lambda _, *args: function(*args))

    def run(*args):
        values = [each.value for each in variables]
        if not any(isinstance(x, keras.Layer) for x in args):
            arrays = [tensor(x, None) if isinstance(x, np.ndarray) else x for x in args]
            try:
                return in_mlx(values, *arrays)
            except Exception as error:
                if not re.search(
                    "can't do under `mx.compile`|needs `maximum_iterations`", str(error)
                ):
                    raise
            return pure(values, *args) if variables else function(*args)
        return mx.compile(functools.partial(function, args[0]))(*args[1:])

    return run


def compilations(function):
    """How many programs JAX compiles during the call. The other engines run eager code as it is."""
    if BACKEND != "jax":
        function()
        return 0
    import jax
    from jax._src import compiler

    with mock.patch.object(
        compiler, "compile_or_get_cached", wraps=compiler.compile_or_get_cached
    ) as compile_:
        jax.block_until_ready(function())
    return compile_.call_count


def native_grad(function, x):
    """The gradient of the summed output by the engine's own autodiff, on its own tensors."""
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda x: function(x).sum())(x)
    if BACKEND == "mlx":
        import mlx.core as mx

        return mx.grad(lambda x: function(x).sum())(x)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)
    x = x.detach().requires_grad_()
    function(x).sum().backward()
    return x.grad


def _summed_output(_, output):
    # A plain sum would let TensorFlow update a weight before it is read: see docs/backends.md.
    output = ops.cast(output, "float32")
    return ops.sum(output * ops.cast(output == output, "float32"))


def sgd_step(model, x, y=None, **compile_kwargs):
    """Returns the gradient of the summed output by each weight, as seen through a real `fit`."""
    compile_kwargs.setdefault("loss", _summed_output)
    model.compile(keras.optimizers.SGD(1.0), auto_scale_loss=False, **compile_kwargs)
    before = [numpy(weight).copy() for weight in model.trainable_weights]
    x = [np.asarray(part, "float32") for part in x] if isinstance(x, tuple) else np.float32(x)
    rows = len(x[0] if isinstance(x, list) else x)
    y = np.zeros((rows, 1), "float32") if y is None else np.float32(y)
    model.fit(x, y, batch_size=rows, shuffle=False, verbose=0)
    return [old - numpy(new) for old, new in zip(before, model.trainable_weights, strict=True)]


def refusal_on(backend, message, kind=Exception):
    """A block that must raise on this backend, and only there."""
    return pytest.raises(kind, match=message) if backend == BACKEND else contextlib.nullcontext()


def reloaded(model, folder, **kwargs):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras", **kwargs)


def python(*arguments, backend=BACKEND, check=True, cwd=SUPPORT, timeout=None, **environment):
    """Runs Python in a new process that can import the tests' modules."""
    env = {**os.environ, **_NO_TF32, "PYTHONPATH": _PATH, "KERAS_BACKEND": backend, **environment}
    env = {name: value for name, value in env.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def script(code, *arguments, **kwargs):
    return python("-c", textwrap.dedent(code), *arguments, **kwargs)
