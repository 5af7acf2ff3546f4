"""Converts and checks the inputs, the baseline and the layer of an explanation."""

import itertools
from typing import Any, TypeAlias

import keras
from keras import ops
from multigrad.base import nests
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_float, is_tensor
from multigrad.transforms.places import Place, output_of
from multigrad.transforms.signatures import each_as_tensor
from multigrad.views import keys

Where: TypeAlias = keras.Layer | str | Place


def inputs_of(x: Any, as_floats: bool = False) -> Any:
    """`x` as tensors. `as_floats` readies it to be differentiated by, and so casts uint8 images."""
    leaves, structure = nests.flatten(x)
    if not leaves or not all(len(getattr(leaf, "shape", ())) for leaf in leaves):
        raise TypeError(
            f"`x` must be a batch: an array or a tensor, or a nest of them. It is "
            f"{nests.outline_of(x):.80}. Use `np.asarray`."
        )
    tensors = each_as_tensor(leaves, nests.paths(structure, "x").__getitem__)
    if as_floats:
        tensors = [cast(x, keras.config.floatx()) if dtype_of(x) == "uint8" else x for x in tensors]
        if not any(is_float(dtype_of(each)) for each in tensors):
            raise TypeError(
                f"`x` is {dtype_of(tensors[0])}, which has no gradient. Cast it to floats. For tokens, use "
                "`integrated_gradients` with their embedding as `layer`."
            )
    return nests.unflatten(structure, tensors)


def baseline_like(x: Any, baseline: Any) -> Any:
    leaves, structure = nests.flatten(x)
    is_nest = structure != nests.LEAF and isinstance(baseline, (list, tuple, dict))
    entries = nests.align(structure, baseline) if is_nest else [baseline] * len(leaves)
    if entries is None or any(each is None for each in entries):
        raise ValueError(
            f"`baseline` is {nests.outline_of(baseline):.80}, but must be a number, an array, or a nest "
            f"like `x`, {nests.outline_of(x):.200}."
        )
    return nests.unflatten(structure, list(map(_broadcast, entries, leaves)))


def _broadcast(baseline: Any, x: Tensor) -> Tensor:
    baseline = cast(baseline, dtype_of(x))
    own, shape = tuple(baseline.shape), tuple(x.shape)
    sizes = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(None not in (a, b) and a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"`baseline` has the shape {own}, which doesn't broadcast to `x`'s, {shape}."
        )
    return ops.broadcast_to(baseline, ops.shape(x))


def place_in(model: keras.Layer, layer: Where) -> Place:
    if isinstance(layer, Place):
        return layer
    if isinstance(layer, keras.Layer):
        return output_of(layer)
    if not (isinstance(layer, str) and isinstance(model, keras.Layer)):
        raise TypeError(
            f"`layer` must be a layer of a Keras model, its name, or a place, not {layer!r:.60}."
        )
    first, *others = keys.matching(layer, keys.layers_of(model), "layer")
    if others:
        raise ValueError(
            f"`layer` is {layer!r}, which matches both {first.path!r} and {others[0].path!r}. Give one "
            "of these paths."
        )
    return output_of(first.thing)


def channel_axis(model: keras.Layer, place: Place, activation: Any) -> int:
    """The activation's channel axis, by the nearest `data_format` with no `Permute` in between.

    Layers before the place count first, and then those after it.
    """
    if not is_tensor(activation) or len(activation.shape) < 3:
        raise ValueError(
            f"Grad-CAM needs one tensor with rows, positions and channels, but `{place}` is "
            f"{nests.outline_of(activation):.200}. Choose a `layer` before the pooling, such as the last "
            "convolution."
        )
    layers = [each.thing for each in keys.layers_of(model)]
    count = next((i for i, each in enumerate(layers) if each is place.layer), len(layers))
    count += place.side == "output"
    sides = (itertools.takewhile(_keeps_axes, x) for x in (layers[:count][::-1], layers[count:]))
    formats = (getattr(each, "data_format", None) for each in itertools.chain(*sides))
    return 1 if next(filter(None, formats), None) == "channels_first" else len(activation.shape) - 1


def _keeps_axes(layer: keras.Layer) -> bool:
    return not isinstance(layer, keras.layers.Permute)
