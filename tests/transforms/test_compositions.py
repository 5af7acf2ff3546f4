"""Composes `grad`, `jvp` and `vmap` in any order, and compares with polynomials worked out in NumPy.

Each function is elementwise, and is a polynomial in z, its conjugate, and an op's output y. The op's
rule gives y a slope that is not its true one. So every derivative is again such a polynomial.
"""

import collections
import itertools

import multigrad as mg
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from support import compiled, numpy, tensor


@mg.op
def square(z):
    return z * z


@square.backward
def square_backward(dy, z, output):
    return dy * ops.conj(3 * z + output)  # dy/dz = 3z + y, where the truth is 2z.


@mg.op
def ruled_square(z):
    return mg.save(z * z, thrice=3 * z)


@ruled_square.backward
def ruled_square_backward(dy, thrice, output):
    return dy * ops.conj(thrice + output)


@ruled_square.jvp
def ruled_square_jvp(dx, thrice, output):
    return dx * (thrice + output)


class Polynomial(collections.defaultdict):
    """Maps the powers of (z, y, conj z, conj y) to a coefficient."""

    def __init__(self, *terms):
        super().__init__(complex)
        for powers, coefficient in terms:
            self[powers] += coefficient

    def conj(self):
        return Polynomial(*[((c, d, a, b), np.conj(k)) for (a, b, c, d), k in self.items()])

    def by_z(self):
        terms = []
        for (a, b, c, d), k in self.items():
            terms += [((a - 1, b, c, d), a * k)] if a else []
            terms += [((a + 1, b - 1, c, d), 3 * b * k), ((a, b, c, d), b * k)] if b else []
        return Polynomial(*terms)

    def along(self, way):
        by_conj = self.conj().by_z().conj()
        return blend(way, self.by_z(), np.conj(way), by_conj)

    def at(self, z):
        bases = np.array([z, z * z, np.conj(z), np.conj(z * z)])
        return sum(k * np.prod(bases.T ** np.array(powers), -1).T for powers, k in self.items())


def blend(a, first, b, second):
    scaled = [
        (p, weight * k) for weight, each in ((a, first), (b, second)) for p, k in each.items()
    ]
    return Polynomial(*scaled)


def transformed(name, f, polynomial, way, dtype):
    """Applies one transform to the function, and the same to its polynomial."""
    if name == "vmap":
        return mg.vmap(f, in_axes=-1, out_axes=-1), polynomial
    if name == "jvp":
        return lambda z: mg.jvp(f, (z,), (ops.ones_like(z) * way,))[1], polynomial.along(way)
    real_part = blend(way / 2, polynomial, np.conj(way) / 2, polynomial.conj())
    slope = real_part.along(1)
    if dtype == "complex64":
        slope = blend(1, slope, 1j, real_part.along(1j))
    return mg.grad(lambda z: ops.real(f(z) * way)), slope


def check(names, op, dtype, is_compiled, seed):
    random = np.random.default_rng(seed)

    def draw(*shape):
        real, imaginary = random.uniform(0.3, 1, (2, *shape)) * random.choice([-1, 1], (2, *shape))
        return real + 1j * imaginary if dtype == "complex64" else real

    f, polynomial = lambda z: op(z) * op(z) * ops.conj(z), Polynomial(((0, 2, 1, 0), 1))
    for name in names:
        f, polynomial = transformed(name, f, polynomial, draw().item(), dtype)
    z = draw(2, 3, 2)
    found = numpy((compiled(f) if is_compiled else f)(tensor(z, dtype)))
    wanted = polynomial.at(z)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


NAMES = ["grad", "jvp", "vmap"]


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3),
    st.sampled_from([square, ruled_square]),
    st.sampled_from(["float32", "complex64"]),
    st.booleans(),
    st.integers(0, 999),
)
def test_any_composition_matches_its_closed_form(names, op, dtype, is_compiled, seed):
    check(names, op, dtype, is_compiled, seed)


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("number", range(27), ids=map("-".join, itertools.product(NAMES, repeat=3)))
def test_each_order_of_three(number):
    names = list(itertools.product(NAMES, repeat=3))[number]
    check(names, [square, ruled_square][number % 2], "complex64", True, number)
    check(names, [ruled_square, square][number % 2], "float32", False, number)
