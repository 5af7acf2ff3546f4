import contextlib
import functools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.startup import is_installed
from sample_ops import declare, dense, product
from support import BACKEND, close, compiled, script, sgd_step, tensor

X, B = np.ones((3, 2), "float32"), np.ones(2, "float32")


def add(backward):
    return declare(lambda x, b: x + b, backward, name="add")


BAD_BACKWARDS = [
    (lambda dy: dy, r"'add' returned 1 value\(s\) for the 2 inputs \(x, b\)"),
    (lambda dy: None, r"'add' returned 1 value\(s\)"),
    (lambda dy: (dy, dy, dy), r"'add' returned 3 value\(s\)"),
    (lambda dy: (dy, ops.sum(dy)), r"'add'.*shape \(\) for 'b', which has shape \(2,\)"),
    (lambda dy: (dy, dy[None]), r"'add'.*for 'b', which has shape \(2,\)"),
    (lambda dy: (ops.transpose(dy), dy), r"'add'.*for 'x'"),
    (lambda dy: (dy, [dy]), r"'add'.*for 'b', which is <tensor \(2,\)>.*structure"),
    (lambda dy: (dy, "none"), r"'add' returned 'none' for 'b'"),
    (lambda dy, bias: (dy, dy), r"'add' asks for 'bias'.*x, b, output, needs"),
]


@pytest.mark.parametrize(("backward", "message"), BAD_BACKWARDS)
def test_bad_backward_eagerly_and_at_build_time(backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.grad(add(backward), (0, 1))(X, B)
    with pytest.raises((TypeError, ValueError), match=message):
        mg.OpLayer(add(backward), {"b": mg.Weight((-1,))})(keras.Input((2,)))


def test_an_output_shaped_gradient_is_summed():
    close(mg.grad(add(lambda dy: (dy, dy)), 1)(X, B), [3, 3])


def test_an_accidental_outer_product_is_not_summed():
    slip = declare(lambda x: x, lambda dy, x: dy * x[:, None])
    with pytest.raises(ValueError, match=r"shape \(2, 2\) for 'x', which has shape \(2,\)"):
        mg.grad(slip)(B)


def test_a_leaf_of_a_nest_is_named():
    nested = declare(lambda p: p["w"][0], lambda dy: {"w": [dy[0]]})
    with pytest.raises(ValueError, match=r"p\['w'\]\[0\]"):
        mg.grad(nested)({"w": [B]})


def test_a_missing_backward_matters_only_for_a_gradient():
    bare = declare(lambda x, w: x * w, name="bare")
    model = keras.Sequential([keras.Input((2,)), mg.OpLayer(bare, {"w": mg.Weight((), "ones")})])
    model.set_weights([np.array(2.0)])
    close(mg.grad(lambda x: x * bare(ops.stop_gradient(x), 2.0))(B), [2, 2])
    with pytest.raises(NotImplementedError, match="'bare' has no backward"):
        sgd_step(model, X)
    close(model.predict(X, verbose=0), 2 * X)  # The weights outlive the error.


@pytest.mark.slow
def test_a_closed_over_weight_is_refused(run):
    w = keras.Variable(2.0, name="w")
    captive = declare(lambda x: w * x * x, lambda dy, x: dy * 2 * x, name="captive")
    for _ in range(2):
        with pytest.raises(Exception, match=r"'captive' closes over.*'w'\. Pass it in"):
            run(captive)(tensor(B))
    with pytest.raises(ValueError, match="'captive' closes over"):
        captive(keras.Input((2,)))


@pytest.mark.slow
def test_a_frozen_variable_is_read_until_it_thaws():
    w = keras.Variable(2.0)
    w.trainable = False
    scaled = declare(lambda x: w * x, lambda dy: dy)
    close(mg.grad(lambda x: x * scaled(x))(B), [3, 3])
    w.assign(5.0)
    close(scaled(B), [5, 5])
    if BACKEND == "torch":
        from multigrad_torch.compiler import HOLDS_OPS

        refusal = pytest.raises(Exception, match=r"torch\.compile would freeze")
        with refusal if HOLDS_OPS else contextlib.nullcontext():  # Between graphs, it is read anew.
            function = compiled(scaled)
            close(function(tensor(B)), [5, 5])
            w.assign(6.0)
            close(function(tensor(B)), [6, 6])
    w.trainable = True
    with pytest.raises(ValueError, match="closes over"):
        scaled(B)


def test_a_backward_may_not_read_variables():
    scale = keras.Variable(2.0, trainable=False, name="scale")
    reader = declare(lambda x: x, lambda dy: dy * scale)
    for attempt in (lambda: mg.grad(reader)(B), lambda: reader(keras.Input((2,)))):
        with pytest.raises(ValueError, match=r"backward of op 'sample' closes over.*'scale'"):
            attempt()


@pytest.mark.parametrize("through_input", [True, False])
def test_a_closed_over_activation_is_refused(through_input, run):
    def f(x):
        hidden = x * x
        return declare(lambda y: y * hidden, lambda dy: dy)(x if through_input else tensor(B))

    with pytest.raises(ValueError, match="'sample' closes over"):
        run(mg.grad(f))(tensor(B))


def test_randomness_inside_a_forward_is_refused():
    seed = keras.random.SeedGenerator(0)
    noisy = declare(lambda x: x + keras.random.normal((2,), seed=seed))
    with pytest.raises(ValueError, match=r"must be pure.*random numbers outside"):
        noisy(B)


def test_weights_as_options_are_refused():
    built = keras.layers.Dense(2)
    built.build((None, 2))
    for value, kind in [
        (tensor(B), "a tensor"),
        ([keras.Variable(1.0)], "a variable"),
        (built, "a layer with weights"),
        (built.call, "a layer with weights"),
        (functools.partial(ops.add, keras.Variable(1.0)), "a variable"),
    ]:
        message = f"'sample_ops.dense' got {kind} in the option 'activation'.*as inputs"
        with pytest.raises(TypeError, match=message):
            dense.with_options(activation=value)
        with pytest.raises(TypeError, match=message):
            dense(X, X[:2], B, activation=value)
    with pytest.raises((TypeError, ValueError), match=r"'sample_ops\.dense'"):
        dense(X, X[:2], B, activation=keras.layers.PReLU())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: product(B), "missing the input 'w'"),
        (lambda: product(B, B, B), r"takes the inputs \(x, w\) but got 3"),
        (lambda: product(B, x=B), "'x' twice"),
        (lambda: product(B, B, mode=1), "no option 'mode'"),
        (lambda: product.with_options(w=1), "no option 'w'"),
        (lambda: product(B, "relu"), "input 'w' of op 'sample_ops.product' is 'relu'"),
        (lambda: product(B, ops.relu), "input 'w'.*must be a tensor"),
        (lambda: declare(lambda x, *, k: x)(B), "missing the option 'k'"),
        (lambda: declare(lambda x: None)(B), "returned None"),
        (lambda: declare(lambda x: mg.save(x, x=x + 1))(B), "saves a new value as 'x'"),
        (lambda: declare(lambda *xs: xs), r"takes `\*xs`"),
        (lambda: declare(lambda *, k: k), "has no inputs"),
        (lambda: declare(lambda x: x, lambda dy, **rest: dy), "can't be filled by name"),
        (lambda: declare(lambda x: x, lambda: 0), r"must start with .*\(dy\)"),
        (lambda: declare(lambda x: x, lambda x: x), "Put `dy` first"),
        (lambda: mg.op("name"), "pass `name=` by keyword"),
        (lambda: mg.OpLayer(ops.relu), "takes an op"),
        (lambda: mg.OpLayer(product, {"v": mg.Weight(())}), "no input 'v'"),
        (lambda: mg.OpLayer(product, {"w": (2,)}), "multigrad.Weight"),
        (lambda: mg.OpLayer(product, {"w": mg.Weight((-3,))})(X), "axis -3"),
        (lambda: mg.OpLayer(product)([X, X, X]), "got 3 inputs"),
        (lambda: mg.Weight((None, 2)), "tuple of integers"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_the_registry_follows_the_newest_declaration():
    first = declare(lambda x: x + 1, name="versioned")
    second = declare(lambda x: x + 2, name="versioned")
    assert mg.registry["versioned"] is second
    assert "sample_ops.dense" in list(mg.registry)
    close(first(0.0), 1)
    with pytest.raises(KeyError, match="No op is named 'absent'"):
        mg.registry["absent"]


def test_a_backend_without_a_plugin(monkeypatch):
    monkeypatch.setattr("multigrad.engine.plugin._active", None)
    monkeypatch.setattr(keras.config, "backend", lambda: "abacus")
    message = r"'sample_ops\.product' has no plugin for the Keras backend 'abacus'\. Set KERAS"
    with pytest.raises(RuntimeError, match=message):
        product(B, B)


@pytest.mark.slow
def test_a_newcomer_with_one_engine(tmp_path):
    code = f"""
        import importlib.util
        find = importlib.util.find_spec
        others = {{"jax", "torch", "tensorflow"}} - {{"{BACKEND}"}}
        importlib.util.find_spec = lambda name, *a: None if name in others else find(name, *a)
        import multigrad as mg, keras
        print(keras.config.backend(), float(mg.grad(keras.ops.square)(3.0)))
    """
    assert f"{BACKEND} 6.0" in script(code, backend=None, KERAS_HOME=str(tmp_path)).stdout
    other = "jax" if BACKEND == "torch" else "torch"
    assert f"Set KERAS_BACKEND={BACKEND}" in script(code, backend=other, check=False).stderr


def test_a_plain_folder_is_no_installed_engine(tmp_path, monkeypatch):
    (tmp_path / "outputs_of_a_run").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed("numpy") and not is_installed("outputs_of_a_run")


def test_an_edit_in_place_is_harmless_or_refused():
    def forward(x, w):
        w *= 2
        return x * w

    def backward(dy):
        dy *= -1
        return dy

    w = keras.Variable(1.0)
    for attempt, expected in [
        (lambda: declare(forward)(B, w), [2, 2]),
        (lambda: mg.grad(lambda x: 3 * x + declare(lambda x: x, backward)(x))(B), [2, 2]),
    ]:
        if BACKEND == "torch":
            with pytest.raises(ValueError, match="'sample' changes an argument in place"):
                attempt()
        else:
            close(attempt(), expected)
    close(w, 1)


def test_a_closure_is_refused_after_a_clean_first_call():
    box = {}
    op = declare(lambda x: x * box["s"], lambda dy: dy)

    def f(s):
        box["s"] = s
        return op(s)

    f(tensor(2))
    with pytest.raises(ValueError, match="'sample' closes over"):
        mg.grad(f)(tensor(2))
