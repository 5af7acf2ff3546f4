"""Refuses a loss that is a sum over rows, in an own step on replicas.

`wrt=` averages the replicas' losses, which is right only for a mean. No one batch tells the two apart,
so the first step runs again on made-up rows, and on two and three copies of them. A mean stays as it is,
with batch normalization too. A sum grows by the same amount with each copy.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import DRAWS, OWN_DRAWS, UPDATES, Handler, with_handlers
from multigrad.base.mode import changed
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_float
from multigrad.layers.resets import reset_states
from multigrad.variables.functional import probe

_ROWS, _UNKNOWN_SIZE = 2, 8


def refuse_summed_loss(
    model: keras.Model, step: Callable[[Any], Any], data: Any, label: str
) -> None:
    def afresh(rows: Any) -> None:
        reset_states(model)  # Each row has a state of its own, which its copies would lack.
        step(rows)

    draws: dict[int, Any] = {}
    runs = [probe(_losses, afresh, data, copies, draws) for copies in (1, 2, 3)]
    for once, twice, thrice in zip(*runs, strict=False):
        growth = twice - once
        if abs(growth) > 0.001 * abs(once) and abs(thrice - twice - growth) < 0.05 * abs(growth):
            raise RefusedValue.of(
                "replicas",
                f"{label} differentiates a sum over rows, but on several replicas `wrt=` needs a mean "
                'over rows. Use `ops.mean`, or a Keras loss without `reduction="sum"`, and multiply '
                "by the size of the whole batch if you want the same scale.",
            )


def _losses(
    step: Callable[[Any], Any], data: Any, copies: int, draws: dict[int, Any]
) -> list[float]:
    """Runs the step on copies of made-up rows, and returns the losses that it differentiates.

    If the step fails on those rows, only the losses before the failure are returned.
    """
    losses: list[Tensor] = []
    random, repeat = np.random.default_rng(0), _repeating(draws, copies)
    repeated = dict.fromkeys([*DRAWS.values(), OWN_DRAWS], repeat)
    handlers = with_handlers({**repeated, UPDATES: lambda *_, **__: None})
    with changed(losses=losses, handlers=handlers), contextlib.suppress(Exception):
        step(nests.map_leaves(lambda x: _tiled(_made_up(x, random), copies), data))
    return [float(ops.convert_to_numpy(each).sum()) for each in losses]


def _made_up(x: Tensor, random: np.random.Generator) -> Tensor:
    """Makes rows like those of `x`, with values that suit a probability, a logarithm, a class or a mask."""
    shape = [_ROWS, *(_UNKNOWN_SIZE if size is None else size for size in x.shape[1:])]
    values = random.uniform(0.1, 0.9, shape) if is_float(dtype_of(x)) else np.ones(shape)
    return cast(values, dtype_of(x))


def _repeating(draws: dict[int, Any], copies: int) -> Handler:
    """Gives each copy of the rows the numbers that the first run drew."""
    turns = itertools.count()

    def repeat(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        new, structure = nests.flatten(proceed(*args, **kwargs))
        first = draws.setdefault(next(turns), new)
        pairs = zip(first, new, strict=True)
        tiled = [old if old.shape == x.shape else _tiled(old, copies) for old, x in pairs]
        return nests.unflatten(structure, tiled)

    return repeat


def _tiled(x: Tensor, copies: int) -> Tensor:
    return ops.concatenate([x] * copies)
