"""Writes state, unless the call will be run again for its gradient."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Plugin, Tensor, is_building, state_refusal
from multigrad.extend._bundled import (
    callers,
    draw_refusal,
    in_rnn_cell,
    is_carried,
    writes_are_held,
)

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

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        graph = tf.compat.v1.get_default_graph()
        if self.in_remat() or any("parallel_for" in each.f_code.co_filename for each in callers()):
            raise NotImplementedError(
                draw_refusal(label, "`keras.remat`, `vmap` or `vectorized_map`")
            )
        if (
            writes_are_held()
            and not is_carried(seed)
            and getattr(graph, "is_control_flow_graph", False)
            and not is_building()
        ):
            where = "an RNN cell or a traced loop or branch, while the variables are held fixed"
            raise NotImplementedError(draw_refusal(label, where))

    def as_value(self, held: Any) -> Tensor:
        return tf.convert_to_tensor(held)

    def in_remat(self) -> bool:
        """`tf.recompute_grad` leaves no sign of itself but its frame on the call stack."""
        return any(
            code.co_filename == _CUSTOM_GRADIENT_FILE and "recompute_grad" in code.co_qualname
            for code in (frame.f_code for frame in callers())
        )
