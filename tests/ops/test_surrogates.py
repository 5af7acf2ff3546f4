import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import close, compiled, numpy, tensor

X = np.float32([[-1.6, -0.3, 0.4, 1.2], [2.7, -0.8, -0.1, -2.2]])
DY = np.float32([[1, -2, 3, 0.5], [4, 1, -1, 2]])
U = (X - 0.5) / 2
OPEN = np.float32([[0, 0, 1, 1], [1, 1, 0, 0]])
SPIKE = {"threshold": 0.5, "width": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "y", "dx"),
    [
        ("straight_through", {}, X.round(), DY),
        ("straight_through", {"fn": "floor"}, np.floor(X), DY),
        ("straight_through", {"fn": "sign"}, np.sign(X), DY),
        ("straight_through", {"fn": ops.tanh}, np.tanh(X), DY),
        ("reverse_gradient", {}, X, -DY),
        ("clip_gradient", {"value": 1.5}, X, DY.clip(-1.5, 1.5)),
        ("clip_gradient", {"norm": 2}, X, 2 * DY / np.linalg.norm(DY)),
        ("clip_gradient", {"norm": 20}, X, DY),
        ("spike", SPIKE, X > 0.5, DY * np.maximum(0, 1 - abs(U)) / 2),
        ("spike", {**SPIKE, "surrogate": "sigmoid"}, X > 0.5, DY / (4 * np.cosh(U / 2) ** 2) / 2),
        ("spike", {**SPIKE, "surrogate": "arctan"}, X > 0.5, DY / (np.pi * (1 + U * U)) / 2),
        ("block_relu", {"block_size": 2}, X * OPEN, DY * OPEN),
    ],
)
def test_values_and_gradients_follow_the_formulas(name, options, y, dx):
    op = getattr(mg.ops, name).with_options(**options)
    output, pull = mg.vjp(op, X)
    close(output, y)
    close(pull(DY)[0], dx)
    mg.testing.check_op(op, X, order=int(name == "block_relu"))


@pytest.mark.slow
@pytest.mark.parametrize(("signed", "low", "high"), [(True, -2, 1), (False, 0, 3)])
def test_learned_step_quantize(signed, low, high):
    op, step = (
        mg.ops.learned_step_quantize.with_options(bits=2, signed=signed),
        np.float32([[0.5], [1]]),
    )
    v = X / step
    inside, level = (low < v) & (v < high), v.clip(low, high).round()
    y, pull = mg.vjp(op, X, step)
    close(y, level * step)
    close(pull(DY)[0], DY * inside)
    close(pull(DY)[1], np.sum(DY * (level - v * inside), 1, keepdims=True) / np.sqrt(4 * high))
    assert np.isnan(numpy(op(X, -1.0))).all()
    mg.testing.check_op(op, X, step, order=0)


def test_a_scheduled_reversal_scale():
    class Reverse(keras.Layer):
        def build(self, _):
            self.scale = self.add_weight((), "ones", trainable=False)

        def call(self, x):
            return mg.ops.reverse_gradient(x, self.scale)

    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros"), Reverse()]
    )
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y))
    schedule = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: model.layers[1].scale.assign(10**epoch)
    )
    model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=3, callbacks=[schedule], verbose=0)
    close(model.weights[0], [[111]])


def test_rounding_ties_fall_alike_when_compiled():
    x = tensor(np.arange(-100, 100) * 0.1 + 0.05)
    quantize = mg.ops.learned_step_quantize
    close(compiled(quantize, xla=True)(x, tensor(0.1)), numpy(quantize(x, 0.1)))


def test_an_empty_batch_gives_a_learned_step_no_gradient():
    close(mg.grad(mg.ops.learned_step_quantize, 1)(ops.zeros((0, 2)), 0.5), 0)


@pytest.mark.parametrize("constraint", [None, mg.Bounds(lower=1e-4)])
def test_a_constraint_keeps_a_learned_step_positive(constraint):
    step = mg.Weight((), keras.initializers.Constant(0.002), constraint=constraint)
    model = keras.Sequential(
        [keras.Input((1,)), mg.OpLayer(mg.ops.learned_step_quantize, {"step": step})]
    )
    model.compile("adam", "mse")
    loss = model.fit(np.ones((1, 1)), -np.ones((1, 1)), epochs=6, verbose=0).history["loss"][-1]
    assert np.isfinite(loss) == (constraint is not None)


def test_a_good_input_is_not_printed_for_an_error_that_never_comes(monkeypatch):
    x = ops.ones((1, 2))
    monkeypatch.setattr(type(x), "__repr__", lambda *_, **__: pytest.fail("It was printed."))
    close(mg.ops.reverse_gradient(x), [[1, 1]])


@pytest.mark.parametrize(
    "scaled",
    [
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)),
        lambda: keras.optimizers.SGD(1.0, loss_scale_factor=8.0),
    ],
)
def test_clipping_a_scaled_gradient_is_refused(scaled):
    clip, x = mg.ops.clip_gradient.with_options(value=0.5), np.ones((1, 1), "float32")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, clip, False, "ones")])
    model.compile(scaled(), "mse")
    with pytest.raises(NotImplementedError, match=r"loss scale.*`auto_scale_loss=False`"):
        model.train_on_batch(x, 0 * x)
    close(model.test_on_batch(x, 0 * x), 1)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(x, 0 * x)
    close(model.weights[0], [[0.5]])


def test_clipping_a_gradient_that_a_custom_loop_scales_is_refused():
    def slope(optimizer):
        return mg.grad(lambda x: optimizer.scale_loss(3 * mg.ops.clip_gradient(x, value=2)))(1.0)

    with pytest.raises(NotImplementedError, match="loss scale"):
        slope(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    close(slope(keras.optimizers.SGD()), 2)
