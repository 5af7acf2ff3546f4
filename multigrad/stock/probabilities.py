"""Repairs of cross-entropy, attention and CTC decoding.

A probability that a sigmoid or a softmax has rounded to 0 or 1 has lost its logit. So each result of those
two remembers its argument, and a cross-entropy of the same kind works from that.
"""

import math
import weakref
from typing import Any

import keras
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of, may_equal
from multigrad.stock.kinks import Proceed, is_float_tensor

# The logits, the axis of a softmax or `None`, and how often they and the result had been edited in place.
_Origin = tuple[Tensor, int | None, int, int]
_origins: dict[int, _Origin] = {}  # By `id`, for tensors that take no attributes.


def _remember(probabilities: Tensor, logits: Tensor, axis: int | None) -> Tensor:
    origin = logits, axis, _edits(logits), _edits(probabilities)
    try:
        probabilities.multigrad_origin = origin
    except AttributeError:
        _origins[id(probabilities)] = origin
        weakref.finalize(probabilities, _origins.pop, id(probabilities), None)
    return probabilities


def _edits(x: Tensor) -> int:
    try:
        return x._version
    except (AttributeError, RuntimeError):  # It keeps no count of its own.
        return plugin().edits_of(x) or 0


def _origin_of(x: Any) -> _Origin | None:
    return getattr(x, "multigrad_origin", None) or _origins.get(id(x))


def _logits_of(probabilities: Tensor, axis: int | None) -> Tensor | None:
    if (origin := _origin_of(probabilities)) is None:
        return None
    axis = axis if axis is None else axis % len(probabilities.shape)
    wanted = axis, _edits(origin[0]), _edits(probabilities)
    return _anonymous(origin[0]) if origin[1:] == wanted else None


def forgetting(proceed: Proceed, *args: Any, **kwargs: Any) -> Tensor:
    """Drops the remembered logits, for a function that some backends skip when it changes nothing."""
    result = proceed(*args, **kwargs)
    return result if _origin_of(result) is None else _anonymous(result)


def _anonymous(x: Any) -> Tensor:
    """Returns the tensor without its logits. TensorFlow's backend would use even the wrong kind."""
    return x * 1 if is_float_tensor(x) else x


def sigmoid(proceed: Proceed, x: Any) -> Tensor:
    return _remember(proceed(x), x, None) if is_float_tensor(x) else proceed(x)


def softmax(proceed: Proceed, x: Any, axis: Any = -1) -> Tensor:
    result = proceed(x, axis=axis)
    is_plain = isinstance(axis, int) and is_float_tensor(x) and len(x.shape)
    return _remember(result, x, axis % len(x.shape)) if is_plain else result


def binary_crossentropy(
    proceed: Proceed, target: Any, output: Any, from_logits: bool = False
) -> Tensor:
    logits = None if from_logits else _logits_of(output, None)
    if logits is not None or from_logits:
        return proceed(target, _anonymous(output) if from_logits else logits, from_logits=True)
    return proceed(target, _clipped(output), from_logits=False)


def categorical_crossentropy(
    proceed: Proceed, target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    output = output if is_float_tensor(output) else ops.convert_to_tensor(output)
    logits = _anonymous(output) if from_logits else _logits_of(output, axis)
    if logits is not None:  # TensorFlow's kernel has the wrong slope unless each target sums to 1.
        logs = ops.log_softmax(logits, axis)
    else:
        logs = ops.log(_clipped(output / ops.sum(output, axis, keepdims=True)))
    target = ops.convert_to_tensor(target)
    if len(target.shape) != len(logs.shape) or not may_equal(target.shape, logs.shape):
        return proceed(target, output, from_logits=from_logits, axis=axis)  # It has the error.
    return -ops.sum(
        ops.multiply(target, ops.where(ops.equal(target, 0) & ops.isinf(logs), 0, logs)), axis
    )


def sparse_categorical_crossentropy(
    proceed: Proceed, target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    output = output if is_float_tensor(output) else ops.convert_to_tensor(output)
    logits = _anonymous(output) if from_logits else _logits_of(output, axis)
    if logits is not None:
        return proceed(target, logits, from_logits=True, axis=axis)
    clipped = _clipped(output / ops.sum(output, axis, keepdims=True))
    loss = proceed(target, ops.log(clipped), from_logits=True, axis=axis)
    return loss - ops.log(ops.sum(clipped, axis))


def _clipped(probabilities: Any) -> Tensor:
    epsilon = keras.config.epsilon()
    return ops.clip(ops.convert_to_tensor(probabilities), epsilon, 1 - epsilon)


def dot_product_attention(
    proceed: Proceed,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """A query that may see no key takes the mean of the values. float64 keeps its digits."""
    query, key, value = map(ops.convert_to_tensor, (query, key, value))
    is_wide = dtype_of(query) == "float64" and len(query.shape) == 4
    if is_causal and (is_wide or mask is not None):
        is_past = ops.arange(ops.shape(query)[1])[:, None] >= ops.arange(ops.shape(key)[1])
        mask, is_causal = is_past if mask is None else ops.logical_and(mask, is_past), False
    if mask is not None:
        mask = ops.cast(ops.convert_to_tensor(mask), "bool")
        mask = mask[(None,) * (4 - len(mask.shape))]
        is_blind = ops.logical_not(ops.any(mask, axis=-1, keepdims=True))
        query, mask = ops.where(ops.swapaxes(is_blind, 1, 2), 0, query), mask | is_blind
        bias = bias if bias is None else ops.where(is_blind, 0, bias)
    if not is_wide:
        return proceed(
            query, key, value, bias=bias, mask=mask, scale=scale, is_causal=is_causal, **options
        )
    key, value = (ops.repeat(x, query.shape[2] // key.shape[2], axis=2) for x in (key, value))
    logits = ops.einsum("btnh,bsnh->bnts", query, key)
    logits = logits * (1 / math.sqrt(query.shape[3]) if scale is None else scale)
    logits = logits if bias is None else ops.add(logits, bias)
    logits = logits if mask is None else ops.where(mask, logits, -math.inf)
    return ops.einsum("bnts,bsnh->btnh", ops.exp(ops.log_softmax(logits)), value)


def ctc_decode(
    proceed: Proceed, inputs: Any, sequence_lengths: Any, strategy: str = "greedy", **options: Any
) -> Any:
    """The greedy score has its true gradient, and that of a beam search has none."""
    inputs = ops.convert_to_tensor(inputs)
    labels, scores = proceed(
        ops.stop_gradient(inputs), sequence_lengths, strategy=strategy, **options
    )
    if strategy == "greedy":
        is_step = ops.arange(ops.shape(inputs)[1]) < ops.expand_dims(sequence_lengths, 1)
        best = ops.where(is_step, ops.max(inputs, axis=-1), 0)
        scores = ops.cast(-ops.sum(best, axis=1, keepdims=True), dtype_of(scores))
    return labels, scores
