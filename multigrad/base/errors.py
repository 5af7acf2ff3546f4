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

    Each refusal is also a `NotImplementedError`, a `ValueError` or a `TypeError`. A mistake in an argument
    raises the built-in error alone. `code` names the kind of limit:

    - "closure": an op closes over a weight, whose gradient would be lost.
    - "compile": compiled code needs a tensor's value, as to branch in Python.
    - "derivative": a gradient has no rule, as through an op with no backward.
    - "draw": random numbers would be drawn twice, as inside `keras.remat`.
    - "export": the file can't hold a part of the model, such as a host op.
    - "forward-mode": `jvp` meets a backward that is not linear.
    - "impure": code has a side effect that compiling would lose, such as a count in Python.
    - "map": a function under `vmap` assigns a variable, or draws from a generator.
    - "precision": float64 is asked for, and the backend would narrow it.
    - "replicas": several devices would give another result than one.
    - "solver": a method doesn't suit the problem, such as a line search on a random gradient.
    - "state": state can't advance exactly once, as inside an RNN cell.
    - "step": an own step does what no compiled step can, such as create a weight.
    - "version": a feature needs a newer Keras or engine.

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
        """Makes a refusal with the code in its message, where it survives if Keras rebuilds the error."""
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
