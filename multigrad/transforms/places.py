"""Places: the inputs and outputs of a model's layers, to be captured or differentiated by."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import keras
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import FrameMark, calling_frame, modules_since
from multigrad.base.keras_internals import running_build
from multigrad.base.mode import Enclosure, mode
from multigrad.core.call import Call as OpCall
from multigrad.engine.plugin import plugin
from multigrad.transforms.arguments import require_function, tensors_of, uncompiled
from multigrad.variables.visits import Run, Side, Stage, Visit, run_rewired

Result = TypeVar("Result")
Call = int | Literal["all"] | None
_LOOP = "Take the place around it, or return the value from there."
_OWN = "Take the place around it, or use `multigrad.checkpoint` or `multigrad.jit`."
_WRAPPER = "Take the output of that layer, which holds all the steps."
_ENCLOSURES: dict[Enclosure, str] = {
    "loop": f"`multigrad.scan` or `while_loop`. {_LOOP}",
    "map": f"`multigrad.vmap`. {_LOOP}",
    "recurrent": f"a `Recurrent`'s cell. {_WRAPPER}",
}
# These modules trace a function too, but only the call stack shows it. An op must stay cheap to call.
_TRACING = {
    "keras.src.layers.rnn.rnn": f"an RNN's cell. {_WRAPPER}",
    "keras.src.layers.rnn.time_distributed": f"`TimeDistributed`. {_WRAPPER}",
    "keras.src.ops.core": f"a loop, branch or map of `keras.ops`. {_LOOP}",
    OpCall.__module__: f"an op. {_LOOP}",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Place:
    """A layer's input or output, as `output_of` and `input_of` name it."""

    layer: keras.Layer
    side: Side
    call: Call

    def __post_init__(self) -> None:
        name = f"`{self.side}_of`"
        if not isinstance(self.layer, keras.Layer):
            raise TypeError(
                f"{name} takes a layer, not {self.layer!r:.60}. Use `model.get_layer(name)`."
            )
        if isinstance(self.layer, keras.layers.InputLayer):
            raise ValueError(
                f"{name} got an `InputLayer`, which never runs. Use `input_of(model)`."
            )
        if not (self.call in (None, "all") or is_count(self.call, -(2**31))):
            raise ValueError(f"{name} takes an index or 'all' as `call`, not {self.call!r:.60}.")

    def __repr__(self) -> str:
        call = "" if self.call is None else f", call={self.call!r}"
        return f"{self.side}_of({self.layer.name!r}{call})"

    def among(self, runs: Sequence[Any]) -> Any:
        """Picks this place's entry, given one for each run of its layer."""
        count = len(runs)
        if not count:
            raise ValueError(
                f"The layer of `{self}` never ran. It must belong to the model that the function calls, "
                "as `model(x)` and on the same thread. `predict` and `fit` don't count."
            )
        if self.call == "all":
            return list(runs)
        if count > 1 if self.call is None else not -count <= self.call < count:
            raise ValueError(
                f"The layer of `{self}` ran {'once' if count == 1 else f'{count} times'}. Choose a run "
                f"with `call=`, from 0 to {count - 1}, or take a list with `call='all'`."
            )
        return runs[self.call or 0]


def output_of(layer: keras.Layer, call: Call = None) -> Place:
    """Names a layer's output, for `capture` and `wrt=`.

    A gradient by the place is refused if the result doesn't depend on it, and on several replicas.

    Args:
        layer: Any layer or nested model that a function calls.
        call: If the layer runs more than once: the index of a run, or "all" for a list.

    Examples:
        >>> relu = keras.layers.ReLU()
        >>> float(mg.grad(lambda x: relu(x) ** 2, wrt=mg.output_of(relu))(ops.array(3.0)))
        6.0
    """
    return Place(layer, "output", call)


def input_of(layer: keras.Layer, call: Call = None) -> Place:
    """Names a layer's input, as `output_of` names its output.

    For a layer that takes tensors in several arguments, such as attention, the input is the list of
    those, without masks. A gradient by it counts only the paths that lead through this layer.
    """
    return Place(layer, "input", call)


def capture(f: Callable[..., Any], places: Any) -> Callable[..., tuple[Any, Any]]:
    """Returns a function that runs `f`, and gives `(result, values)` with the values at `places`.

    The values are ordinary tensors, so a loss may use them. While `f` runs, a `checkpoint` keeps its
    activations, and an inner `jit` runs as part of its caller. A place inside the engine's own compiler,
    such as `jax.jit`, is refused.

    Args:
        f: Any function that calls layers, or a model.
        places: A place from `output_of` or `input_of`, or a nest of them. The values are shaped like it.

    Examples:
        >>> model = keras.Sequential([keras.layers.ReLU(), keras.layers.Rescaling(10.0)])
        >>> y, hidden = mg.capture(model, mg.output_of(model.layers[0]))(ops.array([[2.0]]))
        >>> float(y[0, 0]), float(hidden[0, 0])
        (20.0, 2.0)
    """
    require_function(f)
    leaves, structure = nests.flatten(places)
    for leaf, path in zip(leaves, nests.paths(structure, "places"), strict=True):
        if not isinstance(leaf, Place):
            raise TypeError(
                f"`capture` takes places, but {path} is {leaf!r:.60}. Write `multigrad.output_of(layer)`."
            )

    @uncompiled
    def capturing(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if any(isinstance(x, keras.KerasTensor) for x in nests.flatten((args, kwargs))[0]):
            raise TypeError(
                "`capture` got a symbolic KerasTensor. Call it inside a layer's `call`."
            )
        result, runs = recording(functools.partial(f, *args, **kwargs), leaves, Stage.CAPTURE)
        values = [
            place.among([run.value for run in each])
            for place, each in zip(leaves, runs, strict=True)
        ]
        return result, nests.unflatten(structure, values)

    return capturing


def substitute(f: Callable[..., Result], place: Place, value: Any) -> Callable[..., Result]:
    """Returns `f` with this value in the place, which must be shaped as `capture` gives it."""
    if isinstance(place.call, int) and place.call < 0:
        raise ValueError(
            f"`{place}` counts from the end, which is not known in time. Count from 0."
        )
    by_run = dict(enumerate(value)) if place.call == "all" else {place.call or 0: value}

    def change(_: int, run: int, own: Any) -> Any:
        return by_run.get(run, own)

    return lambda *args: recording(functools.partial(f, *args), [place], Stage.REWRITE, change)[0]


def recording(
    function: Callable[[], Result],
    places: Sequence[Place],
    stage: Stage,
    change: Callable[[int, int, Any], Any] = lambda place, run, value: value,
) -> tuple[Result, list[list[Run]]]:
    """Calls the function. Returns its result, and for each place all the runs of its layer.

    Except when capturing, each value is replaced by `change(index of the place, index of the run, value)`.
    """
    runs: list[list[Run]] = [[] for _ in places]
    entry, build, repeated = calling_frame(), running_build(), _repeating()
    depth, was_tracing = len(mode().enclosures), plugin().is_tracing()

    def engine_enclosure() -> str | None:
        if not repeated and (where := _repeating()):
            return f"{where}. {_OWN}"
        if not was_tracing and plugin().is_tracing():
            return f"code that the engine compiles. {_OWN}"
        return None

    def note(index: int, value: Any) -> Any:
        if running_build() is not build:  # Keras calls a new layer once more, for its shapes.
            return value
        place = places[index]
        if where := enclosure_since(entry, depth) or engine_enclosure():
            raise RefusedValue.of("closure", f"`{place}` can't be taken out of {where}")
        leaves, structure = nests.flatten(value)
        tensors = nests.unflatten(structure, tensors_of(leaves, structure, repr(place)))
        runs[index].append(Run(tensors))
        return value if stage is Stage.CAPTURE else change(index, len(runs[index]) - 1, tensors)

    visits = [
        Visit(place.layer, place.side, stage, functools.partial(note, index), runs[index])
        for index, place in enumerate(places)
    ]
    with plugin().setting("compiled code"):  # On torch, a later `h += x` would edit a kept value.
        return run_rewired(function, "places", visits), runs


def enclosure_since(entry: FrameMark, depth: int) -> str | None:
    """Names a loop, map or op entered since `entry` that no value can leave, if there is one.

    `depth` is the number of the mode's enclosures at that time.
    """
    if entered := mode().enclosures[depth:]:
        return _ENCLOSURES[entered[-1]]
    return next(filter(None, map(_TRACING.get, modules_since(entry))), None)


def _repeating() -> str | None:
    return plugin().repeats("weight", []) or plugin().repeats("pullback", [])
