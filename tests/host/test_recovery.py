"""A model keeps its last good step when a host op fails."""

import time

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.engine.plugin import plugin
from sample_host_ops import Refused, checked_sqrt, host, identity
from sample_layers import Total
from sample_optimizers import HostMomentum
from support import close, numpy
from sweeps import sweep_on

X = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")
RUN = {"batch_size": 4, "verbose": 0}


def fragile_model(fail):
    """`fail(stage, x)` may raise. The model has weights on both sides of the op, and state."""
    op = host(
        "(n)->(n)",
        lambda x: fail("forward", x) or x,
        lambda dy, x: fail("backward", x) or dy,
        vectorized=True,
    )
    keras.utils.set_random_seed(1)
    stack = [keras.layers.Dense(2), keras.layers.BatchNormalization(), mg.OpLayer(op)]
    model = keras.Sequential([keras.Input((2,)), *stack, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def failing(stage, at, error=None):
    count = []

    def fail(current, _):
        if current == stage:
            count.append(1)
            if len(count) == at:
                raise error or Refused(14, "simulator died")

    return fail


def snapshot(model):
    optimizer = model.optimizer.variables
    return [numpy(variable).copy() for variable in (*model.variables, *optimizer)]


def same(first, second):
    for actual, expected in zip(snapshot(first), snapshot(second), strict=True):
        close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "at", "every", "good_steps"),
    [("forward", 4, 1, 3), ("backward", 4, 1, 3), ("backward", 1, 1, 0), ("backward", 6, 3, 3)],
)
@sweep_on("tensorflow", "forward-4-*", "backward-1-*")
def test_roll_back_in_fit(stage, at, every, good_steps):
    reference = fragile_model(lambda *_: None)
    reference.optimizer.build(reference.trainable_variables)
    if good_steps:
        reference.fit(X[: 4 * good_steps], X[: 4 * good_steps, 0], shuffle=False, **RUN)
    model = fragile_model(failing(stage, at))
    callbacks = [mg.callbacks.RollBackOnError(every)]
    with pytest.raises(Refused, match="simulator died"):
        model.fit(X, X[:, 0], shuffle=False, callbacks=callbacks, **RUN)
    same(model, reference)
    model.fit(X, X[:, 0], callbacks=callbacks, validation_data=(X, X[:, 0]), **RUN)
    assert int(model.optimizer.iterations) == good_steps + 6


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_roll_back_outside_training(method):
    model = fragile_model(failing("forward", 3))
    before = model.get_weights()
    data = (X,) if method == "predict" else (X, X[:, 0])
    with pytest.raises(Refused):
        getattr(model, method)(*data, callbacks=[mg.callbacks.RollBackOnError()], **RUN)
    for actual, expected in zip(model.get_weights(), before, strict=True):
        close(actual, expected)
    assert np.isfinite(getattr(model, method)(*data, **RUN)).all()


@pytest.mark.slow
def test_roll_back_keeps_the_last_step_when_a_generator_ends():
    def steps(*callbacks):
        model = fragile_model(lambda *_: None)
        batches = ((X[:4], X[:4, 0]) for _ in range(5))
        model.fit(batches, callbacks=list(callbacks), verbose=0, shuffle=False)
        return int(model.optimizer.iterations)

    assert steps(mg.callbacks.RollBackOnError(every=100)) == steps() >= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "at", "error", "settings"),
    [
        ("forward", 1, Refused(1, "died"), {}),
        ("backward", 1, Refused(1, "died"), {}),
        ("backward", 3, KeyboardInterrupt(), {}),
        ("forward", 3, Refused(1, "died"), {"run_eagerly": True}),
        ("backward", 4, Refused(1, "died"), {"steps_per_execution": 2}),
    ],
)
@sweep_on("tensorflow", "backward-1-*", "forward-3-*")
def test_fit_keeps_its_last_good_step_with_no_callback(stage, at, error, settings):
    reference, model = fragile_model(lambda *_: None), fragile_model(failing(stage, at, error))
    model.compile("adam", "mse", **settings)
    reference.compile("adam", "mse", run_eagerly=model.run_eagerly)
    reference.optimizer.build(reference.trainable_variables)
    good = (at - 1) - (at - 1) % settings.get("steps_per_execution", 1)
    for start in range(0, 4 * good, 4):
        reference.train_on_batch(X[start : start + 4], X[start : start + 4, 0])
    with pytest.raises(type(error)) as caught:
        model.fit(X, X[:, 0], shuffle=False, **RUN)
    assert caught.value is error
    same(model, reference)
    model.fit(X[:20], X[:20, 0], **RUN)
    assert int(model.optimizer.iterations) == good + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"]
)
def test_each_method_keeps_its_last_good_step(method):
    broken = []
    op = host(
        "(n)->(n)", lambda x: checked_sqrt(-1) if broken else x, lambda dy: dy, vectorized=True
    )
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2), Total(streams=4), mg.OpLayer(op)]
    )
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    data = [X[:4]] * (1 if "predict" in method else 2)
    for _ in range(2):  # In the function's first step, and in a later one.
        before = snapshot(model)
        broken.append(True)
        with pytest.raises(Refused):
            getattr(model, method)(*data)
        for actual, expected in zip(snapshot(model), before, strict=True):
            close(actual, expected, 0)
        broken.clear()
        getattr(model, method)(*data)


@pytest.mark.slow
def test_ctrl_c_during_a_host_op_in_fit_loses_nothing(ctrl_c):
    calls = []

    def interrupt(stage, _):
        calls.append(stage)
        if len(calls) == 5:
            ctrl_c()
            time.sleep(0.05)

    reference, model = fragile_model(lambda *_: None), fragile_model(interrupt)
    reference.fit(X[:8], X[:8, 0], shuffle=False, **RUN)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 0], shuffle=False, **RUN)
    same(model, reference)


def test_a_model_without_host_ops_is_not_protected_after_its_first_step(monkeypatch):
    host("()->()", identity)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.train_on_batch(X, X[:, 0])
    monkeypatch.setattr(model.train_function, "_protected", pytest.fail)
    monkeypatch.setattr(plugin(), "read", pytest.fail)
    model.train_on_batch(X, X[:, 0])
    assert int(model.optimizer.iterations) == 2


def test_a_failed_host_step_does_not_linger():
    class Once(HostMomentum):
        def step(self, state, x, g):
            fail("step", None)
            return x - 1, state

    fail = failing("step", 1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, bias_initializer="ones")])
    model.compile(Once(), "mse")
    breaks = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: 1 / 0)
    with pytest.raises(Refused):
        model.fit(X, X[:, 0], callbacks=[breaks], **RUN)
    model.train_on_batch(X, X[:, 0])
    close(model.weights[1], [0])


def test_a_host_op_that_first_runs_in_a_later_eager_step_says_what_may_have_moved():
    op = host("()->()", checked_sqrt)
    late = keras.layers.Lambda(lambda x: op(x) if ops.min(x) < 0 else x, output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), late])
    model.compile(run_eagerly=True)
    model.predict_on_batch(np.ones((1, 1)))
    with pytest.raises(Refused) as caught:
        model.predict_on_batch(-np.ones((1, 1)))
    assert "may have advanced" in "".join(caught.value.__notes__)


def test_stop_iteration_is_not_taken_for_the_end_of_the_data():
    with pytest.raises(Exception, match="StopIteration"):
        fragile_model(failing("forward", 2, StopIteration())).fit(X, X[:, 0], **RUN)


@pytest.mark.parametrize("error", [StopIteration(), KeyboardInterrupt()])
def test_roll_back_passes_on_what_keras_or_an_engine_would_swallow(error):
    model = fragile_model(failing("forward", 2, error))
    with pytest.raises(RuntimeError if isinstance(error, Exception) else KeyboardInterrupt):
        model.predict(X, callbacks=[mg.callbacks.RollBackOnError()], **RUN)


def test_roll_back_in_a_driver_leaves_fit_working():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile(keras.optimizers.SGD(0.25), "mse")
    x, callbacks = np.ones((1, 1)), [mg.callbacks.RollBackOnError()]
    mg.fit_full_batch(model, x, 0 * x, max_iterations=1, callbacks=callbacks, verbose=0)
    model.fit(x, 0 * x, verbose=0)
    close(model.weights[0], [[0.25]])


def test_roll_back_forgets_earlier_runs_and_errors():
    model = fragile_model(failing("forward", 1))
    breaks = keras.callbacks.Callback()
    breaks.on_predict_batch_begin = lambda *_, **__: 1 / 0
    stale = mg.callbacks.RollBackOnError()
    with pytest.raises(ZeroDivisionError):
        model.predict(X, callbacks=[stale, breaks], **RUN)
    stale._snapshot.restore = pytest.fail
    try:
        host("()->()", checked_sqrt)(-1.0)
    except Refused:
        with pytest.raises(Refused, match="simulator died"):
            model.predict(X, callbacks=[mg.callbacks.RollBackOnError()], **RUN)
