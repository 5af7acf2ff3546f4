"""Forward mode and higher derivatives through each of Keras's layers, against finite differences.

The suite takes `grad` of `jvp`, which is three passes of the engine deep. For all the nestings, run

    FULL_SWEEP=1 pytest tests/transforms/test_every_layer.py
"""

import contextlib
import inspect
import os

import keras
import numpy as np
import pytest
from keras import layers, ops
from layer_cases import CASES, arguments_for, class_of
from multigrad.engine.plugin import plugin
from nestings import assert_slopes, with_derivatives
from support import BACKEND, compiled, numpy, tensor
from sweeps import sweep_on

IS_FULL = bool(os.environ.get("FULL_SWEEP"))
NESTINGS = ["grad of jvp", *["grad of grad of grad", "jvp of grad", "jvp of jvp"] * IS_FULL]

NO_DERIVATIVE = {
    "Its results are integers, counts or steps": (
        "CategoryEncoding ContrastLimitedAdaptiveHistogramEqualization Discretization Equalization "
        "HashedCrossing Hashing IntegerLookup RandomPosterization StringLookup TextVectorization"
    ),
    "Its gradient is not its slope, by design": "TernaryDense",
    "It computes nothing": "InputLayer Layer MaxNumBoundingBoxes Wrapper",
    "It runs one engine's own code": "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper",
}
# Keras computes some of each in float32, or fails in float64.
IN_FLOAT32 = {
    "jax": "GroupQueryAttention MelSpectrogram MultiHeadAttention",
    "tensorflow": (
        "AdaptiveAveragePooling3D AdaptiveMaxPooling3D AveragePooling3D MaxPooling3D MelSpectrogram "
        "RandAugment RandomRotation Resizing"
    ),
    "torch": "",
    "mlx": " ".join(CASES),
}[BACKEND].split()
# These only chain other layers of the table, and take JAX longer than half of the rest.
CHAINS = () if IS_FULL else ("AugMix", "RandAugment")


def test_each_layer_is_swept_or_has_no_derivative():
    listed = set(map(class_of, [*CASES, *" ".join(NO_DERIVATIVE.values()).split()]))
    exported = {each for each in vars(layers).values() if inspect.isclass(each)}
    assert not {each for each in exported - listed if issubclass(each, keras.Layer)}


def made(name):
    case, kind = CASES[name], class_of(name)
    parameters = inspect.signature(kind).parameters
    options = {key: "ones" for key in parameters if key.endswith("_initializer")}  # Draws are slow.
    # With MLX's first seed, a jitter moves a pixel so near a kink that float32's step crosses it.
    options |= (
        {"seed": 2 if (BACKEND, name) == ("mlx", "RandomColorJitter") else 1}
        if "seed" in parameters
        else {}
    )
    return kind(*[x() if callable(x) else x for x in case.args], **case.options, **options)


def along_a_line(name, dtype):
    """A scalar function of t, which moves the layer's inputs and weights. Each call draws alike."""
    layer, random = made(name), np.random.default_rng(0)

    def spread(index, shape):
        """No two entries are close, so that a small step crosses no tie."""
        values = np.linspace(0.1, 0.9, np.prod(shape)) + index / 50
        return random.permutation(values).reshape(shape) - ("LU" in name) / 2  # Around a kink.

    inputs = [spread(*each) for each in enumerate(CASES[name].shapes)]
    layer(*arguments_for(layer, [keras.KerasTensor(x.shape, dtype) for x in inputs]))
    weights = [random.normal(size=each.shape) / 2 for each in layer.trainable_variables]
    lines = [
        [tensor(x, dtype), tensor(random.normal(size=x.shape), dtype)] for x in inputs + weights
    ]
    state = [tensor(numpy(each), each.dtype) for each in layer.non_trainable_variables]
    # Spectral normalization assigns its kernel in training, and no gradient flows through that.
    has_modes = "training" in inspect.signature(layer.call).parameters and "Spectral" not in name
    mode = {"training": True} if has_modes else {}

    def terms(t):
        moved = [start + t * direction for start, direction in lines]
        xs, weights = moved[: len(inputs)], moved[len(inputs) :]
        with plugin().setting("repeatable"):  # On torch, an elastic transform ignores its seed.
            outputs = layer.stateless_call(weights, state, *arguments_for(layer, xs), **mode)
        y = keras.tree.flatten(outputs)[0]
        phases = np.arange(np.prod(y.shape)).reshape(y.shape)
        return ops.sin(ops.cast(y, dtype) + tensor(phases % np.pi, dtype))

    # A sum of small terms loses fewer digits.
    at_start = terms(tensor(0, dtype)) if BACKEND == "mlx" else 0
    return lambda t: ops.sum(terms(t) - at_start)


@pytest.mark.slow
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("name", [name for name in CASES if class_of(name) and name not in CHAINS])
@sweep_on(
    "jax",
    "Random*",
    "*[13]D*",
    "ConvLSTM*",
    "*Mix*",
    "Mosaic*",
    "*Spectrogram*",
    "Resizing,*",
    "Stacked*",
    "Bidirectional*",
    "*Cell-*",
    "Group*",
)
def test_each_derivative_is_the_slope_of_the_one_before(name, nesting):
    if (BACKEND, name) == ("mlx", "RandomCrop"):
        with pytest.raises(ValueError, match="Slice indices"):  # Keras's own fault.
            made(name)(np.ones(CASES[name].shapes[0], "float32"), training=True)
        return
    is_wide = name.partition(",")[0] not in IN_FLOAT32
    dtype = "float64" if is_wide else "float32"
    with plugin().setting("float64") if is_wide else contextlib.nullcontext():
        keras.config.set_floatx(dtype)
        keras.config.set_dtype_policy(dtype)
        function = with_derivatives(along_a_line(name, dtype), nesting)
        # One compilation is quicker than one for each operation. Keras can't compile these two.
        if BACKEND == "jax" and name not in ("RandomCrop", "RandomElasticTransform"):
            function = compiled(function)
        assert_slopes(function, dtype)
