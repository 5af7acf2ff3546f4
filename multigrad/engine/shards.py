"""Lets a replica see the whole batch, for what can't be computed from its own rows.

A gather is built from the plugin's sum over replicas. JAX needs neither, since a step sees the whole batch.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import outermost_inputs
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import Block, changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, is_float


def can_gather_rows() -> bool:
    """Whether the running code sees only one replica's rows, and can gather the others."""
    has_others = plugin().replicas.position()[1] > 1
    return has_others and not is_building() and not mode().sees_all_rows


def sees_only_some_rows() -> bool:
    """Whether the running code sees only one replica's rows, even where it can't gather, as in a loss."""
    sees_all = mode().sees_all_rows
    is_split = plugin().replicas.splits_batch() if sees_all is None else not sees_all
    return is_split and not is_building()


def whole_batch() -> Block:
    """Tells the layers called inside that their inputs have been gathered."""
    return changed(sees_all_rows=True)


@contextlib.contextmanager
def as_on_one_device() -> Iterator[None]:
    """Hides the other replicas from Keras, which would divide parts of a loss among them."""
    sees_all = False if sees_only_some_rows() else mode().sees_all_rows
    with changed(sees_all_rows=sees_all), plugin().replicas.alone():
        yield


class Shard:
    """Where this replica's rows, those of `x`, lie in the whole batch."""

    def __init__(self, x: Tensor, owner: str) -> None:
        self.owner = owner
        if not len(x.shape):
            raise self._no_batch_axis("input", x)
        index, count = plugin().replicas.position()
        self.rows = ops.shape(x)[0]
        own = ops.convert_to_tensor([int(each == index) for each in range(count)], "int32")
        (counts,) = plugin().replicas.sum([own * self.rows])
        self.start, self.total = ops.sum(counts[:index]), ops.sum(counts)

    def gather(self, nest: Any) -> Any:
        """Joins the replicas' rows of each tensor. Scalars are left alone."""
        return self._map_rows(self._gather, nest, self.rows, "input")

    def _gather(self, x: Tensor) -> Tensor:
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
        return self._map_rows(self._own_rows, nest, self.total, "output")

    def _own_rows(self, x: Tensor) -> Tensor:
        return ops.reshape(x[self.start : self.start + self.rows], (self.rows, *ops.shape(x)[1:]))

    def _map_rows(self, move: Callable[[Tensor], Tensor], nest: Any, rows: Any, role: str) -> Any:
        return nests.map_leaves(
            lambda x: move(self._with_rows(x, rows, role)) if len(x.shape) else x, nest
        )

    def _with_rows(self, x: Tensor, rows: Any, role: str) -> Tensor:
        if x.shape[0] is None or not _is_known(rows):
            message = str(self._no_batch_axis(role, x))
            return plugin().ensure_shapes([x], [(rows, *ops.shape(x)[1:])], message)[0]
        if x.shape[0] != int(rows):
            raise self._no_batch_axis(role, x)
        return x

    def _no_batch_axis(self, role: str, x: Tensor) -> Exception:
        return RefusedValue.of(
            "replicas",
            f"{self.owner} has an {role} of shape {tuple(x.shape)}, but on several replicas its "
            "first axis must be the batch.",
        )


def shard_of_step() -> Shard | None:
    """This replica's rows, inside a model's own step on several replicas."""
    shard = mode().shard
    return shard if shard is not None and can_gather_rows() else None


def shard_of_call() -> Shard | None:
    """Returns `shard_of_step()`, or else this replica's rows of the outermost layer's input."""
    if mode().shard is not None or not can_gather_rows():
        return shard_of_step()
    batches = (x for x in nests.flatten(outermost_inputs())[0] if len(getattr(x, "shape", ())))
    return next((Shard(x, "A model that draws") for x in batches), None)


def all_have_rows(nest: Any) -> bool:
    """Whether each tensor is a scalar or as long as the first.

    Ask while a model is being built: then no other axis has the batch's size by chance.
    """
    lengths = [x.shape[0] for x in nests.flatten(nest)[0] if len(x.shape)]
    return all(length is None or length == lengths[0] for length in lengths)


def _is_known(size: Tensor) -> bool:
    with contextlib.suppress(TypeError):
        return int(size) >= 0
    return False
