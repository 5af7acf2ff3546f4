"""Differentiates by `mx.vjp`, and maps by `mx.vmap`."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from multigrad.extend import (
    Plugin,
    Pullback,
    Rerun,
    Scope,
    Seeds,
    Tensor,
    missing_derivative,
    mode,
    noting,
    other_run,
)

from multigrad_mlx import checkpoints, graphs, programs, rules
from multigrad_mlx.custom_gradients import checking_transposes, keeping_backwards
from multigrad_mlx.operators import as_on_other_engines
from multigrad_mlx.retention import TRACE_NOTES, before_derivative, note_reads, retaining
from multigrad_mlx.traces import (
    has_values,
    is_for_lack_of_values,
    tracing,
)

Function = Callable[..., list[Tensor]]
_NO_RULE = re.compile(r"(?:vjp\] Not|VJP not) implemented for (\w+)|\[(\w+)\] Cannot calculate VJP")


class MlxAutodiff(Plugin):
    differentiates_complex = True
    custom_vjp = staticmethod(rules.custom_vjp)
    depends_on = staticmethod(graphs.depends_on)
    checkpoint = staticmethod(checkpoints.checkpoint)
    record = staticmethod(programs.record)

    def vjp_once(
        self, function: Function, primals: Sequence[Tensor], seeds: Seeds
    ) -> tuple[list[Tensor], Pullback]:
        scope = Scope(is_differentiated=True)
        results, gradients = _pulled(functools.partial(scope.run, _call, function), primals, seeds)
        note_reads(scope.reads.values())
        scope.pass_all_on()
        return results, lambda _: gradients

    def vjp(self, function: Function, primals: Sequence[Tensor]) -> tuple[list[Tensor], Pullback]:
        """MLX has no pullback that outlives its function, so each pull runs that again."""
        rerun = Rerun(functools.partial(_call, function), TRACE_NOTES)
        primals = list(map(copy.copy, primals))  # The caller may edit its own in place.
        results, _ = _pulled(rerun.first, primals, lambda results: [None] * len(results))
        note_reads(rerun.variables)
        unchecked = [list(map(copy.copy, results))]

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
        placeholders: list[Tensor] = []

        def on_rows(rows: list[Tensor]) -> list[Tensor]:
            placeholders.extend(map(copy.copy, rows))
            return retaining(lambda: list(function(*rows)))

        try:
            with keeping_backwards(), tracing("map"), noting(rows=placeholders):
                return mx.vmap(on_rows)(list(inputs))
        except Exception as error:
            if not (is_for_lack_of_values(error) or "vmap]" in str(error)):
                raise
        return super().vmap(function, inputs)

    def _in_groups(self, function: Function, inputs: Sequence[Tensor], size: int) -> list[Tensor]:
        groups: list[Sequence[Tensor]] = []
        for start in range(0, len(inputs[0]), size):
            rows = [x[start : start + size] for x in inputs]
            # Or else MLX would compute them all side by side.
            groups.append(
                self.vmap(function, rules.computed_after(rows, groups[-1]) if groups else rows)
            )
        return [mx.concatenate(parts) for parts in zip(*groups, strict=True)]


def _call(function: Function, *args: Tensor) -> list[Tensor]:
    with checking_transposes(), as_on_other_engines(), noting(is_recording=False):
        return function(*args)


def _pulled(
    function: Function, primals: Sequence[Tensor], seeds: Seeds
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the gradients for the cotangents `seeds(results)`.

    `mx.vjp` wants those before the function has run, so the backward of a last step hands them out.
    """
    results: list[Tensor] = []

    def seeded(*args: Tensor) -> Tensor:
        with noting(primals=(*mode().notes.get("primals", ()), *args)):
            results.extend(function(*map(copy.copy, args)))
        pairs = zip(results, seeds(results), strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and rules.is_inexact(y)]
        cotangents = [mx.asarray(dy, y.dtype) for y, dy in used]
        return rules.custom(lambda _: mx.array(0.0), lambda *_: cotangents)([y for y, _ in used])

    before_derivative(primals)
    try:
        _, gradients = retaining(lambda: mx.vjp(seeded, list(primals), [mx.array(1.0)]))
    except (ValueError, RuntimeError) as error:
        if gap := _NO_RULE.search(str(error)):
            raise missing_derivative("MLX", f"`{gap[1] or gap[2]}`") from error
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
