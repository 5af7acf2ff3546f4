"""Foreign code that reads or changes Python values, and sizes that are not known when it is traced."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import multigrad as mg
import keras
import numpy as np
import pytest
import scipy.optimize
from foreign_cases import library
from keras import ops
from support import BACKEND, GUESTS, close, compiled, numpy, tensor

X = np.float32([1, 2])
GAIN = 1.0


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    def apply(self, x):
        return x * self.scale


def test_a_changed_option_closure_or_global_is_seen(engine, monkeypatch):
    option, inner, table, number = Settings(), types.SimpleNamespace(by=[1.0]), np.ones(1), 1.0

    def helper(x):
        return x * GAIN

    @mg.foreign_op(engine)
    def scaled(x, *, settings):
        return helper(settings.apply(x)) * inner.by[0] * float(table[0]) * number

    def check(factor):
        y, dx = mg.value_and_grad(lambda x: scaled(x, settings=option))(X)
        close(y, factor * X)
        close(dx, [factor, factor])

    check(1)
    option.scale = 2.0
    check(2)
    inner.by[0] = 3.0
    check(6)
    table[0] = 5
    check(30)
    number = 7.0
    check(210)
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    check(-210)


def test_a_change_between_the_passes_is_right_or_refused(engine):
    settings = Settings()
    op = mg.foreign_op(engine)(lambda x: x * settings.scale)

    def twice(x):
        for settings.scale in (2.0, 3.0):
            x = op(x)
        return x

    close(mg.grad(twice)(X), [6, 6])
    if BACKEND == "mlx" or (BACKEND != "torch" and engine == "torch"):  # It runs as Python.
        close(compiled(mg.grad(twice))(tensor(X)), [6, 6])
        close(compiled(twice)(tensor(X)), 6 * X)
    elif BACKEND not in (engine, "torch"):  # Its gradient is converted after the last change.
        with pytest.raises(ValueError, match=r"`settings\.scale`, which changed between"):
            compiled(mg.grad(twice))(tensor(X))


def test_a_large_array_or_a_package_s_object_that_changes_is_seen(engine):
    table, settings = np.ones(2**19, "float32"), keras.optimizers.schedules.CosineDecay(1.0, 1)
    bounds = scipy.optimize.Bounds(0, 1)
    bounds.ub = 1.0

    @mg.foreign_op(engine)
    def scaled(x, *, schedule=settings):
        return x * float(table[7]) * bounds.ub * schedule.initial_learning_rate

    close(scaled(X), X)
    table *= 2
    close(scaled(X), 2 * X)
    bounds.ub = 3.0
    close(scaled(X), 6 * X)
    settings.initial_learning_rate = 5.0
    close(scaled(X), 30 * X)


def test_python_s_randomness_and_counters_run_once_or_are_refused(engine):
    generator, own, counter = np.random.default_rng(0), random.Random(0), itertools.count()

    class Counting:
        n = 0

        def __call__(self, x):
            self.n += 1
            return x * self.n

    random.seed(1), np.random.seed(2)
    for function, message, draw in (
        (lambda x: x * random.random(), "from Python or NumPy", random.Random(1).random),
        (lambda x: x * np.random.rand(), "from Python or NumPy", np.random.RandomState(2).rand),
        (lambda x: x * np.random.default_rng().random(), "from Python or NumPy", None),
        (lambda x: x * keras.initializers.Orthogonal().seed, "from Python or NumPy", None),
        (lambda x: x * generator.random(), "from `generator`", np.random.default_rng(0).random),
        (lambda x: x * own.random(), "from `own`", random.Random(0).random),
        (Counting(), r"changes `self\.n`", itertools.count(1).__next__),
    ):
        op = mg.foreign_op(engine)(function)
        if engine != "torch":
            with pytest.raises(ValueError, match=message):
                op(X)
            continue
        for _ in range(2):
            y, dx = mg.value_and_grad(op)(X)
            close(y, numpy(dx) * X)
            close(dx, np.full(2, draw() if draw else numpy(dx)[0]))
        with pytest.raises(ValueError, match=f"vmap.*{message}"):
            mg.vmap(op)(X)
    with pytest.raises(ValueError, match="uses up or edits `counter`"):
        mg.foreign_op(engine)(lambda x: x * next(counter))(X)


def test_a_count_in_an_array_is_state_too(engine):
    state = {"count": np.ones(1)}

    @mg.foreign_op(engine)
    def scaled(x):
        state["count"] = state["count"] + 1
        return x * float(state["count"][0])

    if engine == "torch":
        close(ops.stack([scaled(X), scaled(X)]), [2 * X, 3 * X])
    with pytest.raises(ValueError, match=r"changes `state\['count'\]` at each call"):
        mg.vmap(scaled)(X)


@pytest.mark.extras
def test_new_weights_in_a_flax_module_are_seen():
    nnx = pytest.importorskip("flax.nnx")
    network = nnx.Sequential(nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))
    op = mg.foreign_op("jax")(lambda x: network(x))
    for factor in (2, 3):
        network.layers[0].kernel[...] = factor * np.eye(2, dtype="float32")
        close(op(X), factor * X)


def test_caches_and_seeded_generators_are_pure(engine):
    cache = collections.defaultdict(dict)

    @mg.foreign_op(engine)
    def scaled(x):
        size = int(x.shape[0])
        return x * cache["sizes"].setdefault(size, size + np.random.default_rng(0).random())

    gradient = mg.grad(lambda x: ops.sum(scaled(x)) + ops.sum(scaled(x[:1])))(X)
    offset = np.random.default_rng(0).random()
    close(gradient, [3 + 2 * offset, 2 + offset])


def test_code_that_cannot_be_traced_meets_the_guards_at_home():
    if BACKEND not in GUESTS:
        with pytest.raises(ValueError, match=f"one of .* not '{BACKEND}'"):
            mg.foreign_op(BACKEND)
        return
    module, variable = __import__(BACKEND), keras.Variable(1.0)
    mistakes = [("closes over the variable", lambda x: x * variable.value)]
    if BACKEND != "jax":
        weight = (
            module.nn.Parameter(module.ones(())) if BACKEND == "torch" else module.Variable(1.0)
        )
        mistakes += [("closes over.*trainable", lambda x: x * weight)]

    def branching(function):
        return mg.foreign_op(BACKEND)(lambda x: function(x) if x[0] > 0 else -x)

    for message, function in mistakes:
        with pytest.raises(ValueError, match=message):
            mg.grad(branching(function))(X)
    close(mg.grad(branching(lambda x: 3 * x))(X), [3, 3])


def test_numpy_results_are_refused(engine):
    with pytest.raises(ValueError, match=r"type `ndarray`.*engine's tensors"):
        mg.foreign_op(engine)(lambda x: (x, np.ones(2, "float32")))(X)
    # On a GPU, torch itself refuses to make the array.
    errors, match = (
        (ValueError, RuntimeError, TypeError),
        "type `ndarray`|without values|convert cuda",
    )
    with pytest.raises(errors, match=match):
        mg.foreign_op(engine)(lambda x: np.asarray(x) * 2)(X)


def test_a_size_from_the_data_on_the_way_to_a_fixed_one(engine):
    average = getattr(library(engine), "reduce_mean" if engine == "tensorflow" else "mean")
    mean = mg.foreign_op(engine)(lambda x: average(x[x > 1]))
    if engine == "jax":
        with pytest.raises(ValueError, match=r"makes a tensor whose size.*`where`"):
            mean(X)
    else:
        close(mean(X), 2)


def with_open_sizes(function, rank=2):
    """Only TensorFlow compiles for sizes that it doesn't know."""
    if BACKEND != "tensorflow":
        return function
    import tensorflow as tf

    return tf.function(function, input_signature=[tf.TensorSpec([None] * rank)], autograph=False)


def test_a_size_that_only_looks_fixed(engine):
    def width_after(function, x):
        op = mg.foreign_op(engine)(function)
        return int(with_open_sizes(lambda x: ops.convert_to_tensor(ops.shape(op(x))[1]))(tensor(x)))

    assert width_after(lambda x: x[:, :16], np.ones((1, 10))) == 10
    assert width_after(lambda x: x[:, 100:], np.ones((1, 103))) == 3  # Empty for both stand-ins.

    op = mg.foreign_op(engine)(lambda x: x[:, ::128])  # One column for both stand-ins.
    total = functools.partial(with_open_sizes(lambda x: ops.sum(op(x))), tensor(np.ones((1, 130))))
    if BACKEND == "tensorflow" != engine:
        with pytest.raises(Exception, match=r"another shape than.*`keras\.Input`"):
            total()
    else:
        close(total(), 2)


def test_a_table_shorter_than_the_stand_in(engine):
    def placed(x):
        return x + library(engine).cumsum(x[0, :20] * 0 + 1, 0)[: x.shape[1]]

    def rigid(x):
        assert x.shape[1] == 7
        return x

    layers = [keras.Input((None,)), mg.OpLayer(mg.foreign_op(engine)(placed))]
    if BACKEND in (
        "torch",
        "mlx",
    ):  # There Keras picks the stand-in, and passes it off as a known size.
        with pytest.raises((ValueError, RuntimeError), match=r"stand-in.*`keras\.Input`"):
            keras.Sequential(layers)
        return
    model = keras.Sequential(layers)
    assert model.output_shape == (None, None)
    close(model.predict(np.zeros((1, 3)), verbose=0), [[1, 2, 3]])
    if engine != BACKEND:
        with pytest.raises(ValueError, match=r"stand-in sizes.*`keras\.Input`"):
            mg.foreign_op(engine)(rigid)(keras.Input((None,)))


def test_code_that_reads_the_batch_size(engine):
    m = __import__(engine) if engine == "tensorflow" else library(engine)
    op = mg.foreign_op(engine)(lambda x: m.reshape(x, (x.shape[0], -1)) / float(x.shape[0]))
    call = functools.partial(with_open_sizes(op), tensor(np.ones((2, 1))))
    if engine == BACKEND == "tensorflow":
        with pytest.raises((TypeError, ValueError), match=r"`tf\.shape\(x\)\[0\]`"):
            call()
    else:
        close(call(), [[0.5], [0.5]])
    if (BACKEND, engine) == ("tensorflow", "jax"):  # The converter can't take it, so XLA can't.
        import tensorflow as tf

        with pytest.raises(NotImplementedError, match=r"`jax2tf` can't convert.*converter raised"):
            tf.function(op, [tf.TensorSpec((None, 1))], jit_compile=True)(tensor([[1]]))
        model = keras.Sequential([keras.Input((1,)), mg.OpLayer(op)])
        assert not model.layers[0].supports_jit
