"""A package of someone else's, which gives one of multigrad's ops a kernel on each backend."""

import multigrad as mg

calls = []


@mg.ops.spike.kernel("jax", when=lambda v: v.ndim == 2)
def on_jax(v, *, threshold):
    import jax

    calls.append("jax")
    return jax.numpy.heaviside(v - threshold, 0)


@mg.ops.spike.kernel("tensorflow", when=lambda v: v.ndim == 2)
def on_tensorflow(v, *, threshold):
    import tensorflow as tf

    calls.append("tensorflow")
    return tf.nn.relu(tf.sign(v - threshold))


@mg.ops.spike.kernel("torch", when=lambda v: v.ndim == 2)
def on_torch(v, *, threshold):
    calls.append("torch")
    return (v - threshold).heaviside(v.new_zeros(()))


@mg.ops.spike.kernel("mlx", when=lambda v: v.ndim == 2)
def on_mlx(v, *, threshold):
    calls.append("mlx")
    return (v > threshold).astype(v.dtype)
