"""Random numbers that are the same on every backend."""

from multigrad.random.draws import normal, uniform
from multigrad.random.dropout import Dropout
from multigrad.random.initializer import Initializer

__all__ = ["Dropout", "Initializer", "normal", "uniform"]
