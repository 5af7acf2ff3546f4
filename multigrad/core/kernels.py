"""Kernels: one backend's own code in place of an op's portable forward and backward."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import check_names, wanted_names
from multigrad.base.keras_internals import is_building
from multigrad.core.call import run_op
from multigrad.core.declaration import BACKWARD, JVP, Declaration, DeclaredRule, Saved
from multigrad.core.function_rule import FunctionRule, engine_jvp_refusal, gradients_of
from multigrad.core.gradients import check_gradients
from multigrad.core.modes import obstacles
from multigrad.core.plan import plan_for
from multigrad.engine.plugin import GROUP, plugin, plugin_name
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import Spec, dtype_of, is_differentiable, may_equal

Function = TypeVar("Function", bound=Callable[..., Any])


class Form(NamedTuple):
    """What `when` sees of a tensor. `dtype` is the engine's own, and an unknown size is `None`."""

    shape: tuple[int | None, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Kernel:
    """What `Op.kernel` makes of a function. Calling it calls that function."""

    def __init__(
        self,
        op: Declaration,
        function: Callable[..., Any],
        when: Callable[..., Any] | None,
        priority: float,
        is_autodiff: bool,
    ) -> None:
        functools.update_wrapper(self, function)
        self._op, self._function, self._when, self._priority = op, function, when, priority
        self._is_autodiff, self._backward = is_autodiff, None
        name = getattr(function, "__qualname__", type(function).__name__)
        self._name = f"{getattr(function, '__module__', None)}.{name}"
        self._label = f"The kernel {self._name!r} of op {op.name!r}"
        self._asked = wanted_names(when, [], f"{self._label} has a `when` that") if when else ()
        check_names(self._asked, [*op.inputs, *op.options], f"{self._label} has a `when` that")
        signature = inspect.signature(function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._options = [name for name in op.options if takes_all or name in signature.parameters]
        try:
            signature.bind(*op.inputs, **dict.fromkeys(self._options))
        except TypeError as error:
            raise TypeError(
                f"{self._label} must take the inputs ({', '.join(op.inputs)}): {error}."
            ) from None
        self._ignored = set(op.options) - {*self._options, *self._asked}
        for name in sorted(self._ignored - set(op.defaults)):
            raise TypeError(
                f"{self._label} ignores the option {name!r}. Take it, or test it in `when`."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def backward(self, function: Function) -> Function:
        """Declares `function(dy, ...)` as this kernel's backward, and returns it unchanged."""
        if self._is_autodiff:
            raise TypeError(
                f"{self._label} has both `gradient='autodiff'` and a backward. Keep one."
            )
        self._backward = DeclaredRule(function, self._op.names_in(BACKWARD, function))  # type: ignore[assignment]
        self._op.plans.clear()
        return function

    def __repr__(self) -> str:
        return f"<kernel {self._name} of {self._op.name}>"


class Kernels:
    """An op's kernels for the active backend."""

    def __init__(self) -> None:
        self.by_key: dict[Any, Kernel] = {}

    def choose(self, constants: Sequence[Any], inputs: Sequence[Tensor]) -> Declaration:
        """The declaration that runs this call. Forward mode and Keras's shape inference get the op's own."""
        op = constants[0]
        if is_building() or obstacles.get():
            return op
        plan = plan_for(constants, inputs)
        if plan.chosen is None:
            options = nests.unflatten(constants[2], constants[3:]) or {}
            found = self.matching(op, nests.unflatten(constants[1], inputs), options)
            if len(found) > 1 and found[0]._priority == found[1]._priority:
                raise ValueError(
                    f"{op.label} has two kernels for this call, {found[0]._name!r} and {found[1]._name!r}. "
                    "Give one a higher `priority=`, or narrow its `when`."
                )
            plan.chosen = declaration_with(found[0], op) if found else op
        return plan.chosen

    def matching(
        self, op: Declaration, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> list[Kernel]:
        """Those that suit the call, from the highest priority down."""
        forms = nests.map_leaves(_form_of, tuple(arguments))
        known = {**dict(zip(op.inputs, forms, strict=True)), **options}
        is_open = any(not isinstance(n, int) for x in nests.flatten(arguments)[0] for n in x.shape)

        def suits(kernel: Kernel) -> bool:
            if not all(
                np.array_equal(options[name], op.defaults[name]) for name in kernel._ignored
            ):
                return False
            try:
                return kernel._when is None or bool(
                    kernel._when(**{k: known[k] for k in kernel._asked})
                )
            except TypeError as error:
                if is_open and "NoneType" in str(
                    error
                ):  # It asks about a size that is not known yet.
                    return False
                raise

        return sorted(filter(suits, self.by_key.values()), key=lambda kernel: -kernel._priority)


def _form_of(x: Tensor) -> Form:
    return Form(tuple(size if isinstance(size, int) else None for size in x.shape), x.dtype)


def declare_kernel(
    op: Declaration, backend: str, when: Any, priority: Any, gradient: Any
) -> Callable[[Callable[..., Any]], Kernel]:
    backends = sorted(metadata.entry_points(group=GROUP).names)
    problems = {
        f"the name of a backend first, one of {backends}, not {backend!r:.60}": backend
        not in backends,
        f"a function as `when`, not {when!r:.60}": not (when is None or callable(when)),
        f"a number as `priority`, not {priority!r:.60}": not isinstance(priority, numbers.Real),
        f"None or 'autodiff' as `gradient`, not {gradient!r:.60}": gradient
        not in (None, "autodiff"),
    }
    for problem in filter(problems.__getitem__, problems):
        raise ValueError(f"A kernel of op {op.name!r} takes {problem}.")

    def declare(function: Callable[..., Any]) -> Kernel:
        kernel = Kernel(op, function, when, priority, gradient == "autodiff")
        if backend == plugin_name():
            op.kernels = op.kernels or Kernels()
            # Lambdas share a name, so each counts as a function of its own.
            op.kernels.by_key[function if "<lambda>" in kernel._name else kernel._name] = kernel
            op.plans.clear()
        return kernel

    return declare


def declaration_with(kernel: Kernel, op: Declaration) -> Declaration:
    """The op, as it runs on this kernel."""
    portable, declaration = op.portable(), op.portable()
    is_checked = False

    def forward(*arguments: Any, **options: Any) -> Any:
        nonlocal is_checked
        returned = kernel(*arguments, **{name: options[name] for name in kernel._options})
        if not is_checked:
            _require_same_form(kernel, returned, portable, arguments, options)
            is_checked = True
        return _output_of(returned) if kernel._is_autodiff else returned

    declaration.forward, declaration.is_direct = forward, kernel._is_autodiff
    declaration.forward_hint, declaration.rules, declaration.wanted = "", {}, ()
    declaration.portable_forward = None if kernel._backward else op.forward
    if kernel._backward or op.is_direct:
        wanted = (*op.inputs, *op.options, *(kernel._backward.wanted if kernel._backward else ()))
        backward = functools.partial(_backward, kernel._backward, portable)
        declaration.set_rule(BACKWARD, DeclaredRule(backward, tuple(dict.fromkeys(wanted))))
    elif BACKWARD in op.rules:
        declaration.set_rule(BACKWARD, op.rules[BACKWARD])
    if JVP in op.rules:
        declaration.set_rule(JVP, DeclaredRule(functools.partial(_jvp, portable), ()))
    return declaration


def _output_of(returned: Any) -> Any:
    return returned.output if isinstance(returned, Saved) else returned


def _require_same_form(
    kernel: Kernel,
    returned: Any,
    op: Declaration,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> None:
    def describe(output: Any) -> str:
        leaves, structure = nests.flatten(output)
        forms = [
            f"{tuple(y.shape)} {dtype_of(y)}" if ops.is_tensor(y) else "missing" for y in leaves
        ]
        return nests.outline(structure, forms)

    own, found = _output_of(op.forward(*arguments, **options)), _output_of(returned)
    (wanted, structure), (leaves, found_structure) = nests.flatten(own), nests.flatten(found)
    fits = structure == found_structure and all(
        ops.is_tensor(a) and may_equal(a.shape, b.shape) and dtype_of(a) == dtype_of(b)
        for a, b in zip(leaves, wanted, strict=True)
    )
    if not fits:
        raise ValueError(
            f"{kernel._label} returned {describe(found)}, and the op gives {describe(own)}. Return the "
            "same shapes and dtypes, or leave these inputs out with `when=`."
        )
    if kernel._backward is None and not kernel._is_autodiff and op.watches_variables:
        saved = returned.values if isinstance(returned, Saved) else {}
        wanted_by_backward = op.rules[BACKWARD].wanted if BACKWARD in op.rules else ()
        for name in sorted(
            set(wanted_by_backward) - {*op.inputs, *op.options, *saved, "output", "needs"}
        ):
            raise TypeError(
                f"{kernel._label} doesn't save {name!r}, which the op's backward names. Return "
                f"`multigrad.save(output, {name}=...)`, give the kernel a backward, or pass "
                "`gradient='autodiff'`."
            )


def _on_flat(
    op: Declaration, known: Mapping[str, Any]
) -> tuple[Callable[..., Any], list[Tensor], Any]:
    """The portable op on flat inputs, and those inputs and their structure."""
    inputs, structure = nests.flatten(tuple(known[name] for name in op.inputs))
    constants = (op, structure, *op.flat_options({name: known[name] for name in op.options}))
    return functools.partial(run_op, constants), inputs, structure


def _backward(rule: DeclaredRule | None, op: Declaration, dy: Any, /, **known: Any) -> Any:
    """Runs a kernel's backward. That may be opaque, so its own derivative is the portable one's."""
    function, inputs, structure = _on_flat(op, known)
    count, varies = len(inputs), [is_differentiable(dtype_of(x)) for x in inputs]
    varied = [index for index, flag in enumerate(varies) if flag]
    given, packing = nests.flatten(
        [dy, {name: known[name] for name in (rule.wanted if rule else ())}]
    )
    tensors = [index for index, leaf in enumerate(given) if ops.is_tensor(leaf)]
    dy_count = nests.size(packing[2][0])

    def portable(values: Sequence[Tensor]) -> list[Tensor]:
        dys = values[count:][:dy_count]
        gradients = gradients_of(
            lambda xs: nests.flatten(function(xs))[0], values[:count], dys, varies
        )
        return [gradients[index] for index in varied]

    def native(values: Sequence[Tensor]) -> list[Tensor]:
        assert rule is not None
        dy, named = nests.unflatten(packing, nests.replaced(given, tensors, values[count:]))
        specs = [
            [Spec.at_run_time(x) for x in xs] for xs in (values[:count], values[count:][:dy_count])
        ]
        gradients = check_gradients(rule.function(dy, **named), op, structure, *specs)
        return [ops.zeros_like(values[i]) if gradients[i] is None else gradients[i] for i in varied]

    values = [*inputs, *(given[index] for index in tensors)]
    second = functools.partial(gradients_of, portable)
    results = (
        plugin().custom_vjp(
            FunctionRule(op.name, native, second, engine_jvp_refusal(op.label)), values
        )
        if rule
        else portable(values)
    )
    nested = nests.unflatten(structure, nests.replaced([None] * count, varied, results))
    return nested[0] if len(op.inputs) == 1 else nested


def _jvp(op: Declaration, dx: Any) -> NoReturn:
    """Reached only through a trace that the engine made outside forward mode, and kept."""
    raise NotImplementedError(
        f"{op.label} has a jvp rule, which forward mode can't reach in a kernel that was compiled "
        "earlier. Compile around `multigrad.jvp`, not inside it."
    )
