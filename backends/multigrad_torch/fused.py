"""Exact higher derivatives of torch's fused normalizations.

Their backwards take the statistics that the forward saved for constants. So torch's third derivative
of layer, batch and instance norm is wrong, and so is its second of `weight_norm`, or of any of them
under `vmap`. Where a backward pass is recorded for a further derivative, the gradients of those nodes
are computed again here, in plain operations. A pass that is not recorded keeps the fused kernels, and
so does the first derivative of a norm, outside `vmap`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from multigrad.extend import Tensor
from torch.autograd.graph import _engine_run_backward

from multigrad_torch.graphs import in_torch_func, nodes_behind

Gradients = Sequence[Tensor | None]
PlainBackward = Callable[..., Gradients]
"""Maps the cotangents of a node's results to the gradients of its first inputs."""


def grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Gradients, create_graph: bool
) -> Sequence[Tensor]:
    """`torch.autograd.grad`, whose results can be differentiated to any order. It keeps the graph."""
    if not (nodes := _fused_nodes(outputs, inputs) if create_graph else []):
        return _pull(outputs, inputs, cotangents, create_graph)
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            if (backward := _plain_backward(node)) is not None:
                hooks.enter_context(node.register_hook(functools.partial(_replaced, backward)))
        return _pull(outputs, inputs, cotangents, create_graph)


def _pull(
    ys: Sequence[Tensor], xs: Sequence[Tensor], dys: Gradients, create_graph: bool
) -> Sequence[Tensor]:
    if torch.overrides.has_torch_function((*ys, *xs)):  # A subclass or a mode may take over.
        return torch.autograd.grad(ys, xs, dys, True, create_graph, allow_unused=True)
    # The public function would check the cotangents again, which adds a tenth to a small `jvp`.
    return _engine_run_backward(
        tuple(ys), tuple(dys), True, create_graph, tuple(xs), True, accumulate_grad=False
    )


def _fused_nodes(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Any]:
    mended = _UNDER_MAPS if in_torch_func() else _PLAIN_BACKWARDS
    return [node for node in nodes_behind(outputs, inputs) if type(node).__name__ in mended]


def _plain_backward(node: Any) -> PlainBackward | None:
    """Reads what the node saved before the pass begins, as a checkpoint gives that out once in each."""
    try:
        return _UNDER_MAPS[type(node).__name__](node)
    except RuntimeError as error:  # It has been freed, which matters only if the pass comes here.
        return functools.partial(_raise, error)


def _raise(error: Exception, *_: Tensor | None) -> Gradients:
    raise error


def _replaced(backward: PlainBackward, fused: Gradients, cotangents: Gradients) -> Gradients | None:
    if all(dy is None for dy in cotangents):
        return None
    plain = [*backward(*cotangents), *[None] * len(fused)]
    return tuple(
        old if old is None or new is None else new.reshape(old.shape).to(old.dtype)
        for old, new in zip(fused, plain, strict=False)
    )


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Norm(NamedTuple):
    """`weight * (x - mean) * inverse_std + bias`, with the statistics taken over `axes`."""

    x: Tensor
    weight: Tensor | None
    inverse_std: Tensor
    axes: tuple[int, ...]
    weight_shape: tuple[int, ...]  # As it broadcasts against `x`.

    def backward(self, dy: Tensor, *_: None) -> Gradients:
        """The gradients by `x` and the weight. That by the bias needs no statistics."""
        unit, scale = self._normalized()
        dx = scale * self._projected(self._weighted(dy), unit)
        return dx, (dy * unit).sum_to_size(self.weight_shape)

    def second_backward(self, dy: Tensor, *cotangents: Tensor | None) -> Gradients:
        """The gradients by `dy`, `x` and the weight, for cotangents of the first three gradients."""
        unit, scale = self._normalized()
        of_x, of_weight, of_bias = (
            unit.new_zeros(shape) if each is None else _widened(each).reshape(shape)
            for each, shape in zip(
                cotangents, (unit.shape, self.weight_shape, self.weight_shape), strict=True
            )
        )
        weighted = self._weighted(dy)
        first, second = self._projected(weighted, unit), self._projected(of_x, unit)
        curvature = (
            unit * self._mean(of_x * first)
            + second * self._mean(weighted * unit)
            + first * self._mean(of_x * unit)
        )
        return (
            self._weighted(scale * second) + of_weight * unit + of_bias,
            scale * (self._projected(of_weight * dy, unit) - scale * curvature),
            (dy * scale * second).sum_to_size(self.weight_shape),
        )

    def _normalized(self) -> tuple[Tensor, Tensor]:
        """The normalized `x` and its scale, as functions of `x`. A node may not have kept epsilon."""
        centered = _widened(self.x) - self._mean(_widened(self.x))
        variance = self._mean(centered.square())
        saved = _widened(self.inverse_std.detach()).reshape(variance.shape)
        scale = saved * torch.rsqrt(1 + saved.square() * (variance - variance.detach()))
        return centered * scale, scale

    def _mean(self, values: Tensor) -> Tensor:
        return values.mean(self.axes, keepdim=True)

    def _projected(self, values: Tensor, unit: Tensor) -> Tensor:
        return values - self._mean(values) - unit * self._mean(values * unit)

    def _weighted(self, values: Tensor) -> Tensor:
        weight = 1 if self.weight is None else self.weight.reshape(self.weight_shape)
        return _widened(values) * weight


def _layer_norm(node: Any, inverse_std: Tensor) -> _Norm:
    shape = tuple(node._saved_normalized_shape)
    axes = tuple(range(-len(shape), 0))
    return _Norm(node._saved_input, node._saved_weight, inverse_std, axes, shape)


def _batch_norm(node: Any, inverse_std: Tensor) -> _Norm:
    x = node._saved_input
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return _Norm(x, node._saved_weight, inverse_std, (0, *range(2, x.ndim)), shape)


def _of_layer_norm(node: Any) -> PlainBackward:
    return _layer_norm(node, node._saved_result2).backward


def _of_batch_norm(node: Any) -> PlainBackward | None:
    if not getattr(node, "_saved_training", True):  # Running statistics are constants indeed.
        return None
    return _batch_norm(node, node._saved_result2).backward


def _of_weight_norm(node: Any) -> PlainBackward:
    v, g = _widened(node._saved_v), node._saved_g
    axes = [axis for axis in range(v.ndim) if axis != node._saved_dim]

    def total(values: Tensor) -> Tensor:
        return values.sum(axes, keepdim=True) if axes else values

    def backward(dy: Tensor, *_: None) -> Gradients:
        scale = torch.rsqrt(total(v.square()))
        dg = scale * total(dy * v)
        return g.reshape(dg.shape) * scale * (dy - v * scale * dg), dg

    return backward


# The nodes below are backwards themselves, which a recorded first derivative leaves in the graph.


def _of_layer_norm_backward(node: Any) -> PlainBackward:
    norm, dy = _layer_norm(node, node._saved_rstd), node._saved_grad_out

    def backward(*cotangents: Tensor | None) -> Gradients:
        by_dy, by_x, by_weight = norm.second_backward(dy, *cotangents)
        return by_dy, by_x, None, None, by_weight  # The statistics come in between.

    return backward


def _of_batch_norm_backward(node: Any) -> PlainBackward | None:
    if not node._saved_train:
        return None
    norm = _batch_norm(node, node._saved_save_invstd)
    return functools.partial(norm.second_backward, node._saved_grad_out)


def _of_gpu_batch_norm_backward(node: Any) -> PlainBackward:
    norm, dy = _batch_norm(node, node._saved_save_var), node._saved_grad_output

    def backward(*cotangents: Tensor | None) -> Gradients:
        by_dy, by_x, by_weight = norm.second_backward(dy, *cotangents)
        return by_x, by_dy, by_weight

    return backward


_PLAIN_BACKWARDS: dict[str, Callable[[Any], PlainBackward | None]] = {
    "WeightNormInterfaceBackward0": _of_weight_norm,
    "NativeLayerNormBackwardBackward0": _of_layer_norm_backward,
    "NativeBatchNormBackwardBackward0": _of_batch_norm_backward,  # Instance norm is made of it.
    "CudnnBatchNormBackwardBackward0": _of_gpu_batch_norm_backward,
    "MiopenBatchNormBackwardBackward0": _of_gpu_batch_norm_backward,
}
# There, a norm's backward leaves no node of its own, so the first derivative must be plain already.
_UNDER_MAPS = _PLAIN_BACKWARDS | {
    "NativeLayerNormBackward0": _of_layer_norm,
    "NativeBatchNormBackward0": _of_batch_norm,
    "NativeBatchNormLegitBackward0": _of_batch_norm,
    "NativeBatchNormLegitBackward1": _of_batch_norm,
    "BatchNormWithUpdateBackward0": _of_batch_norm,
    "CudnnBatchNormBackward0": _of_batch_norm,
    "MiopenBatchNormBackward0": _of_batch_norm,
}
