"""A small model that takes any function as its own step."""

import multigrad as mg
import keras
import numpy as np
from keras import ops

X = np.float32([[1], [2], [3], [4]])
SGD, RUN = keras.optimizers.SGD, {"batch_size": 2, "verbose": 0}


def line():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])


def stepping(step, optimizer=None, kind="train", **settings):
    """A model around y = w·x, from w = 1, with `step` as its step of that kind."""

    class Stepping(mg.Model):
        def __init__(self):
            super().__init__()
            self.net, self.other = line(), SGD(0.5, momentum=0.5)
            self.count, self.tracker = keras.Variable(0.0, trainable=False), keras.metrics.Sum()

    setattr(Stepping, f"{kind}_step", step)
    (model := Stepping()).compile(optimizer or SGD(1.0), **settings)
    return model


def descend(model, optimizer, x, scale=lambda loss: loss):
    """The gradient is the mean of x."""
    loss, gradients = mg.value_and_grad(lambda: scale(ops.mean(model.net(x))), wrt=model.net)()
    optimizer.apply(gradients, model.net.trainable_weights)
    return {"loss": loss}
