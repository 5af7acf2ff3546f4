import json
import zipfile

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare, dense_layer, rounded
from support import close, python, reloaded

ONE = np.ones((1, 1), "float32")


def model_of(*stack):
    return keras.Sequential([keras.Input((1,)), *[mg.OpLayer(op) for op in stack]])


def make(factor, name=None):
    @mg.op(name=name)
    def scale(x):
        return x * factor

    return scale


def test_ops_from_one_factory_never_load_as_each_other(tmp_path):
    with pytest.raises(ValueError, match=r'scale\' can\'t be saved: a lambda or local.*name="'):
        reloaded(model_of(make(2), make(5)), tmp_path)
    with pytest.raises(ValueError, match="'same' can't be saved: that name now belongs"):
        reloaded(model_of(make(2, "same"), make(5, "same")), tmp_path)
    close(reloaded(model_of(make(2, "by.2"), make(5, "by.5")), tmp_path)(ONE), [[10]])


@keras.saving.register_keras_serializable("tests")
def halve(x):
    return x / 2


@pytest.mark.parametrize(
    "activation",
    ["tanh", ops.tanh, ops.relu, keras.activations.gelu, halve, rounded, keras.layers.ReLU(0.1)],
)
def test_function_options_save_by_name(activation, tmp_path):
    model = keras.Sequential([keras.Input((1,)), dense_layer(3, activation)])
    kernel = np.array([[0.7, -0.2, 1.4]], "float32")
    model.set_weights([kernel, np.zeros(3)])
    expected = keras.activations.get(activation)(ops.convert_to_tensor(kernel))
    close(reloaded(model, tmp_path)(ONE), ops.convert_to_numpy(expected))


def test_plain_options_keep_their_types(tmp_path):
    seen = []
    spy = declare(lambda x, *, value: seen.append(value) or x, name="saving.spy")
    value = {1: (2, [3.0, None]), "class_name": True, "config": float("inf"), "n": np.float32(2)}
    reloaded(model_of(spy.with_options(value=value)), tmp_path)(ONE)
    assert seen[-1] is not value and seen[-1] == value
    assert type(seen[-1]["n"]) is np.float32


@pytest.mark.parametrize("activation", [lambda x: x, make, type("Odd", (), {"__call__": abs})()])
def test_an_option_that_cannot_be_saved_is_named(activation):
    with pytest.raises(ValueError, match=r"option 'activation' of op 'sample_ops\.dense'"):
        dense_layer(1, activation).get_config()


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in files["config.json"]
    files["config.json"] = files["config.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return json.loads(files["config.json"])


def test_a_missing_op_is_named_and_can_be_supplied(tmp_path):
    path = tmp_path / "model.keras"
    model_of(make(2, "here.scale")).save(path)
    close(keras.models.load_model(path, {"here.scale": make(7)})(ONE), [[7]])
    rewrite(path, "here.scale", "this.gone")  # Importing `this` would print.
    with pytest.raises(ValueError, match=r"'this\.gone' is not defined.*custom_objects"):
        keras.models.load_model(path)
    close(keras.models.load_model(path, {"gone": make(3)})(ONE), [[3]])


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "model.keras"
    model_of(rounded).save(path)
    rewrite(path, '"multigrad_format": 1', '"multigrad_format": 99')
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        keras.models.load_model(path)


@pytest.mark.slow
def test_an_op_saved_from_a_script_loads_by_its_unique_qualname(tmp_path, monkeypatch):
    source = """
import multigrad as mg, keras
@mg.op
def scripted(x):
    return 4 * x
if __name__ == "__main__":
    keras.Sequential([keras.Input((1,)), mg.OpLayer(scripted)]).save("model.keras")
"""
    for name in ("first_script", "second_script"):
        (tmp_path / f"{name}.py").write_text(source)
    python("first_script.py", cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("first_script")
    close(keras.models.load_model(tmp_path / "model.keras")(ONE), [[4]])
    __import__("second_script")
    with pytest.raises(ValueError, match=r"could be any of 'first_script\.scripted', 'second_"):
        keras.models.load_model(tmp_path / "model.keras")


def test_a_short_key_in_custom_objects_may_not_cover_two_ops(tmp_path):
    first, second = make(2, "encoder.scale"), make(3, "decoder.scale")
    with pytest.raises(ValueError, match="Use the full name"):
        reloaded(model_of(first, second), tmp_path, custom_objects={"scale": first})


def test_what_could_not_load_as_itself_is_refused():
    with pytest.raises(ValueError, match="`initializer` is a lambda"):
        mg.Weight((1,), lambda shape, dtype: ops.ones(shape)).get_config()

    class Passing(mg.FlatOptimizer):
        def __init__(self, *args):
            super().__init__(*args)

        def step(self, state, x, g):
            return x, state

    with pytest.raises(ValueError, match="Pass it by keyword"):
        Passing(0.1).get_config()

    @keras.saving.register_keras_serializable("tests")
    def original(x):
        return x

    def stand_in(x):
        return -x

    config = mg.ops.straight_through.with_options(fn=original).get_config()
    with keras.saving.custom_object_scope({"tests>original": stand_in}):
        loaded = mg.Op.from_config(config)
    with pytest.raises(ValueError, match="no registered name"):
        loaded.get_config()
    with pytest.raises(TypeError, match="one backward for all its options"):
        loaded.backward(lambda dy: dy)
