"""Forward mode and higher derivatives through each of Keras's layers, against finite differences.

The suite takes `grad` of `jvp`, which is three passes of the engine deep. For all the nestings, run

    FULL_SWEEP=1 pytest tests/transforms/test_every_layer.py
"""

import contextlib
import inspect
import os
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.engine.plugin import plugin
from nestings import assert_slopes, with_derivatives
from support import BACKEND, compiled, numpy, tensor

IS_FULL = bool(os.environ.get("FULL_SWEEP"))
NESTINGS = ["grad of jvp", *["grad of grad of grad", "jvp of grad", "jvp of jvp"] * IS_FULL]

ROWS, IMAGES = (2, 4), (2, 4, 4, 3)
SPATIAL = {1: (2, 4, 2), 2: (1, 4, 4, 2), 3: (1, 3, 3, 3, 2)}
SEQUENCES, UNIT = SPATIAL[1], {"value_range": (0, 1)}


class Case(NamedTuple):
    shapes: list
    args: tuple
    options: dict


def on(shapes, *args, **options):
    """A layer's arguments, and the shapes of its inputs. A function among `args` makes a layer."""
    return Case(shapes if isinstance(shapes, list) else [shapes], args, options)


CASES = {
    "Activation": on(ROWS, "gelu"),
    "ActivityRegularization": on(ROWS),
    "AdditiveAttention": on([SEQUENCES] * 2),
    "AlphaDropout": on(ROWS, 0.3),
    "Attention": on([SEQUENCES] * 2, use_scale=True),
    "AugMix": on(IMAGES, num_chains=1, chain_depth=1, all_ops=False, **UNIT),
    "AutoContrast": on(IMAGES, **UNIT),
    "BatchNormalization": on(SEQUENCES),
    "Bidirectional": on(SEQUENCES, lambda: layers.GRU(2)),
    "CenterCrop": on(IMAGES, 2, 2),
    "CutMix": on(IMAGES),
    "Dense": on(ROWS, 3),
    "Dot": on([ROWS] * 2, 1, normalize=True),
    "Dropout": on(ROWS, 0.3),
    "ELU": on(ROWS),
    "EinsumDense": on(ROWS, "ab,bc->ac", 3, bias_axes="c"),
    "Embedding": on(ROWS, 3, 2),
    "Flatten": on(SEQUENCES),
    "GaussianDropout": on(ROWS, 0.3),
    "GaussianNoise": on(ROWS, 0.3),
    "GroupNormalization": on(IMAGES, 3),
    "GroupQueryAttention": on([SEQUENCES] * 2, 2, 2, 1),
    "Identity": on(ROWS),
    "Lambda": on(ROWS, function=ops.square),
    "LayerNormalization": on(ROWS),
    "LeakyReLU": on(ROWS),
    "Masking": on(SEQUENCES),
    "MelSpectrogram": on((1, 16), 8, 4, num_mel_bins=2, sampling_rate=100, min_freq=1.0),
    "MixUp": on(IMAGES),
    "Mosaic": on((4, 4, 4, 3)),
    "MultiHeadAttention": on([SEQUENCES] * 2, 2, 2),
    "Normalization": on(ROWS, mean=0.5, variance=2.0),
    "PReLU": on(ROWS),
    "Permute": on(SEQUENCES, (2, 1)),
    "Pipeline": on(ROWS, lambda: [layers.Rescaling(2.0)]),
    "RMSNormalization": on(ROWS),
    "RNN": on(SEQUENCES, lambda: layers.SimpleRNNCell(2)),
    "RandAugment": on(IMAGES, num_ops=1, **UNIT),
    "RandomBrightness": on(IMAGES, 0.2, **UNIT),
    "RandomColorDegeneration": on(IMAGES, 0.5, **UNIT),
    "RandomColorJitter": on(IMAGES, brightness_factor=0.1, contrast_factor=0.1, **UNIT),
    "RandomContrast": on(IMAGES, 0.2, **UNIT),
    "RandomCrop": on(IMAGES, 2, 2),
    "RandomElasticTransform": on(IMAGES, (1.0, 1.0), 0.5, **UNIT),
    "RandomErasing": on(IMAGES, (1.0, 1.0), **UNIT),
    "RandomFlip": on(IMAGES),
    "RandomGaussianBlur": on(IMAGES, (1.0, 1.0), **UNIT),
    "RandomGrayscale": on(IMAGES, 1.0),
    "RandomHue": on(IMAGES, 0.2, **UNIT),
    "RandomInvert": on(IMAGES, (1.0, 1.0), **UNIT),
    "RandomPerspective": on(IMAGES, (1.0, 1.0), 0.3),
    "RandomRotation": on(IMAGES, 0.2),
    "RandomSaturation": on(IMAGES, 0.5, **UNIT),
    "RandomSharpness": on(IMAGES, 0.5, **UNIT),
    "RandomShear": on(IMAGES, 0.2, 0.2),
    "RandomTranslation": on(IMAGES, 0.2, 0.2),
    "RandomZoom": on(IMAGES, 0.3),
    "ReLU": on(ROWS, 0.8, 0.1),
    "RepeatVector": on(ROWS, 2),
    "Rescaling": on(ROWS, 2.0, 0.5),
    "Reshape": on(ROWS, (2, 2)),
    "Resizing": on(IMAGES, 3, 5),
    "Resizing, antialiased": on(IMAGES, 3, 2, antialias=True),
    "Resizing, bicubic": on(IMAGES, 3, 5, "bicubic"),
    "Resizing, nearest": on(IMAGES, 3, 5, "nearest"),
    "ReversibleEmbedding": on(ROWS, 3, 2),
    "STFTSpectrogram": on((1, 16, 1), "log", 8, 4),
    "Softmax": on(ROWS),
    "Solarization": on(IMAGES, 0.1, 0.5, **UNIT),
    "SpectralNormalization": on(ROWS, lambda: layers.Dense(3)),
    "StackedRNNCells": on(ROWS, lambda: [layers.GRUCell(2), layers.LSTMCell(2)]),
    "TimeDistributed": on(SEQUENCES, lambda: layers.Dense(2)),
    "UnitNormalization": on(ROWS),
}
for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"):
    CASES[name] = on([ROWS] * 2)
for name in ("GRU", "LSTM", "SimpleRNN"):
    CASES |= {name: on(SEQUENCES, 2), f"{name}Cell": on(ROWS, 2)}
for rank, shape in SPATIAL.items():
    CASES |= {
        f"AdaptiveAveragePooling{rank}D": on(shape, 2),
        f"AdaptiveMaxPooling{rank}D": on(shape, 2),
        f"AveragePooling{rank}D": on(shape, 2, 1, "same"),
        f"Conv{rank}D": on(shape, 2, 2),
        f"Conv{rank}DTranspose": on(shape, 2, 2, 2),
        f"ConvLSTM{rank}D": on((1, 2, *shape[1:]), 1, 2),
        f"Cropping{rank}D": on(shape, 1),
        f"GlobalAveragePooling{rank}D": on(shape),
        f"GlobalMaxPooling{rank}D": on(shape),
        f"MaxPooling{rank}D": on(shape, 2, 1),
        f"SpatialDropout{rank}D": on((*shape[:-1], 6), 0.3),
        f"UpSampling{rank}D": on(shape),
        f"ZeroPadding{rank}D": on(shape),
    }
    if rank < 3:
        CASES |= {f"DepthwiseConv{rank}D": on(shape, 2), f"SeparableConv{rank}D": on(shape, 2, 2)}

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
}[BACKEND].split()
# These only chain other layers of the table, and take JAX longer than half of the rest.
CHAINS = () if IS_FULL else ("AugMix", "RandAugment")


def class_of(name):
    return getattr(layers, name.partition(",")[0], None)  # An older Keras lacks some.


def test_each_layer_is_swept_or_has_no_derivative():
    listed = set(map(class_of, [*CASES, *" ".join(NO_DERIVATIVE.values()).split()]))
    exported = {each for each in vars(layers).values() if inspect.isclass(each)}
    assert not {each for each in exported - listed if issubclass(each, keras.Layer)}


def made(name):
    case, kind = CASES[name], class_of(name)
    parameters = inspect.signature(kind).parameters
    options = {key: "ones" for key in parameters if key.endswith("_initializer")}  # Draws are slow.
    options |= {"seed": 1} if "seed" in parameters else {}
    return kind(*[x() if callable(x) else x for x in case.args], **case.options, **options)


def along_a_line(name, dtype):
    """A scalar function of t, which moves the layer's inputs and weights. Each call draws alike."""
    layer, random = made(name), np.random.default_rng(0)

    def spread(index, shape):
        """No two entries are close, so that a small step crosses no tie."""
        values = np.linspace(0.1, 0.9, np.prod(shape)) + index / 50
        return random.permutation(values).reshape(shape) - ("LU" in name) / 2  # Around a kink.

    def states(x, sizes):
        return x[:, :sizes] if isinstance(sizes, int) else [states(x, each) for each in sizes]

    def arguments(*xs):
        if "Embedding" in name:
            return [ops.cast(xs[0] > 0.5, "int32")]
        if "Cell" in name:
            return [xs[0], states(xs[0], layer.state_size)]
        takes_a_list = len(xs) > 1 and "Query" not in name and "MultiHead" not in name
        return [list(xs)] if takes_a_list else list(xs)

    inputs = [spread(*each) for each in enumerate(CASES[name].shapes)]
    layer(*arguments(*[keras.KerasTensor(x.shape, dtype) for x in inputs]))
    weights = [random.normal(size=each.shape) / 2 for each in layer.trainable_variables]
    lines = [
        [tensor(x, dtype), tensor(random.normal(size=x.shape), dtype)] for x in inputs + weights
    ]
    state = [tensor(numpy(each), each.dtype) for each in layer.non_trainable_variables]
    # Spectral normalization assigns its kernel in training, and no gradient flows through that.
    has_modes = "training" in inspect.signature(layer.call).parameters and "Spectral" not in name
    mode = {"training": True} if has_modes else {}

    def f(t):
        moved = [start + t * direction for start, direction in lines]
        xs, weights = moved[: len(inputs)], moved[len(inputs) :]
        with plugin().setting("repeatable"):  # On torch, an elastic transform ignores its seed.
            y = keras.tree.flatten(layer.stateless_call(weights, state, *arguments(*xs), **mode))[0]
        phases = np.arange(np.prod(y.shape)).reshape(y.shape)
        return ops.sum(ops.sin(ops.cast(y, dtype) + tensor(phases % np.pi, dtype)))

    return f


@pytest.mark.slow
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("name", [name for name in CASES if class_of(name) and name not in CHAINS])
def test_each_derivative_is_the_slope_of_the_one_before(name, nesting):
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
