"""Compiles a rule to `jax.custom_vjp`, and differentiates by `jax.vjp`."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from multigrad.extend import (
    Plugin,
    Pullback,
    Refusal,
    Rule,
    Scope,
    Tensor,
    Unsupported,
    is_building,
    missing_derivative,
    mode,
    replaced,
)

from multigrad_jax import programs
from multigrad_jax.custom_gradients import checking_transposes, keeping_rows_apart
from multigrad_jax.eager_loops import reused_loops
from multigrad_jax.exports import convertible, is_converting, is_saving_gradients, require_in_export
from multigrad_jax.hoisting import held_in_loops
from multigrad_jax.hooks import COTANGENT_SUMS
from multigrad_jax.refusals import refuse_forward_mode
from multigrad_jax.versions import enable_x64, taking_zeros

_PURPOSE = jax.make_user_context("")  # It is part of the key of each cached trace.
_NO_RULE = re.compile(r"(?:Differentiation|Transpose) rule .*for ('\S+') not implemented")
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class JaxAutodiff(Plugin):
    differentiates_complex = True
    record = staticmethod(programs.record)

    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if is_converting(self):
            rule = convertible(rule)
        if rule.has_effects:
            inputs = [held_in_loops(inputs[0]), *inputs[1:]]
        try:
            results = _apply_named(rule, inputs)
        except jax.errors.UnexpectedTracerError as error:
            raise rule.closure_error() from error
        except TypeError as error:
            if "forward-mode autodiff (jvp) to a custom_vjp" in str(error):
                raise rule.forward_mode_error() from None
            raise
        if rule.first_call and not is_building() and any(map(_is_staged_float, results)):
            # Under `jit`, a closure over a differentiated value would show only later, as a leaked tracer.
            captured = jax.make_jaxpr(lambda *args: rule.forward(args))(*inputs).consts
            if any(hasattr(value, "tangent") for value in captured):
                raise rule.closure_error()
        # Keras ties a mask to an array's identity, so an input must not come back as the same object.
        return [y.copy() if any(y is x for x in inputs) else y for y in results]

    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        scope = Scope(is_differentiated=True)

        # Written values and added losses must leave the trace as results, or they leak as tracers.
        def pure(*args: Tensor) -> tuple[list[Tensor], tuple[list[Tensor], list[Tensor]]]:
            return scope.run(function, *args), (scope.new_values(), scope.added_losses())

        with _naming_gaps(), checking_transposes():
            outputs, pull, (written, losses) = jax.vjp(pure, *primals, has_aux=True)
        scope.pass_on(written)
        scope.pass_on_losses(losses)

        def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            seeds = list(map(_as_cotangent, outputs, _conjugated(cotangents)))
            purpose = mode().pull
            with (
                _naming_gaps(),
                _traced_for(purpose.name if purpose.is_transposing else ""),
                COTANGENT_SUMS.by(_add_unless_zero),
            ):
                return _conjugated(_in_64_bits_if_needed(taking_zeros(pull), seeds))

        return outputs, pullback

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        """Follows the tensor's tangent. From inside a traced loop's body, it can't see the primals."""
        while isinstance(tensor, jax.core.Tracer):
            if any(tensor._trace is getattr(x, "_trace", None) for x in primals):
                return _is_computed_from(tensor.tangent, [x.tangent for x in primals])
            tensor = getattr(tensor, "primal", getattr(tensor, "val", None))
        return False

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        try:
            if at_once is None or inputs[0].shape[0] <= at_once:
                with keeping_rows_apart() as axis:
                    return jax.vmap(function, axis_name=axis)(*inputs)
            with reused_loops():
                return jax.lax.map(lambda rows: function(*rows), list(inputs), batch_size=at_once)
        except _NEEDS_VALUES:  # Outside `jit`, each row has them.
            return super().vmap(function, inputs)


def _apply_named(rule: Rule, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Applies the rule, with a guard on each input that refuses forward mode by the op's name.

    Under `jit`, JAX's own refusal comes later and does not say which function is at fault.
    """
    staged = [i for i, x in enumerate(inputs) if _is_staged_float(x) and not _is_linearized(x)]
    if staged and not is_building():  # A build wants only shapes, and compiles nothing.
        guarded = refuse_forward_mode([inputs[i] for i in staged], str(rule.forward_mode_error()))
        inputs = replaced(inputs, staged, guarded)
    return _apply(rule, *inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(rule: Rule, *inputs: Tensor) -> list[Tensor]:
    return rule.forward(inputs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    types: tuple[Any, ...]  # Of the inputs, with `None` for one that needs no gradient.


def _forward(rule: Rule, *primals: Any) -> tuple[list[Tensor], Any]:
    inputs = [primal.value for primal in primals]
    if rule.on_gradient:
        rule.on_gradient([primal.perturbed for primal in primals])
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
        needs = [each is not None for each in wanted.types]
        with _traced_for(""):  # Any gradients that the backward takes are its own.
            gradients = _conjugated(rule.backward(residuals, _conjugated(dense), needs))
        # JAX 0.7 fails if two pulls through one call have `None` in different places.
        return tuple(
            kind and (SymbolicZero(kind.to_tangent_aval()) if dx is None else dx)
            for dx, kind in zip(gradients, wanted.types, strict=True)
        )
    except Exception as error:
        if isinstance(error, Refusal) and is_saving_gradients():
            require_in_export(False, str(error))  # For whoever does ask for this gradient.
            return tuple(each and jax.numpy.zeros(each.shape, each.dtype) for each in wanted.types)
        if isinstance(error, jax.errors.UnexpectedTracerError):
            raise rule.closure_error() from error
        raise


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def _traced_for(purpose: str) -> contextlib.AbstractContextManager[Any]:
    """A block whose traces of a backward are not mixed up with those for another purpose."""
    return contextlib.nullcontext() if _PURPOSE.value == purpose else _PURPOSE(purpose)


def _add_unless_zero(add: Callable[..., None], total: Any, cotangent: Any) -> None:
    if not isinstance(cotangent, ad.Zero):
        add(total, cotangent)


def _conjugated(values: Sequence[Tensor | None]) -> list[Any]:
    """Converts between multigrad's complex cotangents and JAX's, which are their conjugates."""
    return [x.conj() if x is not None and x.dtype.kind == "c" else x for x in values]


def _in_64_bits_if_needed(pull: Callable[..., Any], seeds: Sequence[Any]) -> Any:
    """Pulls, and retries with x64 on. Without that, JAX can't transpose a float64 `pad`, `real` or `imag`."""
    try:
        return pull(seeds)
    except TypeError as error:
        if not re.search("same dtypes?[:,] got .*float64", str(error)):
            raise
    with enable_x64(True):
        return pull(seeds)


@contextlib.contextmanager
def _naming_gaps() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        if gap := _NO_RULE.search(str(error)):
            raise missing_derivative("JAX", gap[1]) from error
        raise
    except ValueError as error:
        if "Reverse-mode differentiation does not work for lax.while_loop" not in str(error):
            raise
        raise _WhileLoopError.of(
            "derivative",
            "On JAX, multigrad's transforms can't go through Keras's `while_loop`, in forward mode either. "
            "Use `multigrad.while_loop`, `multigrad.implicit`, or an op with rules of your own.",
        ) from error


class _WhileLoopError(Unsupported, ValueError):
    """A refusal that is also what JAX raised."""


def _is_staged_float(x: Tensor) -> bool:
    staged = isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None
    return staged and jax.dtypes.issubdtype(x.dtype, jax.numpy.inexact)


def _is_linearized(x: Tensor) -> bool:
    """Whether the innermost transform is reverse mode.

    Such a value needs no guard against forward mode yet: JAX will call `_forward`, which guards the
    value inside it. Skipping the guard here only saves time.
    """
    return type(x).__name__ == "LinearizeTracer"


def _as_cotangent(y: Tensor, dy: Tensor | None) -> Any:
    if dy is None or not jax.dtypes.issubdtype(y.dtype, jax.numpy.inexact):
        return ad.Zero(jax.typeof(y).to_tangent_aval())
    return dy


def _is_computed_from(tangent: Any, sources: Sequence[Any]) -> bool:
    """Whether a tangent depends on the sources, by the equations that JAX has staged for it."""
    wanted, pending, seen = set(map(id, sources)), [tangent], set()
    while pending:
        if id(each := pending.pop()) in wanted:
            return True
        if (equation := getattr(each, "parent", None)) is not None and id(equation) not in seen:
            seen.add(id(equation))
            pending += equation.in_tracers
    return False
