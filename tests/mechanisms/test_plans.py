"""A plan is prepared once. Each test changes one circumstance between two calls on the same inputs."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare
from support import BACKEND, close, compiled, native_grad, tensor

X = tensor([1, 2])


@pytest.fixture(params=["plain first", "plain last"])
def in_turn(request):
    """Runs a plain check and another, twice, so that each meets the plan that the other left."""

    def run(plain, other):
        for check in (plain, other)[:: 1 if request.param == "plain first" else -1] * 2:
            check()

    return run


def clipping():
    return declare(lambda x: x + 0, lambda dy: ops.clip(dy, -1, 1))


def test_a_map(in_turn):
    """Each row clips its own cotangent, though all rows share the input."""
    op = clipping()
    rows = mg.vmap(lambda row, x: 3 * row * op(x), (0, None))
    in_turn(
        lambda: close(mg.grad(lambda x: 3 * op(x))(X), [1, 1]),
        lambda: close(mg.grad(rows, 1)(ops.ones(4), X), [4, 4]),
    )


def test_forward_mode(in_turn):
    op = declare(lambda x: x + 0, lambda dy: 3 * dy)
    op.jvp(lambda dx: 5 * dx)
    op.kernel(BACKEND)(lambda x: x + 10)

    def forward_mode():
        close(ops.stack(mg.jvp(op, (X,), (X,))), [[1, 2], [5, 10]])

    in_turn(lambda: close(ops.stack(mg.value_and_grad(op)(X)), [[11, 12], [3, 3]]), forward_mode)


def test_building_a_model(in_turn):
    op, calls = declare(lambda x: x + 0, lambda dy: dy[:1]), []
    op.kernel(BACKEND)(lambda x: calls.append(1) or x + 10)

    def build():
        count = len(calls)
        with pytest.raises(ValueError, match="returned a gradient of shape"):
            op(keras.Input(batch_shape=(2,)))
        assert len(calls) == count

    in_turn(lambda: close(op(X), [11, 12]), build)


def test_the_engine_s_compiler(in_turn):
    op = declare(lambda x: x + 0, lambda dy, x: dy * x)
    in_turn(
        lambda: close(native_grad(op, X), [1, 2]),
        lambda: close(native_grad(compiled(lambda x: op(x)), X), [1, 2]),
    )


def test_an_option_and_a_dtype():
    op = declare(lambda x, *, by: x * by, lambda dy, by: dy * (by + 1))
    for by, dtype in ((2, "float32"), (3, "float32"), (3, "float16"), (2, "float32")):
        slope = mg.grad(op.with_options(by=by))(tensor([1], dtype))
        close(slope, [by + 1])
        assert ops.dtype(slope) == dtype


def test_an_option_s_type_and_an_array_s_values():
    op = declare(lambda x, *, by: ops.multiply(x, by), lambda dy, by: ops.multiply(dy, by))
    op.kernel(BACKEND, when=lambda by: isinstance(by, int) or np.size(by) == np.sum(by) == 2)(
        lambda x, *, by: -x
    )
    cases = [(3, -1), (3.0, 3), (np.ones(2, "float32"), -1), (np.full(2, 3, "float32"), 3)]
    for by, factor in cases * 2:
        close(op(X, by=by), [factor, 2 * factor])


def test_a_closure_is_refused_once_its_variable_is_trainable():
    w = keras.Variable(2.0, trainable=False)
    op = declare(lambda x: x * w)
    close(op(X), [2, 4])
    w.trainable = True
    with pytest.raises(mg.Refusal, match="closes over"):
        op(X)


if BACKEND == "torch":  # It has these settings alone.
    import torch
    from multigrad_torch.replicas import replicas

    def test_the_device(in_turn):
        seen = []
        op = declare(lambda x: seen.append(x.device.type) or x * 2)

        def on(device):
            with keras.device(device):
                assert op(X).device.type == seen[-1] == device

        in_turn(lambda: on(X.device.type), lambda: on("meta"))

    def test_autocast(in_turn):
        """The backward runs under the setting of its own forward, whatever is set by then."""
        seen, kind = [], X.device.type
        op = declare(lambda x: x + 0, lambda dy: seen.append(torch.is_autocast_enabled(kind)) or dy)

        def check(is_on):
            with torch.autocast(kind, torch.bfloat16, enabled=is_on):
                y = op(X.clone().requires_grad_())
            with torch.autocast(kind, torch.bfloat16, enabled=not is_on):
                y.sum().backward()
            assert seen[-1] is is_on

        in_turn(lambda: check(False), lambda: check(True))

    def test_torch_func_and_inference_mode(in_turn):
        op = declare(lambda x: x + 0, lambda dy, x: dy * x)

        def others():
            close(torch.func.grad(lambda x: op(x).sum())(X), [1, 2])
            with torch.inference_mode():
                close(op(X), [1, 2])

        in_turn(lambda: close(native_grad(op, X), [1, 2]), others)

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
    def test_a_trace_of_torch_jit(in_turn):
        op = declare(lambda x: x if x[0] > 0 else -x)

        def trace():
            with pytest.raises(mg.Refusal, match="branches or loops on its data"):
                torch.jit.trace(lambda x: op(x), X)

        in_turn(lambda: close(op(X), [1, 2]), trace)

    def test_ddp(in_turn, monkeypatch):
        """Each of two processes has twice its share of dy, so the rule clips 1.5 and not 3."""
        op = clipping()

        def check(count, expected):
            monkeypatch.setattr("multigrad_torch.functions.has_group", lambda: count > 1)
            monkeypatch.setattr(replicas, "averaged_over", lambda: count)
            close(native_grad(lambda x: 3 * op(x), X), [expected] * 2)

        in_turn(lambda: check(1, 1), lambda: check(2, 2))
