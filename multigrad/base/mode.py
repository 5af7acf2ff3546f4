"""The mode: what is running around this code.

It is one frozen record per thread. A block replaces the record with a changed copy, and puts the old
one back. Engines and Keras keep their traces, tapes and scopes by thread too, and `torch.compile`
can read a thread's attribute, which it can't do with a context variable.
"""

import enum
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from multigrad.base.keras_internals import KERAS_STATE, call_state, current_scope, set_call_state
from multigrad.base.stateless_trainer import refill_variables

P = ParamSpec("P")
Result = TypeVar("Result")
Enclosure = Literal["loop", "map", "recurrent"]


class Pull(enum.Enum):
    """What the running backward pass is for.

    Forward mode is two reverse passes. The first pulls zeros back through the function, and is said to
    be *transposing*. The second differentiates that pullback by its cotangent, which gives the tangent.
    """

    UNKNOWN = enum.auto()  # No transform of ours has started it.
    GRADIENT = enum.auto()
    FORWARD_MODE = enum.auto()
    IN_PLACE_OF_REVERSE = enum.auto()  # Forward mode, where it must give what reverse mode would.

    def __init__(self, _: int) -> None:
        self.is_transposing = self.name in ("FORWARD_MODE", "IN_PLACE_OF_REVERSE")


class Mode(NamedTuple):
    """What is running around this code. The defaults describe plain code.

    Attributes:
        pull: What the running backward pass is for.
        forward_mode_errors: A list for each running function that forward mode may go through. It
            collects the reasons why it can't.
        row_marker: Inside `vmap`, a scalar that is always true, and that the engine takes to differ by row.
        watches: One for each function that a transform is differentiating.
        scopes: Those that only watch the variables, from the outermost inwards.
        reach: Gives the Python values that the function of the innermost loop, checkpoint or map can reach.
        enclosures: The loops and maps of ours that no value can leave, outermost first.
        carried: In a trace that may yet be abandoned, the `id`s of the variables that can leave it.
        is_in_wrt: Whether a `wrt=` is running its function.
        tapped: For each derivative by places that is pulling, the cotangents that its taps have noted.
        is_probing: Whether the values are made up.
        losses: On made-up values, a list that collects the loss of each `wrt=`.
        sees_all_rows: Whether the code sees the whole batch. `None` leaves that to the plugin.
        shard: This replica's rows, in a model's own step.
        stepping: The stateful layer whose `step` is running.
        is_applying: Whether an optimizer's `apply` is running, which may call another one's.
        looks: The loss that an optimizer may evaluate again.
        is_made_outside: Whether new variables are being made outside the code that needs them.
        is_refilling: Whether a stateless trainer is giving the variables their values back.
        workers: The pools and timers of host ops that are waiting for this code.
        has_effects: In a plugin's `host_call`, whether the call draws or changes some state.
        journal: In a function that may be run again, what keeps or repeats the answers of the host.
        is_full_precision: Whether products of float32 values must keep all their digits.
        is_rewired: Whether hooks see or change what a model computes, which nothing compiled may keep.
        visits: By a layer's `id`, what sees or changes its input and its output, in the order of acting.
        visited: The innermost of those layers that is running.
        paused: The replacements of activations that leave the running code alone.
        handlers: By a hook's name, what its calls pass through, from the outermost block inwards.
        notes: What a plugin keeps for the length of a block, by names of its own.
    """

    pull: Pull = Pull.UNKNOWN
    forward_mode_errors: tuple[list[Exception], ...] = ()
    row_marker: Any = None
    watches: tuple[Any, ...] = ()
    scopes: tuple[Any, ...] = ()
    reach: Callable[[], Any] | None = None
    enclosures: tuple[Enclosure, ...] = ()
    carried: Container[int] | None = None
    is_in_wrt: bool = False
    tapped: Mapping[object, dict[Any, Any]] = {}
    is_probing: bool = False
    losses: list[Any] | None = None
    sees_all_rows: bool | None = None
    shard: Any = None
    stepping: Any = None
    is_applying: bool = False
    looks: Any = None
    is_made_outside: bool = False
    is_refilling: bool = False
    workers: tuple[object, ...] = ()
    has_effects: bool = False
    journal: Callable[..., Any] | None = None
    is_full_precision: bool = False
    is_rewired: bool = False
    visits: Mapping[int, tuple[Any, ...]] = {}
    visited: Any = None
    paused: tuple[object, ...] = ()
    handlers: Mapping[str, tuple[Callable[..., Any], ...]] = {}
    notes: Mapping[str, Any] = {}

    def run(self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Calls the function in this mode.

        However the call ends, no block or scope of its own stays open: Ctrl-C can skip an `__exit__`,
        but can't land between these stores. If it fails, a stateless trainer keeps its weights.
        """
        outer, scope, of_call = thread.mode, current_scope(), call_state()
        try:
            thread.mode = self
            return function(*args, **kwargs)
        except BaseException:
            set_call_state(of_call)
            refill_variables()
            raise
        finally:
            thread.mode, KERAS_STATE.GLOBAL_STATE_TRACKER.stateless_scope = outer, scope


_POSITIONS = {name: index for index, name in enumerate(Mode._fields)}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = Mode()


thread = _Thread()  # Hot paths read `thread.mode`, to save a call.


def mode() -> Mode:
    """Returns what is running around this code."""
    return thread.mode


class Block:
    """A `with` block in another mode."""

    __slots__ = ("inner", "outer")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        values = list(
            thread.mode
        )  # `_replace` takes three times as long, and eager code comes here often.
        for name, value in fields.items():
            values[_POSITIONS[name]] = value
        self.inner = tuple.__new__(Mode, values)

    def __enter__(self) -> None:
        self.outer, thread.mode = thread.mode, self.inner

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A generator that Ctrl-C left open is closed at some later time, in another mode.
        if kind is not GeneratorExit or thread.mode is self.inner:
            thread.mode = self.outer


def changed(**fields: Any) -> Block:
    """A block in which these fields of the mode have other values."""
    return Block(fields)


def enclosed_in(enclosure: Enclosure) -> Block:
    """A block whose code some engine traces, so that only its results can leave it."""
    return Block({"enclosures": (*thread.mode.enclosures, enclosure)})


def noting(**notes: Any) -> Block:
    """A block in which `mode().notes` holds these too."""
    return Block({"notes": {**thread.mode.notes, **notes}})
