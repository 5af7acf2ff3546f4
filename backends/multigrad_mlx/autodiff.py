"""Differentiates by `mx.vjp`, and maps by `mx.vmap`."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from keras_mlx.src.ops.core import _unstack_leading
from multigrad.extend import (
    Plugin,
    Pullback,
    Rerun,
    Scope,
    Seeds,
    Tensor,
    missing_derivative,
    other_run,
)

from multigrad_mlx import programs, rules
from multigrad_mlx.hooks import CUSTOM_GRADIENTS
from multigrad_mlx.retention import before_derivative, note_reads, retaining
from multigrad_mlx.traces import (
    has_values,
    in_transform,
    is_for_lack_of_values,
    needs_values,
    tracing,
)

Function = Callable[..., list[Tensor]]
_NO_RULE = re.compile(r"\[Primitive::vjp\] Not implemented for (\w+)")


class MlxAutodiff(Plugin):
    differentiates_complex = True
    custom_vjp = staticmethod(rules.custom_vjp)
    depends_on = staticmethod(programs.depends_on)
    record = staticmethod(programs.record)

    def vjp_once(
        self, function: Function, primals: Sequence[Tensor], seeds: Seeds
    ) -> tuple[list[Tensor], Pullback]:
        scope = Scope(is_differentiated=True)
        results, gradients = _pulled(functools.partial(scope.run, function), primals, seeds)
        note_reads(scope.reads.values())
        scope.pass_all_on()
        return results, lambda _: gradients

    def vjp(self, function: Function, primals: Sequence[Tensor]) -> tuple[list[Tensor], Pullback]:
        """MLX has no pullback that outlives its function, so each pull runs that again."""
        rerun, primals = Rerun(function), list(map(mx.array, primals))
        results, _ = _pulled(rerun.first, primals, lambda results: [None] * len(results))
        note_reads(variable for variable, _ in rerun.values)
        unchecked = [list(map(mx.array, results))]

        def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            def seeds(again: list[Tensor]) -> Sequence[Tensor | None]:
                if unchecked:
                    _require_same(unchecked.pop(), again, cotangents)
                return cotangents

            return _pulled(rerun.again, primals, seeds)[1]

        return results, pullback

    def vmap(
        self, function: Function, inputs: Sequence[Tensor], at_once: int | None = None
    ) -> Sequence[Tensor]:
        if at_once is not None and at_once < len(inputs[0]):
            return self._in_groups(function, inputs, at_once)
        # Only a derivative from outside would miss the backwards that the map drops.
        guard = CUSTOM_GRADIENTS.by(_ask_for_loop) if in_transform() else contextlib.nullcontext()
        try:
            with tracing("map"), guard:
                return mx.vmap(lambda rows: retaining(lambda: list(function(*rows))))(list(inputs))
        except Exception as error:
            if not (is_for_lack_of_values(error) or "vmap]" in str(error)):
                raise
        return super().vmap(function, inputs)

    def _in_groups(self, function: Function, inputs: Sequence[Tensor], size: int) -> list[Tensor]:
        groups: list[Sequence[Tensor]] = []
        for start in range(0, len(inputs[0]), size):
            rows = [x[start : start + size] for x in inputs]
            # Or else MLX would compute them all side by side.
            groups.append(self.vmap(function, mx.depends(rows, groups[-1]) if groups else rows))
        return [mx.concatenate(parts) for parts in zip(*groups, strict=True)]


def _pulled(
    function: Function, primals: Sequence[Tensor], seeds: Seeds
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the gradients for the cotangents `seeds(results)`.

    `mx.vjp` wants those before the function has run, so the backward of a last step hands them out.
    """
    results: list[Tensor] = []

    def seeded(*args: Tensor) -> Tensor:
        results.extend(function(*map(mx.array, args)))
        pairs = zip(results, seeds(results), strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and rules.is_inexact(y)]
        cotangents = [mx.array(dy, y.dtype) for y, dy in used]
        return rules.custom(lambda _: mx.array(0.0), lambda *_: cotangents)([y for y, _ in used])

    before_derivative(primals)
    try:
        _, gradients = retaining(lambda: mx.vjp(seeded, list(primals), [mx.array(1.0)]))
    except ValueError as error:
        if gap := _NO_RULE.search(str(error)):
            raise missing_derivative("MLX", f"`{gap[1]}`") from error
        raise
    return results, gradients


def _require_same(first: list[Tensor], again: list[Tensor], cotangents: Sequence[Any]) -> None:
    same = mx.array([x.shape for x in first] == [x.shape for x in again])
    for old, new, dy in zip(first, again, cotangents, strict=True) if same else ():
        if dy is not None and old.size:  # A GPU may add in another order.
            allowed = 1e-3 * mx.max(mx.abs(old))
            same &= ~mx.any(mx.abs(new - old) > allowed)
    if has_values(same) and not same:
        raise other_run("gave another result")


def _ask_for_loop(proceed: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    if function is _unstack_leading:  # Keras's, whose backward is its true one.
        return proceed(function, *args, **kwargs)
    raise needs_values("A custom gradient must be kept")
