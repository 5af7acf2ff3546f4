import functools

import multigrad as mg
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from sample_layers import Affine, Total
from sample_ops import tripled_slope
from support import BACKEND, close, compilations, compiled, numpy, reloaded, sgd_step, tensor
from sweeps import sweep_on

register = keras.saving.register_keras_serializable("recurrent")
X = np.random.default_rng(0).normal(size=(3, 5, 2)).astype("float32")


def unrolled(x, mask, w, start):
    """Returns the outputs of y = w·state + x, the last state, and the slope of their sum by w."""
    state, slope, outputs, total = np.zeros_like(x[:, 0]) + start, 0, [], 0
    for step, is_on in zip(x.swapaxes(0, 1), mask.T[..., None], strict=True):
        slope, state = (
            np.where(is_on, state + w * slope, slope),
            np.where(is_on, w * state + step, state),
        )
        outputs.append(state * is_on)
        total += np.sum(slope * is_on)
    return np.stack(outputs, 1), state, total


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.integers(1, 3),
    st.integers(1, 5),
    st.sampled_from([None, 3]),
    st.booleans(),
    st.integers(0, 99),
)
def test_outputs_state_and_gradients_match_numpy(rows, length, streams, is_masked, seed):
    mask = np.random.default_rng(seed).uniform(size=(rows, length)) < (0.7 if is_masked else 1)
    x, cell = X[:rows, :length] * mask[..., None], Affine(0.5, 1.0, streams=streams)
    model = keras.Sequential(
        [keras.Input((None, 2)), *[layers.Masking()] * is_masked, mg.Recurrent(cell)]
    )
    model.add(layers.Lambda(lambda y: y * 1))  # It drops the mask, which would rescale the loss.
    outputs, state, slope = unrolled(x, mask, 0.5, 1)
    close(model.predict(x, verbose=0), outputs, 1e-5)
    close(
        cell.state, np.concatenate([state, np.ones((3 - rows, 2))]) if streams else np.ones(2), 1e-5
    )
    mg.reset_states(model)
    close(sgd_step(model, x)[0], slope, 1e-4)


def test_a_sequence_cut_into_batches():
    layer = mg.Recurrent(Affine(0.5, 1.0, streams=3))
    layer.build(X.shape)
    model = keras.Sequential([keras.Input((None, 2)), layer])
    parts = [model.predict_on_batch(X[:, start:stop]) for start, stop in ((0, 2), (2, 3), (3, 5))]
    close(np.concatenate(parts, 1), unrolled(X, np.ones((3, 5), bool), 0.5, 1)[0], 1e-5)
    before = layer.layer.state
    close(sgd_step(model, X)[0], unrolled(X, np.ones((3, 5), bool), 0.5, before)[2], 1e-4)


def test_update_and_the_last_output():
    cell, x = Total(streams=2, update="training"), np.float32([[[1], [0], [2], [0]], [[0]] * 4])
    model = keras.Sequential([layers.Masking(), mg.Recurrent(cell, return_sequences=False)])
    close(model(x), [[3], [0]])
    close(cell.state, [[0], [0]])
    model(x, training=True)
    close(cell.state, [[3], [0]])
    close(mg.Recurrent(Total(), return_sequences=False)(x), [[3], [0]])


@mg.host_op("(n)->(n)")
def host_copy(x):
    return x


@host_copy.backward
def _(dy):
    return 2 * dy


@register
class Mixed(mg.StatefulLayer):
    """Nests, a sublayer that is built late, an op and a host op."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")

    def initial_state(self, input_shape):
        return {"sum": ops.zeros(1), "steps": 0}

    def step(self, state, x):
        total = tripled_slope(state["sum"]) + host_copy(self.dense(x["a"])) * x["b"][:, None]
        return (total, state["steps"]), {"sum": total, "steps": state["steps"] + 1}


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@sweep_on("jax tensorflow", "float32")
def test_nests_sublayers_and_rules(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    inputs = [keras.Input((None, 1)), keras.Input((None,))]
    totals, steps = mg.Recurrent(Mixed())({"a": layers.Masking()(inputs[0]), "b": inputs[1]})
    assert totals._keras_mask is not None and steps._keras_mask is not None
    x = (np.float32([[[1], [0], [2], [4]]]), np.ones((1, 4), "float32"))
    found = reloaded(keras.Model(inputs, [totals, steps]), tmp_path).predict(list(x), verbose=0)
    close(found[0], [[[1], [0], [3], [7]]])
    assert found[1].tolist() == [[0, 0, 1, 2]]
    close(
        sgd_step(keras.Model(inputs, totals[:, -1]), x, jit_compile="auto")[0],
        [[2 * (9 + 3 * 2 + 4)]],
    )


@register
class Dropping(mg.StatefulLayer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.drop, self.w = mg.random.Dropout(0.5, seed=3), self.add_weight((8,), "ones")

    def initial_state(self, input_shape):
        return 0.0

    def step(self, state, x, training):
        return self.drop(self.w * x, training=training), state


@pytest.mark.slow
@sweep_on("jax tensorflow", "False")
@sweep_on("torch", "True")
def test_portable_dropout_draws_anew_at_each_step(jit, tmp_path):
    alone, x = mg.random.Dropout(0.5, seed=3), np.ones((2, 3, 8), "float32")
    masks = np.stack([numpy(alone(x[:, 0], training=True)) for _ in range(6)], 1)
    model = keras.Sequential([keras.Input((3, 8)), mg.Recurrent(Dropping())])
    close(model(x), x)
    close(sgd_step(model, x, jit_compile=jit)[0], masks[:, :3].sum((0, 1)))
    loaded = reloaded(model, tmp_path, compile=False)
    close(mg.grad(lambda: loaded(x, training=True), wrt=loaded)()[0], masks[:, 3:].sum((0, 1)))


@pytest.mark.slow
def test_the_step_is_traced_as_often_at_any_length():
    class Counted(Total):
        def step(self, state, x):
            calls.append(1)
            return super().step(state, x)

    counts = []
    for length in (3, 30):
        calls, layer = [], mg.Recurrent(Counted())
        close(compiled(layer)(ops.ones((1, length)))[0, -1], length)
        counts.append(len(calls) - length * (BACKEND in ("torch", "mlx")))  # They have no loop.
    assert counts[0] == counts[1]


def cell_of(step, **parts):
    cell = type("Cell", (Total,), {"step": lambda self, state, x: step(self, state, x)})()
    for name, part in parts.items():
        setattr(cell, name, part)
    return cell


def stepping(step, **parts):
    return mg.Recurrent(cell_of(step, **parts))(X)


def around(sublayer):
    return cell_of(lambda cell, state, x: (cell.inner(x), state), inner=sublayer)


def summing():
    return layers.Dense(1, use_bias=False, kernel_initializer="ones")


@pytest.mark.slow
def test_the_step_and_its_sublayers_see_the_mask_within_a_time_step():
    class Counting(Total):
        def step(self, state, x, mask):
            return ops.sum(ops.cast(mask, "float32"), 1), state

    words, x = keras.Input((None, 2, 1)), np.float32([[[2, 0], [0, 0], [4, 6]]])[..., None]
    inner = mg.Recurrent(Total(), return_sequences=False)
    cells = Counting(), around(inner)
    model = keras.Model(words, [mg.Recurrent(cell)(layers.Masking()(words)) for cell in cells])
    counts, totals = model.predict(x, verbose=0)
    close(counts, [[1, 0, 2]])
    close(totals, [[[2], [0], [10]]])
    means = mg.Recurrent(around(layers.GlobalAveragePooling1D()))(layers.Masking()(x))
    close(means, [[[2], [0], [5]]])


@pytest.mark.slow
def test_a_repeated_eager_call_is_not_compiled_again_but_sees_each_change():
    cell = cell_of(lambda cell, state, x: (y := state + cell.rate * tripled_slope(x), y), rate=1.0)
    layer, x = mg.Recurrent(cell), tensor(X)
    slopes = 3 * np.ones_like(X).cumsum(1)[:, ::-1]
    for cell.rate in (1.0, 2.0):
        for f, expected in ((layer, X.cumsum(1)), (mg.grad(layer), slopes)):
            close(f(x), cell.rate * expected, 1e-5)
            assert compilations(functools.partial(f, x)) == 0


def clipped_as_one(x):
    return x / ops.maximum(1.0, ops.sqrt(ops.sum(x * x)) / 1000)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: ops.where(x > 10, ops.mean(x, 0), x),
        lambda x: ops.tanh(ops.where(x < -10, x - ops.flip(x, 0), x)),
        lambda x: ops.where(ops.max(x) > 10, 2 * x, x),
        clipped_as_one,
        lambda x: host_copy(x) - ops.mean(host_copy(x), 0),
    ],
)
def test_a_step_that_mixes_rows_beyond_a_threshold_or_a_host_op_is_refused(mix):
    with pytest.raises(mg.Refusal, match="lets one row affect another"):
        stepping(lambda _, state, x: (mix(x), state))


def test_a_step_that_mixes_rows_only_in_training_is_refused_there():
    class Centered(Total):
        def step(self, state, x, training):
            return (x - ops.mean(x, 0) if training else x), state

    layer = mg.Recurrent(Centered())
    close(layer(X), X)
    with pytest.raises(mg.Refusal, match="lets one row affect another"):
        layer(X, training=True)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["iterate", "anderson"])
@sweep_on("jax", "iterate")
@sweep_on("tensorflow", "anderson")
def test_a_solver_in_the_step_does_not_count_as_mixing_rows(solver):
    double = mg.ops.fixed_point.with_options(fn=lambda z, x: z / 2 + x, solver=solver)
    close(stepping(lambda _, state, x: (double(x, (x,)) - x, state)), X, 1e-4)


def test_padding_does_not_move_batch_statistics():
    norm = layers.BatchNormalization(momentum=0.5)
    x = np.float32([[1, 2, 0], [3, 0, 0]])[..., None].repeat(2, -1)
    model = keras.Sequential([keras.Input((None, 2)), layers.Masking(), mg.Recurrent(around(norm))])
    sgd_step(model, x)
    close(norm.moving_mean, [0.5 * (0.5 * 2) + 0.5 * 2] * 2, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, 2])
@sweep_on("tensorflow", "2")
@sweep_on("jax", "None")
def test_padding_does_not_reach_the_gradient(checkpoint, tmp_path):
    model = keras.Sequential([keras.Input((None, 2)), layers.Masking()])
    model.add(mg.Recurrent(Normalizing(), checkpoint=checkpoint))
    model.add(layers.Lambda(lambda y: y * 1))  # It drops the mask, which would rescale the loss.
    x = np.float32([[[0, 0], [3, 4], [0, 0]], [[0, 0], [0, 2], [5, 0]], [[0, 0]] * 3])
    # The outputs are w·u for the first unit vector u of a row, and w·(u + v) for the second.
    for rows, wanted in ((x, 1.4 + 1 + 2), (x[:, :2], 1.4 + 1), (0 * x, 0)):
        close(sgd_step(model, rows)[0], wanted, 1e-5)
    slopes = mg.grad(lambda x: model.layers[1](x, mask=ops.any(x != 0, axis=-1)))(tensor(x))
    close(numpy(slopes)[~x.any(-1)], np.zeros((6, 2)))
    inner = keras.Sequential(model.layers[:2])
    inner.build(x.shape)
    assert reloaded(inner, tmp_path).layers[1].checkpoint == checkpoint


@register
class Normalizing(Total):
    """On padding its slope is infinite, by the input and by the weight."""

    def build(self, input_shape):
        self.w = self.add_weight((), "ones")

    def step(self, state, x):
        state = state + self.w * x / ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True))
        return state, state


def test_padding_within_a_time_step_does_not_reach_it_either():
    cell = cell_of(
        lambda cell, s, x: (cell.sum(cell.pool(x)), s),
        sum=summing(),
        pool=layers.GlobalAveragePooling1D(),
    )
    model = keras.Sequential([layers.Masking(), mg.Recurrent(cell)])
    model(x := np.float32([[[2, 0], [0, 0], [4, 6]]])[..., None])
    close(mg.grad(lambda: model(x), wrt=model)()[0], [[2 + 5]])


def test_a_step_may_assign_a_variable_that_it_does_not_hold():
    calls = keras.Variable(0.0, trainable=False)
    close(
        stepping(lambda _, state, x: (x * calls.assign_add(1.0), state)),
        X * np.arange(1, 6)[:, None],
    )
    close(calls, 5)


def test_freezing_reaches_the_cell_s_sublayers():
    cell = around(summing())
    cell.inner.build((None, 2))  # On TensorFlow, a weight that is made frozen can't be thawed.
    model = keras.Sequential([keras.Input((5, 2)), mg.Recurrent(cell, trainable=False)])
    assert not model.trainable_weights
    close(mg.grad(lambda: model(X), wrt=[cell.inner.kernel])()[0], X.sum((0, 1))[:, None], 1e-5)
    cell.inner.trainable = True
    close(sgd_step(model, X)[0], X.sum((0, 1))[:, None], 1e-5)


def test_a_keras_cell_does_not_keep_its_dropout_mask():
    inner = layers.SimpleRNNCell(64, None, False, "identity", "zeros", dropout=0.5, seed=1)
    cell = cell_of(lambda cell, state, x: (cell.inner(x, [state])[0], state), inner=inner)
    layer, x = mg.Recurrent(cell), ops.ones((1, 2, 64))
    masks = np.concatenate([numpy(layer(x, training=True))[0] for _ in range(2)])
    alone = np.concatenate([numpy(cell(x[:, 0], training=True)) for _ in range(2)])
    assert len(np.unique([*masks, *alone], axis=0)) == 6


def test_learned_state_in_a_step():
    class Offset(mg.StatefulLayer):
        def initial_state(self, input_shape):
            return 0.0

        def step(self, state, x):
            return x + state, state + ops.sum(x)

    offset = Offset(update="training", resettable=False)
    cell = cell_of(lambda cell, s, x: (cell.sum(cell.offset(x)), s), offset=offset, sum=summing())
    model = keras.Sequential([keras.Input((None, 1)), mg.Recurrent(cell)])
    close(sgd_step(model, np.float32([[[1], [2], [4]]]))[0], [[1 + 3 + 7]])
    close(offset.state, 7)


def test_the_dtype_of_the_outputs():
    half = Total(dtype="mixed_float16")
    assert ops.dtype(mg.Recurrent(half)(X)) == "float16"
    close(mg.Recurrent(half, dtype="float32")(X), X.cumsum(1), 1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.Recurrent(layers.Dense(1)), "must be a `multigrad.StatefulLayer`"),
        (lambda: mg.Recurrent(Total(), return_sequences="yes"), "`return_sequences`"),
        (lambda: mg.Recurrent(Total(), checkpoint=0), "`checkpoint`"),
        (lambda: mg.Recurrent(Total())(X[:, 0, 0]), r"\(batch, time, ...\)"),
        (lambda: mg.Recurrent(Mixed())({"a": X, "b": X[:, 1:, 0]}), "share their batch and time"),
        (lambda: mg.Recurrent(Total())(X[:, :3], mask=ops.ones(3, "bool")), "masks that share"),
        (lambda: mg.Recurrent(Total())(X, mask=ops.ones((3, 4), "bool")), "masks that share"),
        (lambda: mg.Recurrent(Total(activity_regularizer="l2")), "Pass it to `Recurrent`"),
        (lambda: stepping(lambda _, state, x: (ops.ones(3), state)), "reduce over the batch"),
        (lambda: stepping(lambda _, state, x: (1.0, state)), "reduce over the batch"),
        (lambda: stepping(lambda _, state, x: (x - x[0], state)), "affect another"),
        (lambda: stepping(lambda _, state, x: (x - ops.min(x), state)), "affect another"),
        (lambda: stepping(lambda _, state, x: (x > ops.mean(x), state)), "affect another"),
        (lambda: stepping(lambda _, s, x: (ops.reshape(x, (2, 3)), s)), "is not the batch"),
        (lambda: mg.Recurrent(Total(streams=2))(X), "streams=2"),
        (lambda: stepping(lambda _, state, x: (x, ops.sum(state + x, 0))), "reduce over the batch"),
        (
            lambda: stepping(lambda _, state, x: (x, state + ops.mean(x, 0))),
            "reduce over the batch",
        ),
        (
            lambda: stepping(lambda cell, s, x: (cell.inner(x), s), inner=Total(streams=3)),
            "second stateful",
        ),
        (
            lambda: stepping(
                lambda cell, s, x: (cell.cost(x), s), cost=layers.ActivityRegularization(1)
            ),
            "add a loss",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@register
class Shaped(Total):
    def compute_output_shape(self, input_shape):
        return input_shape


def test_time_distributed_is_refused_but_its_file_opens(tmp_path):
    model = keras.Sequential([keras.Input((5, 2)), layers.TimeDistributed(Shaped(streams=3))])
    loaded = reloaded(model, tmp_path)
    for run in (model, loaded.predict_on_batch):
        with pytest.raises(ValueError, match=r"inside `TimeDistributed`.*multigrad\.Recurrent"):
            run(X)
    close(mg.Recurrent(loaded.layers[0].layer)(X), X.cumsum(1))


def test_time_distributed_takes_what_carries_no_state():
    close(layers.TimeDistributed(mg.Recurrent(Total()))(tensor(X)), X.cumsum(2))
