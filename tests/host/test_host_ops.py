import array
import gc
import multiprocessing
import os
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import multigrad as mg
import keras
import numpy as np
import pytest
import sample_host_ops
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from keras import ops
from multigrad.engine.plugin import plugin
from sample_host_ops import counted, host
from sample_ops import product, scale_layer
from support import (
    BACKEND,
    close,
    compiled,
    native_grad,
    numpy,
    refusal_on,
    reloaded,
    sgd_step,
    tensor,
)
from sweeps import sweep_on

FD = mg.FiniteDifference()


def cumsum():
    return host("(n)->(n)", lambda x: np.cumsum(x), lambda dy: np.cumsum(dy[::-1])[::-1])


def test_shape_is_kept_and_the_model_saves(tmp_path):
    inputs = keras.Input((3,))
    summed = cumsum()(inputs)
    assert summed.shape == (None, 3)
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(summed))
    model = reloaded(model, tmp_path)
    close(model.predict(np.float32([[1, 2, 3]]), verbose=0), [[10]])
    close(mg.grad(model)(tensor([[1, 2, 3]])), [[3, 2, 1]])


def bias_model(start):
    """A model whose output is its weight, so that the weight's gradient is the output's."""
    weight = mg.Weight((len(start),), keras.initializers.Constant(start))
    return keras.Sequential([keras.Input((1,)), mg.OpLayer(product, {"w": weight})])


@pytest.mark.parametrize("jit", ["auto", pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.inductor
def test_as_a_loss_and_a_metric(jit):
    mse = host(
        "(n),(n)->()",
        lambda true, pred: np.mean((pred - true) ** 2),
        lambda dy, true, pred: (None, dy * 2 * (pred - true) / len(pred)),
        name="mse",
    )
    model = bias_model([1.0, 4.0])
    if jit is True and BACKEND == "tensorflow":
        with pytest.raises(NotImplementedError, match=r"'mse'.*Pass `jit_compile=False`"):
            sgd_step(model, [[1]], [[0, 2]], loss=mse, jit_compile=True)
        return
    close(sgd_step(model, [[1]], [[0, 2]], loss=mse, metrics=[mse], jit_compile=jit)[0], [1, 2])
    close([values[0] for values in model.history.history.values()], [2.5, 2.5])


def test_a_layer_falls_back_where_xla_cannot_run_it():
    model = bias_model([1.0, 2.0, 3.0])
    model.add(mg.OpLayer(cumsum()))
    if BACKEND in ("tensorflow", "mlx"):
        with pytest.warns(UserWarning, match="jit_compile"):
            close(sgd_step(model, [[1]], jit_compile=True)[0], [3, 2, 1])
    else:
        assert model.layers[-1].supports_jit
        close(native_grad(compiled(model.layers[-1].call, fullgraph=True), ops.ones(3)), [3, 2, 1])


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_whole_loss_is_a_black_box_and_costs_what_it_should(vectorized):
    def distance(true, pred):
        position = np.concatenate([pred, pred.sum(-1, keepdims=True)], -1)
        return np.sum((true - position) ** 2, -1)

    calls = []
    loss = host("(3),(2)->()", counted(distance, calls), gradient=FD, vectorized=vectorized)
    model = bias_model([0.0, 1.0])
    close(sgd_step(model, [[1]] * 4, [[1, 2, 3]] * 4, loss=loss)[0], [-6, -6], 1e-3)
    close(model.history.history["loss"], [6])
    assert len(calls) == (1 if vectorized else 4) * (1 + 2 * 2)
    assert all(np.all(true == [1, 2, 3]) for true in calls)


def test_one_call_each_way_per_row_and_none_on_made_up_data():
    forward, backward = [], []
    spy = host("(n)->(n)", counted(lambda x: x, forward), lambda dy: backward.append(1) or 3 * dy)
    hidden = keras.layers.Dense(1, spy, False, keras.initializers.Constant(2))
    model = keras.Sequential([keras.Input((1,)), hidden])
    inputs = keras.Input((1,))
    # This fails on the meta device, so that torch builds it with batches of ones.
    keras.layers.Lambda(lambda x: spy(x) * (numpy(x).size if BACKEND == "torch" else 1))(inputs)
    close(sgd_step(model, [[5], [6], [7]])[0], [[54]])
    assert sorted(np.ravel(forward)) == [10, 12, 14]
    assert len(backward) == 3


@pytest.mark.slow
def test_results_are_cast_and_arguments_are_private(run):
    def edits(x):
        assert type(x) is np.ndarray
        x += 1
        return x

    x = tensor([1, 2])
    close(run(lambda x: host("(n)->(n)", edits)(x) + x)(x), [3, 5])
    for result in (lambda x: x * np.array([0.5, 0.5]), lambda x: [float(v) / 2 for v in x]):
        halved = run(host("(n)->(n)", result))(tensor([1, 3]))
        assert ops.dtype(halved) == "float32"
        close(halved, [0.5, 1.5])


@pytest.mark.parametrize("buffer", [np.zeros(1), array.array("f", [0])])
def test_a_reused_buffer_is_copied(buffer):
    reuses = host("(1)->(1)", lambda x: buffer.__setitem__(0, float(x[0])) or buffer)
    close(reuses(tensor([[1], [2]])), [[1], [2]])


def test_heavy_work_inside():
    trace = compiled(host("(n,n)->()", lambda a: np.trace(a @ a)))
    assert [float(trace(ops.ones((400, 400)))) for _ in range(100)] == [160000] * 100


def test_a_solver_in_fit():
    from scipy.optimize import nnls

    project = host(
        "(n)->(n)", lambda x: nnls(np.eye(len(x)), x)[0], lambda dy, output: dy * (output > 0)
    )
    model = bias_model([-2.0, 3.0])
    model.add(mg.OpLayer(project))
    close(model.predict(np.ones((1, 1)), verbose=0), [[0, 3]])
    close(sgd_step(model, [[1]])[0], [0, 1])


def test_a_rule_may_use_python_control_flow(run):
    block = host(
        "(n)->(n)",
        lambda x: x if any(v > 0 for v in x) else x * 0,
        lambda dy, x: dy * any(v > 0 for v in x),
    )
    close(block(tensor([-0.3, 0.005, 0.08, 0.12])), [-0.3, 0.005, 0.08, 0.12])
    y, dx = run(mg.value_and_grad(block))(tensor([[-3, 1], [-1, -2]]))
    close(y, [[-3, 1], [0, 0]])
    close(dx, [[1, 1], [0, 0]])


def test_soft_dtw_as_a_numpy_loss():
    def soft_dtw(a, b):
        table = np.full((len(a) + 1, len(b) + 1), np.inf)
        table[0, 0] = 0
        for i, j in np.ndindex(len(a), len(b)):
            before = [table[i, j], table[i, j + 1], table[i + 1, j]]
            table[i + 1, j + 1] = (a[i] - b[j]) ** 2 - np.logaddexp.reduce(np.negative(before))
        return table[-1, -1]

    model = bias_model([0.0, 1.0])
    (gradient,) = sgd_step(model, [[1]], [[0, 1]], loss=host("(n),(m)->()", soft_dtw, gradient=FD))
    close(model.history.history["loss"], [-0.551445])
    close(gradient, [-0.423883, 0.423883], 1e-4)


@given(
    shapes=hnp.mutually_broadcastable_shapes(signature="(n),(n,m)->(m)", max_dims=2, max_side=3),
    mode=st.sampled_from(["rows", "vectorized"]),
    gradient=st.sampled_from([None, FD, mg.FiniteDifference("forward", step=0.5)]),
    workers=st.sampled_from([1, 3]),
)
def test_broadcasting(shapes, mode, gradient, workers):
    random = np.random.default_rng(0)
    x, w, dy = (
        random.integers(-2, 3, s) * 1.0 for s in (*shapes.input_shapes, shapes.result_shape)
    )
    seen = []

    def forward(x, w):
        seen.append((x.shape, w.shape))
        return np.einsum("...n,...nm->...m", x, w)

    def backward(dy, x, w):
        return np.einsum("...m,...nm->...n", dy, w), x[..., None] * dy[..., None, :]

    op = host(
        "(n),(n,m)->(m)",
        forward,
        None if gradient else backward,
        gradient=gradient,
        vectorized=mode == "vectorized",
        workers=workers,
    )
    y, pull = mg.vjp(op, tensor(x), tensor(w))
    assert seen[0] == ((x.shape, w.shape) if mode == "vectorized" else (x.shape[-1:], w.shape[-2:]))
    close(y, np.einsum("...n,...nm->...m", x, w))
    for actual, own, full in zip(pull(dy), (x, w), backward(dy, x, w), strict=True):
        source = np.broadcast_to(np.arange(own.size).reshape(own.shape), full.shape)
        close(actual, np.bincount(source.ravel(), full.ravel()).reshape(own.shape), 1e-3)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_scalar_per_row_sums_its_own_row(vectorized):
    scale = host(
        "(n),()->(n)",
        lambda x, k: x * k[..., None],
        lambda dy, x: (None, dy * x),
        vectorized=vectorized,
    )
    close(mg.grad(scale, 1)(tensor([[1, 2], [30, 40]]), tensor([1, 1])), [3, 70])


def test_options_several_outputs_and_odd_inputs(run):
    def top(x, shift=None, *, k):
        order = np.argsort(-x)[:k]
        return mg.save((x[order] + (shift["by"] if shift else 0), order), order=order)

    def backward(dy, x, order, shift):
        dx = np.zeros_like(x)
        dx[order] = dy[0]
        return dx, shift and {"by": dy[0]}

    op = host("(n),()->(k),(k)", top, backward, dtype=[None, "int32"]).with_options(k=2)
    x = tensor([[1, 5, 3], [9, 0, 4]])
    close(run(op)(x)[1], [[1, 2], [0, 2]])
    dx, shift = run(mg.grad(lambda *args: op(*args)[0], (0, 1)))(x, {"by": tensor(1)})
    close(dx, [[0, 1, 1], [1, 0, 1]])
    close(shift["by"], 4)
    assert op(ops.zeros((0, 3)))[0].shape == (0, 2)
    close(mg.grad(lambda x: op(x)[0])(ops.zeros((0, 3))), np.zeros((0, 3)))


@pytest.mark.slow
def test_in_loops_maps_jacobians_and_remat(run):
    op = host("()->()", lambda x: mg.save(2 * x, slope=[3.0]), lambda dy, slope: dy * slope[0])
    x = tensor([1, 2])
    close(run(mg.grad(lambda x: ops.fori_loop(0, 3, lambda _, y: op(y), x)))(x), [27, 27])
    close(run(mg.jacobian(op))(x), 3 * np.eye(2))
    with refusal_on("mlx", r"calls Python.*`multigrad\.vmap`"):
        close(run(lambda x: ops.vectorized_map(op, x))(x), [2, 4])
    close(native_grad(run(lambda x: keras.remat(op)(x)), x), [3, 3])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    calls = []
    cube = host("()->()", counted(lambda x: x**3, calls), gradient=mg.FiniteDifference("forward"))
    model = keras.Sequential([keras.Input((1,)), scale_layer(product, 2.0), mg.OpLayer(cube)])
    assert ops.dtype(model(tensor([[1]]))) == policy.removeprefix("mixed_")
    close(sgd_step(model, [[1]])[0], 12, 1e-3)
    assert {x.dtype.name for x in calls} == {"float32"}


CASES = [
    (np.sin, np.cos, np.linspace(-10, 10, 401), 1.0),
    (lambda x: x**3, lambda x: 3 * x**2, np.geomspace(1e-3, 1e3, 200) * [[1], [-1]], 1.0),
    (np.log, np.reciprocal, np.geomspace(1e-3, 1e3, 400), 1e-3),
]


def difference_error(function, slope, x, scale, dtype):
    op = host(
        "()->()", lambda x: function(x), gradient=mg.FiniteDifference(scale=scale), vectorized=True
    )
    truth = slope(x.astype(dtype).astype("float64"))
    estimate = numpy(compiled(mg.grad(op))(tensor(x, dtype)))
    return np.max(abs(estimate - truth) / np.maximum(1, abs(truth)))


@pytest.mark.parametrize("case", CASES)
def test_difference_accuracy_in_float32(case):
    assert difference_error(*case, "float32") < 1e-3


@pytest.mark.parametrize("case", CASES)
def test_difference_accuracy_in_float64(case, float64):
    assert difference_error(*case, "float64") < 1e-7


def test_gradcheck_takes_host_ops():
    mg.gradcheck(cumsum(), np.float32([[1, 2, 3]]))


def test_a_step_shares_its_workers():
    barrier = threading.Barrier(8, timeout=20)

    def meet(x):
        if np.any(x != 0):  # All 8 shifted calls of the two rows must be running together.
            barrier.wait()
        return x.sum()

    op = host("(2)->()", meet, gradient=FD, workers=8)
    close(compiled(mg.grad(op))(ops.zeros((2, 2))), np.ones((2, 2)))


def test_an_op_at_rest_keeps_no_threads():
    threads = set()

    def note(x):
        threads.add(threading.current_thread())
        return x

    kept = [host("()->()", note, name=f"resting {index}", workers=2) for index in range(10)]
    for op in kept:
        close(op(tensor([1, 2, 3])), [1, 2, 3])
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()
    close(kept[0](tensor([1, 2, 3])), [1, 2, 3])


@pytest.mark.slow
@sweep_on("tensorflow torch")
def test_a_process_pool():
    function = sample_host_ops.squares._declaration.function
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        op = host(
            "(n)->(n),()",
            function,
            sample_host_ops.squares_backward,
            dtype=(None, "int32"),
            workers=pool,
        )
        x = tensor([[1, 2], [3, 4]])
        assert os.getpid() not in numpy(op(x)[1])
        close(compiled(mg.grad(lambda x: op(x)[0]))(x), [[20, 40], [60, 80]])


class Solver:
    def __init__(self, slope):
        self.slope = slope


def stashing(solvers, calls):
    def forward(x):
        solver = Solver(3 * x)
        solvers.add(solver)
        return mg.save(x, solver=solver, unused=Solver(0))

    return host("()->()", counted(forward, calls), lambda dy, solver: dy * solver.slope)


@pytest.mark.slow
def test_saved_objects_stay_bounded_over_a_thousand_batches():
    solvers, calls = weakref.WeakSet(), []
    model = keras.Sequential([keras.Input(()), mg.OpLayer(stashing(solvers, calls))])
    model.compile(steps_per_execution=10)
    model.predict(np.ones(1000, "float32"), batch_size=1, verbose=0)
    gc.collect()
    assert len(calls) == 1000
    assert len(solvers) <= 16


def test_a_long_step_reruns_what_was_pushed_out_and_then_makes_room():
    calls = []
    op = stashing(weakref.WeakSet(), calls)
    chain = mg.grad(lambda x: sum(op(x + index) for index in range(20)))
    close(chain(0.0), 3 * sum(range(20)))
    assert len(calls) == 24
    close(chain(1.0), 3 * sum(range(1, 21)))
    assert len(calls) == 44


def test_subnormal_numbers_survive_in_compiled_steps():
    close(compiled(host("()->()", lambda x: np.log(np.exp(x))))(tensor([-95])), [-95], 1e-4)


def test_forward_differences_with_a_narrow_output(float64):
    sine = host(
        "()->()", lambda x: np.sin(x), dtype="float32", gradient=mg.FiniteDifference("forward")
    )
    close(mg.grad(sine)(0.5), np.cos(0.5))


def test_ops_that_share_an_executor_may_call_each_other():
    with ThreadPoolExecutor(2) as pool:
        inner = host("()->()", lambda x: 2 * x, workers=pool)
        close(host("()->()", lambda x: numpy(inner(x)), workers=pool)(ops.ones(8)), [2] * 8)


@pytest.mark.skipif(BACKEND != "jax", reason="Only JAX orders effects by tokens.")
def test_a_failure_leaves_no_failed_token():
    """A GPU's call fails after it has left its tokens, for which these stand."""
    from jax._src.dispatch import runtime_tokens

    failed, sound = mock.Mock(**{"block_until_ready.side_effect": RuntimeError}), mock.Mock()
    with mock.patch.dict(runtime_tokens.current_tokens, {0: failed, 1: sound}, clear=True):
        with (
            mock.patch("jax.block_until_ready", side_effect=RuntimeError),
            pytest.raises(RuntimeError),
        ):
            plugin().wait_for([])
        assert runtime_tokens.current_tokens == {1: sound}
