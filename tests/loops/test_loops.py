"""`mg.scan`, `mg.while_loop` and `mg.checkpoint`, against values worked out by hand."""

import functools
import gc
import math
import re
import types
import weakref

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.variables.reach import Reach
from sample_host_ops import host
from sample_ops import declare, tripled_slope
from support import BACKEND, KERAS, close, compilations, numpy, sgd_step, tensor
from sweeps import sweep_on

X = np.float32([[1], [3]])


@pytest.fixture(params=["eager", "jit", *["xla"] * (BACKEND == "tensorflow")])
def how(request):
    """XLA is no further case on JAX, and `torch.compile` leaves loops and transforms as they are."""
    if request.param == "eager":
        return lambda f: f
    return functools.partial(mg.jit, jit_compile=request.param == "xla")


# Each computes x⁴ as three products with what it closes over, and passes each through `rule`.
def by_scan(rule, x, **options):
    return mg.scan(lambda y, _: (rule(y * x), None), x, length=3, **options)[0]


def by_while_loop(rule, x):
    def body(carry):
        return carry[0] + 1, rule(carry[1] * x)

    return mg.while_loop(lambda carry: carry[0] < 3, body, (0, x), max_steps=5)[1]


def by_checkpoints(rule, x):
    times = mg.checkpoint(lambda y: rule(y * x))
    return times(mg.checkpoint(lambda y: times(times(y)))(x))


def by_slices(rule, x):
    step = mg.checkpoint(lambda y, factor: (rule(y * factor),) * 2)
    return mg.scan(step, x, ops.stack([x] * 3))[1][-1]


POWERS = pytest.mark.parametrize(
    "power",
    [by_scan, functools.partial(by_scan, checkpoint=2), by_while_loop, by_checkpoints, by_slices],
    ids=["scan", "chunks", "while_loop", "checkpoints", "slices"],
)


@pytest.mark.slow
@POWERS
@sweep_on(
    "tensorflow",
    "xla-chunks",
    "xla-slices",
    "xla-checkpoints",
    "xla-while_loop",
    "jit-scan",
    "jit-chunks",
)
@sweep_on("jax", "eager-chunks", "eager-slices")
def test_both_modes_and_a_map_follow_the_rules(power, how):
    fivefold = declare(lambda x: x, lambda dy: 3 * dy)
    fivefold.jvp(lambda dx: 5 * dx)

    def derivatives(x):
        f = functools.partial(power, fivefold)
        rows = ops.stack([x, x / 2])
        return f(x), mg.grad(f)(x), mg.jvp(f, (x,), (1.0,))[1], mg.grad(mg.vmap(f))(rows)

    def slope(factor, x=2):
        return (2 * factor**3 + factor**2 + factor) * x**3

    found = how(derivatives)(tensor(2))
    close(np.hstack(list(map(numpy, found))), [16, slope(3), slope(5), slope(3), slope(3, 1)])


@pytest.mark.slow
@POWERS
@sweep_on("tensorflow", "xla-chunks", "xla-slices", "xla-scan")
def test_a_second_derivative(power, how):
    close(how(mg.grad(mg.grad(functools.partial(power, ops.copy))))(tensor(2)), 48)


@pytest.mark.slow
@pytest.mark.parametrize("power", [by_scan, by_while_loop])
@sweep_on("tensorflow", "xla-*", "jit-by_while_loop")
@sweep_on("jax", "eager-*")
def test_a_third_derivative_and_a_hessian(power, how):
    f = functools.partial(power, ops.copy)
    close(how(mg.grad(mg.grad(mg.grad(f))))(tensor(2)), 48)
    close(how(mg.hessian(lambda x: ops.sum(f(x))))(tensor([1, 2])), [[12, 0], [0, 48]])


def test_nests_numbers_and_integers(how):
    def step(carry, x):
        carry["total"] += x[0] * x[1]["weight"]
        return {"count": carry["count"] + 1, "total": carry["total"], "last": 1}, [
            carry["count"],
            None,
        ]

    def scanned(start):
        xs = np.float32([1, 2, 3]), {"weight": np.float32([1, 10, 100])}
        return mg.scan(step, {"total": start, "count": 0, "last": 0.0}, xs)

    last, (counts, none) = how(scanned)(start := tensor(1000))
    assert {name: numpy(x).item() for name, x in last.items()} == {
        "total": 1321,
        "count": 3,
        "last": 1,
    }
    assert numpy(counts).tolist() == [0, 1, 2] and none is None
    close(start, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, 2])
@sweep_on("tensorflow", "*-2", "xla-None")
@sweep_on("jax", "eager-*")
def test_statistics_and_seeds_move_once_and_both_passes_see_one_mask(checkpoint, how):
    dropout, alone = (mg.random.Dropout(0.5, seed=1) for _ in range(2))
    norm, w = layers.BatchNormalization(momentum=0.5), keras.Variable(np.ones(8, "float32"))

    def step(carry, x):
        norm(x, training=True)
        return carry, dropout(w * 1, training=True)

    def masks():
        return mg.scan(step, None, np.stack([X, 2 * X, 4 * X]), checkpoint=checkpoint)[1]

    found, slope = how(mg.value_and_grad(masks, wrt=w))()
    wanted = np.stack([numpy(alone(ops.ones(8), training=True)) for _ in range(4)])
    close(found, wanted[:3])
    close(slope, wanted[:3].sum(0))
    close(dropout(ops.ones(8), training=True), wanted[3])
    close(norm.moving_mean, [2 / 8 + 4 / 4 + 8 / 2])


def test_keras_s_unseeded_dropout_has_one_mask_in_a_checkpoint(how):
    drop = mg.checkpoint(functools.partial(layers.Dropout(0.5), training=True))
    found, slope = how(mg.value_and_grad(drop))(ops.ones(64))
    assert 0 < numpy(found).mean() < 2
    close(slope, numpy(found))


def test_an_optimizer_in_a_scan_and_the_weights_on_its_way(how):
    w, optimizer = keras.Variable(1.0), keras.optimizers.SGD(0.5, momentum=0.5)

    def step(_, x):
        before = w.value
        optimizer.apply([mg.grad(lambda: x * w, wrt=w)()], [w])
        return None, (before, w)

    before, after = how(lambda xs: mg.scan(step, None, xs)[1])(np.float32([2, 4]))
    close(ops.stack([before, after]), [[1, 0], [0, -2.5]])
    close(w, -2.5)


@sweep_on("tensorflow", "jit")
def test_steps_that_do_not_run_reach_no_gradient(how):
    def halved_root(x):  # A further step would take the root of a negative number.
        return mg.while_loop(lambda y: y > 0, lambda y: ops.sqrt(y) - 2 * w, x, max_steps=6)

    w, x = keras.Variable(1.0), np.float32([1, 9, -4])
    close(how(mg.vmap(halved_root))(x), [-1, -1, -4])
    close(how(mg.grad(mg.vmap(halved_root)))(x), [1 / 2, 1 / 12, 1])
    close(how(mg.vmap(mg.grad(halved_root, wrt=w)))(x), [-2, -3, 0])


@pytest.mark.parametrize("checkpoint", [None, 2])
@sweep_on("tensorflow", "xla-2")
def test_an_output_that_is_only_reported_reaches_no_gradient(checkpoint, how):
    def f(x):
        return mg.scan(lambda y, _: (y + x, y * x), 0.0, length=3, checkpoint=checkpoint)

    slope, reported = how(mg.grad(f, has_aux=True))(2.0)
    close(ops.append(reported, slope), [0, 4, 8, 3])


class Lagging(keras.optimizers.Optimizer):
    """It steps by the gradient before, which it reads as Keras's `ScheduleFreeAdamW` reads its momentum."""

    def build(self, variables):
        super().build(variables)
        self.last = self.add_variable_from_reference(variables[0])

    def update_step(self, gradient, variable, learning_rate):
        before = self.last.value
        self.assign(self.last, gradient)
        self.assign_sub(variable, learning_rate * before)


def weights_on_the_way(optimizer, run):
    w, grads = keras.Variable(1.0), tensor([1, 2, 3])
    step = lambda _, g: (optimizer.apply([g * w], [w]), w * 1)  # noqa: E731
    if run is mg.scan:
        return mg.scan(step, None, grads)[1]
    return ops.stack([step(None, g)[1] for step in [run(step)] for g in ops.unstack(grads)])


@pytest.mark.parametrize("run", [mg.scan, mg.jit])
def test_an_optimizer_keeps_its_own_methods_and_the_values_that_it_read(run):
    close(weights_on_the_way(Lagging(0.1), run), [1, 0.9, 0.7])
    plain = weights_on_the_way(keras.optimizers.Nadam(0.1), lambda step: step)
    close(weights_on_the_way(keras.optimizers.Nadam(0.1), run), numpy(plain), 1e-5)


@pytest.mark.parametrize("trainable", [True, False])
def test_variables_swap_and_a_gradient_has_the_state_that_was_read(trainable, how):
    a, b = (keras.Variable(x, trainable=trainable) for x in (1.0, 2.0))

    def step(x, _):
        old = a.value
        a.assign(b)
        ops.switch(ops.zeros((), "int32"), [lambda: b.assign(old), lambda: b.assign(0.0)])
        return x, None

    how(lambda: mg.scan(step, None, length=1))()
    close(ops.stack([a.value, b.value]), [2, 1])
    count = keras.Variable(3.0, trainable=False)
    scaled = lambda y, _: (y * count.value, count.assign_add(1.0))  # noqa: E731
    close(how(mg.grad(lambda x: mg.scan(scaled, x, length=2)[0]))(1.0), 12)


@pytest.mark.parametrize("checkpoint", [None, 1])
@sweep_on("tensorflow", "xla-1", "jit-None")
def test_the_losses_of_a_model_that_a_step_calls(checkpoint, how):
    model = layers.Dense(1, None, False, "ones", activity_regularizer=lambda y: ops.sum(y * y))
    model.build((None, 1))

    def total(x):
        each = mg.scan(
            lambda y, _: (model(y), sum(model.losses)), x, length=2, checkpoint=checkpoint
        )
        mg.checkpoint(model)(10 * x)
        return ops.sum(each[1]) + sum(model.losses)

    close(how(mg.grad(total, wrt=model))(tensor([[1]]))[0], [[2 + 4 + 200]])


def test_a_checkpoint_sees_its_static_arguments_and_frozen_layers_as_they_were():
    settings, norm = types.SimpleNamespace(factor=2.0), layers.BatchNormalization(epsilon=3.0)

    def f(x):
        return mg.checkpoint(lambda x, by: norm(by.factor * x, training=True))(x, settings)

    _, pull = mg.vjp(f, np.float32([[1], [2]]))
    settings.factor, norm.trainable = 5.0, False
    close(pull(np.float32([[1], [0]]))[0], [[3 / 8], [-3 / 8]])


def test_a_layer_may_normalize_its_weight_in_a_checkpoint(how):
    start = keras.initializers.Constant(2)
    layer = layers.SpectralNormalization(layers.Dense(1, None, False, start))
    layer.build((None, 1))
    close(how(mg.grad(lambda x: mg.checkpoint(layer)(x, training=True), wrt=layer))(X)[0], [[4]])
    close(layer.kernel, [[1]])


def test_a_gradient_by_weights_through_an_inner_gradient_in_a_checkpoint(how):
    w = keras.Variable(3.0)
    step = mg.checkpoint(lambda x: x + mg.grad(lambda x: w * w * x * x)(x) * ops.array([1.0, 2.0]))
    close(how(mg.grad(lambda x: step(x) ** 2, wrt=w))(np.float32([1, 0])), 2 * 19 * 12)


def test_a_gradient_through_a_checkpoint_leaves_nothing_behind():
    def run():
        layer = layers.Dense(1)
        layer.build((None, 1))
        mg.grad(lambda x: mg.checkpoint(layer)(x), wrt=layer)(tensor(X))
        return weakref.ref(layer)

    alive = run()
    for _ in range(2):  # In torch 2.11, the first only frees the graph.
        gc.collect()
    assert alive() is None


def test_a_while_loop_stops_at_its_limit_and_its_condition_may_assign(how):
    asked = keras.Variable(0.0, trainable=False)

    def doubled(x, limit):
        return mg.while_loop(
            lambda _: asked.assign_add(1.0) > 0, lambda y: 2 * y, x, max_steps=limit
        )

    close(np.stack([numpy(how(doubled)(1.0, limit)) for limit in (3, 0)]), [8, 1])
    close(asked, 4 + 1)
    close(
        how(lambda x: mg.while_loop(lambda y: y < 5, lambda y: y + 1, x, max_steps=2**31 - 1))(0.0),
        5,
    )


def test_a_checkpoint_sees_the_names_that_it_closed_over_as_they_were(how):
    def f(x):
        for factor in (2.0, 3.0):
            x = mg.checkpoint(lambda y: ops.sin(factor * y) * x)(x)  # noqa: B023
        return x

    inner = math.sin(1) / 2
    wanted = (3 * math.cos(3 * inner) * inner + math.sin(3 * inner)) * (math.cos(1) + math.sin(1))
    close(how(mg.grad(f))(0.5), wanted, 1e-5)


@pytest.mark.slow
def test_a_gradient_inside_a_checkpointed_loop_runs_its_steps_twice_at_most():
    runs = []

    def step(x, _):
        runs.append(1)
        return x - 0.25 * mg.grad(ops.square)(x), None

    close(mg.grad(lambda x: mg.scan(step, x, length=16, checkpoint=8)[0])(1.0), 0.5**16)
    assert len(runs) <= 2 * 16 + 8  # Some engines also trace it.


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "jit"), [("float32", True), ("mixed_bfloat16", False)])
def test_in_a_layer_of_keras_s_own_step_with_masks_losses_and_any_length(policy, jit):
    if BACKEND == "torch" and KERAS < (3, 15):
        pytest.skip("This Keras's masked pooling edits its input, so torch can't repeat it.")

    class Block(keras.Layer):
        def build(self, _):
            self.w = self.add_weight((), "ones")
            self.pool = layers.GlobalAveragePooling1D(dtype=policy)

        def costly(self, x, training):
            self.add_loss(ops.cast(self.w, "float32") * 100 * training)
            return self.pool(x) * tripled_slope(self.w * 1)

        def call(self, x, training=False, mask=None):
            def step(total, row):
                self.add_loss(ops.cast(self.w, "float32") * 1000)
                return total + row * self.w, None

            rows = ops.swapaxes(x, 0, 1)
            total, _ = mg.scan(step, ops.zeros_like(rows[0]), rows, checkpoint=2)
            return total + mg.checkpoint(self.costly)(x, training)

        def compute_mask(self, x, mask):
            return None

    model = keras.Sequential([keras.Input((None, 1)), layers.Masking(), Block(dtype=policy)])
    slope = sgd_step(model, [[[2], [0], [4]]], jit_compile=jit)[0]
    close(slope, 6 + 3 * 3 + 100 + 3000, 1e-6 if policy == "float32" else 2**-7)


@pytest.mark.slow
def test_a_full_batch_fit_through_a_checkpoint():
    class Checkpointed(layers.Dense):
        def call(self, x):
            return mg.checkpoint(lambda x: ops.sinh(ops.matmul(x, self.kernel)))(x)

    model = keras.Sequential([keras.Input((1,)), Checkpointed(1, None, False, "zeros")])
    model.compile(mg.optimizers.LBFGS(), "mse")
    mg.fit_full_batch(model, X, np.sinh(X / 2), verbose=0)
    close(model.weights[0], [[0.5]], 1e-3)


def test_a_scan_is_traced_as_often_at_any_length():
    def step(x, _):
        runs.append(1)
        return x + 1, None

    counts, runs = [], []
    for length in (3, 300):
        close(mg.jit(lambda x, n: mg.scan(step, x, length=n)[0])(0.0, length), length)
        # These have no loop to trace. On MLX, a run for shapes comes first.
        counts.append(len(runs) - length * {"torch": 1, "mlx": 2}.get(BACKEND, 0))
        runs.clear()
    assert counts[0] == counts[1]


def scanning(step, init=X, xs=None, **options):
    return lambda touch: mg.scan(lambda c, x: (touch(), step(c, x))[1], init, xs, **options)


def looping(cond, body):
    return lambda touch: mg.while_loop(cond, lambda c: (touch(), body(c))[1], X, max_steps=2)


def counting(touch):
    count = 0

    def step(carry, _):
        nonlocal count
        count += touch() is not None
        return carry, None

    mg.scan(step, X, length=2)


def masked(x):
    return layers.Masking()(x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            scanning(lambda c, _: ({"a": c["a"][0]}, None), {"a": X}, length=2),
            r"the shape of init\['a'\] from \(2, 1\) to \(1,\)\. Start `init`",
        ),
        (
            scanning(lambda c, x: (ops.add(c, x), None), 0, X[:, 0]),
            r"the dtype of init from int32 to float32\. Start `init`",
        ),
        (scanning(lambda c, _: ((c, c), None), length=2), "the structure of init from <tensor"),
        (scanning(lambda c, _: (masked(c), None), length=2), "mask of init from none to one"),
        (scanning(lambda c, _: c, length=2), r"Return the pair \(carry, y\)"),
        (scanning(lambda c, _: (c, "text"), length=2), "y is 'text'"),
        (
            scanning(lambda c, x: (c if x > 0 else -c, None), X, X[:, 0]),
            r"`multigrad.scan` branches in Python.*keras.ops.cond",
        ),
        (scanning(lambda c, _: (c + np.random.normal(), None), length=2), "draws random numbers"),
        (counting, "changes `count`"),
        (
            scanning(lambda c, _: (layers.Dense(1)(c), None), length=2),
            "makes a variable, or a layer",
        ),
        (scanning(None), "needs `xs` to run along, or else a `length`"),
        (scanning(None, xs=(X, X.T)), r"xs\[0\] has 2 and xs\[1\] has 1"),
        (scanning(None, xs=X, length=3), "`length` is 3 and xs has 2"),
        (scanning(None, xs=X[:0]), r"at least one slice.*\(0, 1\)"),
        (scanning(None, xs=[1.0, 2.0]), "Use an array for a list of numbers"),
        (scanning(None, length=2.0), "Python integer from 1 .* as `length`"),
        (scanning(None, length=2, checkpoint=True), "as `checkpoint`, not True"),
        (looping(lambda c: c > 0, ops.sin), r"one boolean, not bool of shape \(2, 1\).*ops.any"),
        (looping(ops.sum, ops.sin), r"`cond`.*one boolean, not float32 of shape \(\)"),
        (looping(lambda _: True, ops.sum), r"`body`.*the shape of init from \(2, 1\) to \(\)"),
        (looping(lambda c: c[0, 0] > 0 and c[1, 0] > 0, ops.sin), "while_loop` branches in Python"),
        (
            lambda touch: mg.checkpoint(lambda x: (touch(), x if x[0, 0] > 0 else -x))(X),
            "checkpointed function '<lambda>' branches in Python",
        ),
    ],
)
def test_a_mistake_gets_one_error_and_changes_nothing(mistake, message, how):
    touched = keras.Variable(0.0, trainable=False)
    if (
        BACKEND == "mlx"
        and isinstance(how, functools.partial)
        and re.search("(scan`|') branches", message)
    ):
        how(
            lambda: mistake(lambda: touched.assign_add(1.0))
        )()  # A constant has its value in a trace.
        assert numpy(touched) > 0
        return
    with pytest.raises((TypeError, ValueError), match=message):
        how(lambda: mistake(lambda: touched.assign_add(1.0)))()
    close(touched, 0)


def test_a_host_op_that_fails_in_a_later_step_changes_nothing():
    def checked(x):
        if x > 2:
            raise KeyError("planted")
        return x

    total, check = keras.Variable(0.0, trainable=False), host("()->()", checked)
    with pytest.raises(KeyError, match="planted"):
        mg.scan(lambda c, x: (c, total.assign_add(check(x))), None, X[:, 0])
    close(total, 0)


class Blocks(keras.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Rescaling(2.0) for _ in range(3)]

    def block(self, index, x):
        return self.blocks[index](x)

    def call(self, x):
        for index in range(len(self.blocks)):
            x = mg.checkpoint(self.block)(index, x)
        return x


def test_checkpoints_that_name_one_model_share_a_search_until_it_changes(monkeypatch):
    model, searched, search = Blocks(), [], Reach._search_attributes
    for _ in range(2):
        close(mg.grad(model)(X), [[8], [8]])
    monkeypatch.setattr(Reach, "_search_attributes", lambda *x: searched.append(1) or search(*x))
    close(mg.grad(model)(X), [[8], [8]])
    assert not searched

    class Counting(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x

    model.blocks[1] = Counting()
    model.blocks[1](X)
    with pytest.raises(ValueError, match="calls"):
        model(X)


@pytest.mark.slow
def test_eager_bodies_that_assign_and_draw_are_not_compiled_in_each_call():
    net = keras.Sequential([keras.Input((1,)), layers.BatchNormalization(), layers.Dropout(0.5)])

    def run():
        mg.grad(mg.checkpoint(lambda x: net(x, training=True)), wrt=net)(X)
        mg.scan(lambda x, _: (net(x, training=True), None), X, length=2)

    run()
    assert compilations(run) == 0


@pytest.mark.slow
def test_an_eager_loop_that_assigns_keeps_no_old_weights():
    weight, count, olds = keras.Variable(1.0), keras.Variable(0.0, trainable=False), []

    def step(x, _):
        ops.cond(x > 0, lambda: count.assign_add(weight * x), lambda: count.assign_sub(x))
        return x * weight, None

    for index in range(4):
        weight.assign(index + 1.0)
        olds.append(weakref.ref(weight.value))
        mg.scan(step, 1.0, length=2)
    close(count, 2 + 6 + 12 + 20)
    gc.collect()
    assert all(old() is None or old() is weight.value for old in olds[1:])


def test_each_function_that_advances_an_iterator_of_one_name_is_seen():
    class Taking(keras.Layer):
        def call(self, x, takes=False):
            return x + self.take() if takes else x

        def take(self):
            return next(self.items)

    layer = Taking()
    layer.items = iter(range(9))
    layer(X)

    def take(x):
        return x + next(layer.items)

    close(mg.checkpoint(lambda x: layer(x) if x is not None else take(x))(X), X)
    with pytest.raises(ValueError, match="next item"):
        mg.checkpoint(lambda x: layer(take(x)))(X)


def test_an_op_that_takes_a_gradient_works_in_a_checkpoint():
    slope = declare(lambda x: mg.grad(lambda y: y**3)(x), lambda dy: 5 * dy)
    value, gradient = mg.value_and_grad(mg.checkpoint(lambda x: x * slope(x)))(2.0)
    close([numpy(value), numpy(gradient)], [2 * 12, 12 + 2 * 5])
