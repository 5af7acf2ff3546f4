"""What an op costs the engine: graph breaks, retraces and memory."""

import contextlib
import gc

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.core.op import declaration_of
from sample_ops import declare, dense, dense_layer, product, tripled_slope
from support import BACKEND, close, compiled, native_grad, tensor


def counting_compiles(function):
    """Compiles `function` as one graph. Returns its gradient, and a list that grows at each trace."""
    traces = []

    def counted(*args):
        traces.append(1)
        return function(*args)

    def gradient_of(f):
        return lambda x, *others: native_grad(lambda x: f(x, *others), x)

    if BACKEND == "mlx":  # It doesn't compile inside a derivative.
        compiled(ops.square)(tensor(0))  # It traces a process's first function twice.
        return compiled(gradient_of(counted)), traces
    if BACKEND == "torch":
        import torch

        def backend(graph, _):
            traces.append(graph)
            return graph

        return gradient_of(torch.compile(function, backend=backend, fullgraph=True)), traces
    return gradient_of(compiled(counted, xla=True)), traces


@pytest.mark.slow
def test_a_changing_tensor_does_not_retrace():
    reverse = declare(lambda x, scale: x, lambda dy, scale: (-scale * dy, None))
    slope, traces = counting_compiles(lambda x, scale: ops.square(reverse(x, scale)))
    close(slope(tensor(3), tensor(0.5)), -3)
    close(slope(tensor(3), tensor(2)), -12)
    assert len(traces) == 1


def test_layers_of_ops_are_one_graph():
    first, second = dense_layer(3, ops.tanh), dense_layer(1, "linear")
    model = keras.Sequential([keras.Input((2,)), first, second])
    w1, _, w2, _ = model.get_weights()
    slope, traces = counting_compiles(lambda x: second.call(first.call(x)))
    for x in np.float32([[[1, 0]], [[2, -1]]]):
        close(slope(tensor(x)), (w2.T / np.cosh(x @ w1) ** 2) @ w1.T)
    assert len(traces) == 1


@pytest.mark.slow
def test_one_compiled_function_tells_ops_and_options_apart():
    def scale_by(factor):
        return lambda z: z * factor

    apply = compiled(lambda op, x: op(x, ops.ones((1, 1)), 0.0)) if BACKEND == "torch" else None
    for factor in (2.0, 3.0, 5.0):
        option = scale_by(factor)
        times = declare(lambda x, w, b, *, by: x * by)
        for op in (dense.with_options(activation=option), times.with_options(by=factor)):
            run = apply or (lambda op, x: compiled(lambda x: op(x, ops.ones((1, 1)), 0.0))(x))
            close(run(op, tensor([[1]])), [[factor]])


@pytest.mark.slow
def test_changing_batch_sizes():
    function = compiled(lambda x: tripled_slope(product(x, x[:1])), fullgraph=True)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        function = function.get_concrete_function(tf.TensorSpec([None, 1]))
    for rows in (2, 3, 5, 1):
        close(native_grad(function, ops.ones((rows, 1))), [[3 + 3 * rows]] + [[3]] * (rows - 1))


def saved_tensors_visible():
    if BACKEND != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)


def live_values(size):
    """The first entry of each live vector of this size."""
    gc.collect()
    if BACKEND == "jax":
        import jax

        arrays = jax.live_arrays()
    elif BACKEND == "torch":
        arrays = [x for x in gc.get_objects() if type(x).__name__ == "Tensor"]
    else:
        held = gc.get_referents(*gc.get_objects())
        arrays = [x for x in held if isinstance(x, type(tensor(0)))]
    return {int(x[0]) for x in arrays if tuple(x.shape) == (size,)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backward", "kept"),
    [
        (lambda dy: dy, set()),
        (lambda dy, x: dy, {11}),
        (lambda dy, count: dy, {12}),
        (lambda dy, output: dy, {14}),
        (lambda dy, scaled: dy, {11, 22}),  # The input too, to differentiate the saved float.
    ],
)
def test_only_what_the_backward_names_is_kept(backward, kept):
    op = declare(lambda x: mg.save(x + 3, count=ops.cast(x + 1, "int32"), scaled=2 * x), backward)
    with saved_tensors_visible():
        _, pull = mg.vjp(lambda x: ops.sum(-op(ops.broadcast_to(x, (1013,)) + 1)), tensor(10))
    # On MLX a pullback keeps only its arguments, and runs the function again.
    assert live_values(1013) & {11, 12, 14, 22} == (set() if BACKEND == "mlx" else kept)
    close(pull(1.0)[0], -1013)


@pytest.mark.slow
def test_options_made_for_one_call_and_old_graphs_leave_nothing():
    op = declare(lambda x, *, fn: fn(x))
    hosted = mg.host_op("()->()")(lambda x: x)
    for factor in range(4):
        close(op(tensor(1), fn=lambda x, factor=factor: factor * x), factor)
    gc.collect()
    assert not declaration_of(op).plans
    counts = []
    for _ in range(3):
        close(compiled(lambda x: hosted(tripled_slope(x)))(tensor(1)), 1)
        if BACKEND == "torch":
            import torch
            from multigrad_torch import graph_data

            torch.compiler.reset()
            gc.collect()
            counts.append(len(graph_data._entries))
    assert counts == sorted(counts, reverse=True)
