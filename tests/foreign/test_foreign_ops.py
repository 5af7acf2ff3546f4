import multigrad as mg
import keras
import numpy as np
import pytest
from foreign_cases import bent, library, wave, wave_model
from keras import ops
from support import BACKEND, close, compiled, numpy, reloaded, sgd_step, tensor
from sweeps import sweep_on

X, W = np.float32([[1, 2], [0.5, -1], [0, 3]]), np.float32([0.5, 0.25])


def of_x(engine):
    return lambda x: wave(engine)(x, {"w": W, "rest": [2.0]}, power=2)


@pytest.mark.slow
def test_values_and_derivatives_are_that_engine_s(engine, run):
    f, x = of_x(engine), tensor(X)
    close(run(f)(x), np.sin(X * W) + 4)
    close(run(mg.grad(f))(x), 3 * W * np.cos(X * W))
    close(run(mg.grad(mg.grad(f)))(x), -3 * W**2 * np.sin(X * W))
    close(mg.grad(mg.grad(mg.grad(f)))(x), -3 * W**3 * np.cos(X * W))


@pytest.mark.slow
def test_jvp_vmap_and_hessian_use_that_engine_s_rule(engine, run):
    f, x, slopes = of_x(engine), tensor(X), 3 * W * np.cos(X * W)
    close(run(lambda x: mg.jvp(f, (x,), (x,))[1])(x), slopes * X)
    close(run(mg.vmap(mg.grad(f)))(x), slopes)
    close(run(mg.grad(mg.vmap(f)))(x), slopes)
    close(run(mg.hessian(lambda x: ops.sum(f(x))))(x[0]), np.diag(-3 * W**2 * np.sin(X[0] * W)))


@pytest.mark.slow
def test_a_custom_gradient_that_is_not_linear_is_not_summed_or_transposed(engine, run):
    signed = bent(engine, library(engine).sign)
    op = mg.foreign_op(engine)(lambda x: signed(x))
    shared = mg.vmap(lambda w, row: op(w) * row, (None, 0))
    close(run(mg.grad(shared))(tensor(W), ops.ones((4, 2))), 4 * np.cos(W))
    tall = mg.jacobian(lambda x: ops.tile(op(x), 2), mode="auto")
    close(run(tall)(tensor(W)), np.tile(np.diag(np.cos(W)), (2, 1)))
    with pytest.raises(NotImplementedError, match=r"custom gradient.*has no forward mode"):
        run(lambda x: mg.jvp(op, (x,), (x,)))(tensor(W))
    op.jvp(lambda dx: 2 * dx)
    close(mg.jvp(op, (W,), (W,))[1], 2 * W)


def test_float64_and_complex(engine, run, float64):
    m = library(engine)
    op, x = mg.foreign_op(engine)(lambda x: m.exp(x * 0.1)), np.float64([0.1, 1 / 3])
    y, dx = run(mg.value_and_grad(op))(tensor(x, "float64"))
    close(y, np.exp(x / 10), 1e-14)
    close(dx, np.exp(x / 10) / 10, 1e-14)
    z = np.complex64([1 + 2j])
    close(
        run(mg.grad(lambda z: ops.real(op(z))))(tensor(z, "complex64")), np.exp(z / 10).conj() / 10
    )


@pytest.mark.slow
def test_integers_nests_and_odd_memory(engine, run):
    op = mg.foreign_op(engine)(lambda x, n: {"twice": n + n, "pair": (x * x, x), "big": x > 1})
    odd = ops.arange(7, dtype="float32")[1::2]
    for x in (odd, ops.arange(4, dtype="float32")[1:], ops.broadcast_to(tensor(2), (3,))):
        y = run(op)(x, tensor([1, 2], "int32"))
        assert numpy(y["twice"]).tolist() == [2, 4] and numpy(y["big"]).tolist() == list(
            numpy(x) > 1
        )
        close(y["pair"][1], numpy(x))
    close(run(mg.grad(lambda x: op(x, 1)["pair"][0]))(odd), [2, 6, 10])


def test_an_array_option_is_not_frozen(engine):
    op = mg.foreign_op(engine)(lambda x, *, by: x * float(by[0]))
    assert [float(numpy(op(1.0, by=np.array([by])))) for by in (2, 3)] == [2, 3]


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@sweep_on("jax tensorflow", "*-mixed_float16")
def test_in_fit_with_an_open_batch(engine, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model, tolerance = wave_model(engine), 1e-6 if policy == "float32" else 3e-2
    assert model.output_shape == (None, 2) and [w.name for w in model.weights] == [
        "params.w",
        "params.rest.0",
    ]
    close(
        reloaded(model, tmp_path).predict(X, batch_size=2, verbose=0), np.sin(X * W) + 1, tolerance
    )
    dw, rest = sgd_step(model, X)
    close(dw, np.sum(3 * X * np.cos(X * W), 0), tolerance)
    close(rest, 12, tolerance)


def test_as_a_loss_with_a_short_last_batch(engine):
    loss = mg.foreign_op(engine)(lambda y_true, y_pred: (y_pred - y_true)[:, 0] ** 2)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.25), loss)
    model.fit(np.ones((3, 1)), np.ones((3, 1)), batch_size=2, verbose=0)
    close(model.weights[0], [[0.75]])


def test_xla_runs_or_is_refused(engine):
    run = compiled(mg.grad(of_x(engine)), xla=True)
    if (BACKEND, engine) == ("tensorflow", "torch"):
        assert not wave(engine).supports_jit
        with pytest.raises(NotImplementedError, match=r"wave'.*XLA"):
            run(tensor(X))
    else:
        assert wave(engine).supports_jit == (BACKEND != "mlx")  # There it runs uncompiled.
        close(run(tensor(X)), 3 * W * np.cos(X * W))


def test_an_export_runs_or_is_refused(engine, tmp_path):
    model = wave_model(engine)
    if BACKEND == "mlx":
        import mlx.core as mx

        with pytest.raises(mg.Refusal, match="wave' calls Python"):
            mx.export_function(str(tmp_path / "model.mlxfn"), lambda x: model(x), tensor(X))
        return
    if BACKEND == "torch":
        import torch

        def export():
            return torch.export.export(model, (tensor(X),)).module()
    else:

        def export():
            if BACKEND == "jax":
                import jax

                shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), "float32")
                return jax.export.export(jax.jit(model))(shape).call
            import tensorflow as tf

            model.export(tmp_path, verbose=False)
            loaded = tf.saved_model.load(tmp_path)
            return lambda x: loaded.serve(x)

    if engine == BACKEND or (BACKEND, engine) == ("tensorflow", "jax"):
        close(export()(tensor(X)), np.sin(X * W) + 1)
    else:
        with pytest.raises(Exception, match="can't be exported"):
            export()


def test_a_backward_of_one_s_own(engine):
    op = mg.foreign_op(engine)(lambda x: x * x)
    op.backward(lambda dy: 7 * dy)
    close(mg.grad(op)(X), np.full_like(X, 7))


def trainable(engine):
    module = __import__(engine)
    if engine == "jax":
        return keras.Variable(1.0)
    return module.Variable(1.0) if engine == "tensorflow" else module.ones((), requires_grad=True)


def test_unfit_code_is_refused_on_every_backend(engine):
    weight = trainable(engine)
    mistakes = {
        "size depends on the data": lambda x: x[x > 0],
        "closes over.*Pass it in": lambda x: x * (weight.value if engine == "jax" else weight),
        "Return its engine's tensors": lambda x: "text",
    }
    if engine == "torch":
        mistakes["in place"] = lambda x: x.mul_(2)
    for message, function in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mg.foreign_op(engine)(function)(X)


def test_none_is_passed_or_named(engine):
    op = mg.foreign_op(engine)(lambda x: (x * x, None))
    assert op(X)[1] is None
    close(mg.grad(lambda x: op(x)[0])(X), 2 * X)
    for call in (op, mg.OpLayer(op)):
        with pytest.raises(ValueError, match=r"returns `None` as `output\[1\]`"):
            call(keras.Input((2,)))


@pytest.mark.extras
def test_wide_integers_into_jax_code_are_refused():
    pytest.importorskip("jax")
    op = mg.foreign_op("jax")(lambda n: n // 2)
    if BACKEND in ("jax", "mlx"):  # There, the caller's own conversion has narrowed them.
        return close(op(np.int32([6])), [3])
    with pytest.raises(Exception, match="beyond int32"):
        op(tensor([2**32 + 5], "int64"))
    with pytest.raises(Exception, match=r"beyond int32|got int64 values.*XLA"):
        compiled(op, xla=True)(tensor([2**32 + 5], "int64"))
    model = keras.Sequential([keras.Input((1,), dtype="int64"), mg.OpLayer(op)])
    assert model.layers[0].supports_jit == (BACKEND == "torch")


def test_unknown_and_missing_engines(monkeypatch):
    with pytest.raises(ValueError, match=r"one of \['jax', 'tensorflow', 'torch'\], not 'pytorch'"):
        mg.foreign_op("pytorch")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for declare in (mg.foreign_op, mg.TorchLayer):
        with pytest.raises(ImportError, match=r"multigrad-keras\[torch\]"):
            declare("torch")
