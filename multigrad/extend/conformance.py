"""What a plugin must pass. Call `check_plugin()` with its backend active."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.core.contract import ResultSpec
from multigrad.core.declaration import Declaration, save
from multigrad.core.discovery import plugin
from multigrad.core.op import Op
from multigrad.core.transforms import grad, jacobian, vjp

__all__ = ["check_plugin"]


def check_plugin(*, forward_only: bool = False) -> list[str]:
    """Runs the checks and returns their names, or raises an `AssertionError` listing the failures.

    A `forward_only` plugin must refuse gradients with a `NotImplementedError`.
    """
    checks = _FORWARD + ([_gradients_are_refused] if forward_only else _BACKWARD)
    failures = []
    for check in checks:
        try:
            check()
        except Exception as error:
            failures.append(f"{check.__name__.strip('_')}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"{type(plugin()).__name__} does not conform:", *failures]))
    return [check.__name__.strip("_") for check in checks]


def _op(forward: Callable[..., Any], backward: Callable[..., Any]) -> Op[...]:
    made: Op[...] = Op(Declaration(forward, "conformance"), {})
    made.backward(backward)
    return made


def _expect(found: Any, wanted: Any) -> None:
    np.testing.assert_allclose(
        ops.convert_to_numpy(found), np.float32(wanted), 1e-6, 1e-6, strict=True
    )


def _x() -> Any:
    return ops.convert_to_tensor([1.0, 2.0], "float32")


def _results_keep_their_order() -> None:
    pair = _op(lambda x, w: save((x * w, x), z=x + 1), lambda dy, z: (z, None))
    for function in (pair, plugin().differentiable_jit(pair)):
        _expect(ops.stack(function(_x(), _x() + 2)), [[3, 8], [1, 2]])


def _variables_are_inputs() -> None:
    _expect(
        _op(lambda x: 2 * x, lambda dy: dy)(keras.Variable([1.0, 2.0], dtype="float32")), [2, 4]
    )


def _host_calls_get_real_arrays_once() -> None:
    calls = []

    def function(arrays: Any, compiled: bool) -> list[np.ndarray]:
        calls.append(arrays[0].tolist())
        return [arrays[0] * 3]

    def call(x: Any) -> Any:
        return plugin().host_call("conformance", function, [x], [ResultSpec((2,), "float32")])[0]

    keras.layers.Lambda(call)(keras.Input(batch_shape=(2,), dtype="float32"))
    _expect(plugin().compile(call)(_x()), [3, 6])
    _expect(np.array(calls, "float32"), [[1, 2]])


def _a_read_is_a_snapshot() -> None:
    variable = keras.Variable([1.0, 2.0], dtype="float32", trainable=False)
    old = plugin().read(variable)
    plugin().write_state("conformance", [variable], [old + 1])
    _expect(old, [1, 2])
    plugin().assign([variable], [plugin().read(variable) * 2])
    _expect(variable, [4, 6])


def _split_undoes_join() -> None:
    vector = plugin().join([ops.reshape(_x(), (2, 1)), _x()[1]])
    _expect(vector, [1, 2, 2])
    matrix, scalar = plugin().split(vector, [(2, 1), ()])
    _expect(matrix, [[1], [2]])
    _expect(scalar, 2)


def _gradients_are_refused() -> None:
    np.testing.assert_raises(NotImplementedError, grad(ops.square), _x())


def _the_rule_replaces_the_slope() -> None:
    odd = _op(lambda x: ops.round(x), lambda dy, x: dy * x)
    _expect(grad(odd)(_x()), [1, 2])
    _expect(grad(plugin().differentiable_jit(odd))(_x()), [1, 2])
    _expect(plugin().compile(grad(odd))(_x()), [1, 2])
    _expect(jacobian(odd)(_x()), [[1, 0], [0, 2]])


def _pullbacks_repeat_and_skip() -> None:
    _, pull = vjp(lambda x, unused: (x * x, ops.sqrt(x - 1), ops.argmax(x)), _x(), _x())
    for _ in range(2):
        _expect(ops.stack(pull((_x(), None, None))), [[2, 8], [0, 0]])


def _second_derivatives_follow_the_contract() -> None:
    through_saved = _op(lambda x: save(x, cube=x * x * x), lambda dy, cube: dy * cube)
    _expect(grad(grad(through_saved))(_x()), [3, 12])
    through_output = _op(lambda x: x + 0, lambda dy, output: dy * output * output)
    _expect(grad(grad(through_output))(_x()), [2, 16])


def _forward_mode_is_refused() -> None:
    identity = _op(lambda x: x + 0, lambda dy: 3 * dy)
    np.testing.assert_raises_regex(Exception, "conformance", ops.jvp, identity, (_x(),), (_x(),))


_FORWARD = [
    _results_keep_their_order,
    _variables_are_inputs,
    _host_calls_get_real_arrays_once,
    _a_read_is_a_snapshot,
    _split_undoes_join,
]
_BACKWARD = [
    _the_rule_replaces_the_slope,
    _pullbacks_repeat_and_skip,
    _second_derivatives_follow_the_contract,
    _forward_mode_is_refused,
]
