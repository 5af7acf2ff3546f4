"""A function of `jit`, compiled for one kind of input.

An engine with a stateless trainer gets the variables' values as further inputs, and returns the new ones.
Any other engine uses the variables themselves, and a snapshot undoes a call that fails.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
from multigrad.base import nests
from multigrad.base.keras_internals import (
    in_scope,
    own_losses,
    own_value,
    own_values_of,
    set_losses,
    set_own_values,
)
from multigrad.base.mode import thread
from multigrad.base.stateless_trainer import IS_STATELESS, sync_variables
from multigrad.engine.host_calls import original_error, waiting_as
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.stash import StashOwner
from multigrad.transforms.signatures import Signature, each_as_tensor, name_of, split_results
from multigrad.variables.compiled_code import made_outside, refusal_for, run_as_compiled
from multigrad.variables.functional import functional, rehearse
from multigrad.variables.python_state import PythonState
from multigrad.variables.reach import Reach
from multigrad.variables.snapshot import Snapshot
from multigrad.variables.usage import Usage

Result = TypeVar("Result")
REMEDY = "or call it without `multigrad.jit`."
_is_given = functools.partial(operator.is_not, None)


class CompiledCall(StashOwner):
    """`f`, compiled for arguments of one signature. `paths` name the arguments' leaves in errors."""

    def __init__(
        self, f: Callable[..., Any], signature: Signature, paths: Sequence[str], jit_compile: bool
    ) -> None:
        super().__init__()
        self.f, self.signature = f, signature
        self.label = label_of(f)
        statics = zip(paths, signature.leaves, strict=True)
        self.python = PythonState(self.label, Reach([(name_of(f), f), *statics]), REMEDY)
        self.python.watch_layers("read")
        traced = ", ".join(f"`{paths[index]}`" for index in signature.traced[:5])
        self._remedy = REMEDY
        if traced:
            self._remedy = (
                f"or note that arrays and floats are traced, as {traced}, and integers are not."
            )
        self._usage = Usage(self.python.watch_variable, self._keep_value)
        self._snapshot, self._spare = Snapshot(), Snapshot()
        self._is_new, self._is_graph = True, False
        self._is_distributed = keras.distribution.distribution() is not None
        self._result: Signature | None = None
        self._loss_layers: list[keras.Layer] = []  # One for each result that is an added loss.
        self._carried: list[keras.Variable] = []
        self._written: list[keras.Variable] = []
        self._function = plugin().jit(self._call_f, self._around, jit_compile)

    def run(self, inputs: list[Any]) -> Any:
        self.python.calls += 1
        handled = sys.exception()
        if (
            self._snapshot.variables
        ):  # Ctrl-C must not restore the values from before the last call.
            self._spare, self._snapshot = self._snapshot, Snapshot()
        try:
            run = self._run_on_values if IS_STATELESS else self._run_in_place
            if self.calls_host or not self._is_graph:
                run = functools.partial(waiting_as, self, run)
            results = thread.mode.run(run, inputs)
        except BaseException as error:
            in_scope(None, self._snapshot.restore)
            self._snapshot = Snapshot()
            original = original_error(error, handled)
            if original is not error:
                raise original from original.__cause__
            if isinstance(error, Exception) and (refusal := refusal_for(error, self.label, None)):
                raise refusal from error
            raise
        finally:
            if self.stashes:
                self.empty_stashes()
        self._is_new = False
        if self._loss_layers:
            losses, results = nests.cut(results, len(self._loss_layers))
            set_losses(self._loss_layers, losses)
        assert self._result is not None
        return self._result.join(results)

    def _run_in_place(self, inputs: list[Any]) -> list[Tensor]:
        if self._is_graph and not self.calls_host:  # Only the engine can fail now: no snapshot.
            self._spare = self._snapshot
        elif len(self._spare.variables) == len(self._usage.written):
            self._snapshot = self._spare.renewed()
        else:
            self._snapshot = Snapshot(self._usage.written.values())
        return self._function(inputs)

    def _keep_value(self, variable: keras.Variable) -> None:
        if not IS_STATELESS and own_value(variable) is not None:
            made_outside(self._snapshot.add, [variable])

    def _run_on_values(self, inputs: list[Any]) -> list[Tensor]:
        if self._is_new:
            sync_variables()
            plugin().compile(self._find_variables, "shapes")(inputs)
        if not all(map(_is_given, values := own_values_of(self._carried))):
            sync_variables()  # This is a callback, and the trainer has the values.
            values = own_values_of(self._carried)
        outputs = self._function(values + inputs)
        if self._is_new or self.calls_host:
            plugin().wait_for(outputs)
        count = len(self._written)
        if self._is_distributed:  # `assign` gives each variable its layout back.
            plugin().assign(self._written, outputs[:count])
        else:
            set_own_values(zip(self._written, outputs, strict=False))
        return outputs[count:]

    def _find_variables(self, inputs: Tensors) -> None:
        scope = rehearse(functools.partial(self._by_rules, self._call_f, inputs))
        written = {key: variable for key, (variable, _) in scope.written.items()}
        self._carried = list((scope.reads | written).values())

    def _around(self, call_f: Callable[[Tensors], list[Tensor]], inputs: Tensors) -> list[Tensor]:
        """What the engine compiles."""
        self._is_graph = plugin().is_tracing()
        if not IS_STATELESS:
            return self._by_rules(call_f, inputs)
        values, inputs = nests.cut(inputs, len(self._carried))
        results, scope = functional(self._by_rules, self._carried)(values, call_f, inputs)
        for key in scope.reads.keys() - scope.state_mapping.keys():
            self.python.hold_as_constant(scope.reads[key])
        self._written = [variable for variable, _ in scope.written.values()]
        return [*scope.new_values(), *results]

    def _by_rules(self, call_f: Callable[[Tensors], list[Tensor]], inputs: Tensors) -> list[Tensor]:
        layers = self.python.layers if self._is_graph or IS_STATELESS else ()
        earlier = [x for layer in layers for x in own_losses(layer)]
        arguments = self.label, self._remedy, self._usage.scope.run, on_immutables, call_f, inputs
        results = self.python.run(run_as_compiled, *arguments)
        # Added losses leave the trace as results, so that `layer.losses` can be read afterwards.
        added = [(layer, x) for layer in layers for x in own_losses(layer)]
        added = [(layer, x) for layer, x in added if not any(x is old for old in earlier)]
        self._loss_layers = [layer for layer, _ in added]
        return [*(x for _, x in added), *results]

    def _call_f(self, inputs: Tensors) -> list[Tensor]:
        args, kwargs = self.signature.join(inputs)
        self._result, results = split_results(self.f(*args, **kwargs), self.label)
        return results


def on_immutables(function: Callable[[Tensors], Result], inputs: Sequence[Any]) -> Result:
    return function(list(map(plugin().immutable, each_as_tensor(inputs, str))))


def label_of(f: Callable[..., Any]) -> str:
    return f"The compiled function {name_of(f)!r}"
