"""Everything that a backend plugin imports.

A plugin needs only `Plugin`. The other names serve an engine that needs repairs:

- `mode()` tells what is running, such as forward mode. `noting(name=value)` keeps a value in
  `mode().notes` for the length of a block.
- `rule.but(forward=...)`, `mapped` and `ignoring_last` make one rule from another.
- A `Hook`, declared in the plugin's `hooks.py`, lets `with hook.by(handler)` see or change the calls of a
  function in the engine or in Keras.
- `Scope` replaces the values of variables, or holds back assignments.
- `Replay` runs the user's function again as it ran first. `Rerun` also keeps the variables' values and the
  results of host calls.
- `Program`, `Node` and `Linear` describe the engine's operations for `Plugin.record`. `require_transpose`
  checks the engine's own custom gradients by them.
- `raise Unsupported.of(code, message)` says that the engine can't do something. Transforms that have a
  fallback catch only a `Refusal`.
- A `Guest`, under a `multigrad.guests` entry point, runs the engine's code on other backends.

A plugin also adds its engine's methods to some shared hooks, as in `ESCAPES.add((TensorClass, "numpy"))`:

- `ESCAPES`: the ways in which a tensor's value leaves the engine. Add `NUMPY_PROTOCOLS` if NumPy reads its
  memory directly.
- `CONDITIONS`: the conversion of an eager tensor to `bool`.
- `UPDATES_IN_PLACE`: the optimizers' methods that write to variables without `assign`.
- `VARIABLE_KEYS`: the optimizers' methods that identify a variable by its value.
- `INDEX_SHUFFLES`: the function by which Keras shuffles arrays in the engine's own data pipeline.
"""

from multigrad.base.errors import (
    Refusal,
    RefusedValue,
    Unsupported,
    export_refusal,
    impure_map,
    missing_derivative,
)
from multigrad.base.fields import Fields
from multigrad.base.frames import call_stack, in_rnn_cell, running_loops
from multigrad.base.hooks import (
    BRANCHES,
    CONDITIONS,
    ESCAPES,
    INDEX_SHUFFLES,
    NUMPY_PROTOCOLS,
    SWITCHES,
    UPDATES_IN_PLACE,
    VARIABLE_KEYS,
    Hook,
)
from multigrad.base.keras_internals import (
    BACKEND_OPS,
    current_scope,
    in_layer_call,
    is_building,
    own_values_of,
)
from multigrad.base.mode import mode, noting
from multigrad.base.nests import cut, map_leaves, replaced
from multigrad.base.settings import shared_by_threads
from multigrad.base.stateless_trainer import over_batches, stacks_batches, take_execution
from multigrad.base.versions import X64_REMEDY
from multigrad.engine.guests import (
    ChangedInput,
    Flat,
    ForeignFunction,
    Guest,
    GuestFunction,
    KeptPullback,
    Order,
    Traits,
    Unfit,
)
from multigrad.engine.host_calls import is_from_host
from multigrad.engine.journal import other_run
from multigrad.engine.plugin import FrozenFile, Plugin
from multigrad.engine.programs import Linear, Node, Program, require_transpose
from multigrad.engine.replicas import Replicas
from multigrad.engine.rule import Caller, HostFunction, Pullback, ResultSpec, Rule, Seeds, Tensor
from multigrad.engine.rules import gradients_of, ignoring_last, mapped
from multigrad.transforms.gradients import grad
from multigrad.variables.compiled_code import called_by_engine_code, leak_refusal
from multigrad.variables.replay import Replay, Rerun
from multigrad.variables.scope import (
    Scope,
    current_value,
    given_value,
    is_replaced,
    variables_read,
    writes_are_held,
    writes_are_seen,
)

__all__ = [
    "BACKEND_OPS",
    "BRANCHES",
    "CONDITIONS",
    "ESCAPES",
    "INDEX_SHUFFLES",
    "NUMPY_PROTOCOLS",
    "SWITCHES",
    "UPDATES_IN_PLACE",
    "VARIABLE_KEYS",
    "X64_REMEDY",
    "Caller",
    "ChangedInput",
    "Fields",
    "Flat",
    "ForeignFunction",
    "FrozenFile",
    "Guest",
    "GuestFunction",
    "Hook",
    "HostFunction",
    "KeptPullback",
    "Linear",
    "Node",
    "Order",
    "Plugin",
    "Program",
    "Pullback",
    "Refusal",
    "RefusedValue",
    "Replay",
    "Replicas",
    "Rerun",
    "ResultSpec",
    "Rule",
    "Scope",
    "Seeds",
    "Tensor",
    "Traits",
    "Unfit",
    "Unsupported",
    "call_stack",
    "called_by_engine_code",
    "current_scope",
    "current_value",
    "cut",
    "export_refusal",
    "given_value",
    "grad",
    "gradients_of",
    "ignoring_last",
    "impure_map",
    "in_layer_call",
    "in_rnn_cell",
    "is_building",
    "is_from_host",
    "is_replaced",
    "leak_refusal",
    "map_leaves",
    "mapped",
    "missing_derivative",
    "mode",
    "noting",
    "other_run",
    "over_batches",
    "own_values_of",
    "replaced",
    "require_transpose",
    "running_loops",
    "shared_by_threads",
    "stacks_batches",
    "take_execution",
    "variables_read",
    "writes_are_held",
    "writes_are_seen",
]
