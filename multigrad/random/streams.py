"""The stream of bits behind one draw. Entry i depends only on the key and i, not on the shape.

A key is two words: a seed, and the number of its earlier draws.

Each distribution is a few array operations on these bits, written once for any of `libraries.py`. NumPy
computes an eager draw on a CPU, the engine a traced one, and TensorFlow one in `tf.data`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from multigrad.base.arguments import is_count
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import SEED_GENERATORS
from multigrad.base.mode import mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import shard_of_call, shard_of_step
from multigrad.engine.tensors import HALF, cast, dtype_of, is_tensor
from multigrad.random.libraries import NUMPY, Library
from multigrad.random.threefry import threefry, top_bits
from multigrad.variables.state import check_draw


class KerasSeed(NamedTuple):
    """Any seed that `keras.random` takes, and the library whose tensors the caller wants."""

    seed: Any
    ops: Library = keras.ops


Seed: TypeAlias = int | keras.random.SeedGenerator
SeedOrKey: TypeAlias = Seed | Tensor
DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24}
_BLOCK = 2**15  # So many counters stay in a CPU's cache for all the rounds.


class Stream:
    """The bits of one draw. Opening it moves a generator on.

    Args:
        shape: That of the result.
        parameters: If none is a tensor, and the key is on the host, NumPy computes the draw.
        who: Names the draw in a refusal. With `None`, the caller has made sure that it happens once.
        start: The position of the first entry in a longer draw. By default, that follows the replica.
        inner: The shape of the uniform numbers that each entry takes.

    Attributes:
        ops: The library to compute in.
        wanted: The library whose tensors the caller wants.
    """

    def __init__(
        self,
        seed: SeedOrKey,
        shape: Sequence[Any],
        parameters: Iterable[Any] = (),
        who: str | None = "A SeedGenerator",
        start: Any = None,
        inner: tuple[Any, ...] = (),
    ) -> None:
        self.shape, self.start, self.inner = tuple(shape), start, inner
        if (
            all(isinstance(x, int) for x in (*shape, *inner))
            and math.prod((*shape, *inner)) >= 2**31
        ):
            raise ValueError(
                f"`shape` {self.shape} is too large: one draw has fewer than 2**31 uniform numbers, and "
                f"this one takes {math.prod(inner)} for each entry. Draw it in parts."
            )
        self.ops = self.wanted = library_of(seed)
        if isinstance(seed, KerasSeed):
            seed = _from_keras(seed.seed)
        self.key = _next_key(self.ops, seed, who)
        if self.ops is not keras.ops:
            return
        if start is None:
            self.start = _start_on_replica(self.shape, seed)
        is_plain = not any(map(is_tensor, (*parameters, *self.shape, *inner, self.start)))
        if is_plain and not mode().is_probing and (key := plugin().on_host(self.key)) is not None:
            self.ops, self.key = NUMPY, key

    def words(self, count: Any, start: Any = 0) -> Tensor:
        """Two int32 words for each of `count` counters, along the last axis."""
        return _words(self.ops, self.key, count, start)

    def pairs(self) -> tuple[Tensor, Tensor]:
        """Two words for each entry."""
        words = self.words(math.prod(self.shape), 0 if self.start is None else self.start)
        return self.ops.reshape(words[:, 0], self.shape), self.ops.reshape(words[:, 1], self.shape)

    def units(self, dtype: str) -> Tensor:
        """Uniform numbers in [0, 1) that `dtype` holds exactly, as float32 or wider."""
        ops, count = self.ops, math.prod((*self.shape, *self.inner))
        start = 0 if self.start is None else self.start * math.prod(self.inner)
        if dtype == "float64":
            words = self.words(count, start)
            values = self._fraction(words[:, 0], 27, dtype)
            values += self._fraction(words[:, 1], 26, dtype) * 2.0**-27
        elif not (isinstance(count, int) or is_tensor(count) or self.ops is not keras.ops):
            # A size that is a symbol can't be compared with its half, so this skips every other word.
            positions = ops.arange(0, count, dtype="int32")
            even, odd = _words_by_engine(positions // 2, self.key)
            values = self._fraction(
                ops.where(positions % 2 > 0, odd, even), DIGITS[dtype], "float32"
            )
        else:
            pairs = (count + 1) // 2 if self.start is None else count // 2 + 1
            words = ops.reshape(self.words(pairs, start // 2), (2 * pairs,))
            values = self._fraction(words[start % 2 : start % 2 + count], DIGITS[dtype], "float32")
        return ops.reshape(values, (*self.shape, *self.inner))

    def _fraction(self, words: Tensor, digits: int, dtype: str) -> Tensor:
        if self.ops is NUMPY:  # In place, since a large new array costs as much as its bits.
            words = words.view("uint32")
            words >>= 32 - digits
            return np.multiply(words.view("int32"), 2.0**-digits, dtype=dtype, casting="unsafe")
        return self.ops.cast(top_bits(words, digits, self.ops), dtype) * 2.0**-digits

    def convert(self, value: Any, dtype: str) -> Tensor:
        """A parameter as an array of this stream's library."""
        return converted(self.ops, value, dtype)

    def result(self, values: Tensor, dtype: str) -> Tensor:
        """What was computed from this stream, as the tensor that the caller wants."""
        if self.ops is NUMPY:
            values = np.asarray(values, None if dtype in HALF else dtype)
            values = cast(values, values.dtype.name)
        return converted(self.wanted, values, dtype)


def library_of(seed: SeedOrKey) -> Library:
    return seed.ops if isinstance(seed, KerasSeed) else keras.ops


def converted(ops: Library, value: Any, dtype: str) -> Tensor:
    if ops is keras.ops and not isinstance(value, (list, tuple)):
        return cast(value, dtype)
    if ops is NUMPY or all(isinstance(x, (int, float)) for x in keras.tree.flatten(value)):
        value = np.asarray(value, dtype)
    return ops.cast(ops.convert_to_tensor(value, getattr(value, "dtype", None)), dtype)


def check_seed(seed: Any, others: str = "") -> None:
    if not (isinstance(seed, keras.random.SeedGenerator) or (is_count(seed, 0) and seed < 2**31)):
        raise ValueError(
            f"`seed` must be an integer from 0 to 2**31 - 1{others} or a keras.random.SeedGenerator, "
            f"not {seed!r}."
        )


def _from_keras(seed: Any) -> SeedOrKey:
    """Keras takes any integer, and `None` for its global generator."""
    if isinstance(seed, (int, np.integer)):
        return np.array([int(seed) % 2**32, 0], "uint32")
    return SEED_GENERATORS.global_seed_generator() if seed is None else seed


def _next_key(ops: Library, seed: SeedOrKey, who: str | None) -> Tensor:
    if not _is_key(seed):
        check_seed(seed, ", a row of `multigrad.random.split`")
    if isinstance(seed, keras.random.SeedGenerator):
        if who and ops is keras.ops:
            check_draw(who, seed)
        seed = _moved_on(seed) if ops is keras.ops else seed.next()
    elif not _is_key(seed):
        seed = np.array([seed, 0])
    return converted(ops, seed.astype("int32") if isinstance(seed, np.ndarray) else seed, "int32")


def _moved_on(generator: keras.random.SeedGenerator) -> Any:
    """Returns `generator.next()`, computed in NumPy if possible, since eager operations are slow."""
    state = plugin().on_host(generator.state.value)
    if state is None or type(generator) is not keras.random.SeedGenerator:
        return generator.next()
    key = state.copy()
    generator.state.assign(key + np.array([0, 1], key.dtype))
    return key


def _is_key(seed: Any) -> bool:
    return tuple(getattr(seed, "shape", ())) == (2,) and "int" in dtype_of(seed)


def _start_on_replica(shape: Sequence[Any], seed: SeedOrKey) -> Any:
    """Returns where this replica's entries start in the draw for the whole batch, if it has one per row."""
    if not shape or is_tensor(seed):
        return None
    shard = shard_of_call() if isinstance(seed, keras.random.SeedGenerator) else shard_of_step()
    if shard is None:
        return None
    is_by_row = keras.ops.cast(keras.ops.equal(shape[0], shard.rows), "int32")
    return is_by_row * shard.start * math.prod(shape[1:])


def _words(ops: Library, key: Tensor, count: Any, start: Any) -> Tensor:
    if ops is NUMPY:
        return _words_on_host(key.view("uint32"), count, start)
    positions = ops.arange(start, start + count, dtype="int32")
    words = _words_by_engine(positions, key) if ops is keras.ops else _words_at(positions, key, ops)
    return ops.stack(list(words), axis=1)


def _words_by_engine(positions: Tensor, key: Tensor) -> Sequence[Tensor]:
    if (file := plugin().frozen_file()) and file.is_onnx:
        raise Unsupported.of(
            "export",
            "`multigrad.random` can't be exported to ONNX, whose converters don't keep its integer "
            "arithmetic. Draw the numbers in `build`, or pass them in.",
        )
    return plugin().compile(_words_at, "elementwise")(positions, key)


@np.errstate(over="ignore")
def _words_on_host(key: np.ndarray, count: int, start: int) -> np.ndarray:
    words = np.empty((count, 2), "uint32")
    for at in range(0, count, _BLOCK):
        block = words[at : at + _BLOCK]
        positions = np.arange(start + at, start + at + len(block), dtype="int32").view("uint32")
        block[:, 0], block[:, 1] = _words_at(positions, key, np)
    return words.view("int32")


def _words_at(positions: Tensor, key: Tensor, ops: Library = keras.ops) -> tuple[Tensor, Tensor]:
    """The counter is (position, 0)."""
    return threefry((key[0], key[1]), (positions, ops.zeros_like(positions)), ops)
