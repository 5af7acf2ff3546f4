"""Host ops: the gain from workers, the cost against the engine's own callback, and memory."""

import time

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, memory_growth, race, report, training_steps
from keras import ops


def forward(x):
    return np.tanh(x)


def backward(dy, x):
    return dy / np.cosh(x) ** 2


def hand_written():
    if BACKEND == "jax":
        import jax

        def call(function, *args):
            shape = jax.ShapeDtypeStruct(args[0].shape, args[0].dtype)
            return jax.pure_callback(lambda *xs: function(*map(np.asarray, xs)), shape, *args)

        native = jax.custom_vjp(lambda x: call(forward, x))
        native.defvjp(lambda x: (call(forward, x), x), lambda x, dy: (call(backward, dy, x),))
        return native
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def call(function, *args):
            return tf.ensure_shape(tf.numpy_function(function, args, tf.float32), args[-1].shape)

        return tf.custom_gradient(lambda x: (call(forward, x), lambda dy: call(backward, dy, x)))
    import torch

    class Native(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(forward(x.numpy(force=True))).to(x.device)

        @staticmethod
        def backward(ctx, dy):
            arrays = (each.numpy(force=True) for each in (dy, *ctx.saved_tensors))
            return torch.from_numpy(backward(*arrays)).to(dy.device)

    return Native.apply


def step_with(activation, optimizer="sgd", guarded=False):
    hidden = keras.layers.Dense(512, lambda x: activation(x))
    model = keras.Sequential([keras.Input((784,)), hidden, keras.layers.Dense(10)])
    model.compile(optimizer, "mse")
    if not guarded:  # The step as Keras makes it, without the guard that keeps the weights.
        model.make_train_function = lambda: keras.Model.make_train_function.__wrapped__(model)
    x = np.random.default_rng(0).normal(size=(128, 784)).astype("float32")
    return training_steps(model, x, x[:, :10])


def slow_calls(workers):
    slow = mg.host_op("()->()", workers=workers)(lambda x: time.sleep(0.02) or x)
    return lambda: ops.convert_to_numpy(slow(ops.ones(64)))


def main():
    seconds = race({1: slow_calls(1), 16: slow_calls(16)}, seconds=0, rounds=3)
    report("host op, 20 ms calls: speed-up from 16 workers", seconds[1], seconds[16], at_least=10)

    ours = mg.host_op("(n)->(n)", vectorized=True)(forward)
    ours.backward(backward)
    seconds = race({"ours": step_with(ours), "native": step_with(hand_written())})
    report("vectorized host op, step / engine's callback", *seconds.values(), at_most=1.1)
    for optimizer in ("sgd", "adam"):
        seconds = race({guarded: step_with(ours, optimizer, guarded) for guarded in (True, False)})
        report(f"that step with {optimizer}, keeping the weights / not", *seconds.values())
    seconds = race({guarded: step_with(ops.tanh, "adam", guarded) for guarded in (True, False)})
    report("step without a host op, keeping the weights / not", *seconds.values(), at_most=1.02)

    saves = mg.host_op("(n)->(n)")(lambda x: mg.save(x, megabyte=bytearray(b"x" * 2**20)))
    saves.backward(lambda dy, megabyte: dy)
    growth = memory_growth(keras.Sequential([keras.Input((1,)), mg.OpLayer(saves)]))
    print(f"{BACKEND:<11}host op saving 1 MB a batch: {growth:+.1f} MB over 9,000 batches")


if __name__ == "__main__":
    main()
