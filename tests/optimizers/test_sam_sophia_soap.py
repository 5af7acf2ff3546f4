"""The ready-made optimizers that work on tensors, against NumPy."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops
from keras.optimizers import SGD
from looking import (
    OPTIMIZERS,
    REFERENCES,
    STEPS,
    check_run,
    fit,
    joined,
    network,
    soap_directions,
)
from multigrad.optimizers import SAM, SOAP, Sophia
from sample_optimizers import Momentum
from support import close, numpy, reloaded
from sweeps import sweep_on

sweep = pytest.mark.sweep
ONE, ZERO = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", pytest.param(True, marks=sweep)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_match_numpy(name, jit_compile):
    model = network()
    model.compile(OPTIMIZERS[name](), "mse", jit_compile=jit_compile)
    history = fit(model)
    close(history["loss"], [np.mean(check_run(model, REFERENCES[name]()))], 1e-5)


@sweep
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_saved_model_goes_on_alike(name, tmp_path):
    model = network()
    model.compile(OPTIMIZERS[name](), "mse")
    fit(model, last=7)
    fit(model := reloaded(model, tmp_path), first=7)
    check_run(model, REFERENCES[name]())


@sweep
@pytest.mark.parametrize("policy", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_mixed_precision_follows_the_same_path(name, policy):
    keras.config.set_dtype_policy(f"mixed_{policy}")
    model = network()
    model.compile(OPTIMIZERS[name](), "mse")
    if policy == "float16":
        model.optimizer.initial_scale = 256.0  # No batch is skipped then.
    fit(model, last=4)
    check_run(model, REFERENCES[name](), 4, tolerance=2e-3 if policy == "float16" else 2e-2)


def line(start=2.0, **options):
    """With ONE and ZERO, its loss is w²."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, **options)])
    model.set_weights([start * ONE])
    return model


def test_sam_leaves_each_setting_to_its_inner_optimizer():
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.25, 1, 1.0)
    inner = SGD(schedule, weight_decay=0.5, clipvalue=4.5, use_ema=True, ema_momentum=0.5)
    model = line(kernel_constraint=mg.Bounds(0.25, 10))
    model.compile(SAM(inner, rho=0.5), "mse")
    options = {"validation_data": (ONE, ZERO), "callbacks": [callbacks.SwapEMAWeights()]}
    history = model.fit(ONE, ZERO, epochs=3, verbose=0, **options).history
    w, averages = 2.0, []
    for rate in 0.25 / np.arange(1, 4):
        w = w * (1 - 0.5 * rate) - rate * min(2 * (w + 0.5), 4.5)
        averages.append((averages[-1] + w) / 2 if averages else w)
        w = max(w, 0.25)
    assert w == 0.25
    close(history["val_loss"], np.square(averages), 1e-5)
    close(model.weights[0], averages[-1] * ONE, 1e-5)


@pytest.mark.parametrize("inner", [SGD, pytest.param(Momentum, marks=sweep)])
def test_callbacks_set_the_rate_through_sam_and_a_file_keeps_it(inner, tmp_path):
    model = line()
    model.compile(SAM(inner(1.0, momentum=0.0, loss_scale_factor=4.0), rho=0.5), "mse")
    plateau = callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=1e3)
    first = callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) if epoch else 0.125)
    model.fit(ONE, ZERO, epochs=3, callbacks=[first, plateau], verbose=0)
    w = 2.0
    for rate in (0.125, 0.125, 0.0625):
        w -= rate * 2 * (w + 0.5)
    close(model.weights[0], w * ONE)
    loaded = reloaded(model, tmp_path).optimizer
    assert (loaded.rho, numpy(loaded.learning_rate), numpy(loaded.iterations)) == (0.5, 2**-5, 3)


def test_under_accumulation_sam_looks_uphill_on_each_batch():
    model = line()
    model.compile(SAM(SGD(0.125, gradient_accumulation_steps=2), rho=0.5), "mse")
    model.fit(np.ones((2, 1)), np.array([[0.0], [3.0]]), batch_size=1, verbose=0)
    close(model.weights[0], (2 - 0.125 * ((2.5 - 0) + (1.5 - 3))) * ONE)


def test_sam_stays_where_the_gradient_is_zero():
    weight = keras.Variable([0.0, 0.0])
    SAM("sgd", rho=4).minimize(lambda: ops.sum(weight * weight), [weight])
    close(weight, [0, 0])


def test_sam_stays_near_where_the_gradient_s_square_underflows():
    weight = keras.Variable([1.0])
    SAM(SGD(0.1)).minimize(lambda: ops.sum(ops.softplus(-58 * weight)), [weight])
    close(weight, [1])


@pytest.mark.slow
@sweep_on("jax")
def test_soap_beats_adam_in_a_rotated_valley():
    random = np.random.default_rng(0)
    left, right = (np.float32(np.linalg.qr(random.normal(size=(6, 6)))[0]) for _ in range(2))
    steep, start = (
        np.float32(np.logspace(0, -1.5, 6)[:, None]),
        np.float32(random.normal(size=(6, 6))),
    )

    def final_loss(optimizer):
        w = keras.Variable(start)

        def loss():
            return ops.sum(ops.matmul(ops.matmul(steep * left, w), right * steep.T) ** 2)

        step = mg.jit(lambda: optimizer.apply([mg.grad(loss, wrt=w)()], [w]))
        for _ in range(150):
            step()
        return float(loss())

    assert final_loss(SOAP(0.05)) < final_loss(keras.optimizers.Adam(0.05)) / 5


def test_sophia_multiplies_by_the_hessian_only_when_that_is_due():
    calls = []

    @mg.host_op("()->()", vectorized=True)
    def counted(x):
        calls.append(1)
        return x

    counted.backward(lambda dy: dy)

    class Counting(Sophia):
        def step(self, state, x, g, learning_rate, iteration, hvp):
            return super().step(state, x, g, learning_rate, iteration, lambda v: counted(hvp(v)))

    model = line()
    model.compile(Counting(update_interval=4), "mse", jit_compile="auto")
    model.fit(np.ones((9, 1)), np.zeros((9, 1)), batch_size=1, verbose=0)
    assert len(calls) == 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3, 4), pytest.param((6, 5), marks=sweep)])
def test_soap_follows_float64_though_each_gradient_has_rank_one(shape):
    """The factors then have many eigenvalues of zero, and the rotated gradient is mostly rounding."""
    random = np.random.default_rng(0)
    first, later = (
        np.prod(np.meshgrid(*map(random.normal, [0] * 3, [1] * 3, shape), indexing="ij"), 0)
        for _ in range(2)
    )
    weight, optimizer = keras.Variable(np.zeros(shape, "float32")), SOAP(0.01, 0.5, 0.5, 1e-8, 2)
    direction, expected = soap_directions(shape, interval=2, beta=0.5), 0
    step = mg.jit(lambda g: optimizer.minimize(lambda: ops.sum(weight * g), [weight]))
    for index, g in enumerate([first] + [later] * 3 * STEPS):
        step(np.float32(g))
        expected -= 0.01 * direction(g, index)
    close(joined([weight]), expected, 1e-3)


def test_soap_leaves_a_long_axis_alone():
    (optimizer := SOAP(max_dimension=4)).build([keras.Variable(np.zeros((5, 3), "float32"))])
    shapes = sorted(tuple(each.shape) for each in optimizer.variables[2:])
    assert shapes == [(3, 3)] * 2 + [(5, 3)] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SAM(SGD), "`inner` must be a Keras optimizer"),
        (lambda: SAM(SGD(), rho=-1), "`rho=-1`"),
        (lambda: SAM(SGD(), clipnorm=1.0), "`clipnorm=`. Give that to its `inner`"),
        (lambda: SAM(keras.optimizers.LossScaleOptimizer(SGD())), "Put that outside"),
        (lambda: SAM(mg.optimizers.LBFGS()), "can't be LBFGS"),
        (lambda: SAM(SGD()).build([]), "no trainable weights"),
        (lambda: Sophia(beta_1=1), "`beta_1=1`"),
        (lambda: Sophia(seed=None), "`seed=None`"),
        (lambda: Sophia(gradient_accumulation_steps=2), "gradient_accumulation_steps"),
        (lambda: SOAP(update_interval=0), "`update_interval=0`"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError, mg.Refusal), match=message):
        make()


@pytest.mark.slow
def test_soap_steps_an_embedding_under_loss_scaling():
    keras.config.set_dtype_policy("mixed_float16")
    table = layers.Embedding(3, 2, embeddings_initializer="ones")
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(keras.optimizers.LossScaleOptimizer(SOAP(0.25), initial_scale=8), "mse")
    # The last batch is shorter, so TensorFlow doesn't know the gradient's size.
    model.fit(np.int32([0, 0, 0]), np.zeros((3, 2)), batch_size=2, verbose=0)
    assert (numpy(table.embeddings)[0] < 0.8).all()
    close(table.embeddings[1:], np.ones((2, 2)), 1e-3)


@pytest.mark.skipif(
    not hasattr(keras.Model, "compute_loss_and_updates"), reason="JAX's trainer has it."
)
def test_a_loss_function_that_a_look_would_miss_is_refused():
    class Own(keras.Sequential):
        def compute_loss_and_updates(self, *args, **kwargs):
            return super().compute_loss_and_updates(*args, **kwargs)

    model = Own([keras.Input((1,)), layers.Dense(1)])
    model.compile(SAM("sgd"), "mse")
    with pytest.raises(ValueError, match="compute_loss_and_updates"):
        model.fit(ONE, ZERO, verbose=0)
