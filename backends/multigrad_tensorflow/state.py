"""Variables and steps. State is written unless the call will be run again for its gradient."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import (
    Plugin,
    Tensor,
    Unsupported,
    call_stack,
    given_value,
    in_rnn_cell,
    is_building,
    mode,
    writes_are_held,
)

from multigrad_tensorflow.captures import substituting_captures, substituting_held_writes
from multigrad_tensorflow.exports import under_xla
from multigrad_tensorflow.gaps import inlining_functions, inlining_in_scopes
from multigrad_tensorflow.hooks import CONVERSIONS
from multigrad_tensorflow.replicas import with_whole_gradients

_CUSTOM_GRADIENT_FILE = inspect.unwrap(tf.recompute_grad).__code__.co_filename


class TensorFlowState(Plugin):
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.stop_gradient(self.as_tensor(variable))

    def as_value(self, held: Any) -> Tensor:
        """Reads the variable. An extra node keeps Grappler from moving a later write before the read."""
        value = tf.convert_to_tensor(held)
        if tf.is_symbolic_tensor(value) and value.op.type == "ReadVariableOp" and not under_xla():
            with tf.control_dependencies([value]):
                tf.raw_ops.VarIsInitializedOp(resource=value.op.inputs[0])
        return value

    def copy_on_write(self, variables: Sequence[keras.Variable]) -> None:
        """Refuses a write to a mirrored variable in `jit`. TensorFlow copies on write by itself."""
        for variable in variables if "in_jit" in mode().notes else ():
            if isinstance(variable._value, tf.distribute.DistributedValues):
                raise Unsupported.of(
                    "replicas",
                    f"`multigrad.jit` runs on one device, and can't assign {variable.path!r}, which is "
                    "mirrored. Make it outside the strategy's scope, or train by a step of a "
                    "`multigrad.Model`.",
                )

    def repeats(
        self, use: str, variables: Sequence[keras.Variable], values: Sequence[Tensor] = ()
    ) -> str | None:
        if use == "draw":
            return _where_draws_repeat(variables[0])
        if use in (
            "effect",
            "pullback",
        ):  # A remat's first run is under no tape, and keeps nothing.
            return _where_calls_repeat() if use == "effect" else None
        if use != "read" and (_in_remat() or (use == "state" and in_rnn_cell())):
            return "`keras.remat` or an RNN cell"
        return None

    def run_uncached(self, function: Callable[[], Any], variables: Sequence[keras.Variable]) -> Any:
        with inlining_functions(), substituting_captures(variables):
            return function()

    def traces_for(self, key: Hashable) -> contextlib.AbstractContextManager[None]:
        return inlining_functions()

    def in_own_step(self, model: keras.Model) -> contextlib.AbstractContextManager[None]:
        return with_whole_gradients(self.replicas.position()[1])


@contextlib.contextmanager
def variables_as_values() -> Iterator[None]:
    with CONVERSIONS.by(_read_now), inlining_in_scopes(), substituting_held_writes():
        yield


def _where_calls_repeat() -> str | None:
    if _in_remat() or any("parallel_for" in each.f_code.co_filename for each in call_stack()):
        return "`keras.remat`, `vmap` or `vectorized_map`"
    return None


def _where_draws_repeat(seed: keras.Variable) -> str | None:
    if where := _where_calls_repeat():
        return where
    graph = tf.compat.v1.get_default_graph()
    if writes_are_held() and getattr(graph, "is_control_flow_graph", False) and not is_building():
        given: Any = given_value(seed)
        is_carried = tf.is_symbolic_tensor(given) and given.graph is graph
        if not is_carried:
            return "an RNN cell or a traced loop or branch, while the variables are held fixed"
    return None


def _in_remat() -> bool:
    """Whether `tf.recompute_grad` is running, which only the call stack shows."""
    return any(
        code.co_filename == _CUSTOM_GRADIENT_FILE and "recompute_grad" in code.co_qualname
        for code in (frame.f_code for frame in call_stack())
    )


def _read_now(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = convert(*args, **kwargs)
    return result.value if isinstance(result, keras.Variable) else result
