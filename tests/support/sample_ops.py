"""Ops shared by several tests. Most rules differ from the true slope, so a dropped one shows."""

import multigrad as mg
import keras
from keras import ops


@mg.op
def rounded(x):
    return ops.round(x)


@rounded.backward
def rounded_backward(dy):
    return dy


@mg.op
def tripled_slope(x):
    return x


@tripled_slope.backward
def tripled_slope_backward(dy):
    return 3 * dy


@mg.op
def rounded_product(x, w):
    return ops.round(w * x)


@rounded_product.backward
def rounded_product_backward(dy, x, w):
    return dy * w, dy * x


@mg.op
def dense(x, w, b, *, activation=None):
    z = x @ w + b
    return mg.save(keras.activations.get(activation)(z), z=z)


@dense.backward
def dense_backward(dy, x, w, z, activation):
    _, pull = mg.vjp(keras.activations.get(activation), z)
    (dz,) = pull(dy)
    return dz @ ops.transpose(w), ops.transpose(x) @ dz, dz


def dense_layer(units, activation=None, **kwargs):
    weights = {"w": mg.Weight((-1, units)), "b": mg.Weight((units,), "zeros")}
    return mg.OpLayer(dense.with_options(activation=activation), weights, **kwargs)


def scale_layer(op, value):
    return mg.OpLayer(op, {"w": mg.Weight((), keras.initializers.Constant(value))})


@mg.op
def product(x, w):
    return w * x


@product.backward
def product_backward(dy, x, w):
    return dy * w, dy * x


@mg.op
def softplus(x):
    e = ops.exp(x)
    return mg.save(ops.log1p(e), e=e)


@softplus.backward
def softplus_backward(dy, e):
    return dy * e / (1 + e)


@mg.op
def signed_loss(y_true, y_pred):
    """The squared error, with the slope of the absolute error."""
    return ops.sum(ops.square(y_pred - y_true), axis=-1)


@signed_loss.backward
def signed_loss_backward(dy, y_true, y_pred):
    return None, dy[:, None] * ops.sign(y_pred - y_true)


def declare(forward, backward=None, name="sample"):
    op = mg.op(forward, name=name)
    if backward is not None:
        op.backward(backward)
    return op


def with_custom_gradient(backward):
    """The identity, with `backward(dy, x)` as its gradient by `keras.ops.custom_gradient`."""

    @ops.custom_gradient
    def passed(x):
        def gradient(*args, upstream=None):  # torch passes the inputs first.
            return backward(args[0] if upstream is None else upstream, x)

        return x * 1, gradient

    return passed
