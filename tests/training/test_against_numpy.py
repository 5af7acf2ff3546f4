"""Four kinds of training that need a step of their own, each beside the same in NumPy.

Each network is y = h(w·x) with one weight. h is the identity, a stateful layer or a host op.
"""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_host_ops import host
from sample_layers import Counter
from sample_optimizers import Momentum
from support import close, numpy
from sweeps import sweep_on

X = np.float32([[1], [-0.5], [0.25], [2], [-1], [0.5]])
Y = np.sin(X)
BATCHES = [(np.float64(X[i : i + 2]), np.float64(Y[i : i + 2])) for i in (0, 2, 4)]
RATE = 0.125
halved_slope = host("(n)->(n)", lambda x: x, lambda dy: dy / 2, name="halved", vectorized=True)
SETTINGS = {
    "default": {},
    "eager": {"run_eagerly": True},
    "compiled": {"jit_compile": True, "steps_per_execution": 2},
    "flat optimizer": {},
    "stateful layer": {},
    "host op": {},
}


class Setting:
    """Makes the Keras parts, and the NumPy ones that do the same."""

    def __init__(self, name):
        self.name, self.velocity, self.rows = name, 0, 0
        self.slope = 0.5 if name == "host op" else 1

    def network(self, w):
        dense = keras.layers.Dense(1, None, False, keras.initializers.Constant(w))
        return keras.Sequential([keras.Input((1,)), dense])

    def layer(self):
        kinds = {"stateful layer": Counter, "host op": lambda: mg.OpLayer(halved_slope)}
        return keras.Sequential([keras.Input((1,)), kinds.get(self.name, keras.layers.Identity)()])

    def fit(self, model):
        kind = Momentum if self.name == "flat optimizer" else keras.optimizers.SGD
        model.compile(kind(RATE, momentum=0.5), **SETTINGS[self.name])
        return model.fit(X, Y, batch_size=2, shuffle=False, verbose=0).history

    def h(self, z):
        """The counter adds the number of rows that it has seen before."""
        shift, self.rows = self.rows, self.rows + len(z)
        return z + shift * (self.name == "stateful layer")

    def step(self, w, g):
        self.velocity = 0.5 * self.velocity - RATE * g
        return w + self.velocity


@pytest.fixture(params=SETTINGS)
def setting(request):
    return Setting(request.param)


def mse(a, b):
    return ops.mean(ops.square(a - b))


@pytest.mark.slow
@sweep_on("jax tensorflow", "eager", "flat optimizer", "stateful layer")
def test_sharpness_aware_minimization(setting):
    class Sharp(mg.Model):
        def __init__(self):
            super().__init__()
            self.net, self.h = setting.network(2.0), setting.layer()

        def train_step(self, data):
            gradient = mg.value_and_grad(lambda x, y: mse(self.h(self.net(x)), y), wrt=self.net)
            (w,), (loss, (g,)) = self.net.trainable_weights, gradient(*data)
            w.assign_add(shift := 0.25 * ops.sign(g))
            _, sharp = gradient(*data)
            w.assign_sub(shift)
            self.optimizer.apply(sharp, [w])
            return {"loss": loss}

    def gradient(w, x, y):
        return np.mean(2 * (setting.h(w * x) - y) * x) * setting.slope

    setting.fit(model := Sharp())
    w = 2.0
    for x, y in BATCHES:
        w = setting.step(w, gradient(w + 0.25 * np.sign(gradient(w, x, y)), x, y))
    close(model.net.weights[0], [[w]], 1e-5)


@pytest.mark.slow
@sweep_on("jax tensorflow", "default", "flat optimizer", "host op")
def test_second_order_meta_learning(setting):
    class Meta(mg.Model):
        def __init__(self):
            super().__init__()
            self.net, self.h = setting.network(2.0), setting.layer()
            self.pure, _ = mg.lift(self.net, X)

        def loss_after_adapting(self, x, y):
            (g,) = mg.grad(lambda: mse(self.net(x[:1]), y[:1]), wrt=self.net)()
            return mse(self.h(self.pure([self.net.weights[0] - 0.25 * g], x[1:])), y[1:])

        def train_step(self, data):
            loss, gradients = mg.value_and_grad(self.loss_after_adapting, wrt=self.net)(*data)
            self.optimizer.apply(gradients, self.net.trainable_weights)
            return {"loss": loss}

    setting.fit(model := Meta())
    w = 2.0
    for ((a,), (b,)), ((u,), (v,)) in BATCHES:
        adapted = w - 0.25 * 2 * (w * a - u) * a
        error = setting.h(np.array([adapted * b]))[0] - v
        w = setting.step(w, 2 * error * b * (1 - 0.5 * a * a) * setting.slope)
    close(model.net.weights[0], [[w]], 1e-5)


@pytest.mark.slow
@sweep_on("jax tensorflow", "eager", "stateful layer", "host op")
def test_distillation_from_a_moving_average(setting):
    class Distilling(mg.Model):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = setting.network(2.0), setting.network(-1.0)
            self.h, self.teacher.trainable = setting.layer(), False

        def train_step(self, data):
            x, y = data
            target = (y + self.teacher(x)) / 2
            loss, g = mg.value_and_grad(lambda: mse(self.h(self.student(x)), target), wrt=self)()
            self.optimizer.apply(g, self.trainable_weights)
            for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True):
                slow.assign(0.75 * slow + 0.25 * fast)
            return {"loss": loss}

    setting.fit(model := Distilling())
    w, slow = 2.0, -1.0
    for x, y in BATCHES:
        w = setting.step(
            w, np.mean(2 * (setting.h(w * x) - (y + slow * x) / 2) * x) * setting.slope
        )
        slow = 0.75 * slow + 0.25 * w
    close(
        [numpy(each.weights[0]).item() for each in (model.student, model.teacher)], [w, slow], 1e-5
    )


@pytest.mark.slow
@sweep_on("jax tensorflow", "eager", "compiled", "host op")
def test_a_vae_with_several_tracked_losses(setting):
    class VAE(mg.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = setting.network(0.5), setting.network(-0.25)
            self.h, self.seeds = setting.layer(), keras.random.SeedGenerator(3)
            self.trackers = [keras.metrics.Mean(name=name) for name in ("error", "divergence")]

        def parts(self, x):
            mean = self.encoder(x)
            z = mean + mg.random.normal(ops.shape(mean), seed=self.seeds)
            parts = mse(self.h(self.decoder(z)), x), ops.mean(mean * mean) / 2
            for tracker, part in zip(self.trackers, parts, strict=True):
                tracker.update_state(part)
            return sum(parts)

        def train_step(self, data):
            self.optimizer.apply(mg.grad(self.parts, wrt=self)(data[0]), self.trainable_weights)
            return {tracker.name: tracker.result() for tracker in self.trackers}

    history = setting.fit(model := VAE())
    w, seeds, parts = np.array([0.5, -0.25]), keras.random.SeedGenerator(3), []
    for x, _ in BATCHES:
        z = w[0] * x + numpy(mg.random.normal((2, 1), seed=seeds))
        error = setting.h(w[1] * z) - x
        parts.append([np.mean(error**2), np.mean((w[0] * x) ** 2) / 2])
        dy = 2 * error * setting.slope
        w = setting.step(w, np.array([np.mean(dy * w[1] * x + w[0] * x * x), np.mean(dy * z)]))
    close([numpy(each).item() for each in model.trainable_weights], w, 1e-5)
    close(history["error"] + history["divergence"], np.mean(parts, 0), 1e-5)
