"""What loops and checkpoints share: the rules for the user's function, and writes that happen at the end."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import in_stateless_scope, with_mask_of
from multigrad.base.mode import changed
from multigrad.engine.host_calls import raising_original_errors
from multigrad.engine.plugin import plugin
from multigrad.engine.tensors import is_tensor
from multigrad.variables.compiled_code import run_as_compiled
from multigrad.variables.functional import functional
from multigrad.variables.python_state import PythonState

Result = TypeVar("Result")


def run_body(
    label: str, remedy: str, bodies: Sequence[Callable[..., Any]], run: Callable[[], Result]
) -> Result:
    """Returns `run()`, which hands the user's functions to the engine. If that fails, nothing changes."""
    python = PythonState(label, [("f", body) for body in bodies], remedy)
    with changed(body=tuple(bodies)), raising_original_errors():
        pure = functional(run_as_compiled, differentiated_by=label)
        result, scope = python.run(pure, [], label, remedy, run)
        if scope.written and not in_stateless_scope():
            # A result may be a variable's own memory, which is about to change in place.
            result = nests.map_leaves(lambda x: _copied(x) if is_tensor(x) else x, result)
            plugin().wait_for(scope.new_values())
    scope.pass_all_on()
    return result


def _copied(x: Any) -> Any:
    return with_mask_of(x, ops.copy(x))
