"""The contract between the core and a backend plugin.

A plugin sees flat lists of its engine's tensors. Nests, names, checks and messages stay in the core.
"""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops
from multigrad.core.replicas import Replicas

Tensor = Any
Pullback = Callable[[Sequence[Tensor | None]], list[Tensor]]
HostFunction = Callable[[Sequence[np.ndarray], bool], Sequence[np.ndarray]]
"""Takes arrays, and whether the engine will turn an exception into one of its own."""


class ResultSpec(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def export_refusal(label: str) -> str:
    return (
        f"{label} can't be exported, because it calls Python. Save the model as `.keras`, or write "
        "that part with `keras.ops`."
    )


def state_refusal(label: str, where: str) -> str:
    return f"{label} can't advance its state exactly once inside {where}. Call the layer outside of it."


class Rule(Protocol):
    """One call of an op, as pure functions on flat lists."""

    name: str
    first_call: bool
    """Whether this kind of call is new, which is the time for checks that cost something."""

    @property
    def output_count(self) -> int:
        """How many of the results are outputs. Known once `forward` has run."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the results: the outputs, then the saved values that the backward names."""

    def residuals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        """Picks what to keep for `backward`.

        For higher derivatives, `results` must be the tensors that carry this rule.
        """

    def backward(
        self,
        residuals: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """Maps one cotangent per result to one gradient per input. `None` is zero in both."""

    def closure_error(self) -> Exception:
        """The error for a forward that closes over a tensor being differentiated."""

    def forward_mode_error(self) -> Exception:
        """The error for forward-mode differentiation."""


class Plugin(abc.ABC):
    """The verbs that multigrad needs from an engine."""

    compiles_host_calls = True
    """Whether `host_call` works under `jit_compile=True`."""
    tensor_type: Any = ()
    """The class of dense tensors, which then skip all conversions."""
    replicas = Replicas()

    @abc.abstractmethod
    def custom_vjp(self, rule: Rule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns `rule.forward(inputs)`, to be differentiated by `rule.backward` alone."""

    @abc.abstractmethod
    def vjp(
        self, function: Callable[..., list[Tensor]], primals: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pullback]:
        """Returns `function(*primals)` and its pullback, both differentiable in turn.

        Primals are floats. The pullback takes one cotangent per result, skips `None`s and those of
        integer results, returns dense gradients, and may be called any number of times.
        """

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

    def read(self, variable: keras.Variable) -> Tensor:
        """Returns the variable's value as a constant that a later assignment does not change."""
        return ops.stop_gradient(ops.copy(self.as_tensor(variable)))

    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        """Assigns new state, as constants, or refuses if the call could be run twice or be lost."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(ops.stop_gradient(value))

    def in_remat(self) -> bool:
        """Whether the running Python code will be run again for its gradient."""
        return False

    def assign(self, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
        """Assigns many variables at once, as an optimizer does. Shapes and dtypes already match."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Flattens tensors of one dtype into a new vector."""
        return ops.concatenate([ops.reshape(x, (-1,)) for x in tensors])

    def split(self, vector: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The inverse of `join`."""
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        parts = ops.split(vector, ends[:-1]) if len(shapes) > 1 else [vector]
        return list(map(ops.reshape, parts, shapes))

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """Returns a tensor of the array's dtype, which may share its memory."""
        return ops.convert_to_tensor(array, array.dtype.name)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """Returns an array that may be a read-only view."""
        return np.asarray(tensor)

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

    def immutable(self, tensor: Tensor) -> Tensor:
        """Returns the tensor in a form on which `+=` rebinds the name and changes no one else's."""
        return tensor

    def repeatable(self) -> contextlib.AbstractContextManager[Any]:
        """A block that leaves the engine's own random generator as it found it."""
        return contextlib.nullcontext()

    def devices(self) -> list[str]:
        return ["cpu"]

    def sync_variables(self) -> None:  # noqa: B027
        """Makes variables safe to read and assign from a callback."""

    def rescue_weights(self) -> None:  # noqa: B027
        """Called when an error is about to leave a step, in case that would cost the weights."""

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which operations give real values, even while Keras builds a model."""
        return contextlib.nullcontext()

    def wait(self, result: Any) -> Any:
        """Returns a step's result once it has been computed, or raises what the step raised."""
        return result

    def is_end_of_data(self, error: BaseException) -> bool:
        """Whether Keras's step raised `error` only to say that the data ran out."""
        return isinstance(error, StopIteration)

    def as_tensor(self, value: Any) -> Tensor:
        """Returns a plain dense tensor for a tensor or a variable, without changing its dtype."""
        return value.value if isinstance(value, keras.Variable) else value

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

    def run_uncompiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `run_as_written`, for a function that may do anything, at the cost of fusion."""
        return function(*args, **kwargs)

    def map_rows(
        self, function: Callable[[Tensor], list[Tensor]], rows: Tensor
    ) -> Sequence[Tensor]:
        """Applies a pullback to each row and stacks the results."""
        return [ops.stack(column) for column in zip(*map(function, rows), strict=True)]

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

    @contextlib.contextmanager
    def float64(self) -> Iterator[None]:
        """Lets float64 tensors exist inside the block."""
        mode = keras.config.x64_mode()
        keras.config.set_x64_mode("explicit_x64")
        try:
            yield
        finally:
            keras.config.set_x64_mode(mode)

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which float32 products keep all their digits, even on an accelerator."""
        return contextlib.nullcontext()
