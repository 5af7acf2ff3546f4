"""Finds the shapes of foreign code's results by tracing it, with stand-ins for unknown sizes."""

import pathlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from multigrad.base.arguments import add_hint
from multigrad.base.keras_internals import is_building, is_ours
from multigrad.engine.guests import Guest, Traits, Unfit
from multigrad.engine.rule import ResultSpec
from multigrad.engine.tensors import has_unknown

# For a size that is not known yet. The first two that the code accepts tell which outputs follow that
# size. One is small, so that `x[:, :16]` is seen to follow it.
_STAND_IN_SIZES = (96, 2, 48, 32, 16, 8, 4, 3, 128, 256, 512)
BUILDING_HINT = (
    "To build a model, Keras may put a stand-in, such as 83, for a size that is not known yet. If the "
    "code can't take that, give the size in `keras.Input`."
)


class Shapes:
    """What the traces for one kind of input have shown.

    Attributes:
        is_open: Whether a size is unknown.
        traces: One, or two if a size is unknown. There are none if the code can't be traced.
        traced_inputs: Those of the first trace.
    """

    def __init__(
        self, guest: Guest, specs: Sequence[ResultSpec], trace: Callable[[list[ResultSpec]], Traits]
    ) -> None:
        self.guest, self.is_open = guest, any(has_unknown(spec.shape) for spec in specs)
        self.traces: list[Traits] = []
        self.errors: list[Exception] = []
        for size in _STAND_IN_SIZES if self.is_open else _STAND_IN_SIZES[:1]:
            known = [
                spec._replace(shape=tuple(size if n is None else n for n in spec.shape))
                for spec in specs
            ]
            try:
                traits = trace(known)
            except Unfit:
                raise
            except Exception as error:
                self.errors.append(error)
                if guest.needs_values(error):
                    break
                continue
            if not self.traces:
                self.traced_inputs = known
            if not self.traces or _outline(traits) == _outline(self.traces[0]):
                self.traces.append(traits)
            if len(self.traces) == (2 if self.is_open else 1):
                return
        self.traces = []

    def results(self, open_size: Any) -> list[ResultSpec]:
        """Returns the outputs' specs, with `open_size` for each size that depends on an unknown one."""

        def size(first: int | None, last: int | None) -> Any:
            # A graph would drop a result that looks empty, and with it the check of its real size.
            is_fixed = first == last and (first or not self.is_open)
            return first if is_fixed else open_size

        return [
            ResultSpec(tuple(map(size, first.shape, last.shape)), first.dtype)
            for first, last in zip(self.traces[0].results, self.traces[-1].results, strict=True)
        ]

    def explained(self, label: str) -> Exception:
        """The error for code that could not be traced."""
        errors = self.errors
        remedy = "For code that needs them, use `multigrad.host_op`."
        explained: Exception
        if errors and self.guest.needs_values(errors[-1]):
            explained = RuntimeError(
                f"{label} reads the values of a tensor{_place_of(errors[-1], self.guest.name)}, "
                "but on another backend its shapes are found without values. Use `where` or a mask in "
                f"place of a branch or of lengths. {remedy}"
            )
            explained.__cause__ = errors[-1]
        elif self.is_open:
            cause = errors[0] if errors else None
            explained = ValueError(
                f"{label} got a size that is not known yet. Its output shapes are then found by "
                f"trying stand-in sizes, {sorted(_STAND_IN_SIZES)}, and no two of them worked alike. If "
                "the code needs a certain size, give it in `keras.Input`, as `shape` or `batch_size`."
                + (f" The first error was {type(cause).__name__}: {cause}" if cause else "")
            )
            explained.__cause__ = cause
        else:
            explained = errors[0]
            hint = f"Shapes are found without values. {remedy}"
            add_hint(
                explained,
                in_a_sentence(label),
                f"{BUILDING_HINT} {hint}" if is_building() else hint,
            )
        return explained


def in_a_sentence(label: str) -> str:
    return label[0].lower() + label[1:]


def _outline(trace: Traits) -> list[tuple[int, str]]:
    return [(len(spec.shape), spec.dtype) for spec in trace.results]


def _place_of(error: Exception, engine: str) -> str:
    """The last line that ran outside the engine and multigrad."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = pathlib.Path(frame.filename)
        is_own = any(map(is_ours, path.parts[-3:-1]))
        is_python_s = path.is_relative_to(pathlib.Path(traceback.__file__).parent) and (
            "site-packages" not in path.parts
        )
        if frame.line and not (is_own or is_python_s or engine in path.parts):
            return f", in `{frame.line}` ({path.name}, line {frame.lineno})"
    return ""
