"""Turns a model and a `target` into the score that is explained."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_tensor, may_equal, widen_half, with_shape
from multigrad.random.parameters import values_of
from multigrad.variables.scope import Scope
from multigrad.variables.visits import run_rewired
from multigrad.views.activations import HOOKS

Target = int | Any | Callable[[Any], Tensor] | None
_ONE_OUTPUT = "one output is number 0. For evidence against it, pass `lambda y: -y`"
_FUNCTION = "Pass a function of the outputs as `target`, which returns one score for each row."


def outputs_of(model: keras.Layer, logits: bool = False) -> Callable[[Any], Any]:
    """The model as a function in inference mode. Writes are dropped, so that each call starts alike."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"An explanation takes a Keras model first, not {model!r:.60}.")

    def run(x: Any) -> Any:
        return Scope().run(model, x, training=False)

    return functools.partial(_logits, run) if logits else run


def _logits(run: Callable[[Any], Any], x: Any) -> Any:
    """Runs the model, and replaces each output of a softmax or a sigmoid by that function's input."""
    arguments: dict[int, tuple[Tensor, Tensor]] = {}  # Each result is kept, and with it its `id`.

    def note(proceed: Callable[..., Tensor], x: Any, *args: Any, **kwargs: Any) -> Tensor:
        y = proceed(x, *args, **kwargs)
        arguments[id(y)] = y, ops.convert_to_tensor(x)
        return y

    handlers = {HOOKS["softmax"]: note, HOOKS["sigmoid"]: note}
    outputs = run_rewired(functools.partial(run, x), "logits", (), handlers)
    if not any(id(y) in arguments for y in nests.flatten(outputs)[0]):
        raise ValueError(
            "`logits=True` needs an output that comes straight from a softmax or a sigmoid, and the model "
            "has none. If it gives logits, leave that out. Or else explain a model that ends at them."
        )
    return nests.map_leaves(lambda y: arguments[id(y)][1] if id(y) in arguments else y, outputs)


def fixed_target(target: Target, outputs: Any) -> Target:
    """Resolves the default target to the top classes of these outputs, so that it holds for other inputs."""
    return ops.argmax(_by_class(outputs), -1) if target is None else target


def score_of(model: keras.Layer, target: Target, logits: bool) -> Callable[[Any], Tensor]:
    """The function from the inputs to one score for each row."""
    run = outputs_of(model, logits)

    def score(x: Any) -> Tensor:
        outputs = run(x)
        if not callable(target):
            return _of_classes(_by_class(outputs), fixed_target(target, outputs))
        scores, rows = target(outputs), nests.flatten(x)[0][0].shape[0]
        if not is_tensor(scores) or not any(
            may_equal(scores.shape, s) for s in ((rows,), (rows, 1))
        ):
            raise ValueError(
                f"`target` returned {nests.outline_of(scores):.80}. Return one score for each of the "
                f"{rows} rows."
            )
        return scores

    return score


def _by_class(outputs: Any) -> Tensor:
    """The outputs, with a row for each input and a column for each class."""
    leaves = nests.flatten(outputs)[0]
    if len(leaves) != 1 or len(leaves[0].shape) not in (1, 2):
        raise ValueError(
            f"The model's output is {nests.outline_of(outputs):.200}, and not one score for each row and "
            f"class. {_FUNCTION}"
        )
    return leaves[0] if len(leaves[0].shape) == 2 else leaves[0][:, None]


def _of_classes(outputs: Tensor, classes: Any) -> Tensor:
    rows, count = outputs.shape
    known = values_of(classes)
    classes = classes if is_tensor(classes) else known
    if classes is None or "int" not in str(classes.dtype) or len(classes.shape) > 1:
        found = (
            "neither"
            if classes is None
            else f"{ops.dtype(classes)}, of shape {tuple(classes.shape)}"
        )
        raise TypeError(
            f"`target` must be a class or a vector of classes, as integers, or a function. It is {found}."
        )
    if known is not None and not np.all((known >= 0) & (known < count)):
        wrong = known[(known < 0) | (known >= count)].flat[0]
        outputs_are = f"{count} outputs are 0 to {count - 1}" if count > 1 else _ONE_OUTPUT
        raise ValueError(f"`target` has the class {wrong}, but the model's {outputs_are}.")
    if known is not None and not known.ndim:
        return outputs[:, int(known)]
    classes = cast(classes, "int32")
    if len(classes.shape):
        message = f"`target` has {classes.shape[0]} classes for {rows} rows. Give one each, or an integer."
        classes = with_shape(classes, ops.shape(outputs)[:1], message)
    classes = ops.broadcast_to(classes, ops.shape(outputs)[:1])
    if known is not None:
        return ops.take_along_axis(outputs, classes[:, None], 1)
    inside = ops.clip(classes, 0, count - 1)
    scores = widen_half(ops.take_along_axis(outputs, inside[:, None], 1)[:, 0])
    # A traced class out of range can't raise. NaN keeps it from passing for the clipped one.
    return scores * ops.cast(ops.where(ops.equal(inside, classes), 1.0, math.nan), dtype_of(scores))
