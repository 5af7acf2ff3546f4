"""The scope: runs code with other values in some variables, and sees what it reads and writes."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import keras
from keras import ops
from multigrad.base.errors import RefusedValue
from multigrad.base.frames import layer_adding_loss
from multigrad.base.hooks import READS, RNN_CALLS, RNN_MASKS, TRAINERS, WRITES, with_handlers
from multigrad.base.keras_internals import (
    WithoutAutocast,
    awaits_initializer,
    current_scope,
    has_new_variables,
    ids_of_losses,
    in_scope,
    initialize_new_variables,
    is_building,
    own_value,
)
from multigrad.base.mode import Block, changed, thread
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.variables.trainers import TRAINER_HANDLERS

P = ParamSpec("P")
Result = TypeVar("Result")
_WATCHING = (READS.name, WRITES.name)


class LossSource(NamedTuple):
    """The layer that added a loss, and whether a gradient by weights has had its chance to include it."""

    layer: keras.Layer
    is_counted: bool


class Scope(keras.StatelessScope):
    """Runs a function with its own view of the variables.

    A read finds what the function wrote, or else the entry of `values`, or else what it would have
    found outside. A scope that has no values and passes its writes on only watches. Keras doesn't know
    of that kind, so the code in it can still make variables, add losses and train a model.

    Args:
        values: Pairs of a variable and the tensor that stands in for it.
        writes: "hold" keeps each assignment in the scope. "pass" keeps only those to `values`, so that
            any other happens exactly once, even in a traced loop.
        on_read: Gets each variable that is read, and its value. It returns the value to use, or raises.
        on_write: Gets each variable before it is assigned, and its new value. It raises to refuse.
        is_differentiated: Whether a derivative is being taken inside.
        are_own: Whether `values` are the numbers that a read would have found anyway, as for `wrt=`.

    Attributes:
        reads: By `id`, the variables that were read before any write was held.
        written: By `id`, each variable whose write was held, with its last value.
        write_counts: By `id`, how many writes were held.
        losses: What was passed to `add_loss`.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Tensor]] = (),
        *,
        writes: Literal["hold", "pass"] = "hold",
        on_read: Callable[[keras.Variable, Tensor], Tensor] | None = None,
        on_write: Callable[[keras.Variable, Tensor], None] | None = None,
        is_differentiated: bool = False,
        are_own: bool = False,
    ) -> None:
        # Keras's `__init__` imports two modules and converts each value, which an eager step would feel.
        self.state_mapping = {id(variable): _fitted(variable, x) for variable, x in values}
        self.collect_losses, self.original_scope = True, None
        self.passes_writes, self.is_differentiated = writes == "pass", is_differentiated
        self.on_read, self.on_write, self.are_own = on_read, on_write, are_own
        self.losses: list[Tensor] = []
        self._loss_layers: dict[int, keras.Layer] = {}
        self._counted_losses: set[int] = set()
        self.reads: dict[int, keras.Variable] = {}
        self.written: dict[int, tuple[keras.Variable, Tensor]] = {}
        self.write_counts: dict[int, int] = collections.defaultdict(int)

    def run(self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Calls the function in this scope."""
        if self.passes_writes and not self.state_mapping:
            with _watched_by((*thread.mode.scopes, self)):
                return function(*args, **kwargs)
        if TRAINERS.name not in thread.mode.handlers:
            guarded = thread.mode._replace(handlers=with_handlers(TRAINER_HANDLERS))
            return guarded.run(self.run, function, *args, **kwargs)
        self.original_scope = current_scope()
        try:
            return in_scope(self, self._run_to_the_end, function, *args, **kwargs)
        finally:
            if self.original_scope is None and has_new_variables():
                with plugin().setting("outside traces"):
                    initialize_new_variables()

    def _run_to_the_end(
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        if self.passes_writes or RNN_CALLS.name in thread.mode.handlers:
            result = function(*args, **kwargs)
        else:
            with RNN_CALLS.by(without_idle_masks):
                result = function(*args, **kwargs)
        if current_scope() is not self:
            raise RefusedValue.of(
                "closure",
                "The function called `keras.backend.clear_session`, after which its variables no "
                "longer had the values that multigrad gave them. Call that outside.",
            )
        return result

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        """The variable's value in this scope. Keras calls this for each read."""
        if (key := id(variable)) in self.written:
            value = self.written[key][1]
        else:
            self.reads[key] = variable
            if (value := self.state_mapping.get(key)) is None:
                value = _value_in(self.original_scope, variable)
        return self.on_read(variable, value) if self.on_read else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        """Keras calls this for each assignment."""
        variable, value = update
        if self.on_write:
            self.on_write(variable, value)
        if self.passes_writes and id(variable) not in self.state_mapping:
            return _assign_in(self.original_scope, variable, value)
        # No gradient flows through an assignment. A weight keeps its own, as a real variable does.
        if not variable.trainable:
            value = ops.stop_gradient(value)
        elif self.is_differentiated:
            value = with_gradient_of(self.get_current_value(variable), value)
        self.written[id(variable)] = variable, value
        self.write_counts[id(variable)] += 1
        return None

    def new_values(self) -> list[Tensor]:
        """The last value of each variable whose write was held."""
        return [value for _, value in self.written.values()]

    def pass_on(self, values: Iterable[Tensor]) -> None:
        """Makes the held writes happen here, with `new_values` as they came out of a transform."""
        assign_here([variable for variable, _ in self.written.values()], values)

    def pass_all_on(self) -> None:
        """Makes the held writes and the added losses happen here, as they are."""
        values = self.new_values()
        # One may be the memory of another variable, which is about to change in place.
        self.pass_on(values if writes_are_held() else list(map(ops.copy, values)))
        self.pass_on_losses(self.added_losses())

    def add_loss(self, loss: Tensor) -> None:
        """Keras calls this for each loss that a layer adds."""
        self.losses.append(loss)
        self._loss_layers[id(loss)] = layer_adding_loss()

    def added_losses(self) -> list[Tensor]:
        """Returns the entries of `losses` that their layers still list."""
        return [x for x in self.losses if id(x) in ids_of_losses(self._loss_layers[id(x)])]

    def pass_on_losses(self, values: Iterable[Tensor], are_counted: bool = False) -> None:
        """Adds the losses here, with `added_losses` as they came out of a transform.

        `are_counted` says that a gradient by weights has had its chance to include them.
        """
        add_losses(self.take_losses(are_counted)[1], values)

    def take_losses(self, are_counted: bool = False) -> tuple[list[Tensor], list[LossSource]]:
        """Returns `added_losses` and their sources. Their layers then list them no longer."""
        losses, sources = self.added_losses(), []
        for key in map(id, losses):
            ids_of_losses(self._loss_layers[key]).discard(key)
            is_counted = are_counted or key in self._counted_losses
            sources.append(LossSource(self._loss_layers[key], is_counted))
        return losses, sources

    def would_lose_losses(self) -> bool:
        """Whether a loss was added that no gradient by weights has seen."""
        return any(id(loss) not in self._counted_losses for loss in self.losses)


def with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """The new value of a weight, whose gradient goes to the old one."""
    zero = old - ops.stop_gradient(old)  # But NaN where the old value is not finite.
    return ops.stop_gradient(new) + ops.where(zero == 0, zero, ops.zeros_like(zero))


def without_idle_masks(
    call: Callable[..., Result], rnn: keras.Layer, *args: Any, **kwargs: Any
) -> Result:
    """Runs an RNN's `call`, which in inference then draws nothing."""
    if kwargs.get("training") or any(args[3:4]):
        return call(rnn, *args, **kwargs)
    with RNN_MASKS.by(lambda *_: None):
        return call(rnn, *args, **kwargs)


def assign_here(variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> None:
    """Makes writes that were held happen, in the open scope or to the variables themselves."""
    for variable, value in zip(variables, values, strict=True):
        _assign_in(current_scope(), variable, value)


def add_losses(sources: Iterable[LossSource], values: Iterable[Tensor]) -> None:
    """Adds losses that were taken out of a scope."""
    outer = current_scope()
    for source, value in zip(sources, values, strict=True):
        keras.Layer.add_loss(source.layer, value)
        if isinstance(outer, Scope) and source.is_counted:
            outer._counted_losses.add(id(value))


def announce_writes(variables: Iterable[keras.Variable]) -> None:
    """Tells the watching scopes that these are about to change by other means than `assign`."""
    listeners = [scope.on_write for scope in reversed(thread.mode.scopes) if scope.on_write]
    with unwatched():
        for variable in variables:
            for listener in listeners:
                listener(variable, None)


def unwatched() -> Block:
    """A block that no watching scope sees."""
    return _watched_by(())


def run_unwatched(function: Callable[..., Result], *args: Any) -> Result:
    with unwatched():
        return function(*args)


def _watched_by(scopes: tuple[Scope, ...]) -> Block:
    handlers = thread.mode.handlers
    if not scopes:
        handlers = {name: each for name, each in handlers.items() if name not in _WATCHING}
    elif not thread.mode.scopes:
        handlers = with_handlers({READS: _see_read, WRITES: _see_write})
    return changed(scopes=scopes, handlers=handlers)


def _see_read(proceed: Callable[..., Tensor], variable: keras.Variable) -> Tensor:
    # Keras fails on a variable that its trainer has emptied, so a scope may refuse the read first.
    is_empty = own_value(variable) is None and current_scope() is None
    value = None if is_empty else proceed(variable)
    for scope in thread.mode.scopes:
        if scope.on_read:
            value = scope.on_read(variable, value)
    return proceed(variable) if is_empty else value


def _see_write(proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
    scopes = thread.mode.scopes
    if isinstance(value, keras.Variable):
        value = value.value
    with _watched_by(()):  # Keras's own reads need the engine's variable itself.
        for scope in reversed(scopes):
            if scope.on_write:
                scope.on_write(variable, value)
        return proceed(variable, value)


def _fitted(variable: keras.Variable, value: Any) -> Tensor:
    """A tensor of the variable's dtype. Keras's own scope refuses any other shape."""
    if isinstance(value, plugin().tensor_type):
        held = own_value(variable)
        if held is not None and (value.shape, value.dtype) == (held.shape, held.dtype):
            return value
    with WithoutAutocast():  # Or it would be rounded to the dtype of the layer that is running.
        return keras.StatelessScope([(variable, value)]).state_mapping[id(variable)]


def _value_in(scope: keras.StatelessScope | None, variable: keras.Variable) -> Tensor | None:
    if scope is not None and (value := scope.get_current_value(variable)) is not None:
        return value
    if awaits_initializer(variable) and not is_building():
        with plugin().setting("outside traces"):  # For a layer that is built at its first call.
            initialize_new_variables()
    return own_value(variable)


def _assign_in(scope: keras.StatelessScope | None, variable: keras.Variable, value: Tensor) -> None:
    if scope is None:
        return in_scope(None, variable.assign, ops.stop_gradient(value))
    # Not by `assign`, which an enclosing `wrt=` would take for the user's own.
    return scope.add_update((variable, value))


def current_value(variable: keras.Variable) -> Tensor:
    """What a read would find, before any cast for mixed precision."""
    if (value := _value_in(current_scope(), variable)) is None:  # Keras is building.
        return plugin().as_tensor(variable)
    for scope in thread.mode.scopes:
        if scope.on_read:
            value = scope.on_read(variable, value)
    return plugin().as_tensor(value)


def given_value(variable: keras.Variable) -> Tensor | None:
    """What a read would find if the open scopes had held no writes.

    It is `None` if the value is in one of Keras's scopes, which don't tell a write from what they were given.
    """
    scope = current_scope()
    while scope is not None and id(variable) not in scope.state_mapping:
        scope = scope.original_scope
    if scope is None:
        return own_value(variable)
    return scope.state_mapping[id(variable)] if isinstance(scope, Scope) else None


def writes_are_held() -> bool:
    """Whether an assignment would stay in a scope, and not reach its variable."""
    scope = current_scope()
    while getattr(scope, "passes_writes", False):
        scope = scope.original_scope  # type: ignore[union-attr]
    return scope is not None


def writes_are_seen() -> bool:
    """Whether a scope must be told of an assignment, so that only `Variable.assign` may make it."""
    return current_scope() is not None or bool(thread.mode.scopes)


def is_replaced(variable: keras.Variable) -> bool:
    """Whether a scope gives the variable another value than it holds. `wrt=` gives it the same value."""
    scope, key = current_scope(), id(variable)
    while scope is not None:
        is_given = key in scope.state_mapping and not getattr(scope, "are_own", False)
        if is_given or key in getattr(scope, "written", ()):
            return True
        scope = scope.original_scope
    return False


def is_varied(variable: keras.Variable) -> bool:
    """Whether a running `wrt=` differentiates by the variable."""
    scope = current_scope()
    while scope is not None:
        if getattr(scope, "are_own", False) and id(variable) in scope.state_mapping:
            return True
        scope = scope.original_scope
    return False


def variables_read() -> list[keras.Variable]:
    """Returns the variables that were read in the open scopes."""
    scope, variables = current_scope(), list[keras.Variable]()
    while scope is not None:
        variables += getattr(scope, "reads", {}).values()
        scope = scope.original_scope
    return variables
