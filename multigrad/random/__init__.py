"""Random numbers that are the same on every backend."""

from multigrad.random.choices import categorical, randint, shuffle, split
from multigrad.random.draws import beta, binomial, gamma, normal, truncated_normal, uniform
from multigrad.random.dropout import Dropout
from multigrad.random.initializer import Initializer

__all__ = [
    "Dropout",
    "Initializer",
    "beta",
    "binomial",
    "categorical",
    "gamma",
    "normal",
    "randint",
    "shuffle",
    "split",
    "truncated_normal",
    "uniform",
]
