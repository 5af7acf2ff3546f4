import functools
import pickle
import signal
import threading
import time

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.engine.plugin import plugin
from sample_host_ops import host
from sample_layers import Total
from sample_optimizers import HostMomentum
from support import BACKEND, close, compiled, no_warning, numpy, sgd_step, tensor

FD = mg.FiniteDifference()


class Refused(Exception):
    def __init__(self, code, text):
        super().__init__(f"{text} ({code})")


def checked_sqrt(x):
    if x < 0:
        raise Refused(7, "no root of a negative")
    return np.sqrt(x)


def test_the_users_message_shows_and_the_op_goes_on(run):
    both = run(
        mg.value_and_grad(host("()->()", checked_sqrt, lambda dy, output: dy / (2 * output)))
    )
    with pytest.raises(Exception, match="no root of a negative"):
        numpy(both(tensor(-1))[0])
    close(ops.stack(both(tensor(9))), [3, 1 / 6])


@pytest.mark.parametrize("workers", [1, 4])
def test_retries_repeat_only_failed_calls_on_fresh_arguments(workers):
    calls = []

    def flaky(x):
        calls.append(float(x))
        if x == 1 and calls.count(1) % 3:
            x += 100
            raise Refused(1, "busy")
        return x

    close(host("()->()", flaky, retries=2, workers=workers)(tensor([0, 1, 2])), [0, 1, 2])
    assert sorted(calls) == [0, 1, 1, 1, 2]
    with pytest.raises(Refused):
        host("()->()", flaky, retries=1, workers=workers)(tensor([0, 1, 2]))


def test_ctrl_c_starts_no_further_calls():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    calls = []

    def slow(x):
        calls.append(x)
        if x == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        return x

    op = host("()->()", slow, workers=2, retries=5)
    with pytest.raises(KeyboardInterrupt):
        op(ops.arange(200.0))
    close(op(ops.ones(2)), [1, 1])  # This waits behind anything left in the queue.
    assert len(calls) < 100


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


X = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")
RUN = {"batch_size": 4, "verbose": 0}


@pytest.mark.parametrize(
    ("stage", "at", "every", "good_steps"),
    [("forward", 4, 1, 3), ("backward", 4, 1, 3), ("backward", 1, 1, 0), ("backward", 6, 3, 3)],
)
def test_roll_back_in_fit(stage, at, every, good_steps):
    reference = fragile_model(lambda *_: None)
    reference.optimizer.build(reference.trainable_variables)
    if good_steps:
        reference.fit(X[: 4 * good_steps], X[: 4 * good_steps, 0], shuffle=False, **RUN)
    model = fragile_model(failing(stage, at))
    callbacks = [mg.callbacks.RollBackOnError(every)]
    with pytest.raises(Refused, match="simulator died"):
        model.fit(X, X[:, 0], shuffle=False, callbacks=callbacks, **RUN)
    for actual, expected in zip(snapshot(model), snapshot(reference), strict=True):
        close(actual, expected)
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


def test_roll_back_keeps_the_last_step_when_a_generator_ends():
    def steps(*callbacks):
        model = fragile_model(lambda *_: None)
        batches = ((X[:4], X[:4, 0]) for _ in range(5))
        model.fit(batches, callbacks=list(callbacks), verbose=0, shuffle=False)
        return int(model.optimizer.iterations)

    assert steps(mg.callbacks.RollBackOnError(every=100)) == steps() >= 5


def snapshot(model):
    optimizer = model.optimizer.variables
    return [numpy(variable).copy() for variable in (*model.variables, *optimizer)]


def same(first, second):
    for actual, expected in zip(snapshot(first), snapshot(second), strict=True):
        close(actual, expected)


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


def test_ctrl_c_during_a_host_op_in_fit_loses_nothing():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    calls = []

    def interrupt(stage, _):
        calls.append(stage)
        if len(calls) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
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
    monkeypatch.setattr(type(plugin()), "wait", pytest.fail)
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


@pytest.mark.parametrize("workers", [1, 2])
def test_a_trained_weight_behind_a_dict_is_refused(workers):
    held = {"other": keras.Variable([[2.0]])}
    op = host("()->()", lambda x: x * held["w"].numpy()[0, 0], gradient=FD, workers=workers)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, op, False, "ones")])
    held["w"] = model.weights[0]
    model.compile("sgd", "mse")
    for train in (model.fit, functools.partial(mg.fit_full_batch, model)):
        with pytest.raises(ValueError, match=r"'host' reads the weight .*kernel.*being trained"):
            train(X[:, :1], X[:, :1], verbose=0)
    held["w"] = held["other"]  # Trainable, but nothing trains it.
    close(sgd_step(model, [[1]])[0], [[2]], 1e-4)


def test_wide_integers_do_not_overflow_without_a_word():
    square = host("()->()", lambda n: n * n, dtype="float32")
    scale = host("(),()->()", lambda x, n: x * (n * n), lambda dy, n: (dy * (n * n), None))
    with no_warning():
        close(square(np.int64([100000])), [1e10])
        close(mg.grad(scale)(1.0, np.int64(100000)), 1e10)
        close(host("()->()", lambda n: n.itemsize, dtype="float32")(np.int32(7)), 4)
    model = keras.Sequential([keras.Input((), dtype="int64"), mg.OpLayer(square)])
    if BACKEND != "jax":
        return close(model.predict(np.int64([100000]), verbose=0), [1e10])
    with pytest.warns(UserWarning, match="large int32 values.*set_x64_mode"):
        model.predict(np.int64([100000]), verbose=0)


def test_a_host_op_may_train_a_model_of_its_own():
    def trained_weight(x):
        inner = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        close(sgd_step(inner, [[3]], run_eagerly=True)[0], [[3]])
        return x

    op = host("(n)->(n)", trained_weight, lambda dy: 2 * dy)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, op, False)])
    close(sgd_step(model, [[1]], run_eagerly=True)[0], [[2]])


def test_host_code_sees_numpy_and_the_engine_as_they_are():
    def function(x):
        assert pickle.dumps(np.asarray)
        if BACKEND != "tensorflow":
            return 2 * x
        import tensorflow as tf

        return tf.function(lambda x: tf.gradients(x * x, x)[0])(x).numpy()

    op = host("(n)->(n)", function, lambda dy: dy)
    close(mg.value_and_grad(op)(X[0])[0], 2 * X[0])
    close(keras.Sequential([keras.Input((2,)), mg.OpLayer(op)]).predict_on_batch(X[:1]), 2 * X[:1])


def test_a_host_op_that_first_runs_in_a_later_eager_step_says_what_may_have_moved():
    op = host("()->()", checked_sqrt)
    late = keras.layers.Lambda(lambda x: op(x) if ops.min(x) < 0 else x, output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), late])
    model.compile(run_eagerly=True)
    model.predict_on_batch(np.ones((1, 1)))
    with pytest.raises(Refused) as caught:
        model.predict_on_batch(-np.ones((1, 1)))
    assert "may have advanced" in "".join(caught.value.__notes__)


def test_labels_that_would_meet_every_row_are_pointed_out():
    loss = host("(),(n)->()", lambda label, scores: label * scores[0])
    with pytest.warns(UserWarning, match=r"pairs each row.*\(1\)"):
        loss(X[:, :1], X[:, :1])
    with no_warning():
        loss(X[:, 0], X)


def test_stop_iteration_is_not_taken_for_the_end_of_the_data():
    with pytest.raises(Exception, match="StopIteration"):
        fragile_model(failing("forward", 2, StopIteration())).fit(X, X[:, 0], **RUN)


def identity(x):
    return x


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: host("(n)", identity), "malformed signature"),
        (lambda: host("n->n", identity), "malformed signature"),
        (lambda: host("(n m)->(n)", identity), "malformed signature"),
        (lambda: host("(n),(n)->(n)", identity), r"inputs \(x\).*describes 2"),
        (lambda: host("(n)->(m)", identity), "output dimension 'm'"),
        (lambda: host("()->()", identity, workers=0), "workers=0"),
        (lambda: host("()->()", identity, retries=-1), "retries=-1"),
        (lambda: host("()->()", identity, dtype="text"), "dtype='text'"),
        (lambda: host("()->()", identity, gradient="central"), "gradient='central'"),
        (lambda: host("()->()", identity, identity, gradient=FD), "both `gradient=`"),
        (lambda: host("(2)->(2)", identity)(keras.Input((3,))), r"'x'.*must end in \(2\)"),
        (lambda: host("(n,n)->()", identity)(ops.ones(3)), r"shape \(3,\).*end in \(n, n\)"),
        (lambda: host("(n),(n)->()", lambda a, b: 0)(X, X[:, :1]), r"'b'.*end in \(2\)"),
        (lambda: host("(n),(n)->()", lambda a, b: 0)(X, X[:2]), "do not broadcast"),
        (lambda: host("()->(k)", lambda x, *, k: 0)(X, k=1.5), "option 'k' as a dimension"),
        (lambda: host("(n)->()", identity)(X), r"returned shape \(2,\).*must be \(\)"),
        (lambda: host("()->()", lambda x: 0, vectorized=True)(X), r"must be \(24, 2\)"),
        (lambda: host("()->()", lambda x: None)(X), "returned None"),
        (lambda: host("(n)->(n)", lambda x: np.ma.log(x))(X), "not an array of numbers"),
        (lambda: host("()->(),()", identity)(X), "has 2 outputs"),
        (lambda: host("()->()", identity, dtype="int32")(X), "int32, can't hold"),
        (lambda: host("()->()", identity, lambda dy, z: dy)(X), "asks for 'z'"),
        (lambda: mg.grad(host("(n)->(n)", identity, lambda dy: dy[0]))(X), r"shape \(\) for 'x'"),
        (lambda: mg.grad(host("()->()", identity))(X), "has no backward"),
        (
            lambda: mg.grad(host("()->()", lambda x: np.log(x), gradient=FD))(1e-4),
            "non-finite.*scale",
        ),
    ],
)
def test_mistakes_name_the_op(mistake, message):
    with pytest.raises(Exception, match=rf"(?s)[Hh]ost op 'host'.*{message}"):
        mistake()


def test_bad_settings():
    with pytest.raises(TypeError, match="takes a signature first"):
        mg.host_op(identity)
    for name, value in [("method", "backward"), ("step", 0), ("scale", None)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            mg.FiniteDifference(**{name: value})
    with pytest.raises(ValueError, match="`every`"):
        mg.callbacks.RollBackOnError(0)


def test_a_wrong_result_is_caught_in_compiled_code():
    with pytest.raises(Exception, match=r"'host' returned shape \(1,\)"):
        numpy(compiled(host("(n)->(n)", lambda x: x[:1]))(ops.ones((2, 3))))


@pytest.mark.parametrize("gradient", [None, FD])
def test_a_second_derivative_is_refused(run, gradient):
    backward = None if gradient else lambda dy, x: 2 * dy * x
    square = host("()->()", lambda x: x * x, backward, gradient=gradient)
    with pytest.raises(Exception, match="'host' has no second derivative"):
        run(mg.grad(mg.grad(lambda x: square(x) + x**3)))(tensor(1))


def test_export_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((2,)), mg.OpLayer(host("(n)->(n)", identity))])
    model(X)
    with pytest.raises(Exception, match=r"host.{0,2} can.{0,2}t be exported"):
        if BACKEND == "torch":
            import torch

            torch.export.export(model, (tensor(X),))
        elif BACKEND == "jax":
            import jax

            jax.export.export(jax.jit(lambda x: model(x)))(X)
        else:
            model.export(tmp_path / "exported", verbose=False)


@pytest.mark.parametrize("error", [StopIteration(), KeyboardInterrupt()])
def test_roll_back_passes_on_what_keras_or_an_engine_would_swallow(error):
    model = fragile_model(failing("forward", 2, error))
    with pytest.raises(RuntimeError if isinstance(error, Exception) else KeyboardInterrupt):
        model.predict(X, callbacks=[mg.callbacks.RollBackOnError()], **RUN)


def test_roll_back_forgets_earlier_runs_and_errors():
    model = fragile_model(failing("forward", 1))
    breaks = keras.callbacks.Callback()
    breaks.on_predict_batch_begin = lambda *_, **__: 1 / 0
    stale = mg.callbacks.RollBackOnError()
    with pytest.raises(ZeroDivisionError):
        model.predict(X, callbacks=[stale, breaks], **RUN)
    stale._restore = pytest.fail
    try:
        host("()->()", checked_sqrt)(-1.0)
    except Refused:
        with pytest.raises(Refused, match="simulator died"):
            model.predict(X, callbacks=[mg.callbacks.RollBackOnError()], **RUN)


def test_retries_give_up_on_a_dead_server_together():
    calls = []
    dead = host("()->()", lambda x: calls.append(x) or checked_sqrt(x), workers=4, retries=2)
    with pytest.raises(Refused):
        dead(-ops.ones(200))
    assert len(calls) < 30


def test_weights_in_a_black_box_must_be_frozen():
    inner = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    box = host("(1)->(1)", lambda x: numpy(inner(2 * x[None]))[0], gradient=FD)
    with pytest.raises(ValueError, match="'host' closes over the trainable 'inner'"):
        box(X[:, :1])
    inner.trainable = False
    close(mg.grad(box)(tensor([1])), [2], 1e-4)


WEIGHTS = {}


def test_weights_behind_nested_code_or_a_partial_are_refused(monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHTS", weight := keras.Variable(1.0))
    nested = lambda x: sum(x * float(WEIGHTS) for _ in "a")  # noqa: E731
    for function in (nested, functools.partial(lambda w, x: x * float(w), weight)):
        with pytest.raises(ValueError, match="closes over the trainable"):
            host("()->()", function)(1.0)
