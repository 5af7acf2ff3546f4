"""A vector quantizer whose codebook is learned state, and a decoder that reads it."""

import multigrad as mg
import keras
import numpy as np
from keras import ops

register = keras.saving.register_keras_serializable("codebook")
X = np.float32([[-2], [-4], [3], [5]])


@register
class Quantizer(mg.StatefulLayer):
    """Gives each row's nearest code, and moves each code half of the way to the mean of its rows."""

    def initial_state(self, input_shape):
        return {"codes": np.float32([[-1], [1]])}

    def step(self, state, x):
        nearest = ops.one_hot(ops.argmin(ops.abs(x - ops.transpose(state["codes"])), axis=1), 2)
        means = ops.transpose(nearest) @ x / ops.maximum(ops.sum(nearest, 0)[:, None], 1)
        return nearest, {"codes": (state["codes"] + means) / 2}


@register
class Decoder(keras.Layer):
    def __init__(self, quantizer, **kwargs):
        super().__init__(**kwargs)
        self.quantizer, self.gain = quantizer, self.add_weight((), "ones")

    def call(self, nearest):
        return self.gain * (nearest @ self.quantizer.state_tensors["codes"])

    def get_config(self):
        return super().get_config() | {
            "quantizer": keras.saving.serialize_keras_object(self.quantizer)
        }

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config.pop("quantizer")), **config)


def trained(jit_compile="auto"):
    x, quantizer = keras.Input((1,)), Quantizer(update="training", resettable=False)
    model = keras.Model(x, Decoder(quantizer)(quantizer(x)))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)
    resets = [mg.callbacks.ResetStates()]
    history = model.fit(X, X, epochs=2, validation_data=(X, X), callbacks=resets, verbose=0).history
    return model, history["loss"]


def check(model):
    mg.reset_states(model)
    np.testing.assert_allclose(model.predict(X, verbose=0)[:, 0], [-2.5, -2.5, 3.25, 3.25])
