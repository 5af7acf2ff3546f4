"""What the user wrote: a forward, its rules, and the names in their signatures."""

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import wanted_names
from multigrad.base.cache import Cache

BACKWARD, JVP = "backward", "jvp"  # The kinds of rule.
RULE_NAMES = {BACKWARD: "backward", JVP: "jvp rule"}  # For messages.
_FIRST_PARAMETERS = {BACKWARD: "dy", JVP: "dx"}
OPTION_HINT = "If that is a setting, put it after a `*` in the signature, which makes it an option."


@dataclasses.dataclass(frozen=True)
class Saved:
    output: Any
    values: dict[str, Any]


def save(output: Any, /, **values: Any) -> Any:
    """Returns `output` from a forward, with `values` for its backward to ask for by name.

    A value that the backward does not name is dropped at once. If the backward names a saved float, the
    op's inputs are kept too, because a second derivative computes that value again. An object that may
    hold tensors, such as the `pull` of `vjp`, is not kept at all: the backward runs the forward again
    to get it.
    """
    return Saved(output, values)


class Linearity(enum.Enum):
    """Whether a backward is linear in dy, as far as the declaration says."""

    LINEAR = enum.auto()
    NOT_LINEAR = enum.auto()
    OPAQUE = enum.auto()  # The backward runs outside the engine, which can't transpose it.


class DeclaredRule(NamedTuple):
    """A function that differentiates an op, and the names that it asks for after its first argument."""

    function: Callable[..., Any]
    wanted: tuple[str, ...]


def name_of_rule(rule: DeclaredRule | None) -> str | None:
    if rule is None:
        return None
    return getattr(rule.function, "__name__", type(rule.function).__name__)


class Declaration:
    """The functions of an op, shared by all its `with_options` variants."""

    kind = "Op"
    watches_variables = True
    is_direct = False  # Whether the engine differentiates `forward` itself, with no rule.
    portable_forward: Callable[..., Any] | None = None  # The op's own, where `forward` is a kernel.
    kernels: Any = None  # A `Kernels`, once one is declared.
    linearity: Linearity | None = None  # `None` leaves it to the backward's operations.
    no_transpose_reason = (
        "its backward is not linear in dy. Declare a rule with the op's `jvp` decorator, or use "
        "reverse mode"
    )
    forward_hint = (
        "An op gets tensors, which may be traced. For NumPy, or for `if` and `for` on values, use "
        "`multigrad.host_op`."
    )
    no_backward_remedy = (
        "Declare one with the op's `backward` decorator, or pass its inputs through "
        "`keras.ops.stop_gradient`."
    )

    def __init__(self, forward: Callable[..., Any], name: str | None) -> None:
        if not callable(forward):
            raise TypeError(
                f"An op is declared on a function, not on {forward!r}. "
                "To name one, pass `name=` by keyword. A signature is for `multigrad.host_op`."
            )
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"An op's `name` must be a non-empty string, not {name!r}.")
        self.function = forward  # As the user wrote it.
        self.forward = forward  # What runs on tensors. A host op puts its own here.
        qualname = getattr(forward, "__qualname__", f"<{type(forward).__name__}>")
        module = getattr(forward, "__module__", None)
        if isinstance(forward, np.ufunc):  # Only some know where they live.
            module, qualname = "ufunc", forward.__name__
        self.name = name or f"{module}.{qualname}"
        self.default_qualname = None if name else qualname
        # Lambdas and local functions share their default name with their siblings.
        self.has_stable_name = name is not None or "<" not in qualname
        self.label = f"{self.kind} {self.name!r}"

        self.parameters = self.parameters_of(forward)
        parameters = self.parameters.parameters.values()
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise TypeError(
                    f"{self.label} takes `{each}`, but each input and option needs a name. "
                    "Pass a varying number of tensors as one list."
                )
        self.inputs = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.options = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.flat_structure = nests.flatten(self.inputs)[1]  # When no input is a nest.
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        if self.inputs[:1] == ("self",):
            raise TypeError(f"{self.label} can't be a method. Declare it outside the class.")
        if not self.inputs:
            raise TypeError(f"{self.label} has no inputs. Give it a parameter before the `*`.")

        self.rules: dict[str, DeclaredRule] = {}  # By kind.
        self.wanted: tuple[str, ...] = ()  # The names that any of the rules asks for.
        # The name of an option that may call layers, such as a solver's `fn`. The forward then applies
        # its own rule, with those layers' weights as inputs.
        self.layer_option: str | None = None
        self.plans: Cache[Any] = Cache()

    def parameters_of(self, forward: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(forward)

    def declare_rule(self, kind: str, function: Callable[..., Any]) -> None:
        self.set_rule(kind, DeclaredRule(function, self.names_in(kind, function)))

    def set_rule(self, kind: str, rule: DeclaredRule) -> None:
        self.rules[kind] = rule
        names = (name for each in self.rules.values() for name in each.wanted)
        self.wanted = tuple(dict.fromkeys(names))
        self.plans.clear()  # They were made for the previous rules.

    def portable(self) -> "Declaration":
        """A copy without kernels."""
        twin = copy.copy(self)
        twin.kernels, twin.rules, twin.plans = None, dict(self.rules), Cache()
        return twin

    def names_in(self, kind: str, function: Callable[..., Any]) -> tuple[str, ...]:
        who = f"The {RULE_NAMES[kind]} of {self.kind.lower()} {self.name!r}"
        return wanted_names(function, [_FIRST_PARAMETERS[kind]], who, (*self.inputs, *self.options))

    def traits(self) -> dict[str, Any]:
        """JSON data that tells this op from another one declared on the same function."""
        return {kind: name_of_rule(self.rules.get(kind)) for kind in RULE_NAMES}

    def supports_jit(self) -> bool:
        return True

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], bound: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Sorts a call's arguments into the inputs, in order, and the options that were given."""
        if len(args) > len(self.inputs):
            raise TypeError(
                f"{self.label} takes the inputs ({', '.join(self.inputs)}) but got {len(args)}. "
                "Options are passed by keyword."
            )
        options = {**bound, **kwargs}
        for name in self.inputs[: len(args)]:
            if name in options:
                raise TypeError(f"{self.label} got the input {name!r} twice.")
        rest = [self.require(name, options) for name in self.inputs[len(args) :]]
        options = {name: value for name, value in options.items() if name not in self.inputs}
        self.check_option_names(options)
        return (*args, *rest), options

    def require(self, name: str, given: Mapping[str, Any]) -> Any:
        """The value of an input or option: the given one, or else its default."""
        if name in given:
            return given[name]
        if name in self.defaults:
            return self.defaults[name]
        if name in self.inputs:
            raise TypeError(f"{self.label} is missing the input {name!r}. {OPTION_HINT}")
        raise TypeError(
            f"{self.label} is missing the option {name!r}. Pass it by keyword, or bind it with "
            "`with_options`."
        )

    def flat_options(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns `(structure, *leaves)` for all the options, with defaults filled in."""
        options = {name: self.require(name, given) for name in self.options}
        leaves, structure = nests.flatten(options or None)
        return structure, *leaves

    def check_option_names(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.options:
                raise TypeError(
                    f"{self.label} has no option {name!r}. Its inputs are "
                    f"({', '.join(self.inputs)}) and its options, the parameters after `*`, are "
                    f"({', '.join(self.options)})."
                )
