"""A scope's three ways with a write, and `functional` on top of them."""

import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.variables.functional import functional, probe
from multigrad.variables.scope import Scope
from sample_host_ops import host
from support import close, tensor


@pytest.fixture
def pair():
    return keras.Variable(1.0, trainable=False), keras.Variable(2.0, trainable=False)


def add_each_to_the_other(a, b):
    a.assign(a + b)
    b.assign(a + b)
    return a * b


def test_scopes_work_after_keras_clears_its_session():
    keras.backend.clear_session(free_memory=False)
    w = keras.Variable(3.0)
    close(mg.grad(lambda: w * w, wrt=w)(), 6)
    Scope().run(w.assign, 5.0)
    close(w, 3)
    with pytest.raises(ValueError, match="clear_session"):
        mg.grad(lambda: keras.backend.clear_session(free_memory=False) or w * w, wrt=w)()


@pytest.mark.parametrize(("writes", "b_after"), [("hold", 2), ("pass", 14)])
def test_a_pure_call_gives_its_result_and_its_new_values(pair, writes, b_after):
    a, b = pair
    result, scope = functional(add_each_to_the_other, [a], writes=writes)([tensor(10)], a, b)
    close(result, 12 * 14)
    close(scope.new_values()[0], 12)
    close(a, 1)
    close(b, b_after)


def test_with_no_variables_a_call_finds_them_and_changes_none(pair):
    a, b = pair
    scope = functional(lambda: b.assign(2 * a) + b)([]).scope
    assert list(scope.reads) == [id(a)] and list(scope.written) == [id(b)]
    close(b, 2)


def test_a_watching_scope_sees_each_use_and_lets_a_model_train(pair):
    (a, _), written = pair, []

    def train():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        model.weights[0].assign([[1]])
        model.compile(keras.optimizers.SGD(0.25), "mse", run_eagerly=True)
        model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
        return model.weights[0], a.value

    scope = Scope(
        writes="pass",
        on_read=lambda variable, value: value + 5 if variable is a else value,
        on_write=lambda variable, _: written.append(id(variable)),
    )
    weight, seen = scope.run(train)
    close(weight, [[0.5]])
    close(seen, 6)
    assert id(weight) in written


def test_a_probe_changes_no_variable_and_calls_no_host_code(pair):
    probe(add_each_to_the_other, *pair)
    close(pair[0], 1)
    with pytest.raises(mg.Refusal, match="never called on made-up values"):
        probe(host("()->()", lambda x: pytest.fail("called")), tensor(1))
