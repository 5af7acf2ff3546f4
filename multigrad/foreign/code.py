"""A user's foreign function on nests, and what is learned about it for each kind of input.

Code is *at home* when its engine is the active backend. It then runs directly, without a bridge.
"""

import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint
from multigrad.base.cache import Cache
from multigrad.base.errors import RefusedValue, Unsupported, impure_map
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import Pull, changed, mode
from multigrad.engine.guests import ChangedInput, Order, Traits, Unfit, guest_for
from multigrad.engine.host_calls import own_callers
from multigrad.engine.plugin import plugin, plugin_name
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.shards import sees_only_some_rows
from multigrad.engine.tensors import dtype_of, is_differentiable
from multigrad.foreign.bridge import Bridge
from multigrad.foreign.effects import trace_effects
from multigrad.foreign.shapes import BUILDING_HINT, Shapes, in_a_sentence
from multigrad.foreign.surroundings import Surroundings, refuse_readers
from multigrad.variables.cells import PLAIN, Cell
from multigrad.variables.functional import probe
from multigrad.variables.reach import Reach
from multigrad.variables.scope import Scope
from multigrad.variables.step import Step, wrap_new_steps


class ForeignCode:
    """Holds a foreign function, and caches a `CallKind` for each kind of input.

    Args:
        function: Takes and returns nests of its engine's tensors, and takes options by keyword.
        input_names: The names of its positional parameters, for messages.
    """

    def __init__(
        self, engine: str, function: Callable[..., Any], label: str, input_names: Sequence[str]
    ) -> None:
        self.engine, self.function, self.label = engine, function, label
        self.input_names = input_names
        self.needs_host_call = False  # Set when a converter turns out not to take the code.
        self.written: set[str] = set()  # The Python values that it sets by itself.
        self._kinds: Cache[CallKind] = Cache(most_kept=64)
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
        """Finds or traces the `CallKind` of a call. It is traced again if a value that it read changes."""
        specs = [
            ResultSpec(tuple(n if isinstance(n, int) else None for n in x.shape), dtype_of(x))
            for x in inputs
        ]
        leaves, form = nests.flatten(options)
        key = (
            structure,
            form,
            *map(_identity, leaves),
            *specs,
            mode().is_full_precision,
            self.stamp(),
        )
        kind = self._kinds.find(key)
        # At home the code runs as it is, so what it reads matters only for shapes.
        if kind is None or ((not self.is_at_home or is_building()) and kind.surroundings.changed()):
            if kind is not None:
                self._kinds.pop(key, None)
            kind = self._kinds.keep(key, CallKind(self, specs, structure, options))
        return kind

    # `TorchLayer` overrides the methods below.

    def stamp(self) -> Hashable:
        """Returns an extra cache key, which changes when the traces no longer hold, even at home."""
        return None

    def bound_to(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        return functools.partial(self.function, **options)

    def reach(self, options: Mapping[str, Any]) -> Reach:
        """The Python values that the code can read."""
        roots = [("self", self.function), *options.items()]
        return Reach(roots, is_thorough=True, contents=guest_for(self.engine).contents)

    def seeds_draws(self, options: Mapping[str, Any]) -> bool:
        """Whether the inputs decide what the engine's own generator draws."""
        return False

    def needs_bridge_at_home(self, inputs: Sequence[Tensor]) -> bool:
        return False


class CallKind:
    """The calls that have these shapes, dtypes, options and surroundings.

    Attributes:
        draws: Whether the calls use the engine's own random generator. `None` if that is unknown.
        effect: What they do that a second run would not repeat, if anything.
    """

    def __init__(
        self,
        code: ForeignCode,
        specs: Sequence[ResultSpec],
        structure: nests.Structure,
        options: Mapping[str, Any],
    ) -> None:
        self.code, self.specs, self.structure = code, specs, structure
        self.label, self.guest = code.label, guest_for(code.engine)
        self.options = nests.copied(options)
        self.function = code.bound_to(self.options)
        self._left: list[Cell] = []
        self._traced_structure: nests.Structure = None
        try:
            self.shapes = Shapes(self.guest, specs, functools.partial(probe, self._trace))
        except Unfit as error:
            raise self._refusal(error) from None
        self.traces = self.shapes.traces
        # At home it needs no shapes, and a real fault shows when it runs.
        if not (self.traces or code.is_at_home):
            raise self.shapes.explained(self.label)
        self.shapes.errors.clear()  # Their frames hold the code's values.
        self.draws = any(trace.draws for trace in self.traces) if self.traces else None
        self.effect = next((trace.effect for trace in self.traces if trace.effect), None)
        if self.draws and not code.seeds_draws(options):
            self.effect = "draws random numbers"
        with self.guest.lock:
            reach = code.reach(self.options)
            self.surroundings = Surroundings(self.label, self.guest, reach, code.written)
        # At home the code runs at once, on the values that it finds.
        watched = None if code.is_at_home else self.surroundings
        self.bridge = Bridge(self.label, self.guest, self._flat, self.effect, watched)

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        if self._left and not self.code.is_at_home:
            refuse_readers(self.label, self.code.function, self._left)
        if self.effect and not is_building():
            # A stateful layer or a loss is being tried on made-up values.
            if mode().is_probing and (mode().stepping is not None or mode().losses is not None):
                ones = [ops.ones(spec.shape, spec.dtype) for spec in self.shapes.results(1)]
                return nests.unflatten(self._traced_structure, ones)
            self._require_one_run(self.effect)
        if is_building() and self.traces:
            outputs: Sequence[Tensor] = self._placeholders(inputs)
            return nests.unflatten(self._traced_structure, outputs)
        if self.code.is_at_home:
            outputs = self._run_at_home(inputs)
        else:
            for errors in mode().forward_mode_errors:
                errors += self._forward_mode_errors
            outputs = self.bridge.apply(inputs, self.shapes.results(None))
        return nests.unflatten(self.output_structure, outputs)

    def _flat(self, *inputs: Tensor) -> list[Tensor]:
        try:
            outputs, structure = self._outputs(inputs)
        except Unfit as error:
            raise self._refusal(error) from None
        if self._traced_structure not in (None, structure) and not self.code.is_at_home:
            raise RefusedValue.of(
                "impure",
                f"{self.label} returned other outputs, or moved other buffers, than when it was traced. "
                "Do the same in each call, as by adding 0 to a buffer that stays. After changing a value "
                "that the code reads, `compile` again.",
            )
        self.output_structure = structure
        return outputs

    def _outputs(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], nests.Structure]:
        returned = self.function(*nests.unflatten(self.structure, inputs))
        outputs, structure = nests.flatten(returned)
        for y in outputs or [returned]:
            if not self.guest.is_tensor(y):
                name = type(y).__name__
                remedy = f"Return its engine's tensors, and compute them with {self.guest.name}."
                if name.endswith("Cache"):
                    remedy = "Pass `use_cache=False`, as it is a decoder's cache."
                raise Unfit(f"returned a value of type `{name}`, which has no gradient. {remedy}")
        return outputs, structure

    def _refusal(self, error: Unfit) -> Exception:
        what = str(error)
        if isinstance(error, ChangedInput):
            parts = zip(self.structure[2], self.code.input_names, strict=True)
            paths = [path for part, name in parts for path in nests.paths(part, name)]
            what = (
                f"changes `{paths[error.args[0]]}` in place. Make a new tensor, as with `x = x * 2` for "
                "`x *= 2`. To bound a weight, as `max_norm` does, set its Keras variable's `constraint`."
            )
        return RefusedValue.of("impure", f"{self.label} {what}")

    def _require_one_run(self, effect: str) -> None:
        """Refuses the places where a call is repeated, shared or frozen."""
        if mode().row_marker is not None:
            raise impure_map(f"calls {in_a_sentence(self.label)}, which {effect}")
        if sees_only_some_rows():
            raise Unsupported.of(
                "replicas", f"{self.label} {effect}, on each replica. Use one device."
            )
        file = plugin().frozen_file()
        if where := file.name if file else plugin().repeats("effect", []):
            raise Unsupported.of(
                "state",
                f"{self.label} {effect}, which can't happen exactly once inside {where}. Call it outside "
                "of that, or pass random numbers and state in as inputs.",
            )

    # Learning what the code does.

    def _trace(self, specs: Sequence[ResultSpec]) -> Traits:
        structures = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            outputs, structure = self._outputs(inputs)
            structures.append(structure)
            return outputs

        def trace() -> Traits:
            scope = Scope(on_read=_refuse_variable, on_write=_refuse_variable)
            return scope.run(self.guest.trace, flat, specs)

        reach = functools.partial(self.code.reach, self.options)
        with self.guest.lock:
            traits, written, self._left = trace_effects(trace, reach, self.guest)
        self.code.written |= written
        self.output_structure = self._traced_structure = structures[0]
        return traits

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
                self.bridge.pure((Order(tuple(varied), tuple(used)),)).function(*values)
            return []

        def trace() -> None:
            reach, guest = functools.partial(self.code.reach, self.options), self.guest
            with guest.lock:
                trace_effects(functools.partial(guest.trace, pull, specs), reach, guest)

        specs = [*self.shapes.traced_inputs, *(self.traces[0].results[index] for index in used)]
        try:
            if varied and used:
                probe(trace)
        except Unsupported as error:
            errors.append(error.with_traceback(None))
        except Exception as error:
            message = (
                f"{self.label} has no forward mode, as its gradient can't be traced without values. Use "
                f"reverse mode. The trace raised: {error}"
            )
            errors.append(Unsupported.of("forward-mode", message))
        return errors

    # Running it.

    def _run_at_home(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = plugin().on_device(inputs)
        if self.guest.runs_python and not is_building():
            _protect_state()
        try:
            if not is_building() and self.code.needs_bridge_at_home(inputs):
                return self.bridge.apply(inputs, [])
            if self.traces:
                return self.guest.run_at_home(self._flat, inputs)
            watch = Scope(writes="pass", on_read=_refuse_variable, on_write=_refuse_variable)
            return watch.run(self.guest.run_untraced, self._flat, inputs)
        except Unfit as error:
            raise self._refusal(error) from None
        except Exception as error:
            if is_building():
                add_hint(error, in_a_sentence(self.label), BUILDING_HINT)
            elif self.shapes.is_open and self.traces:  # It did run on known sizes.
                add_hint(error, in_a_sentence(self.label), self.guest.unknown_size_hint)
            raise

    def _placeholders(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        code, engine = self.code, plugin()
        if not code.is_at_home and code.supports_jit() and not engine.compiles_calls_to("python"):
            # Only a converter can compile it, and `compile` will ask whether it can.
            converted = self.bridge.converted((), inputs, self.shapes.results(None))
            # XLA would drop the check that such integers fit in 32 bits.
            code.needs_host_call = converted is None or any(x.dtype == "int64" for x in self.specs)
        sizes = (
            n
            for x in inputs
            for n, known in zip(ops.shape(x), x.shape, strict=True)
            if not isinstance(known, int)
        )
        return [
            ops.zeros(spec.shape, spec.dtype) for spec in self.shapes.results(next(sizes, None))
        ]


def _identity(option: Any) -> object:
    """Returns an option's cache key. An `id` is safe, since the `CallKind` keeps its options alive."""
    if isinstance(option, np.ndarray):
        return option.shape, option.dtype, hash(option.tobytes())
    if isinstance(option, (*PLAIN, types.MethodType)):  # A method is a new object at each mention.
        return type(option), option
    return id(option)


def _protect_state() -> None:
    """The code may raise when some layers have moved on. Weights change only after it has run."""
    for step in own_callers():
        if isinstance(step, Step) and step.has_state:
            step.calls_host = True


def _refuse_variable(variable: keras.Variable, _: object) -> NoReturn:
    raise Unfit.closure(f"the variable {variable.path!r}")
