"""Training runs that must not depend on the number of replicas. As a script, it runs them on two."""

import json
import sys
import warnings
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
from keras import ops
from replica_steps import LOOP_CASES, STEP_CASES, WHOLE_BATCH_STEP_CASES
from sample_host_ops import host
from sample_layers import Affine, Total
from sample_ops import declare, dense_layer
from sample_optimizers import Adam, HostMomentum, Momentum
from support import BACKEND
from two_replicas import split_the_cpu, two_replicas

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = np.sin(X[:, :1]) + X[:, 1:2]


class Peak(mg.StatefulLayer):
    """Mixes rows by a maximum and a mean, with a stateful layer inside it."""

    def __init__(self):
        super().__init__()
        self.inner = Total(streams=8)

    def build(self, input_shape):
        self.inner.build(input_shape)

    def initial_state(self, input_shape):
        return {"peak": ops.ones(input_shape[1:]), "rows": 0}

    def step(self, state, x):
        peak = ops.maximum(0.9 * state["peak"], ops.max(x, axis=0))
        y = (x + 0.1 * self.inner(x) - ops.mean(x, axis=0)) / peak
        return y, {"peak": peak, "rows": state["rows"] + ops.shape(x)[0]}


class CountsKept(mg.StatefulLayer):
    def initial_state(self, input_shape):
        return 0.0

    def step(self, state, x, mask):
        return x + state, state + 0.01 * ops.sum(ops.cast(mask, "float32"))


class Leaky(Total):
    def __init__(self):
        super().__init__()
        self.dense, self.drop = dense_layer(1, "tanh"), mg.random.Dropout(0.25, seed=2)

    def step(self, state, x):
        return super().step(0.5 * state, self.drop(self.dense(x)))


class Scaled(mg.StatefulLayer):
    def initial_state(self, input_shape):
        return 0

    def step(self, state, x):
        return x[0] * ops.sum(x[1]), state + 1


class WithTable(keras.Layer):
    """The table is as long as a replica's batch, by chance."""

    def __init__(self):
        super().__init__()
        self.scaled = Scaled()

    def call(self, x):
        return self.scaled([x, ops.ones(4) / 4])


class Polyak(mg.FlatOptimizer):
    def step(self, state, x, g, loss):
        return x - 0.25 * loss / ops.sum(g * g) * g, state


class Noisy(mg.FlatOptimizer):
    host = True

    def step(self, state, x, g):
        return x + np.random.default_rng().normal(size=x.shape), state


class Unseeded(Affine):
    def step(self, state, x):
        return self.w * x, state + keras.random.normal(
            (), seed=np.random.default_rng().integers(9**9).item()
        )


def model_with(*layers, optimizer=None, loss="mse", **kwargs):
    model = keras.Sequential([keras.Input((3,)), dense_layer(4, "tanh"), *layers, dense_layer(1)])
    random = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape).astype("float32"))
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **kwargs)
    return model


def fitted(*layers, batch_size=8, epochs=2, **kwargs):
    def run(replica):
        model = model_with(*[make() for make in layers], **{k: v() for k, v in kwargs.items()})
        replica.fit(model, X, Y, batch_size, epochs=epochs)
        return model

    return run


def portably(case):
    def run(replica):
        with warnings.catch_warnings(action="ignore"), mg.portable():  # Earlier models may live on.
            return case(replica)

    return run


def peek(model):
    with mg.preserve_states(model):
        model(X[:4])


def full_batch(*layers, optimizer=mg.optimizers.LBFGS, loss="mse", batch_size=None):
    def run(replica):
        model = model_with(*[make() for make in layers], optimizer=optimizer(), loss=loss)
        x, y, weights = (replica.own(each, batch_size or 24) for each in (X, Y, abs(X[:, 0])))
        size = batch_size and batch_size // replica.processes
        options = {"batch_size": size, "max_iterations": 3, "verbose": 0}
        # A direct call involves no other process.
        look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: replica.rank or peek(model))
        mg.fit_full_batch(model, x, y, sample_weight=weights, callbacks=[look], **options)
        return model

    return run


def layer_of(op):
    return lambda: mg.OpLayer(op)


def regularized():
    return keras.layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1))


def clipped_loss(y, p):
    return (y - mg.ops.clip_gradient(p, norm=0.1))[:, 0] ** 2


def masked():
    shape = keras.layers.Reshape((4, 1)), keras.layers.ReLU(), keras.layers.Masking()
    return keras.Sequential([*shape, CountsKept(), keras.layers.Flatten()])


def through_time():
    """Masked sequences, through a state that is kept and then through one that is not."""
    shape = keras.layers.Reshape((4, 1)), keras.layers.ReLU(), keras.layers.Masking()
    kept = mg.Recurrent(Affine(start=1.0, streams=10))
    return keras.Sequential([*shape, kept, mg.Recurrent(Leaky(), return_sequences=False)])


def compressed():
    dense = keras.layers.Dense(4, kernel_initializer=mg.random.Initializer(seed=0))
    dense.build((None, 4))
    weights = {dense: mg.parametrizations.Prune(0.5, steps=3)}
    outputs = {dense: mg.parametrizations.Quantize(4)}
    return mg.rewrite(dense, weights=weights, outputs=outputs)


def sam():
    return mg.optimizers.SAM(keras.optimizers.SGD(0.1, global_clipnorm=0.5), rho=0.5)


def sophia():
    return mg.optimizers.Sophia(0.05, gamma=50, epsilon=0.05, update_interval=2)


def no_weight_gradient():
    op = declare(lambda x, w: x + w, lambda dy: (dy, None))
    return mg.OpLayer(op, {"w": mg.Weight((4,))})


def shared_host_weight():
    op = host("(n),(n)->(n)", lambda x, w: np.sin(x * w), lambda dy, x, w: (2 * dy * w, dy * x))
    return mg.OpLayer(op, {"w": mg.Weight((4,))})


CASES = {
    "ops": fitted(layer_of(mg.ops.clip_gradient.with_options(value=0.05)), no_weight_gradient),
    "an op in the loss": fitted(
        loss=lambda: lambda y, p: (y - mg.ops.clip_gradient(p, value=0.05))[:, 0] ** 2
    ),
    "host ops": fitted(shared_host_weight),
    "state": fitted(Peak, lambda: Affine(start=1.0, streams=10), masked),
    "a view": fitted(compressed),
    "state through time": fitted(through_time, batch_size=6),
    "dropout": fitted(
        lambda: keras.layers.Dense(5), lambda: mg.random.Dropout(0.5, seed=1), batch_size=6
    ),
    "Keras's draws under portable": portably(
        fitted(
            lambda: keras.layers.Dense(6),
            lambda: keras.layers.Dropout(0.5),
            lambda: keras.layers.GaussianNoise(0.5),
            lambda: keras.layers.Reshape((2, 3)),
            lambda: keras.layers.SpatialDropout1D(0.3),
            lambda: keras.layers.GRU(2, dropout=0.3),
        )
    ),
    "clipping and decay": fitted(
        optimizer=lambda: Adam(0.05, global_clipnorm=0.5, weight_decay=0.1)
    ),
    "accumulation and averaging": fitted(
        optimizer=lambda: HostMomentum(gradient_accumulation_steps=2, use_ema=True, clipvalue=0.2),
    ),
    "loss scaling": fitted(optimizer=lambda: keras.optimizers.LossScaleOptimizer(Momentum())),
    "a step that reads the loss": fitted(regularized, Peak, optimizer=Polyak),
    "SAM": fitted(
        regularized, Peak, lambda: mg.random.Dropout(0.5, seed=1), optimizer=sam, epochs=1
    ),
    "SOAP": fitted(optimizer=lambda: mg.optimizers.SOAP(0.02, epsilon=0.01), epochs=1),
    "Sophia on the full batch": full_batch(optimizer=sophia),
    "L-BFGS in fit": fitted(regularized, optimizer=mg.optimizers.LBFGS, batch_size=24, epochs=6),
    "L-BFGS on the full batch": full_batch(regularized, lambda: Affine(start=1.0, streams=24)),
    "chunks with a summed loss": full_batch(
        regularized, loss=keras.losses.MeanSquaredError("sum"), batch_size=12
    ),
    "a weighted mean by a stock optimizer": full_batch(
        optimizer=lambda: keras.optimizers.SGD(0.1, 0.5),
        loss=keras.losses.MeanSquaredError("mean_with_sample_weight"),
    ),
}
# Right on JAX, where a step sees the whole batch.
WHOLE_BATCH_CASES = {
    "clipping by norm": fitted(layer_of(mg.ops.clip_gradient.with_options(norm=0.1))),
    "clipping by norm in the loss": fitted(loss=lambda: clipped_loss),
    "clipping by norm in a full-batch loss": full_batch(loss=clipped_loss),
    "an input without rows": fitted(WithTable),
    "a learned step": fitted(
        lambda: mg.OpLayer(mg.ops.learned_step_quantize, {"step": mg.Weight((), "ones")})
    ),
    "batch normalization": full_batch(keras.layers.BatchNormalization),
    "Sophia in fit": fitted(optimizer=sophia, epochs=1),
    "SAM with a loss scale": fitted(
        optimizer=lambda: keras.optimizers.LossScaleOptimizer(sam()), epochs=1
    ),
    "SAM on a summed loss": fitted(
        optimizer=sam, loss=lambda: keras.losses.MeanSquaredError("sum"), epochs=1
    ),
    "a loss that mixes rows": full_batch(loss=lambda y, p: ops.mean(y - p) ** 2 + 0 * y[:, 0]),
}
RANDOM_CASES = {
    "a random optimizer": fitted(optimizer=Noisy),
    "a random state": fitted(lambda: Unseeded(start=0.0, streams=8)),
}


def model_parallel(replica):
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:0", "cpu:1"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*wide/w"] = (None, "model")
    with keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False).scope():
        model = sharded_case(replica)
    assert not model.get_layer("wide").weights[0].value.is_fully_replicated
    return model


summed_case = fitted(
    optimizer=lambda: Momentum(0.01), loss=lambda: keras.losses.MeanSquaredError("sum")
)
sharded_case = fitted(lambda: dense_layer(6, "relu", name="wide"), optimizer=Momentum)


CASES |= STEP_CASES
WHOLE_BATCH_CASES |= WHOLE_BATCH_STEP_CASES


def copies(model):
    """All that each replica in this process holds of the model, as one row."""
    parts = []
    for weight in model.weights:
        if BACKEND == "jax" and weight.value.is_fully_replicated:
            values = [shard.data for shard in weight.value.addressable_shards]
        else:
            values = (
                weight.value.values if hasattr(weight.value, "distribute_strategy") else [weight]
            )
        parts.append([ops.convert_to_numpy(value).ravel() for value in values])
    count = max(map(len, parts))
    return [np.concatenate([each[i % len(each)] for each in parts]).tolist() for i in range(count)]


def main():
    split_the_cpu()
    cases = CASES | LOOP_CASES | WHOLE_BATCH_CASES | RANDOM_CASES | {"a summed loss": summed_case}
    # Keras has no `ModelParallel` on TensorFlow, so there the same model is mirrored.
    cases["sharded weights"] = sharded_case if BACKEND == "tensorflow" else model_parallel
    outcomes = {}
    with two_replicas() as replica:
        for name in sys.argv[2:] or cases:
            try:
                outcomes[name] = copies(cases[name](replica))
            except Exception as error:
                outcomes[name] = f"{type(error).__name__}: {error}"
        Path(sys.argv[1], f"{replica.rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
