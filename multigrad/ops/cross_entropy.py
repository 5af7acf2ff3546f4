"""An output projection and its softmax loss, a few classes at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.core.declaration import save
from multigrad.core.op import op
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.rules import first_order_only
from multigrad.engine.tensors import may_equal
from multigrad.ops.common import (
    constant,
    in_own_dtypes,
    require,
    require_count,
    require_floats,
    widened,
)

_NAME = "linear_cross_entropy"
_USUAL_CHUNK = 512
_USUAL_LOGITS = 2**20  # A chunk with fewer spends its time on starting operations.
_FEW_ROWS = 256  # Up to here, cutting the kernel apart costs more than the logits do.
_NO_SECOND_DERIVATIVE = (
    f"Op 'multigrad.{_NAME}' has no second derivative. For that, compute the logits in full."
)


@op(name=f"multigrad.{_NAME}", linear=True)
@in_own_dtypes
def linear_cross_entropy(
    hidden: Tensor,
    kernel: Tensor,
    labels: Tensor,
    *,
    chunk_size: int = _USUAL_CHUNK,
    ignore_class: int | None = None,
) -> Tensor:
    """The cross-entropy of the logits z = hidden·kernel, without the memory for all of them.

        loss = log Σ exp(z) − z[label],   dz = dy·(softmax(z) − onehot(label))

    The backward computes each chunk of z again, like the cut cross-entropy of Wijmans et al. (2024).
    A second derivative is refused, since it would hold all the logits.

    Args:
        hidden: Shaped (..., width).
        kernel: Shaped (width, classes).
        labels: Class numbers shaped (...), like the result. One out of range gives NaN for its row,
            because compiled code can't raise an error on every engine.
        chunk_size: How many classes to handle at once. The default widens for speed where logits
            are few: to all classes for up to 256 rows, and to 2**20 logits beyond that. Any other
            value is used as given.
        ignore_class: A label whose rows get no loss and no gradient, such as padding.

    Examples:
        >>> loss = mg.ops.linear_cross_entropy(ops.ones((1, 3)), ops.zeros((3, 2)), np.int32([1]))
        >>> round(float(loss[0]), 4)
        0.6931
    """
    _check(hidden, kernel, labels, chunk_size, ignore_class)
    rows, kernel = _as_rows(hidden, kernel)
    classes, ignored, valid = _sort_labels(labels, kernel, ignore_class)
    rows = ops.where(ignored[:, None], ops.zeros_like(rows), rows)  # Padding may hold NaN.

    def add_chunk(start: Any, columns: Tensor, carry: Any) -> Any:
        top, total, labelled = carry
        logits = rows @ columns
        new_top = ops.stop_gradient(ops.maximum(top, _row_maxima(logits)))
        # A product of its own would round the label's logit differently, and allow a negative loss.
        places, is_here = _places(classes, start, columns)
        here = ops.take_along_axis(logits, places[:, None], axis=1)[:, 0]
        powers = ops.exp(logits - new_top[:, None])
        total = total * ops.exp(top - new_top) + ops.sum(powers, 1)
        carry = new_top, total, ops.where(is_here, here, labelled)
        return carry, powers if _has_few(rows, chunk_size) is True else None

    zeros = ops.zeros_like(rows[:, 0])
    # From -inf, a first chunk of classes that are ruled out would give NaN.
    empty = zeros + constant(np.finfo(ops.dtype(rows)).min, rows), zeros, zeros
    (top, total, labelled), powers = _over_chunks(add_chunk, empty, rows, kernel, chunk_size)
    loss = top - labelled + ops.log(total)
    loss = ops.where(ignored, zeros, ops.where(valid, loss, zeros + math.nan))
    loss = ops.reshape(loss, ops.shape(labels))
    return save(loss, top=top, total=total, labelled=labelled, powers=powers)


@linear_cross_entropy.backward
@in_own_dtypes
def _(
    dy: Tensor,
    hidden: Tensor,
    kernel: Tensor,
    labels: Tensor,
    top: Tensor,
    total: Tensor,
    labelled: Tensor,
    powers: Tensor | None,
    chunk_size: int,
    ignore_class: int | None,
) -> Any:
    rows, kernel = _as_rows(hidden, kernel)
    classes, ignored, valid = _sort_labels(labels, kernel, ignore_class)
    rows = ops.where(ignored[:, None], ops.zeros_like(rows), rows)  # Padding may hold NaN.
    dy = ops.reshape(dy, (-1,))
    dy = ops.where(ignored, ops.zeros_like(dy), ops.where(valid, dy, dy + math.nan))[:, None]
    dy = dy / total[:, None]  # Once here, and not for every logit.
    weighted = ops.transpose(rows * dy)
    row_numbers = ops.cumsum(ops.ones_like(classes)) - 1  # jax2onnx can't stack an `arange`.
    # From the forward's own logit: one rounded differently would not cancel for a certain prediction.
    at_label = ops.exp(labelled - top) - total

    def add_chunk(start: Any, columns: Tensor, d_rows: Tensor) -> Any:
        error = ops.exp(rows @ columns - top[:, None]) if powers is None else powers
        places, is_here = _places(classes, start, columns)
        here = ops.take_along_axis(error, places[:, None], axis=1)[:, 0]
        cells = ops.stack([row_numbers, places], axis=1)
        if error.shape[0] != 0:  # MLX fails to scatter nothing.
            error = ops.scatter_update(error, cells, ops.where(is_here, at_label, here))
        return d_rows + error @ ops.transpose(columns), weighted @ error

    d_rows, d_kernel = _over_chunks(add_chunk, ops.zeros_like(rows), rows, kernel, chunk_size)
    gradients = ops.reshape(d_rows * dy, ops.shape(hidden)), d_kernel
    return *_final(gradients), None


@linear_cross_entropy.jvp
@in_own_dtypes
def _(
    dx: Any,
    hidden: Tensor,
    kernel: Tensor,
    labels: Tensor,
    top: Tensor,
    total: Tensor,
    chunk_size: int,
    ignore_class: int | None,
) -> Tensor:
    """dloss = Σ (softmax(z) − onehot(label))·dz, with dz = dhidden·kernel + hidden·dkernel."""
    (rows, kernel), (d_rows, d_kernel) = _as_rows(hidden, kernel), _as_rows(dx[0], dx[1])
    classes, ignored, valid = _sort_labels(labels, kernel, ignore_class)

    def add_chunk(start: Any, columns: Tensor, tangent: Tensor) -> Any:
        d_logits = d_rows @ columns + rows @ ops.slice(d_kernel, (0, start), columns.shape)
        numbers = start + ops.arange(0, columns.shape[1], dtype="int32")
        is_label = ops.equal(classes[:, None], numbers)
        error = ops.exp(rows @ columns - top[:, None]) / total[:, None]
        return tangent + ops.sum((error - ops.cast(is_label, error.dtype)) * d_logits, axis=1), None

    zeros = ops.zeros_like(top)
    tangent, _ = _over_chunks(add_chunk, zeros, rows, kernel, chunk_size)
    tangent = ops.where(ignored, zeros, ops.where(valid, tangent, zeros + math.nan))
    tangent = ops.reshape(tangent, ops.shape(labels))
    return _final([tangent])[0]


def _final(derivatives: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the derivatives, made to refuse a second derivative, which would hold all the logits."""

    def aliases(tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(ops.stop_gradient, tensors))  # An input returned as it is would be copied.

    return first_order_only(f"multigrad.{_NAME}", _NO_SECOND_DERIVATIVE, aliases, derivatives)


def _over_chunks(
    add: Callable[..., Any], carry: Any, rows: Tensor, kernel: Tensor, size: int
) -> tuple[Any, Tensor | None]:
    """Runs `carry, block = add(start, columns, carry)` on chunks of the kernel, and joins the blocks."""
    has_few = _has_few(rows, size)
    if size == _USUAL_CHUNK and has_few is False and isinstance(rows.shape[0], int):
        size = max(size, _USUAL_LOGITS // rows.shape[0])
    at_once = functools.partial(add, 0, kernel, carry)
    in_chunks = functools.partial(plugin().fold_columns, add, carry, kernel, size)
    if has_few is True or kernel.shape[1] <= size:
        return at_once()
    return in_chunks() if has_few is False else ops.cond(has_few, at_once, in_chunks)


def _has_few(rows: Tensor, chunk_size: int) -> Any:
    """Whether there are few enough rows to take all classes at once. A tensor, if only a run can tell."""
    count = ops.shape(rows)[0]
    is_countable = isinstance(count, int) or ops.is_tensor(count)  # In an export, it is a symbol.
    return chunk_size == _USUAL_CHUNK and is_countable and count <= _FEW_ROWS


def _row_maxima(logits: Tensor) -> Tensor:
    """Each row's maximum. For an empty batch, Keras needs an `initial` value."""
    may_be_empty = logits.shape[0] in (None, 0)  # The symbol in an export is never 0.
    return ops.max(logits, axis=1, initial=-math.inf if may_be_empty else None)


def _places(classes: Tensor, start: Any, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The chunk's column nearest to each row's class, and whether it is that class."""
    places = ops.clip(classes - start, 0, columns.shape[1] - 1)
    return places, ops.equal(places + start, classes)


def _as_rows(hidden: Tensor, kernel: Tensor) -> list[Tensor]:
    return widened(ops.reshape(hidden, (-1, kernel.shape[0])), kernel)


def _sort_labels(labels: Tensor, kernel: Tensor, ignore_class: int | None) -> tuple[Tensor, ...]:
    """Returns labels that are safe to index with, which rows are ignored, and which are in range."""
    labels = ops.reshape(labels, (-1,))
    if ops.dtype(labels).endswith(("int8", "int16")):  # `ignore_class` would wrap around.
        labels = ops.cast(labels, "int32")
    classes = ops.clip(ops.cast(labels, "int32"), 0, kernel.shape[1] - 1)
    valid = ops.equal(ops.cast(classes, ops.dtype(labels)), labels)
    ignored = ops.zeros_like(valid) if ignore_class is None else ops.equal(labels, ignore_class)
    return classes, ignored, valid


def _check(
    hidden: Tensor, kernel: Tensor, labels: Tensor, chunk_size: int, ignore_class: Any
) -> None:
    require_floats(_NAME, hidden=hidden, kernel=kernel)
    require_count(_NAME, chunk_size=chunk_size)
    is_class = isinstance(ignore_class, int | np.integer | None) and not isinstance(
        ignore_class, bool
    )
    require(is_class, _NAME, f"needs one integer or None as `ignore_class`, not {ignore_class!r}")
    exact = ops.is_tensor(labels) and ops.dtype(labels) not in ("float16", "bfloat16", "bool")
    require(exact, _NAME, "needs one integer tensor or array as `labels`")
    shapes = [tuple(x.shape) for x in (hidden, kernel, labels)]
    fits = len(shapes[1]) == 2 and all(shapes[1]) and len(shapes[0]) == len(shapes[2]) + 1
    fits = fits and may_equal(shapes[0], shapes[2] + shapes[1][:1])
    require(fits, _NAME, f"needs the shapes (..., width), (width, classes) and (...), not {shapes}")
