"""Advances a `StatefulLayer`: reads its state, runs and checks its step, and writes the new state."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import is_building, mask_of, set_mask, with_mask_of
from multigrad.base.mode import changed, mode
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, all_have_rows, can_gather_rows, whole_batch
from multigrad.engine.tensors import cast, is_float, on_keras_device
from multigrad.layers.streams import first_rows, over_first_rows, refuse_batch_in_state
from multigrad.variables.state import write_state

_STREAMS_HINT = (
    " For one state per row of the batch, pass `streams=` with the batch size. For one state in all, "
    "reduce over the batch in `step`."
)
_BATCH_IN_STATE = f" gave an output with the rows of its state, not of its input.{_STREAMS_HINT}"
_DRIFT = (
    "has different states on different replicas. Assign or reset it in every process, and draw any "
    "random numbers in `initial_state` and `step` from the same seed."
)


Advance = Callable[[keras.Layer, Any, bool, Any], Any]
"""`advance(layer, inputs, training, mask)` reads the state, returns the outputs, and writes it."""


def run_on_state(
    layer: keras.Layer, advance: Advance, inputs: Any, training: bool, mask: Any
) -> Any:
    """Calls `advance` on the whole batch, and on one thread at a time."""
    if can_gather_rows():
        return run_as_written(_advance_together, layer, advance, inputs, training, mask)
    # Replicas' threads take turns, and would deadlock.
    lock = layer._lock_of_state.value if plugin().replicas.position()[1] == 1 else None
    with plugin().stepping(layer._label, lock):
        return mode().run(advance, layer, inputs, training, mask)


def _advance_together(
    layer: keras.Layer, advance: Advance, inputs: Any, training: bool, mask: Any
) -> Any:
    """Gathers the whole batch on each replica and advances on that, since a step may combine rows."""
    if not layer._has_only_rows:
        raise RefusedValue.of(
            "replicas",
            f"{layer._label} runs on several replicas, so the first axis of each input and "
            "output must be the batch.",
        )
    shard = Shard(nests.flatten(inputs)[0][0], layer._label)
    inputs, mask = shard.gather((inputs, mask))
    with whole_batch(), plugin().stepping(layer._label):
        outputs = advance(layer, inputs, training, mask)
    state = [plugin().as_tensor(variable) for variable in layer.non_trainable_weights]
    plugin().replicas.require_same(state, f"{layer._label} {_DRIFT}")
    return shard.own_rows(outputs)


def advance_once(layer: keras.Layer, inputs: Any, training: bool, mask: Any) -> Any:
    inputs = _for_step(inputs, mask, layer.variable_dtype)
    whole, state = state_for(layer, inputs)
    hint = _STREAMS_HINT if layer.streams is None else ""
    outputs, new = take_step(layer, state, inputs, training, mask, hint)
    if layer.streams is None:
        new = refuse_batch_in_state(outputs, new, inputs, layer._label + _BATCH_IN_STATE)
    if is_building():
        layer._has_only_rows &= all_have_rows((inputs, outputs))
    keep_state(layer, whole, new, training)
    return cast_floats(outputs, layer.compute_dtype)


def state_for(layer: keras.Layer, inputs: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The whole state, and the part of it that this batch advances."""
    whole = read_state_of(layer)
    if layer.streams is None:
        return whole, whole
    return whole, first_rows(whole, layer.streams, nests.flatten(inputs)[0][0], layer._label)


def take_step(
    layer: keras.Layer, state: Sequence[Tensor], inputs: Any, training: bool, mask: Any, hint: str
) -> tuple[Any, list[Tensor]]:
    """Runs the user's `step`, and checks it. `hint` is for an error that a shape may have caused."""
    form, engine = layer._built_form(), plugin()
    own = [engine.immutable(leaf) for leaf in state]
    known = {"training": training, "mask": mask}
    try:
        with changed(stepping=layer):
            result = layer.step(
                nests.unflatten(form.structure, own),
                inputs,
                **{name: known[name] for name in layer._wanted},
            )
    except Exception as error:
        if hint:
            add_hint(error, repr(layer.name), hint.strip())
        raise
    finally:
        for cell in layer._keras_cells.value:  # Each keeps its masks until it is told.
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            f"{layer._label} returned {nests.outline_of(result)} from `step`. Return the pair "
            "(output, new_state)."
        )
    return result[0], form.check_tensors(result[1], state, hint)


def keep_state(layer: keras.Layer, whole: list[Tensor], new: list[Tensor], training: bool) -> None:
    if is_building():  # Changes nothing, but lets the engine refuse early.
        _write(layer, whole)
    elif training or layer.update == "always":
        if layer.streams is not None:
            new = [over_first_rows(*pair) for pair in zip(new, whole, strict=True)]
        _write(layer, new)


def cast_floats(nest: Any, dtype: str) -> Any:
    def convert(x: Tensor) -> Tensor:
        found = ops.dtype(x)
        return x if found == dtype or not is_float(found) else with_mask_of(x, ops.cast(x, dtype))

    return nests.map_leaves(convert, nest)


def read_state_of(layer: keras.Layer) -> list[Tensor]:
    pairs = zip(layer._state_variables, layer._built_form().dtypes, strict=True)
    return [cast(plugin().read(variable), dtype) for variable, dtype in pairs]


def _for_step(inputs: Any, mask: Any, dtype: str) -> Any:
    """The inputs as `step` gets them, each with its mask for the sublayers to find."""
    leaves, structure = nests.flatten(inputs)
    masks = nests.align(structure, mask) or [None] * len(leaves)
    prepared = []
    for x, given in zip(leaves, masks, strict=True):
        own = mask_of(x)
        y = plugin().immutable(on_keras_device(cast_floats(x, dtype)))
        if given is not None and given is not own:
            set_mask(y := ops.copy(y) if y is x else y, given)
        elif own is not None:
            set_mask(y, own)
        prepared.append(y)
    return nests.unflatten(structure, prepared)


def _write(layer: keras.Layer, state: Sequence[Tensor]) -> None:
    write_state(layer._label, layer._state_variables, state)


def is_set_in_step(layer: keras.Layer, value: Any) -> bool:
    is_tensor = not isinstance(value, keras.Variable) and ops.is_tensor(value)
    return is_tensor and mode().stepping is layer
