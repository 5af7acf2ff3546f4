"""Models with a step of their own, for `replica_cases`."""

import functools

import multigrad as mg
import keras
import numpy as np
from keras import ops
from sample_host_ops import host
from sample_layers import Total
from sample_optimizers import Momentum

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
SINE = host("(n)->(n)", np.sin)


class Adversarial(mg.Model):
    """Two optimizers that clip, noise, a gradient penalty, a Keras loss and a regularizer."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)
        start = mg.random.Initializer(seed=keras.random.SeedGenerator(1))
        dense = functools.partial(keras.layers.Dense, activation="tanh", kernel_initializer=start)
        self.generator = keras.Sequential(
            [keras.Input((3,)), dense(3, kernel_regularizer="l2"), Total(streams=8)]
        )
        self.critic = keras.Sequential([keras.Input((3,)), dense(4), dense(1)])
        self.first = keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.5)
        self.second = Momentum(0.1, clipvalue=0.05)

    def fake(self, real):
        return self.generator(mg.random.normal(ops.shape(real), seed=self.seeds))

    def critic_loss(self, real):
        scores = self.critic(real)
        error = keras.losses.MeanSquaredError()(ops.ones_like(scores), scores)
        return (
            error
            + ops.mean(self.critic(self.fake(real)))
            + ops.mean(mg.grad(self.critic)(real) ** 2)
        )

    def generator_loss(self, real):
        return sum(self.generator.losses) - ops.mean(self.critic(self.fake(real)))

    def train_step(self, data):
        loss, gradients = mg.value_and_grad(self.critic_loss, wrt=self.critic)(data[0])
        self.first.apply(gradients, self.critic.trainable_weights)
        gradients = mg.grad(self.generator_loss, wrt=self.generator)(data[0])
        self.second.apply(gradients, self.generator.trainable_weights)
        return {"loss": loss}


class SecondOrder(Adversarial):
    def train_step(self, data):
        def slope_size():
            gradients = mg.grad(lambda: ops.mean(self.critic(data[0]) ** 2), wrt=self.critic)()
            return sum(ops.sum(each * each) for each in gradients)

        self.first.apply(mg.grad(slope_size, wrt=self.critic)(), self.critic.trainable_weights)
        return {}


class OneForward(Adversarial):
    """Two pulls, through a checkpoint."""

    def train_step(self, data):
        def losses():
            score = mg.checkpoint(self.critic)(self.generator.layers[0](data[0]))
            return -ops.mean(score), ops.mean(ops.square(score - data[1]))

        values, pull = mg.vjp(losses, wrt=[self.generator, self.critic])
        self.first.apply(pull((1.0, None))[0], self.generator.trainable_weights)
        self.second.apply(pull((None, 0.5))[1], self.critic.trainable_weights)
        return {"loss": values[1]}


class UpdatesInALoop(Adversarial):
    def train_step(self, data):
        def update(_, scale):
            gradients = mg.grad(
                lambda: ops.mean(self.critic(scale * data[0]) ** 2), wrt=self.critic
            )()
            return self.first.apply(gradients, self.critic.trainable_weights), None

        mg.scan(update, None, ops.arange(1, 3, dtype="float32"))
        return {}


def own_loop(replica):
    """Each process, or the one that has both devices, gets the whole batch."""
    model = Adversarial()

    @mg.jit
    def update(x):
        gradients = mg.grad(lambda: ops.mean(model.critic(x) ** 2), wrt=model.critic)()
        model.first.apply(gradients, model.critic.trainable_weights)
        model.generator.weights[1].assign_add(ops.mean(x, axis=0))

    for x in X.reshape(3, 8, 3):
        update(x)
    return model


class ThroughSuper(Adversarial):
    def call(self, x):
        return self.critic(x)

    def train_step(self, data):
        return super(Adversarial, self).train_step(data)


class Sharp(Adversarial):
    def __init__(self):
        super().__init__()
        self.sam = mg.optimizers.SAM(Momentum(0.1), rho=0.5)

    def train_step(self, data):
        return {"loss": self.sam.minimize(lambda: self.critic_loss(data[0]), self.critic)}


class PerExample(Adversarial):
    def train_step(self, data):
        rows = mg.jacobian(lambda: self.critic(data[0])[:, 0], wrt=self.critic)()
        self.first.apply([ops.mean(each, axis=0) for each in rows], self.critic.trainable_weights)
        return {}


class ByHand(Adversarial):
    def train_step(self, data):
        self.first.apply([ops.mean(data[0])[None]], self.critic.trainable_weights[-1:])
        return {}


class AssignsAStatistic(Adversarial):
    def train_step(self, data):
        self.critic.weights[-1].assign(ops.mean(data[0])[None])
        return {}


class SumsByHand(Adversarial):
    """Only one term of its second loss is a sum, behind noise and a host op."""

    def generator_loss(self, real):
        noisy = self.fake(real) + 0 * keras.random.dropout(real, 0.5, seed=self.seeds)
        return super().generator_loss(real) + 0.1 * ops.sum(self.critic(noisy) ** 2 + SINE(real))


def case_of(cls, loss="mse"):
    def case(replica):
        (model := cls()).compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"])
        replica.fit(model, X, X[:, :1], batch_size=8, epochs=2)
        return model

    return case


STEP_CASES = {
    cls.__name__: case_of(cls)
    for cls in (Adversarial, SecondOrder, OneForward, ThroughSuper, Sharp)
}
LOOP_CASES = {"a loop of its own": own_loop, "updates in a loop": case_of(UpdatesInALoop)}
WHOLE_BATCH_STEP_CASES = {
    cls.__name__: case_of(cls) for cls in (PerExample, ByHand, AssignsAStatistic, SumsByHand)
}
WHOLE_BATCH_STEP_CASES["a step with a summed loss"] = case_of(
    ThroughSuper, keras.losses.MeanSquaredError("sum")
)
