"""`Prune`, `Quantize` and `WeightNorm`, against their formulas."""

import multigrad as mg
import keras
import numpy as np
import pytest
from inner_models import OUTPUT, X, network
from keras import layers
from multigrad.parametrizations import Prune, Quantize, WeightNorm
from support import close, numpy, reloaded, sgd_step
from sweeps import sweep_on

EYE = np.eye(4, dtype="float32")
W = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")


def view_of(weight, parametrization, kind="weights"):
    """On `EYE`, it gives the weight that its layer reads."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5, use_bias=False)])
    model.set_weights([weight])
    return mg.rewrite(model, **{kind: {layers.Dense: parametrization}})


def without_smallest(weight, count):
    ranks = np.argsort(np.argsort(abs(weight), axis=None, kind="stable")).reshape(weight.shape)
    return weight * (ranks >= count)


@pytest.mark.parametrize(("sparsity", "count"), [(0, 0), (0.33, 7), (1, 20)])
def test_pruning_zeroes_an_exact_count_even_among_ties(sparsity, count):
    tied = np.ceil(abs(W)) * np.sign(W)
    close(view_of(tied, Prune(sparsity))(EYE), without_smallest(tied, count), 0)


def test_a_pruned_entry_gets_no_gradient_and_stays_pruned():
    view, kept = view_of(W, Prune(0.5)), without_smallest(W, 10) != 0
    close(sgd_step(view, EYE)[0], kept)
    close(view.bake().weights[0], (W - 1) * kept)


@pytest.mark.parametrize("how", ["fit", "eager fit", "calls", "jit"])
def test_pruning_follows_the_cubic_schedule_in_training_only(how):
    view = view_of(W, Prune(0.8, steps=4))
    view.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=how == "eager fit")
    steps = {"calls": lambda x: view(x, training=True)}
    steps["jit"] = mg.jit(steps["calls"])
    train = steps.get(how, lambda x: view.train_on_batch(x, W))
    for count in (0, 9, 14, 16, 16, 16):  # 16·(1 − (1 − t/4)³)
        close(view(EYE), without_smallest(W, count), 0)
        train(EYE)
    assert int(view.parts[0].step.numpy()) == 4


def test_a_view_may_be_called_twice_in_a_step_of_pruning():
    view = view_of(W, Prune(0.5, steps=2))
    twice = keras.Model(x := keras.Input((4,)), view(x) + view(x))
    close(sgd_step(twice, EYE)[0], sum(1.0 * (without_smallest(W, n) != 0) for n in (9, 10)))


def test_a_saved_view_goes_on_with_its_schedule(tmp_path):
    view = view_of(W, Prune(0.8, steps=4))
    view.compile(keras.optimizers.SGD(0.0), "mse")
    view.train_on_batch(EYE, W)
    loaded = reloaded(view, tmp_path)
    close(loaded(EYE), without_smallest(W, 9), 0)
    loaded.train_on_batch(EYE, W)
    close(loaded(EYE), without_smallest(W, 14), 0)
    with pytest.warns(UserWarning, match="taken 2 of its 4 steps"):
        close(loaded.bake()(EYE), without_smallest(W, 14), 0)


def test_a_clone_prunes_its_own_weights():
    clone = keras.models.clone_model(view_of(W, Prune(0.5)))
    close(clone(EYE), without_smallest(numpy(clone.original.weights[0]), 10))


def first_step(x, high, axis=None):
    mean = abs(x).sum(axis) / (x != 0).sum(axis)
    return np.minimum(2 * mean / high**0.5, 1.001 * abs(x).max(axis) / high)


@pytest.mark.parametrize(
    ("bits", "axis", "log_scale"), [(3, None, -0.125), (8, None, -0.125), (3, -1, 0), (4, -1, 0)]
)
@sweep_on("jax", "3-*")
def test_a_quantized_weight_and_its_gradients(bits, axis, log_scale):
    weight, high, others = W**3, 2 ** (bits - 1) - 1, None if axis is None else 0
    view = view_of(weight, Quantize(bits, axis=axis))
    view.parts[0].log_scale.assign(np.full(view.parts[0].log_scale.shape, log_scale))
    step = first_step(weight, high, others) * np.exp(log_scale)
    levels, inside = (
        np.round(np.clip(weight / step, -high - 1, high)),
        abs(weight / step + 0.5) < high + 0.5,
    )
    close(view(EYE), levels * step, 1e-5)
    by_weight, by_scale = sgd_step(view, EYE)
    close(by_weight, inside, 1e-5)
    close(by_scale.squeeze(), (levels * step - inside * weight).sum(others), 1e-4)


def test_an_output_s_step_starts_from_the_first_batch_of_training():
    view = view_of(abs(W), Quantize(3, signed=False), "outputs")
    view(100 * EYE)
    view.compile(keras.optimizers.SGD(0.0), "mse")
    for scale in (0, 1, 50):
        view.train_on_batch(scale * EYE, W)
    step = first_step(W, 7)
    close(view(0.7 * EYE), np.round(0.7 * abs(W) / step) * step, 1e-5)


def test_a_weight_of_zeros_is_quantized_once_it_has_values():
    view = view_of(0 * W, Quantize(8))
    close(sgd_step(view, EYE)[0], np.ones_like(W))
    step = first_step(-np.ones_like(W), 127)
    close(view(EYE), np.full(W.shape, np.round(-1 / step) * step), 1e-5)


def test_pruned_weights_are_quantized_to_zero():
    view = mg.rewrite(view_of(W, Prune(0.5)), weights={"*/kernel": Quantize(3)})
    pruned = without_smallest(W, 10)
    step = first_step(pruned, 3)
    close(view.bake().weights[0], np.clip(np.round(pruned / step), -4, 3) * step, 1e-5)


def test_weight_normalization_starts_at_the_same_function():
    close(mg.rewrite(network()[0], weights={"*": WeightNorm()})(X), OUTPUT, 1e-5)
    weight = W * np.float32([0, 1, 1, 1, 1])
    view = view_of(weight, WeightNorm())
    close(view(EYE), weight)
    unit = W / np.linalg.norm(W, axis=0)
    by_direction, by_size = sgd_step(view, EYE)
    close(by_size[0, 1:], unit.sum(0)[1:], 1e-5)
    close(by_direction[:, 1:], (1 - unit * unit.sum(0))[:, 1:], 1e-5)
    assert np.isfinite(by_direction).all()


def test_a_frozen_weight_stays_frozen():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5, trainable=False)])
    for parametrization in (WeightNorm(), Quantize(4)):
        assert not mg.rewrite(model, weights={"*/kernel": parametrization}).trainable_weights


def test_parametrizations_keep_64_bits(float64):
    weight = W.astype("float64") / 3
    for parametrization, wanted in [
        (WeightNorm(), weight),
        (Prune(0.5), without_smallest(weight, 10)),
    ]:
        close(view_of(weight, parametrization)(np.eye(4)), wanted, 1e-14)


@pytest.mark.parametrize(
    ("kind", "make"), [("weights", lambda: Prune(0.5, steps=1)), ("outputs", lambda: Quantize(4))]
)
def test_a_driver_takes_a_view_once_it_needs_no_more_steps(kind, make):
    view = view_of(W, make(), kind)
    view.compile("sgd", "mse")
    with pytest.raises(mg.Refusal, match="waiting for training steps"):
        mg.fit_full_batch(view, EYE, -W, verbose=0)
    view.train_on_batch(EYE, -W)
    result = mg.fit_full_batch(view, EYE, -W, max_iterations=2, verbose=0)
    close(result.fun, np.mean((numpy(view(EYE)) + W) ** 2), 1e-5)


def test_mistakes_in_a_parametrization_are_named():
    for error, message, make in [
        (ValueError, "from 0 to 1 as `sparsity`", lambda: Prune(90)),
        (ValueError, "as `steps`", lambda: Prune(0.5, steps=0.5)),
        (ValueError, "as `bits`", lambda: Quantize(1)),
        (ValueError, "negative entries", lambda: view_of(W, Quantize(4, signed=False))),
        (TypeError, "as `axis`", lambda: WeightNorm("last")),
        (
            ValueError,
            r"`axis=2`, but its input has the shape \(4, 5\)",
            lambda: view_of(W, WeightNorm(2)),
        ),
        (ValueError, "axis", lambda: view_of(W, Quantize(4, axis=0), "outputs")),
    ]:
        with pytest.raises(error, match=message):
            make()
