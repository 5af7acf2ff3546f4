import gc
import weakref

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import (
    declare,
    dense_layer,
    product,
    rounded_product,
    scale_layer,
    signed_loss,
    tripled_slope,
)
from support import close, numpy, reloaded, sgd_step, tensor


@pytest.mark.slow
def test_custom_dense_trains_like_the_stock_layer(jit):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(50, 5)).astype("float32"), random.integers(0, 3, 50)
    stock, custom = (
        keras.Sequential([keras.Input((5,)), layer(8, "tanh"), layer(3, "softmax")])
        for layer in (keras.layers.Dense, dense_layer)
    )
    custom.set_weights(stock.get_weights())
    for model, compiled in ((stock, "auto"), (custom, jit)):
        model.compile("adam", "categorical_hinge", jit_compile=compiled)
        model.fit(x, np.eye(3)[y], batch_size=10 if jit else 16, epochs=5, shuffle=False, verbose=0)
        if model is stock:
            expected = model.get_weights()
    for actual, wanted in zip(custom.get_weights(), expected, strict=True):
        close(actual, wanted, 1e-5)


def test_symbolic_call(tmp_path):
    square = declare(lambda x: x * x, lambda dy, x: 2 * dy * x, name="symbolic.square")
    inputs = keras.Input((2,))
    outputs = square(inputs)
    assert outputs.shape == (None, 2)
    close(mg.grad(reloaded(keras.Model(inputs, outputs), tmp_path))(tensor([[3, -1]])), [[6, -2]])


def test_symbolic_call_with_nests_constants_and_options(tmp_path):
    @mg.op(name="symbolic.mix")
    def mix(parts, scale, bias=None, *, signs):
        assert isinstance(parts["pair"], tuple) and isinstance(signs, tuple)
        a, b = parts["pair"]
        return {"sum": scale * (signs[0] * a + signs[1] * b + parts["shift"])}

    a, b = keras.Input((2,)), keras.Input((2,))
    outputs = mix({"pair": (a, b), "shift": tensor([10, 20])}, 2.0, signs=(1, -1))
    model = reloaded(keras.Model([a, b], outputs), tmp_path)
    close(model.predict([np.full((1, 2), 3.0), np.ones((1, 2))], verbose=0)["sum"], [[24, 44]])


def test_a_variable_in_a_symbolic_call_trains_and_saves_with_a_warning(tmp_path):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, product(inputs, keras.Variable(4.0, name="loose")))
    close(sgd_step(model, [[1, 2]])[0], 3)
    with pytest.warns(UserWarning, match=r"variable 'loose'.*OpLayer"):
        model.save(tmp_path / "model.keras")


def test_as_activation_loss_and_metric(tmp_path):
    layer = keras.layers.Dense(1, tripled_slope, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    close(sgd_step(model, [[2]], [[-3]], loss=signed_loss, metrics=[signed_loss])[0], [[6]])
    model = reloaded(model, tmp_path)
    x, y = np.array([[2.0]]), np.array([[-3.0]])
    assert model.evaluate(x, y, verbose=0, return_dict=True) == {"loss": 49, "signed_loss": 49}
    model.fit(x, y, verbose=0)
    close(model.weights[0], [[1]])


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model = keras.Sequential([keras.Input((2,)), dense_layer(1)])
    model.set_weights([np.array([[0.5], [0.25]]), np.zeros(1)])
    y = model(tensor([[1, 2]]))
    assert ops.dtype(y) == "float16"
    close(y, [[1]])
    dw, _ = sgd_step(model, [[1, 2]])
    assert dw.dtype == np.float32
    close(dw, [[1], [2]])


def test_float64_layer(float64):
    model = keras.Sequential([keras.Input((2,)), dense_layer(1)])
    model.set_weights([np.array([[1], [2.0**-40]]), np.zeros(1)])
    assert model.predict(np.ones((1, 2)), verbose=0)[0, 0] - 1 == 2.0**-40


def test_in_an_rnn_cell():
    spike = declare(
        lambda v: ops.cast(v > 1, v.dtype), lambda dy, v: dy * ops.relu(1 - ops.abs(v - 1))
    )

    class Neuron(keras.Layer):
        state_size = 1

        def build(self, _):
            self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.8))

        def call(self, x, states):
            v = 0.5 * states[0] + self.w * x
            return spike(v), [v]

    model = keras.Sequential([keras.Input((2, 1)), keras.layers.RNN(Neuron(), True)])
    close(model.predict(np.ones((1, 2, 1)), verbose=0), [[[0], [1]]])
    close(sgd_step(model, np.ones((1, 2, 1)))[0], 2)


def test_weights_take_keras_options_and_several_inputs(tmp_path):
    @mg.op(name="keras.blend")
    def blend(a, gain, b, fixed):
        return gain * a + fixed * b

    blend.backward(lambda dy, a: (None, dy * a, None, None))
    weights = {
        "gain": mg.Weight(
            (-1,), "ones", regularizer=keras.regularizers.L2(0.5), constraint="non_neg"
        ),
        "fixed": mg.Weight((-2, 1), "ones", trainable=False),
    }
    a, b = keras.Input((3, 2)), keras.Input((3, 2))
    model = reloaded(keras.Model([a, b], mg.OpLayer(blend, weights)([a, b])), tmp_path)
    assert [tuple(weight.shape) for weight in model.weights] == [(2,), (3, 1)]
    sgd_step(model, ([[[-1, 1]] * 3], [[[0, 0]] * 3]))
    close(model.layers[-1].op_weights["gain"], [3, 0])  # 1 - (∓3 + 1), clipped at 0.


@pytest.mark.inductor
def test_sizes_known_only_at_run_time(jit):
    class Centre(keras.Layer):
        def build(self, _):
            self.w = self.add_weight(shape=(), initializer="ones")

        def call(self, x):
            return product(x, self.w * x[:1])  # The second input broadcasts over the batch.

    model = keras.Sequential([keras.Input((None,)), Centre()])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y), jit_compile=jit)
    x = np.array([[1.0, 2], [3, 4], [5, 6]], "float32")
    model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
    close(model.weights[0], 1 - (4 + 12) - (25 + 36))


@pytest.mark.slow
def test_a_dropped_model_is_freed():
    def leftovers(make_layer, count):
        weights = []
        for _ in range(count):
            model = keras.Sequential([keras.Input((1,)), make_layer()])
            sgd_step(model, [[1.0]])
            weights.append(weakref.ref(model.weights[0]))
        del model
        gc.collect()
        heavy = ("Call", "FuncGraph", "Sequential")
        objects = sum(type(each).__name__ in heavy for each in gc.get_objects())
        return sum(weight() is not None for weight in weights), objects

    _, at_first = leftovers(lambda: keras.layers.Dense(1), 5)
    stock_weights, stock_objects = leftovers(lambda: keras.layers.Dense(1), 5)
    weights, objects = leftovers(lambda: scale_layer(rounded_product, 1.2), 20)
    assert weights <= stock_weights
    # An older TensorFlow keeps one graph of any model, and with that graph the call of its op.
    assert objects <= stock_objects + 5 + 2 * 20 * ((stock_objects - at_first) >= 5)


def test_layers_get_distinct_readable_names():
    model = keras.Sequential(
        [keras.Input((2,)), dense_layer(2), keras.layers.Dense(2), dense_layer(2)]
    )
    assert len({layer.name for layer in model.layers}) == 3
    assert all(layer.name.startswith("dense") for layer in model.layers)
    assert numpy(keras.models.clone_model(model)(ops.ones((1, 2)))).shape == (1, 2)


@pytest.mark.parametrize(("passes_masks", "mean"), [(False, 6), (True, 2)])
def test_masks_stop_at_an_op_unless_its_layer_passes_them(passes_masks, mean):
    layer = mg.OpLayer(tripled_slope)
    layer.supports_masking = passes_masks
    embedding = keras.layers.Embedding(2, 1, mask_zero=True, weights=np.array([[10.0], [2.0]]))
    model = keras.Sequential([embedding, layer, keras.layers.GlobalAveragePooling1D()])
    close(model(np.array([[1, 0]])), [[mean]])
    close(model.predict(np.array([[1, 0]]), verbose=0), [[mean]])


def test_an_op_layer_in_time_distributed():
    model = keras.Sequential(
        [keras.Input((2, 1)), keras.layers.TimeDistributed(scale_layer(rounded_product, 1.25))]
    )
    close(sgd_step(model, [[[1], [3]]])[0], 4)
