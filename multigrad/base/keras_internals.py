"""The one module of `multigrad/` that imports `keras.src` or reads the call stack.

`tests/ops/test_private_hooks.py` names each hook that a new Keras has moved.
"""

import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Generic, NamedTuple, TypeVar

import keras

# Keras has no public way to ask whether it is building a model, or holding back assignments.
from keras.src.backend.common.stateless_scope import in_stateless_scope as _in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

Value = TypeVar("Value")
LOOPS = ("fit", "evaluate", "predict")
_RNN_FILE = inspect.getfile(keras.layers.RNN)
_TRAINER_FILE = inspect.unwrap(keras.Model.fit).__code__.co_filename


def is_building() -> bool:
    """Whether Keras is only inferring shapes, from placeholders or made-up values."""
    return in_symbolic_scope()


def in_stateless_scope() -> bool:
    """Whether a scope is holding back assignments to variables."""
    return _in_stateless_scope()


class Untracked(Generic[Value]):
    """Holds a value where Keras neither rewrites its containers nor saves what is in them."""

    def __init__(self, value: Value) -> None:
        self.value = value


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and each layer within it, once. Keras lists sublayers publicly only for models."""
    return root._flatten_layers()


def weights_of(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for."""
    return optimizer._trainable_variables


def loss_tracker(model: keras.Model) -> keras.Metric:
    """The metric that averages the loss. Each `compile` makes a new one."""
    return model._loss_tracker  # A model may leave it out of `metrics`.


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack from `frame`, or from here, outwards."""
    frame = frame or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


class Loop(NamedTuple):
    """One running call of a method of Keras's trainer, such as `fit`."""

    frame: FrameType
    model: keras.Model


def running_loops(
    methods: Collection[str] | None = LOOPS, *, all_threads: bool = False
) -> Iterator[Loop]:
    """The running calls of these methods of the trainer, innermost first. `None` means any method.

    Keras tells neither a layer nor an optimizer which model is running it.
    """
    for top in sys._current_frames().values() if all_threads else [None]:
        for frame in callers(top):
            code = frame.f_code
            is_wanted = methods is None or code.co_name in methods
            if is_wanted and code.co_filename == _TRAINER_FILE and "self" in frame.f_locals:
                yield Loop(frame, frame.f_locals["self"])


def in_rnn_cell(running: Iterable[CodeType] | None = None) -> bool:
    """Whether a Keras `RNN` is calling its cell. It does so one extra time, to learn a shape.

    A compiler that interprets the callers passes their code as `running`.
    """
    codes = (frame.f_code for frame in callers()) if running is None else running
    return any(code.co_filename == _RNN_FILE and "call" in code.co_name for code in codes)
