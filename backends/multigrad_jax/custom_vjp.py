"""Compiles a rule to `jax.custom_vjp`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from multigrad.extend import Rule, Tensor

from multigrad_jax.export import is_saving_gradients, require_in_export
from multigrad_jax.refusals import refuse_forward_mode
from multigrad_jax.trainer import rescue_weights


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    try:
        results = _apply_named(rule, inputs)
    except jax.errors.UnexpectedTracerError as error:
        raise rule.closure_error() from error
    except TypeError as error:
        if "forward-mode autodiff (jvp) to a custom_vjp" in str(error):
            raise rule.forward_mode_error() from None
        raise
    if rule.first_call and any(_is_staged_float(y) for y in results):
        # Staged, such a closure would surface much later, as a leaked tracer.
        captured = jax.make_jaxpr(lambda *args: rule.forward(args))(*inputs).consts
        if any(hasattr(value, "tangent") for value in captured):
            raise rule.closure_error()
    # Keras ties a mask to an array's identity, so an input must not come back as the same object.
    return [y.copy() if any(y is x for x in inputs) else y for y in results]


def _apply_named(rule: Rule, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Staged forward mode would fail without the op's name, so a guard on each input fails first."""
    staged = [_is_staged_float(x) and not _is_linearized(x) for x in inputs]
    message = str(rule.forward_mode_error()) if any(staged) else ""
    pairs = zip(inputs, staged, strict=True)
    return _apply(rule, *[refuse_forward_mode(x, message) if flag else x for x, flag in pairs])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(rule: Rule, *inputs: Tensor) -> list[Tensor]:
    return rule.forward(inputs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    types: tuple[Any, ...]  # Of the inputs, with `None` for one that needs no gradient.


def _forward(rule: Rule, *primals: Any) -> tuple[list[Tensor], Any]:
    inputs = [primal.value for primal in primals]
    # An enclosing derivative must meet the rule again, and not the forward's own slope.
    traced = any(isinstance(x, jax.core.Tracer) for x in inputs)
    results = _apply_named(rule, inputs) if traced else rule.forward(inputs)
    wanted = _Wanted(tuple(jax.typeof(each.value) if each.perturbed else None for each in primals))
    return results, (rule.residuals(inputs, results), wanted)


def _backward(rule: Rule, kept: Any, cotangents: Sequence[Any]) -> tuple[Tensor | None, ...]:
    residuals, wanted = kept
    dense = [
        None if isinstance(each, SymbolicZero) or each.dtype == jax.dtypes.float0 else each
        for each in cotangents
    ]
    try:
        return tuple(rule.backward(residuals, dense, [each is not None for each in wanted.types]))
    except Exception as error:
        if isinstance(error, NotImplementedError) and is_saving_gradients():
            require_in_export(False, str(error))  # For whoever does ask for this gradient.
            return tuple(each and jax.numpy.zeros(each.shape, each.dtype) for each in wanted.types)
        rescue_weights()
        raise


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def _is_staged_float(x: Tensor) -> bool:
    staged = isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None
    return staged and jax.dtypes.issubdtype(x.dtype, jax.numpy.floating)


def _is_linearized(x: Tensor) -> bool:
    """Whether reverse mode is on top. `_forward` then guards what lies beneath."""
    return type(x).__name__ == "LinearizeTracer"
