"""Variables and steps. A new value must be able to leave the trace that made it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from jax._src.interpreters.batching import BatchTrace
from keras.src.backend.jax import trainer  # Its `jit` is NNX's in that mode.
from multigrad.extend import (
    Caller,
    Plugin,
    Scope,
    Tensor,
    call_stack,
    current_scope,
    given_value,
    in_rnn_cell,
    is_building,
    leak_refusal,
    over_batches,
    stacks_batches,
    take_execution,
)

from multigrad_jax.caches import is_frozen, run_uncached, traces_for
from multigrad_jax.host_primitive import has_host_call
from multigrad_jax.versions import running_traces
from multigrad_jax.waiting import finished

_WHERE = (
    "`keras.remat`, a traced loop, branch or map, or a `jax.jit` that does not pass the state to "
    "`stateless_call`"
)
_REMAT_FILE = inspect.unwrap(jax.checkpoint).__code__.co_filename
_copy = jax.jit(functools.partial(jax.tree.map, jax.numpy.copy))


class JaxState(Plugin):
    run_uncached = staticmethod(run_uncached)
    traces_for = staticmethod(traces_for)

    def wait_for(self, tensors: Sequence[Tensor]) -> None:
        finished(lambda: [x for x in map(_primal, tensors) if _trace_of(x) is None])

    def assign(
        self,
        variables: Sequence[keras.Variable],
        values: Sequence[Tensor],
        as_constants: bool = False,
    ) -> None:
        super().assign(variables, list(map(_constant, values)) if as_constants else values)

    def repeats(
        self, use: str, variables: Sequence[keras.Variable], values: Sequence[Tensor] = ()
    ) -> str | None:
        if use == "state":
            return "an RNN cell" if in_rnn_cell() else _where_state_is_lost(variables, values)
        if use == "draw" and not is_building():
            # An earlier draw of Keras's may have written a value of this trace, which is lost too.
            given = given_value(variables[0])
            seed = variables[0].value if given is None else given
            is_lost = _trace_of(seed) is not _current_trace() or _in_map()
            return f"an RNN cell, {_WHERE}" if is_lost else None
        if use in ("effect", "pullback"):
            if any(frame.f_code.co_filename == _REMAT_FILE for frame in call_stack()):
                return "`keras.remat` or a checkpoint"
            return "`vectorized_map`" if use == "effect" and _in_map() else None
        if use == "read" and any(map(is_frozen, variables)):
            return None if is_building() or self.frozen_file() else "`jax.jit`"
        return None  # A remat runs the Python code once, and repeats only its trace.

    @contextlib.contextmanager
    def in_own_step(self, model: keras.Model) -> Iterator[None]:
        yield
        here, scope = _current_trace(), current_scope()
        assert isinstance(scope, Scope)
        if any(_trace_of(value) not in (here, None) for value in scope.new_values()):
            raise leak_refusal(f"The step of {type(model).__name__}")

    def trainer_function(
        self,
        model: keras.Model,
        step: Callable[..., Any],
        variables: Sequence[Sequence[keras.Variable]] = (),
        concatenate: bool = False,
    ) -> Callable[..., Any]:
        layout = None
        if variables and keras.distribution.distribution() is not None:
            layout = None, tuple([each.value.sharding for each in group] for group in variables)
        if model.jit_compile and not (model.run_eagerly or stacks_batches()):
            step = trainer.jit(step, donate_argnums=0, out_shardings=layout)
        return over_batches(model, step, concatenate, layout)

    def protect_step(
        self, model: keras.Model, function: Callable[..., Any], caller: Caller
    ) -> Callable[..., Any]:
        """Keeps a step that calls the host from donating its state, which a failure would then lose."""

        def execute(state: Any, data: list[Any]) -> Any:
            return function(state, iter(data))

        undonated = jax.jit(execute)  # Only the outermost `jit` can donate.
        is_examined = False

        def run(state: Any, data: list[Any]) -> Any:
            nonlocal is_examined
            if model.run_eagerly or not model.jit_compile:
                return execute(state, data)
            if model.steps_per_execution > 1:  # Its last batches come in a list that `jit` refuses.
                return execute(_copy(state), data)
            if not (is_examined or caller.calls_host):  # The call may lie in a trace that JAX kept.
                caller.calls_host = has_host_call(undonated.trace(state, data).jaxpr)
                is_examined = True
            return (undonated if caller.calls_host else execute)(state, data)

        return lambda state, batches: finished(lambda: run(state, take_execution(model, batches)))


def _where_state_is_lost(
    variables: Sequence[keras.Variable], values: Sequence[Tensor]
) -> str | None:
    here = _current_trace()
    if is_building():
        # JAX caches a body's trace, so one made now would later run in place of the real call.
        return _WHERE if here is not None and here.frame.debug_info.traced_for != "jit" else None
    for variable, value in zip(variables, values, strict=True):
        if _trace_of(variable.value) is not here or _trace_of(_constant(value)) not in (here, None):
            return _WHERE
    return None


def _current_trace() -> Any:
    """Returns the trace that is staging code, if any, as the one that a new constant belongs to."""
    return _trace_of(jax.lax.iota("int32", 1))


def _in_map() -> bool:
    return any(isinstance(trace, BatchTrace) for trace in running_traces())


def _constant(x: Tensor) -> Tensor:
    return _primal(jax.lax.stop_gradient(x))


def _primal(x: Tensor) -> Tensor:
    while hasattr(x, "primal"):
        x = x.primal
    return x


def _trace_of(x: Tensor) -> Any:
    """Returns the trace that a value belongs to. JAX has no public way to tell."""
    return getattr(_primal(x), "_trace", None)
