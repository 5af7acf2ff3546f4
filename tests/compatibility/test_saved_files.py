"""Files that released versions wrote must load, and go on to known values, for good."""

import io
import zipfile

import multigrad as mg
import codebook
import h5py
import keras
import numpy as np
import pytest
from multigrad.startup import installed_engines
from plain_threefry import words_of_draw
from saved_models import FOLDER, METHODS, ONE, SOLUTION, iterate, linear
from support import BACKEND, close
from sweeps import sweep_on


def loader(*folders):
    *older, newest = (FOLDER / name for name in folders)
    # The files ask to be compiled. That takes torch long, so it compiles only the newest.
    is_slow = BACKEND == "torch"

    @pytest.fixture(
        params=[*older, pytest.param(newest, marks=pytest.mark.slow if is_slow else ())],
        ids=lambda folder: folder.name,
    )
    def fixture(request):
        def load(name):
            model = keras.models.load_model(request.param / f"{name}.keras")
            if is_slow and request.param != newest:
                model.jit_compile = False
            return model

        return load

    return fixture


load = loader("format_1", "release_0.2")
load_since_0_2 = loader("release_0.2")
load_changed_in_0_3 = loader("release_0.2", "release_0.3")


def test_ops_as_a_layer_an_activation_a_call_and_a_loss(load):
    model = load("op_layer")
    close(model.predict(2 * ONE, verbose=0), [[2]])
    model.fit(2 * ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], 1.2 - 0.25 * (-0.5 * 3 * 2))


def test_a_host_op(load):
    model = load("host_op")
    close(model.predict(2 * ONE, verbose=0), [[4]])
    model.fit(2 * ONE, 0 * ONE, verbose=0)
    close(model.get_weights()[0], [2 - 0.25 * 3 * 2])


def test_a_stateful_layer(load):
    model = load("stateful")
    close(model.predict(np.ones((2, 1)), verbose=0), [[2 * 7 + 1 + 3], [2 * 3 + 1 + 3]])
    mg.reset_states(model)
    close(model.predict(np.ones((2, 1)), verbose=0), [[3], [3]])


def test_dropout_goes_on_with_its_second_draw(load):
    words = words_of_draw(7, 1, 32).ravel()
    dropped = load("dropout").layers[0](np.ones((1, 64), "float32"), training=True)
    close(dropped, [2.0 * (words >= 2**31)])


def test_a_flat_optimizer_keeps_its_momentum(load):
    model = load("flat_optimizer")  # One step has left x = v = 1/4.
    model.fit(ONE, ONE, verbose=0)
    close(model.get_weights()[0], [[0.25 + 0.5 * 0.25 + 0.125 * 2 * 0.75]])


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
@sweep_on(
    "tensorflow",
    "*-bfgs",
    "*-ssbroyden",
    "release*-ellipsoid",
    "format*-ralgorithm",
    "format*-lbfgs",
)
def test_a_method_goes_on_as_if_unbroken_to_the_solution(load, name):
    model = load(name)
    close(iterate(model, 2), iterate(linear(METHODS[name](), 3), 4), 1e-4)
    close(iterate(model, 1000), SOLUTION, 5e-3)


def test_recurrent_goes_on_from_its_state(load_since_0_2):
    model = load_since_0_2("recurrent")  # y = 2·state + 1 has gone from 1 to 3 and 7.
    close(model.predict(np.ones((1, 2, 1)), verbose=0), [[[15], [31]]])


def test_a_codebook_keeps_its_learned_state(load_since_0_2):
    codebook.check(load_since_0_2("learned_state"))


def test_an_own_step_keeps_the_momentum_of_both_optimizers(load_changed_in_0_3):
    model = load_changed_in_0_3("own_step")  # One step has left the weights at -1 and -2.
    model.fit(ONE, verbose=0)
    close(model.get_weights(), [-1 - 1.5, -2 - 2.5])


def test_a_weight_keeps_its_bounds(load_since_0_2):
    close(mg.fit_full_batch(load_since_0_2("bounded"), ONE, ONE, verbose=0).x[0], [[0.5]])


@pytest.mark.slow
def test_levenberg_marquardt_keeps_its_damping(load_changed_in_0_3):
    model = load_changed_in_0_3("marquardt")
    close(iterate(model, 1), iterate(linear(mg.optimizers.LevenbergMarquardt(), 3), 2))
    close(iterate(model, 100), SOLUTION, 1e-4)


def test_a_foreign_op_with_a_nest_of_weights(load_since_0_2):
    close(load_since_0_2("foreign")(3 * ONE), [[2 * 3 + 1]])


def test_a_torch_layer_or_the_missing_engine(load_since_0_2):
    if "torch" in installed_engines():
        # Its buffers are half-way to a mean of 3 and a variance of 10.
        close(load_since_0_2("torch_layer")(4 * ONE), [[3 * (4 - 1.5) / np.sqrt(5.5 + 1)]])
    else:
        with pytest.raises(Exception, match="torch"):
            load_since_0_2("torch_layer")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("format_1/*")), ids=lambda path: path.stem)
def test_a_newer_format_is_refused(path, tmp_path):
    def from_the_future(name, item):
        if name.endswith("multigrad_format"):
            item[()] = 99

    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new.keras", "w") as new:
        with h5py.File(weights := io.BytesIO(old.read("model.weights.h5")), "r+") as store:
            store.visititems(from_the_future)
        config = old.read("config.json").replace(b'_format": 1', b'_format": 99')
        new.writestr("config.json", config)
        new.writestr("model.weights.h5", weights.getvalue())
        new.writestr("metadata.json", old.read("metadata.json"))
    with pytest.raises(Exception, match=r"format 99.*Upgrade multigrad-keras"):
        keras.models.load_model(tmp_path / "new.keras")
