"""`mg.Refusal` tells what multigrad can't do from a mistake in the user's own code."""

import pickle

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare
from support import close, compiled, tensor

X = tensor([1, 2])


def write_under_vmap(x):
    state = keras.Variable(0.0, trainable=False)
    return mg.vmap(lambda row: state.assign(row))(x)


@pytest.mark.parametrize(
    ("attempt", "code", "builtin"),
    [
        (mg.grad(mg.op(lambda x: x)), "derivative", NotImplementedError),
        (
            lambda x: mg.jvp(mg.ops.clip_gradient.with_options(value=1), (x,), (x,)),
            "forward-mode",
            NotImplementedError,
        ),
        (write_under_vmap, "map", ValueError),
        (
            lambda _: mg.grad(ops.abs, wrt=keras.Variable(1j, dtype="complex64"))(),
            "derivative",
            TypeError,
        ),
    ],
)
def test_a_refusal_has_a_code_and_is_a_builtin_error(attempt, code, builtin):
    with pytest.raises(builtin) as caught:
        attempt(X)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, mg.Refusal) and error.code == code


def test_a_refusal_survives_keras_and_a_compiler():
    """Keras rebuilds an error at each layer, and so does AutoGraph."""
    layer = keras.layers.Lambda(mg.grad(mg.op(lambda x: x)), output_shape=(2,))
    for call in (layer, compiled(lambda x: layer(x))):
        with pytest.raises(mg.Refusal) as caught:
            call(X)
        assert caught.value.code == "derivative"


def unfinished(*_):
    raise NotImplementedError("mine")


def test_a_jacobian_changes_mode_only_for_a_refusal():
    op = declare(lambda x: ops.tile(x, 3), lambda dy: ops.clip(dy[:2], -1, 1))
    close(mg.jacobian(op, mode="auto")(X), np.eye(6, 2))
    op = mg.op(lambda x: ops.tile(x, 3), linear=True)
    op.jvp(lambda dx: unfinished())
    op.backward(lambda dy: dy[:2])
    with pytest.raises(NotImplementedError, match="mine"):
        mg.jacobian(op, mode="auto")(X)


def test_gradcheck_excuses_only_a_refusal():
    op = declare(lambda x: 2 * x, lambda dy: 2 * dy)
    op.jvp(lambda dx: unfinished())
    with pytest.raises(NotImplementedError, match="mine"):
        mg.gradcheck(op, X)


def test_a_draw_under_vmap_has_one_code():
    seed = keras.random.SeedGenerator(0)
    with pytest.raises(mg.Refusal) as raised:
        mg.vmap(lambda x: x * mg.random.normal((), seed=seed))(ops.ones(2))
    assert raised.value.code == "map"
