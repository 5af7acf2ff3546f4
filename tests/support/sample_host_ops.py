"""Host ops that worker processes import."""

import os

import multigrad as mg
import numpy as np


@mg.host_op("(n)->(n),()", dtype=(None, "int32"))
def squares(x):
    return mg.save((x * x, os.getpid()), slope={"twice": 2 * x})


@squares.backward
def squares_backward(dy, slope):
    return 10 * dy[0] * slope["twice"]


def host(signature, function, backward=None, name="host", **kwargs):
    op = mg.host_op(signature, name=name, **kwargs)(function)
    if backward is not None:
        op.backward(backward)
    return op


def counted(function, calls):
    """Wraps a function of `x` or `(x, y)` so that it logs its first argument."""
    if function.__code__.co_argcount == 1:
        return lambda x: calls.append(np.copy(x)) or function(x)
    return lambda x, y: calls.append(np.copy(x)) or function(x, y)


@mg.host_op("(n),(n)->(n)")
def product(x, w):
    return w * x


@product.backward
def product_backward(dy, x):
    return None, 3 * dy * x


class Refused(Exception):
    def __init__(self, code, text):
        super().__init__(f"{text} ({code})")


def checked_sqrt(x):
    if x < 0:
        raise Refused(7, "no root of a negative")
    return np.sqrt(x)


def identity(x):
    return x
