"""A user's foreign function on nests, and what is learned about it for each kind of input."""

import contextlib
import functools
import pathlib
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.cache import Cache
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import Pull, changed, mode
from multigrad.engine.guests import Traits, Unfit, guest_for
from multigrad.engine.plugin import plugin, plugin_name
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.tensors import dtype_of, has_unknown, is_differentiable
from multigrad.foreign.bridge import Bridged
from multigrad.foreign.purity import run_if_pure
from multigrad.foreign.snapshots import Named, PythonValues, differences, read_by, snapshot
from multigrad.variables.functional import probe
from multigrad.variables.step import wrap_new_steps

# For a size that is not known yet. The first two that the code accepts tell which outputs follow that
# size. One is small, so that `x[:, :16]` is seen to follow it.
_STAND_IN_SIZES = (96, 2, 48, 32, 16, 8, 4, 3, 128, 256, 512)
_BUILDING_HINT = (
    "To build a model, Keras may put a stand-in, such as 83, for a size that is not known yet. If the "
    "code can't take that, give the size in `keras.Input`."
)


class ForeignCode:
    """`function` takes and returns nests of its engine's tensors, and options by keyword.

    Args:
        input_names: Of the function's positional parameters, for messages.
    """

    def __init__(
        self, engine: str, function: Callable[..., Any], label: str, input_names: Sequence[str]
    ) -> None:
        self.engine, self.function, self.label = engine, function, label
        self.input_names = input_names
        self.needs_host_call = False  # Set when a converter turns out not to take the code.
        self.caches: set[str] = set()  # The paths, in a snapshot, that the code fills by itself.
        self._kinds: Cache[CallKind] = Cache(most_kept=64)
        if not self.is_at_home:
            wrap_new_steps()

    @property
    def is_at_home(self) -> bool:
        return self.engine == plugin_name()

    def supports_jit(self) -> bool:
        if self.is_at_home:
            return True
        return not self.needs_host_call and plugin(self.label).compiles_calls_to(self.engine)

    def kind_of(
        self, inputs: Sequence[Tensor], structure: nests.Structure, options: Mapping[str, Any]
    ) -> "CallKind":
        """Compiled code holds the Python values that it read, so other values make another kind."""
        specs = [
            ResultSpec(tuple(n if isinstance(n, int) else None for n in x.shape), dtype_of(x))
            for x in inputs
        ]
        form = (structure, nests.flatten(options)[1], *specs)
        if (kind := self._kinds.find((form, self.stamp(options)))) is None:
            kind = CallKind(self, specs, structure, nests.copied(options))
            # A new stamp, which leaves out the caches that the code has just filled.
            self._kinds.keep((form, self.stamp(options)), kind)
        return kind

    def stamp(self, options: Mapping[str, Any]) -> Hashable:
        """Changes when what was learned about the code may no longer hold."""
        # At home the code runs as it is, so what it reads matters only for shapes.
        runs_as_it_is = self.is_at_home and not is_building()
        found = snapshot(options.items()) if runs_as_it_is else self.settings(options)
        return tuple(found.items())

    def snapshot(self, options: Mapping[str, Any], with_generators: bool = False) -> PythonValues:
        with self.surroundings() as named:
            return snapshot([*options.items(), *named], with_generators=with_generators)

    def surroundings(self) -> contextlib.AbstractContextManager[Named]:
        """A block that gives what the code can read besides its arguments."""
        return contextlib.nullcontext(read_by(self.function))

    def settings(self, options: Mapping[str, Any]) -> PythonValues:
        """The part of a snapshot that only the user changes."""
        found = self.snapshot(options)
        return {path: found[path] for path in found if path not in self.caches}


class CallKind:
    """The calls that have these shapes, dtypes, options and surroundings.

    Attributes:
        traces: One, or two if a size is unknown. At home there are none if the code can't be traced.
        draws: Whether the calls use the engine's own random generator. `None` if that is unknown.
    """

    def __init__(
        self,
        code: ForeignCode,
        specs: Sequence[ResultSpec],
        structure: nests.Structure,
        options: Mapping[str, Any],
    ) -> None:
        self.code, self.specs, self.structure, self.options = code, specs, structure, options
        self.label, self.guest = code.label, guest_for(code.engine)
        self.is_open = any(has_unknown(spec.shape) for spec in specs)
        self.bridged = Bridged(self.label, self.guest, self._flat, self._require_same_settings)
        self.traces = self._find_traces()
        self.is_examined = bool(self.traces)
        self.draws = any(trace.draws for trace in self.traces) if self.traces else None
        self.settings = {} if code.is_at_home else code.settings(options)

    def __call__(self, inputs: Sequence[Tensor], draw_refusal: str | None) -> Any:
        """Runs the code. If it draws random numbers, `draw_refusal` is raised, unless it is `None`."""
        if not self.is_examined and not is_building():
            self._examine_on_values(inputs)
        if self.draws and draw_refusal:
            raise RefusedValue.of("draw", f"{self.label} {draw_refusal}")
        if is_building() and self.traces:
            outputs: Sequence[Tensor] = self._placeholders(inputs)
        elif self.code.is_at_home:
            outputs = self._run_at_home(inputs)
        else:
            for errors in mode().forward_mode_errors:
                errors += self._forward_mode_errors
            outputs = self.bridged.apply(inputs, self._results(None))
        return nests.unflatten(self.output_structure, outputs)

    def _flat(self, *inputs: Tensor) -> list[Tensor]:
        returned = self.code.function(*nests.unflatten(self.structure, inputs), **self.options)
        outputs, self.output_structure = nests.flatten(returned)
        for y in outputs or [returned]:
            if not self.guest.is_tensor(y):
                raise Unfit(
                    f"returned a value of type `{type(y).__name__}`, which has no gradient. Return "
                    f"its engine's tensors, and compute them with {self.guest.name}."
                )
        return outputs

    def _require_same_settings(self) -> None:
        for path in differences(self.settings, self.code.settings(self.options)):
            if path not in self.code.caches:
                raise RefusedValue.of(
                    "impure",
                    f"{self.label} reads `{' '.join(path.split())}`, which changed between its forward "
                    "and its gradient. Pass that value as an input, or as a plain option.",
                )

    # Learning what the code does.

    def _examine(self, run: Callable[[], Traits]) -> Traits:
        take_snapshot = functools.partial(self.code.snapshot, self.options, with_generators=True)
        traits, filled = probe(run_if_pure, run, take_snapshot)
        self.code.caches.update(filled)
        if traits.changed_input is not None:
            parts = zip(self.structure[2], self.code.input_names, strict=True)
            paths = [path for part, name in parts for path in nests.paths(part, name)]
            raise Unfit(
                f"changes `{paths[traits.changed_input]}` in place. Make a new tensor, as "
                "with `x = x * 2` for `x *= 2`. To bound a weight, as `max_norm` does, set its Keras "
                "variable's `constraint`."
            )
        return traits

    def _find_traces(self) -> list[Traits]:
        traces: list[Traits] = []
        errors: list[Exception] = []
        for size in _STAND_IN_SIZES if self.is_open else _STAND_IN_SIZES[:1]:
            known = [
                spec._replace(shape=tuple(size if n is None else n for n in spec.shape))
                for spec in self.specs
            ]
            try:
                trace = self._examine(functools.partial(self.guest.trace, self._flat, known))
            except Unfit as error:
                raise RefusedValue.of("impure", f"{self.label} {error}") from None
            except Exception as error:
                errors.append(error)
                if self.guest.needs_values(error):
                    break
                continue
            if not traces:
                self._traced_inputs = known
            if not traces or _outline(trace) == _outline(traces[0]):
                traces.append(trace)
            if len(traces) == (2 if self.is_open else 1):
                return traces
        if self.code.is_at_home:  # There it needs no shapes, and a real fault shows when it runs.
            return []
        raise self._explained(errors)

    @functools.cached_property
    def _forward_mode_errors(self) -> list[Exception]:
        """Traces the gradient as for forward mode, so that the guest checks each custom one for a transpose.

        Its real pulls come too late for that: in compiled code, they run when the program does.
        """
        varied = [index for index, x in enumerate(self.specs) if is_differentiable(x.dtype)]
        used = [i for i, y in enumerate(self.traces[0].results) if is_differentiable(y.dtype)]
        errors: list[Exception] = []

        def pull(*values: Tensor) -> list[Tensor]:
            with changed(pull=Pull.FORWARD_MODE, forward_mode_errors=(errors,)):
                self.bridged.pullback(tuple(varied), tuple(used)).function(*values)
            return []

        specs = [*self._traced_inputs, *(self.traces[0].results[index] for index in used)]
        try:
            if varied and used:
                probe(self.guest.trace, pull, specs)
        except Unsupported as error:
            errors.append(error.with_traceback(None))
        except Exception as error:
            message = (
                f"{self.label} has no forward mode, as its gradient can't be traced without values. Use "
                f"reverse mode. The trace raised: {error}"
            )
            errors.append(Unsupported.of("forward-mode", message))
        return errors

    def _explained(self, errors: Sequence[Exception]) -> Exception:
        """The error for code that could not be traced."""
        remedy = "For code that needs them, use `multigrad.host_op`."
        explained: Exception
        if errors and self.guest.needs_values(errors[-1]):
            explained = RuntimeError(
                f"{self.label} reads the values of a tensor{_place_of(errors[-1], self.guest.name)}, "
                "but on another backend its shapes are found without values. Use `where` or a mask in "
                f"place of a branch or of lengths. {remedy}"
            )
            explained.__cause__ = errors[-1]
        elif self.is_open:
            cause = errors[0] if errors else None
            explained = ValueError(
                f"{self.label} got a size that is not known yet. Its output shapes are then found by "
                f"trying stand-in sizes, {sorted(_STAND_IN_SIZES)}, and no two of them worked alike. If "
                "the code needs a certain size, give it in `keras.Input`, as `shape` or `batch_size`."
                + (f" The first error was {type(cause).__name__}: {cause}" if cause else "")
            )
            explained.__cause__ = cause
        else:
            explained = errors[0]
            hint = f"Shapes are found without values. {remedy}"
            add_hint(explained, self._owner, f"{_BUILDING_HINT} {hint}" if is_building() else hint)
        return explained

    def _examine_on_values(self, inputs: Sequence[Tensor]) -> None:
        """Code that can't be traced meets the guards in an extra run, on its first real inputs."""
        if (values := self.guest.plain_copies(inputs)) is None:
            return
        try:
            traits = self._examine(functools.partial(self.guest.watch, self._flat, values))
        except Unfit as error:
            raise RefusedValue.of("impure", f"{self.label} {error}") from None
        except Exception:  # The call itself raises it again, in the caller's thread.
            return
        self.is_examined, self.draws = True, traits.draws or None  # Another branch may yet draw.

    # Running it.

    @property
    def _owner(self) -> str:
        return self.label[0].lower() + self.label[1:]

    def _run_at_home(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            return self.guest.run_at_home(self._flat, inputs)
        except Unfit as error:
            raise RefusedValue.of("impure", f"{self.label} {error}") from None
        except Exception as error:
            if is_building():
                add_hint(error, self._owner, _BUILDING_HINT)
            elif self.is_open and self.traces:  # It did run on known sizes.
                add_hint(error, self._owner, self.guest.unknown_size_hint)
            raise

    def _placeholders(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        code, engine = self.code, plugin()
        if not code.is_at_home and code.supports_jit() and not engine.compiles_calls_to("python"):
            # Only a converter can compile it, and `compile` will ask whether it can.
            converted = engine.foreign_call(self.bridged, inputs, self._results(None))
            code.needs_host_call = converted is None
        sizes = (
            n
            for x in inputs
            for n, known in zip(ops.shape(x), x.shape, strict=True)
            if not isinstance(known, int)
        )
        return [ops.zeros(spec.shape, spec.dtype) for spec in self._results(next(sizes, None))]

    def _results(self, open_size: Any) -> list[ResultSpec]:
        """A size that may follow an unknown one is `open_size`. It only needs to be unknown."""

        def size(first: int | None, last: int | None) -> Any:
            # A graph would drop a result that looks empty, and with it the check of its real size.
            is_fixed = first == last and (first or not self.is_open)
            return first if is_fixed else open_size

        return [
            ResultSpec(tuple(map(size, first.shape, last.shape)), first.dtype)
            for first, last in zip(self.traces[0].results, self.traces[-1].results, strict=True)
        ]


def _outline(trace: Traits) -> list[tuple[int, str]]:
    return [(len(spec.shape), spec.dtype) for spec in trace.results]


def _place_of(error: Exception, engine: str) -> str:
    """The last line that ran outside the engine and multigrad."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = pathlib.Path(frame.filename)
        is_ours = any(part.startswith("multigrad") for part in path.parts[-3:-1])
        is_python_s = path.is_relative_to(pathlib.Path(traceback.__file__).parent) and (
            "site-packages" not in path.parts
        )
        if frame.line and not (is_ours or is_python_s or engine in path.parts):
            return f", in `{frame.line}` ({path.name}, line {frame.lineno})"
    return ""
