"""One small function, built in each of Keras's ways, and its values in NumPy."""

import keras
import numpy as np
from keras import layers, ops

register = keras.saving.register_keras_serializable("inner")
X = np.float32([[1, -2], [0.5, 3], [-1, 0.25]])
W1, B1 = np.float32([[0.6, -1.3, 2.2], [1.4, 0.7, -0.4]]), np.float32([0.1, -0.2, 0.3])
W2 = np.float32([[1.6, -0.8], [-2.3, 0.9], [0.7, 1.2]])
HIDDEN = np.maximum(X @ W1 + B1, 0)
OUTPUT = HIDDEN @ W2


@register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = two_layers()

    def call(self, x):
        return self.second(self.first(x))


class CallsDirectly(Subclassed):
    def build(self, shape):
        self.first.build(shape)

    def call(self, x):
        return self.second(self.first.call(x))


def two_layers():
    return layers.Dense(3, "relu", name="first"), layers.Dense(2, use_bias=False, name="second")


def network(kind="sequential"):
    """Returns a model that gives `OUTPUT`, and its two layers."""
    (first, second), x = two_layers(), keras.Input((2,))
    if kind == "sequential":
        model = keras.Sequential([x, first, second])
    elif kind == "functional":
        model = keras.Model(x, second(first(x)))
    elif kind == "nested":
        model = keras.Model(x, second(keras.Sequential([first], name="block")(x)))
    else:
        model = Subclassed() if kind == "subclassed" else CallsDirectly()
        first, second = model.first, model.second
        model(X)
    first.set_weights([W1, B1])
    second.set_weights([W2])
    return model, first, second


KINDS = ["sequential", "functional", "nested", "subclassed", "direct"]


class Apply(keras.Layer):
    """Calls `function(x, *its sublayers)`."""

    def __init__(self, function, *inner, **kwargs):
        super().__init__(**kwargs)
        self.function, self.inner = function, list(inner)

    def call(self, x):
        return self.function(x, *self.inner)


def scaling(factor, **options):
    """A layer that multiplies by a weight."""
    start = keras.initializers.Constant(factor)
    layer = layers.Dense(1, use_bias=False, kernel_initializer=start, **options)
    layer.build((None, 1))
    return layer


def half_squares(model):
    return lambda x: ops.sum(ops.square(ops.cast(model(x), "float32"))) / 2


@register
def doubled(x):
    return 2 * x


@register
class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * self.gain
