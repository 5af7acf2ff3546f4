"""Threefry-2x32 with 20 rounds (Salmon et al., 2011), on int32, the one word type all engines share."""

import keras
import numpy as np
from multigrad.engine.rule import Tensor
from multigrad.random.libraries import Library

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(
    key: tuple[Tensor, Tensor], counter: tuple[Tensor, Tensor], ops: Library = keras.ops
) -> tuple[Tensor, Tensor]:
    """Encrypts the counter with the key. It uses operators, which eagerly cost less than `keras.ops`."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a += b
            wrapped = top_bits(b, distance, ops)
            b *= 2**distance  # A left shift, for which TensorFlow has no operator.
            b |= wrapped
            b ^= a
        a += keys[group % 3]
        b += keys[(group + 1) % 3] + group
    return a, b


def top_bits(word: Tensor, count: int, ops: Library) -> Tensor:
    bits = ops.right_shift(word, 32 - count)
    if ops is not np:  # NumPy alone gets unsigned words.
        bits &= 2**count - 1  # This undoes the sign extension of a signed shift.
    return bits
