"""A host op is an ordinary op, whose forward and backward on tensors each call out to Python."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.mode import mode
from multigrad.core.declaration import (
    BACKWARD,
    JVP,
    Declaration,
    DeclaredRule,
    Linearity,
    name_of_rule,
    save,
)
from multigrad.core.layout import NEEDS, OUTPUT
from multigrad.engine import stash
from multigrad.engine.host_calls import call_host
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.rules import first_order_only
from multigrad.engine.shards import sees_only_some_rows
from multigrad.engine.tensors import (
    HALF,
    cast,
    complex_dtype,
    dtype_of,
    is_complex,
    is_differentiable,
    real_dtype,
    widen_half,
    widest,
)
from multigrad.host.closures import refuse_weights
from multigrad.host.difference_quotients import within_bounds
from multigrad.host.finite_difference import FiniteDifference, estimate, estimate_tangents
from multigrad.host.job import Arrays, Job
from multigrad.host.parameters import RuleOverArgs, asks_for_all, named_parameters
from multigrad.host.signature import CallShapes, check_fit, parse
from multigrad.host.spsa import SPSA, Sampler
from multigrad.host.workers import Workers
from multigrad.variables.step import wrap_new_steps

_TICKET = "<ticket>"  # The name under which a forward saves its place in the stash.
_FIRST_ORDER = (
    "has no second derivative, as its gradient is computed outside the engine. Call it in a plain op "
    "whose backward calls another host op, use `multigrad.implicit` if it solves an equation, or pass its "
    "gradient through `keras.ops.stop_gradient`."
)


class HostDeclaration(Declaration):
    """Wraps the user's NumPy forward and rules in functions on tensors that make host calls."""

    kind = "Host op"
    watches_variables = False  # A black box may run a Keras model of its own.
    forward_hint = ""
    linearity = Linearity.OPAQUE
    no_transpose_reason = (
        "the engine can't transpose a backward in NumPy. Declare a rule with the op's `jvp` "
        "decorator, or use finite differences or reverse mode"
    )
    no_backward_remedy = (
        "Pass `gradient=multigrad.FiniteDifference()` to `host_op`, or declare one with the op's "
        "`backward` decorator."
    )

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        signature: str,
        gradient: FiniteDifference | SPSA | None,
        dtype: Any,
        vectorized: bool,
        workers: int | Executor,
        retries: int,
        timeout: float | None = None,
    ) -> None:
        self._signature_text = signature
        super().__init__(function, name)
        check_fit(self.signature, self.label, self.inputs, self.options)
        self.dtypes = self._parse_dtypes(dtype)
        self.vectorized = self._rows_are_unchecked = vectorized
        self.workers = Workers(workers, retries, timeout, self.label)
        self.stash = stash.Stash()
        wrap_new_steps()
        self.host_rules: dict[str, DeclaredRule] = {}  # The user's own, on NumPy arrays.
        self.forward = self._forward
        self.differences = gradient if isinstance(gradient, FiniteDifference) else None
        # SPSA's stream leaves out the module's name, which for a script differs when it is imported.
        own_name = (self.default_qualname or self.name) if self.has_stable_name else None
        self.sampler = Sampler(gradient, own_name) if isinstance(gradient, SPSA) else None
        if self.sampler:
            self.no_transpose_reason = "SPSA gives only a noisy gradient. Use finite differences"
        if self.differences or self.sampler:
            self._use_rules()
        elif gradient is not None:
            raise TypeError(
                f"{self.label} has `gradient={gradient!r}`. Pass `multigrad.FiniteDifference()` or "
                "`multigrad.SPSA()`, or declare a backward with the op's `backward` decorator."
            )

    def parameters_of(self, forward: Callable[..., Any]) -> inspect.Signature:
        self.signature = parse(self._signature_text, self.label)
        parameters, self.unnamed = named_parameters(forward, len(self.signature.inputs))
        return parameters

    def _parse_dtypes(self, dtype: Any) -> list[str | None]:
        count = len(self.signature.outputs)
        given = dtype if isinstance(dtype, (list, tuple)) else [dtype] * count
        try:
            names = [each and keras.backend.standardize_dtype(each) for each in given]
        except (TypeError, ValueError):
            names = []
        kinds = ("float", "bfloat", "complex", "int", "uint", "bool")
        if len(names) != count or not all(name is None or name.startswith(kinds) for name in names):
            raise ValueError(
                f"{self.label} has `dtype={dtype!r}`. Pass one numeric dtype, or one for each of its "
                f"{count} output(s)."
            )
        return names

    def traits(self) -> dict[str, Any]:
        settings = self.differences or (self.sampler and self.sampler.settings)
        return {
            "signature": "".join(self.signature.text.split()),
            "dtype": self.dtypes,
            "`vectorized` setting": bool(self.vectorized),
            "gradient": settings and _as_written(settings),
            **{kind: name_of_rule(self.host_rules.get(kind)) for kind in (BACKWARD, JVP)},
        }

    def supports_jit(self) -> bool:
        return plugin(self.label).compiles_calls_to("python")

    def declare_rule(self, kind: str, function: Callable[..., Any]) -> None:
        if kind == BACKWARD and (self.differences or self.sampler):
            raise TypeError(f"{self.label} has both `gradient=` and a backward. Keep one of them.")
        if self.unnamed and callable(function) and asks_for_all(function, self.unnamed):
            function = RuleOverArgs(function, self.unnamed.name, kind, len(self.inputs))
        self.host_rules[kind] = DeclaredRule(function, self.names_in(kind, function))
        self._use_rules()

    def _use_rules(self) -> None:
        """Declares the backward and jvp rule on tensors, for each one that the host can compute."""
        for kind, function in ((BACKWARD, self._backward), (JVP, self._jvp)):
            if kind in self.host_rules:
                needs_output = "output" in self.host_rules[kind].wanted
            elif self.differences is not None:
                needs_output = True
            elif self.sampler and kind == BACKWARD:
                needs_output = False
            else:
                continue
            wanted = (*self.inputs, *self.options, NEEDS)
            wanted += (OUTPUT,) * needs_output + (_TICKET,) * bool(self._stashed_names())
            self.set_rule(kind, DeclaredRule(function, wanted))

    def _host_wanted(self) -> list[str]:
        return [name for rule in self.host_rules.values() for name in rule.wanted]

    def _stashed_names(self) -> set[str]:
        """The names that the rules ask for, other than inputs and options. The forward may save those."""
        return set(self._host_wanted()) - {*self.inputs, *self.options, *(self.unnamed or ())[:1]}

    def _job(self, structure: nests.Structure, options: dict[str, Any]) -> Job:
        return Job(
            self, self.signature, self.vectorized, self.workers, structure, options, self.unnamed
        )

    def _output_specs(
        self, job: Job, inputs: Sequence[Tensor]
    ) -> tuple[list[ResultSpec], list[str]]:
        """The outputs' specs on the host, and their dtypes as tensors."""
        shapes, default = job.shapes(inputs), _shared_dtype(inputs) or keras.config.floatx()
        dtypes = [dtype or default for dtype in self.dtypes]
        pairs = zip(shapes.outputs, dtypes, strict=True)
        return [ResultSpec(shapes.batch + core, _on_host(dtype)) for core, dtype in pairs], dtypes

    def _forward(self, /, *arguments: Any, **options: Any) -> Any:
        refuse_weights(self.function, self.label)
        if self.sampler and sees_only_some_rows():
            raise Unsupported.of(
                "replicas",
                f"{self.label} uses SPSA, whose directions would differ from one device's on this "
                "backend's replicas. Use one device.",
            )
        inputs, structure = nests.flatten(arguments)
        job = self._job(structure, options)
        specs, dtypes = self._output_specs(job, inputs)
        names = self._stashed_names()
        job.refuse_crossed_rows(inputs)

        def run(*given: np.ndarray) -> list[np.ndarray]:
            arrays = _with_wide_integers(given)
            ((outputs, saved),) = job.evaluate([arrays], job.shapes(arrays))
            outputs = [
                self._cast(y, _on_host(dtype)) for y, dtype in zip(outputs, dtypes, strict=True)
            ]
            if not names:
                return outputs
            job.check_saved(self._host_wanted(), saved)
            kept = [{name: row[name] for name in names & set(row)} for row in saved]
            return [
                *outputs,
                np.array(self.stash.put(kept) if any(kept) else stash.NOTHING, "int32"),
            ]

        tickets = [ResultSpec((), "int32")] * bool(names)
        if mode().is_probing and mode().stepping is not None:
            results = _stand_ins(inputs, job.shapes(inputs), specs)
            results += [cast(stash.NOTHING, "int32")] * len(tickets)
        else:
            results = call_host(self.label, run, list(map(widen_half, inputs)), specs + tickets)
        outputs = [cast(y, dtype) for y, dtype in zip(results, dtypes, strict=False)]
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        return save(output, **{_TICKET: results[-1]}) if names else output

    def _cast(self, result: np.ndarray, dtype: str) -> np.ndarray:
        if result.dtype == dtype:
            return result
        if not is_complex(dtype) and result.dtype.kind == "c":
            raise TypeError(
                f"{self.label} returned complex values, and its `dtype` is {dtype}. Pass "
                f"`dtype={complex_dtype(dtype)!r}` to `host_op`."
            )
        with np.errstate(invalid="ignore"):
            converted = result.astype(dtype)
        if not is_differentiable(dtype) and not np.array_equal(converted, result):
            raise ValueError(f"{self.label} returned values that its `dtype`, {dtype}, can't hold.")
        return converted

    def _backward(self, dy: Any, /, **known: Any) -> Any:
        job, inputs, needed, call = self._prepare_rule(BACKWARD, dy, known)

        def differentiate(
            group: Sequence[int], xs: Arrays, dys: Arrays, ys: Arrays, saved: Any
        ) -> Arrays:
            if self._rows_are_unchecked and BACKWARD not in self.host_rules:
                self._rows_are_unchecked = not job.require_separate_rows(xs, within_bounds)
            if self.differences is not None:
                return [estimate(self.differences, job, index, xs, dys, ys) for index in group]
            if self.sampler is not None:
                return [self.sampler.estimate(job, index, xs, dys) for index in group]
            gradients = job.differentiate(
                self.host_rules[BACKWARD], xs, dys, ys, saved, known[NEEDS]
            )
            return [gradients[index] for index in group]

        # With a call per input, a graph can prune the differences that nothing uses.
        groups = [[index] for index in needed] if BACKWARD not in self.host_rules else [needed]
        gradients: dict[int, Tensor] = {}
        for group in filter(None, groups):
            specs = [
                ResultSpec(tuple(inputs[i].shape), _on_host(dtype_of(inputs[i]))) for i in group
            ]
            results = call(functools.partial(differentiate, group), specs)
            gradients.update(zip(group, results, strict=True))
        nested = nests.unflatten(job.structure, [gradients.get(i) for i in range(len(inputs))])
        return nested[0] if len(self.inputs) == 1 else nested

    def _jvp(self, dx: Any, /, **known: Any) -> Any:
        job, inputs, needed, call = self._prepare_rule(JVP, dx, known)
        specs = self._output_specs(job, inputs)[0]

        def push(xs: Arrays, dxs: Arrays, ys: Arrays, saved: Any) -> Arrays:
            if JVP in self.host_rules or self.differences is None:
                tangents = job.push(self.host_rules[JVP], xs, dxs, ys, saved, known[NEEDS])
            else:
                tangents = estimate_tangents(self.differences, job, needed, xs, dxs, ys)
            pairs = zip(tangents, specs, strict=True)
            return [np.array(dy if is_complex(y.dtype) else dy.real, y.dtype) for dy, y in pairs]

        tangents = call(push, specs)
        return tangents[0] if len(tangents) == 1 else tuple(tangents)

    def _prepare_rule(
        self, kind: str, seeds: Any, known: dict[str, Any]
    ) -> tuple[Job, list[Tensor], list[int], Callable[..., Sequence[Tensor]]]:
        """Returns the job, the inputs, the indices of those that vary, and `call(function, specs)`.

        That runs `function(inputs, seeds, outputs, saved)` on the host. The seeds are dy or dx.
        """
        inputs, structure = nests.flatten(tuple(known[name] for name in self.inputs))
        job = self._job(structure, {name: known[name] for name in self.options})
        outputs = nests.flatten(known.get(OUTPUT))[0]
        finest = real_dtype(_on_host(_shared_dtype(inputs) or "float32"))
        if kind not in self.host_rules and any(real_dtype(dtype_of(y)) != finest for y in outputs):
            outputs = []  # They have been rounded too much for a difference, so compute them again.
        ticket = known.get(_TICKET) if kind in self.host_rules else None
        tensors, packing = nests.flatten([inputs, nests.flatten(seeds)[0], outputs, ticket])
        owners = zip(self.inputs, structure[2], strict=True)
        varies = [name in known[NEEDS] for name, child in owners for _ in range(nests.size(child))]
        needed = [i for i, x in enumerate(inputs) if varies[i] and is_differentiable(dtype_of(x))]

        def call(function: Callable[..., Arrays], specs: Sequence[ResultSpec]) -> Sequence[Tensor]:
            def run(*arrays: np.ndarray) -> Arrays:
                xs, seeds, ys, ticket = nests.unflatten(packing, arrays)
                xs = _with_wide_integers(xs)
                saved = self._saved(ticket, job, xs) if kind in self.host_rules else None
                return function(xs, seeds, ys, saved)

            on_host = functools.partial(call_host, self.label, run, results=specs)
            message = f"{self.label} {_FIRST_ORDER}"
            return first_order_only(self.name, message, on_host, list(map(widen_half, tensors)))

        return job, inputs, needed, call

    def _saved(self, ticket: np.ndarray | None, job: Job, inputs: Sequence[np.ndarray]) -> Any:
        """What the forward saved for each row. If the stash has dropped it, the forward runs again."""
        if ticket == stash.NOTHING or (
            not self._stashed_names() - {"output", "needs"} and ticket is None
        ):
            return None
        # There is no ticket if a kernel ran in place of the forward.
        return (ticket is not None and self.stash.get(int(ticket))) or job.evaluate(
            [inputs], job.shapes(inputs)
        )[0][1]


def _shared_dtype(inputs: Sequence[Tensor]) -> str | None:
    """The dtype that holds all the floats and complex values, if there are any."""
    if not (dtypes := list(filter(is_differentiable, map(dtype_of, inputs)))):
        return None
    precision = widest(list(map(real_dtype, dtypes)))
    return complex_dtype(precision) if any(map(is_complex, dtypes)) else precision


def _stand_ins(
    inputs: Sequence[Tensor], shapes: CallShapes, specs: Sequence[ResultSpec]
) -> list[Tensor]:
    """Outputs whose rows depend on those of the inputs, for when `Recurrent` tries a step on made-up rows."""
    total = ops.zeros(shapes.batch, "float32")
    for x, core in zip(inputs, shapes.inputs, strict=True):
        if rows := tuple(x.shape)[: len(x.shape) - len(core)]:
            total += ops.sum(ops.reshape(cast(x, "float32"), (*rows, -1)), axis=-1)
    return [
        cast(ops.broadcast_to(total[(..., *[None] * len(core))], spec.shape), spec.dtype)
        for spec, core in zip(specs, shapes.outputs, strict=True)
    ]


def _as_written(settings: FiniteDifference | SPSA) -> str:
    """Formats the settings as a call without default values, so a new field won't change the text."""
    pairs = ((each, getattr(settings, each.name)) for each in dataclasses.fields(settings))
    given = [f"{each.name}={x}" for each, x in pairs if str(x) != str(each.default)]
    return f"{type(settings).__name__}({', '.join(given)})"


def _with_wide_integers(arrays: Arrays) -> list[np.ndarray]:
    """Widens int32 to int64, since some backends narrow it and NumPy overflows silently."""
    return [x.astype(np.int64) if x.dtype == np.int32 else x for x in arrays]


def _on_host(dtype: str) -> str:
    """The dtype that host code gets. NumPy has no bfloat16, and little of SciPy takes float16."""
    return "float32" if dtype in HALF else dtype
