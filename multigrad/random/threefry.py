"""Threefry-2x32 with 20 rounds (Salmon et al., 2011), on int32, the one word type all engines share."""

from keras import ops
from multigrad.engine.rule import Tensor

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: tuple[Tensor, Tensor], counter: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    keys = (*key, ops.bitwise_xor(ops.bitwise_xor(*key), _PARITY))
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ops.bitwise_xor(
                a, ops.bitwise_or(ops.left_shift(b, distance), top_bits(b, distance))
            )
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def top_bits(word: Tensor, count: int) -> Tensor:
    """The mask undoes the sign extension of a signed shift."""
    return ops.bitwise_and(ops.right_shift(word, 32 - count), 2**count - 1)
