"""Keras's random initializers, on portable numbers."""

import collections
import itertools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops
from multigrad.base import saving
from multigrad.base.keras_internals import in_stateless_scope
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast
from multigrad.random.streams import Seed, Stream, check_seed
from multigrad.variables.scope import Scope

_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # One per generator.
_counter = itertools.count()
_copies: collections.Counter[Any] = collections.Counter()  # How many each stream has had.
_KINDS = (
    initializers.VarianceScaling,
    initializers.RandomUniform,
    initializers.RandomNormal,
    initializers.TruncatedNormal,
    initializers.Orthogonal,
)
# The standard deviation of a unit normal cut off at ±2.
_TRUNCATED_STDDEV = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2))
)


@keras.saving.register_keras_serializable("multigrad")
class Initializer(initializers.VarianceScaling):  # Keras tells the fan axes to no other class.
    """The Keras initializer of this name, with the same values on every backend.

    Args:
        name: Such as "glorot_uniform", "he_normal", "orthogonal" or "random_normal".
        seed: An integer gives equal shapes equal values. A `SeedGenerator` moves on at each use,
            and gives each copy of the initializer a stream of its own.
        **arguments: For the Keras initializer, such as `stddev`.

    Examples:
        >>> layer = keras.layers.Dense(4, kernel_initializer=mg.random.Initializer("he_normal", seed=1))
    """

    def __init__(self, name: str = "glorot_uniform", *, seed: Seed, **arguments: Any) -> None:
        check_seed(seed)
        try:
            kind = type(initializers.get(name)) if isinstance(name, str) else type(None)
        except ValueError:
            kind = type(None)
        if not issubclass(kind, _KINDS):
            raise ValueError(
                f"Initializer's `name` must be one of Keras's random initializers, such as "
                f"'glorot_uniform', not {name!r}. The others are the same on every backend already."
            )
        self.name, self.seed, self.arguments = name, seed, arguments
        self._stock = kind(seed=0, **arguments)
        # Where these are None, an `EinsumDense` makes a copy that has them.
        absent = None if issubclass(kind, initializers.VarianceScaling) else ()
        self.input_axes = getattr(self._stock, "input_axes", absent)
        self.output_axes = getattr(self._stock, "output_axes", absent)

    def __call__(self, shape: Sequence[int], dtype: Any = None) -> Tensor:
        return cast(self._values(tuple(shape)), keras.backend.standardize_dtype(dtype))

    def _values(self, shape: tuple[int, ...]) -> np.ndarray:
        """Computes the initial values in NumPy, so that even normal ones agree bit for bit."""
        stock = self._stock
        if isinstance(stock, initializers.RandomUniform):
            return stock.minval + (stock.maxval - stock.minval) * self._uniform(shape)
        if isinstance(stock, initializers.Orthogonal):
            if len(shape) < 2:
                raise ValueError(
                    f"The 'orthogonal' initializer needs two or more axes, not {shape}."
                )
            rows, columns = math.prod(shape[:-1]), shape[-1]
            q, r = np.linalg.qr(self._normal((max(rows, columns), min(rows, columns))))
            q = q * np.sign(np.diag(r))
            return stock.gain * (q.T if rows < columns else q).reshape(shape)
        if not isinstance(stock, initializers.VarianceScaling):
            limit = 2 if isinstance(stock, initializers.TruncatedNormal) else math.inf
            return stock.mean + stock.stddev * self._normal(shape, limit)
        fan_in, fan_out = self._fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[stock.mode]
        stddev = math.sqrt(stock.scale / max(1, fan))
        if stock.distribution == "uniform":
            return math.sqrt(3) * stddev * (2 * self._uniform(shape) - 1)
        if stock.distribution == "untruncated_normal":
            return stddev * self._normal(shape)
        return stddev / _TRUNCATED_STDDEV * self._normal(shape, 2)

    def _fans(self, shape: tuple[int, ...]) -> list[int]:
        if self.input_axes is not None and self.output_axes is not None:
            sides = self.input_axes, self.output_axes
            return [math.prod(shape[axis] for axis in axes) for axes in sides]
        sizes = shape[-2:] if len(shape) > 1 else [math.prod(shape)] * 2
        return [math.prod(shape[:-2]) * size for size in sizes]

    def _uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        # In a scope, Keras only wants a stand-in, and asks again later. That draw must not count.
        run = Scope().run if in_stateless_scope() else operator.call
        with plugin().setting("outside traces"):
            values = run(Stream, self.seed, shape, who=None, start=0).units("float32")
            return np.asarray(ops.convert_to_numpy(values), np.float64)

    def _normal(self, shape: tuple[int, ...], limit: float = math.inf) -> np.ndarray:
        count = math.prod(shape)
        first, second = self._uniform((count + count // 8 + 64, 2)).T  # 4.6% lie beyond ±2.
        values = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
        return values[abs(values) < limit][:count].reshape(shape)

    def __repr__(self) -> str:
        rest = "".join(f", {name}={value!r}" for name, value in self.arguments.items())
        return f"Initializer({self.name!r}, seed={self.seed!r}{rest})"

    def get_config(self) -> dict[str, Any]:
        seed = keras.saving.serialize_keras_object(self.seed)
        if isinstance(self.seed, keras.random.SeedGenerator):
            # Keras's own names start again after `clear_session`, and a user may reuse one.
            seed["config"]["name"] = f"stream_{_serials.setdefault(self.seed, next(_counter))}"
        return saving.versioned({"name": self.name, "seed": seed, **self.arguments})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Initializer":
        config = saving.unversioned(config)
        name = saving.entry(config, "name", str, "Initializer")
        seed = saving.entry(config, "seed", dict | int | keras.random.SeedGenerator, "Initializer")
        if isinstance(seed, dict):
            seed = _branch_of(seed)
        return cls(name, seed=seed, **config)


def _branch_of(saved: dict[str, Any]) -> Any:
    """Loads a copy of a generator with a new seed. Keras restarts each copy, so all layers would be equal."""
    restarted = keras.saving.deserialize_keras_object(saved)
    if not isinstance(restarted, keras.random.SeedGenerator):
        return restarted
    config = saved["config"]
    if (seed := config["seed"]) is None:
        return restarted  # It has picked a new seed already.
    _copies[stream := (config.get("name"), seed)] += 1
    entropy = np.random.SeedSequence([seed % 2**32, _copies[stream]])
    return keras.random.SeedGenerator(int(entropy.generate_state(1)[0] >> 1))
