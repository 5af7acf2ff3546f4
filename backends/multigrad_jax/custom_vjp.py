"""Compiles a rule to `jax.custom_vjp`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from multigrad.extend import Rule, Tensor


def custom_vjp(rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    inputs = [_reverse_only(x, rule) if _is_staged_float(x) else x for x in inputs]
    try:
        results = _apply(rule, *inputs)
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
    return results


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(rule: Rule, *inputs: Tensor) -> list[Tensor]:
    return rule.forward(inputs)


def _forward(rule: Rule, *primals: Any) -> tuple[list[Tensor], Any]:
    inputs = [primal.value for primal in primals]
    # An enclosing derivative must meet the rule again, and not the forward's own slope.
    traced = any(isinstance(x, jax.core.Tracer) for x in inputs)
    results = _apply(rule, *inputs) if traced else rule.forward(inputs)
    needs = [() if primal.perturbed else None for primal in primals]  # Static, as structure.
    return results, (rule.residuals(inputs, results), needs)


def _backward(rule: Rule, kept: Any, cotangents: Sequence[Any]) -> tuple[Tensor | None, ...]:
    residuals, needs = kept
    dense = [
        None if isinstance(each, SymbolicZero) or each.dtype == jax.dtypes.float0 else each
        for each in cotangents
    ]
    return tuple(rule.backward(residuals, dense, [need is not None for need in needs]))


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


# In staged code JAX refuses forward mode only when it compiles, and without saying which function
# is at fault. This identity fails first and by name, if its tangent is ever run untransposed.
_guard = Primitive("multigrad_reverse_only")


def _is_staged_float(x: Tensor) -> bool:
    staged = isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None
    return staged and jax.dtypes.issubdtype(x.dtype, jax.numpy.floating)


def _reverse_only(x: Tensor, rule: Rule) -> Tensor:
    return _guard.bind(x, message=str(rule.forward_mode_error()), is_tangent=False)


def _run_guard(x: Any, *, message: str, is_tangent: bool) -> Any:
    if is_tangent:
        raise NotImplementedError(message)
    return x


_guard.def_impl(_run_guard)
_guard.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_guard, lambda _, x, **params: [_run_guard(x, **params)])
batching.defvectorized(_guard)
ad.defjvp(_guard, lambda t, _, *, message, **__: _guard.bind(t, message=message, is_tangent=True))
ad.primitive_transposes[_guard] = lambda cotangent, _, **__: [cotangent]
