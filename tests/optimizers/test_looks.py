"""`value_and_grad` and `hvp` in a flat optimizer's step, and `optimizer.minimize`."""

import contextlib

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from looking import (
    OPTIMIZERS,
    REFERENCES,
    ROWS,
    SAMPLE_WEIGHT,
    START,
    WIDTH,
    Batch,
    X,
    Y,
    check_run,
    fit,
    joined,
    network,
    new_layers,
    parts_of,
    sam,
)
from sample_layers import Counter
from support import BACKEND, IS_STATELESS, close, numpy

sweep = pytest.mark.sweep


class Ahead(mg.FlatOptimizer):
    def step(self, state, x, g, learning_rate, value_and_grad):
        _, g = value_and_grad(x + 0.2 * g / ops.norm(g))
        return x - learning_rate * g, state


class Checking(mg.FlatOptimizer):
    """Descends by a look at `x`, and adds how far any look is from the first evaluation."""

    def step(self, state, x, g, loss, value_and_grad):
        value_and_grad(2 * x)
        again, slope = value_and_grad(x)
        return x - 0.1 * slope + ops.abs(again - loss) + ops.abs(slope - g), state


class Newton(mg.FlatOptimizer):
    """One exact line search on a quadratic."""

    def step(self, state, x, g, hvp):
        return x - ops.sum(g * g) / ops.sum(g * hvp(g)) * g, state


def loss_of(model, x, y, weight):
    return model.compute_loss(x, y, model(x, training=True), weight)


class Minimizing(mg.Model):
    def train_step(self, data):
        return {"loss": self.optimizer.minimize(lambda: loss_of(self, *data), self)}


class Inheriting(mg.Model):
    def train_step(self, data):
        return super().train_step(data)


class Extending(keras.Model):
    def train_step(self, *args):
        return super().train_step(*args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (keras.Model, {"jit_compile": True}),
        pytest.param(keras.Model, {"jit_compile": False}, marks=sweep),
        (keras.Model, {"steps_per_execution": 2}),
        pytest.param(keras.Model, {"run_eagerly": True}, marks=sweep),
        (Minimizing, {}),
        pytest.param(Minimizing, {"run_eagerly": True}, marks=sweep),
        pytest.param(Inheriting, {}, marks=sweep),
        pytest.param(Extending, {}, marks=sweep),
        pytest.param(mg.Model, {}, marks=sweep),
    ],
)
def test_a_look_in_fit_matches_numpy(kind, options):
    model = network(kind)
    model.compile(Ahead(0.05), "mse", **options)
    history = fit(model, last=3)
    close(history["loss"], [np.mean(check_run(model, sam(momentum=0), 3))], 1e-5)


@sweep
@pytest.mark.parametrize("wrap", [mg.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", ["SAM", "Sophia"])
def test_minimize_in_a_loop_of_ones_own(name, wrap):
    model, optimizer = network(), OPTIMIZERS[name]()
    model.compile(loss="mse")

    @wrap
    def step(*batch):
        return optimizer.minimize(
            lambda: (loss_of(model, *batch), 2 * batch[1]), model, has_aux=True
        )

    batches = zip(*(np.split(each[: 4 * ROWS], 4) for each in (X, Y, SAMPLE_WEIGHT)), strict=True)
    losses, doubles = zip(*(step(*map(ops.array, batch)) for batch in batches), strict=True)
    close(joined(losses), check_run(model, REFERENCES[name](), 4), 1e-5)
    close(doubles[0], 2 * Y[:ROWS])


@pytest.mark.slow
def test_a_model_that_its_first_step_builds():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = new_layers()
            first, norm, _, last = self.parts
            starts = [keras.initializers.Constant(each) for each in parts_of(np.float32(START))]
            first.kernel_initializer, first.bias_initializer = starts[:2]
            norm.gamma_initializer, norm.beta_initializer = starts[2:4]
            last.kernel_initializer, last.bias_initializer = starts[4:]

        def call(self, x, training=False):
            for part in self.parts:
                x = part(x)
            return x

    model = Subclassed()
    model.compile(Ahead(0.05), "mse")
    fit(model, last=2)
    check_run(model, sam(momentum=0), 2)


@pytest.mark.slow
def test_looks_repeat_the_draws_and_write_nothing():
    """So descending by a look is plain descent. On torch, this dropout draws from torch's generator."""

    runs = []
    for optimizer in (Checking, lambda: keras.optimizers.SGD(0.1)):
        keras.utils.set_random_seed(0)
        x = inputs = keras.Input((3,))
        noise = layers.Dropout(0.5), layers.GaussianNoise(0.1), layers.BatchNormalization()
        for layer in (layers.Dense(2, "tanh", activity_regularizer="l2"), *noise):
            x = layer(x)
        counter = Counter(name="counter")
        model = keras.Model(inputs, [counter(x), layers.Dense(2, name="head")(x)])
        model.compile(optimizer(), ["mse", "mae"], metrics=["mae", "mse"])
        history = model.fit(X[:24], [Y[:24]] * 2, batch_size=8, shuffle=False, verbose=0).history
        runs.append((history, joined([*model.variables, *model.metrics_variables])))
        assert counter.state["calls"] == 3
    (history, variables), (expected_history, expected) = runs
    close(variables, expected, 1e-5)
    assert history == {name: pytest.approx(x, rel=1e-5) for name, x in expected_history.items()}


def test_hvp_gives_the_exact_step_on_a_quadratic():
    a, b, optimizer = keras.Variable(1.0, name="a"), keras.Variable([2.0], name="b"), Newton()
    hessian, x = np.array([[2.0, 1.0], [1.0, 6.0]]), np.array([1.0, 2.0])
    for weights in ([a, b], [b, a, b]):  # Their order is that of the first call.
        loss = optimizer.minimize(lambda: a * a + a * b[0] + 3 * b[0] * b[0], weights)
        close(loss, x @ hessian @ x / 2)
        g = hessian @ x
        x -= g @ g / (g @ hessian @ g) * g
        close(joined([a, b]), x)
    assert optimizer.paths == ["a", "b"]


def test_a_look_in_a_loop():
    class Backtracking(mg.FlatOptimizer):
        def step(self, state, x, g, loss, value_and_grad):
            def is_too_long(rate):
                return value_and_grad(x - rate * g)[0] >= loss

            rate = mg.while_loop(is_too_long, lambda rate: rate / 2, ops.ones(()), max_steps=8)
            return x - rate * g, state

    weight, optimizer = keras.Variable(1.0), Backtracking()
    mg.jit(lambda: optimizer.minimize(lambda: 3 * weight * weight, [weight]))()
    close(weight, 1 - 6 / 4)


def test_a_custom_gradient_reads_the_weights_of_the_look():
    weight = keras.Variable(1.0)

    @ops.custom_gradient
    def square(x):
        def backward(*args, upstream=None):
            return 2 * weight.value * (args[0] if upstream is None else upstream)

        return x * x, backward

    # JAX takes no such gradient at all.
    with pytest.raises(Exception, match="tracer") if BACKEND == "jax" else contextlib.nullcontext():
        Ahead(0.25).minimize(lambda: square(weight * 1), [weight])
    close(weight, 1 if BACKEND == "jax" else 1 - 0.25 * 2 * 1.2)


def test_the_update_starts_from_a_weight_that_the_loss_assigns():
    class Halving(layers.Dense):
        def call(self, x, training=False):
            if training:
                self.kernel.assign(self.kernel / 2)
            return super().call(x)

    model = keras.Sequential([keras.Input((1,)), Halving(1, use_bias=False)])
    model.set_weights([np.array([[4.0]])])
    model.compile(mg.optimizers.SAM(keras.optimizers.SGD(0.25), rho=1), "mse")
    model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
    close(model.weights[0], [[2 - 0.25 * 2 * (2 + 1) / 2]])


@pytest.mark.parametrize("kind", [keras.Model, pytest.param(Minimizing, marks=sweep)])
def test_a_look_that_overflows_lowers_the_scale_and_skips_the_step(kind):
    """The gradient is 1 and then 5, so the scale must fall from 2¹⁵ to 2¹³."""
    keras.config.set_dtype_policy("mixed_float16")
    inputs = keras.Input((1,))
    model = kind(inputs, layers.Dense(1, use_bias=False)(inputs))
    model.set_weights([np.array([[0.5]])])
    model.compile(mg.optimizers.SAM(keras.optimizers.SGD(0.125, clipvalue=8.0), rho=2), "mse")
    for expected, scale in [(0.5, 2**14), (0.5, 2**13), (0.5 - 0.125 * 5, 2**13)]:
        model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)), np.ones(1))
        close(model.weights[0], [[expected]])
        close(model.optimizer.dynamic_scale, scale)
    close(model.optimizer.iterations, 1)


@pytest.mark.parametrize("optimizer", [Checking, Newton])
def test_a_fixed_loss_scale_is_hidden_from_the_step(optimizer):
    weight = keras.Variable(2.0)
    scaled = optimizer(loss_scale_factor=64.0)
    loss, aux = scaled.minimize(lambda: (weight * weight, {"a": -weight}), [weight], has_aux=True)
    close(joined([loss, aux["a"]]), [4, -2])
    close(weight, 1.6 if optimizer is Checking else 0.0)


@sweep
def test_an_own_step_can_minimize_with_any_optimizer():
    model = network(Minimizing)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    fit(model, last=2)
    check_run(model, sam(rho=0), 2)
    assert not hasattr(model.optimizer, "minimize")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Sophia", pytest.param("SAM", marks=sweep)])
def test_fit_full_batch_offers_looks_at_all_the_data(name):
    model, rows = network(), slice(ROWS)
    model.compile(OPTIMIZERS[name](), "mse")
    options = {"sample_weight": SAMPLE_WEIGHT[rows], "max_iterations": 4, "verbose": 0}
    result = mg.fit_full_batch(model, X[rows], Y[rows], **options)
    mask = mg.random.Dropout(0.25, seed=1)(np.ones((ROWS, WIDTH), "float32"), training=True)
    x, batch, step = START, Batch(0, numpy(mask)), REFERENCES[name]()
    for index in range(4):
        x = step(batch, x, index)
    close(joined(result.x), x, 2e-5)


def test_minimize_offers_looks_within_the_bounds_and_in_a_branch():
    class Branching(Newton):
        def step(self, state, x, g, hvp):
            return ops.cond(
                x[0] > 0, lambda: Newton.step(self, state, x, g, hvp)[0], lambda: x
            ), state

    def quartic(x):
        return ops.sum(x**4)

    close(mg.minimize(quartic, 3 * ops.ones(1), Branching(), max_iterations=1).x, [2.0])
    result = mg.minimize(
        quartic, ops.ones(1), Ahead(0.125), max_iterations=1, bounds=mg.Bounds(0, 1.1)
    )
    close(result.x, [1 - 0.125 * 4 * 1.1**3])
    assert result.nfev == 3


class ByHand(keras.Model):
    def train_step(self, *args):
        zeros = [ops.zeros(each.shape) for each in self.trainable_weights]
        if BACKEND == "jax":
            return self.optimizer.stateless_apply(args[0][2], zeros, args[0][0])
        return self.optimizer.apply(zeros, self.trainable_weights)


@pytest.mark.parametrize("name", ["SAM", "Sophia"])
def test_a_bare_apply_is_refused_and_loses_nothing(name):
    model, message = network(ByHand), rf"{name} evaluates the loss again(.|\n)*optimizer\.minimize"
    model.compile(OPTIMIZERS[name](), "mse")
    with pytest.raises(mg.Refusal, match=message):
        model.optimizer.apply(model.trainable_weights, model.trainable_weights)
    with pytest.raises(mg.Refusal, match=message):
        fit(model, last=1)
    close(joined(model.trainable_weights), START)
    close(model.optimizer.iterations, 0)


def test_a_step_that_fails_changes_nothing():
    class Wrong(mg.FlatOptimizer):
        def step(self, state, x, g, value_and_grad):
            return x - value_and_grad(self.unflatten(x))[1], state

    model = network()
    before = joined(model.variables)
    model.compile(Wrong(), "mse")
    with pytest.raises(ValueError, match=r"called `value_and_grad` on .* `self\.flatten`"):
        fit(model, last=1)
    close(joined(model.variables), before)


def test_a_seed_that_the_model_does_not_list_advances_or_is_refused():
    seeds = keras.random.SeedGenerator(0)
    noisy = layers.Lambda(lambda x: x + keras.random.normal((), seed=seeds), lambda shape: shape)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), noisy])
    model.compile(Checking(), "mse")
    if IS_STATELESS:
        with pytest.raises(mg.Refusal, match="which the model doesn't list"):
            fit(model, last=2)
    else:
        fit(model, last=2)
        assert numpy(seeds.state)[1] == 2


def test_mistakes_are_named():
    weight = keras.Variable([1.0, 2.0])
    with pytest.raises(mg.Refusal, match="names `hvp`, which sees one batch"):
        Newton(gradient_accumulation_steps=2)
    with pytest.raises(mg.Refusal, match="names `hvp`, but with `host = True`"):
        type("OnHost", (Newton,), {"host": True})()
    with pytest.raises(TypeError, match="`loss_function` must be a function"):
        Newton().minimize(ops.sum(weight), [weight])
    with pytest.raises(TypeError, match=r"`weights` must be a list of variables, or a layer"):
        Newton().minimize(lambda: ops.sum(weight), [np.ones(2)])
    for optimizer in (Newton(), OPTIMIZERS["SOAP"]()):
        with pytest.raises(ValueError, match="needs a float scalar as the loss"):
            optimizer.minimize(lambda: weight * weight, [weight])
    with pytest.raises(mg.Refusal, match="reads none of the variables"):
        Newton().minimize(lambda: ops.ones(()), [weight])
    with pytest.raises(mg.Refusal, match="leaves the engine"):
        Newton().minimize(lambda: ops.sum(ops.convert_to_numpy(weight * weight)), [weight])
    (optimizer := Newton()).build([other := keras.Variable(1.0)])
    with pytest.raises(ValueError, match="built for other weights"):
        optimizer.minimize(lambda: ops.sum(weight) * other, [weight, other])
    close(weight, [1, 2])
