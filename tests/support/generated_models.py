"""Small models that mix multigrad's features with Keras's, each drawn from a seed."""

import dataclasses
import functools
import importlib
import itertools

import multigrad as mg
import keras
import numpy as np
from foreign_cases import library
from keras import callbacks, layers, ops
from multigrad.startup import installed_engines
from sample_ops import dense, softplus
from sample_optimizers import HostMomentum, Momentum
from support import BACKEND

register = keras.saving.register_keras_serializable("generated")
ROWS, STEPS, WIDTH = 4, 3, 2  # The same in all models, so that engines can reuse what they compile.
countdown = []  # The host op fails at the call that finds a 0 at its end.


class Planted(Exception):
    pass


@mg.host_op("(n)->(n)", vectorized=True)
def sine(x):
    if countdown and not countdown.pop():
        raise Planted
    return np.sin(x)


@sine.backward
def sine_backward(dy, x):
    return dy * np.cos(x)


@sine.jvp
def sine_jvp(dx, x):
    return dx * np.cos(x)


@mg.host_op("()->()", vectorized=True, gradient=mg.SPSA(step=0.01))
def sampled_sine(x):
    """With one value in a row, SPSA's estimate is a central difference."""
    return np.sin(x)


@register
def torch_block():
    import torch.utils.checkpoint

    linear = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    linear.weight.data = torch.linspace(-0.5, 0.8, WIDTH * WIDTH).reshape(WIDTH, WIDTH)

    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    linear.weight.register_hook(lambda gradient: gradient * 1)
    return Checkpointed(linear, torch.nn.Tanh())


@functools.cache
def foreign_sine():
    """In the code of another engine, if one is installed."""
    engine = next((each for each in installed_engines() if each not in (BACKEND, "mlx")), BACKEND)
    return mg.foreign_op(engine, name="generated.foreign")(lambda x: library(engine).sin(x))


@mg.op
def squashed(x):
    return ops.tanh(x)


@squashed.backward
def squashed_backward(dy, output):
    return dy * (1 - output * output)


@squashed.kernel(BACKEND)
def native_squashed(x):
    return library(BACKEND).tanh(x)


@register
class Leaky(mg.StatefulLayer):
    """Its sublayer averages over time, so it needs the mask."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pool, self.supports_masking = layers.GlobalAveragePooling1D(keepdims=True), True

    def initial_state(self, input_shape):
        return ops.zeros((1, WIDTH))

    def step(self, state, x):
        mean = self.pool(x)
        return x + mean + state, (state + mean) / 2


@register
class Offset(mg.StatefulLayer):
    """Its state is learned: it belongs to no stream, and only training moves it."""

    def initial_state(self, input_shape):
        return ops.ones(WIDTH) / 4

    def step(self, state, x):
        return x - state, (state + ops.mean(ops.stop_gradient(x), (0, 1))) / 2


@register
class Cell(mg.StatefulLayer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(
            WIDTH, softplus, kernel_initializer=keras.initializers.Constant(0.3)
        )

    def initial_state(self, input_shape):
        return ops.zeros(WIDTH)

    def step(self, state, x):
        state = self.dense(state) / 2 + x
        return state, state


@register
class Around(keras.Layer):
    """Calls a layer in one of the ways that Keras users do."""

    def __init__(self, layer, how, **kwargs):
        super().__init__(**kwargs)
        self.layer, self.how, self.supports_masking = layer, how, True

    def build(self, shape):
        if not self.layer.built:
            self.layer.build(shape)

    def call(self, x, training=False):
        if self.how == "in inference":
            return self.layer(x, training=False)
        if self.how == "remat":
            # Keras's remat drops a mask on some backends. The product drops it on all.
            return keras.remat(lambda x: self.layer(x, training=training))(x * 1)
        if self.how == "checkpointed":
            return mg.checkpoint(self.layer)(x, training=training)
        if self.how == "scanned":
            first = self.layer(x, training=training)
            step = lambda y, _: (ops.cast(self.layer(y, training=training), y.dtype), None)  # noqa: E731
            return mg.scan(step, first, length=2)[0]
        if self.how == "in a jvp":
            y, dy = mg.jvp(lambda x: self.layer(x, training=training), (x,), (ops.ones_like(x),))
            return y + dy / 4
        if self.how == "mapped":
            return mg.vmap(lambda rows: self.layer(rows, training=training))(ops.stack([x, -x]))[0]
        slope = mg.grad(lambda x: ops.sin(self.layer(x, training=training)))
        return x + (slope(x) if self.how == "in a gradient" else mg.grad(slope)(x) / 4)

    def get_config(self):
        return super().get_config() | {
            "layer": keras.saving.serialize_keras_object(self.layer),
            "how": self.how,
        }

    @classmethod
    def from_config(cls, config):
        return cls(**config | {"layer": keras.saving.deserialize_keras_object(config["layer"])})


@register
class Compiled(layers.Dense):
    """Its engine has compiled it. JAX's and MLX's compilers take weights only as arguments."""

    def call(self, x):
        if "compiled" not in vars(self):
            vars(self)["compiled"] = self.compiled_by_the_engine()
        return self.compiled(x, *[self.kernel.value] * (BACKEND != "tensorflow"))

    def compiled_by_the_engine(self):
        engine, tanh = importlib.import_module(BACKEND), library(BACKEND).tanh
        if BACKEND == "tensorflow":
            return engine.function(lambda x: tanh(ops.matmul(x, self.kernel)))
        if BACKEND == "jax":
            return engine.jit(lambda x, w: tanh(x @ w))
        if BACKEND == "mlx":
            return engine.core.compile(lambda x, w: tanh(x @ w))
        return engine.compile(lambda x, w: tanh(x @ w), backend="eager")


def op_layer(op, weights=None):
    layer = mg.OpLayer(op, weights)
    layer.supports_masking = True
    return layer


@register
class Equilibrium(keras.Layer):
    def __init__(self, solver, **kwargs):
        super().__init__(**kwargs)
        self.solver, self.supports_masking = solver, True
        self.inner = layers.Dense(WIDTH, kernel_initializer=keras.initializers.Constant(0.4))

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        def contraction(z, x):
            return 0.4 * ops.tanh(self.inner(z)) + ops.cast(x, self.compute_dtype)

        if self.solver == "newton":
            return mg.ops.root(x, (x,), fn=lambda z, x: ops.subtract(contraction(z, x), z))
        return mg.ops.fixed_point(ops.zeros_like(x), (x,), fn=contraction, solver=self.solver)


def dense_op(start):
    weights = {"w": mg.Weight((WIDTH, WIDTH), start), "b": mg.Weight((WIDTH,), start)}
    return mg.OpLayer(dense.with_options(activation="tanh"), weights)


def pretrained_norm(_):
    constant = keras.initializers.Constant
    return layers.BatchNormalization(
        momentum=0.5,
        epsilon=0.1,
        moving_mean_initializer=constant(0.5),
        moving_variance_initializer=constant(2.0),
    )


LAYERS = {
    "dense": lambda start: layers.Dense(WIDTH, "tanh", kernel_initializer=start),
    "op": lambda start: op_layer(softplus),
    "fixed point": lambda start: Equilibrium("iterate"),
    "anderson": lambda start: Equilibrium("anderson"),
    "root": lambda start: Equilibrium("newton"),
    "bounded": lambda start: layers.Dense(
        WIDTH, kernel_initializer=start, bias_constraint=mg.Bounds(0, 0.01)
    ),
    "host op": lambda start: op_layer(sine),
    "foreign": lambda start: op_layer(foreign_sine()),
    "spsa": lambda start: op_layer(sampled_sine),
    "torch layer": lambda start: mg.TorchLayer(torch_block, seed=0),
    "learned state": lambda start: Offset(update="training", resettable=False),
    "kernel": lambda start: op_layer(squashed),
    "state": lambda start: Leaky(streams=ROWS),
    "recurrent": lambda start: mg.Recurrent(Cell(streams=ROWS)),
    "recurrent from zero": lambda start: mg.Recurrent(Cell()),
    "recurrent in chunks": lambda start: mg.Recurrent(Cell(), checkpoint=2),
    "dropout": lambda start: (
        mg.random.Dropout(0.25, seed=start.seed)
        if isinstance(start, mg.random.Initializer)
        else layers.Dropout(0.25)
    ),
    "norm": pretrained_norm,
    "layer norm": lambda start: layers.LayerNormalization(epsilon=0.5),
    "compiled": lambda start: Compiled(WIDTH, use_bias=False, kernel_initializer=start),
    "rnn": lambda start: layers.SimpleRNN(
        WIDTH,
        softplus,
        return_sequences=True,
        kernel_initializer=start,
        recurrent_initializer=start,
    ),
    "time distributed": lambda start: layers.TimeDistributed(dense_op(start)),
}
USES = [*["once"] * 4, "twice", "in inference", "remat", "in a gradient", "in a jvp", "mapped"]
USES += ["checkpointed", "scanned", "in a second derivative"]
# Each rewrites all the blocks. The first layer is dense, with a tanh, so each key matches something.
VIEWS = {
    "weight norm": lambda: {"weights": {"*/kernel": mg.parametrizations.WeightNorm()}},
    "pruned": lambda: {"weights": {"*/kernel": mg.parametrizations.Prune(0.25, steps=2)}},
    "outputs": lambda: {"outputs": {layers.Dense: squashed}, "weights": {layers.Dense: ops.sin}},
    "learned outputs": lambda: {"outputs": {layers.Dense: layers.LayerNormalization(epsilon=0.5)}},
    "activations": lambda: {"activations": {"tanh": softplus}},
}
OPTIMIZERS = {
    "sgd": lambda **ema: keras.optimizers.SGD(0.05, momentum=0.5, **ema),
    "flat": lambda **ema: Momentum(0.05, momentum=0.5, global_clipnorm=1.0, **ema),
    "host": lambda **ema: HostMomentum(0.05, momentum=0.5, **ema),
    "wrapped": lambda **ema: keras.optimizers.LossScaleOptimizer(
        Momentum(0.05, **ema), initial_scale=8.0
    ),
    "accumulating": lambda **ema: Momentum(0.05, gradient_accumulation_steps=2, **ema),
    "lbfgs": mg.optimizers.LBFGS,
    "marquardt": mg.optimizers.LevenbergMarquardt,
    # With a small epsilon, rounding would decide the step of a weight whose gradient is zero.
    "sam": lambda **ema: mg.optimizers.SAM(keras.optimizers.SGD(0.05, momentum=0.5, **ema)),
    "sophia": lambda **ema: mg.optimizers.Sophia(0.05, gamma=20, epsilon=0.05, **ema),
    "soap": lambda **ema: mg.optimizers.SOAP(0.05, epsilon=0.05, **ema),
}
# Each gets a folder. Those that compare losses have a margin, so that rounding decides nothing.
CALLBACKS = {
    "none": lambda _: callbacks.TerminateOnNaN(),
    "early stopping": lambda _: callbacks.EarlyStopping(min_delta=1e3, restore_best_weights=True),
    "checkpoint": lambda folder: callbacks.ModelCheckpoint(f"{folder}/model.keras"),
    "backup": lambda folder: callbacks.BackupAndRestore(f"{folder}/backup"),
    "log": lambda folder: callbacks.CSVLogger(f"{folder}/log.csv"),
    "schedule": lambda _: callbacks.LearningRateScheduler(lambda epoch, _: 0.05 / (1 + epoch)),
    "plateau": lambda _: callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=1e3),
    "swap": lambda _: callbacks.SwapEMAWeights(),
}


@register
class OwnStep(mg.Model):
    """Keras's step, written out. With a `second` optimizer, each gets half of the weights, backwards."""

    second = None

    def train_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)

        if isinstance(self.optimizer, (mg.optimizers.SAM, mg.optimizers.Sophia)):
            loss_function = lambda: self.compute_loss(x, y, self(x, training=True))  # noqa: E731
            return {"loss": self.optimizer.minimize(loss_function, self)}

        def scaled_loss():
            loss = self.compute_loss(x, y, self(x, training=True))
            if self.second is not None:
                self.second.scale_loss(loss)  # Both have the same scale.
            return self.optimizer.scale_loss(loss), loss

        weights = self.trainable_weights
        gradients, loss = mg.grad(scaled_loss, has_aux=True, wrt=self)()
        if self.second is None:
            self.optimizer.apply(gradients, weights)
        else:
            self.optimizer.apply(gradients[::-2], weights[::-2])
            self.second.apply(gradients[-2::-2], weights[-2::-2])
        return {"loss": loss}


@dataclasses.dataclass
class Case:
    seed: int
    blocks: list
    masked: bool
    policy: str
    optimizer: str
    job: str
    own_step: bool
    split: bool
    ema: bool
    callback: str
    portable: bool
    view: str | None

    @classmethod
    def drawn(cls, seed, jobs):
        random = np.random.default_rng(seed)

        def pick(choices):
            return list(choices)[random.integers(len(choices))]

        job = pick(jobs)
        blocks = [(pick(LAYERS), pick(USES)) for _ in range(random.integers(2, 4))]
        # Keras itself can't update batch statistics inside remat: see docs/backends.md.
        blocks = [("norm", "once") if block == ("norm", "remat") else block for block in blocks]
        # On top of a derivative in a layer, curvature takes minutes to compile. And on torch, Keras's
        # remat ignores the weights of a `stateless_call`: see docs/backends.md.
        if job == "curvature":
            plain = ("in a", "remat")
            blocks = [(name, "once" if use.startswith(plain) else use) for name, use in blocks]
        if job == "failure":
            blocks.append(("host op", "once"))
        is_driven = job in ("fit_full_batch", "minimize")
        optimizer = pick(
            ["lbfgs", "lbfgs", "sgd", "wrapped"] if is_driven else list(OPTIMIZERS)[:5]
        )
        if job == "fit_full_batch" and all(use != USES[-1] for _, use in blocks):
            optimizer = pick([optimizer, "marquardt"])
        policy = pick(["float32"] * 4 + ["mixed_bfloat16", "mixed_float16"])
        if (job, policy) == ("saving", "mixed_float16"):  # Keras forgets `auto_scale_loss=False`.
            optimizer = "wrapped"
        masked = pick([False, True])
        own_step = job == "callback" or pick([False, not is_driven])
        split, ema = pick([False, own_step]), pick([False, own_step])
        callback = pick(CALLBACKS) if job == "callback" else "none"
        ema = ema or callback == "swap"
        if portable := pick([False, False, True]):  # It has Keras's own initializer and dropout.
            blocks += [("dropout", "once")] * (job in ("fit", "callback", "saving", "failure"))
        choices = own_step, split, ema, callback, portable, pick([None] * 7 + list(VIEWS))
        if not split and (job, policy) != ("saving", "mixed_float16"):
            is_nested = any(use.startswith("in a") for _, use in blocks)  # Slow, as for curvature.
            optimizer = pick([optimizer] * 5 + ["sam", "soap", "sam" if is_nested else "sophia"])
        return cls(seed, blocks, masked, policy, optimizer, job, *choices)

    def has(self, name):
        return any(layer == name for layer, _ in self.blocks)

    def has_true_gradient(self):
        """State stops the gradient on its way from one call to the next, and pruning jumps."""
        repeated = itertools.product(("state", "learned state", "recurrent"), ("twice", "scanned"))
        stops = set(repeated).intersection(self.blocks)
        return self.policy == "float32" and not stops and self.view != "pruned"

    def data(self):
        x, y = (
            np.random.default_rng(self.seed).normal(size=(2, ROWS, STEPS, WIDTH)).astype("float32")
        )
        if self.masked:
            x[::2, -1] = 0
        return x, y[:, 0]

    def model(self):
        keras.config.set_dtype_policy(self.policy)
        start = mg.random.Initializer(seed=keras.random.SeedGenerator(self.seed))
        if self.portable:
            keras.utils.set_random_seed(self.seed)
            start = keras.initializers.GlorotUniform(keras.random.SeedGenerator())
        x = inputs = keras.Input((STEPS, WIDTH))
        x = LAYERS["dense"](start)(layers.Masking()(x) if self.masked else x)
        for name, use in self.blocks:
            layer = LAYERS[name](start)
            if use in ("once", "twice"):
                x = layer(x) if use == "once" else layer(layer(x))
            else:
                x = Around(layer, use)(x)
        if self.view:
            view = mg.rewrite(keras.Model(inputs, x), **VIEWS[self.view]())
            x = view(inputs := keras.Input((STEPS, WIDTH)))
        model = (OwnStep if self.own_step else keras.Model)(
            inputs, layers.GlobalAveragePooling1D(dtype="float32")(x)
        )
        ema = {"use_ema": True, "ema_momentum": 0.5} if self.ema else {}
        model.compile(OPTIMIZERS[self.optimizer](**ema), "mse", auto_scale_loss=False)
        if self.split:
            model.second = OPTIMIZERS[self.optimizer](**ema)
        return model
