"""The verbs that multigrad needs from an engine, in the eight parts that make up `Plugin`.

Three verbs are required. The others have defaults that suit a simple eager engine. A new verb gets
a default too, so that older plugins go on working, and a check in `extend/conformance.py`.
"""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.interception import Place
from multigrad.base.x64 import keeping_64_bits
from multigrad.engine.guests import ForeignFunction
from multigrad.engine.rule import HostFunction, OwnStep, Pullback, ResultSpec, Rule, Tensor


class Autodiff(abc.ABC):
    """Reverse-mode differentiation."""

    escapes: Sequence[Place] = ()
    """The methods and functions by which a tensor's value leaves the engine, and its gradient behind."""

    differentiates_complex = False
    """Whether `custom_vjp` and `vjp` take complex values, such that the gradient of |z|² is 2z."""

    @abc.abstractmethod
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns `rule.forward(inputs)`, to be differentiated by `rule.backward` alone."""

    @abc.abstractmethod
    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        """Returns `function(*primals)` and its pullback, both differentiable in turn.

        Primals are floats or complex. The pullback takes one cotangent per result, skips `None`s and those of
        integer results, returns dense gradients, and may be called any number of times.
        """

    def depends_on(self, tensor: Tensor, primals: Sequence[Tensor]) -> bool:
        """Whether a gradient can flow from the tensor to one of the arguments of a running `vjp`.

        It is asked only to warn or to refuse, so an engine that can't tell says no.
        """
        return False

    def expects_gradient(self, tensor: Tensor) -> bool:
        """False if `needs` will list this input though its gradient is unlikely to be used.

        A costly backward then computes that gradient apart, where a graph can prune it.
        """
        return True

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        """Applies a function to each row, in a loop that keeps rules, and stacks the results."""
        return [ops.stack(column) for column in zip(*map(function, rows), strict=True)]

    def vmap(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Sequence[Tensor]:
        """Like `map_rows`, over the rows of several inputs, and vectorized if the engine can.

        The function is pure, and may be run more than once. `at_once` bounds the rows in memory.
        """
        if inputs[0].shape[0] == 0:
            raise ValueError(
                "This function can be mapped only by a loop, which needs at least one row."
            )
        indices = ops.arange(ops.shape(inputs[0])[0], dtype="int32")
        return self.map_rows(lambda index: function(*[x[index] for x in inputs]), indices)

    def for_forward_mode(self) -> contextlib.AbstractContextManager[Any]:
        """A block around a function whose pullback will be differentiated by its cotangent."""
        return contextlib.nullcontext()

    def tracing_for(self, purpose: str) -> contextlib.AbstractContextManager[Any]:
        """A block whose traces of a backward are not mixed up with those for another purpose."""
        return contextlib.nullcontext()

    def traces_backward_early(self) -> bool:
        """Whether the running backward is being traced ahead, for any pullback that may come."""
        return False


class HostCalls(abc.ABC):
    """Calls from the engine into Python."""

    compiles_host_calls = True
    """Whether `host_call` works under `jit_compile=True`."""

    @abc.abstractmethod
    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        """Calls `function` on the values of `inputs`: never on made-up ones, nor in an export.

        It is pure, leaves its arguments alone, and returns new arrays as `results` describes.
        """

    def foreign_call(
        self, foreign: ForeignFunction, inputs: Sequence[Tensor], results: Sequence[ResultSpec]
    ) -> Sequence[Tensor] | None:
        """Runs another engine's function by a better way than `host_call`, or returns `None`."""
        return None

    def compiles_foreign_code(self, engine: str) -> bool:
        """Whether that engine's code runs under `jit_compile=True`."""
        return self.compiles_host_calls

    def hosting(self) -> contextlib.AbstractContextManager[Any]:
        """A block around a user's host code, on its thread, in which it can use the engine itself."""
        return contextlib.nullcontext()


class Tensors:
    """For an engine that has a faster way to convert tensors, or that edits them in place."""

    tensor_type: Any = ()
    """The class of dense tensors, which then skip all conversions."""

    def as_tensor(self, value: Any) -> Tensor:
        """Returns a plain dense tensor for a tensor or a variable, without changing its dtype."""
        return value.value if isinstance(value, keras.Variable) else value

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """Returns a tensor of the array's dtype, which may share its memory."""
        return ops.convert_to_tensor(array, array.dtype.name)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """Returns an array that may be a read-only view."""
        return np.asarray(tensor)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Flattens tensors of one dtype into a new vector."""
        return ops.concatenate([ops.reshape(x, (-1,)) for x in tensors])

    def split(self, vector: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The inverse of `join`."""
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        parts = ops.split(vector, ends[:-1]) if len(shapes) > 1 else [vector]
        return list(map(ops.reshape, parts, shapes))

    def immutable(self, tensor: Tensor) -> Tensor:
        """Returns the tensor in a form on which `+=` rebinds the name and changes no one else's."""
        return tensor

    def rebinding(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """A block in which results of `immutable` stay so, even for a compiler that rewrites Python."""
        return contextlib.nullcontext()


class Variables(Tensors):
    """For an engine whose tensors alias variables, or that runs a call twice."""

    def read(self, variable: keras.Variable) -> Tensor:
        """Returns the variable's value as a constant that a later assignment does not change."""
        return ops.stop_gradient(ops.copy(self.as_tensor(variable)))

    def as_value(self, held: Any) -> Tensor:
        """What a step gets when it reads a variable that holds this. See also `unshare`."""
        return held

    def unshare(self, variables: Sequence[keras.Variable]) -> None:
        """Called before a step changes these, so that the results of `as_value` keep their values."""

    def assign(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        """Assigns many variables at once, as an optimizer does. Shapes and dtypes already match."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        """Assigns new state, as constants, or refuses if the call could be run twice or be lost."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(ops.stop_gradient(value))

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        """Refuses a draw from a generator where it would be repeated, or the seed's advance be lost."""

    def in_remat(self) -> bool:
        """Whether the running Python code will be run again for its gradient."""
        return False


class Compiler:
    """For an engine that traces or rewrites Python."""

    def compile(
        self, function: Callable[..., Any], *, eager: bool = False, jit: bool = False
    ) -> Callable[..., Any]:
        """Readies a function of nests of tensors for many calls. Its results carry no gradient.

        `eager` forbids tracing, and `jit` allows a compiler that can't call the host.
        """
        return function

    def differentiable_jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Puts a function through the engine's compiler, keeping it differentiable. For checks."""
        return function

    def run_as_written(
        self,
        label: str,
        function: Callable[..., Any],
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> Any:
        """Returns `function(constants, tensors)`, out of sight of compilers that rewrite Python.

        The function is pure, and `label` names it in errors.
        """
        return function(constants, tensors)

    def exportable(self, label: str) -> contextlib.AbstractContextManager[Any]:
        """A block that an exported file holds faithfully, or else refuses under this label."""
        return contextlib.nullcontext()

    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `run_as_written`, for a function that may do anything, at the cost of fusion."""
        return function(*args, **kwargs)

    def run_elementwise(
        self, function: Callable[..., Sequence[Tensor]], vector: Tensor, shared: Tensor
    ) -> Sequence[Tensor]:
        """Returns `function(vector, shared)`: many cheap steps on each entry, which pay for fusing."""
        return function(vector, shared)

    def scan(
        self,
        body: Callable[..., tuple[list[Tensor], list[Tensor]]],
        carry: list[Tensor],
        xs: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs `carry, ys = body(carry, slices)` along the first axis of `xs`, which is not empty.

        Returns the last carry and the stacked `ys`. The body is pure. A compiler traces it as a loop.
        """
        steps = []
        for slices in zip(*map(ops.unstack, xs), strict=True):
            carry, ys = body(carry, list(slices))
            steps.append(ys)
        return carry, [ops.stack(list(column)) for column in zip(*steps, strict=True)]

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

    def locked(self, lock: Any) -> contextlib.AbstractContextManager[Any]:
        """A block that holds the lock, unless a compiler is interpreting it and can't."""
        return lock

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which operations give real values, even while Keras builds a model."""
        return contextlib.nullcontext()


class UnknownSizes:
    """For an engine that learns some sizes only at run time."""

    def reshape_gradient(
        self, gradient: Tensor, shape: Sequence[Any], summable: Sequence[Sequence[Any]], label: str
    ) -> Tensor:
        """Gives `gradient` the `shape`, where sizes are only known at run time.

        It may be summed if its shape is one of `summable`. Any other mismatch must fail with
        `label` in the message. Only engines whose shapes can hold `None` need this.
        """
        raise NotImplementedError(f"{type(self).__name__} does not handle unknown sizes.")

    def ensure_shapes(
        self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[Any]], message: str
    ) -> list[Tensor]:
        """Returns `tensors`, which fail with `message` when run unless all have these shapes.

        Only engines whose shapes can hold `None` need this.
        """
        raise NotImplementedError(f"{type(self).__name__} does not handle unknown sizes.")

    def require_at_most(self, size: Any, limit: int, message: str) -> None:
        """Fails with `message` if a size, which in an export may be a symbol, is above the limit."""
        if size > limit:
            raise ValueError(message)


class Trainer(Variables):
    """For an engine whose Keras trainer holds the variables, or reports errors late."""

    def sync_variables(self) -> None:
        """Makes variables safe to read and assign from a callback."""

    def rescue_weights(self) -> None:
        """Called when an error is about to leave a step, in case that would cost the weights."""

    def guard_step(
        self, model: keras.Model, step: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        """Wraps one of the model's step functions, so that a failure leaves `variables` as they were."""

        def guarded(*args: Any) -> Any:
            before = [self.read(variable) for variable in variables]
            try:
                return self.wait(step(*args))
            except BaseException as error:
                if not self.is_end_of_data(error):
                    self.assign(variables, before)
                raise

        return guarded

    def step_function(
        self, step: OwnStep, make: Callable[[Callable[..., Any]], Callable[..., Any]]
    ) -> Callable[..., Any]:
        """Returns the function that the trainer calls for each execution of a model's own step.

        `make(method)` gives the one that Keras would make, if the model's step were `method`. That
        suits a trainer whose steps take only the data.
        """
        return step.guarded(make(step))

    def wait(self, result: Any) -> Any:
        """Returns a step's result once it has been computed, or raises what the step raised."""
        return result

    def is_end_of_data(self, error: BaseException) -> bool:
        """Whether Keras's step raised `error` only to say that the data ran out."""
        return isinstance(error, StopIteration)


class Numerics:
    """For an engine with global settings."""

    def float64(self) -> contextlib.AbstractContextManager[Any]:
        """Lets float64 tensors exist inside the block."""
        return keeping_64_bits()

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which float32 products keep all their digits, even on an accelerator."""
        return contextlib.nullcontext()

    def own_dtypes(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which the engine casts nothing to half precision of its own accord."""
        return contextlib.nullcontext()

    def repeatable(self) -> contextlib.AbstractContextManager[Any]:
        """A block that leaves the engine's own random generator as it found it."""
        return contextlib.nullcontext()

    def devices(self) -> list[str]:
        """The names of the devices that the engine can use."""
        return ["cpu"]
