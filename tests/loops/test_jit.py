"""`mg.jit`: variables, arguments, Python values and failures."""

import copy
import dataclasses
import gc
import sys
import types
import weakref

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from sample_host_ops import host
from sample_ops import tripled_slope
from support import BACKEND, as_numpy_takes, close, no_warning, numpy, sgd_step, tensor

X = np.float32([[1], [3]])
TRACES = BACKEND != "torch"


def line(slope=1.0, **options):
    start = keras.initializers.Constant(slope)
    layer = layers.Dense(1, use_bias=False, kernel_initializer=start, **options)
    layer.build((None, 1))
    return layer


def descent(model, optimizer):
    def update(x):
        loss, grads = mg.value_and_grad(lambda: ops.mean(tripled_slope(model(x))), wrt=model)()
        optimizer.apply(grads, model.trainable_weights)
        return loss

    return update


@pytest.mark.slow
@pytest.mark.inductor
def test_each_write_happens_once_and_an_optimizer_is_built_at_its_first_use(jit):
    model, norm, mean = line(), layers.BatchNormalization(momentum=0.5), keras.metrics.Mean()
    step = descent(model, optimizer := keras.optimizers.SGD(0.1, momentum=0.5))

    @mg.jit(jit_compile=jit)
    def update(x):
        norm(x, training=True)  # It is built here too.
        mean.update_state(step(x))
        return mean.result()

    close(np.stack([numpy(update(X)) for _ in range(3)]), [2, (2 + 0.8) / 2, (2 + 0.8 - 1) / 3])
    close(model.kernel, [[1 - 0.6 - 0.9 - 1.05]])
    close(norm.moving_mean, [2 * 7 / 8])
    assert int(numpy(optimizer.iterations)) == 3


def test_it_may_build_an_optimizer_itself():
    model, optimizer = line(), keras.optimizers.SGD(0.1, momentum=0.5)

    def update(x):
        if not optimizer.built:
            optimizer.build(model.trainable_weights)
        descent(model, optimizer)(x)

    for _ in map(mg.jit(update), [X, X]):
        pass
    close(model.kernel, [[1 - 0.6 - 0.9]])


def test_it_sees_a_variable_that_other_code_assigns_without_compiling_again():
    model, runs = line(), []
    optimizer = keras.optimizers.SGD(0.1)
    update = mg.jit(lambda x: (runs.append(1), descent(model, optimizer)(x))[1])
    update(X)
    traces = len(runs)
    model.kernel.assign([[5]])
    optimizer.learning_rate = 0.5
    close(update(X), 10)
    close(model.kernel, [[2]])
    assert len(runs) == traces + (not TRACES)


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.inductor
def test_a_value_that_was_read_stays_and_two_variables_can_swap(trainable, jit):
    a, b = (keras.Variable(x, trainable=trainable) for x in (1.0, 2.0))

    @mg.jit(jit_compile=jit)
    def swap():
        old = a.value
        a.assign(b)
        b.assign(old)
        return old, a

    results = [swap() for _ in range(3)]
    close(np.array([list(map(numpy, pair)) for pair in results]), [[1, 2], [2, 1], [1, 2]])


def test_floats_and_arrays_are_traced_and_the_rest_is_static():
    runs = []

    @mg.jit
    def f(x, rate, count, *, how="sum", layer=None):
        runs.append((ops.is_tensor(x["a"]), ops.is_tensor(rate), ops.dtype(x["a"]), count))
        return {how: (layer or line)(x["a"]) * rate * count, "count": count, "none": None}

    double, triple = line(2), line(3)
    close(f({"a": X}, 0.5, 2, layer=double)["sum"], 2 * X)
    traces = len(runs)
    close(f({"a": np.float64(X) + 1}, 1.5, 2, layer=double)["sum"], 6 * (X + 1))
    assert len(runs) == traces + (not TRACES) and set(runs) == {(True, True, "float32", 2)}
    found = f({"a": X}, 1.0, 3, how="other", layer=triple)
    close(found.pop("other"), 9 * X)
    assert found == {"count": 3, "none": None}
    assert [mg.jit(lambda x: repr(x))(x) for x in (1, True)] == ["1", "True"]


def test_an_argument_is_not_edited_and_a_result_is_not_tied_to_it():
    def add_one(x):
        x += 1
        return x

    x, buffer = tensor([1]), np.float32([1])
    close(mg.jit(add_one)(x), [2])
    same = mg.jit(lambda x: x)(buffer)
    buffer[0] = 5
    close(ops.concatenate([x, same]), [1, 1])
    assert as_numpy_takes(mg.jit(line(2))(X)).tolist() == [[2], [6]]


def test_a_result_outlives_the_variable_s_value_and_a_new_policy_is_seen():
    total, layer = keras.metrics.Sum(), line(1.003)
    result = mg.jit(total)(3.0)
    total.reset_state()
    close(result, 3)
    run = mg.jit(layer)
    for layer.dtype_policy, wanted in (("float32", 1.003), ("mixed_bfloat16", 1)):
        close(run(X[:1]), [[wanted]])


def test_a_gradient_has_the_state_that_was_read():
    count = keras.Variable(3.0, trainable=False)
    slope = mg.jit(mg.grad(lambda x: (x * count.value, count.assign_add(1.0))[0]))
    close(np.stack([numpy(slope(1.0)) for _ in range(2)]), [3, 4])


def test_masks_and_added_losses_cross_it():
    x = np.float32([[[2], [0]]])
    masked = mg.jit(layers.Masking())(x)
    close(mg.jit(layers.GlobalAveragePooling1D())(masked), [[2]])
    run = mg.jit(costly := layers.ActivityRegularization(l1=1))
    for size in (2, 3):
        run(np.float32([[size]]))
        close(sum(costly.losses), size)


def test_a_method_is_compiled_for_each_object_and_dies_with_it():
    @dataclasses.dataclass
    class Agent:
        total: keras.Variable

        @mg.jit
        def add(self, x):
            """Adds."""
            return self.total.assign_add(x)

    first, second = Agent(keras.Variable(0.0)), Agent(keras.Variable(10.0))
    close(np.stack([numpy(each.add(1.0)) for each in (first, second, first)]), [1, 11, 2])
    assert first.add.__doc__ == "Adds." and first.add.__name__ == "add"
    close(copy.copy(first).add(1.0), 3)
    alive = weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None


def test_it_works_under_each_transform_inside_another_and_in_a_layer():
    w = keras.Variable(2.0)
    cube = mg.jit(lambda x: w * tripled_slope(x) ** 3)
    close(cube(2.0), 16)  # Compiled before.
    close(mg.grad(cube)(2.0), 72)
    close(mg.grad(cube, wrt=w)(2.0), 8)
    close(mg.jvp(cube, (2.0,), (1.0,))[1], 72)
    close(mg.vmap(cube)(np.float32([1, 2])), [2, 16])
    close(mg.lift(cube, 1.0)[0]([tensor(5)], 2.0), 40)
    close(mg.jit(lambda x: (w.assign(3.0), cube(x))[1])(2.0), 24)

    class Scaled(layers.Dense):
        @mg.jit
        def call(self, x, training=False):
            return super().call(x) * (2 if training else 1)

    model = keras.Sequential([keras.Input((1,)), Scaled(1, use_bias=False)])
    close(sgd_step(model, X)[0], [[8]])


def test_a_compiled_loss_trains_and_a_callback_sees_the_weights():
    model, seen = keras.Sequential([keras.Input((1,)), line()]), []
    model.compile(keras.optimizers.SGD(0.1), mg.jit(lambda _, y: y + ops.sum(model.weights[0])))
    act = mg.jit(model)
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, logs: seen.append(numpy(act(X)))
    )
    model.fit(X, X, epochs=2, callbacks=[look], verbose=0)
    close(np.stack(seen), [0.7 * X, 0.4 * X])


def test_it_is_compiled_again_when_a_layer_is_frozen_or_thawed():
    model = keras.Sequential([keras.Input((1,)), first := line(), second := line()])
    optimizer = keras.optimizers.SGD(0.1)
    update = mg.jit(descent(model, optimizer))
    for first.trainable, wanted in (
        (True, (0.4, 0.4)),
        (False, (0.4, 0.16)),
        (True, (0.304, -0.08)),
    ):
        update(X)
        close(ops.concatenate([first.kernel, second.kernel])[:, 0], wanted)


def test_a_gradient_reads_each_weight_before_any_is_updated():
    """With a loss that is linear in the output, TensorFlow's graph would let the two race."""
    model = keras.Sequential([keras.Input((1,)), first := line(), second := line()])
    update = mg.jit(descent(model, keras.optimizers.SGD(0.1)))
    for _ in range(200):
        model.set_weights([np.ones((1, 1))] * 2)
        close(ops.append(update(X), [first.kernel[0, 0], second.kernel[0, 0]]), [2, 0.4, 0.4])


def test_it_sees_python_values_that_change_and_warns_if_they_keep_changing():
    class Scale(keras.Layer):
        by = 1

        def call(self, x):
            return self.by * x

    model, settings = keras.Sequential([scale := Scale()]), types.SimpleNamespace(shift=0)
    f = mg.jit(lambda x: model(x) + settings.shift)
    with no_warning():
        for scale.by, settings.shift in ((1, 0), (2, 0), (2, 1)):
            close(f(X), scale.by * X + settings.shift)
    with pytest.warns(UserWarning, match=r"`settings.shift`, which keeps changing.*keras.Variable"):
        for settings.shift in range(2, 6):
            f(X)
    with pytest.warns(UserWarning, match="10 values of the integer `step`"):
        assert list(map(mg.jit(lambda step: step), range(10))) == list(range(10))


@pytest.mark.parametrize(
    "transform",
    [
        mg.grad,
        mg.jacobian,
        mg.checkpoint,
        lambda f: mg.vmap(mg.jit(mg.hessian(lambda x: f(x) * x / 2))),
    ],
)
def test_it_sees_them_through_a_transform(transform):
    settings = types.SimpleNamespace(factor=2.0)
    f = mg.jit(transform(lambda x: settings.factor * x))
    for settings.factor in (2.0, 3.0):
        close(ops.sum(f(np.float32([1]))), settings.factor)


def test_a_draw_without_a_seed_moves_on_and_follows_set_random_seed():
    draw, runs = mg.jit(lambda: keras.random.normal((4,))), []
    for function in (draw, draw, draw.__wrapped__):
        keras.utils.set_random_seed(3)
        runs.append(np.stack([numpy(function()) for _ in range(2)]))
    assert not np.allclose(*runs[0])
    close(np.stack(runs[:2]), np.stack([runs[2]] * 2))


def counting(box):
    box.count += 1


def branching(box):
    if ops.sum(box.model(box.x)) > 0:
        box.model(box.x)


def freezing(box):
    box.model.trainable = False


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (counting, r"changes `box.count`.*keras.Variable"),
        (lambda box: box.log.append(box.x * 2), r"keeps a tensor in `box.log`"),
        (lambda box: np.random.normal(), "draws random numbers.*multigrad.random"),
        (branching, r"'update' branches in Python.*keras.ops.cond.*`x`"),
        (freezing, r"changes `.*\.trainable`"),
        (lambda box: keras.optimizers.SGD(), "makes a variable.*Make that outside"),
        (lambda box: layers.Dropout(0.5)(box.x, training=True), "makes a variable"),
        (lambda box: box, r"returns .* as result\[1\]"),
    ],
)
def test_a_refusal_changes_nothing(mistake, message):
    model, optimizer = line(), keras.optimizers.Adam(0.1)
    box = types.SimpleNamespace(count=0, log=[], model=model, x=tensor(X))
    step = descent(model, optimizer)

    def update(x):
        return step(x), mistake(box)

    for _ in range(2):
        with pytest.raises(mg.Refusal, match=message):
            mg.jit(update)(X)
    close(model.kernel, [[1]], 0)
    assert not any(numpy(each).any() for each in optimizer.variables[2:] + optimizer.variables[:1])
    assert (box.count, box.log, model.trainable) == (0, [], True)


def test_an_unhashable_static_argument_is_named():
    f = mg.jit(lambda x, options: x)
    with pytest.raises(TypeError, match=r"\{1\} as `options\['ids'\]`.*must be hashable.*tuple"):
        f(X, {"ids": {1}})
    with pytest.raises(TypeError, match=r"as `options`.*named tuple"):
        f(X, options=types.SimpleNamespace())
    with pytest.raises(TypeError, match="`jit_compile` must be True or False"):
        mg.jit(f, jit_compile="auto")


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_host_op_that_fails_raises_its_own_error_and_changes_nothing(good_calls):
    def checked(x):
        if x.min() < -100:
            raise KeyError("planted")
        return x

    model, check = line(), host("(n)->(n)", checked)
    step = descent(model, optimizer := keras.optimizers.SGD(0.1, momentum=0.5))
    update = mg.jit(lambda x: (step(x), check(x + 0 * model(x)))[1])
    for _ in range(good_calls):
        update(X)
    with pytest.raises(KeyError, match="planted"):
        update(-1000 * X)
    assert int(numpy(optimizer.iterations)) == good_calls
    update(X)
    close(model.kernel, [[1 - sum([0.6, 0.9, 1.05][: good_calls + 1])]])


def test_what_xla_can_t_take_is_refused_by_name():
    double = mg.jit(host("(n)->(n)", lambda x: 2 * x, name="double"), jit_compile=True)
    if BACKEND == "tensorflow":
        with pytest.raises(mg.Refusal, match=r"'double' calls Python.*`jit_compile=False`"):
            double(X)
    else:
        close(np.stack([numpy(double(X)) for _ in range(2)]), [2 * X] * 2)


def test_an_assignment_in_keras_s_own_loop_happens_or_is_refused():
    total = keras.Variable(0.0, trainable=False)
    add = mg.jit(lambda x: ops.fori_loop(0, 3, lambda _, y: y + 0 * total.assign_add(y), x))
    if BACKEND == "jax":
        with pytest.raises(mg.Refusal, match=r"assigns a variable.*multigrad\.scan"):
            add(2.0)
    else:
        add(2.0)
    close(total, 0 if BACKEND == "jax" else 6)


def test_a_wide_float_keeps_its_digits(float64):
    assert numpy(mg.jit(lambda x, y: x + y)(0.1, np.float64([1e-12]))).tolist() == [0.1 + 1e-12]


def test_a_module_named_like_ours_is_the_user_s(monkeypatch):
    monkeypatch.setitem(sys.modules, "multigrad_demo", demo := types.ModuleType("multigrad_demo"))
    exec("RATE = 1.0\ndef scale(x): return x * RATE", vars(demo))
    scaled = mg.jit(lambda x: demo.scale(x))
    close(scaled(3.0), 3)
    demo.RATE = 2.0
    close(scaled(3.0), 6)
