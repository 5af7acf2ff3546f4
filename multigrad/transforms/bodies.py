"""What loops and checkpoints share: the rules for the user's function, and writes that happen at the end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import (
    in_layer_call,
    in_stateless_scope,
    own_value,
    with_mask_of,
)
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import is_tensor
from multigrad.transforms.watch import in_transform
from multigrad.variables.body_reach import present_reach, reaching
from multigrad.variables.compiled_code import run_as_compiled
from multigrad.variables.functional import functional
from multigrad.variables.python_state import PythonState
from multigrad.variables.scope import Scope

Result = TypeVar("Result")


def run_body(label: str, remedy: str, bodies: Sequence[Any], run: Callable[[], Result]) -> Result:
    """Returns `run()`, under the rules of compiled code. Writes to variables happen only if it succeeds.

    `run` hands the user's functions to the engine. `bodies` are those functions, and their static
    arguments.
    """
    with reaching(*bodies), raising_original_errors():
        python = PythonState(label, present_reach(), remedy)
        pure = functional(run_as_compiled, differentiated_by=label)
        result, scope = python.run(pure, [], label, remedy, _copying_state(run))
        if scope.written and not in_stateless_scope():
            # A result may be a variable's own memory, which is about to change in place.
            result = nests.map_leaves(lambda x: _copied(x) if is_tensor(x) else x, result)
            plugin().wait_for(scope.new_values())
    scope.pass_all_on()
    return result


def _copying_state(run: Callable[[], Result]) -> Callable[[], Result]:
    """Makes `run` read copies of non-trainable variables.

    An eager gradient may need their old values after they have changed in place.
    """
    if not in_transform() and not in_layer_call():
        return run
    copies: dict[int, Tensor] = {}

    def read(variable: keras.Variable, value: Tensor) -> Tensor:
        if variable.trainable or value is not own_value(variable) or plugin().is_tracing():
            return value
        if id(variable) not in copies:
            copies[id(variable)] = ops.copy(value)
        return copies[id(variable)]

    return functools.partial(Scope(writes="pass", on_read=read).run, run)


def _copied(x: Any) -> Any:
    return with_mask_of(x, ops.copy(x))
