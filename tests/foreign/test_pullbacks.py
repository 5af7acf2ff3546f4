"""A forward runs once, and its pullback is neither leaked nor taken for another's."""

import functools
import gc
import importlib
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from foreign_cases import library
from keras import ops
from multigrad.engine.stash import Stash
from support import BACKEND, HAS_REMAT, close, compiled, native_grad, numpy, tensor
from sweeps import sweep_on

X = np.float32([1, 2, 3])


@pytest.fixture
def noisy(engine):
    """x² times a factor that is new in each run, so that the gradient shows which run it is of."""
    module = importlib.import_module(engine)
    if engine == "jax":
        count = module.new_ref(1.0)

        def factor():
            count[...] += 1
            return count[...]
    elif engine == "torch":
        factor = lambda: 1 + module.rand(())  # noqa: E731
    else:
        factor = lambda: 1 + module.random.uniform(())  # noqa: E731
    return mg.foreign_op(engine)(lambda x: x * x * factor())


@pytest.fixture
def in_loops(engine):
    if engine == BACKEND == "jax" and importlib.import_module("jax").__version_info__ < (0, 8, 1):
        pytest.skip("This JAX can't trace a `Ref` in a loop in a nested `jit`.")


def kept():
    gc.collect()
    return sum(len(each._entries) for each in gc.get_objects() if type(each) is Stash)


def staged(function):
    return function if BACKEND == "torch" else compiled(function)


def refused_in_remat(message):
    if HAS_REMAT:
        return pytest.raises(NotImplementedError, match=message)
    return pytest.warns(UserWarning, match="Rematerialization")


def assert_consistent(x, y, dx):
    close(numpy(dx) * x / 2, numpy(y), 1e-5)


def test_each_gradient_is_that_of_the_value_returned(noisy):
    def twice(x):
        (a, pull_a), (b, pull_b) = mg.vjp(noisy, x), mg.vjp(noisy, x)
        return a, b, pull_b(ops.ones(3))[0], pull_a(ops.ones(3))[0], pull_a(2 * ops.ones(3))[0]

    for run in (twice, staged(twice)):
        seen = set()
        for _ in range(2):
            a, b, of_b, of_a, doubled = run(tensor(X))
            assert_consistent(X, a, of_a)
            assert_consistent(X, b, of_b)
            close(doubled, 2 * numpy(of_a))
            seen |= {float(numpy(a)[0]), float(numpy(b)[0])}
        assert len(seen) == 4


def test_a_jacobian_pulls_through_one_run(noisy):
    def both(x):
        y, pull = mg.vjp(noisy, x)
        return y, mg.vmap(lambda row: pull(row)[0])(ops.eye(3))

    y, jacobian = staged(both)(tensor(X))
    close(jacobian, np.diag(2 * numpy(y) / X), 1e-5)


def test_a_second_derivative_is_of_the_same_run_or_refused(noisy, engine):
    def curvature():
        return mg.value_and_grad(mg.grad(noisy))(X)

    if engine in ("torch", BACKEND):
        slope, curve = curvature()
        close(numpy(curve) * X, numpy(slope), 1e-5)
    else:
        with pytest.raises(NotImplementedError, match=r"can't be run again.*first derivative"):
            curvature()


def test_a_compiled_call_is_differentiated_from_outside(noisy):
    outputs, run = [], staged(lambda x: noisy(x))

    def f(x):
        outputs.append(ops.stop_gradient(y := run(x)))
        return y

    dx = native_grad(f, tensor(X))
    assert_consistent(X, outputs[0], dx)


@pytest.mark.parametrize("calls", [2, 20])
@sweep_on("jax tensorflow", "*-2")
def test_each_step_of_a_loop_in_fit_has_its_own(noisy, calls, in_loops):
    class Loop(mg.StatefulLayer):
        def build(self, shape):
            self.w = self.add_weight((), "ones")

        def initial_state(self, shape):
            return np.zeros(1, "float32")

        def step(self, state, x):
            return noisy(self.w * x), state

    model = keras.Sequential([keras.Input((calls, 1)), mg.Recurrent(Loop(), return_sequences=True)])
    model.compile(keras.optimizers.SGD(1e-3), lambda _, y: ops.mean(y * ops.sign(y)))
    before = kept()
    loss = model.fit(np.ones((1, calls, 1)), np.ones((1, calls, 1)), verbose=0).history["loss"][0]
    close(model.trainable_weights[0], 1 - 2e-3 * loss, 1e-5)
    assert kept() <= before


def test_a_loop_makes_a_call_whose_inputs_stay_the_same(noisy, in_loops):
    class Loop(mg.StatefulLayer):
        def build(self, shape):
            self.w = self.add_weight((1,), "ones")

        def initial_state(self, shape):
            return np.zeros(1, "float32")

        def step(self, state, x):
            return noisy(self.w) * x, state

    model = keras.Sequential([keras.Input((4, 1)), mg.Recurrent(Loop(), return_sequences=True)])
    model.compile("sgd", lambda _, y: ops.max(y) - ops.min(y))
    assert model.train_on_batch(np.ones((1, 4, 1)), np.ones((1, 4, 1))) > 0


def test_a_remat_or_a_map_runs_pure_code_again_and_refuses_other(noisy, engine):
    pure = mg.foreign_op(engine)(lambda x: library(engine).sin(x))
    close(native_grad(keras.remat(lambda x: pure(x)), tensor(X)), np.cos(X))
    with refused_in_remat(r"exactly once inside `keras\.remat`"):
        native_grad(keras.remat(lambda x: noisy(x)), tensor(X))
    with pytest.raises(ValueError, match=r"vmap` must be pure, but this one calls foreign op"):
        mg.vmap(noisy)(X)
    with pytest.raises(NotImplementedError, match=r"exactly once inside .*`vectorized_map`"):
        ops.vectorized_map(lambda x: noisy(x), tensor(X))
    rows = np.linspace(0, 1, 40, dtype="float32")  # More than a compiled call keeps.
    close(staged(mg.grad(mg.vmap(pure)))(tensor(rows)), np.cos(rows))


def test_threads_get_their_own(engine):
    op = mg.foreign_op(engine)(lambda x: x * x * x)
    for slope in (mg.grad(op), staged(mg.grad(op))):
        slope(tensor(X))
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n, slope=slope: numpy(slope(tensor(n * X))), range(24)))
        close(np.stack(found), [3 * (n * X) ** 2 for n in range(24)])


def test_nothing_outlives_a_forward_whose_backward_never_runs(engine):
    op, before = mg.foreign_op(engine)(lambda x: library(engine).tanh(x)), kept()
    pull = mg.vjp(op, X)[1]
    assert kept() == before + (engine != BACKEND)
    del pull
    assert kept() == before
    forward = staged(lambda x: mg.vjp(op, x)[0])
    for _ in range(40):
        numpy(forward(tensor(X)))
    assert kept() <= before + 16


def test_an_error_between_the_passes_leaves_nothing(engine):
    @mg.host_op("(n)->(n)", gradient=mg.FiniteDifference())
    def fragile(x):
        assert x[0] < 100
        return x

    op = mg.foreign_op(engine)(lambda x, w: x * w)
    layers = [keras.Input((1,)), mg.OpLayer(op, {"w": mg.Weight((), "ones")}), mg.OpLayer(fragile)]
    model, before = keras.Sequential(layers), kept()
    model.compile(keras.optimizers.SGD(0.25), "mse")
    with pytest.raises(AssertionError):
        model.train_on_batch(np.float32([[200]]), np.float32([[0]]))
    assert kept() <= before
    model.train_on_batch(np.float32([[1]]), np.float32([[0]]))
    close(model.weights[0], 0.5, 1e-3)


def test_only_the_wanted_gradients_are_computed(engine):
    stopped = raising_backward(engine)
    slope = mg.grad(lambda w: op(X, w))
    op = mg.foreign_op(engine)(lambda x, w: stopped(x) * w)
    close(slope(tensor(X)), X)
    close(staged(slope)(tensor(X)), X)


def raising_backward(engine):
    module = importlib.import_module(engine)
    if engine == "jax":
        identity = module.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, dy: 1 / 0)
        return identity
    if engine == "tensorflow":
        check = module.debugging.check_numerics
        return module.custom_gradient(lambda x: (x * 1, lambda dy: check(dy / 0, "was computed")))

    class Raising(module.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, dy: 1 / 0)

    return Raising.apply


@pytest.mark.extras
def test_tensorflow_s_samplers_and_variables_run_once():
    tf = pytest.importorskip("tensorflow")
    count = tf.Variable(0.0, trainable=False)

    def sampled(x):
        classes = tf.random.uniform_candidate_sampler(tf.zeros((1, 1), "int64"), 1, 3, False, 1000)
        return x * x * tf.cast(classes.sampled_candidates + 1, "float32")

    for function in (sampled, lambda x: x * x * count.assign_add(1.0)):
        slope = staged(mg.value_and_grad(mg.foreign_op("tensorflow")(function)))
        for _ in range(3):
            assert_consistent(X, *slope(tensor(X)))
    assert count.numpy() == 3


@pytest.mark.extras
@pytest.mark.parametrize("guest", ["jax", "tensorflow"])
def test_a_callback_that_may_have_effects_is_not_repeated(guest):
    module = pytest.importorskip(guest)

    def factor():
        if guest == "tensorflow":
            return module.reshape(module.numpy_function(draw, [], "float32"), ())
        from jax.experimental import io_callback

        return io_callback(draw, module.ShapeDtypeStruct((), "float32"))

    def draw():
        return np.float32(1 + np.random.rand())

    op = mg.foreign_op(guest)(lambda x: x * x * factor())
    assert_consistent(X, *mg.value_and_grad(op)(X))
    with refused_in_remat(r"calls Python.*`keras\.remat`"):
        native_grad(keras.remat(lambda x: op(x)), tensor(X))


def test_a_loop_makes_no_extra_call(engine, in_loops):
    module = importlib.import_module(engine)
    if engine == "jax":
        count = module.new_ref(0.0)
        advance = lambda: module.ref.addupdate(count, (), 1.0) or count[...]  # noqa: E731
    elif engine == "torch":
        advance = functools.partial(module.zeros(()).add_, 1)
    else:
        advance = functools.partial(module.Variable(0.0, trainable=False).assign_add, 1.0)
    counted = mg.foreign_op(engine)(lambda x: x * advance())

    class Loop(mg.StatefulLayer):
        def initial_state(self, shape):
            return np.zeros(1, "float32")

        def step(self, state, x):
            return counted(x), state

    model = keras.Sequential([keras.Input((4, 1)), mg.Recurrent(Loop(), return_sequences=True)])
    close(model.predict(np.ones((1, 4, 1)), verbose=0).ravel(), [1, 2, 3, 4])
