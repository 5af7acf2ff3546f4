"""With one state per row, a batch uses and advances the first rows of the whole state.

The batch's length may be a number, unknown until a graph runs (`None`), or a symbol of an export.
"""

import operator
from collections.abc import Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import is_building
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor


def first_rows(whole: Sequence[Tensor], streams: int, x: Tensor, owner: str) -> list[Tensor]:
    """As many rows of each leaf as `x` has."""
    if not len(x.shape):
        raise ValueError(f"{owner} has `streams`, so its input needs a batch axis.")
    known, rows = x.shape[0], ops.shape(x)[0]
    if is_building():  # The batch may be a stand-in of any size.
        return [ops.broadcast_to(leaf[:1], (rows, *leaf.shape[1:])) for leaf in whole]
    if isinstance(known, int) and known <= streams:
        return [leaf if known == streams else leaf[:known] for leaf in whole]

    batch = f"a batch of shape {tuple(x.shape)}" if isinstance(known, int) else "a longer batch"
    message = (
        f"{owner} has `streams={streams}` and state of shape "
        f"{', '.join(str(tuple(leaf.shape)) for leaf in whole)}, but got {batch}. Use a "
        f"`batch_size` of at most {streams}, or raise `streams`."
    )
    if isinstance(known, int):
        raise ValueError(message)
    if known is None:
        shapes = [(rows, *leaf.shape[1:]) for leaf in whole]
        return plugin().ensure_shapes([leaf[:rows] for leaf in whole], shapes, message)
    plugin().ensure_shapes([x], [(streams, *ops.shape(x)[1:])], message, operator.le)
    return [ops.take(leaf, _positions(known), axis=0) for leaf in whole]


def over_first_rows(rows: Tensor, whole: Tensor) -> Tensor:
    """Returns `whole` with its first rows replaced by `rows`."""
    known = rows.shape[0]
    if not isinstance(known, int | None):
        return ops.scatter_update(whole, _positions(known)[:, None], rows)
    if known == whole.shape[0]:
        return rows
    return ops.reshape(ops.concatenate([rows, whole[ops.shape(rows)[0] :]]), tuple(whole.shape))


def refuse_batch_in_state(
    outputs: Any, state: list[Tensor], inputs: Any, message: str
) -> list[Tensor]:
    """Refuses a batch of one row that has broadcast against a state with rows, in a layer without `streams`.

    Returns `state`, which carries the check if that must wait until a graph runs.
    """
    x = nests.flatten(inputs)[0][0]
    shapes = [tuple(leaf.shape) for leaf in state if len(leaf.shape) == len(x.shape) > 0]
    for y in nests.flatten(outputs)[0]:
        if is_building() or tuple(y.shape) not in shapes or y.shape[0] == 1:
            continue
        if x.shape[0] is None:
            rows, *rest = ops.shape(x)
            wanted = [(ops.maximum(rows, 2), *rest), *map(ops.shape, state)]
            return plugin().ensure_shapes([x, *state], wanted, message)[1:]
        if x.shape[0] == 1:
            raise ValueError(message)
    return state


def _positions(symbol: object) -> Tensor:
    """Returns 0, 1, … up to a symbolic length, whose value `arange` would need."""
    return ops.cumsum(ops.ones((symbol,), "int32")) - 1
