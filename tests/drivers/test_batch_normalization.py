"""After `fit_full_batch`, the moving statistics give the model the loss that the result reports."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers
from multigrad.optimizers import LBFGS
from sample_layers import Total
from support import close

Dense, Norm = keras.layers.Dense, keras.layers.BatchNormalization
X = np.random.default_rng(0).normal(5, 2, (16, 1)).astype("float32")


def fitted(inputs, output, x, y, **kwargs):
    model = keras.Model(inputs, output)
    model.compile(LBFGS(), "mse")
    return model, mg.fit_full_batch(model, x, y, verbose=0, **kwargs)


class InInference(keras.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x, training=False)


def test_dropout_and_state_are_held_and_batch_statistics_are_set():
    x, norm, total = keras.Input((1,)), Norm(), Total(streams=16)
    _, result = fitted(x, Dense(1)(total(layers.Dropout(0.3)(norm(x)))), X, 3 * X + np.sin(X))
    assert result.success and result.nit > 3
    close(total.state, np.zeros((16, 1)))
    close(norm.moving_mean, X.mean(0), 1e-5)
    close(norm.moving_variance, X.var(0), 1e-5)


def test_statistics_that_a_run_does_not_update_stay():
    (norm := Norm()).build((None, 1))
    norm.moving_mean.assign([5.0]), norm.moving_variance.assign([4.0])
    x = keras.Input((1,))
    model, result = fitted(x, Dense(1)(InInference(norm)(x)), X, 3 * X, batch_size=8)
    close(norm.get_weights()[2:], [[5], [4]], 0)
    close(model.evaluate(X, 3 * X, verbose=0), result.fun)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_normalization_that_is_called_twice_gets_the_mean_of_its_calls(shift):
    a, b, norm = keras.Input((1,)), keras.Input((1,)), Norm()
    x, y = [X, X[::-1] + shift], 3 * X + np.sin(X)
    model, result = fitted([a, b], Dense(1)(norm(a) - 2 * norm(b)), x, y)
    close(norm.moving_mean, [X.mean() + shift / 1.99], 1e-4)  # The later call counts a little more.
    close(model.evaluate(x, y, verbose=0), result.fun, 1e-5)
    assert result.success == (not shift)
    assert ("different statistics" in result.message) == bool(shift)


@pytest.mark.parametrize("both_modes", [False, True])
def test_a_loss_that_reads_the_moving_statistics_is_refused(both_modes):
    x, norm = keras.Input((1,)), Norm() if both_modes else Norm(renorm=True)
    with pytest.raises(NotImplementedError, match="depends on moving statistics"):
        fitted(x, norm(x) + (InInference(norm)(x) if both_modes else 0), X, X)
    close(norm.moving_mean, [0], 0)


def test_statistics_that_never_move_are_no_success():
    x = keras.Input((1,))
    model, result = fitted(x, Norm(momentum=1.0)(x), X, 3 * X)
    assert not result.success
    close(model.evaluate(X, 3 * X, verbose=0), result.fun, 1e-5)
