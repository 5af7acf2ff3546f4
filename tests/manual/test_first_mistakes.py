"""What newcomers try first gets an error with the remedy, in a real `fit`."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Total
from sample_ops import declare, dense
from sample_optimizers import Momentum

X = np.ones((3, 2), "float32")


def fit(layer=None, optimizer="sgd", loss="mse"):
    model = keras.Sequential([keras.layers.Dense(2), layer or keras.layers.Identity()])
    model.compile(optimizer, loss)
    model.fit(X, X, batch_size=2, shuffle=False, verbose=0)


class Branching(Momentum):
    def step(self, state, x, g):
        return x - (np.dot(g, g) * g if g > 0 else g), state


class Remembering(Total):
    def step(self, state, x):
        self.old = x + 1
        return x, state


class Rows(Total):
    def initial_state(self, input_shape):
        return ops.zeros((2, 2))

    def step(self, state, x):
        return state + x, state + ops.mean(x)


MISTAKES = {
    "multigrad.host_op": lambda: fit(mg.OpLayer(declare(lambda x: x if x[0] > 0 else 0 * x))),
    "A signature is for": lambda: mg.op("(n)->(n)"),
    "can't be a method": lambda: mg.op(lambda self, x: x),
    "as an option, after": lambda: declare(lambda x, activation: x)(X, ops.tanh),
    "makes it an option": lambda: fit(mg.OpLayer(declare(lambda x, activation: x))),
    "with_options": lambda: mg.OpLayer(dense, activation="relu"),
    "FiniteDifference": lambda: fit(loss=mg.host_op("(2),(2)->()")(lambda a, b: a @ b)),
    "describes one row": lambda: mg.host_op("(None,2)->()")(lambda x: x),
    "set `host = True`": lambda: fit(optimizer=Branching()),
    "as a class attribute": lambda: Momentum(host=True),
    "part of the new state": lambda: fit(Remembering(streams=2)),
    "pass `streams=`": lambda: fit(Rows()),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_the_error_gives_the_remedy(remedy):
    with pytest.raises(Exception, match=remedy):
        MISTAKES[remedy]()


def test_one_row_is_not_broadcast_against_the_rows_of_a_state():
    layer = Rows()
    layer(X[:2])
    with pytest.raises(ValueError, match="rows of its state"):
        layer(X[:1])
    assert layer.state.tolist() == [[1, 1], [1, 1]]
