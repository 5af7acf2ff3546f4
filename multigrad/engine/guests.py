"""What an engine must do to run its own code inside a model on another backend, and how it is found.

A guest knows nothing of the active backend. It is loaded only once some code asks for that engine.
"""

import abc
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any, NamedTuple

import keras
import numpy as np
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.startup import GROW_ON_DEMAND, install_command, is_installed

GROUP = "multigrad.guests"
Flat = Callable[..., list[Tensor]]
"""A function from the guest's tensors to a list of them."""


GuestFunction = Callable[[Sequence[Any], Callable[[Any], Tensor]], list[Any]]
"""Takes the backend's values, and what turns one into the guest's tensor. Returns such tensors, or arrays."""


class Traits(NamedTuple):
    """What a function does, as far as its inputs' shapes and dtypes tell."""

    results: list[ResultSpec]
    draws: bool = False  # From the engine's own random generator.
    effect: str | None = None  # What else would make a second run differ, as "assigns a variable".


class Order(NamedTuple):
    """One differentiation of a flat function.

    The derivative takes the function's inputs and then a cotangent for each `used` result, and returns the
    dense gradients by the `varied` inputs.
    """

    varied: tuple[int, ...]
    used: tuple[int, ...]


KeptPullback = Callable[[tuple[Order, ...], Sequence[Tensor]], list[Tensor] | None]
"""Gives a derivative from what one forward kept, for the cotangents of all its orders, or else `None`."""


class Unfit(ValueError):
    """Foreign code that can't be an op on any backend. The op's name is put before the message."""

    @classmethod
    def size_from_data(cls, hint: str = "") -> "Unfit":
        """The error for code whose shapes can't be known without its values."""
        return cls(
            "makes a tensor whose size depends on the data, as `x[x > 0]` does. Keep the size fixed, and "
            f"use `where` or a mask for the entries that count.{hint}"
        )

    @classmethod
    def closure(cls, what: str) -> "Unfit":
        """The error for code that closes over `what`."""
        return cls(
            f"closes over {what}, whose gradient would be lost. Pass it in as an input. For a torch "
            "module, use `multigrad.TorchLayer`, made after the module has got all its parameters."
        )


class ChangedInput(Unfit):
    """The code edits an input in place. The argument is its index."""


class Guest(abc.ABC):
    """An engine whose code can run as a foreign op on other backends.

    Attributes:
        runs_python: Whether each call runs the code's Python, and not a trace of it.
        lock: Held while any such call runs, so that no other thread sees what it swaps.
        alignment: In bytes, of memory that it borrows.
    """

    name: str
    runs_python = False
    lock: AbstractContextManager[Any] = contextlib.nullcontext()
    alignment = 1
    unknown_size_hint = "One of its inputs has a size that is not known yet."

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        """Runs the function on tensors that have no values. The shapes are all known."""

    @abc.abstractmethod
    def needs_values(self, error: Exception) -> bool:
        """Whether `trace` raised this because the function asked for the values of a tensor."""

    def is_traced(self, value: Any) -> bool:
        """Whether the value is a tensor of a running `trace`. Only needed if the guest `runs_python`."""
        return False

    def contents(self, value: Any) -> tuple[Any, ...] | None:
        """Returns the values that a trace would freeze, if the object is one of the engine's containers."""
        return None

    @abc.abstractmethod
    def compile(self, function: Flat) -> Flat:
        """Readies the function for many calls, from any thread, on tensors from `from_host`."""

    @abc.abstractmethod
    def keeping(
        self, function: Flat, varied: tuple[int, ...]
    ) -> Callable[..., tuple[list[Tensor], KeptPullback]]:
        """As `compile`, but each call also returns its pullback by the varied inputs."""

    @abc.abstractmethod
    def derivative(self, function: Flat, orders: tuple[Order, ...]) -> Flat:
        """A derivative that runs the function again. Complex gradients follow multigrad's convention."""

    @abc.abstractmethod
    def from_host(self, value: Any) -> Tensor:
        """A tensor of the same dtype, for an array or any object with `__dlpack__`. It may share memory."""

    def borrowing(self) -> AbstractContextManager[Callable[[np.ndarray], Tensor]]:
        """A block that gives a `from_host` for arrays whose memory may be gone once it has ended."""
        return contextlib.nullcontext(self.from_host)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """An array that shares no memory with an input, a constant or a pullback."""
        return np.array(tensor)

    def to_dlpack(self, tensor: Tensor, on_cpu: bool) -> Any:
        """A capsule, or an object with `__dlpack__`."""
        return self.to_numpy(tensor)

    def has_device(self, kind: str, index: int) -> bool:
        """Whether the engine can borrow memory on an accelerator, such as "cuda" 0."""
        return False

    def full_precision(self) -> AbstractContextManager[Any]:
        """A block in which products of float32 values keep all their digits."""
        return contextlib.nullcontext()

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the function on its own backend, with the dtypes that it would get on another."""
        return function(*inputs)

    def run_untraced(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        """As `run_at_home`, for code that no trace has shown to close over nothing trainable."""
        return self.run_at_home(function, inputs)

    def adapt_module(self, module: Any) -> Any:
        """The engine's side of a layer made from one of its modules."""
        raise TypeError(f"{self.name} has no modules that multigrad can wrap.")


@dataclasses.dataclass(eq=False)
class ForeignFunction:
    """What the core hands to a plugin's `foreign_call`.

    Attributes:
        bridges: For the plugin to keep what it makes of this function, from call to call.
    """

    label: str
    guest: Guest
    function: Flat
    bridges: dict[Any, Any] = dataclasses.field(default_factory=dict)


@functools.cache
def guest_for(engine: str) -> Guest:
    return require_guest(engine, "Foreign code").load()()


def require_guest(engine: Any, user: str) -> metadata.EntryPoint:
    """Checks the name and that the engine is installed, and readies it to share a GPU. Imports nothing."""
    entries = metadata.entry_points(group=GROUP)
    if not isinstance(engine, str) or engine not in entries.names:
        raise ValueError(
            f"{user} takes the name of an engine first, one of {sorted(entries.names)}, not {engine!r:.60}."
        )
    if not is_installed(engine):
        raise ImportError(
            f"{user} needs {engine}, which is not installed. Run `{install_command(engine)}`."
        )
    if engine in GROW_ON_DEMAND and engine != keras.config.backend():
        os.environ.setdefault(*GROW_ON_DEMAND[engine])
    return entries[engine]
