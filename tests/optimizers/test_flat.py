import itertools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_optimizers import Adam, HostMomentum, Momentum, register
from support import BACKEND, close, numpy, reloaded, tensor
from sweeps import sweep_on

QUIET = {"verbose": 0, "shuffle": False}
IDS = np.array([[0, 0, 2], [1, 0, 1], [2, 2, 2], [0, 1, 0]] * 2)
START = np.array([1.0, 2, 3, 0.5, 7])  # The table, a gain, and an unused weight.


class Lookup(keras.Model):
    def __init__(self):
        super().__init__()
        constant = keras.initializers.Constant
        self.table = self.add_weight((3, 1), constant(START[:3, None]), name="table")
        self.gain = self.add_weight((), constant(START[3]), name="gain")
        self.unused = self.add_weight((1,), constant(START[4]), name="unused")
        self.frozen = self.add_weight((), constant(2.0), trainable=False)

    def call(self, ids):
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return self.frozen * self.gain * tf.gather(self.table.value, ids)  # A sparse gradient.
        return self.frozen * self.gain * ops.take(self.table, ids, axis=0)

    def flat(self):
        return np.concatenate([numpy(weight).ravel() for weight in self.trainable_weights])


def sum_of_squares(_, y):
    return ops.sum(ops.square(y), axis=(1, 2))


def reference(kind, clipvalue=None, clipnorm=None, global_clipnorm=None, weight_decay=0, **more):
    x, m, v, average = START.copy(), 0, 0, None
    for t, ids in enumerate(IDS.reshape(-1, more.get("gradient_accumulation_steps", 1), 3), 1):
        counts = np.bincount(ids.ravel(), minlength=3) / len(ids)
        g = np.r_[8 * x[3] ** 2 * counts * x[:3], 8 * x[3] * counts @ x[:3] ** 2, 0]
        if clipvalue:
            g = g.clip(-clipvalue, clipvalue)
        for part in (g[:3], g[3:4]) if clipnorm else (g,) if global_clipnorm else ():
            part /= max(1, np.linalg.norm(part) / (clipnorm or global_clipnorm))
        rate = 0.01 * 0.5 ** (t - 1) if "learning_rate" in more else 0.01
        x = x - rate * weight_decay * x * [1, 1, 1, 0, 1]
        if kind is Adam:
            m, v = 0.75 * m + 0.25 * g, 0.875 * v + 0.125 * g * g
            x = x - rate * m / (1 - 0.75**t) / (np.sqrt(v / (1 - 0.875**t)) + 2**-10)
        else:
            m = 0.9 * m - rate * g
            x = x + m
        average = x if average is None else 0.99 * average + 0.01 * x
    return average if more.get("use_ema") else x


FEATURES = [
    {},
    {"clipvalue": 3.0, "weight_decay": 0.5},
    {"clipnorm": 3.0, "gradient_accumulation_steps": 2, "weight_decay": 0.5},
    {"global_clipnorm": 3.0, "use_ema": True, "loss_scale_factor": 64.0},
    {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)},
]


def train(kind, features, **compile_kwargs):
    optimizer = kind(**{"learning_rate": 0.01, **features})
    optimizer.exclude_from_weight_decay(var_names=["gain"])
    model = Lookup()
    model.compile(optimizer, sum_of_squares, **compile_kwargs)
    model.fit(IDS, np.zeros((8, 3, 1)), batch_size=1, **QUIET)
    close(model.flat(), reference(kind, **features), 1e-5)
    close(model.frozen, 2)


@pytest.mark.parametrize(
    ("kind", "features"),
    # Adam names `iteration`, which only accumulation sets apart from the count of batches.
    [*itertools.product([Momentum, HostMomentum], FEATURES), (Adam, FEATURES[2])],
)
@sweep_on("tensorflow", "*-features1", "*-features3", "*-features6", "*-features8")
def test_flat_optimizers_match_numpy(kind, features):
    train(kind, features)


@pytest.mark.slow
def test_compiled_with_several_steps_at_once():
    train(Adam, FEATURES[1], jit_compile=True, steps_per_execution=2)
    train(HostMomentum, {}, steps_per_execution=4)


@pytest.mark.slow
def test_a_host_step_under_xla_runs_or_is_refused():
    if BACKEND == "tensorflow":
        with pytest.raises(NotImplementedError, match=r"HostMomentum.*jit_compile=False"):
            train(HostMomentum, {}, jit_compile=True)
    else:
        train(HostMomentum, {}, jit_compile=True)


class Spy(mg.FlatOptimizer):
    host = True

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.log = lambda entry, entries=[]: entries.append(entry) or entries

    def step(self, state, x, g, loss, iteration):
        assert type(x) is type(g) is np.ndarray
        np.testing.assert_array_equal(self.flatten(self.unflatten(g)), g)
        self.log((iteration, loss, self.unflatten(g)[0].ravel().tolist()))
        return x, state


@pytest.mark.parametrize(
    ("steps", "seen"),
    [(None, [(0, 11, [4, 0, 6]), (1, 9, [2, 8, 0])]), (2, [(0, 10, [3, 4, 3])])],
)
def test_a_step_sees_the_dense_gradient_and_the_loss(steps, seen):
    model = Lookup()
    model.compile(spy := Spy(gradient_accumulation_steps=steps), sum_of_squares)
    model.fit(IDS[:2], np.zeros((2, 3, 1)), batch_size=1, **QUIET)
    assert spy.log(None)[:-1] == seen


def line(**kwargs):
    return keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, None, False, "ones", **kwargs)]
    )


ONES = np.ones((2, 1), "float32")


def test_constraints_and_dynamic_loss_scaling():
    keras.config.set_dtype_policy("mixed_float16")
    model = line(kernel_constraint="non_neg")
    model.compile(Momentum(0.25), "mse")
    model.fit(ONES, 0.75 * ONES, **QUIET)
    close(model.weights[0], [[0.875]])
    model.compile(Momentum(8.0), "mse")
    model.fit(ONES, 0.5 * ONES, **QUIET)
    close(model.weights[0], [[0]])
    model.compile(Spy(), "mse")
    with pytest.raises(ValueError, match="auto_scale_loss=False"):
        model.fit(ONES, 0 * ONES, **QUIET)


@pytest.mark.parametrize("kind", [Momentum, HostMomentum])
def test_weights_of_mixed_dtypes_keep_their_precision(kind, float64):
    weights = [keras.Variable([1.0], dtype=dtype) for dtype in ("bfloat16", "float32", "float64")]
    kind(0.5).apply([tensor([1], "bfloat16"), None, tensor([2.0**-39], "float64")], weights)
    assert [numpy(weight.value).item() for weight in weights] == [0.5, 1, 1 - 2.0**-40]


def test_stateless_apply():
    weight, optimizer = keras.Variable([1.0]), Momentum(0.5)
    optimizer.build([weight])
    with keras.StatelessScope() as scope:
        optimizer.apply([tensor([1])], [weight])
    close(scope.get_current_value(weight), [0.5])
    close(weight, [1])


@register
class Fixed(Momentum):
    def __init__(self, betas, *, shape=ops.tanh):
        super().__init__(0.25, betas[0], clipvalue=5.0)
        self.betas, self.shape = betas, shape


@pytest.mark.parametrize(
    "make", [lambda: HostMomentum(0.25, 0.5, clipvalue=5.0), lambda: Fixed((0.5, 1))]
)
def test_arguments_and_state_are_saved(make, tmp_path):
    model = line()
    model.compile(make(), "mse")
    model.fit(ONES, 0 * ONES, **QUIET)
    model = reloaded(model, tmp_path)
    model.fit(ONES, 0 * ONES, **QUIET)
    close(model.weights[0], [[0]])  # 1 - 0.5, then -0.25 - 0.25.
    assert model.optimizer.clipvalue == 5
    assert getattr(model.optimizer, "betas", (0.5, 1)) == (0.5, 1)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x: (x[None], s), r"as the new `x`, which must have shape \(1,\)"),
        (lambda s, x: (x, {"v": s["v"][None]}), r"new state\['v'\] of shape \(1, 1\)"),
        (lambda s, x: (x, {}), "structure is fixed"),
        (lambda s, x: x, "Return the pair"),
    ],
)
def test_a_bad_step_changes_no_weight(step, message, host):
    bad = type("Bad", (Momentum,), {"host": host, "step": lambda self, s, x, g: step(s, x)})
    model = line()
    model.set_weights([np.array([[3.0]])])
    model.compile(bad(weight_decay=0.5), "mse")
    with pytest.raises((TypeError, ValueError), match=f"optimizer Bad.*{message}"):
        model.fit(ONES, ONES, epochs=3, **QUIET)
    close(model.weights[0], [[3]])


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="must define `step"):
        mg.FlatOptimizer()
    with pytest.raises(TypeError, match=r"asks for 'lr'.*learning_rate, iteration, loss"):
        type("Bad", (Momentum,), {"step": lambda self, s, x, g, lr: 0})()
    with pytest.raises(TypeError, match="'learning_rate' in the place that gets `g`"):
        type("Bad", (Momentum,), {"step": lambda self, s, x, learning_rate, value_and_grad: 0})()
    with pytest.raises(ValueError, match="no trainable weights"):
        Momentum().build([])
    optimizer, weights = Momentum(), [keras.Variable(1.0), keras.Variable(2.0)]
    optimizer.apply([tensor(0), tensor(1)], weights)
    optimizer.apply([tensor(0), tensor(10)], weights[::-1])
    close([float(weight) for weight in weights], [0, 1.81])
    with pytest.raises(ValueError, match="built for other weights"):
        optimizer.apply([tensor(1)], weights[:1])
    with pytest.raises(ValueError, match=r"can't unflatten shape \(3,\)"):
        optimizer.unflatten(np.ones(3))


def test_state_starts_from_weights_that_fit_builds_or_is_refused():
    def train(optimizer):
        model = keras.Sequential([keras.layers.Dense(1, None, False, "ones")])
        model.compile(optimizer, "mse")
        model.fit(ONES, 0 * ONES, **QUIET)
        return model.weights[0]

    close(train(Momentum(0.25)), [[0.5]])
    anchored = type("Anchored", (Momentum,), {"initial_state": lambda self, x: {"v": x}})(0.25)
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match="Build the model before `fit`"):
            train(anchored)
    else:
        close(train(anchored), [[1.4]])
