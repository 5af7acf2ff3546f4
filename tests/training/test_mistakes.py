import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import RUN, SGD, X, descend, stepping
from support import BACKEND, close, no_warning, numpy

MISTAKES = {
    "created the weight '.*kernel'": lambda self, x: self.late(x),
    "dict of tensors": lambda self, x: ops.sum(x),
    r"returned \{'loss': 'low'\}": lambda self, x: {"loss": "low"},
    "holds no variable": lambda self, x: mg.grad(lambda: x, wrt=[])(),
    "never called its `scale_loss`": lambda self, x: descend(self, self.scaling, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_change_nothing(message, eager):
    def step(self, x):
        descend(self, self.other, x)
        outside.assign(1.0)
        return MISTAKES[message](self, x)

    outside = keras.Variable(0.0)
    model = stepping(step, run_eagerly=eager)
    model.late, model.scaling = keras.layers.Dense(1), SGD(loss_scale_factor=8.0)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, **RUN)
    close(model.net.weights[0], [[1]], 0), close(outside, 0, 0)
    assert not any(
        numpy(each).any() for each in model.other.variables if each.name != "learning_rate"
    )


@pytest.mark.parametrize("eager", [False, True])
def test_a_step_finds_variables_that_the_model_does_not_hold(eager):
    def step(self, x):
        descend(self, optimizer, x)
        total.update_state(x)
        noise.assign(keras.random.uniform(()))
        return {"total": total.result()}

    optimizer, total, noise = SGD(0.5, momentum=0.5), keras.metrics.Sum(), keras.Variable(-1.0)
    model = stepping(step, run_eagerly=eager)
    with no_warning():
        assert model.fit(X, shuffle=False, epochs=4, **RUN).history["total"] == [10, 20, 30, 40]
    steps = np.convolve([0.75, 1.75] * 4, 0.5 ** np.arange(8))[:8]
    close(model.net.weights[0], [[1 - steps.sum()]])
    assert 0 <= numpy(noise) < 1


def test_jax_s_signature_is_refused():
    with pytest.raises(
        TypeError, match=r"takes \(self, state, data\).*\(self, data\) on every backend"
    ):
        stepping(lambda self, state, data: ({}, state)).fit(X, **RUN)


def test_a_python_branch_works_eagerly_and_is_named_when_traced():
    def step(self, x):
        return descend(self, self.other, x) if ops.mean(x) > 2 else {"loss": ops.zeros(())}

    for eager in (False, True):
        model = stepping(step, run_eagerly=eager)
        if not eager:
            with pytest.raises(TypeError, match=r"`keras\.ops\.cond`.*run_eagerly"):
                model.fit(X, shuffle=False, **RUN)
            close(model.net.weights[0], [[1]])
        else:
            model.fit(X, shuffle=False, **RUN)
            close(model.net.weights[0], [[1 - 1.75]])


def test_assigning_in_a_traced_loop_works_or_is_named():
    def step(self, x):
        ops.fori_loop(0, 3, lambda _, carry: (self.count.assign_add(1.0), carry)[1], ops.zeros(()))
        return {}

    model = stepping(step)
    with (
        pytest.raises(NotImplementedError, match=r"multigrad\.scan")
        if BACKEND == "jax"
        else no_warning()
    ):
        model.train_on_batch(X)
    close(model.count, 0 if BACKEND == "jax" else 3)


def test_a_model_with_no_loss_is_not_evaluated_to_zero():
    model = mg.Model(x := keras.Input((1,)), keras.layers.Dense(1)(x))
    model.compile()
    with pytest.raises(ValueError, match="No loss to compute"):
        model.evaluate(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
