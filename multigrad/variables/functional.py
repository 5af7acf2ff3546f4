"""Turns a function that uses variables into a pure function of their values.

`lift`, `wrt=`, `jit`, the loops, the drivers, `record_model` and a stateless trainer's own steps all run
the user's code through `functional`.

An engine's cached trace would not see the new values, so the function runs through `Plugin.run_uncached`.
"""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import keras
from keras import ops
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.hooks import DRAWS, TORCH_MODULES
from multigrad.base.keras_internals import in_stateless_scope, own_value
from multigrad.base.mode import Block, Mode, changed
from multigrad.base.stateless_trainer import State
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.variables.scope import Scope, current_value

Result = TypeVar("Result")


class Outcome(NamedTuple, Generic[Result]):
    """What a pure call gave, and the scope that holds its reads, its writes and its added losses."""

    result: Result
    scope: Scope


def functional(
    f: Callable[..., Result],
    variables: Sequence[keras.Variable] = (),
    *,
    writes: Literal["hold", "pass"] = "hold",
    differentiated_by: str | None = None,
    are_own: bool = False,
) -> Callable[..., Outcome[Result]]:
    """Returns `pure(values, *args)`, which runs `f(*args)` with `values` in place of the variables.

    With no variables, a call finds those that `f` uses, and changes none.

    Args:
        f: Any function.
        variables: Those to give values.
        writes: As for `Scope`.
        differentiated_by: Names the caller in errors, if it takes a gradient by the values. Code that
            would not see them on the way back is then refused.
        are_own: As for `Scope`.
    """

    # Where writes pass, the values last only for the call, and a frozen one matters on the way back too.
    varied = [each for each in variables if each.trainable or writes == "pass"]

    def pure(values: Tensors, /, *args: Any, **kwargs: Any) -> Outcome[Result]:
        pairs = zip(variables, values, strict=True)
        call = functools.partial(f, *args, **kwargs)
        if variables:
            call = functools.partial(plugin().run_uncached, call, variables)
        if differentiated_by is None:
            scope = Scope(pairs, writes=writes)
            return Outcome(scope.run(call), scope)
        # Code that runs again on the way back gets the variables themselves.
        guard = _Guard(differentiated_by, varied, are_own and not in_stateless_scope())
        watchers: dict[str, Any] = {"on_read": guard.read, "on_write": guard.write}
        scope = Scope(pairs, writes=writes, is_differentiated=True, are_own=are_own, **watchers)
        guard.written = scope.written
        with TORCH_MODULES.by(guard.call_module):
            return Outcome(scope.run(call), scope)

    return pure


def run_on_groups(
    f: Callable[[], Result],
    groups: Sequence[Sequence[keras.Variable]],
    state: State,
    if_unlisted: Callable[[str], str],
) -> tuple[Result, State]:
    """Runs `f` as a stateless trainer's step. Returns its result, and the groups' new values.

    A write to any other variable is refused, with the message that `if_unlisted` gives for its path.
    """
    result, scope = functional(f, list(itertools.chain(*groups)))(list(itertools.chain(*state)))
    if lost := scope.written.keys() - scope.state_mapping.keys():
        raise RefusedValue.of("step", if_unlisted(scope.written[lost.pop()][0].path))
    return result, tuple(list(map(scope.get_current_value, group)) for group in groups)


class _Guard:
    """Refuses uses of the variables that a gradient by their values would miss."""

    def __init__(self, user: str, variables: Sequence[keras.Variable], are_own: bool) -> None:
        self.user = user
        self.varied = set(map(id, variables))
        # Those that would be found with another value, if they were read again later.
        self.replaced: Container[int] = () if are_own else self.varied
        self.written: Container[int] = ()

    def read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if id(variable) in self.replaced or id(variable) in self.written:
            self._refuse_remat(variable)
        return value

    def write(self, variable: keras.Variable, value: Tensor) -> None:
        self._refuse_remat(variable)

    def _refuse_remat(self, variable: keras.Variable) -> None:
        if plugin().repeats("weight", [variable]):
            raise Unsupported.of(
                "derivative",
                f"On this backend, {self.user} can't differentiate a model that uses "
                f"{variable.path!r} inside `keras.remat` or a `RematScope`. Do without it, or pass "
                "`weight.value` to the function as a positional argument.",
            )

    def call_module(
        self, proceed: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any
    ) -> Any:
        if self.varied.intersection(map(id, layer.weights)):
            raise Unsupported.of(
                "derivative",
                f"{self.user} can't differentiate by the weights of {layer.name!r}, a torch module, which "
                "reads them behind Keras's back. Freeze it, or write it with Keras layers.",
            )
        return proceed(layer, *args, **kwargs)


def rehearse(f: Callable[[], Any], known: Sequence[keras.Variable] = ()) -> Scope:
    """Runs `f` only to build its layers and find its variables. Returns the scope that saw them."""

    def traced(variable: keras.Variable, value: Tensor) -> Tensor:
        """Copies a variable's own value. In a trace the copy is traced, so host code doesn't run on it."""
        return ops.copy(value) if value is own_value(variable) else value

    scope = Scope([(each, ops.copy(current_value(each))) for each in known], on_read=traced)
    with changed(carried=()):
        scope.run(plugin().run_uncached, f, ())
    scope.take_losses()
    return scope


def noticing_dropout(on_draw: Callable[[], None]) -> Block:
    """A block that calls `on_draw` before dropout draws a new mask. Other draws are writes to a seed."""

    def notice(
        proceed: Callable[..., Any], x: Any, rate: Any, noise_shape: Any = None, seed: Any = None
    ) -> Any:
        is_off = isinstance(rate, (int, float)) and not rate
        if not is_off and (seed is None or isinstance(seed, keras.random.SeedGenerator)):
            on_draw()
        return proceed(x, rate, noise_shape=noise_shape, seed=seed)

    return DRAWS["dropout"].by(notice)


def probe(f: Callable[..., Result], *args: Any) -> Result:
    """Runs `f` on made-up values, with all writes held and host calls refused.

    `f` runs on a new thread, which is outside every trace, tape and scope.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Mode(is_probing=True).run, lambda: Scope().run(f, *args)).result()
