import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.compare import records
from support import BACKEND, HAS_REMAT, close, python


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Records as under `multigrad compare`, and returns the values by name."""
    monkeypatch.setattr(mg.testing.recording, "_folder", str(tmp_path))

    def run(model, x, y):
        model.compile(loss="mse")
        mg.testing.record_model(model, x, y)
        return records.read(tmp_path)

    return run


class Block(keras.Layer):
    def __init__(self, inner, wrap=lambda inner: inner):
        super().__init__()
        self.inner, self.wrap = inner, wrap

    def build(self, shape):
        self.inner.build(shape)

    def compute_output_shape(self, shape):
        return self.inner.compute_output_shape(shape)

    def call(self, x):
        return self.wrap(lambda x: self.inner(x))(x)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_gradients_respect_a_mask_that_is_passed_on_unseen(recorded):
    table = keras.layers.Embedding(2, 1, "ones", mask_zero=True, name="table")
    pool = Block(keras.layers.GlobalAveragePooling1D())
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table, pool])
    values = recorded(model, np.int32([[1, 0]]), np.float32([[0]]))
    close(values["table/embeddings gradient"], [[0], [2]])


def test_each_tensor_that_a_layer_takes_has_its_gradient_and_a_loop_is_one_layer(recorded):
    x, inner = keras.Input((1, 1)), keras.layers.Rescaling(3.0, name="inner")
    looped = Block(inner, lambda f: lambda x: mg.scan(lambda y, _: (f(y), None), x, length=2)[0])
    y = keras.layers.TimeDistributed(keras.layers.Identity(name="step"))(looped(x))
    model = keras.Model(x, keras.layers.Multiply(name="product")([x, y]))
    values = recorded(model, np.ones((1, 1, 1)), np.full((1, 1, 1), 8.5))
    for name, wanted in [("product", [9, 1]), (looped.name, [9])]:
        close([v.item() for k, v in values.items() if k.startswith(f"{name} input")], wanted)
    assert not any(name.startswith(("inner", "step")) for name in values)


def test_a_layer_inside_remat_is_refused(recorded):
    model = keras.Sequential([keras.Input((1,)), Block(keras.layers.Dense(1), keras.remat)])
    refusal = pytest.raises((TypeError, RuntimeError), match=r"`keras\.remat`")
    with refusal if HAS_REMAT else pytest.warns(UserWarning, match="Rematerialization"):
        recorded(model, np.ones((1, 1)), np.ones((1, 1)))


def test_recording_does_nothing_in_a_plain_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.testing.record("anything", object())
    mg.testing.record_model(model := keras.Sequential([keras.layers.Dense(1)]), np.ones((2, 2)))
    assert not model.built and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_backend_is_not_a_comparison():
    arguments = ["-m", "multigrad", "compare", __file__, "--backends", BACKEND]
    result = python(*arguments, backend="nonsense", check=False)
    assert result.returncode == 2
    assert "at least two backends" in result.stderr and "Traceback" not in result.stderr
