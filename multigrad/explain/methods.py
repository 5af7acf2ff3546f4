"""The three explanations, each a gradient by a place."""

from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.core.op import op
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_float, widen_half
from multigrad.explain.arguments import Where, baseline_like, channel_axis, inputs_of, place_in
from multigrad.explain.targets import Target, fixed_target, outputs_of, score_of
from multigrad.transforms.arguments import uncompiled
from multigrad.transforms.gradients import grad
from multigrad.transforms.loops import scan
from multigrad.transforms.places import capture, input_of, substitute
from multigrad.views.rewriting import rewrite


@uncompiled
def grad_cam(
    model: keras.Model, x: Any, layer: Where, target: Target = None, *, logits: bool = False
) -> Tensor:
    """Grad-CAM (Selvaraju et al., 2017): relu(Σ a·mean(∂score/∂a)), over the channels a of a layer.

    Returns one map for each row, at the layer's resolution and not scaled. The nearest `data_format`
    in the model says which axis has the channels.

    Args:
        layer: A layer, its name or path in the model, or a place.

    Examples:
        >>> layers = [keras.layers.ReLU(name="relu"), keras.layers.GlobalMaxPooling1D()]
        >>> heat = mg.explain.grad_cam(keras.Sequential(layers), np.float32([[[2], [4]]]), "relu")
        >>> ops.convert_to_numpy(heat).tolist()
        [[1.0, 2.0]]
    """
    place = place_in(model, layer)
    scored = capture(score_of(model, target, logits), place)
    slope, activation = grad(scored, has_aux=True, wrt=place)(inputs_of(x))
    channels = channel_axis(model, place, activation)
    positions = [axis for axis in range(1, len(slope.shape)) if axis != channels]
    importance = ops.mean(widen_half(slope), positions, keepdims=True)
    heat = ops.sum(importance * widen_half(activation), channels)
    return ops.relu(heat)


@uncompiled
def integrated_gradients(
    model: keras.Model,
    x: Any,
    target: Target = None,
    *,
    baseline: Any = 0,
    steps: int = 50,
    layer: Where | None = None,
    logits: bool = False,
) -> Any:
    """Integrated gradients (Sundararajan et al., 2017): (x − b)·∫ ∂score/∂x, along the line from b to x.

    The result is shaped like `x`, and each row adds up to its score's rise from the baseline. The
    integral takes only the memory of one gradient.

    Args:
        baseline: A number, or an array that broadcasts to `x`, or a nest like `x`.
        steps: The number of Gauss-Legendre nodes.
        layer: Attributes to this layer's output, such as an embedding's, in place of `x`. The line then
            runs between its outputs for `baseline` and for `x`, under `x`'s mask.

    Examples:
        >>> square = keras.layers.Activation(ops.square)
        >>> round(float(mg.explain.integrated_gradients(square, np.float32([[3]]))[0, 0]), 4)
        9.0
    """
    if not is_count(steps) or steps > 10_000:
        raise ValueError(f"`steps` must be an integer from 1 to 10,000, not {steps!r}.")
    x = inputs_of(x, as_floats=layer is None)
    place = input_of(model) if layer is None else place_in(model, layer)
    outputs, end = capture(outputs_of(model, logits), place)(x)
    _, start = capture(outputs_of(model), place)(baseline_like(x, baseline))
    score = score_of(model, fixed_target(target, outputs), logits)
    (ends, structure), starts = nests.flatten(end), nests.flatten(start)[0]
    moved = [index for index, each in enumerate(ends) if is_float(dtype_of(each))]
    spans = [widen_half(ends[i]) - widen_half(starts[i]) for i in moved]

    def add_node(totals: list[Tensor], node: Any) -> tuple[list[Tensor], None]:
        share, weight = node
        points = [
            cast(widen_half(starts[i]) + cast(share, dtype_of(span)) * span, dtype_of(ends[i]))
            for i, span in zip(moved, spans, strict=True)
        ]
        point = nests.unflatten(structure, nests.replaced(ends, moved, points))
        slopes = nests.flatten(grad(substitute(score, place, point), wrt=place)(x))[0]
        pairs = zip(totals, map(widen_half, slopes), strict=True)
        return [total + cast(weight, dtype_of(total)) * slope for total, slope in pairs], None

    roots, weights = np.polynomial.legendre.leggauss(steps)
    nodes, totals = ((1 + roots) / 2, weights / 2), list(map(ops.zeros_like, spans))
    if plugin().is_tracing():
        totals, _ = scan(add_node, totals, nodes)
    else:  # A plain loop also takes a model that branches in Python, or keeps tensors in attributes.
        for node in zip(*nodes, strict=True):
            totals, _ = add_node(totals, node)
    shares = [span * total for span, total in zip(spans, totals, strict=True)]
    return nests.unflatten(structure, nests.replaced([None] * len(ends), moved, shares))


@uncompiled
def guided_backprop(
    model: keras.Model, x: Any, target: Target = None, *, logits: bool = False
) -> Any:
    """Guided backpropagation (Springenberg et al., 2015): ∂score/∂x, with `guided_relu` for each ReLU.

    The result is shaped like `x`. A model that calls no ReLU, such as EfficientNet, is refused.

    Examples:
        >>> score = lambda y: 2 * y[:, 0] - 3 * y[:, 1]
        >>> slope = mg.explain.guided_backprop(keras.layers.ReLU(), ops.ones((1, 2)), score)
        >>> ops.convert_to_numpy(slope).tolist()
        [[2.0, 0.0]]
    """
    view = rewrite(model, activations={"relu": guided_relu})
    slope = grad(score_of(view, target, logits), wrt=input_of(view))(inputs_of(x, as_floats=True))
    return nests.map_leaves(widen_half, slope)


@op(name="multigrad.guided_relu", linear=False)
def guided_relu(x: Tensor) -> Tensor:
    """y = relu(x), and dx = dy where both x and dy are positive.

    Examples:
        >>> float(mg.grad(lambda x: -mg.explain.guided_relu(x))(1.0))
        0.0
    """
    return ops.relu(x)


@guided_relu.backward
def _(dy: Tensor, output: Tensor) -> Tensor:
    return ops.where(ops.logical_or(output <= 0, dy < 0), 0, dy)  # A NaN gets through.
