"""Gives a scope's values to graphs that were traced before it, such as those of a `TFSMLayer`.

A graph reads a variable through a handle that it has captured, and never asks Keras. So it is called
with another handle, whose gradient goes to the scope's value.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from multigrad.extend import Tensor, Unsupported, current_value, is_replaced, variables_read

# Only these make a variable that dies with its handle, tell a tape of a rule, and type a handle's copy.
from tensorflow.python.eager.context import anonymous_name
from tensorflow.python.eager.record import record_operation, stop_recording
from tensorflow.python.ops.handle_data_util import copy_handle_data

from multigrad_tensorflow.exports import under_xla
from multigrad_tensorflow.hooks import GRAPHS

_TIE = {"IdentityN": "MultigradHandleOfValue"}


def substituting_captures(
    variables: Sequence[keras.Variable],
) -> contextlib.AbstractContextManager[None]:
    """A block in which graphs read these variables as Keras does. With none, they may read no weight."""
    if not variables:
        return GRAPHS.by(_refuse_weights)
    return GRAPHS.by(functools.partial(_substitute, variables, _running_function()))


def substituting_held_writes() -> contextlib.AbstractContextManager[None]:
    """A block in which graphs see what a scope has assigned, as an eager loop does until it ends."""
    function = _running_function()

    def substitute(*args: Any, **kwargs: Any) -> Any:
        return _substitute(list(filter(is_replaced, variables_read())), function, *args, **kwargs)

    return GRAPHS.by(substitute)


def _running_function() -> tf.Graph | None:
    """The graph of the `tf.function` that is being traced, as opposed to its loops and branches."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph if graph.building_function else None


def _substitute(
    variables: Sequence[keras.Variable],
    function: tf.Graph | None,
    call: Callable[..., Any],
    graph: Any,
    tensor_inputs: Sequence[Tensor],
    captured_inputs: Sequence[Any],
) -> Any:
    captures = list(captured_inputs)
    # A function that is traced in the block would keep the new handle. Its own call gets one.
    if graph.variables and _running_function() is function:
        # Under a strategy, a graph may capture the distributed variable in place of a handle.
        held = [(each._value, each) for each in variables if each._value is not None]
        owners = {id(key): each for own, each in held for key in (own, own.handle)}
        captures = [_handle_for(owners[id(x)]) if id(x) in owners else x for x in captures]
    return call(graph, tensor_inputs, captures)


def _handle_for(variable: keras.Variable) -> Tensor:
    own, value = variable._value.handle, current_value(variable)
    handle = own
    if is_replaced(variable):
        if under_xla():
            raise Unsupported.of(
                "compile",
                f"The variable {variable.path!r} is read by a TensorFlow graph, as in a `TFSMLayer`, "
                "which under XLA can't be given other values. Compile with `jit_compile=False`.",
            )
        handle = tf.raw_ops.VarHandleOp(
            dtype=value.dtype, shape=value.shape, shared_name=anonymous_name()
        )
        copy_handle_data(own, handle)
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    # As `tf.custom_gradient` does it, which itself refuses a function that uses a variable.
    inputs = [handle, tf.identity(value)]
    with stop_recording(), tf.compat.v1.get_default_graph().gradient_override_map(_TIE):
        outputs = tf.identity_n(inputs)
    record_operation("IdentityN", outputs, inputs, functools.partial(_to_value, None))
    copy_handle_data(own, outputs[0])
    return outputs[0]


@tf.RegisterGradient(_TIE["IdentityN"])
def _to_value(_: tf.Operation | None, of_handle: Any, __: Any) -> list[Tensor | None]:
    return [None, None if of_handle is None else tf.convert_to_tensor(of_handle)]


def _refuse_weights(call: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    seen = {id(each._value) for each in variables_read()}  # As by a graph that was traced just now.
    if hidden := [each for each in graph.trainable_variables if id(each) not in seen]:
        raise Unsupported.of(
            "closure",
            f"The variable {hidden[0].name!r} is read by a TensorFlow graph, as in a "
            "`TFSMLayer`, where multigrad can't find it. Name the weights with `wrt=`, or write that "
            "part with Keras layers.",
        )
    return call(graph, *args, **kwargs)
