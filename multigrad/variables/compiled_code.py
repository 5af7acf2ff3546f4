"""The rules of compiled code, which hold whether or not the engine compiles it.

`jit`, own steps, loops and checkpoints run the user's function by them. An optimizer or a metric is built
at its first use, a branch of `ops.cond` may assign, and Python can't branch on a tensor.

In `jit` and an own step, a watching scope finds the variables (`usage.py`). JAX first runs the function for
shapes alone, which builds its optimizers, and then compiles it as a function of the variables' values.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from multigrad.base import hooks
from multigrad.base.bytecode import names_in
from multigrad.base.errors import Refusal, RefusedType, RefusedValue, Unsupported
from multigrad.base.frames import callers_modules
from multigrad.base.keras_internals import (
    FRAMEWORKS,
    global_seed_generator,
    in_scope,
    is_ours,
    weights_of,
)
from multigrad.base.mode import changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import can_gather_rows
from multigrad.variables.carrier import cond_with_writes, switch_with_writes
from multigrad.variables.models import build_on_weights, innermost
from multigrad.variables.scope import (
    Scope,
    announce_writes,
    run_unwatched,
    unwatched,
    writes_are_held,
)

Result = TypeVar("Result")
_BRANCH = "A tensor is used as a Python `bool`."
# What the engines say, as that is all that Keras keeps when it wraps an error.
_NEEDS_A_VALUE = re.compile(
    "TracerBoolConversionError|boolean conversion of traced|as a Python `bool`"
    "|Abstract tracer value encountered|called on traced array|symbolic tf.Tensor .*to a numpy array"
    "|'SymbolicTensor' object (has no attribute 'numpy'|cannot be interpreted as an integer)"
    "|not 'SymbolicTensor'|len is not well defined for a symbolic"
)
_LEAKED = re.compile(
    "Encountered an unexpected tracer|is out of scope and cannot be used here"
    "|eval an array without a primitive"
)
_OF_AN_OP = ("multigrad.core.", "multigrad.foreign.", keras.layers.TorchModuleWrapper.__module__)


def run_as_compiled(
    label: str, remedy: str | None, function: Callable[..., Result], *args: Any
) -> Result:
    """Calls the function by the rules of compiled code.

    Args:
        label: Names the function in errors.
        remedy: Tells the user how to keep it from being traced. With `None` it never is, and may branch in
            Python.
    """
    outer, handlers = mode().handlers, {}
    if hooks.METRIC_VARIABLES.name not in outer:
        handlers.update(_HANDLERS)
    if remedy and hooks.CONDITIONS.name not in outer:
        handlers[hooks.CONDITIONS] = _refuse_branch
    try:
        with changed(handlers=hooks.with_handlers(handlers)), plugin().setting("compiled code"):
            return function(*args)
    except Exception as error:
        if refusal := refusal_for(error, label, remedy):
            raise refusal from error
        raise


def refusal_for(error: Exception, label: str, remedy: str | None) -> Refusal | None:
    """Returns the refusal for an engine's error about a trace, or `None` for any other error."""
    text = f"{type(error).__name__} {error}"
    if "[multigrad: " in text:
        return None
    if remedy and _NEEDS_A_VALUE.search(text):
        return RefusedType.of(
            "compile",
            f"{label} branches in Python on a tensor, or takes its value, which it doesn't have yet when "
            "it is compiled. Use `keras.ops.cond` or `keras.ops.where` to branch, `keras.ops.take` to "
            f"index an array, and `assign` to copy weights, {remedy}",
        )
    if "only supports singleton tf.Variables" in text:
        return new_variable_refusal(label)
    return leak_refusal(label) if _LEAKED.search(text) else None


def new_variable_refusal(label: str) -> Refusal:
    return RefusedValue.of(
        "impure",
        f"{label} makes a variable, or a layer, optimizer, metric or seed generator that has one. Compiled, "
        "it would do so only once. Make that outside, and build any layer that it doesn't name.",
    )


def leak_refusal(label: str) -> Refusal:
    return Unsupported.of(
        "state",
        f"{label} assigns a variable, or keeps a tensor, inside `ops.scan`, another traced loop of "
        "Keras's or `keras.remat`, which that value can't leave. Use `multigrad.scan`, "
        "`multigrad.while_loop` or `multigrad.checkpoint`.",
    )


def made_outside(make: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Makes variables at once, outside the trace and the scopes of the code that needs them."""
    with plugin().setting("outside traces"), unwatched(), changed(is_made_outside=True):
        return in_scope(None, functools.partial(make, *args, **kwargs))


def called_by_engine_code(handler_module: str) -> bool:
    """Whether a hook's caller is Keras, an engine or an op's own code, which go by the engine's rules."""
    modules = callers_modules(after=(handler_module, hooks.__name__, __name__), until=__name__)
    caller = next(modules)
    is_library = caller.partition(".")[0] in FRAMEWORKS or is_ours(caller)
    return is_library or any(module.startswith(_OF_AN_OP) for module in modules)


def _refuse_branch(as_bool: Callable[[Any], bool], tensor: Any) -> bool:
    """Refuses the user's `if tensor:` on an eager engine, since a tracing engine could not run it."""
    if plugin().is_tracing() or called_by_engine_code(__name__):
        return as_bool(tensor)
    raise TypeError(_BRANCH)


def _apply(
    apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    if mode().is_applying:
        return apply(optimizer, grads, trainable_variables)
    if mode().shard is None and can_gather_rows():
        raise Unsupported.of(
            "replicas",
            f"The optimizer {optimizer.name!r} is applied on one of several replicas, to the gradient of "
            "its own rows. Do that in a step of a `multigrad.Model`.",
        )
    grads = [plugin().as_tensor(x) if isinstance(x, keras.Variable) else x for x in grads]
    weights = trainable_variables and list(trainable_variables)
    if weights and not optimizer.built:
        made_outside(build_on_weights, optimizer, weights)
    with changed(is_applying=True):
        if writes_are_held():
            return _apply_by_assign(apply, optimizer, grads, weights)
        if mode().shard is None and keeps_old_values(optimizer):
            return apply_to_values(apply, optimizer, grads, weights)
        if optimizer.built:
            announce_writes([*(weights or weights_of(optimizer)), *optimizer.variables])
        with unwatched():  # Keras's updates need the engine's own variables.
            return apply(optimizer, grads, weights)


def keeps_old_values(optimizer: Any) -> bool:
    """Whether the optimizer may use a variable's `value` after updating it, as `ScheduleFreeAdamW` does."""
    steps = (inspect.unwrap(each.update_step) for each in innermost(optimizer))
    return any("value" in names_in(step.__code__).reads for step in steps)


def apply_to_values(apply: Callable[..., Any], *args: Any) -> Any:
    """Calls an optimizer's `apply` so that no variable changes until it has ended."""
    result = (scope := Scope()).run(_apply_by_assign, apply, *args)
    scope.pass_all_on()
    return result


def _apply_by_assign(apply: Callable[..., Any], *args: Any) -> Any:
    with hooks.UPDATES_IN_PLACE.by(_skip_backend_s_method):
        return plugin().compile(apply, "eager")(*args)


def _skip_backend_s_method(
    method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Calls the portable optimizer method in place of the backend's override."""
    owner, name = method.__qualname__.split(".")
    cls = next(each for each in type(optimizer).__mro__ if each.__name__ == owner)
    return getattr(super(cls, optimizer), name)(*args, **kwargs)


_HANDLERS: dict[hooks.Hook, hooks.Handler] = {
    hooks.BRANCHES: cond_with_writes,
    hooks.BUILDS: run_unwatched,
    hooks.GLOBAL_SEEDS: lambda _: made_outside(global_seed_generator),
    hooks.METRIC_VARIABLES: made_outside,
    hooks.SWITCHES: switch_with_writes,
    hooks.UPDATES: _apply,
    hooks.VARIABLE_KEYS: functools.partial(run_unwatched, in_scope, None),
}
