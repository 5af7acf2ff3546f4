"""Which calls a view's `activations` reach, and which they leave alone."""

import multigrad as mg
import keras
import numpy as np
import pytest
from inner_models import Apply, X, doubled
from keras import layers, ops
from scipy.special import log_softmax, softmax
from support import close, numpy

RELUS = {
    "argument": lambda: layers.Dense(1, "relu", kernel_initializer="ones"),
    "Activation": lambda: layers.Activation("relu"),
    "ReLU": layers.ReLU,
    "function": lambda: Apply(keras.activations.relu),
    "op": lambda: Apply(ops.relu),
    "symbolic function": lambda: keras.activations.relu,
    "symbolic op": lambda: ops.relu,
    "lambda": lambda: layers.Lambda(ops.relu),
}


@pytest.mark.parametrize("way", RELUS)
def test_an_activation_is_reached_however_it_is_used(way):
    model = keras.Model(x := keras.Input((1,)), RELUS[way]()(x))
    view = mg.rewrite(model, activations={keras.activations.relu: lambda x: ops.relu(x) + x})
    close(view(np.float32([[-2], [3]])), [[-2], [6]])


def test_every_activation_is_reached_in_a_layer_and_as_a_node():
    names = {x.__name__ for x in vars(keras.activations).values() if callable(x)}
    names -= {"deserialize", "exponential", "get", "linear", "serialize", "threshold"}
    x = keras.Input((2,))
    outputs = [layers.Activation(name)(x) for name in names]
    outputs += [getattr(ops, name)(x) for name in names if hasattr(ops, name)]
    view = mg.rewrite(keras.Model(x, outputs), activations={tuple(names): doubled})
    close(ops.stack(view(X)), [2 * X] * len(outputs))


def test_a_cap_stays_and_other_activations_are_left_alone():
    x = np.float32([[-7, -2, 1]])
    for layer, wanted in [
        (layers.ReLU(6.0), [6, 2, 1]),
        (layers.ReLU(1.5), [1.5, 1.5, 1]),
        (layers.ReLU(negative_slope=0.5, max_value=5), [-3.5, -1, 1]),
        (
            layers.Activation("hard_sigmoid"),
            [0, 1 / 6, 4 / 6],
        ),  # On TensorFlow, that calls `relu6`.
        (Apply(lambda x: mg.explain.guided_relu(x)), [0, 0, 1]),
        (layers.PReLU("ones"), [-7, -2, 1]),
    ]:
        model = Apply(lambda x, layer: layer(x) + 0 * ops.relu(x), layer)
        close(mg.rewrite(model, activations={"relu": ops.abs})(x), [wanted])


def test_an_activation_that_keras_uses_as_arithmetic_is_left_alone():
    for attention in (layers.MultiHeadAttention(1, 2, dropout=0.1), layers.Attention()):
        h = keras.Input((3, 2))
        y = attention([h, h]) if isinstance(attention, layers.Attention) else attention(h, h)
        view = mg.rewrite(keras.Model(h, ops.softmax(y)), activations={"softmax": doubled})
        close(view(X[None]), 2 * numpy(keras.Model(h, y)(X[None])))


def test_a_replacement_names_the_options_that_it_needs():
    model = layers.Softmax(axis=0)
    view = mg.rewrite(model, activations={"softmax": lambda x, axis: ops.softmax(x / 2, axis)})
    close(view(X), softmax(X / 2, 0))
    with pytest.raises(TypeError, match="parameter `axis`"):
        mg.rewrite(model, activations={"softmax": doubled})(X)


@pytest.mark.parametrize("portable", [False, True])
def test_a_cross_entropy_sees_the_replaced_softmax(portable, request):
    if portable:
        request.addfinalizer(mg.portable().close)
    model = keras.Sequential([keras.Input((2,)), layers.Activation("softmax")])
    view = mg.rewrite(model, activations={"softmax": lambda x: ops.softmax(x / 2)})
    view.compile(loss="sparse_categorical_crossentropy")
    close(view.evaluate(X, np.zeros(3), verbose=0), -log_softmax(X / 2, 1)[:, 0].mean(), 1e-5)
