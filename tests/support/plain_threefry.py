"""The words that `mg.random` draws, by Threefry-2x32 in NumPy."""

import numpy as np


def words_of_draw(seed, draw, count):
    """`count` pairs of words, from a generator that has drawn `draw` times before."""
    return np.stack(threefry(seed, draw, np.arange(count, dtype="uint32")), axis=1)


def threefry(first_key, second_key, counters):
    keys = [first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA]
    a, b = counters + np.uint32(keys[0]), np.full_like(counters, keys[1])
    for step, distance in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        a = a + b
        b = a ^ (b << distance | b >> (32 - distance))
        if step % 4 == 0:
            group = step // 4
            a, b = a + np.uint32(keys[group % 3]), b + np.uint32(keys[(group + 1) % 3] + group)
    return a, b
