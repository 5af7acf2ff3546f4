"""Differentiates by `mx.vjp`."""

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
from multigrad_mlx.custom_gradients import checking_transposes
from multigrad_mlx.maps import guarding_maps
from multigrad_mlx.operators import as_on_other_engines
from multigrad_mlx.retention import differentiating, note_reads
from multigrad_mlx.traces import NOTES, has_values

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
        rerun = Rerun(functools.partial(_call, function), NOTES)
        primals = list(map(copy.copy, primals))  # The caller may edit its own in place.
        results, _ = _pulled(rerun.first, primals, lambda results: [None] * len(results))
        note_reads(rerun.variables)
        first = list(map(copy.copy, results))

        def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor]:
            def seeds(again: list[Tensor]) -> Sequence[Tensor | None]:
                _require_same(first, again, cotangents)
                return cotangents

            return _pulled(rerun.again, primals, seeds)[1]

        return results, pullback


def _call(function: Function, *args: Tensor) -> list[Tensor]:
    with (
        checking_transposes(),
        guarding_maps(),
        as_on_other_engines(),
        noting(is_recording=False),
    ):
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

    def derive() -> list[Sequence[Tensor]]:
        _, gradients = mx.vjp(seeded, list(primals), [mx.array(1.0)])
        return [results, gradients]

    try:
        found, gradients = differentiating(derive, primals)
    except (ValueError, RuntimeError) as error:
        if gap := _NO_RULE.search(str(error)):
            raise missing_derivative("MLX", f"`{gap[1] or gap[2]}`") from error
        raise
    return list(found), list(gradients)


def _require_same(first: list[Tensor], again: list[Tensor], cotangents: Sequence[Any]) -> None:
    same = mx.array([x.shape for x in first] == [x.shape for x in again])
    for old, new, dy in zip(first, again, cotangents, strict=True) if same else ():
        if dy is not None and old.size and rules.is_inexact(old):
            same &= ~mx.any(mx.abs(new - old) > _rounding_of(old))
    if has_values(same) and not same:
        raise other_run("gave another result")


def _rounding_of(x: Tensor) -> Tensor | float:
    """Returns how far two runs may differ. A GPU may add in another order each time."""
    if mx.default_device() == mx.cpu:
        return 0.0
    sizes = mx.nan_to_num(mx.abs(x), posinf=0.0)
    return 16 * mx.finfo(sizes.dtype).eps * mx.max(sizes)
