"""`capture`, and derivatives by a place."""

import multigrad as mg
import keras
import numpy as np
import pytest
from inner_models import B1, HIDDEN, KINDS, OUTPUT, W1, W2, Apply, X, half_squares, network, scaling
from keras import layers, ops
from scipy.special import softmax
from support import BACKEND, HAS_REMAT, close, compiled, numpy, on_gpu, sgd_step, tensor
from sweeps import sweep_on

SLOPE = OUTPUT @ W2.T  # Of half the sum of squares, by the hidden layer's output.
ONE = np.ones((1, 1), "float32")
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])


@eager_and_compiled
@pytest.mark.parametrize("kind", KINDS)
def test_an_activation_and_its_gradient_in_each_kind_of_model(kind, wrap):
    model, first, _ = network(kind)
    place = mg.output_of(first)
    both = mg.grad(mg.capture(half_squares(model), place), has_aux=True, wrt=place)
    slope, hidden = wrap(both)(tensor(X))
    close(hidden, HIDDEN)
    close(slope, SLOPE, 1e-5)


def test_places_and_variables_share_a_nest():
    model, first, second = network()
    wrt = {"in": mg.input_of(first), "both": (mg.input_of(second), second), "bias": first.bias}
    found = mg.grad(half_squares(model), wrt=wrt)(X)
    close(found["in"], (SLOPE * (HIDDEN > 0)) @ W1.T, 1e-5)
    close(found["both"][0], SLOPE, 1e-5)
    close(found["both"][1][0], HIDDEN.T @ OUTPUT, 1e-5)
    close(found["bias"], (SLOPE * (HIDDEN > 0)).sum(0), 1e-5)


@pytest.mark.parametrize("place", [mg.output_of, mg.input_of])
def test_a_loss_may_use_a_captured_value(place):
    model, first, second = network("subclassed")
    place = place(first if place is mg.output_of else second)

    def loss():
        return ops.sum(mg.capture(model, place)(X)[1] ** 2) / 2

    by_place, by_bias = mg.grad(loss, wrt=(place, first.bias))()
    close(by_place, HIDDEN)
    close(by_bias, HIDDEN.sum(0))


def test_each_run_of_a_shared_layer():
    shared = scaling(3)
    thrice = lambda x: shared(shared(shared(x)))  # noqa: E731
    places = [mg.output_of(shared, call) for call in (0, -1, "all")]
    slopes, values = mg.grad(mg.capture(thrice, places), has_aux=True, wrt=places)(ONE)
    close(np.ravel([numpy(x) for x in keras.tree.flatten(values)]), [3, 27, 3, 9, 27])
    close(np.ravel([numpy(x) for x in keras.tree.flatten(slopes)]), [9, 1, 9, 3, 1])


def test_every_transform_takes_a_place():
    model, first, _ = network()
    place, loss, way = mg.output_of(first), half_squares(model), np.float32(HIDDEN + 1)
    _, pull = mg.vjp(model, X, wrt=place)
    close(pull(OUTPUT), SLOPE, 1e-5)
    close(pull(2 * OUTPUT), 2 * SLOPE, 1e-5)
    close(mg.jvp(model, (X,), way, wrt=place)[1], way @ W2, 1e-5)
    close(mg.hvp(loss, (X,), way, wrt=place), way @ W2 @ W2.T, 1e-5)
    for mode in ("reverse", "forward"):
        whole = np.einsum("ab,hc->acbh", np.eye(3), W2)
        close(mg.jacobian(model, wrt=place, mode=mode)(X), whole)
    close(mg.hessian(loss, wrt=place)(X), np.einsum("ab,hk->ahbk", np.eye(3), W2 @ W2.T), 1e-5)
    close(mg.vmap(mg.grad(loss, wrt=place))(X[:, None])[:, 0], SLOPE, 1e-5)


def test_the_hessian_of_a_linear_function_is_zero():
    model, first, _ = network()
    found = mg.hessian(lambda: ops.sum(model(X[:1])), wrt=mg.input_of(first))()
    close(found, np.zeros((1, 2, 1, 2)))


def test_a_gradient_by_a_place_can_be_trained_on():
    class Penalized(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = scaling(2), scaling(3)

        def call(self, x):
            score = lambda: self.second(self.first(x)) ** 2  # noqa: E731
            return mg.grad(score, wrt=mg.output_of(self.first))()  # 2·b²·a·x

    close(np.ravel(sgd_step(Penalized(), ONE)), [2 * 9, 4 * 3 * 2], 1e-5)


def test_a_value_leaves_a_derivative_a_checkpoint_and_a_compiled_function():
    model, first, _ = network()
    place, loss = mg.output_of(first), half_squares(model)
    compiled = mg.jit(loss)
    compiled(X)
    for function in (compiled, mg.checkpoint(loss)):
        slope, hidden = mg.grad(mg.capture(function, place), has_aux=True, wrt=place)(X)
        close(hidden, HIDDEN)
        close(slope, SLOPE, 1e-5)
        close(mg.capture(function, place)(X)[1], HIDDEN)
    inside = mg.capture(mg.grad(loss), place)
    close(mg.jit(inside)(X)[1], HIDDEN)
    close(mg.grad(lambda: inside(X)[1], wrt=first.bias)(), (HIDDEN > 0).sum(0))


def test_a_layer_that_is_built_by_this_call_runs_once():
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            return self.dense(x)

    model = Lazy()
    close(mg.capture(model, mg.output_of(model.dense))(tensor(X))[1], X.sum(1, keepdims=True))


def test_statistics_move_once():
    norm = layers.BatchNormalization(momentum=0.5)
    norm.build(X.shape)
    mg.grad(lambda: norm(X, training=True), wrt=mg.output_of(norm))()
    close(norm.moving_mean, X.mean(0) / 2)


def test_a_mask_passes_a_place():
    embedding, pool = layers.Embedding(3, 1, mask_zero=True), layers.GlobalAveragePooling1D()
    inner = keras.Sequential([keras.Input((4,), dtype="int32"), embedding])
    places = mg.output_of(embedding), mg.output_of(inner), mg.input_of(pool)
    for slope in mg.grad(lambda x: pool(inner(x)), wrt=places)(np.int32([[1, 2, 0, 0]])):
        close(slope[0, :, 0], [0.5, 0.5, 0, 0])


def test_the_inputs_and_outputs_of_attention():
    attention = layers.MultiHeadAttention(1, 1, use_bias=False)
    query, value = np.float32([[[2]]]), np.float32([[[0], [1]]])
    attention(query, value)
    attention.set_weights([np.ones((1, 1, 1))] * 4)
    mask = np.ones((1, 1, 2), bool)

    def attend():
        return attention(
            value=value, query=query, attention_mask=mask, return_attention_scores=True
        )

    places = mg.input_of(attention), mg.output_of(attention)
    slopes, (inputs, outputs) = mg.grad(
        mg.capture(lambda: attend()[0], places), has_aux=True, wrt=places
    )()
    p = softmax([0, 2])
    close(inputs[0], query)
    close(inputs[1], value)
    close(outputs[1][0, 0, 0], p)
    close(slopes[0][0][0, 0, 0], p[0] * p[1])
    close(slopes[1][1], np.zeros((1, 1, 1, 2)))


@sweep_on("jax")
def test_one_direction_of_a_bidirectional_layer():
    both = layers.Bidirectional(layers.GRU(1), merge_mode="mul")
    both(x := tensor(X[None]))
    place = mg.output_of(both.forward_layer)
    slope, forward = mg.grad(mg.capture(both, place), has_aux=True, wrt=place)(x)
    close(forward, numpy(both.forward_layer(x)))
    close(slope, numpy(both.backward_layer(x)))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_place_has_its_layer_s_dtype(policy):
    keras.config.set_dtype_policy(policy)
    model, first, _ = network("functional")
    slope = mg.grad(half_squares(model), wrt=mg.output_of(first))(X)
    assert ops.dtype(slope) == policy.removeprefix("mixed_")
    close(slope, SLOPE, 3e-2)


@sweep_on("jax")
def test_a_quantized_layer_has_places():
    model, first, _ = network()
    first.quantize("int8")
    close(found := mg.capture(model, mg.output_of(first))(X)[1], numpy(first(X)))
    if not (
        BACKEND == "jax" and on_gpu()
    ):  # There, JAX 0.11.2 itself doubles an int8 product this small.
        close(found, HIDDEN, 5e-2)


def test_a_layer_that_ran_never_or_often_is_refused():
    (model, first, _), shared = network(), scaling(2, name="shared")
    twice = lambda: shared(shared(ONE))  # noqa: E731
    for function, place, message in [
        (lambda: model(X), mg.output_of(shared), r"output_of\('shared'\)` never ran"),
        (lambda: tensor(model.predict(X, verbose=0)), mg.input_of(first), "never ran"),
        (twice, mg.output_of(shared), "ran 2 times. Choose a run with `call=`, from 0 to 1"),
        (twice, mg.output_of(shared, 2), "ran 2 times"),
    ]:
        for transformed in (mg.capture(function, place), mg.grad(function, wrt=place)):
            with pytest.raises(ValueError, match=message):
                transformed()
    close(model.predict(X, verbose=0), OUTPUT, 1e-5)


@eager_and_compiled
def test_a_place_that_the_result_ignores_is_refused(wrap):
    used, idle = scaling(2), scaling(3, name="idle")
    place = mg.output_of(idle)
    for function in (
        lambda x: (idle(x), used(x))[1],
        lambda x: used(ops.stop_gradient(idle(x))),
        lambda x: used(ops.cast(ops.cast(idle(x), "int32"), "float32")),
    ):
        with pytest.raises(mg.Refusal, match=r"doesn't depend on `output_of\('idle'\)`"):
            wrap(mg.grad(function, wrt=[mg.output_of(used), place]))(ONE)


def test_one_pull_may_ignore_a_place_that_another_reaches():
    used, idle = scaling(2), scaling(3)
    _, pull = mg.vjp(lambda: (used(ONE), idle(ONE)), wrt=mg.output_of(idle))
    close(pull((ONE, None)), [[0]])
    close(pull((ONE, ONE)), [[1]])
    _, pull = mg.vjp(lambda: (idle(ONE), used(ONE))[1], wrt=mg.output_of(idle))
    with pytest.raises(mg.Refusal, match="doesn't depend"):
        pull(ONE)


def test_a_later_edit_in_place_doesn_t_reach_a_captured_value():
    def residual(x, layer):
        h = layer(x)
        h += x
        x *= 5
        return h

    layer = scaling(2)
    places = mg.input_of(layer), mg.output_of(layer)
    close(ops.stack(mg.capture(residual, places)(tensor(ONE), layer)[1]), [ONE, 2 * ONE])


@sweep_on("jax")
def test_a_gradient_by_attention_s_input_leaves_the_result_as_it_was():
    attention = layers.MultiHeadAttention(1, 2)
    h = layers.Embedding(3, 2, "random_normal", mask_zero=True)(
        x := keras.Input((3,), dtype="int32")
    )
    model = keras.Model(x, layers.GlobalAveragePooling1D()(layers.Add()([attention(h, h), h])))
    tokens, f = np.int32([[1, 2, 0]]), lambda x: ops.sum(model(x))
    close(mg.value_and_grad(f, wrt=mg.input_of(attention))(tokens)[0], numpy(f(tokens)))


def test_a_place_in_the_engine_s_compiled_code_is_right_or_refused():
    layer = scaling(2)
    captured = mg.capture(compiled(lambda x: layer(x) + 1), mg.output_of(layer))
    for _ in range(2):
        if BACKEND in ("tensorflow", "mlx"):
            close(captured(tensor(ONE))[1], [[2]])
        else:
            with pytest.raises(mg.Refusal, match=r"can't be taken out of .*compile"):
                captured(tensor(ONE))


class Calling(mg.StatefulLayer):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def initial_state(self, input_shape):
        return 0.0

    def step(self, state, x):
        return self.f(x), state


TRACED = {
    "a `Recurrent`'s cell": lambda f, x: mg.Recurrent(Calling(f))(x[None]),
    "an RNN's cell": lambda f, x: layers.SimpleRNN(1, f)(x[None]),
    "TimeDistributed": lambda f, x: layers.TimeDistributed(f)(x[None]),
    "multigrad.scan": lambda f, x: mg.scan(lambda y, _: (f(y), None), x, length=1)[0],
    "while_loop": lambda f, x: mg.while_loop(lambda y: y[0, 0] < 2, f, x, max_steps=1),
    "multigrad.vmap": lambda f, x: mg.vmap(f)(x[None]),
    "keras.ops": lambda f, x: ops.cond(True, lambda: f(x), lambda: x),
    "keras.remat": lambda f, x: keras.remat(f)(x),
}


@pytest.mark.parametrize("where", TRACED)
def test_a_place_in_traced_code_is_refused(where):
    layer = scaling(2)
    if where == "keras.remat" and not HAS_REMAT:
        return close(mg.capture(TRACED[where], mg.output_of(layer))(layer, tensor(ONE))[1], [[2]])
    with pytest.raises(Exception, match=f"can't be taken out of .*{where}"):
        mg.capture(TRACED[where], mg.output_of(layer))(layer, tensor(ONE))


def test_mistakes_in_places_are_named():
    model, first, _ = network("functional")
    counter = Apply(lambda x: ops.cast(x, "int32"))
    for error, message, call in [
        (TypeError, "get_layer", lambda: mg.output_of("first")),
        (ValueError, "input_of", lambda: mg.output_of(model.layers[0])),
        (ValueError, "index or 'all'", lambda: mg.input_of(first, call="last")),
        (TypeError, r"places\[1\] is", lambda: mg.capture(model, [mg.input_of(first), first])),
        (TypeError, "is int32", lambda: mg.grad(counter, wrt=mg.output_of(counter))(X)),
        (TypeError, "no place", lambda: mg.lift(model, wrt=mg.output_of(first))),
        (ValueError, "has shape", lambda: mg.jvp(model, (X,), X, wrt=mg.output_of(first))),
    ]:
        with pytest.raises(error, match=message):
            call()
    close(model(X), np.maximum(X @ W1 + B1, 0) @ W2, 1e-5)
