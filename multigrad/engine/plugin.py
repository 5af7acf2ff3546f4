"""The plugin contract: what multigrad needs from an engine, and the search for the plugin that has it.

Three methods are required. The others have defaults that suit a simple eager engine. Each member has a
check in `extend/conformance/`.
"""

import abc
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import keras
import numpy as np
from keras import ops
from multigrad.base.frames import calling_modules
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import thread
from multigrad.base.stateless_trainer import over_batches
from multigrad.base.versions import defaulting_to_float64, keeping_64_bits
from multigrad.engine.guests import ForeignFunction, Guest, GuestFunction
from multigrad.engine.programs import Program
from multigrad.engine.replicas import Replicas
from multigrad.engine.rule import (
    Caller,
    HostFunction,
    Pullback,
    ResultSpec,
    Rule,
    Seeds,
    Tensor,
    Tensors,
)

P = ParamSpec("P")
Result = TypeVar("Result")
GROUP = "multigrad.backends"
Purpose = Literal[
    "many calls", "xla", "eager", "differentiable", "elementwise", "small steps", "shapes"
]
Setting = Literal[
    "float64",
    "float64 by default",
    "full precision",
    "own dtypes",
    "repeatable",
    "outside traces",
    "reused loops",
    "compiled code",
    "no prefetching",
]
OnLists = Callable[[Tensors], list[Tensor]]
Around = Callable[[OnLists, Tensors], list[Tensor]]
Use = Literal["state", "draw", "weight", "read", "effect", "pullback"]


class FrozenFile(NamedTuple):
    """An export format that turns each variable into a constant, and silently drops assignments.

    The core refuses state and draws in such a file, and a plugin swaps loops for forms that it can convert.

    Attributes:
        name: For messages, such as "an ONNX file".
        other_format: A `format` of `model.export` that keeps the variables.
        is_onnx: Whether the file is an ONNX graph, which has fewer operations than the others.
        has_factorizations: Whether the format can factorize a matrix, as a direct solve must.
    """

    name: str
    other_format: str
    is_onnx: bool = False
    has_factorizations: bool = False

    @staticmethod
    def being_written(files: Mapping[str, "FrozenFile"]) -> "FrozenFile | None":
        """Returns the file being exported, if any. `files` maps each exporter's module to its file.

        Keras tells no layer that it is being exported, so only the call stack shows it.
        """
        modules = () if is_building() else calling_modules()
        return next((file for module, file in files.items() if module in modules), None)


class Plugin(abc.ABC):
    """What multigrad needs from an engine.

    `custom_vjp`, `vjp` and `host_call` are required. The defaults of the other members suit a simple eager
    engine. Override them if your engine:

    - Has no pullback that outlives its function: `vjp_once`.
    - Can vectorize, trace a loop or recompute a function: `vmap`, `scan`, `while_loop`, `fold_columns`,
      `checkpoint`.
    - Can list a function's operations: `record`, `entries_in_pull`.
    - Has complex gradients, or can tell that a gradient is being lost: `differentiates_complex`,
      `depends_on`.
    - Can't call Python from compiled code, or has a better bridge to another engine: `compiles_calls_to`,
      `foreign_call`, `shared_call`.
    - Needs its own way to raise an error from compiled code: `check`.
    - Has sparse tensors, edits tensors in place, or learns some sizes late: `tensor_type`, `as_tensor`,
      `on_device`, `immutable`, `edits_of`, `ensure_shapes`.
    - Has a faster way to flatten weights, or is slower than NumPy at a draw: `join`, `split`, `on_host`.
    - Needs other repairs under `portable`: `needless_repairs`, `pools_share_ties`.
    - Aliases variables, or runs a call twice: `read`, `read_again`, `as_value`, `copy_on_write`, `assign`,
      `repeats`.
    - Traces or rewrites Python, or exports: `compile`, `jit`, `is_tracing`, `run_as_written`,
      `run_uncached`, `traces_for`, `frozen_file`.
    - Has global settings, or traces even constants: `setting`.
    - Needs a block around a step, reports errors late, or donates the variables' memory to a compiled step:
      `stepping`, `in_own_step`, `protect_step`, `wait_for`, `end_of_data`.
    - Has a stateless Keras trainer, and needs more than `compile` for an own step: `trainer_function`.
    - Has several devices: `replicas`.
    """

    tensor_type: Any = ()
    """The class of dense tensors, which then skip all conversions."""

    differentiates_complex = False
    """Whether `custom_vjp` and `vjp` take complex values, such that the gradient of |z|² is 2z."""

    end_of_data: tuple[type[Exception], ...] = (StopIteration,)
    """The exceptions that Keras's trainer takes to mean that the data ran out."""

    needless_repairs: Collection[str] = ()
    """The rows of `portable`'s table of repairs that Keras gets right on this engine without them."""

    pools_share_ties = False
    """Whether a max pool shares its gradient among ties, which `portable` must then give to the first."""

    replicas = Replicas()
    """The engine's devices, and the copies of a step that it runs on them."""

    # Derivatives and loops.

    @abc.abstractmethod
    def custom_vjp(self, rule: Rule, inputs: Tensors) -> Tensors:
        """Returns `rule.forward(inputs)`, to be differentiated by `rule.backward` alone.

        Keep `rule.residuals(inputs, results)`, and later call `rule.backward(residuals, cotangents, needs)`.
        An unused saved value must have `None` as its cotangent. `needs` has one bool per input, which may be
        true needlessly. In the engine's own forward mode, raise `rule.forward_mode_error()`.
        """

    @abc.abstractmethod
    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Tensors
    ) -> tuple[list[Tensor], Pullback]:
        """Returns `function(*primals)` and its pullback, both differentiable in turn.

        Primals are floats or complex. The pullback takes one cotangent per result, skips `None`s and those
        of integer results, returns dense gradients, and may be called any number of times. It runs
        the rules on the calling thread, where they find the mode and Keras's scopes.
        """

    def vjp_once(
        self, function: Callable[..., list[Tensor]], primals: Tensors, seeds: Seeds
    ) -> tuple[list[Tensor], Pullback]:
        """As `vjp`, for a pullback that will be called once, in this mode, on `seeds(results)`.

        An engine that has no pullback to keep can then run the function just once.
        """
        return self.vjp(function, primals)

    def depends_on(self, tensor: Tensor, primals: Tensors) -> bool:
        """Whether a gradient can flow from the tensor to one of the arguments of a running `vjp`.

        A true answer only leads to a refusal, so an engine that can't tell returns false.
        """
        return False

    def record(
        self, function: Callable[[Tensors, Tensors], Tensors], inputs: Tensors, constants: Tensors
    ) -> Program | None:
        """Returns the operations by which the pure `function(inputs, constants)` depends on `inputs`.

        Without them, forward mode takes only ops that are declared linear.
        """
        return None

    def entries_in_pull(self, pull: Callable[[Tensor], Tensors], cotangent: Tensor) -> int:
        """Estimates the entries that a call of a pullback holds at one time, without running its rules.

        A Jacobian sizes its groups of passes by that. Zero means unknown.
        """
        # What can't be recorded may yet run, and a real fault shows again when it does.
        with contextlib.suppress(Exception):
            if program := self.record(lambda inputs, _: pull(*inputs), [cotangent], []):
                return program.peak_size()
        return 0

    def vmap(
        self, function: Callable[..., list[Tensor]], inputs: Tensors, at_once: int | None = None
    ) -> Tensors:
        """Applies a function to each row of the inputs, keeping its rules, and stacks the results.

        The function is pure, and may be run more than once. `at_once` bounds the rows in memory.
        """
        if inputs[0].shape[0] == 0:
            raise ValueError(
                "This function can be mapped only by a loop, which needs at least one row."
            )
        rows = [function(*[x[index] for x in inputs]) for index in range(inputs[0].shape[0])]
        return [ops.stack(column) for column in zip(*rows, strict=True)]

    def scan(
        self,
        body: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]],
        carry: list[Tensor],
        xs: Tensors,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs `carry, ys = body(carry, slices)` along the first axis of `xs`, which is not empty.

        Returns the last carry and the stacked `ys`. The body is pure if `is_tracing` is true in it, and
        must otherwise run once for each step. It may close over any tensor.
        """
        steps = []
        for slices in zip(*map(ops.unstack, xs), strict=True):
            carry, ys = body(carry, list(slices))
            steps.append(ys)
        return carry, [ops.stack(list(column)) for column in zip(*steps, strict=True)]

    def while_loop(
        self, body: Callable[[list[Tensor]], list[Tensor]], carry: list[Tensor], max_steps: int
    ) -> list[Tensor]:
        """Runs `carry = body(carry)` while `carry[0]` is true, at most so often. The body is as in `scan`."""
        for _ in range(max_steps):
            if not carry[0]:
                break
            carry = body(carry)
        return carry

    def checkpoint(self, function: OnLists, inputs: Tensors) -> list[Tensor]:
        """Returns `function(inputs)`, and keeps only the inputs for its gradient.

        The function is pure, but may read variables and close over any tensor. To run it again later, an
        engine must keep those values, and use a `Replay`.
        """
        return function(inputs)

    def fold_columns(
        self, body: Callable[..., tuple[Any, Tensor | None]], carry: Any, matrix: Tensor, size: int
    ) -> tuple[Any, Tensor | None]:
        """Runs `carry, block = body(start, columns, carry)` on each `size` columns of the matrix.

        Returns the last carry, and the blocks side by side. A block is shaped like its columns, or
        is always `None`. The runs follow one another, so that only one holds memory at a time.
        """
        blocks = []
        for start in range(0, matrix.shape[1], size):
            carry, block = body(start, matrix[:, start : start + size], carry)
            blocks.append(block)
        return carry, None if block is None else ops.concatenate(blocks, axis=1)

    # Calls out of the engine.

    @abc.abstractmethod
    def host_call(
        self, label: str, function: HostFunction, inputs: Tensors, results: Sequence[ResultSpec]
    ) -> Tensors:
        """Calls `function(arrays, compiled)` on the real values of `inputs`, and never on made-up ones.

        `compiled` says whether the engine will turn an exception into one of its own. The function leaves
        its arguments alone, and returns new arrays as `results` describes. It is pure, unless
        `mode().has_effects`: a compiler must then keep each such call, and their order. In an export, raise
        an error with the message `export_refusal(label)`.
        """

    def foreign_call(
        self, foreign: ForeignFunction, inputs: Tensors, results: Sequence[ResultSpec]
    ) -> Tensors | None:
        """Converts another engine's pure function to this engine's operations, or returns `None`."""
        return None

    def shared_call(
        self,
        label: str,
        guest: Guest,
        function: GuestFunction,
        inputs: Tensors,
        results: Sequence[ResultSpec],
    ) -> Tensors | None:
        """As `host_call`, but lends the inputs' memory to the guest. `None` leaves it to `host_call`."""
        return None

    def check(self, failure: Tensor, messages: Sequence[str]) -> Tensor:
        """Raises an error that quotes `messages[failure - 1]`, unless the int32 scalar is 0.

        Returns the scalar. Code that can't raise, such as an export, returns it unchecked.
        """
        if failure:
            raise ArithmeticError(messages[int(failure) - 1])
        return failure

    def compiles_calls_to(self, callee: str) -> bool:
        """Whether a call to "python", or to the engine of this name, works under `jit_compile=True`."""
        return True

    # Tensors and variables.

    def as_tensor(self, value: Any) -> Tensor:
        """Returns a dense tensor of the same dtype, for a tensor, a variable or a NumPy array."""
        if isinstance(value, np.ndarray):
            return ops.convert_to_tensor(value, value.dtype.name)
        return value.value if isinstance(value, keras.Variable) else value

    def on_device(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Moves the tensors among these to Keras's device. Returns `leaves` itself if none has to move."""
        return leaves

    def on_host(self, tensor: Tensor) -> np.ndarray | None:
        """Returns a read-only view of the tensor, or `None` if it is traced or not in a CPU's memory.

        A draw is then checked and computed by NumPy, which is quicker than an eager engine.
        """
        return None

    def join(self, tensors: Tensors) -> Tensor:
        """Flattens tensors of one dtype into a new vector. A flat optimizer does this in each step."""
        return ops.concatenate([ops.reshape(x, (-1,)) for x in tensors])

    def split(self, vector: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The inverse of `join`."""
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        parts = ops.split(vector, ends[:-1]) if len(shapes) > 1 else [vector]
        return list(map(ops.reshape, parts, shapes))

    def immutable(self, tensor: Tensor) -> Tensor:
        """Returns the tensor in a form on which `+=` rebinds the name and changes no one else's."""
        return tensor

    def edits_of(self, tensor: Tensor) -> int | None:
        """A count that grows with each edit of the tensor in place, from the first call on.

        `None` if there can be none, or if the engine's compiler and derivatives follow them by themselves.
        """
        return None

    def ensure_shapes(
        self,
        tensors: Tensors,
        shapes: Sequence[Sequence[Any]],
        message: str,
        compare: Callable[[Any, Any], Any] = operator.eq,
    ) -> list[Tensor]:
        """Returns `tensors`, which fail with `message` unless `compare(size, wanted)` holds on each axis.

        A size may be a scalar tensor or an export's symbol. It is then checked when it is known.
        """
        for x, shape in zip(tensors, shapes, strict=True):
            if len(x.shape) != len(shape) or not all(map(compare, x.shape, shape)):
                raise ValueError(message)
        return list(tensors)

    def read(self, variable: keras.Variable) -> Tensor:
        """Returns the variable's value as a constant that a later assignment does not change."""
        return ops.stop_gradient(ops.copy(self.as_tensor(variable)))

    def read_again(
        self, variables: Sequence[keras.Variable], earlier: list[Tensor]
    ) -> list[Tensor]:
        """Returns `read` of each variable. It may overwrite the `earlier` results, which are not shared."""
        return list(map(self.read, variables))

    def as_value(self, held: Any) -> Tensor:
        """Returns the tensor that compiled code reads from a variable whose own value is `held`.

        A later assignment must not change the result. See also `copy_on_write`.
        """
        return held

    def copy_on_write(self, variables: Sequence[keras.Variable]) -> None:  # noqa: B027
        """Called before compiled code assigns the variables, so that results of `as_value` can be kept."""

    def assign(
        self, variables: Sequence[keras.Variable], values: Tensors, as_constants: bool = False
    ) -> None:
        """Assigns many variables at once, as an optimizer does. Shapes and dtypes already match.

        With `as_constants`, the values first leave any derivative that is being taken.
        """
        for variable, value in zip(variables, values, strict=True):
            variable.assign(ops.stop_gradient(value) if as_constants else value)

    def repeats(
        self, use: Use, variables: Sequence[keras.Variable], values: Tensors = ()
    ) -> str | None:
        """Returns where a use of the variables would be repeated or lost, such as "`keras.remat`".

        `None` means that the use is safe here.

        Args:
            use: "state" assigns `values` to the variables. "draw" advances a seed. "weight" reads a weight
                that a scope has given another value. "read" needs the present values in each call. "effect"
                is a draw or a side effect of foreign code, and "pullback" keeps such code's pullback.
            variables: Empty for "effect" and "pullback".
            values: The new state.
        """
        return None

    def run_uncached(self, function: Callable[[], Any], variables: Sequence[keras.Variable]) -> Any:
        """Returns `function()`, in a scope that has given these variables other values.

        Code that the engine has compiled before must use those values or be refused, and no code may keep
        them for later calls. With no variables, the scope must see each read.
        """
        return function()

    def traces_for(self, key: Hashable) -> AbstractContextManager[Any]:
        """A block with its own cache of traces, since hooks change what code computes in it.

        Only blocks with equal keys may share a trace.
        """
        return contextlib.nullcontext()

    # Compilers and exports.

    def compile(
        self, function: Callable[..., Any], purpose: Purpose = "many calls"
    ) -> Callable[..., Any]:
        """Compiles a function of nests of tensors. Returning it unchanged is valid for every purpose.

        Args:
            function: Its results carry no gradient, unless the purpose is "differentiable" or
                "small steps".
            purpose: One of these.

                - "many calls": trace it if the engine can.
                - "xla": also allow a compiler that can't call the host.
                - "eager": don't trace it.
                - "differentiable": put it through the compiler and keep its gradient, for checks.
                - "elementwise": fuse `function(vector, shared)`, which takes many cheap steps per entry.
                - "small steps": it is pure, and an eager engine would be slow to start each operation.
                - "shapes": it is called once, needs no values, and returns nothing.
        """
        return function

    def jit(self, function: OnLists, around: Around, jit_compile: bool) -> OnLists:
        """Compiles `around(function, inputs)` for one kind of inputs, some of which may be NumPy arrays.

        Unless Keras's trainer is stateless, that call reads and assigns variables, and its first run makes
        some. `function` is the user's part, which is all that a compiler of Python should see.
        """
        return functools.partial(around, function)

    def is_tracing(self) -> bool:
        """Whether the running code is traced, so that its tensors can't be kept in a variable's place."""
        return False

    def wait_for(self, tensors: Tensors) -> None:  # noqa: B027
        """Returns once these are computed, or raises the error that kept them from it."""

    def run_as_written(
        self, function: Callable[..., Any], args: Sequence[Any], op_label: str | None = None
    ) -> Any:
        """Returns `function(*args)`, out of sight of compilers that rewrite Python.

        With `op_label`, it is an op's pure call on a list of constants and a list of tensors, which a
        compiler can keep in its graph.
        """
        return function(*args)

    def frozen_file(self) -> FrozenFile | None:
        """The kind of file that the model is being traced for, if its variables become constants."""
        return None

    def setting(self, name: Setting) -> AbstractContextManager[Any]:
        """A block with one of the engine's settings changed.

        Args:
            name: One of these.

                - "float64": such tensors can exist.
                - "float64 by default": layers, NumPy arrays and Python floats get it, on every thread.
                - "full precision": float32 products keep all their digits.
                - "own dtypes": the engine doesn't cast to half precision by itself.
                - "repeatable": the engine's random generator is restored at the end.
                - "outside traces": operations give real values, even while Keras builds a model.
                - "reused loops": an eager loop is not compiled again at each call.
                - "compiled code": Keras's ops treat variables as values, and cached traces follow a scope.
                - "no prefetching": a data pipeline that is built here reads each batch only on demand.
        """
        if name == "float64 by default":
            return defaulting_to_float64()
        return keeping_64_bits() if name == "float64" else contextlib.nullcontext()

    # Steps.

    def stepping(
        self, label: str, lock: AbstractContextManager[Any] | None = None
    ) -> AbstractContextManager[Any]:
        """A block that runs the `step` of a stateful layer or a flat optimizer, and holds its lock.

        In it, results of `immutable` stay so under any compiler, and an export is faithful or refused.
        """
        return lock or contextlib.nullcontext()

    def in_own_step(self, model: keras.Model) -> AbstractContextManager[Any]:
        """A block around a model's own step, for what the engine's trainer needs there."""
        return contextlib.nullcontext()

    def trainer_function(
        self,
        model: keras.Model,
        step: Callable[..., Any],
        variables: Sequence[Sequence[keras.Variable]] = (),
        concatenate: bool = False,
    ) -> Callable[..., Any]:
        """Turns `step(state, data)` into a stateless trainer's function of a state and an iterator.

        The new state is to be laid out over the devices as `variables` are.
        """
        is_compiled = model.jit_compile and not model.run_eagerly
        return over_batches(model, self.compile(step) if is_compiled else step, concatenate)

    def protect_step(
        self, model: keras.Model, function: Callable[..., Any], caller: Caller
    ) -> Callable[..., Any]:
        """Wraps a trainer's step function, so that it raises its errors before it returns.

        If `caller.calls_host`, a stateless trainer's state must also outlive a failure.
        """
        return function


_active: Plugin | None = None


def plugin(user: str = "multigrad") -> Plugin:
    """Returns the active plugin. `user` names who needs it, for the error if there is none."""
    global _active
    if _active is None:
        _active = _load(user)
    return _active


def run_as_written(function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
    """Enters multigrad's code, out of sight of compilers that rewrite Python.

    Their graphs could not be differentiated twice, nor follow the scopes.
    """
    return plugin().run_as_written(_run_in_this_mode, (function, args, kwargs))


def _run_in_this_mode(function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    return thread.mode.run(function, *args, **kwargs)


def preload() -> None:
    """Loads the plugin now, so that no compiler has to trace the search.

    A failure is left for the first use to report: declaring ops needs no engine.
    """
    with contextlib.suppress(Exception):
        plugin()


def plugin_name() -> str:
    return keras.config.backend()


def _load(user: str) -> Plugin:
    name = plugin_name()
    entries = metadata.entry_points(group=GROUP)
    if name not in entries.names:
        remedy = (
            f"Set KERAS_BACKEND to one of {', '.join(sorted(entries.names))}, or install a package "
            f"with a {GROUP!r} entry point named {name!r}."
            if entries
            else "Plugins are found through package metadata: install multigrad-keras with pip."
        )
        raise RuntimeError(f"{user} has no plugin for the Keras backend {name!r}. {remedy}")
    return entries[name].load()()
