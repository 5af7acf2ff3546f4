import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Affine, Counter, Total
from state_support import QUIET, column, model_of
from support import BACKEND, HAS_REMAT, close, sgd_step, tensor
from sweeps import sweep_on


class Wrapped(keras.Layer):
    def __init__(self, how):
        super().__init__()
        self.how, self.inner = how, Affine(w=3.0, start=2.0, streams=1, name="inner")
        self.inner.build((1, 1))

    def call(self, x):
        return self.how(self.inner, x)


@pytest.mark.parametrize("built", [False, True])
def test_remat_is_refused(built):
    layer = Wrapped(lambda inner, x: keras.remat(inner)(x))
    refusal = pytest.raises(RuntimeError, match=r"'inner' can't advance its state.*remat")
    with refusal if HAS_REMAT else pytest.warns(UserWarning, match="Rematerialization"):
        sgd_step(model_of(layer), [[1]]) if built else layer(column(1))
    close(layer.inner.state, [[2 if HAS_REMAT else 3 * 2 + 1]])


@pytest.mark.parametrize(
    ("how", "state", "gradient"),
    [
        (lambda inner, x: ops.fori_loop(0, 2, lambda _, y: inner(y), x), 28, 9),
        (lambda inner, x: ops.cond(ops.sum(x) > 0, lambda: inner(x), lambda: x), 7, 2),
    ],
)
def test_loops_and_branches_are_right_or_refused(how, state, gradient):
    layer = Wrapped(how)
    if BACKEND == "jax":
        for attempt in (lambda: sgd_step(model_of(layer), [[1]]), lambda: layer(column(1))):
            with pytest.raises(RuntimeError, match="'inner' can't advance its state"):
                attempt()
        state = 2
    else:
        close(sgd_step(model_of(layer), [[1]])[0], gradient)
    close(layer.inner.state, [[state]])


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("method", ["call", "predict", "evaluate", "fit", "open_batch"])
def test_too_many_rows_loses_nothing(method, streams):
    model = model_of(layer := Affine(start=0.0, streams=streams, name="rows"))
    model.set_weights([np.array(5.0), np.full((streams, 1), 7.0)])
    x = np.ones((3, 1), "float32")
    attempts = {
        "call": lambda: model(x),
        "predict": lambda: model.predict(x, **QUIET),
        "evaluate": lambda: model.evaluate(x, x, **QUIET),
        "fit": lambda: model.fit(x, x, **QUIET),
        "open_batch": lambda: model.predict(np.ones((4, 1)), 3, **QUIET),
    }
    with pytest.raises(Exception, match=rf"rows.{{1,3}}has `streams={streams}`.*\({streams}, 1\)"):
        attempts[method]()
    close(layer.w, 5)
    close(layer.state, np.full((streams, 1), 7))


def stepping(step, **kwargs):
    return type("Bad", (Total,), {"step": lambda self, state, x: step(state, x)})(
        name="bad", **kwargs
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x: (x, s + x), r"shape \(\w+, 2\), but it has shape \(2,\).*`streams=`"),
        (lambda s, x: (x, s[:1]), r"shape \(1,\), but it has shape \(2,\)"),
        (lambda s, x: (x, [s]), r"\[<tensor \(2,\)>\], but its state is <tensor \(2,\)>"),
        (lambda s, x: (x, None), "got the new state None"),
        (lambda s, x: (x, ops.cast(s, "int32")), "dtype int32.*dtype float32"),
        (lambda s, x: x, r"Return the pair \(output, new_state\)"),
    ],
)
def test_a_bad_new_state_is_named_when_building_and_changes_nothing(step, message):
    layer = stepping(step)
    for x in (keras.Input((2,)), ops.ones((1, 2))):
        with pytest.raises((TypeError, ValueError), match=f"'bad'.*{message}"):
            layer(x)
    close(layer.state, [0, 0])


def test_a_bad_assignment_changes_nothing():
    layer = Counter(name="count")
    with pytest.raises(ValueError, match="'count' has no state until it is built"):
        _ = layer.state
    layer(column(1))
    for value in [
        0,
        {"calls": 5},
        {"calls": 5, "rows": [1.0]},
        {"calls": 0.5, "rows": 1},
        {"calls": 2**40, "rows": 1},
        {"calls": 5, "rows": "one"},
    ]:
        with pytest.raises(ValueError, match="'count' got"):
            layer.state = value
    layer.state["rows"] += 5  # That edits a copy.
    assert layer.state == {"calls": 1, "rows": 1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Total(streams=0), "streams=0"),
        (lambda: Total(update="never"), "update='never'"),
        (lambda: mg.StatefulLayer(), "must define `initial_state`"),
        (lambda: type("T", (Total,), {"step": lambda self, s, x, t: 0})(), "asks for 't'"),
        (lambda: type("T", (Total,), {"step": lambda self, x, mask: 0})(), "place that gets `x`"),
        (lambda: mg.reset_states([]), "`model`"),
        (lambda: mg.callbacks.ResetStates("batch"), "`every`"),
        (
            lambda: mg.callbacks.ResetStates(3).set_model(
                model_of(Counter(), steps_per_execution=2)
            ),
            "multiple of `steps_per_execution=2`",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_augmented_assignment_rebinds():
    def step(state, x):
        old = state
        state += x
        x *= 0
        return old, state

    layer, x = stepping(step, streams=1), tensor([[1]])
    close(ops.concatenate([layer(x), layer(x), x]), column(0, 1, 1))


@sweep_on("torch", "True")
def test_an_rnn_cell_is_refused(jit):
    class Cell(keras.Layer):
        state_size = 1

        def __init__(self):
            super().__init__()
            self.total = Total(streams=1, name="total")

        def call(self, x, states):
            return self.total(x), states

    model = keras.Sequential([keras.Input((3, 1)), keras.layers.RNN(cell := Cell())])
    cell.total.build((1, 1))
    model.compile(jit_compile=jit)
    with pytest.raises(Exception, match="'total' can't advance its state"):
        model.predict(np.ones((1, 3, 1), "float32"), **QUIET)
    close(cell.total.state, [[0]])


@pytest.mark.parametrize("setting", [{"update": "training"}, {"streams": 3}, {"resettable": False}])
def test_a_setting_that_a_file_would_forget_is_fixed(setting):
    layer, ((name, value),) = Total(), setting.items()
    before = getattr(layer, name)
    with pytest.raises(mg.Refusal, match=f"can't change `{name}`.*Pass `{name}={value!r}`"):
        setattr(layer, name, value)
    assert getattr(layer, name) == before
    setattr(layer, name, before)


def test_a_constructor_may_change_a_setting():
    class Learned(Total):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.update = "training"

    copy = Learned.from_config(Learned(streams=1).get_config())
    for training, total in ((False, 1), (True, 1), (True, 2)):
        close(copy(ops.ones((1, 1)), training=training), [[total]])


def test_an_initial_integer_does_not_wrap():
    class Wide(Total):
        def initial_state(self, input_shape):
            return 2**32 + 5

    with pytest.raises(OverflowError, match="beyond int32 in its initial state"):
        Wide().build((1, 1))
