"""A small use of each of Keras's layers that has a derivative."""

from typing import NamedTuple

from keras import layers, ops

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


def class_of(name):
    return getattr(layers, name.partition(",")[0], None)  # An older Keras lacks some.


def arguments_for(layer, xs):
    """What the layer's `call` takes, made of these float tensors."""
    name = type(layer).__name__

    def states(sizes):
        return xs[0][:, :sizes] if isinstance(sizes, int) else [states(each) for each in sizes]

    if "Embedding" in name:
        return [ops.cast(xs[0] > 0.5, "int32")]
    if "Cell" in name:
        return [xs[0], states(layer.state_size)]
    takes_a_list = len(xs) > 1 and "Query" not in name and "MultiHead" not in name
    return [list(xs)] if takes_a_list else list(xs)
