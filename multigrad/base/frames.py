"""The one module of `multigrad/` that reads the call stack, for what Keras tells no layer."""

import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import keras
from multigrad.base.keras_internals import DynamicBackend, in_tf_graph

Value = TypeVar("Value")
FrameMark = tuple[int, CodeType]
MarkedStack = list[tuple[FrameMark, str]]
LOOPS = ("fit", "evaluate", "predict")
TRAINER_METHODS = (*LOOPS, "train_on_batch", "test_on_batch", "predict_on_batch")
_ADD_LOSS = inspect.unwrap(keras.Layer.add_loss).__code__
_LAYER_CALL = inspect.unwrap(keras.Layer.__call__).__code__
_RNN_FILE = inspect.getfile(keras.layers.RNN)
_TRAINER_FILE = inspect.unwrap(keras.Model.fit).__code__.co_filename


def call_stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack from `frame`, or from here, outwards."""
    frame = frame or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def layer_adding_loss() -> keras.Layer:
    """The layer whose `add_loss` is running. Keras hands a scope only the loss."""
    return next(frame.f_locals["self"] for frame in call_stack() if frame.f_code is _ADD_LOSS)


def outermost_inputs() -> Any:
    """The positional arguments of the outermost layer that is being called."""
    calls = [frame for frame in call_stack() if frame.f_code is _LAYER_CALL]
    return calls[-1].f_locals["args"] if calls else ()


def running_module(thread: int) -> str:
    """The name of the module whose code another thread is running."""
    frame = sys._current_frames().get(thread)
    return frame.f_globals.get("__name__", "") if frame else ""


def calling_modules() -> set[str | None]:
    """The names of the modules on the call stack."""
    return {frame.f_globals.get("__name__") for frame in call_stack()}


def calling_frame() -> FrameMark:
    """Returns a mark that identifies the caller's frame, without keeping its values alive."""
    return id(frame := sys._getframe(1)), frame.f_code


def modules_since(entry: FrameMark) -> list[str]:
    """The module of each frame, from here outwards as far as a `calling_frame`."""
    frame, names, (address, code) = inspect.currentframe(), list[str](), entry
    while frame is not None and not (frame.f_code is code and id(frame) == address):
        if frame.f_code is as_if_in.__code__:
            earlier = itertools.takewhile(lambda x: x[0] != entry, frame.f_locals["stack"])
            return names + [name for _, name in earlier]
        names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names


def marked_stack() -> MarkedStack:
    """Returns each frame's mark and module, innermost first. Inside `as_if_in`, its stack follows."""
    frame, stack = inspect.currentframe(), MarkedStack()
    while frame is not None:
        if frame.f_code is as_if_in.__code__:
            return [*stack, *frame.f_locals["stack"]]
        stack.append(((id(frame), frame.f_code), frame.f_globals.get("__name__", "")))
        frame = frame.f_back
    return stack


def as_if_in(stack: MarkedStack, function: Callable[..., Value], /, *args: Any) -> Value:
    """Calls the function so that `modules_since` sees `stack` as its callers."""
    return function(*args)


def dataset_backend() -> Any:
    """While `tf.data` is tracing a function, the backend that computes in it. Otherwise `None`."""
    tracer = "tensorflow.python.data.ops.structured_function"
    is_in_dataset = in_tf_graph() and tracer in calling_modules()
    return DynamicBackend("tensorflow") if is_in_dataset else None


def callers_modules(after: Collection[str], until: str) -> Iterator[str]:
    """Yields the callers' modules, innermost first, skipping those in `after` and stopping at `until`."""
    names = (frame.f_globals.get("__name__") or "" for frame in call_stack())
    beyond = itertools.dropwhile(lambda name: name == __name__ or name in after, names)
    yield next(beyond)
    yield from itertools.takewhile(until.__ne__, beyond)


def is_being_made(layer: keras.Layer) -> bool:
    """Whether a constructor of the layer is running. A copy made from its config runs it again."""
    constructors = (each for each in call_stack() if each.f_code.co_name == "__init__")
    return any(frame.f_locals.get("self") is layer for frame in constructors)


def objects_being_built() -> Iterator[Any]:
    """The layers, optimizers and metrics whose `build` is running."""
    frames = (each for each in call_stack() if each.f_code.co_name in ("build", "_maybe_build"))
    return (frame.f_locals.get("self") for frame in frames)


def clones_so_far() -> dict[int, keras.Layer] | None:
    """The copies that a running `clone_model` has made, by the `id` of each original."""
    cloning = (each for each in _copying() if each.f_code.co_name == "wrapped_clone_function")
    return next((frame.f_locals["cache"] for frame in cloning), None)


def loaded_so_far() -> dict[int, keras.Layer]:
    """A dict that lasts as long as the outermost running call that turns a config into an object.

    Keras opens a scope for that only around a `.keras` file, so the dict lives in that call's frame.
    """
    names = ("from_config", "deserialize_keras_object")
    frames = [each for each in _copying() if each.f_code.co_name in names]
    return frames[-1].f_locals.setdefault("multigrad_loaded", {}) if frames else {}


def _copying() -> Iterator[FrameType]:
    """Returns the call stack up to the nearest constructor or `build`, whose own copies are separate."""
    return itertools.takewhile(
        lambda frame: frame.f_code.co_name not in ("__init__", "build"), call_stack()
    )


def noting_code(function: Callable[..., Value], *args: Any) -> tuple[Value, dict[CodeType, str]]:
    """Calls the function. Returns its result, and the module of each Python function that it ran."""
    modules: dict[CodeType, str] = {}

    def note(frame: FrameType, *_: object) -> None:
        modules[frame.f_code] = frame.f_globals.get("__name__") or ""

    outer = sys.gettrace()
    sys.settrace(note)
    try:
        return function(*args), modules
    finally:
        sys.settrace(outer)


class Loop(NamedTuple):
    """One running call of a method of Keras's trainer, such as `fit`."""

    frame: FrameType
    model: keras.Model

    @property
    def method(self) -> str:
        return self.frame.f_code.co_name

    def local(self, name: str) -> Any:
        """One of the call's local variables, or `None` if it isn't set yet."""
        return self.frame.f_locals.get(name)


def running_loops(
    methods: Collection[str] | None = LOOPS, *, all_threads: bool = False
) -> Iterator[Loop]:
    """The running calls of these methods of the trainer, innermost first. `None` means any method.

    Keras tells neither a layer nor an optimizer which model is running it.
    """
    for top in sys._current_frames().values() if all_threads else [None]:
        for frame in call_stack(top):
            code = frame.f_code
            is_wanted = methods is None or code.co_name in methods
            if is_wanted and code.co_filename == _TRAINER_FILE and "self" in frame.f_locals:
                yield Loop(frame, frame.f_locals["self"])


def in_rnn_cell(running: Iterable[CodeType] | None = None) -> bool:
    """Whether a Keras `RNN` is calling its cell. It does so one extra time, to learn a shape.

    A compiler that interprets the callers passes their code as `running`.
    """
    codes = (frame.f_code for frame in call_stack()) if running is None else running
    return any(code.co_filename == _RNN_FILE and "call" in code.co_name for code in codes)
