"""Mistakes with host ops get an error that names the cause."""

import functools

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_host_ops import host, identity
from support import BACKEND, close, compiled, numpy, sgd_step, tensor

FD = mg.FiniteDifference()
X = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_trained_weight_behind_a_dict_is_refused(workers):
    held = {"other": keras.Variable([[2.0]])}
    op = host("()->()", lambda x: x * held["w"].numpy()[0, 0], gradient=FD, workers=workers)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, op, False, "ones")])
    held["w"] = model.weights[0]
    model.compile("sgd", "mse")
    for train in (model.fit, functools.partial(mg.fit_full_batch, model)):
        with pytest.raises(ValueError, match=r"'host' reads the weight .*kernel.*being trained"):
            train(X[:, :1], X[:, :1], verbose=0)
    held["w"] = held["other"]  # Trainable, but nothing trains it.
    close(sgd_step(model, [[1]])[0], [[2]], 1e-4)


def test_integers_arrive_with_64_bits_on_every_backend():
    square = host("()->()", lambda n: n * n, dtype="float32")
    scale = host("(),()->()", lambda x, n: x * (n * n), lambda dy, n: (dy * (n * n), None))
    close(square(np.int64([100000])), [1e10])
    close(mg.grad(scale)(1.0, np.int64(100000)), 1e10)
    close(host("()->()", lambda n: n**3, dtype="float32")(tensor(2000, "int32")), 8e9)
    model = keras.Sequential([keras.Input((), dtype="int64"), mg.OpLayer(square)])
    close(model.predict(np.int64([100000]), verbose=0), [1e10])


@pytest.mark.parametrize("gradient", [FD, mg.SPSA()])
def test_differences_of_a_vectorized_function_that_mixes_rows_are_refused(gradient):
    center = host("(n)->(n)", lambda x: x - x.mean(), gradient=gradient, vectorized=True)
    with pytest.raises(mg.Refusal, match=r"one row affect another.*`axis=-1`"):
        mg.grad(center)(X[:3])


def test_noise_does_not_count_as_mixing_rows():
    noise = np.random.default_rng(0).uniform
    noisy = host(
        "()->()",
        lambda x: x + noise(0, 1, x.shape),
        gradient=mg.FiniteDifference(step=100),
        vectorized=True,
    )
    close(mg.grad(noisy)(X), np.ones_like(X), 0.01)


def test_labels_that_would_meet_every_row_are_refused():
    loss = host("(),(n)->()", lambda label, scores: label * scores[0])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", loss)
    with pytest.raises(Exception, match=r"pair each row.*Write \(1\) for 'label'"):
        model.evaluate(X, X[:, 0], verbose=0)
    with pytest.raises(mg.Refusal, match="pair each row"):
        loss(X[:8].reshape(4, 4, 1), X[:8].reshape(4, 4, 1))
    close(loss(X[:, 0], X), X[:, 0] ** 2)
    close(loss(X[:, :1], X[None, :, :1]), np.outer(X[:, 0], X[:, 0]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: host("(n)", identity), "malformed signature"),
        (lambda: host("n->n", identity), "malformed signature"),
        (lambda: host("(n m)->(n)", identity), "malformed signature"),
        (lambda: host("(n),(n)->(n)", identity), r"inputs \(x\).*describes 2"),
        (lambda: host("(n)->(m)", identity), "output dimension 'm'"),
        (lambda: host("()->()", identity, workers=0), "workers=0"),
        (lambda: host("()->()", identity, retries=-1), "retries=-1"),
        (lambda: host("()->()", identity, dtype="text"), "dtype='text'"),
        (lambda: host("()->()", identity, gradient="central"), "gradient='central'"),
        (lambda: host("()->()", identity, identity, gradient=FD), "both `gradient=`"),
        (lambda: host("(2)->(2)", identity)(keras.Input((3,))), r"'x'.*must end in \(2\)"),
        (lambda: host("(n,n)->()", identity)(ops.ones(3)), r"shape \(3,\).*end in \(n, n\)"),
        (lambda: host("(n),(n)->()", lambda a, b: 0)(X, X[:, :1]), r"'b'.*end in \(2\)"),
        (lambda: host("(n),(n)->()", lambda a, b: 0)(X, X[:2]), "do not broadcast"),
        (lambda: host("()->(k)", lambda x, *, k: 0)(X, k=1.5), "option 'k' as a dimension"),
        (lambda: host("(n)->()", identity)(X), r"returned shape \(2,\).*must be \(\)"),
        (lambda: host("()->()", lambda x: 0, vectorized=True)(X), r"must be \(24, 2\)"),
        (lambda: host("()->()", lambda x: None)(X), "returned None"),
        (lambda: host("(n)->(n)", lambda x: np.ma.log(x))(X), "not an array of numbers"),
        (lambda: host("()->(),()", identity)(X), "has 2 outputs"),
        (lambda: host("()->()", identity, dtype="int32")(X), "int32, can't hold"),
        (lambda: host("()->()", identity, lambda dy, z: dy)(X), "asks for 'z'"),
        (lambda: mg.grad(host("(n)->(n)", identity, lambda dy: dy[0]))(X), r"shape \(\) for 'x'"),
        (lambda: mg.grad(host("()->()", identity))(X), "has no backward"),
        (
            lambda: mg.grad(host("()->()", lambda x: np.log(x), gradient=FD))(0.0),
            "non-finite.*domain",
        ),
    ],
)
def test_mistakes_name_the_op(mistake, message):
    with pytest.raises(Exception, match=rf"(?s)[Hh]ost op 'host'.*{message}"):
        mistake()


def test_a_bad_setting_is_named():
    with pytest.raises(TypeError, match="takes a signature first"):
        mg.host_op(identity)
    for name, value in [("method", "backward"), ("step", 0), ("scale", None)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            mg.FiniteDifference(**{name: value})
    with pytest.raises(ValueError, match="`every`"):
        mg.callbacks.RollBackOnError(0)


def test_a_wrong_result_is_caught_in_compiled_code():
    with pytest.raises(Exception, match=r"'host' returned shape \(1,\)"):
        numpy(compiled(host("(n)->(n)", lambda x: x[:1]))(ops.ones((2, 3))))


@pytest.mark.parametrize("gradient", [None, FD])
def test_a_second_derivative_is_refused(run, gradient):
    backward = None if gradient else lambda dy, x: 2 * dy * x
    square = host("()->()", lambda x: x * x, backward, gradient=gradient)
    with pytest.raises(Exception, match="'host' has no second derivative"):
        run(mg.grad(mg.grad(lambda x: square(x) + x**3)))(tensor(1))


def test_export_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((2,)), mg.OpLayer(host("(n)->(n)", identity))])
    model(X)
    with pytest.raises(Exception, match=r"host.{0,2} can.{0,2}t be exported|'host' calls Python"):
        if BACKEND == "mlx":
            import mlx.core as mx

            mx.export_function(str(tmp_path / "model.mlxfn"), lambda x: model(x), tensor(X))
        elif BACKEND == "torch":
            import torch

            torch.export.export(model, (tensor(X),))
        elif BACKEND == "jax":
            import jax

            jax.export.export(jax.jit(lambda x: model(x)))(X)
        else:
            model.export(tmp_path / "exported", verbose=False)


def test_weights_in_a_black_box_must_be_frozen():
    inner = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    box = host("(1)->(1)", lambda x: numpy(inner(2 * x[None]))[0], gradient=FD)
    with pytest.raises(ValueError, match="'host' closes over the trainable 'inner'"):
        box(X[:, :1])
    inner.trainable = False
    close(mg.grad(box)(tensor([1])), [2], 1e-4)


WEIGHTS = {}


def test_weights_behind_nested_code_or_a_partial_are_refused(monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHTS", weight := keras.Variable(1.0))
    nested = lambda x: sum(x * float(WEIGHTS) for _ in "a")  # noqa: E731
    for function in (nested, functools.partial(lambda w, x: x * float(w), weight)):
        with pytest.raises(ValueError, match="closes over the trainable"):
            host("()->()", function)(1.0)
