"""A call into Python from compiled code, which gets NumPy arrays.

`jax.pure_callback` first puts its arguments on a device. That copy waits behind the computations
that are queued, which in turn wait for the callback.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# What `pure_callback` lowers to, its rule that one device alone makes the call, and the kinds of effect.
from jax._src import effects
from jax._src.callback import _callback_op_sharding, emit_python_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from multigrad.extend import Tensor, Unsupported, mode

from multigrad_jax.eager_loops import reused_loops
from multigrad_jax.versions import jaxprs_in_params, takes

_TAKES_TOKEN_FLAG = takes(emit_python_callback, "returns_token")
_call = Primitive("multigrad_host_call")
_call.multiple_results = True
_check = Primitive("multigrad_check")


class _InOrder(effects.Effect):
    """Keeps each call that has it, in the order of the program."""

    def __repr__(self) -> str:  # JAX quotes it where it refuses effects, as in a remat.
        return "multigrad: foreign code that draws or changes state, and must run exactly once"


_IN_ORDER = _InOrder()
for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.ordered_effects,
    effects.shardable_ordered_effects,
):
    _allowed.add_type(_InOrder)


def call_python(
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
    results: Sequence[Any],
    export_refusal: str,
) -> list[Tensor]:
    """Calls the function from compiled code. `results` are the `ShapedArray`s that it returns."""
    parameters = {
        "results": tuple(results),
        "refusal": export_refusal,
        "in_order": mode().has_effects,
    }
    return _call.bind(*inputs, function=function, **parameters)


def checked(failure: Tensor, report: Callable[[np.ndarray], Any]) -> Tensor:
    """Returns the scalar `failure`. Compiled code calls `report` with it only if it isn't 0."""
    return _check.bind(failure, report=report)


def has_host_call(jaxpr: Any) -> bool:
    return any(
        each.primitive in (_call, _check) or any(map(has_host_call, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def _run(*inputs: Tensor, function: Callable[..., Any], **_: Any) -> list[Tensor]:
    return list(map(jax.numpy.asarray, function(*map(np.asarray, inputs))))


def _lower(
    context: Any, *inputs: Any, function: Callable[..., Any], refusal: str, in_order: bool, **_: Any
) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export:
        raise Unsupported.of("export", refusal)

    def on_cpu(*arrays: np.ndarray) -> Any:
        # The accelerator is busy with the step, so any JAX code in the function must avoid it.
        with jax.default_device("cpu"):
            return function(*arrays)

    outputs, token, _ = emit_python_callback(
        context,
        on_cpu,
        context.tokens_in.get(_IN_ORDER) if in_order else None,
        list(inputs),
        context.avals_in,
        context.avals_out,
        has_side_effect=in_order,
        sharding=_callback_op_sharding(module.axis_context, None, context.avals_out),
        **({"returns_token": in_order} if _TAKES_TOKEN_FLAG else {}),
    )
    if in_order:
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_IN_ORDER: token})))
    return outputs


def _map(inputs: Sequence[Tensor], axes: Sequence[int | None], **parameters: Any) -> Any:
    """One call per row."""

    def on_row(rows: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(inputs, rows, strict=True)
        return _call.bind(*[x if row is None else row for x, row in pairs], **parameters)

    pairs = zip(inputs, axes, strict=True)
    leading = [None if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in pairs]
    with reused_loops():
        outputs = jax.lax.map(on_row, leading)
    return outputs, [0] * len(outputs)


def _lower_check(context: Any, failure: Any, report: Callable[..., Any]) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return [failure]

    def call(failure: Tensor) -> Tensor:
        parameters = {"results": tuple(context.avals_out), "refusal": "", "in_order": False}
        return _call.bind(failure, function=lambda x: [report(x)], **parameters)[0]

    if_failed = mlir.lower_fun(lambda x: jax.lax.cond(x > 0, call, lambda x: x, x), False)
    return if_failed(context, failure)


def _map_check(inputs: Sequence[Tensor], axes: Sequence[int], report: Callable[..., Any]) -> Any:
    """One check for all rows: a mapped branch would call Python for each."""
    worst = _check.bind(inputs[0].max(initial=0), report=report)
    return jax.numpy.minimum(inputs[0], worst), axes[0]


_check.def_impl(lambda failure, report: report(failure))
_check.def_abstract_eval(lambda failure, report: failure)
mlir.register_lowering(_check, _lower_check, cacheable=False)
batching.primitive_batchers[_check] = _map_check
_call.def_impl(_run)
_call.def_effectful_abstract_eval(
    lambda *_, results, in_order, **__: (results, {_IN_ORDER} if in_order else set())
)
mlir.register_lowering(_call, _lower, cacheable=False)
batching.primitive_batchers[_call] = _map
