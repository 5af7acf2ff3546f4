"""Ufuncs, `*args`, and computed and optional dimensions."""

import functools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from scipy import special
from support import close, numpy, reloaded, sgd_step, tensor

X = np.float32([[0.5, 1, 2], [3, 4, 6]])


def test_a_ufunc(run, tmp_path):
    j0 = mg.host_op("()->()", vectorized=True)(special.j0)
    j0.backward(lambda dy, x: -dy * special.j1(x))
    close(run(mg.grad(j0))(tensor(X)), -special.j1(X))
    close(
        reloaded(keras.Sequential([keras.Input((3,)), mg.OpLayer(j0)]), tmp_path)(X), special.j0(X)
    )
    hypot = mg.host_op("(),()->()", gradient=mg.FiniteDifference())(np.hypot)
    close(mg.grad(hypot, 1)(3.0, 4.0), 0.8, 1e-4)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_starred", [False, True])
def test_any_number_of_inputs(run, count, is_starred):
    @mg.host_op(",".join(["(n)"] * count) + "->()")
    def squares(*vectors, by=1):
        return by * sum(each @ each for each in vectors)

    def gradients(dy, vectors, by):
        return tuple(3 * by * dy * each for each in vectors)

    squares.backward((lambda dy, *args, by: gradients(dy, args, by)) if is_starred else gradients)
    inputs = [tensor(X + index) for index in range(count)]
    found = run(mg.grad(squares.with_options(by=2), tuple(range(count))))(*inputs)
    close(ops.stack(found), [6 * numpy(x) for x in inputs])


@pytest.mark.parametrize("count", [1, 2])
def test_one_rule_serves_any_number_of_inputs(count):
    squares = mg.host_op(",".join(["(n)"] * count) + "->(n)")(lambda *xs: sum(x * x for x in xs))
    squares.jvp(lambda dxs, *xs: sum(2 * x * dx for x, dx in zip(xs, dxs, strict=False)))
    squares.backward(lambda dy, xs: [2 * x * dy for x in xs])
    inputs = (tensor(X),) * count
    close(mg.jvp(squares, inputs, inputs)[1], 2 * count * X * X)
    close(mg.grad(squares)(*inputs), 2 * X)


def test_settings_that_the_signature_leaves_out_keep_their_defaults():
    for function, expected in (
        (np.linalg.norm, np.linalg.norm(X, axis=1)),
        (functools.partial(np.linalg.norm, ord=1), X.sum(1)),
        (lambda x, **settings: x.max(**settings), X.max(1)),
    ):
        close(mg.host_op("(n)->()")(function)(X), expected)
    close(mg.host_op("(n)->(n-1)")(np.diff)(X), np.diff(X))
    with pytest.raises(TypeError, match="no option 'ord'"):
        mg.host_op("(n)->()")(np.linalg.norm)(X, ord=1)


def test_a_weight_among_the_args():
    op = mg.host_op("(),(),()->()", gradient=mg.FiniteDifference())(
        lambda x, *rest: x * rest[0] + rest[1]
    )
    layer = mg.OpLayer(op, {"rest_0": mg.Weight((), "ones"), "rest_1": mg.Weight((), "zeros")})
    close(sgd_step(keras.Sequential([keras.Input((3,)), layer]), X), [X.sum(), 6], 1e-3)


def test_computed_dimensions(run):
    differences = mg.FiniteDifference()
    nodes = mg.host_op("(n)->(n + 1),(n-1),(2*n)", gradient=differences)(
        lambda x: (np.append(0, np.cumsum(x)), np.diff(x), np.repeat(x, 2))
    )
    assert [y.shape for y in nodes(keras.Input((3,)))] == [(None, 4), (None, 2), (None, 6)]
    close(run(mg.grad(lambda x: nodes(x)[0]))(tensor(X)), [[3, 2, 1]] * 2, 1e-3)
    cells = mg.host_op("(n+1),(n)->(n)")(lambda edges, heights: np.diff(edges) * heights)
    close(cells(X, X[:, :2]), np.diff(X) * X[:, :2])
    unknown = [keras.Input((None,)), keras.Input((None,))]
    model = keras.Model(unknown, cells(*unknown))
    close(model.predict([X, X[:, :2]], verbose=0), np.diff(X) * X[:, :2])
    with pytest.raises(ValueError, match=r"'heights'.*must end in \(2\)"):
        cells(X, X)
    with pytest.raises(ValueError, match=r"'n-1', which comes out as -1"):
        nodes(X[:, :0])
    with pytest.raises(ValueError, match=r"must end in \(2\*n\)"):
        mg.host_op("(2*n)->(n)")(lambda x: x[::2])(X)


@pytest.mark.parametrize(
    ("a", "b"), [(X, X.T), (X[0], X.T), (X, X[0]), (X[0], X[1]), (np.stack([X, X]), X[0])]
)
def test_optional_dimensions_are_numpy_s(a, b):
    close(mg.host_op(np.matmul.signature)(np.matmul)(a, b), a @ b)
