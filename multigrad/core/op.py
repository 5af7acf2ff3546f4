"""The op object: what `@op` returns, and how it is called and saved."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import keras
from multigrad.base import nests, saving
from multigrad.core.checks import check_options
from multigrad.core.declaration import BACKWARD, JVP, RULE_NAMES, Declaration, Linearity
from multigrad.core.gradients import input_paths
from multigrad.core.kernels import Kernel, declare_kernel
from multigrad.core.plan import run_op
from multigrad.core.registry import find_saved, register, registry
from multigrad.core.symbolic import call_symbolically
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.tensors import as_tensors
from multigrad.variables.reach import run_by

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])


@keras.saving.register_keras_serializable("multigrad")
class Op(Generic[P]):
    """A function with its own backward. Make one with `multigrad.op`.

    An op that is declared at the top level of a module pickles by name.
    """

    def __init__(self, declaration: Declaration, options: Mapping[str, Any]) -> None:
        self._declaration = declaration
        self._options = options
        is_complete = all(
            name in options or name in declaration.defaults for name in declaration.options
        )
        self._flat_options = declaration.flat_options(options) if is_complete else None
        forward = declaration.function
        self.__name__ = getattr(forward, "__name__", "op").strip("<>")
        self.__doc__ = forward.__doc__ or f"The op {declaration.name}{declaration.parameters}."
        # Bound options are hidden, since a compiler may fill in defaults, and as tensors.
        parameters = declaration.parameters.parameters
        shown = [each for name, each in parameters.items() if name not in options]
        shown += [inspect.Parameter("_bound", inspect.Parameter.VAR_KEYWORD)] * bool(options)
        self.__signature__ = inspect.Signature(shown)

    @property
    def registry_name(self) -> str:
        """The name in the registry and in saved models. (Keras would show a `name` in logs.)"""
        return self._declaration.name

    @property
    def supports_jit(self) -> bool:
        """Whether a model that holds this op can be compiled with `jit_compile=True`."""
        held = nests.flatten(self._options)[0]
        return self._declaration.supports_jit() and all(
            getattr(x, "supports_jit", True) for x in held
        )

    def backward(self, function: Function) -> Function:
        """Declares `function(dy, ...)` as the backward, and returns the function unchanged.

        After `dy`, the function names what it needs: inputs, options, saved values, `output` or
        `needs`. An input, option or saved value that is itself called `output` or `needs` hides the
        built-in one. `needs` may name more inputs than are needed, but never fewer.

        The function returns one gradient per input, with `None` for zeros. For a real input, the
        imaginary part of a gradient is dropped.

        A second derivative differentiates this function. There, `output` is differentiated by this rule
        again, and a saved value by the forward's code.
        """
        return self._declare_rule(BACKWARD, function)

    def jvp(self, function: Function) -> Function:
        """Declares `function(dx, ...)` as the rule for forward mode, and returns the function unchanged.

        `dx` is the input's tangent. With several inputs it is a tuple, with zeros for those that stay
        still. After `dx`, the function names what it needs, as a backward does. It returns the output's
        tangent, with `None` for zeros, and must be linear in `dx`.

        Without this rule, forward mode transposes the backward.
        """
        return self._declare_rule(JVP, function)

    def kernel(
        self,
        backend: str,
        *,
        when: Callable[..., Any] | None = None,
        priority: float = 0,
        gradient: str | None = None,
    ) -> Callable[[Callable[..., Any]], Kernel]:
        """Returns a decorator, whose function replaces the forward on one backend.

        The decorated kernel has a `backward` decorator too. Without that, the op's own backward serves,
        so the kernel must `save` what that backward names. At the first call on each kind of input, the
        portable forward runs too, to check the kernel's shapes and dtypes.

        Running a kernel's source again, as in a notebook, replaces the kernel. Kernels that a factory
        function makes from different arguments stand side by side.

        Args:
            backend: The name of a backend, such as "jax", "tensorflow", "torch" or "mlx".
            when: A function that says whether the kernel suits a call. It names the inputs and options
                that it needs. Of an input it sees `shape`, `ndim` and `dtype`, which equals both the
                engine's dtype and its name. A size that is not known yet is `None`, and if `when`
                compares it with a number or computes with it, the kernel doesn't run.
            priority: Of two kernels that suit a call, the higher one runs. A tie is an error.
            gradient: "autodiff" lets the engine differentiate the kernel.
        """
        self._require_own_rules()
        if self._options:
            raise TypeError(
                f"{self._declaration.label} has its kernels for all its options. Declare one on the op "
                "itself, and test the options in `when`."
            )
        return declare_kernel(self._declaration, backend, when, priority, gradient)

    def _declare_rule(self, kind: str, function: Function) -> Function:
        self._require_own_rules()
        if self._options:
            raise TypeError(
                f"{self._declaration.label} has one {RULE_NAMES[kind]} for all its options. Declare "
                "it on the op itself, not on the result of `with_options`."
            )
        self._declaration.declare_rule(kind, function)
        return function

    def with_options(self, **options: Any) -> "Op[...]":
        """Returns this op with a copy of `options` bound. A call can still override them."""
        self._declaration.check_option_names(options)
        static = {k: v for k, v in options.items() if k != self._declaration.layer_option}
        check_options(self._declaration.label, static)
        return Op(self._declaration, {**self._options, **nests.copied(options)})

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        declaration = self._declaration
        engine = plugin(declaration.label)
        inputs: tuple[Any, ...] = args
        given, options = self._options, self._flat_options
        if kwargs or len(args) != len(declaration.inputs):
            (inputs, given), options = declaration.bind(args, kwargs, given), None
        tensors, structure = inputs, declaration.flat_structure
        for x in inputs:
            if not isinstance(x, engine.tensor_type):
                leaves, structure = nests.flatten(inputs)
                if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
                    return call_symbolically(self.with_options(**given), leaves, structure)
                tensors = self._as_tensors(leaves, structure)
                break
        if declaration.layer_option is not None:
            return run_as_written(self._call_with_layers, structure, tensors, given)
        constants = (declaration, structure, *(options or declaration.flat_options(given)))
        return engine.run_as_written(run_op, (constants, tensors), declaration.label)

    def _call_with_layers(
        self, structure: nests.Structure, tensors: Sequence[Any], given: Mapping[str, Any]
    ) -> Any:
        declaration = self._declaration
        options = {name: declaration.require(name, given) for name in declaration.options}
        return declaration.forward(*nests.unflatten(structure, tensors), **options)

    def _require_own_rules(self) -> None:
        if self._declaration.layer_option is not None:
            raise TypeError(
                f"{self._declaration.label} takes no kernel or rule. For a solver of your own, use "
                "`multigrad.implicit`."
            )

    def _as_tensors(self, leaves: Sequence[Any], structure: nests.Structure) -> tuple[Any, ...]:
        def describe(index: int) -> str:
            path = input_paths(self._declaration, structure)[index]
            return f"The input {path!r} of op {self.registry_name!r}"

        return tuple(as_tensors(leaves, describe))

    def get_config(self) -> dict[str, Any]:
        declaration, name = self._declaration, self.registry_name
        if not declaration.has_stable_name:
            problem = 'is a lambda or local function, with no `name="..."` of its own'
            name = saving.key_for_unsaved(declaration, name, f"{declaration.label} {problem}")
        elif registry[name]._declaration is not declaration:
            problem = "has lost its name to a newer declaration, which would load in its place"
            name = saving.key_for_unsaved(declaration, name, f"{declaration.label} {problem}")
        options = {
            key: saving.encode(value, f"The option {key!r} of op {self.registry_name!r}")
            for key, value in self._options.items()
        }
        config = {"name": name, "options": options}
        # After `op(f)`, `f` keeps its name, and other ops may be declared on it. Traits tell them apart.
        is_borrowed = declaration.default_qualname and not op_in_place_of(declaration.function)
        if is_borrowed and name == self.registry_name:
            config["traits"] = declaration.traits()
        return saving.versioned(config)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Op[...]":
        config = saving.unversioned(config)
        name = saving.entry(config, "name", str, "op")
        options = {
            key: saving.decode(value, f"The option {key!r} of op {name!r}")
            for key, value in saving.entry(config, "options", dict, f"op {name!r}").items()
        }
        traits = saving.entry({"traits": {}, **config}, "traits", dict, f"op {name!r}")
        try:
            return find_saved(name, cls, traits).with_options(**options)
        except TypeError as error:  # Keras buries a TypeError under the whole config.
            raise ValueError(f"The saved options no longer fit. {error}") from None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles by name, like the function that it replaced."""
        function = self._declaration.function
        if (op := op_in_place_of(function)) is None or op._declaration is not self._declaration:
            return super().__reduce_ex__(protocol)
        return _unpickle, (f"{function.__module__}:{function.__qualname__}", self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op[P]":
        return self  # Like a function: a copy would no longer be the registered declaration.

    def __repr__(self) -> str:
        options = [f"{name}={value!r}" for name, value in self._options.items()]
        listed = ", ".join([*self._declaration.inputs, *options])
        return f"<{self._declaration.kind.lower()} {self.registry_name}({listed})>"


def op_in_place_of(function: Callable[..., Any]) -> Op[...] | None:
    """The op that has taken the function's name in its module, as a decorator's result does."""
    found: Any = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, Op) and found._declaration.function is function else None


def _unpickle(place: str, options: Mapping[str, Any]) -> Op[...]:
    found = pkgutil.resolve_name(place)
    return found.with_options(**options) if options else found


def declare(declaration: Declaration) -> Any:
    declared: Op[...] = Op(declaration, {})
    register(declared)
    return declared


@run_by.register(Op)
def _traced_parts(op: Op[...]) -> list[Any]:
    """The op's functions that tracing would freeze. A host op has none, as its code runs at each call."""
    declaration = op._declaration
    functions = [declaration.function, *(each.function for each in declaration.rules.values())]
    return [*op._options.values(), *(functions if declaration.watches_variables else ())]


def declaration_of(op: Op[...]) -> Declaration:
    return op._declaration


@overload
def op(
    forward: Callable[P, Any], *, name: str | None = None, linear: bool | None = None
) -> Op[P]: ...
@overload
def op(
    *, name: str | None = None, linear: bool | None = None
) -> Callable[[Callable[P, Any]], Op[P]]: ...
def op(
    forward: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    linear: bool | None = None,
) -> Any:
    """Declares an op: a function of tensors whose gradient you write.

    Parameters before `*` are inputs, and those after it are static options. The forward may read a
    non-trainable variable, except under `torch.compile`. The backward may read none.

    On torch, the inputs move to Keras's device, and the backward runs under the forward's
    `torch.autocast` setting. Under `torch.compile`, an op adds no graph break unless one of its options
    is an array.

    Args:
        forward: A pure function that returns a tensor, a nest of them, or `save(...)`.
        name: The name in the registry and in saved models. Defaults to `module.qualname`. An op that
            was saved from `__main__` loads by its qualname alone, if only one op has that.
        linear: Whether the backward is linear in `dy`, which forward mode needs. By default that is
            read from its operations. `True` also promises that a `jvp` rule is the backward's
            transpose. And if all rows of a `vmap` share the op's inputs, `True` lets the backward run
            once instead of once per row.

    Examples:
        >>> @mg.op
        ... def rounded(x):
        ...     return ops.round(x)
        >>> @rounded.backward
        ... def rounded_backward(dy):
        ...     return dy
        >>> float(mg.grad(rounded)(0.4))
        1.0
    """
    if not isinstance(linear, bool | None):
        raise TypeError(f"An op's `linear` must be True, False or None, not {linear!r}.")

    def declare_op(function: Callable[..., Any]) -> Any:
        declaration = Declaration(function, name)
        if linear is not None:
            declaration.linearity = Linearity.LINEAR if linear else Linearity.NOT_LINEAR
        return declare(declaration)

    return declare_op if forward is None else declare_op(forward)
