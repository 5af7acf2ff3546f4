"""The kinds of file that 0.3 first wrote must load with their state, and train on to known values."""

import multigrad as mg
import keras
import looking
import numpy as np
import pytest
from plain_threefry import words_of_draw
from saved_models import FOLDER
from saved_since_0_3 import KERNEL, ONE, SOLVERS, X, Y, new_compressed, train
from support import BACKEND, close
from sweeps import sweep_on

RELEASE = FOLDER / "release_0.3"
ZERO = np.zeros(1, "float32")
COMPILES_SLOWLY = BACKEND in ("torch", "tensorflow")


@pytest.fixture(
    params=["uncompiled", pytest.param("compiled", marks=pytest.mark.sweep)]
    if COMPILES_SLOWLY
    else ["compiled"]
)
def load(request):
    def load(name):
        model = keras.models.load_model(RELEASE / f"{name}.keras")
        if request.param == "uncompiled":  # The files ask to be compiled.
            model.jit_compile = False
        return model

    return load


def step(model, x):
    """Trains once, and returns the sum of the outputs before that."""
    return model.train_on_batch(x, ZERO)


def test_a_view_keeps_its_three_changes_and_its_momentum(load):
    view = load("view")  # One step, on a slope of 3/2, has moved w from -2 and counted one row.
    close(view.original(ONE), [[0]])
    close(step(view, ONE), -3.5 / 2 + 1)
    close(view.original.get_weights()[0], [[-3.5 - 0.5 * 1.5 - 1.5]])
    close([each.numpy() for each in view.non_trainable_weights], [2, 2])  # The calls and the rows.
    close(view.optimizer.iterations, 2)


def compressed_run(steps):
    """The view's weights after these steps, by name, and the loss before the last."""
    kernel, x, mask = KERNEL.astype(float), X[0][:, None], np.ones(KERNEL.shape)
    first = np.minimum(2 / np.sqrt(3) * abs(kernel).mean(0), 1.001 / 3 * abs(kernel).max(0))
    log_scale = kernel_speed = scale_speed = 0
    for count in np.rint(4 * (1 - np.linspace(1, 0, 4) ** 3))[1 : steps + 1]:
        mask.flat[np.argsort(np.where(mask, abs(kernel), -1), None)[: int(count)]] = 0
        size = first * np.exp(log_scale)
        v = kernel * mask / size
        level, is_inside = np.round(np.clip(v, -4, 3)), (v > -4) & (v < 3)
        kernel_speed = 0.5 * kernel_speed - 0.125 * x * mask * is_inside
        scale_speed = 0.5 * scale_speed - 0.125 * size * np.sum(x * (level - v * is_inside), 0)
        kernel, log_scale = kernel + kernel_speed, log_scale + scale_speed
    weights = {"kernel": kernel, "mask": mask, "step": steps}
    return weights | {"first_step": [first], "log_scale": [log_scale]}, np.sum(x * size * level)


def check_weights(model, expected):
    assert sorted(each.name for each in model.weights) == sorted(expected)
    for each in model.weights:
        close(each, expected[each.name], 1e-5)


def from_weights():
    view = new_compressed(np.ones_like(KERNEL))
    view.optimizer.build(view.trainable_weights)
    view.load_weights(RELEASE / "compressed.weights.h5")
    return view


@pytest.mark.slow
@pytest.mark.parametrize("file", ["keras", "weights"])
def test_a_view_of_a_view_goes_on_pruning_and_quantizing(load, file):
    view = load("compressed") if file == "keras" else from_weights()
    check_weights(view, compressed_run(1)[0])
    weights, loss = compressed_run(2)
    close(step(view, X[:1]), loss, 1e-5)
    check_weights(view, weights)
    close(view.optimizer.iterations, 2)


def test_weight_normalization_keeps_its_sizes(load):
    v, size, x = KERNEL.astype(float), np.linalg.norm(KERNEL, axis=0), X[0][:, None]
    for _ in range(2):
        unit = v / (norm := np.linalg.norm(v, axis=0))
        along = np.sum(x * unit, 0)
        loss = along @ size
        v, size = v - 0.125 * size / norm * (x - along * unit), size - 0.125 * along
    close(step(view := load("weight_norm"), X[:1]), loss, 1e-5)
    close(view.original.get_weights()[0], v, 1e-5)
    close(view.optimizer.iterations, 2)


def test_a_quantized_output_keeps_the_step_of_its_first_batch(load):
    view = load("quantized_output")  # That batch reached 6, and the top level is 3.
    close(step(view, 3.5 * ONE), 2 * (1.001 * 6 / 3))
    close(view.original.get_weights()[0], [[1 - 0.125 * 3.5]])


def test_a_view_keeps_a_lora_layer_s_weights_apart(load):
    view = load("lora_view")  # The kernel is 4, and the factors are 2, which is halved, and 3.
    close(step(view, ONE), 4 + 2 / 2 * 3)
    close(view.original.trainable_weights[0], [[2 - 3 / 2]])


class Squares:
    """The mean squared error of X·kernel against Y."""

    def hvp(self, _, v):
        return (2 * X.T @ X @ v.reshape(KERNEL.shape) / Y.size).ravel()

    def grad(self, x):
        return self.hvp(x, x) - (2 * X.T @ Y / Y.size).ravel()


def soap():
    direction = looking.soap_directions(KERNEL.shape, interval=3)
    return lambda batch, x, index: x - 0.02 * direction(batch.grad(x).reshape(KERNEL.shape), index)


def nesterov():
    v = 0

    def step(batch, x, _):
        nonlocal v
        v = 0.5 * v - 0.05 * batch.grad(x + 0.5 * v)
        return x + v

    return step


REFERENCES = {"sam": looking.sam, "sophia": looking.sophia, "soap": soap, "nesterov": nesterov}


@pytest.mark.parametrize("name", REFERENCES)
def test_an_optimizer_goes_on_as_if_unbroken(load, name):
    """Of the three new steps, the second estimates Sophia's Hessian and turns SOAP's bases."""
    reference, x = REFERENCES[name](), KERNEL.ravel().astype(float)
    for index in range(5):
        x = reference(Squares(), x, index)
    model = train(load(name), X, Y, steps=3)
    close(model.get_weights()[0].ravel(), x, 1e-5)
    close(model.optimizer.iterations, 5)


def test_recurrent_keeps_its_checkpoint_and_its_state(load):
    model = load("checkpointed")  # y = w·state + 1 has reached 7, with w = 2.
    assert model.layers[0].checkpoint == 2
    close(step(model, np.ones((1, 3, 1), "float32")), 15 + 31 + 63)
    close(model.trainable_weights[0], 2 - (7 + (15 + 2 * 7) + (31 + 2 * 29)) / 128)
    mg.reset_states(model)
    close(model.non_trainable_weights[0], [[1]])


def test_two_recurrents_still_share_their_cell(load):
    model = load("shared_cell")  # Each adds w·1 to its input.
    close(step(model, np.ones((1, 1, 1), "float32")), 1 + 2 + 2)
    (w,) = model.trainable_weights
    close(w, 2 - 0.25 * 2)


@pytest.mark.parametrize(
    ("name", "equation"),
    [
        ("root", "cubic"),
        ("argmin", "quartic"),
        ("linear_solve", "scaled"),
        ("implicit", "Implicit"),
    ],
)
def test_a_solve_keeps_its_equation_and_its_weight(load, name, equation):
    model = load(name)
    assert f"tests>{equation}" in model.to_json()
    close(model.get_weights()[0], [[5]])


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
@sweep_on("jax tensorflow", "*argmin*", "*linear_solve*", "*implicit*")
def test_a_solve_trains_on(load, name):
    """With a = 5x = 10, z³ + z = a has the root 2, and a·z = x has 1/5."""
    z, slope = (1 / 5, -1 / 25) if name == "linear_solve" else (2, 2 / 13)
    close(step(model := load(name), 2 * ONE), z, 1e-5)
    close(model.get_weights()[0], [[5 - slope]], 1e-5)


def test_an_own_step_goes_on_with_its_second_draw_and_its_momentum(load):
    first, second = (words_of_draw(7, draw, 8)[:, 0] >> 24 for draw in range(2))
    (model := load("own_draws")).fit(ONE, verbose=0)
    close(model.total, 1.5 * first + second)
    close(model.optimizer.iterations, 2)


@pytest.mark.filterwarnings("ignore:.*comes too late")  # For the layers of earlier tests.
def test_stock_dropout_goes_on_with_its_second_draw_under_portable(load):
    with mg.portable(0):
        dropped = load("portable_dropout")(np.ones((1, 64), "float32"), training=True)
    close(dropped, [2.0 * (words_of_draw(7, 1, 32).ravel() >= 2**31)])
