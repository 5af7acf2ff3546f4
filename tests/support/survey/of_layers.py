"""Cases for `keras.random`, the initializers, the layers and the losses."""

import inspect

import keras
import numpy as np
from keras import layers, ops
from layer_cases import CASES, IMAGES, ROWS, SEQUENCES, UNIT, arguments_for, on

from survey.cases import as_array, case, find, normal, script, tied, unit, with_gradients
from survey.of_ops import CTC, LABELS, TARGETS, TIES, M, each

each("normal truncated_normal uniform", (3, 5), module="random", seed=1)
case("random.uniform, bounds", (4, 2), np.array([-1.0, 0]), np.array([2.0, 5]), seed=1)
case("random.randint", (3, 5), -3, 100, seed=1)
case("random.categorical", M, 6, seed=1)
case("random.shuffle", M, 1, seed=1)
case("random.dropout", M, 0.4, seed=1)
case("random.dropout, shared", M, 0.4, (None, 1), seed=1)
case("random.gamma", (3, 4), np.array([0.2, 1, 3, 500]), seed=1)
case("random.beta", (3, 4), np.array([0.2, 1, 3, 500]), 0.7, seed=1)
case("random.binomial", (3, 4), [1, 9, 80, 5000], [0.5, 0.9, 0.3, 0.6], seed=1)
for name, seed in (("", lambda: keras.random.SeedGenerator()), (", global", lambda: None)):
    script(
        f"random.SeedGenerator{name}",
        lambda _, seed=seed: {
            f"value {i}": as_array(keras.random.normal((3,), seed=generator))
            for i, generator in enumerate([seed()] * 4)
        },
    )

each(
    "Constant GlorotNormal GlorotUniform HeNormal HeUniform Identity LecunNormal LecunUniform Ones "
    "Orthogonal RandomNormal RandomUniform TruncatedNormal VarianceScaling Zeros",
    module="initializers",
    call=lambda kind: kind()((4, 6)),
    is_traceable=False,
)
case("initializers.STFT", call=lambda kind: kind()((8, 1, 5)), is_traceable=False)

PICTURES = (4, 8, 8, 3)
MORE = {
    "Attention, dropout": on([SEQUENCES] * 2, dropout=0.3, score_mode="concat"),
    "BatchNormalization, images": on(IMAGES, momentum=0.5),
    "CategoryEncoding": on(ROWS, 3, "count"),
    "ContrastLimitedAdaptiveHistogramEqualization": on(PICTURES, tile_grid_size=(2, 2), **UNIT),
    "Conv1D, causal": on(SEQUENCES, 2, 2, padding="causal", dilation_rate=2),
    "Discretization": on(ROWS, [0.0, 0.5, 1.0]),
    "Equalization": on(PICTURES, bins=8, **UNIT),
    "GRU, dropout": on(SEQUENCES, 3, dropout=0.3, recurrent_dropout=0.3, return_sequences=True),
    "GRU, reset before": on(SEQUENCES, 3, reset_after=False, go_backwards=True),
    "LSTM, dropout": on(SEQUENCES, 3, dropout=0.3, recurrent_dropout=0.3, return_state=True),
    "LSTM, input dropout": on(SEQUENCES, 3, dropout=0.3),
    "Bidirectional, LSTM": on(
        SEQUENCES, lambda: layers.LSTM(2, dropout=0.3, return_sequences=True)
    ),
    "ConvLSTM1D, dropout": on((2, 2, 4, 2), 1, 2, dropout=0.3, recurrent_dropout=0.3),
    "MultiHeadAttention, dropout": on([SEQUENCES] * 2, 2, 2, dropout=0.3),
    "AugMix, whole": on(PICTURES, num_chains=2, chain_depth=2, **UNIT),
    "RandAugment, whole": on(PICTURES, **UNIT),
    "RandomCrop, larger": on(IMAGES, 6, 5),
    "RandomPosterization": on(PICTURES, 4, **UNIT),
    "RandomRotation, constant": on(PICTURES, 0.2, "constant", "nearest"),
    "RandomZoom, wrap": on(PICTURES, 0.4, fill_mode="wrap"),
    "TernaryDense": on(ROWS, 3),
    "UpSampling2D, bilinear": on(IMAGES, interpolation="bilinear"),
    "UpSampling2D, bicubic": on(IMAGES, interpolation="bicubic"),
}
# Keras can't trace this on JAX.
EAGER = ("RandomCrop",)


def _layer(name, spec, values):
    def evaluate(is_compiled):
        layer = find(name)(*[x() if callable(x) else x for x in spec.args], **spec.options)
        is_picture = any(len(shape) == 4 and shape[-1] == 3 for shape in spec.shapes)
        inputs = [values(shape, index, is_picture) for index, shape in enumerate(spec.shapes)]
        if "CategoryEncoding" in name:
            return {"value 0": as_array(layer(np.int32(inputs[0] > 0)))}
        layer(*arguments_for(layer, [keras.KerasTensor(x.shape, layer.dtype) for x in inputs]))
        weights = [
            normal(*each.shape, seed=i) / 2 for i, each in enumerate(layer.trainable_variables)
        ]
        state = [as_array(each) for each in layer.non_trainable_variables]
        mode = {"training": True} if "training" in inspect.signature(layer.call).parameters else {}

        def function(*tensors):
            arguments = arguments_for(layer, tensors[: len(inputs)])
            return layer.stateless_call(tensors[len(inputs) :], state, *arguments, **mode)

        is_traceable = type(layer).__name__ not in EAGER
        return with_gradients(function, inputs + weights, is_compiled and is_traceable)

    return evaluate


def _ordinary(shape, index, is_picture):
    return (unit if is_picture else normal)(*shape, seed=index)


def _special(shape, index, is_picture):
    """Zeros, ties and bounds. The first row is all zeros."""
    values = tied(*shape, seed=index)
    values[: shape[0] - 1 and 1] = 0
    return np.clip(values / 2, 0, 1) if is_picture else values


for name, spec in (CASES | MORE).items():
    script(f"layers.{name}", _layer(f"layers.{name}", spec, _ordinary))
    script(f"layers.{name}, ties", _layer(f"layers.{name}", spec, _special))
each(
    "add average concatenate maximum minimum multiply subtract", [TIES, tied(5, 4)], module="layers"
)
case("layers.dot", [TIES, tied(5, 4)], 1)


def _masked(make):
    """After an embedding, with a row that is padded and one that is all padding."""

    def evaluate(is_compiled):
        tokens = keras.Input((4,), dtype="int32")
        model = keras.Model(tokens, make(layers.Embedding(4, 3, mask_zero=True)(tokens)))
        weights = [
            normal(*each.shape, seed=i) / 2 for i, each in enumerate(model.trainable_variables)
        ]
        state = [as_array(each) for each in model.non_trainable_variables]
        x = np.int32([[1, 2, 3, 1], [2, 2, 0, 0], [0, 0, 0, 0]])
        run = lambda *weights: model.stateless_call(weights, state, x, training=True)  # noqa: E731
        return with_gradients(run, weights, is_compiled)

    return evaluate


for name, make in {
    "LSTM": lambda x: layers.LSTM(2, return_sequences=True)(x),
    "GRU": lambda x: layers.GRU(2)(x),
    "Bidirectional": lambda x: layers.Bidirectional(layers.LSTM(2))(x),
    "MultiHeadAttention": lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    "GroupQueryAttention": lambda x: layers.GroupQueryAttention(2, 2, 1)(x, x),
    "Attention": lambda x: layers.Attention()([x, x]),
    "BatchNormalization": lambda x: layers.BatchNormalization()(x),
    "GlobalAveragePooling1D": lambda x: layers.GlobalAveragePooling1D()(x),
    "TimeDistributed": lambda x: layers.TimeDistributed(layers.Dropout(0.5))(x),
}.items():
    script(f"layers.{name}, masked", _masked(make))

# Losses: at ordinary points, on the target, at the bounds, and after a saturated activation.

FUNCTIONS = (
    "binary_crossentropy binary_focal_crossentropy categorical_crossentropy categorical_focal_crossentropy "
    "categorical_generalized_cross_entropy categorical_hinge circle cosine_similarity dice hinge huber "
    "kl_divergence log_cosh mean_absolute_error mean_absolute_percentage_error mean_squared_error "
    "mean_squared_logarithmic_error poisson sparse_categorical_crossentropy "
    "sparse_categorical_focal_crossentropy squared_hinge tversky"
)
CLASSES = (
    "BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalFocalCrossentropy "
    "CategoricalGeneralizedCrossEntropy CategoricalHinge Circle CosineSimilarity Dice Hinge Huber "
    "KLDivergence LogCosh MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError "
    "MeanSquaredLogarithmicError Poisson SparseCategoricalCrossentropy "
    "SparseCategoricalFocalCrossentropy SquaredHinge Tversky"
)


def _loss(loss, x, target, squash=lambda x: x):
    loss = loss() if inspect.isclass(loss) else loss
    if getattr(loss, "__name__", "") == "categorical_generalized_cross_entropy":
        return loss(target, squash(x), 0.5)
    return loss(ops.convert_to_tensor(target, x.dtype if target.ndim > 1 else None), squash(x))


for name in f"{FUNCTIONS} {CLASSES}".split():
    is_sparse = any(part in name.lower() for part in ("sparse", "circle", "generalized"))
    options = {"call": _loss, "target": np.int32(LABELS) if is_sparse else TARGETS}
    case(f"losses.{name}", unit(5, 4), **options)
    case(f"losses.{name}, met", TARGETS, **options)
    case(f"losses.{name}, ties", tied(5, 4) * (np.arange(5) > 0)[:, None], **options)
    if "cross" in name.lower():
        squash = (
            keras.activations.sigmoid if "binary" in name.lower() else keras.activations.softmax
        )
        case(f"losses.{name}, saturated", 10 * TIES, squash=squash, **options)
case("losses.ctc", *CTC[:2])
case("losses.CTC", *CTC[:2], call=lambda kind, *args: kind()(*args))
each("L1 L2", TIES[1:], module="regularizers", call=lambda kind, x: kind()(x))
for variant, rows in (("", TIES[2:]), (", orthogonal", TIES[1:])):
    case(f"regularizers.OrthogonalRegularizer{variant}", rows, call=lambda kind, x: kind()(x))
case("regularizers.L1L2", TIES, call=lambda kind, x: kind(0.1, 0.2)(x))
each(
    "MaxNorm MinMaxNorm NonNeg UnitNorm",
    TIES.T,
    module="constraints",
    call=lambda kind, x: ops.stop_gradient(kind()(x)),
)
