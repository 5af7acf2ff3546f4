"""Writes state, unless the call will be run again for its gradient."""

import inspect
from collections.abc import Sequence

import keras
import tensorflow as tf
from multigrad.extend import Plugin, Tensor, state_refusal
from multigrad.extend._bundled import callers, in_rnn_cell

_CUSTOM_GRADIENT_FILE = inspect.unwrap(tf.recompute_grad).__code__.co_filename


class TensorFlowVariables(Plugin):
    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        if self.in_remat() or in_rnn_cell():
            raise NotImplementedError(state_refusal(label, "`keras.remat` or an RNN cell"))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(tf.stop_gradient(value))

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.stop_gradient(self.as_tensor(variable))

    def in_remat(self) -> bool:
        """`tf.recompute_grad` leaves no sign of itself but its frame on the call stack."""
        return any(
            code.co_filename == _CUSTOM_GRADIENT_FILE and "recompute_grad" in code.co_qualname
            for code in (frame.f_code for frame in callers())
        )
