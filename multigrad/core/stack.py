"""Reads from the call stack what Keras tells in no other way."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

import keras

_RNN_FILE = inspect.getfile(keras.layers.RNN)


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack from `frame`, or from here, outwards."""
    frame = frame or inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_rnn_cell(running: Iterable[CodeType] | None = None) -> bool:
    """Keras runs a cell one extra time, to learn its output's shape.

    A compiler that interprets the callers passes their code as `running`.
    """
    codes = (frame.f_code for frame in callers()) if running is None else running
    return any(code.co_filename == _RNN_FILE and "call" in code.co_name for code in codes)
