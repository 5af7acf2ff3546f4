"""One dense layer four ways. All share the forward's and backward's code, so only the glue differs."""

import multigrad as mg
import keras
from harness import BACKEND
from keras import ops


def forward(x, w, b):
    return ops.tanh(x @ w + b)


def backward(dy, x, w, output):
    dz = dy * (1 - output * output)
    return dz @ ops.transpose(w), ops.transpose(x) @ dz, ops.sum(dz, axis=0)


def with_multigrad():
    op = mg.op(forward)
    op.backward(backward)
    return op


def by_hand():
    if BACKEND == "jax":
        import jax

        native = jax.custom_vjp(forward)
        native.defvjp(
            lambda x, w, b: (y := forward(x, w, b), (x, w, y)), lambda kept, dy: backward(dy, *kept)
        )
        return native
    if BACKEND == "mlx":
        import mlx.core as mx

        native = mx.custom_function(forward)
        native.vjp(lambda primals, dy, y: backward(dy, *primals[:2], y))
        return native
    if BACKEND == "tensorflow":
        import tensorflow as tf

        @tf.custom_gradient
        def native(x, w, b):
            y = forward(x, w, b)
            return y, lambda dy: backward(dy, x, w, y)

        return native
    import torch

    class Native(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            y = forward(x, w, b)
            ctx.save_for_backward(x, w, y)
            return y

        @staticmethod
        def backward(ctx, dy):
            return backward(dy, *ctx.saved_tensors)

    return lambda x, w, b: Native.apply(x, w, b)


def with_keras():
    @ops.custom_gradient
    def native(x, w, b):
        y = forward(x, w, b)
        return y, lambda *args, upstream=None: backward(
            args[0] if upstream is None else upstream, x, w, y
        )

    return native


PEERS = {
    "multigrad": with_multigrad,
    "by hand": by_hand,
    "custom_gradient": with_keras,
    "autodiff": lambda: forward,
}


class Dense(keras.Layer):
    def __init__(self, function, units):
        super().__init__()
        self.function, self.units = function, units

    def build(self, input_shape):
        self.w = self.add_weight((input_shape[-1], self.units))
        self.b = self.add_weight((self.units,), "zeros")

    def call(self, x):
        return self.function(x, ops.convert_to_tensor(self.w), ops.convert_to_tensor(self.b))


def network(peer, widths, **compile_kwargs):
    function = PEERS[peer]()

    def layer(units):
        if peer != "multigrad":
            return Dense(function, units)
        return mg.OpLayer(
            function, {"w": mg.Weight((-1, units)), "b": mg.Weight((units,), "zeros")}
        )

    model = keras.Sequential([keras.Input(widths[:1]), *map(layer, widths[1:])])
    model.compile("sgd", "mse", **compile_kwargs)
    return model
