import collections
import functools
import gc
import json
import pickle
import re
import zipfile

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Affine
from sample_ops import declare, dense_layer, product, rounded
from support import close, python, reloaded
from sweeps import sweep_on

ONE = np.ones((1, 1), "float32")


def model_of(*stack):
    return keras.Sequential([keras.Input((1,)), *[mg.OpLayer(op) for op in stack]])


def make(factor, name=None):
    @mg.op(name=name)
    def scale(x):
        return x * factor

    return scale


def saved_with_warnings(model, path, message):
    """Saves over a good file. Returns the keys that the warnings ask for."""
    model_of(rounded).save(path)
    with pytest.warns(UserWarning, match=message) as caught:
        model.save(path)
    found = [re.search(r"custom_objects=\{'(.*)':", str(each.message)) for each in caught]
    keys = list(dict.fromkeys(each[1] for each in found if each))
    with pytest.raises(Exception, match=re.escape(keys[0])):
        keras.models.load_model(path)
    return keys


@pytest.mark.parametrize(
    ("name", "message"), [(None, 'a lambda or local.*name="'), ("same", "'same' has lost its name")]
)
def test_ops_from_one_factory_never_load_as_each_other(name, message, tmp_path):
    stack, path = [make(2, name), make(5, name)], tmp_path / "old.keras"
    keys = saved_with_warnings(model_of(*stack), path, message)
    close(keras.models.load_model(path, dict(zip(keys, stack, strict=False)))(ONE), [[10]])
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


@pytest.mark.parametrize(
    "times", [lambda k: lambda x: k * x, lambda k: functools.partial(ops.multiply, k)]
)
def test_options_without_a_name_are_supplied_when_loading(times, tmp_path):
    functions, path = [times(2.0), times(5.0)], tmp_path / "old.keras"
    model = model_of(*[mg.ops.straight_through.with_options(fn=each) for each in functions])
    keys = saved_with_warnings(model, path, r"option 'fn' of op 'multigrad\.straight_through'")
    close(keras.models.load_model(path, dict(zip(keys, functions, strict=True)))(ONE), [[10]])


def test_a_weight_s_lambda_and_a_loose_variable_are_supplied_too(tmp_path):
    loose, x = keras.Variable(3.0), keras.Input((1,))
    start = lambda shape, dtype: ops.full(shape, 2.0)  # noqa: E731
    model = keras.Model(x, product(mg.OpLayer(product, {"w": mg.Weight((), start)})(x), loose))
    keys = saved_with_warnings(model, path := tmp_path / "old.keras", "`initializer`|no layer owns")
    objects = dict(zip(keys, [start, keras.Variable(0.0)], strict=True))
    close(keras.models.load_model(path, objects)(ONE), [[6]])


def test_what_runs_is_what_is_saved(tmp_path):
    by = [2.0, np.ones(1, "float32")]
    model = model_of(declare(lambda x, *, by: x * by[0] * float(by[1][0])).with_options(by=by))
    by[0], by[1][0] = 5.0, 7
    close(ops.stack([model(ONE), reloaded(model, tmp_path)(ONE)]), [[[2]], [[2]]])


def test_an_op_pickles_by_name():
    assert pickle.loads(pickle.dumps(mg.ops.spike)) is mg.ops.spike
    close(pickle.loads(pickle.dumps(mg.ops.spike.with_options(threshold=-1.0)))(0.0), 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"name": 7}, "entry 'name' of a saved op is 7"),
        ({"options": None}, "entry 'options' of a saved op 'multigrad.spike' is None"),
        ({"multigrad_format": "1"}, "entry 'multigrad_format'"),
        ({"options": {"width": {"set": [1]}}}, "option 'width'.*never writes"),
        ({"options": {"width": {"array": [[1], "float32", [2]]}}}, "option 'width'.*never writes"),
        ({"options": {"width": {}}}, "option 'width'.*never writes"),
    ],
)
def test_a_damaged_config_is_named(damage, message):
    with pytest.raises(ValueError, match=message):
        mg.Op.from_config(mg.ops.spike.get_config() | damage)


def test_a_nest_past_reason_is_refused():
    deep = functools.reduce(lambda nest, _: [nest], range(5000), 1.0)
    for use in (rounded, mg.grad(ops.sum), lambda nest: mg.ops.spike.with_options(width=nest)):
        with pytest.raises(ValueError, match=r"too deep.*fewer than \d+ levels"):
            use(deep)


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
@sweep_on("tensorflow torch")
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


def test_nothing_loads_as_something_else():
    class Passing(mg.FlatOptimizer):
        def __init__(self, *args):
            super().__init__(*args)

        def step(self, state, x, g):
            return x, state

    close(Passing.from_config(Passing(0.25).get_config()).learning_rate, 0.25)

    @keras.saving.register_keras_serializable("tests")
    def original(x):
        return x

    def stand_in(x):
        return -x

    config = mg.ops.straight_through.with_options(fn=original).get_config()
    with keras.saving.custom_object_scope({"tests>original": stand_in}):
        loaded = mg.Op.from_config(config)
    with pytest.warns(UserWarning, match="no registered name"):
        loaded.get_config()
    with pytest.raises(TypeError, match="one backward for all its options"):
        loaded.backward(lambda dy: dy)


def test_a_layer_that_passes_a_mask_on_still_does_when_loaded(tmp_path):
    (layer := mg.OpLayer(rounded)).supports_masking = True
    stack = [
        keras.Input((2, 1)),
        keras.layers.Masking(),
        layer,
        keras.layers.GlobalAveragePooling1D(),
    ]
    close(reloaded(keras.Sequential(stack), tmp_path)(np.float32([[[4], [0]]])), [[4]])


def test_a_supplied_value_is_saved_again_under_the_same_key():
    config = mg.ops.straight_through.get_config() | {"options": {"fn": {"unsaved": "elsewhere#7"}}}
    with keras.saving.custom_object_scope({"elsewhere#7": lambda x: x}):
        loaded = mg.Op.from_config(config)
    with pytest.warns(UserWarning, match="elsewhere#7"):
        assert loaded.get_config() == config


def test_a_nest_of_weights(tmp_path):
    pair = collections.namedtuple("Pair", "a b")
    op = mg.op(lambda x, p: x * p[0].a + p[0].b[3], name="nest of weights")
    nest = [pair(np.float32([2, 3]), {3: mg.Weight((-1,), "ones")}), None]
    model = keras.Sequential([keras.Input((2,)), mg.OpLayer(op, {"p": nest})])
    close(reloaded(model, tmp_path)(np.ones((1, 2))), [[3, 4]])
    close(model.layers[0].op_weights["p"][0].a, [2, 3])
    with pytest.raises(TypeError, match=r"weights\['p'\]\[0\] is int64"):
        mg.OpLayer(op, {"p": [np.int64([1])]})


def through_json(model, _=None):
    return keras.models.model_from_json(model.to_json())


COPIES = {
    "file": reloaded,
    "clone": lambda model, _: keras.models.clone_model(model),
    "json": through_json,
    "config": lambda model, _: type(model).from_config(model.get_config()),
}


@pytest.mark.parametrize("how", COPIES)
def test_two_recurrents_around_one_cell_stay_tied(how, tmp_path):
    cell, x = Affine(2.0, 0.0), keras.Input((2, 1))
    model = keras.Model(x, mg.Recurrent(cell, return_sequences=False)(mg.Recurrent(cell)(x)))
    first, second = (COPIES[how](model, tmp_path) for _ in range(2))
    first.set_weights([np.float32(3), np.zeros(1)])
    close(first(np.ones((1, 2, 1))), [[3 * 1 + (3 * 1 + 1)]])
    assert [float(each.trainable_weights[0].numpy()) for each in (model, second)] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["file", "clone"])
def test_two_ops_around_one_layer_stay_tied(how, tmp_path):
    solve = mg.ops.fixed_point.with_options(fn=keras.layers.Dense(1, None, False, "zeros"))
    copy = COPIES[how](model_of(solve, solve), tmp_path)
    assert len(copy.weights) == 1 and copy.layers[0].op_sublayer is copy.layers[1].op_sublayer


@pytest.mark.parametrize("how", ["file", "clone"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_cell_that_the_model_also_calls_stays_tied(how, order, tmp_path):
    cell, inputs = Affine(2.0, 0.0, streams=1), [keras.Input((1,)), keras.Input((2, 1))]
    outputs = [cell(inputs[0]), mg.Recurrent(cell)(inputs[1])]
    assert len(COPIES[how](keras.Model(inputs, outputs[::order]), tmp_path).weights) == 2


def test_a_tie_does_not_reach_into_another_copy():
    cell = Affine(2.0, 0.0)
    first, second = (keras.Sequential([keras.Input((2, 1)), mg.Recurrent(cell)]) for _ in range(2))
    for copy in (keras.models.clone_model, through_json):
        assert copy(first).layers[0].layer is not copy(second).layers[0].layer


@pytest.mark.parametrize(
    ("other", "trait"),
    [
        (lambda: mg.host_op("(m,n)->(m,n)")(np.flip), "signature"),
        (lambda: mg.host_op("(n)->(n)", dtype="int32")(np.flip), "dtype"),
        (lambda: mg.host_op("(n)->(n)", vectorized=True)(np.flip), "`vectorized`"),
        (lambda: mg.host_op("(n)->(n)", gradient=mg.SPSA())(np.flip), "gradient"),
        (lambda: mg.host_op("(n)->(n)")(np.flip).backward(lambda dy: dy), "backward"),
    ],
)
def test_ops_over_one_function_never_load_as_each_other(other, trait, tmp_path):
    flip, path = mg.host_op("(n)->(n)")(np.flip), tmp_path / "flip.keras"
    keras.Sequential([keras.Input((2,)), mg.OpLayer(flip)]).save(path)
    other()
    with pytest.raises(ValueError, match=f"'numpy.flip' had the {trait}.*custom_objects"):
        keras.models.load_model(path)
    x = np.float32([[1, 2], [3, 4]])
    close(keras.models.load_model(path, {"numpy.flip": flip})(x), [[2, 1], [4, 3]])
    mg.host_op("(n) -> (n)", workers=2)(np.flip)
    close(keras.models.load_model(path)(x), [[2, 1], [4, 3]])


def test_plain_ops_over_one_function_never_load_as_each_other():
    (op := mg.op(halve)).backward(lambda dy: dy)
    config = op.get_config()
    mg.op(halve)
    with pytest.raises(mg.Refusal, match="had the backward '<lambda>'"):
        mg.Op.from_config(config)


@pytest.mark.parametrize("method", ["__call__", "predict", "predict_on_batch", "fit"])
def test_a_weight_whose_array_is_gone_is_refused_until_it_is_set(method):
    x = np.ones((1, 1025), "float32")
    model = keras.Sequential([keras.Input((1025,)), mg.OpLayer(product, {"w": x[0] / 8})])
    text = model.to_json()
    del model
    keras.backend.clear_session()
    gc.collect()
    copy = keras.models.model_from_json(text)
    copy.compile(keras.optimizers.SGD(0.0), "mse")
    run = functools.partial(getattr(copy, method), *[x] * (1 + (method == "fit")))
    with pytest.raises(ValueError, match=r"/w' has no value.*`set_weights`"):
        run()
    copy.set_weights([3 * x[0]])
    run()
    close(copy(x), 3 * x)
