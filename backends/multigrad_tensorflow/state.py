"""Writes state, unless the call will be run again for its gradient."""

import inspect
from collections.abc import Sequence

import keras
import tensorflow as tf
from multigrad.extend import Tensor, in_rnn_cell, state_refusal

_CUSTOM_GRADIENT_FILE = inspect.unwrap(tf.recompute_grad).__code__.co_filename


def write(label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    if _in_recompute_grad() or in_rnn_cell():
        raise NotImplementedError(state_refusal(label, "`keras.remat` or an RNN cell"))
    for variable, value in zip(variables, values, strict=True):
        variable.assign(tf.stop_gradient(value))


def _in_recompute_grad() -> bool:
    """It leaves no sign of itself but its frame on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _CUSTOM_GRADIENT_FILE and "recompute_grad" in code.co_qualname:
            return True
        frame = frame.f_back
    return False
