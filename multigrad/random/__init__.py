"""Random numbers that are the same on every backend.

The functions take the arguments of `keras.random`, and require a `seed`:

- An integer from 0 to 2³¹ − 1, or a key from `split`, gives the same draw each time.
- A `keras.random.SeedGenerator` moves on after each draw. A draw from one is refused where it would run
  twice, or where the generator could not move on: in `keras.remat`, `multigrad.vmap` and
  `ops.vectorized_map`, and on JAX also in an RNN cell, a loop of Keras's, or a model that doesn't hold
  the generator. `multigrad.scan` and `multigrad.checkpoint` can draw.

A parameter is a number, or a tensor that broadcasts to `shape`. A bad one raises an error that names it.
In compiled code and on a GPU, tensors are not checked, and a bad `alpha`, `beta` or `probabilities` gives
NaN.

The algorithm is Threefry-2x32-20. Its key is the seed and the number of earlier draws, and its counter is
the position in the tensor.
"""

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
