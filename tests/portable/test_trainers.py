"""Keras's own step and optimizers under `mg.portable`, against NumPy."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from support import close, numpy

pytestmark = pytest.mark.usefixtures("portable")
ONES = np.ones((3, 1), "float32")


def fit(model, optimizer, loss, x=ONES, y=ONES, **options):
    model.compile(optimizer, loss)
    return model.fit(x, y, **{"batch_size": 1, "verbose": 0, **options}).history["loss"]


def mean(_, output):
    return ops.mean(output)


class Scale(keras.Layer):
    def build(self, shape):
        self.weight, self.unused = self.add_weight((), "ones"), self.add_weight((), "ones")
        self.gain = self.add_weight((), "ones", trainable=False)

    def call(self, x):
        return x * self.weight * self.gain


def scale():
    return keras.Sequential([keras.Input((1,)), layer := Scale()]), layer


def test_a_callback_s_assignment_takes_effect():
    model, layer = scale()
    double = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: layer.gain.assign(layer.gain * 2)
    )
    fit(model, keras.optimizers.SGD(1.0), mean, callbacks=[double])
    close(layer.weight, 1 - (1 + 2 + 4))


def test_a_loss_follows_a_variable_that_it_closes_over():
    (model, layer), factor = scale(), keras.Variable(1.0, trainable=False)
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(10.0))
    fit(
        model,
        keras.optimizers.SGD(1.0),
        lambda _, y: factor * ops.mean(y),
        epochs=2,
        callbacks=[grow],
    )
    close(layer.weight, 1 - 3 - 30)


def test_fit_keeps_its_compiled_step():
    model, steps = keras.Sequential([Scale()]), set()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: steps.add(model.train_function)
    )
    fit(model, "sgd", mean, epochs=2, callbacks=[note])
    assert len(steps) == 1


def test_no_weight_is_updated_before_a_gradient_has_read_it():
    model = keras.Sequential(
        [keras.Input((4,)), *(layers.Dense(4, use_bias=False) for _ in range(3))]
    )
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y))
    x, weights = np.ones((1, 4), "float32"), model.get_weights()
    for _ in range(200):  # A graph loses this race only now and then.
        model.set_weights(weights)
        model.train_on_batch(x, x)
        close(model.weights[0], weights[0] - x.T @ x @ weights[2].T @ weights[1].T, 1e-5)


def test_an_unused_weight_decays():
    model, layer = scale()
    fit(model, keras.optimizers.SGD(1.0, weight_decay=0.5), mean)
    close(layer.unused, 0.5**3)


def test_repeated_rows_of_an_embedding_are_summed_before_they_are_squared():
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(3, 1, "zeros")])
    fit(model, keras.optimizers.Adagrad(1.0, 1.0, 0), mean, np.int32([[0, 0, 1]]), ONES[:1])
    slopes = np.array([[2], [1], [0]]) / 3
    close(model.weights[0], -slopes / np.sqrt(1 + slopes**2))


def test_schedule_free_adamw_takes_the_paper_s_steps():
    model, layer = scale()
    fit(model, keras.optimizers.ScheduleFreeAdamW(0.1, 0.9, 0.5), "mse", y=0 * ONES)
    x = y = z = 1.0
    v = 0.0
    for t in (1, 2, 3):
        v += (4 * y * y - v) / 2
        z -= 0.1 * 2 * y / np.sqrt(v / (1 - 0.5**t))
        x += (z - x) / t
        y = 0.1 * z + 0.9 * x
    close(layer.weight, y, 1e-5)


def test_a_stateful_rnn_carries_its_state_until_it_is_reset():
    rnn = layers.SimpleRNN(1, None, False, "ones", "ones", stateful=True)
    model = keras.Sequential([keras.Input((1, 1), 1), rnn])
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: rnn.reset_state())
    close(
        fit(model, keras.optimizers.SGD(0.0), mean, ONES[:, None], epochs=2, callbacks=[reset]),
        [2, 2],
    )
    close(model.predict(ONES[:, None], batch_size=1, verbose=0), [[1], [2], [3]])


def test_spectral_normalization_replaces_its_kernel_and_then_trains_it():
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(4.0))
    model = keras.Sequential([keras.Input((1,)), layers.SpectralNormalization(dense)])
    fit(model, keras.optimizers.SGD(0.25), mean)
    close(numpy(dense.kernel), [[0.75]])


class Halving(Scale):
    def call(self, x):
        self.weight.assign(self.weight / 2)
        return x * self.weight


@pytest.mark.parametrize("cls", [keras.Model, mg.Model])
def test_a_layer_s_write_to_its_weight_lasts_in_inference(cls):
    model = cls(x := keras.Input((1,)), (layer := Halving())(x))
    model.compile(loss=mean)
    model.test_on_batch(ONES, ONES)
    layer.weight.assign(1)
    close(model.evaluate(ONES, ONES, batch_size=1, verbose=0), (1 / 2 + 1 / 4 + 1 / 8) / 3)
    close(model.predict(ONES, batch_size=1, verbose=0)[:, 0], [1 / 16, 1 / 32, 1 / 64])
    close(layer.weight, 1 / 64)


def test_a_write_in_a_layer_s_own_scope_stays_there():
    class Trying(Halving):
        def call(self, x):
            with keras.StatelessScope([(self.weight, self.weight.value)]):
                return super().call(x)

    model = keras.Sequential([keras.Input((1,)), layer := Trying()])
    layer.weight.assign(1)
    close(model.predict(ONES, batch_size=1, verbose=0)[:, 0], [0.5] * 3)
    close(layer.weight, 1)
