"""What an engine must do to run its own code inside a model on another backend, and how it is found.

A guest knows nothing of the active backend. It is loaded only once some code asks for that engine.
"""

import abc
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.startup import install_command

GROUP = "multigrad.guests"
Flat = Callable[..., list[Tensor]]
"""A function from the guest's tensors to a list of them."""


class Traits(NamedTuple):
    """What a function does, as far as its inputs' shapes and dtypes tell."""

    results: list[ResultSpec]
    draws: bool = False  # From the engine's own random generator.
    changed_input: int | None = None  # The index of one that it edits in place.


class Unfit(ValueError):
    """Code that can't be an op on any backend. The message goes on from the op's name."""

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
            "module, use `multigrad.TorchLayer`."
        )


class Guest(abc.ABC):
    """One engine, as the author of foreign code."""

    name: str
    unknown_size_hint = "One of its inputs has a size that is not known yet."

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        """Runs the function on tensors that have no values. The shapes are all known."""

    @abc.abstractmethod
    def needs_values(self, error: Exception) -> bool:
        """Whether `trace` raised this because the function asked for the values of a tensor."""

    @abc.abstractmethod
    def plain_copies(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The inputs' values, outside any derivative. `None` if they are being traced."""

    @abc.abstractmethod
    def watch(self, function: Flat, inputs: Sequence[Tensor]) -> Traits:
        """As `trace`, but on tensors from `plain_copies`. It leaves `results` empty."""

    @abc.abstractmethod
    def pull_back(
        self, function: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        """The dense gradients of `function(*primals)`, by multigrad's convention, and differentiable."""

    @abc.abstractmethod
    def compile(self, function: Flat) -> Flat:
        """Readies the function for many calls, from any thread, on tensors from `from_host`."""

    @abc.abstractmethod
    def from_host(self, value: Any) -> Tensor:
        """A tensor of the same dtype, for an array or any object with `__dlpack__`. It may share memory."""

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(tensor)

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the function on its own backend, with the dtypes that it would get on another."""
        return function(*inputs)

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

    def compiled(self, *inputs: Tensor) -> list[Tensor]:
        """Calls the function on its own engine's tensors, as that engine compiled it."""
        return self._compiled(*inputs)

    @functools.cached_property
    def _compiled(self) -> Flat:
        return self.guest.compile(self.function)


@functools.cache
def guest_for(engine: str) -> Guest:
    return require_guest(engine, "Foreign code").load()()


def require_guest(engine: Any, user: str) -> metadata.EntryPoint:
    """Checks the name, and that the engine is installed, without importing it."""
    entries = metadata.entry_points(group=GROUP)
    if not isinstance(engine, str) or engine not in entries.names:
        raise ValueError(
            f"{user} takes the name of an engine first, one of {sorted(entries.names)}, not {engine!r:.60}."
        )
    if importlib.util.find_spec(engine) is None:
        raise ImportError(
            f"{user} needs {engine}, which is not installed. Run `{install_command(engine)}`."
        )
    return entries[engine]
