"""`optimizer.minimize`: one update, from a function that computes the loss."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers import LossScaleOptimizer, Optimizer
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import lower_loss_scale, weights_of
from multigrad.engine.host_calls import waiting_as
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Caller, Tensor
from multigrad.engine.shards import shard_of_step
from multigrad.engine.tensors import dtype_of, is_float, is_tensor
from multigrad.optimizers.batch_loss import BatchLoss, present_value
from multigrad.optimizers.looks import looks_again
from multigrad.optimizers.weights import other_weights_error
from multigrad.transforms.arguments import differentiated_part
from multigrad.transforms.gradients import grad
from multigrad.transforms.weights import leaves_of
from multigrad.variables.compiled_code import made_outside
from multigrad.variables.models import build_on_weights, unwrapped
from multigrad.variables.scope import current_value

WithAux = Callable[[], tuple[Tensor, Any]]


def minimize(
    optimizer: Optimizer, loss_function: Callable[[], Any], weights: Any, *, has_aux: bool = False
) -> Any:
    """Takes one step down `loss_function()`, and returns what that gave before the step.

    It scales the loss if the optimizer has a loss scale. However often the optimizer evaluates the
    function, its assignments happen once, and its draws are the same each time.

    Args:
        loss_function: Takes no arguments, reads the weights, and returns a scalar.
        weights: A list of variables, or a layer, which means its trainable weights.
        has_aux: If true, the function returns `(loss, aux)`.
    """
    if not callable(loss_function):
        raise TypeError(
            f"`loss_function` must be a function that computes the loss, not {loss_function!r:.60}. "
            "Write `optimizer.minimize(lambda: loss_of(batch), weights)`."
        )

    def with_aux() -> tuple[Tensor, Any]:
        result = loss_function()
        return _scalar(differentiated_part(result, has_aux)), result[1] if has_aux else None

    if not all(
        isinstance(each, keras.Variable | keras.Layer) for each in nests.flatten(weights)[0]
    ):
        raise TypeError(
            f"`weights` must be a list of variables, or a layer, not {nests.outline_of(weights):.80}. "
            "Pass `model.trainable_weights`."
        )
    variables = list({id(each): each for each in leaves_of(weights)[0]}.values())
    loss, aux = run_as_written(descend, optimizer, with_aux, variables)
    return (loss, aux) if has_aux else loss


def _scalar(loss: Any) -> Tensor:
    if not is_tensor(loss) or len(loss.shape) or not is_float(dtype_of(loss)):
        raise ValueError(
            f"`minimize` needs a float scalar as the loss, and got {nests.outline_of(loss):.80}. Take "
            "its mean. To return more than the loss, pass `has_aux=True`."
        )
    return loss


def descend(
    optimizer: Optimizer, function: WithAux, weights: list[keras.Variable], is_watched: bool = True
) -> tuple[Tensor, Any]:
    """`minimize`, for arguments that have been checked. `is_watched` is as for `linearize`."""
    if looks_again(optimizer):
        return plugin().compile(_step_with_looks, "eager")(optimizer, function, weights, is_watched)
    return plugin().compile(_plain_step, "eager")(optimizer, function, weights)


def _plain_step(
    optimizer: Optimizer, function: WithAux, weights: list[keras.Variable]
) -> tuple[Tensor, Any]:
    def scaled_loss() -> tuple[Tensor, tuple[Tensor, Any]]:
        loss, aux = function()
        return optimizer.scale_loss(loss), (loss, aux)

    gradient, result = grad(scaled_loss, has_aux=True, wrt=weights)()
    optimizer.apply(gradient, weights)
    return result


def _step_with_looks(
    optimizer: Optimizer, function: WithAux, weights: list[keras.Variable], is_watched: bool
) -> tuple[Tensor, Any]:
    inner = unwrapped(optimizer)
    is_dynamic = isinstance(optimizer, LossScaleOptimizer)
    if plugin().replicas.splits_batch():
        _check_replicas(inner._label, is_dynamic)
    if not optimizer.built:
        made_outside(build_on_weights, optimizer, weights)
    weights = _in_order_of(inner, weights)
    scale = optimizer.scale_loss(1.0) if is_dynamic else optimizer.loss_scale_factor

    def update(loss: Tensor, gradient: list[Tensor]) -> None:
        inner.scale_loss(loss)  # That is how a step which names `loss` gets it.
        if is_dynamic:
            _apply_unless_overflowing(optimizer, gradient, weights)
        else:
            optimizer.apply(gradient, weights)

    batch_loss = BatchLoss(inner._label, function, weights, scale)
    return waiting_as(Caller(trained=set(map(id, weights))), batch_loss.descend, update, is_watched)


def _check_replicas(label: str, has_dynamic_scale: bool) -> None:
    if shard_of_step() is None:
        raise Unsupported.of(
            "replicas",
            f"{label} would minimize the loss of one replica's rows. Keep Keras's own `train_step`, or "
            "call `minimize` in a step of a `multigrad.Model`.",
        )
    if has_dynamic_scale:
        raise Unsupported.of(
            "replicas",
            f"{label} evaluates the loss again, which on several replicas can't be done inside a "
            "`LossScaleOptimizer`. Use 'mixed_bfloat16', or compile with `auto_scale_loss=False` and "
            "set `loss_scale_factor`.",
        )


def _in_order_of(optimizer: Any, weights: Sequence[keras.Variable]) -> list[keras.Variable]:
    known = list(weights_of(optimizer))
    if set(map(id, known)) != set(map(id, weights)):
        raise other_weights_error(optimizer._label, len(known), len(weights))
    return known


def _apply_unless_overflowing(
    optimizer: LossScaleOptimizer, gradient: list[Tensor], weights: list[keras.Variable]
) -> None:
    """Keras skips a step whose gradient overflows, and lowers the scale. A look may overflow alone."""
    variables = [*weights, *optimizer.variables]
    before = list(map(present_value, variables))
    optimizer.apply(gradient, weights)
    overflows = [
        ops.any(ops.logical_and(ops.isfinite(old), ops.logical_not(ops.isfinite(new))))
        for old, new, variable in zip(before, map(current_value, variables), variables, strict=True)
        if is_float(variable.dtype)
    ]

    def skip() -> None:
        plugin().assign(variables, before)
        lower_loss_scale(optimizer)

    ops.cond(functools.reduce(ops.logical_or, overflows), skip, lambda: None)
