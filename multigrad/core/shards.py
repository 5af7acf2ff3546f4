"""Lets a replica see the whole batch, for what can't be computed from its own rows."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from keras import ops
from multigrad.core import nests
from multigrad.core.contract import Tensor
from multigrad.core.discovery import plugin
from multigrad.core.gradients import may_equal
from multigrad.core.scopes import is_building
from multigrad.core.tensors import dtype_of, is_float

_is_gathered = contextvars.ContextVar("is_gathered", default=False)


def is_sharded() -> bool:
    """Whether the running code sees only one replica's rows."""
    return plugin().replicas.position()[1] > 1 and not is_building() and not _is_gathered.get()


@contextlib.contextmanager
def whole_batch() -> Iterator[None]:
    """Tells the layers called inside that their inputs have been gathered."""
    token = _is_gathered.set(True)
    try:
        yield
    finally:
        _is_gathered.reset(token)


class Shard:
    """Where this replica's rows, those of `x`, lie in the whole batch."""

    def __init__(self, x: Tensor, owner: str) -> None:
        self.owner, self.known_rows = owner, x.shape[0] if len(x.shape) else None
        if not len(x.shape):
            raise self._no_batch_axis("input", x)
        index, count = plugin().replicas.position()
        self.rows = ops.shape(x)[0]
        own = ops.convert_to_tensor([int(each == index) for each in range(count)], "int32")
        (counts,) = plugin().replicas.sum([own * self.rows])
        self.start, self.total = ops.sum(counts[:index]), ops.sum(counts)

    def gather(self, nest: Any) -> Any:
        """Joins the replicas' rows of each tensor. Scalars are left alone."""
        return nests.map_leaves(self._gather, nest)

    def _gather(self, x: Tensor) -> Tensor:
        if not len(x.shape):
            return x
        if not may_equal([x.shape[0]], [self.known_rows]):
            raise self._no_batch_axis("input", x)
        dtype = dtype_of(x)
        summable = dtype if is_float(dtype) or dtype == "int64" else "int32"
        before, after = (
            ops.zeros((rows, *ops.shape(x)[1:]), summable)
            for rows in (self.start, self.total - self.start - self.rows)
        )
        placed = ops.concatenate([before, ops.cast(x, summable), after])
        return ops.cast(plugin().replicas.sum([placed])[0], dtype)

    def own_rows(self, nest: Any) -> Any:
        """The inverse of `gather`."""
        return nests.map_leaves(self._own_rows, nest)

    def _own_rows(self, x: Tensor) -> Tensor:
        if not len(x.shape):
            return x
        if x.shape[0] is None or self.known_rows is None or not _is_known(self.total):
            message = str(self._no_batch_axis("output", x))
            (x,) = plugin().ensure_shapes([x], [(self.total, *ops.shape(x)[1:])], message)
        elif x.shape[0] != int(self.total):
            raise self._no_batch_axis("output", x)
        return ops.reshape(x[self.start : self.start + self.rows], (self.rows, *ops.shape(x)[1:]))

    def _no_batch_axis(self, role: str, x: Tensor) -> Exception:
        return ValueError(
            f"{self.owner} has an {role} of shape {tuple(x.shape)}, but on several replicas its "
            "first axis must be the batch."
        )


def _is_known(size: Tensor) -> bool:
    with contextlib.suppress(TypeError):
        return int(size) >= 0
    return False
