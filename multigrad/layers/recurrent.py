"""Runs a stateful layer's step along a time axis, with gradients through time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests, saving, sharing
from multigrad.base.arguments import is_count
from multigrad.base.errors import RefusedValue
from multigrad.base.hooks import BRANCHES
from multigrad.base.keras_internals import (
    Untracked,
    all_layers,
    is_building,
    set_mask,
    set_masks,
    untrained_weights,
)
from multigrad.base.mode import enclosed_in
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    Spec,
    cast,
    dtype_of,
    is_float,
    may_equal,
    with_shape,
)
from multigrad.layers.padding import by_row, skipping_padding
from multigrad.layers.row_mixing import mixes_rows
from multigrad.layers.stateful import StatefulLayer, carriers_of_state
from multigrad.layers.stepping import cast_floats, keep_state, run_on_state, state_for, take_step
from multigrad.transforms.loops import Step, scanned
from multigrad.variables.body_reach import reaching
from multigrad.variables.carrier import cond_with_writes
from multigrad.variables.functional import functional, probe
from multigrad.variables.models import is_built
from multigrad.variables.scope import Scope

_ROWS_HINT = " In `Recurrent`, each row has its own state, so `step` may not reduce over the batch."


@keras.saving.register_keras_serializable("multigrad")
class Recurrent(keras.Layer):
    """Runs the `step` of a `StatefulLayer` along axis 1 of its inputs, as a `scan`.

    Gradients cross time steps, and never batches. `step` gets one state per row. If the layer has
    `streams`, the last state is kept for the next batch, as far as its `update` allows. Otherwise each row
    starts from the initial state. Several `Recurrent`s may wrap one layer, and still share it after saving.

    Inputs, outputs and state may be nests. The step may call sublayers, ops, host ops, and a `Recurrent`
    whose layer has no `streams`. Dropout draws anew at each time step, in a Keras cell too. The step may
    not add a loss, or hold a second stateful layer unless that has `resettable=False`. Such learned state
    advances at each time step.

    One row may not affect another, except through statistics in training, as in `BatchNormalization`. At
    its first call, the layer checks that on four made-up rows, in sizes up to 10⁷, without calling host
    ops. A step that fails on those rows goes unchecked.

    Args:
        layer: A `StatefulLayer`, whose step treats each row by itself.
        return_sequences: If false, the result is each row's last output that is not masked.
        checkpoint: As for `scan`. With `k`, only every k-th state is kept for the gradient.
        **kwargs: As for `keras.Layer`. `dtype` is that of the outputs, and defaults to the layer's.

    Masks:
        A masked time step leaves the row's state alone, and outputs zeros. The outputs get a mask of shape
        (batch, time). With a mask of shape (batch, time, words), a time step is masked if all its words
        are. With several masked inputs, it is masked if any input is. `step` and its sublayers get each
        input's mask at that time step.

        A masked row runs on a copy of a real time step, whose results are dropped, so padding never
        reaches the gradient. If the layer keeps statistics, that row keeps its own mask, so the step must
        not divide by the mask's sum.

    Examples:
        >>> class Total(mg.StatefulLayer):
        ...     def initial_state(self, input_shape):
        ...         return 0.0
        ...     def step(self, state, x):
        ...         return state + x, state + x
        >>> ops.convert_to_numpy(mg.Recurrent(Total())(np.float32([[1, 2, 3]]))).tolist()
        [[1.0, 3.0, 6.0]]
    """

    _is_recurrent = True  # For `carriers_of_state`, which can't import this class.

    def __init__(
        self,
        layer: StatefulLayer,
        *,
        return_sequences: bool = True,
        checkpoint: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, StatefulLayer):
            raise TypeError(
                f"Recurrent's `layer` must be a `multigrad.StatefulLayer`, not {layer!r:.60}. For a layer "
                "without state, use `keras.layers.TimeDistributed`, and for a cell, `keras.layers.RNN`."
            )
        if not isinstance(return_sequences, bool):
            raise TypeError(
                f"Recurrent's `return_sequences` must be True or False, not {return_sequences!r}."
            )
        if checkpoint is not None and not is_count(checkpoint):
            raise ValueError(
                f"Recurrent's `checkpoint` must be None or a positive integer, not {checkpoint!r:.60}."
            )
        if layer.activity_regularizer is not None:
            raise ValueError(
                f"{layer._label} has an `activity_regularizer`, which a step would skip. Pass it to "
                "`Recurrent`."
            )
        super().__init__(**{"dtype": layer.dtype_policy, **kwargs, "autocast": False})
        self.layer, self.return_sequences, self.supports_masking = layer, return_sequences, True
        self.checkpoint = checkpoint and int(checkpoint)
        sharing.hold(self, layer)
        if not self.trainable:  # Keras passes this on only to the layers that it already holds.
            layer.trainable = False
        self.supports_jit = all(each.supports_jit for each in all_layers(layer))
        self._label = f"The recurrent layer {self.name!r}"
        self._has_stepped = False
        self._checked_modes = Untracked(set[bool]())  # The values of `training`.

    def build(self, inputs_shape: Any) -> None:
        def without_time(shape: Sequence[int | None]) -> tuple[int | None, ...]:
            if len(shape) < 2 or shape[1] == 0:
                raise ValueError(
                    f"{self._label} needs inputs shaped (batch, time, ...), with at least one time "
                    f"step, and got the shape {tuple(shape)}."
                )
            return (shape[0], *shape[2:])

        step_shape = keras.tree.map_shape_structure(without_time, inputs_shape)
        if not self.layer.built:
            self.layer.build(step_shape)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        # A compiler that rewrites Python would unroll the loop.
        arguments = self.layer, self._advance, inputs, bool(training), mask
        return run_as_written(run_on_state, *arguments)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return _time_mask(previous_mask) if self.return_sequences else None

    def _set_mask_metadata(self, inputs: Any, outputs: Any, previous_mask: Any) -> None:
        """Gives the time mask to every output. Keras would give it to the first alone."""
        leaves = nests.flatten(outputs)[0]
        set_masks(leaves, [self.compute_mask(inputs, previous_mask)] * len(leaves))

    def _advance(self, layer: StatefulLayer, inputs: Any, training: bool, mask: Any) -> Any:
        # Masks go through the loop as further inputs.
        leaves, structure = nests.flatten((cast_floats(inputs, layer.variable_dtype), mask))
        leaves = self._of_one_length(leaves)
        xs = [ops.swapaxes(x, 0, 1) for x in leaves]
        time_mask = _time_mask(nests.unflatten(structure, leaves)[1])
        if layer.streams is None:
            form, rows = layer._built_form(), ops.shape(leaves[0])[0]
            pairs = zip(form.initial, form.dtypes, strict=True)
            whole = state = [
                ops.broadcast_to(cast(x, dtype), (rows, *x.shape)) for x, dtype in pairs
            ]
        else:
            whole, state = state_for(layer, leaves)

        def step(state: Sequence[Tensor], slices: Sequence[Tensor], training: bool) -> Any:
            x, mask = nests.unflatten(structure, list(map(plugin().immutable, slices)))
            _attach_masks(x, mask)
            with enclosed_in("recurrent"):
                return take_step(layer, state, x, training, mask, _ROWS_HINT)

        self._build_sublayers(step, state, xs, training)
        self._check_once(step, state, xs, training)
        outputs, state = self._loop(
            functools.partial(step, training=training),
            state,
            xs,
            time_mask,
            nests.size(structure[2][0]),
        )
        if layer.streams is not None:
            keep_state(layer, whole, state, training)
        if self.return_sequences:
            outputs = nests.map_leaves(lambda y: ops.swapaxes(y, 0, 1), outputs)
        else:
            outputs = nests.map_leaves(functools.partial(_last, time_mask), outputs)
        return cast_floats(outputs, self.compute_dtype)

    def _of_one_length(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        message = (
            f"{self._label} needs inputs and masks that share their batch and time axes, with at least "
            f"one time step, and got the shapes {[tuple(x.shape) for x in leaves]}."
        )
        if any(len(x.shape) < 2 or x.shape[1] == 0 for x in leaves):
            raise ValueError(message)
        shared = ops.shape(leaves[0])[:2]
        return [
            leaves[0],
            *(with_shape(x, (*shared, *ops.shape(x)[2:]), message) for x in leaves[1:]),
        ]

    def _build_sublayers(
        self, step: Callable[..., Any], state: list[Tensor], xs: list[Tensor], training: bool
    ) -> None:
        """Builds the sublayers by running one step before the loop, since a trace can't make variables."""
        if not self._has_stepped and not is_built(self.layer):
            Scope().run(plugin().compile(step, "eager"), state, [x[0] for x in xs], training)
        self._has_stepped = True

    def _check_once(
        self, step: Callable[..., Any], state: list[Tensor], xs: list[Tensor], training: bool
    ) -> None:
        """Refuses a second stateful layer, or a step that mixes rows, once for each value of `training`."""
        if training in self._checked_modes.value or is_building():
            return
        if carriers := carriers_of_state(self.layer):
            raise RefusedValue.of(
                "state",
                f"{self._label} holds a second stateful layer, {carriers[0].name!r}, whose state would get "
                "no gradient through time. Give each its own `Recurrent`, or make one state of the two.",
            )
        rows = [
            [Spec(tuple(x.shape[skip:]), dtype_of(x), ()) for x in tensors]
            for tensors, skip in ((state, 1), (xs, 2))
        ]
        for flag in {False, training} - self._checked_modes.value:
            if probe(mixes_rows, step, *rows, self.layer.variables, flag):
                raise RefusedValue.of(
                    "state", f"{self.layer._label} lets one row affect another.{_ROWS_HINT}"
                )
            self._checked_modes.value.add(flag)

    def _loop(
        self, step: Callable[..., Any], state: list[Tensor], xs: list[Tensor], mask: Any, count: int
    ) -> Any:
        """Returns the outputs, with time first, and the last state. In `xs`, masks follow `count` inputs."""
        structures: list[nests.Structure] = []

        def advance(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            output, new = step(state, slices)
            ys, structure = nests.flatten(output)
            if not structures:
                self._require_rows(ys, slices[0].shape[0])
                structures.append(structure)
            return new, ys

        run: Step = advance
        if mask is not None:
            # A statistic of the batch must go on seeing which rows are padding.
            keeps_masks = len(xs) > count and self._keeps_statistics()
            replaced = [index < count or not keeps_masks for index in range(len(xs))]
            run, xs = skipping_padding(advance, state, xs, ops.transpose(mask), replaced)
        with reaching(self.layer), BRANCHES.by(cond_with_writes):
            pure = functional(scanned, differentiated_by=self._label)
            (last, ys), scope = pure([], self._label, run, state, xs, self.checkpoint)
        if scope.would_lose_losses():
            raise RefusedValue.of(
                "impure", f"{self._label} can't add a loss in its step. Return it as an output."
            )
        if not is_building():
            scope.pass_all_on()
        return nests.unflatten(structures[0], ys), last

    def _keeps_statistics(self) -> bool:
        own = set(map(id, self.layer._state_variables))
        others = (x for each in all_layers(self.layer) for x in untrained_weights(each))
        return any(is_float(each.dtype) and id(each) not in own for each in others)

    def _require_rows(self, outputs: Sequence[Any], rows: Any) -> None:
        for y in outputs:
            if not may_equal((shape := tuple(getattr(y, "shape", ())))[:1], (rows,)):
                raise ValueError(
                    f"{self.layer._label} gave an output of shape {shape}, whose first axis is not "
                    f"the batch.{_ROWS_HINT}"
                )

    def get_config(self) -> dict[str, Any]:
        layer = sharing.serialize(self.layer)
        own: dict[str, Any] = {"return_sequences": self.return_sequences}
        own |= {"checkpoint": self.checkpoint} if self.checkpoint else {}
        return saving.versioned({**super().get_config(), "layer": layer, **own})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recurrent":
        config = saving.unversioned(config)
        layer = sharing.deserialize(saving.entry(config, "layer", dict, "Recurrent"))
        return cls(layer, **config)


def _attach_masks(inputs: Any, masks: Any) -> None:
    """Gives each input of a step its mask, for sublayers to find."""
    leaves, structure = nests.flatten(inputs)
    for x, mask in zip(leaves, nests.align(structure, masks) or (), strict=False):
        # A sublayer would take one flag per row of a larger input for flags along its second axis.
        if mask is not None and (len(mask.shape) > 1 or len(x.shape) <= 2):
            set_mask(x, mask)


def _time_mask(masks: Any) -> Tensor | None:
    """Joins the masks into one of shape (batch, time), which is on where every input has a real entry."""
    by_step = [
        ops.any(mask, axis=tuple(range(2, len(mask.shape))))
        if len(mask.shape) > 2
        else ops.cast(mask, "bool")
        for mask in nests.flatten(masks)[0]
    ]
    return functools.reduce(ops.logical_and, by_step) if by_step else None


def _last(mask: Tensor | None, ys: Tensor) -> Tensor:
    if mask is None:
        return ys[-1]
    counts = ops.cumsum(ops.cast(ops.transpose(mask), "int32"), axis=0)
    is_last = ops.equal(counts, counts[-1:])  # So are the masked steps after it, which hold zeros.
    return ops.cast(ops.sum(by_row(is_last, ys, ops.zeros_like(ys)), axis=0), dtype_of(ys))
