"""Refusals: the errors that say "multigrad can't do this", and those that several parts raise."""

import re
from typing import Literal, Self

Code = Literal[
    "closure",  # A gradient would be lost, as a value was not passed in.
    "compile",
    "derivative",  # There is no rule for this one, or for its order.
    "draw",
    "export",
    "forward-mode",
    "impure",
    "map",
    "precision",
    "replicas",
    "solver",
    "state",
    "step",
    "version",
]
_CODE = re.compile(r"\[multigrad: ([a-z-]+)\]")


class Refusal(Exception):
    """Raised for what multigrad can't do alike on every backend. The message gives the remedy.

    Each one is also a `NotImplementedError`, a `ValueError` or a `TypeError`.

    Examples:
        >>> try:
        ...     mg.grad(mg.op(lambda x: x))(1.0)
        ... except mg.Refusal as refusal:
        ...     print(refusal.code)
        derivative
    """

    # Keras and AutoGraph rebuild an exception from its message, and AutoGraph only with this `__init__`.
    __init__ = Exception.__init__

    @classmethod
    def of(cls, code: Code, message: str) -> Self:
        """Makes one whose message holds the code, which therefore survives any rebuilding."""
        return cls(f"{message} [multigrad: {code}]")

    @property
    def code(self) -> str | None:
        """A short name for the kind of limit, such as "forward-mode" or "export"."""
        found = _CODE.search(str(self))
        return found[1] if found else None


class Unsupported(Refusal, NotImplementedError):
    """A refusal of a feature in some place, such as a host op in an export."""


class RefusedValue(Refusal, ValueError):
    """A refusal of what some code does, such as a write under `vmap`."""


class RefusedType(Refusal, TypeError):
    """A refusal of a kind of value, such as a complex weight."""


def export_refusal(label: str) -> str:
    """The message for code that calls Python inside an export."""
    return (
        f"{label} can't be exported, because it calls Python. Save the model as `.keras`, or write "
        "that part with `keras.ops`."
    )


def impure_map(what: str) -> Refusal:
    """The error for a function under `vmap` that does `what`."""
    return RefusedValue.of(
        "map",
        f"A function under `multigrad.vmap` must be pure, but this one {what}. Call its layers with "
        "`training=False`, and give each row a key from `multigrad.random.split` to draw with.",
    )


def missing_derivative(engine: str, what: str) -> Refusal:
    """The error for a part of a gradient that the engine can't differentiate."""
    remedy = "Write that part with other `keras.ops`, or as an op with a backward of your own."
    if "cudnn_rnn" in what:
        remedy = "Make the layer with `use_cudnn=False`."
    return Unsupported.of(
        "derivative",
        f"{engine} has no derivative of {what}. That may be a part of a gradient, which forward mode "
        f"and second derivatives differentiate. {remedy}",
    )
