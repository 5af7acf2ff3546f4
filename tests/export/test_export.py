import multigrad as mg
import keras
import numpy as np
import pytest
from export_case import check_export
from sample_layers import Counter
from sample_ops import declare, tripled_slope
from support import BACKEND, close, native_grad, tensor

X = np.ones((1, 1), "float32")


@pytest.mark.slow
def test_ops_and_state_are_served_without_multigrad(tmp_path):
    if BACKEND != "jax":
        return check_export(tmp_path, "torch" if BACKEND == "torch" else "tf_saved_model")
    # JAX needs TensorFlow for a SavedModel, as in tests/cross. Its own export has no variables.
    import jax

    model = keras.Sequential([keras.Input((1,)), mg.OpLayer(tripled_slope), Counter()])
    with pytest.raises(NotImplementedError, match="can't advance its state"):
        jax.export.export(jax.jit(lambda x: model(x)))(X)
    state = [variable.value for variable in model.non_trainable_variables]
    exported = jax.export.export(jax.jit(lambda *args: model.stateless_call([], *args)))(state, X)
    close(exported.call(exported.call(state, X)[1], X)[0], [[2]])


@pytest.mark.parametrize("has_backward", [True, False])
def test_the_gradient_of_an_export_is_the_rule_or_an_error(tmp_path, has_backward):
    op = tripled_slope if has_backward else declare(lambda x: 2 * x)
    model = keras.Sequential([keras.Input((1,)), mg.OpLayer(op)])
    model(X)
    if BACKEND == "jax":
        import jax

        serve = jax.export.export(jax.jit(lambda x: model(x)))(X).call
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        model.export(tmp_path / "exported", verbose=False)
        serve = (_loaded := tf.saved_model.load(tmp_path / "exported")).serve
    else:
        import torch

        serve = torch.export.export(model, (tensor(X),)).module()
    if BACKEND == "torch":  # Its file can't hold a backward.
        with pytest.raises(RuntimeError, match="does not require grad"):
            native_grad(serve, tensor(X))
    elif has_backward:
        close(native_grad(serve, tensor(X)), [[3]])
    else:
        with pytest.raises(Exception, match="'sample' has no backward"):
            native_grad(serve, tensor(X))


@pytest.mark.slow
def test_a_fixed_point_is_exported_or_refused_by_name(tmp_path):
    root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Lambda(lambda a: root(a, (a,)), (1,))]
    )
    model(4 * X)
    if BACKEND == "jax":
        import jax

        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 1"), "float32")
        served = jax.export.export(jax.jit(lambda x: model(x)))(any_batch)
        close(served.call(4 * X), [[2]])
        assert np.isnan(served.call(-X)).all()  # An export can't raise.
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        model.export(tmp_path / "exported", verbose=False)
        loaded = tf.saved_model.load(tmp_path / "exported")
        close(loaded.serve(4 * X), [[2]])
    else:
        with pytest.raises(RuntimeError, match="fixed_point' branches or loops"):
            model.export(str(tmp_path / "model.pt2"), format="torch", verbose=False)
