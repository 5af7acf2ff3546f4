"""A user's foreign function on nests, and what is learned about it for each kind of input."""

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.flags import in_new_thread
from multigrad.base.keras_internals import is_building
from multigrad.core.guards import PLAIN
from multigrad.engine.guests import Traits, Unfit, closure_refusal, guest_for
from multigrad.engine.host_calls import on_made_up_values
from multigrad.engine.plugin import plugin, plugin_name
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.tensors import dtype_of, has_unknown
from multigrad.foreign.bridge import Bridged
from multigrad.variables.failed_steps import guard_all_models
from multigrad.variables.scope import VariableScope

_STAND_IN_SIZES = (48, 96)  # For a size that is not known yet. Two tell which outputs follow it.
_MOST_KEPT = 64


class ForeignCode:
    """`function` takes and returns nests of its engine's tensors, and options by keyword."""

    def __init__(self, engine: str, function: Callable[..., Any], label: str) -> None:
        self.engine, self.function, self.label = engine, function, label
        self._kinds: dict[Hashable, CallKind] = {}
        if not self.is_at_home:
            guard_all_models()

    @property
    def is_at_home(self) -> bool:
        return self.engine == plugin_name()

    def supports_jit(self) -> bool:
        return self.is_at_home or plugin(self.label).compiles_foreign_code(self.engine)

    def kind_of(
        self, inputs: Sequence[Tensor], structure: nests.Structure, options: Mapping[str, Any]
    ) -> "CallKind":
        leaves, option_structure = nests.flatten(options)
        specs = [
            ResultSpec(tuple(n if isinstance(n, int) else None for n in x.shape), dtype_of(x))
            for x in inputs
        ]
        key = (structure, *specs, option_structure, *map(_identity, leaves))
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) >= _MOST_KEPT:
                self._kinds.clear()
            kind = self._kinds[key] = CallKind(self, specs, structure, nests.copied(options))
        return kind


def _identity(option: Any) -> Hashable:
    """Compiled code holds an option's value. A `CallKind` keeps the option, so its `id` stays its own."""
    if isinstance(option, (np.ndarray, np.generic)):
        return option.shape, option.dtype, option.tobytes()
    if isinstance(option, types.MethodType):
        return id(option.__self__), option.__func__
    return (type(option), option) if isinstance(option, PLAIN) else id(option)


class CallKind:
    """The calls that have these shapes, dtypes and options.

    Attributes:
        draws: Whether they use the engine's own random generator. `None` if that is unknown.
    """

    def __init__(
        self,
        code: ForeignCode,
        specs: Sequence[ResultSpec],
        structure: nests.Structure,
        options: Any,
    ) -> None:
        self.label, self.is_at_home, self.guest = (
            code.label,
            code.is_at_home,
            guest_for(code.engine),
        )

        def flat(*inputs: Tensor) -> list[Tensor]:
            returned = code.function(*nests.unflatten(structure, inputs), **options)
            outputs, self.output_structure = nests.flatten(returned)
            if not outputs or not all(hasattr(y, "dtype") for y in outputs):
                raise Unfit(
                    f"returned {nests.outline_of(returned):.200}. Return its engine's tensors."
                )
            return outputs

        self.bridged = Bridged(code.label, self.guest, flat)
        self.traces: list[Traits] = []
        try:
            is_open = any(has_unknown(spec.shape) for spec in specs)
            self.traces = [
                in_new_thread(self._trace, specs, size) for size in _STAND_IN_SIZES[: 1 + is_open]
            ]
        except Unfit as error:
            raise ValueError(f"{self.label} {error}") from None
        except Exception as error:
            if (
                not self.is_at_home
            ):  # At home it needs no shapes, and a real fault shows when it runs.
                hint = "Shapes are found without values. For code that needs them, use `multigrad.host_op`."
                add_hint(error, self.label[0].lower() + self.label[1:], hint)
                raise
        self.draws = self.traces[0].draws if self.traces else None

    def _trace(self, specs: Sequence[ResultSpec], size: int) -> Traits:
        known = [
            spec._replace(shape=tuple(size if n is None else n for n in spec.shape))
            for spec in specs
        ]

        def refuse(variable: keras.Variable, _: bool) -> None:
            raise closure_refusal(f"the variable {variable.path!r}")

        with VariableScope((), refuse), on_made_up_values():
            return self.guest.trace(self.bridged.function, known)

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if is_building() and self.traces:
            outputs: Sequence[Tensor] = self._placeholders(inputs)
        elif self.is_at_home:
            outputs = self.guest.run_at_home(self.bridged.function, inputs)
        else:
            outputs = self.bridged.apply(inputs, self._results(None))
        return nests.unflatten(self.output_structure, outputs)

    def _placeholders(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        sizes = (
            n
            for x in inputs
            for n, known in zip(ops.shape(x), x.shape, strict=True)
            if not isinstance(known, int)
        )
        return [ops.zeros(spec.shape, spec.dtype) for spec in self._results(next(sizes, None))]

    def _results(self, open_size: Any) -> list[ResultSpec]:
        """A size that differed between the two traces is `open_size`. It only needs to be unknown."""
        return [
            ResultSpec(
                tuple(
                    m if m == n else open_size for m, n in zip(first.shape, last.shape, strict=True)
                ),
                first.dtype,
            )
            for first, last in zip(self.traces[0].results, self.traces[-1].results, strict=True)
        ]
