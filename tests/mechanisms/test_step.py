"""What a model keeps after a failure depends on the model, and not on what else the program declares."""

import multigrad as mg
import keras
import numpy as np
import pytest
from sample_host_ops import host, identity
from sample_layers import Total
from support import BACKEND, IS_STATELESS, close, script

X = np.ones((3, 1), "float32")
BEFORE_AND_AFTER = """
import multigrad as mg, keras, numpy as np
from sample_layers import Total
X = np.ones((3, 1), "float32")

def failing(x):
    raise KeyError("mine")

def behaviour(layer):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), layer])
    try:
        model.predict(X, verbose=0)
    except Exception as error:
        outcome = type(error)
    else:
        outcome = hasattr(model.predict_function, "get_concrete_function")
    return outcome, [each._value is not None for each in model.variables]

def behaviours():
    stock = keras.layers.Dense(1), keras.layers.Lambda(failing, output_shape=(1,))
    return [behaviour(layer) for layer in (*stock, Total(streams=2))]

before = behaviours()
mg.host_op("()->()")(lambda x: x)
assert behaviours() == before
print(before[0][0], *[all(kept) for _, kept in before])
"""


@pytest.mark.slow
def test_declaring_a_host_op_changes_no_other_model():
    """On JAX, Keras itself loses the weights to an error, unless it came through multigrad's code."""
    printed = script(BEFORE_AND_AFTER).stdout.split()[-4:]
    assert printed == [str(x) for x in (BACKEND == "tensorflow", True, BACKEND != "jax", True)]


def test_a_declared_host_op_hides_no_loss_of_weights(monkeypatch):
    """Take away what keeps the weights after a layer's error, and the loss must show."""
    host("()->()", identity)
    monkeypatch.setattr("multigrad.base.mode.refill_variables", lambda: None)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Total(streams=2)])
    with pytest.raises(Exception, match="streams=2"):
        model.predict(X, verbose=0)
    assert (model.weights[0]._value is None) == (BACKEND == "jax")


def test_a_stock_model_keeps_the_function_that_keras_made():
    host("()->()", identity)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.make_predict_function()
    for _ in range(2):
        assert hasattr(model.predict_function, "get_concrete_function") == (BACKEND == "tensorflow")
        model.predict(X, verbose=0)


def test_a_failed_step_of_a_stock_model_is_not_undone():
    host("()->()", identity)
    norm = keras.layers.BatchNormalization(momentum=0.5)

    def fail_late(x):
        norm(x, training=True)
        raise KeyError("mine")

    late = keras.layers.Lambda(fail_late, output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), norm, late])
    model.compile(run_eagerly=True)
    with pytest.raises(KeyError):
        model.predict_on_batch(X)
    # A stateless trainer holds a step's writes back. The others make them at once.
    close(norm.moving_variance, [1 if IS_STATELESS else 0.5])


@pytest.mark.parametrize("cls", [keras.Model, mg.Model])
def test_a_new_compile_counts_while_the_old_step_is_alive(cls):
    host("()->()", identity)
    inputs, old = keras.Input((1,)), []
    model = cls(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs))
    for scale in (1, 100):
        model.compile(keras.optimizers.SGD(0.0), lambda y, p, scale=scale: scale * (y - p) ** 2)
        close([model.train_on_batch(X, X), model.evaluate(X, X, verbose=0)], [scale] * 2)
        old += [model.train_function, model.test_function]  # As a traceback would keep them.


@pytest.mark.parametrize(("cls", "has_host_op"), [(keras.Model, True), (mg.Model, False)])
def test_an_error_before_any_host_call_loses_no_weights(cls, has_host_op):
    inputs, activation = keras.Input((1,)), host("()->()", identity) if has_host_op else None
    model = cls(inputs, keras.layers.Dense(1, activation, kernel_initializer="ones")(inputs))
    model.compile(loss="mse", jit_compile=BACKEND == "jax")
    model.evaluate(X, X, verbose=0)
    with pytest.raises(ValueError, match="shape"):
        model.predict(np.ones((3, 2)), verbose=0)
    close(model.weights[0], [[1]])


def test_ctrl_c_in_an_op_loses_no_weights():
    is_armed = []

    def forward(x):
        if is_armed:
            raise KeyboardInterrupt
        return x * 2

    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, mg.OpLayer(mg.op(forward))])
    is_armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        model.predict(X, verbose=0)
    close(dense.kernel, [[1]])


def test_an_own_step_keeps_the_weights_when_a_later_batch_fails():
    class Picky(mg.Model):
        def train_step(self, x):
            if x.shape[0] == 1:
                raise KeyError("mine")
            self.weights[0].assign_add([[1]])
            return {}

    inputs = keras.Input((1,))
    model = Picky(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs))
    # In a graph, the size of a batch is unknown.
    model.compile(run_eagerly=BACKEND == "tensorflow")
    with pytest.raises(KeyError):
        model.fit(np.ones((5, 1)), batch_size=2, shuffle=False, verbose=0)
    close(model.weights[0], [[2]])
