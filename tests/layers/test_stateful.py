import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from multigrad.engine.tensors import dtype_of
from sample_host_ops import host
from sample_layers import Affine, Counter, Total, register
from sample_ops import product, scale_layer, tripled_slope
from sample_optimizers import Momentum
from state_support import QUIET, column, model_of
from support import (
    BACKEND,
    IS_STATELESS,
    close,
    compiled,
    native_grad,
    refusal_on,
    reloaded,
    sgd_step,
    tensor,
)
from sweeps import sweep_on


def test_a_short_batch_advances_only_its_rows():
    layer = Total(streams=2)
    layer(column(1, 2))
    close(layer(column(10)), [[11]])
    close(layer.state, [[11], [2]])


def test_predict_at_another_batch_size():
    model = model_of(scale_layer(product, 1.0), Total(streams=4))
    model.fit(np.ones((8, 1)), np.ones((8, 1)), batch_size=4, **QUIET)
    mg.reset_states(model)
    close(model.predict(column(2, 5), batch_size=1, **QUIET), [[2], [7]])


@pytest.mark.inductor
def test_the_gradient_uses_the_state_before_it_was_overwritten(jit, monkeypatch, request):
    if jit and BACKEND == "torch":  # Lowers the optimizer's update as Inductor does for a GPU.
        from torch._inductor import config
        from torch._inductor.graph import BackendFeature, GraphLowering

        has = GraphLowering.has_feature
        monkeypatch.setattr(
            GraphLowering,
            "has_feature",
            lambda self, device, feature: (
                feature is BackendFeature.FOREACH or has(self, device, feature)
            ),
        )
        monkeypatch.setattr(GraphLowering, "register_operation_list", lambda self, names: None)
        request.addfinalizer((stack := contextlib.ExitStack()).close)
        stack.enter_context(config.patch(fx_graph_cache=False))
    model = model_of(layer := Affine(w=3.0, start=2.0, streams=1))
    close(sgd_step(model, [[1]], loss="mse", jit_compile=jit)[0], 28)
    close(layer.state, [[7]])


def test_the_gradient_survives_the_update_and_stops_at_the_state():
    model = model_of(scale_layer(product, 2.0), keras.layers.Rescaling(1, 1), Total(streams=1))
    close(model(column(1)), [[3]])
    with mg.preserve_states(model):
        y, dx = mg.value_and_grad(model)(column(3))
    close(y, [[10]])
    close(dx, [[2]])
    close(sgd_step(model, [[3]])[0], 3)
    layer = Total(streams=1)
    with refusal_on(
        "mlx", "exactly once inside MLX's own"
    ):  # It may be `mx.compile`, for all we see.
        close(native_grad(lambda x: layer(x) + 10 * layer(x), tensor([[1]])), [[11]])
        close(layer.state, [[2]])


def test_nested_reset():
    inner = keras.Sequential([keras.Input((1,)), Total(streams=1)])
    model = model_of(Total(streams=1), inner)
    outputs = [model(column(1)), model(column(1)), mg.reset_states(model) or model(column(1))]
    close(ops.concatenate(outputs), column(1, 3, 1))


def test_keras_rnns_are_reset_and_preserved():
    rnn = keras.layers.SimpleRNN(1, None, False, "ones", "ones", stateful=True)
    model = keras.Sequential([keras.Input((1, 1), batch_size=1), rnn])
    x = np.ones((1, 1, 1), "float32")
    model(x)
    with pytest.raises(ZeroDivisionError), mg.preserve_states(model):
        close(model(x), [[2]])
        _ = 1 / 0
    close(model(x), [[2]])
    mg.reset_states(model)
    close(model(x), [[1]])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale, self.counter = scale_layer(product, 1.0), Counter()

    def call(self, x):
        return self.counter(self.counter(self.scale(x)))


@pytest.mark.slow
@pytest.mark.parametrize("together", [1, 2])
@pytest.mark.parametrize("kind", ["functional", "subclassed"])
@sweep_on("jax tensorflow", "functional-1", "subclassed-2")
def test_state_advances_once_per_call_in_every_method(kind, together):
    model = Subclassed()
    counter = model.counter
    if kind == "functional":
        inputs = keras.Input((1,))
        model = keras.Model(inputs, model.call(inputs))
    model.compile("sgd", "mse", steps_per_execution=together)
    x = np.ones((5, 1), "float32")
    model.fit(x, x, batch_size=2, validation_data=(x, x), **QUIET)
    assert counter.state == {"calls": 12, "rows": 20}
    model.predict(x, batch_size=2, **QUIET)
    model.compile("sgd", "mse")  # On JAX, Keras runs these methods only with single steps.
    model.train_on_batch(x, x), model.test_on_batch(x, x), model.predict_on_batch(x), model(x)
    assert counter.state == {"calls": 26, "rows": 70}
    assert counter.state["calls"].dtype == np.int32


def test_update_only_in_training_and_frozen_weights():
    model = model_of(
        scale_layer(product, 1.0), layer := Total(streams=1, update="training", trainable=False)
    )
    close(model.predict(column(5, 6), batch_size=1, **QUIET), column(5, 6))
    model.fit(column(1, 2), column(0, 0), batch_size=1, validation_data=(column(9),) * 2, **QUIET)
    close(layer.state, [[3]])


def test_step_names_training_and_mask():
    class Masked(mg.StatefulLayer):
        def initial_state(self, input_shape):
            return (0, False)

        def step(self, state, x, mask, training):
            return x, (state[0] + ops.sum(ops.cast(mask, "int32")), training)

    model = keras.Sequential([keras.layers.Embedding(3, 1, mask_zero=True), layer := Masked()])
    layer.supports_masking = True
    model.compile("sgd", "mse")
    model.fit(np.array([[1, 2, 0], [1, 0, 0]]), np.ones((2, 3, 1)), **QUIET)
    assert layer.state == (3, True)


@register
class Rich(mg.StatefulLayer):
    def __init__(self, gain, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain
        self.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        self.w = self.add_weight(shape=(), initializer="ones")

    def initial_state(self, input_shape):
        return ops.zeros(input_shape[1:])

    def step(self, state, x):
        assert {ops.dtype(value) for value in (state, x, self.w, self.dense(x))} == {"float32"}
        y = state + self.gain * tripled_slope(self.w * self.dense(x))
        return y, y


@register
class Configured(Total):
    def __init__(self, label="a", **kwargs):
        super().__init__(**kwargs)
        self.label = label

    def get_config(self):
        return {**super().get_config(), "label": self.label}


def test_subclasses_save_with_weights_and_sublayers(tmp_path):
    model = model_of(Rich(2.0, streams=2), Configured("b", streams=2, update="training"))
    model(column(1, 2))
    model = reloaded(model, tmp_path)
    close(model(column(1)), [[4]])
    assert (model.layers[1].label, model.layers[1].update) == ("b", "training")
    close(np.ravel(sgd_step(model, [[1]])[0]), [6])


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_keeps_counting(policy):
    keras.config.set_dtype_policy(policy)
    model = model_of(keras.layers.Identity(), layer := Rich(1.0, streams=1))
    layer.state = [[4096]]
    model.predict(np.ones((3, 1)), batch_size=1, **QUIET)
    assert ops.dtype(model(column(1))) == policy.removeprefix("mixed_")
    close(layer.state, [[4100]])


def test_a_host_op_in_a_step():
    doubled = host("()->()", lambda x: 2 * x, lambda dy: 5 * dy)

    class Hosted(Total):
        def step(self, state, x):
            return (state + doubled(x),) * 2

    model = model_of(scale_layer(product, 1.0), layer := Hosted(streams=2))
    close(sgd_step(model, [[1], [2]])[0], 15)
    close(layer.state, [[2], [4]])


@pytest.mark.parametrize(("every", "seen"), [("epoch", [1, 2, 3, 4, 5]), (2, [1, 2, 1, 2, 1])])
def test_the_reset_callback_keeps_validation_apart(every, seen):
    model = model_of(scale_layer(product, 1.0), layer := Total(streams=1))
    log = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: log.append(layer.state.item())
    )
    callbacks = [mg.callbacks.ResetStates(every), spy]
    x, validation = np.ones((5, 1)), (column(10, 10), column(10, 20))
    history = model.fit(
        x, x, 1, 2, validation_data=validation, callbacks=callbacks, **QUIET
    ).history
    assert log == seen * 2
    assert history["val_loss"] == [0, 0]
    close(model.predict(x, 1, callbacks=callbacks, **QUIET), column(*seen))
    close(layer.state, [[seen[-1]]])


def test_a_callback_may_hold_the_layer_itself():
    model = model_of(scale_layer(product, 1.0), layer := Total(streams=1))

    def double(batch, logs):
        layer.state = 2 * layer.state

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=double)
    model.fit(np.ones((3, 1)), np.ones((3, 1)), 1, callbacks=[callback], **QUIET)
    close(layer.state, [[14]])


ACTIONS = st.tuples(
    st.sampled_from(["call", "fit", "evaluate", "predict", "reset", "reload", "assign", "aside"]),
    st.integers(1, 7),
    st.integers(1, 3),
)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(ACTIONS, min_size=4, max_size=8), st.sampled_from(["always", "training"]))
@sweep_on("tensorflow")
def test_any_sequence_of_uses_follows_a_numpy_model(actions, update):
    model = model_of(Affine(w=0.5, start=1.0, streams=3, update=update))
    state = np.ones((3, 1))
    for step, (action, rows, batch_size) in enumerate(actions):
        x = np.random.default_rng(step).normal(size=(rows, 1)).astype("float32")
        x = x[:batch_size] if action in ("call", "aside") else x
        after, outputs = state.copy(), []
        for start in range(0, len(x), batch_size):
            batch = x[start : start + batch_size]
            outputs.append(0.5 * after[: len(batch)] + batch)
            if update == "always" or action == "fit":
                after[: len(batch)] = outputs[-1]
        expected = np.concatenate(outputs)
        if action == "call":
            close(model(x), expected)
        elif action == "predict":
            close(model.predict(x, batch_size, **QUIET), expected)
        elif action == "evaluate":
            close(model.evaluate(x, expected, batch_size, **QUIET), 0)
        elif action == "fit":
            close(model.fit(x, expected, batch_size, shuffle=False, **QUIET).history["loss"], [0])
        elif action == "reset":
            mg.reset_states(model)
            after = np.ones((3, 1))
        elif action == "assign":
            model.layers[0].state = after = np.full((3, 1), rows * 1.0)
        elif action == "aside":
            with mg.preserve_states(model):
                close(model(x, training=True), expected)
            after = state
        else:
            with tempfile.TemporaryDirectory() as folder:
                model, after = reloaded(model, Path(folder)), state
        state = after
        close(model.layers[0].state, state)


@pytest.mark.slow
def test_a_step_adds_no_graph_break():
    layer = Total(streams=2)
    layer.build((2, 1))
    assert (
        dtype_of(np.ones(1, "float32")) == "float32"
    )  # It must leave nothing that Dynamo can't read.
    step = compiled(lambda x: layer.call(x), fullgraph=True)
    if IS_STATELESS:  # Its compiled code takes the state as an argument.
        step = compiled(lambda x: layer.stateless_call([], [ops.zeros((2, 1))], x)[0])
    close(step(ops.ones((2, 1))), [[1], [1]])


def test_state_comes_before_a_layer_that_needs_values_to_be_built():
    class Shifted(mg.StatefulLayer):
        def initial_state(self, _):
            return ops.ones(1)

        def step(self, state, x):
            return x + state, 2 * state

    def settle(x):
        return mg.ops.fixed_point(x, (x,), fn=lambda z, x: z / 2 + x)

    model = keras.Sequential([keras.Input((1,)), Shifted(), keras.layers.Lambda(settle, (1,))])
    model.compile(loss="mae")
    close(model.evaluate(np.ones((2, 1)), np.zeros((2, 1)), batch_size=1, verbose=0), 5, 1e-5)


class Pooling(mg.StatefulLayer):
    def __init__(self):
        super().__init__()
        self.pool, self.supports_masking = keras.layers.GlobalAveragePooling1D(), True

    def initial_state(self, _):
        return 0.0

    def step(self, state, x):
        return self.pool(x), state

    def compute_mask(self, inputs, mask):
        return None


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_mask_reaches_sublayers(policy):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.Masking(), Pooling()])
    x = np.float32([2, 4, 0, 0]).reshape(1, 4, 1)
    close(model(x), [[3]])
    close(np.float32(model.predict(x, verbose=0)), [[3]])


@pytest.mark.slow
def test_each_in_place_operator_rebinds(run):
    class Each(mg.StatefulLayer):
        def initial_state(self, _):
            return 0.0

        def step(self, state, x):
            old = a = b = c = d = e = f = g = x[0]
            bits = h = i = j = x[1]
            a += 2; b -= 2; c *= 2; d /= 2; e //= 2; f %= 2; g **= 2  # fmt: skip  # noqa: E702
            h &= 6; i |= 6; j ^= 6  # fmt: skip  # noqa: E702
            before = state
            state += 1
            return [
                ops.stack([old, a, b, c, d, e, f, g, before]),
                ops.stack([bits, h, i, j]),
            ], state

    layer, x = Each(), [tensor(5), tensor(5, "int32")]
    layer.build([(), ()])
    step = layer.call if not IS_STATELESS else lambda x: layer.stateless_call([], [0.0], x)[0]
    floats, integers = run(step)(x)
    close(floats, [5, 7, 3, 10, 2.5, 2, 1, 25, 0])
    close(integers, [5, 4, 7, 3])


def test_calls_from_several_threads_all_count():
    layer, x = Counter(), tensor([[1]])
    layer.build((1, 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: layer(x), range(200)))
    assert layer.state["calls"] == 200


def test_integer_state_is_stored_where_xla_can_reach_it(tmp_path):
    seen = []

    class Counting(Momentum):
        def initial_state(self, x):
            return 0

        def step(self, state, x, g):
            seen.append(ops.dtype(state))
            return x, state + 1

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), counter := Counter()])
    model.compile(Counting(), "mse")
    model.fit(np.ones((3, 1)), np.ones((3, 1)), batch_size=1, verbose=0)
    stored = {counter.weights[0].dtype, model.optimizer.variables[-1].dtype}
    assert stored == {"int64" if BACKEND == "tensorflow" else "int32"}
    assert set(seen) == {"int32"} and counter.state["calls"].dtype == np.int32
    for dtype in ("int32", "int64"):  # As a file from any backend or version holds it.
        counter.load_own_variables({"0": np.array(7, dtype), "1": np.array(0.0)})
        assert counter.state["calls"] == 7
