"""Files that released versions wrote must load, and go on to known values, for good."""

import io
import zipfile

import multigrad as mg
import h5py
import keras
import numpy as np
import pytest
from saved_models import FOLDER, METHODS, ONE, SOLUTION, iterate, linear
from support import close


@pytest.fixture(params=sorted(FOLDER.iterdir()), ids=lambda folder: folder.name)
def load(request):
    return lambda name: keras.models.load_model(request.param / f"{name}.keras")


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
    words = np.stack(threefry(7, 1, np.arange(32, dtype="uint32")), axis=1).ravel()
    dropped = load("dropout").layers[0](np.ones((1, 64), "float32"), training=True)
    close(dropped, [2.0 * (words >= 2**31)])


def threefry(first_key, second_key, counters):
    keys = [first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA]
    a, b = counters + np.uint32(keys[0]), np.full_like(counters, keys[1])
    for step, distance in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        a = a + b
        b = a ^ (b << distance | b >> (32 - distance))
        if step % 4 == 0:
            group = step // 4
            a, b = a + np.uint32(keys[group % 3]), b + np.uint32(keys[(group + 1) % 3] + group)
    return a, b


def test_a_flat_optimizer_keeps_its_momentum(load):
    model = load("flat_optimizer")  # One step has left x = v = 1/4.
    model.fit(ONE, ONE, verbose=0)
    close(model.get_weights()[0], [[0.25 + 0.5 * 0.25 + 0.125 * 2 * 0.75]])


@pytest.mark.parametrize("name", METHODS)
def test_a_method_goes_on_as_if_unbroken_to_the_solution(load, name):
    model = load(name)
    close(iterate(model, 2), iterate(linear(METHODS[name](), 3), 4), 1e-4)
    close(iterate(model, 1000), SOLUTION, 5e-3)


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
