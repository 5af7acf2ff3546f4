"""Layers for `rewrite`, each of which stands between a weight and the layers that read it.

To write your own, subclass `keras.Layer`. If it has a method `start_from(value)`, the view calls that
once on each copy, with the weight that the copy stands for.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import saving
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import is_building
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, can_gather_rows
from multigrad.engine.tensors import cast, dtype_of, is_float, widen_half, widest
from multigrad.ops.surrogates import learned_step_quantize
from multigrad.variables.state import stored, write_state

__all__ = ["Prune", "Quantize", "WeightNorm"]

Axes = int | Sequence[int] | None
_MOST_STEPS = 10**7  # The schedule is a table.
_register = keras.saving.register_keras_serializable("multigrad")


class _Parametrization(keras.Layer):
    """Base class for layers that compute in their argument's dtype, and save the attributes in `options`."""

    options: tuple[str, ...]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def compute_output_spec(self, x: keras.KerasTensor, **_: Any) -> keras.KerasTensor:
        if not is_float(x.dtype):
            raise TypeError(f"`{type(self).__name__}` needs floats, and got {x.dtype}.")
        return keras.KerasTensor(x.shape, x.dtype)

    def add_state(self, name: str, shape: Sequence[int], start: str, dtype: Any = None) -> Any:
        """A weight that no optimizer moves, and that all replicas give the same value."""
        fixed = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        return self.add_weight(name=name, shape=shape, initializer=start, dtype=dtype, **fixed)

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self.options}
        return saving.versioned({**super().get_config(), **options})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**saving.unversioned(config))


@_register
class Prune(_Parametrization):
    """Zeroes the smallest entries of a weight, and trains the others (Zhu and Gupta, 2017).

    In training step t, round(s·n) of the n entries are zero, for s = sparsity·(1 − (1 − t/steps)³). An
    entry that was pruned stays zero. Among equal entries, the earlier ones are pruned first. A saved
    view resumes its schedule.

    Args:
        sparsity: The final share of zeros, from 0 to 1.
        steps: The number of calls with `training=True` that lead there. With 0, the weight is pruned at
            once.
    """

    options, is_for_weights = ("sparsity", "steps"), True

    def __init__(self, sparsity: float, *, steps: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not (isinstance(sparsity, numbers.Real) and 0 <= float(sparsity) <= 1):
            raise ValueError(f"`Prune` needs a number from 0 to 1 as `sparsity`, not {sparsity!r}.")
        if not (is_count(steps, 0) and steps <= _MOST_STEPS):
            raise ValueError(
                f"`Prune` needs an integer from 0 to {_MOST_STEPS:,} as `steps`, not {steps!r}."
            )
        self.sparsity: float = float(sparsity)
        self.steps: int = int(steps)

    def build(self, shape: Sequence[int]) -> None:
        self.mask = self.add_state("mask", shape, "ones")
        if self.steps:
            self.step = self.add_state("step", (), "zeros", stored("int32"))
        left = np.linspace(1, 0, self.steps + 1) if self.steps else np.zeros(1)
        # A table, since engines that computed this would round it to different counts.
        self._zeros = np.rint(self.sparsity * (1 - left**3) * math.prod(shape)).astype("int32")

    def start_from(self, weight: Tensor) -> None:
        if self._zeros[0]:
            self.mask.assign(_pruned(ops.ones_like(weight), weight, int(self._zeros[0])))

    def awaits_steps(self) -> bool:
        return bool(self.steps and self.trainable and self.step.numpy() < self.steps)

    def call(self, weight: Tensor, training: bool | None = False) -> Tensor:
        mask = self.mask.value
        if not (training and self.steps and self.trainable) or is_building():
            return weight * mask
        step = self.step.value

        following = ops.minimum(step + 1, self.steps)  # An engine may run both branches.

        def prune_more() -> Tensor:
            return _pruned(mask, weight, ops.take(self._zeros, following))

        if (known := plugin().on_host(plugin().as_tensor(step))) is None:
            mask = ops.cond(step < self.steps, prune_more, lambda: ops.copy(mask))
        elif known < self.steps:
            mask = prune_more()
        else:
            return weight * mask
        write_state("`Prune`", [self.mask, self.step], [mask, following])
        return weight * mask


def _pruned(mask: Tensor, weight: Tensor, count: Any) -> Tensor:
    """The mask with `count` zeros in all. The new ones are at the weight's smallest entries."""
    sizes = ops.ravel(ops.where(mask > 0, ops.abs(widen_half(ops.stop_gradient(weight))), -1))
    limit = ops.take(ops.sort(sizes), ops.maximum(count - 1, 0))
    is_below, is_tied = sizes < limit, ops.equal(sizes, limit)
    room = ops.cast(count, "int32") - ops.sum(ops.cast(is_below, "int32"))
    is_pruned = is_below | (is_tied & (ops.cumsum(ops.cast(is_tied, "int32")) <= room))
    return ops.reshape(ops.cast(~is_pruned, dtype_of(mask)), mask.shape)


@_register
class Quantize(_Parametrization):
    """Rounds a weight or an output to 2^bits levels by `learned_step_quantize`, and learns their step.

    The step starts at 2·mean|x|/√high over the entries that are not zero (Esser et al., 2020), or at
    1.001·max|x|/high if that is less. Its logarithm is learned, so it stays positive. For an output, the
    step starts from the first batch of training. Before that, each batch is rounded by its own step.

    Args:
        bits: From 2 to 24, or from 1 if not `signed`.
        axis: An axis or a tuple of axes, along which each index gets its own step. -1 gives one per unit.
        signed: If false, the levels start at zero, which suits the output of a ReLU.
    """

    options, freezes_with_weight = ("bits", "axis", "signed", "has_started"), True

    def __init__(self, bits: int, *, axis: Axes = None, signed: bool = True, **kwargs: Any) -> None:
        has_started = kwargs.pop("has_started", False)
        super().__init__(**kwargs)
        if not (is_count(bits, least := 2 if signed else 1) and bits <= 24):
            raise ValueError(
                f"`Quantize` needs an integer from {least} to 24 as `bits`, not {bits!r}."
            )
        self.bits, self.axis, self.signed = int(bits), _checked(axis, self), bool(signed)
        self.has_started = has_started

    def build(self, shape: Any) -> None:
        if any(isinstance(size, (list, tuple)) for size in shape) or isinstance(shape, dict):
            raise TypeError(f"`Quantize` takes one tensor, and got several, of shapes {shape}.")
        self._others, sizes = _split(shape, self.axis, self)
        fixed = {axis: size for axis, size in enumerate(sizes) if axis not in self._others}
        self.input_spec = keras.InputSpec(ndim=len(shape), axes=fixed)
        dtype = widest([self.variable_dtype])
        self.first_step = self.add_state("first_step", sizes, "zeros", dtype)
        self.log_scale = self.add_weight(
            name="log_scale", shape=sizes, initializer="zeros", dtype=dtype, autocast=False
        )

    def start_from(self, weight: Tensor) -> None:
        if not self.signed and ops.any(weight < 0):
            raise ValueError(
                "`signed=False` would zero this weight's negative entries. Leave it out."
            )
        self.first_step.assign(step := self._step_for(weight, is_whole=True))
        self.has_started = bool(ops.all(step > 0))  # All zeros give no step, so wait for training.

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.has_started = self.built and bool(self.first_step.numpy().all())

    def awaits_steps(self) -> bool:
        return self.built and self.trainable and not self.first_step.numpy().any()

    def call(self, x: Tensor, training: bool | None = False) -> Tensor:
        first = self.first_step.value
        if not self.has_started:
            is_kept = training and self.trainable
            first = ops.where(first > 0, first, self._step_for(x, is_whole=not is_kept))
            if is_kept:
                write_state("`Quantize`", [self.first_step], [first])
        step = (first + cast(first <= 0, dtype_of(first))) * ops.exp(self.log_scale)
        return learned_step_quantize(
            x, step, bits=self.bits, signed=self.signed, gradient_scale=1.0
        )

    def _step_for(self, x: Tensor, is_whole: bool) -> Tensor:
        sizes = ops.abs(cast(ops.stop_gradient(x), self.first_step.dtype))
        over = {"axis": self._others, "keepdims": True}
        counts = ops.sum(ops.cast(sizes > 0, dtype_of(sizes)), **over)
        figures = ops.stack([ops.sum(sizes, **over), counts, ops.max(sizes, **over)])[None]
        if not is_whole and can_gather_rows():
            figures = Shard(figures, "`Quantize`").gather(figures)
        total, count, _ = ops.unstack(ops.sum(figures, 0))
        high = 2 ** (self.bits - self.signed) - 1
        mean = total / ops.maximum(count, 1)
        # With no margin, each engine's rounding would decide whether the largest entry is clipped.
        return ops.minimum(2 / math.sqrt(high) * mean, 1.001 / high * ops.max(figures[:, 2], 0))


@_register
class WeightNorm(_Parametrization):
    """Gives size·v/‖v‖ for a weight v, with a learned size for each unit (Salimans and Kingma, 2016).

    The sizes start at ‖v‖, so the model starts as it was.

    Args:
        axis: The axis of the units, or a tuple of axes. With `None`, the whole weight has one size.
    """

    options, is_for_weights, freezes_with_weight = ("axis",), True, True

    def __init__(self, axis: Axes = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = _checked(axis, self)

    def build(self, shape: Sequence[int]) -> None:
        self._others, sizes = _split(shape, self.axis, self)
        self.size = self.add_weight(name="size", shape=sizes, initializer="ones", autocast=False)

    def start_from(self, weight: Tensor) -> None:
        self.size.assign(self._norm(weight))

    def call(self, weight: Tensor) -> Tensor:
        return weight * cast(self.size.value / self._norm(weight), dtype_of(weight))

    def _norm(self, weight: Tensor) -> Tensor:
        squares = (wide := widen_half(weight)) * wide
        squares = ops.sum(squares, self._others, keepdims=True) if self._others else squares
        return ops.sqrt(squares + 1e-20)  # A unit of zeros keeps a finite gradient.


def _checked(axis: Any, layer: keras.Layer) -> Axes:
    axes = axis if isinstance(axis, (list, tuple)) else [] if axis is None else [axis]
    if not all(is_count(each, -(2**31)) for each in axes):
        raise TypeError(
            f"`{type(layer).__name__}` needs an integer, a tuple of them or None as `axis`, not {axis!r}."
        )
    return (
        None if axis is None else int(axis) if is_count(axis, -(2**31)) else tuple(map(int, axes))
    )


def _split(
    shape: Sequence[Any], axis: Axes, layer: keras.Layer
) -> tuple[tuple[int, ...], list[int]]:
    """Returns the axes other than `axis`, and the shape with 1 along those."""
    axes = () if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-len(shape) <= each < len(shape) and shape[each] is not None for each in axes):
        raise ValueError(
            f"`{type(layer).__name__}` has `axis={axis}`, but its input has the shape {tuple(shape)}. "
            "Choose an axis of known size."
        )
    others = tuple(i for i in range(len(shape)) if i not in axes and i - len(shape) not in axes)
    return others, [1 if index in others else size for index, size in enumerate(shape)]
