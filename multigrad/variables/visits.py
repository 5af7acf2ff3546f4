"""Sees and changes the inputs and outputs of chosen layers, for one block on one thread.

Places and views are both built on this, through the hooks on layer calls, so no layer is ever edited.
`capture` keeps the visited values, `wrt=` passes them through taps, and a view's `outputs` replace them.
`Plugin.traces_for` keeps cached traces from crossing into or out of the block.
"""

import enum
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import keras
import numpy as np
from keras import ops
from multigrad.base import hooks, nests
from multigrad.base.keras_internals import call_signature, mask_of, set_mask
from multigrad.base.mode import changed, thread
from multigrad.engine.plugin import plugin
from multigrad.variables.trainers import TRAINER_HANDLERS

Result = TypeVar("Result")
Side = Literal["input", "output"]


class Stage(enum.IntEnum):
    """The order of visits to one value, however their blocks are nested."""

    REWRITE = enum.auto()
    DIFFERENTIATE = enum.auto()
    CAPTURE = enum.auto()


class Run(NamedTuple):
    """A place's nest of tensors in one call of its layer."""

    value: Any
    is_in_derivative: bool = False


class Visit(NamedTuple):
    """`change` gets the layer's input or output, and returns what to go on with.

    Attributes:
        runs: Where `change` keeps tensors, if it does. They must then be taken out of any inner trace.
    """

    layer: keras.Layer
    side: Side
    stage: Stage
    change: Callable[[Any], Any]
    runs: list[Run] | None = None


def run_rewired(
    function: Callable[[], Result],
    key: Hashable,
    visits: Iterable[Visit],
    handlers: Mapping[hooks.Hook, hooks.Handler] | None = None,
) -> Result:
    """Calls the function with these visits and handlers. Calls with equal keys compute the same."""
    with plugin().traces_for(key):
        outer, new = thread.mode, dict(handlers or {})
        by_layer = dict(outer.visits)
        for visit in visits:
            earlier = by_layer.get(id(visit.layer), ())  # In a stage, the innermost block is first.
            by_layer[id(visit.layer)] = tuple(sorted((visit, *earlier), key=lambda x: x.stage))
            new |= _handlers_to_see(visit.layer)
        new |= TRAINER_HANDLERS  # A trainer would compile the changes into the model's own step.
        new = {hook: x for hook, x in new.items() if x not in outer.handlers.get(hook.name, ())}
        inner = outer._replace(is_rewired=True, visits=by_layer, handlers=hooks.with_handlers(new))
        return inner.run(function)


def recorded_runs() -> list[list[Run]]:
    """The lists in which the running visits keep tensors."""
    visits = (each for group in thread.mode.visits.values() for each in group)
    return [each.runs for each in visits if each.runs is not None]


def unfused(*_: Any, **__: Any) -> NoReturn:
    """Stands in for a fused RNN kernel. Keras then takes its plain loop."""
    raise NotImplementedError


def _handlers_to_see(layer: keras.Layer) -> dict[hooks.Hook, hooks.Handler]:
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    if inspect.isfunction(vars(owner)["call"]):
        hooks.DIRECT_CALLS.add((owner, "call"))
        hooks.DIRECT_CALLS.install()
    handlers: dict[hooks.Hook, hooks.Handler] = {
        hooks.LAYER_CALLS: _on_call,
        hooks.DIRECT_CALLS: _on_direct_call,
    }
    if is_cell := isinstance(layer, (keras.layers.LSTMCell, keras.layers.GRUCell)):
        handlers[hooks.FUSED_RNNS] = unfused
    if is_cell or isinstance(layer, keras.layers.RNN):
        handlers[hooks.FUSED_DIRECTIONS] = unfused
    return handlers


def _on_call(proceed: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    visits = thread.mode.visits.get(id(layer))
    if not visits:
        return proceed(layer, *args, **kwargs)
    if any(isinstance(x, keras.KerasTensor) for x in nests.flatten((args, kwargs))[0]):
        with changed(visited=layer):
            return proceed(layer, *args, **kwargs)
    olds, news = list[Any](), list[Any]()
    if of_input := [each for each in visits if each.side == "input"]:
        olds = nests.flatten((args, kwargs))[0]
        args, kwargs = _with_changed_inputs(layer, of_input, args, kwargs)
        news = nests.flatten((args, kwargs))[0]
    with changed(visited=layer):
        outputs = proceed(layer, *args, **kwargs)
    for old, new in zip(olds, news, strict=True):
        # Attention deletes its inputs' masks, for later layers too.
        if new is not old and mask_of(new) is None and mask_of(old) is not None:
            set_mask(old, None)
    return _changed(outputs, (each for each in visits if each.side == "output"))


def _on_direct_call(proceed: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if thread.mode.visited is layer:  # It came by way of `__call__`.
        return proceed(layer, *args, **kwargs)
    return _on_call(proceed, layer, *args, **kwargs)


def _with_changed_inputs(
    layer: keras.Layer, visits: Iterable[Visit], args: Any, kwargs: Any
) -> tuple[Any, Any]:
    """The input is the one argument that holds tensors, or else a list of those, without masks."""
    signature = call_signature(layer)
    by_position = [x.name for x in signature.parameters.values() if x.kind < x.VAR_POSITIONAL]
    order = {name: index for index, name in enumerate(signature.parameters)}
    keywords = sorted(kwargs, key=lambda name: order.get(name, len(order)))
    values = [*args, *map(kwargs.get, keywords)]
    names = [*by_position, *[""] * len(args)][: len(args)] + keywords
    chosen = [
        index
        for index, (name, value) in enumerate(zip(names, values, strict=True))
        if index == 0 or (_holds_tensors(value) and name.rpartition("_")[2] != "mask")
    ]
    if len(chosen) == 1:
        new = [_changed(values[0], visits)]
    else:
        new = _changed([values[index] for index in chosen], visits)
    values = nests.replaced(values, chosen, new)
    return tuple(values[: len(args)]), kwargs | dict(
        zip(keywords, values[len(args) :], strict=True)
    )


def _holds_tensors(nest: Any) -> bool:
    return any(ops.is_tensor(x) or isinstance(x, np.ndarray) for x in nests.flatten(nest)[0])


def _changed(nest: Any, visits: Iterable[Visit]) -> Any:
    """Applies the visits to a nest. Each new tensor gets the mask of the one that it replaces."""
    for visit in visits:
        olds, structure = nests.flatten(nest)
        news, new_structure = nests.flatten(nest := visit.change(nest))
        for old, new in zip(olds, news, strict=True) if structure == new_structure else ():
            if new is not old and (mask := mask_of(old)) is not None and mask_of(new) is None:
                set_mask(new, mask)
    return nest
