"""Kernels: one backend's own code in place of an op's portable forward and backward."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, NoReturn, TypeVar

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import check_names, wanted_names
from multigrad.base.errors import Unsupported
from multigrad.core.checks import PLAIN
from multigrad.core.conditions import holds
from multigrad.core.declaration import BACKWARD, JVP, Declaration, DeclaredRule, Saved
from multigrad.core.gradients import check_gradients
from multigrad.core.plan import run_op
from multigrad.engine.plugin import GROUP, plugin, plugin_name
from multigrad.engine.rule import Rule, Tensor
from multigrad.engine.rules import gradients_of
from multigrad.engine.tensors import Spec, dtype_of, is_differentiable, may_equal

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """A function that `Op.kernel` has registered. Calling the kernel calls that function."""

    def __init__(
        self,
        op: Declaration,
        function: Callable[..., Any],
        when: Callable[..., Any] | None,
        priority: float,
        is_autodiff: bool,
    ) -> None:
        functools.update_wrapper(self, function)
        self.op, self.function, self.when, self.priority = op, function, when, priority
        self.is_autodiff = is_autodiff
        self.own_backward: DeclaredRule | None = None
        name = getattr(function, "__qualname__", type(function).__name__)
        self.name = f"{getattr(function, '__module__', None)}.{name}"
        self.label = f"The kernel {self.name!r} of op {op.name!r}"
        self.asked = wanted_names(when, [], f"{self.label} has a `when` that") if when else ()
        check_names(self.asked, [*op.inputs, *op.options], f"{self.label} has a `when` that")
        signature = inspect.signature(function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self.options = [name for name in op.options if takes_all or name in signature.parameters]
        try:
            signature.bind(*op.inputs, **dict.fromkeys(self.options))
        except TypeError as error:
            raise TypeError(
                f"{self.label} must take the inputs ({', '.join(op.inputs)}): {error}."
            ) from None
        self.ignored = set(op.options) - {*self.options, *self.asked}
        if required := self.ignored - set(op.defaults):
            raise TypeError(
                f"{self.label} ignores the option {min(required)!r}. Take it, or test it in `when`."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def backward(self, function: Function) -> Function:
        """Declares `function(dy, ...)` as this kernel's backward, and returns it unchanged."""
        if self.is_autodiff:
            raise TypeError(
                f"{self.label} has both `gradient='autodiff'` and a backward. Keep one."
            )
        self.own_backward = DeclaredRule(function, self.op.names_in(BACKWARD, function))
        self.op.plans.clear()
        return function

    def suits(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
        defaults = self.op.defaults
        if not all(np.array_equal(options[name], defaults[name]) for name in self.ignored):
            return False
        return self.when is None or holds(
            self.when,
            {name: inputs[name] for name in self.asked if name in inputs},
            {name: options[name] for name in self.asked if name in options},
        )

    def replaces(self, older: "Kernel") -> bool:
        """Whether this declares the same kernel again, as when a notebook's cell runs twice."""
        new, old = inspect.unwrap(self.function), inspect.unwrap(older.function)
        if new == old:
            return True
        if not (inspect.isfunction(new) and inspect.isfunction(old)) or self.name != older.name:
            return False
        if new.__code__ is not old.__code__:  # The source ran again. But all lambdas share a name.
            return new.__name__ != "<lambda>"
        # One `def` ran twice. In a factory, other arguments make another kernel.
        return _is_alike(new, old) and _is_alike(self.when, older.when)

    def __repr__(self) -> str:
        return f"<kernel {self.name} of {self.op.name}>"


def _is_alike(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether two values are identical, equal constants, or functions of one code with alike closures."""
    if a is b or (isinstance(a, PLAIN) and type(a) is type(b) and a == b):
        return True
    if not depth or type(a) is not type(b):
        return False
    if inspect.isfunction(a) and a.__code__ is b.__code__:
        a, b = _captured_by(a), _captured_by(b)
    elif not isinstance(a, tuple):
        return False
    return len(a) == len(b) and all(_is_alike(m, n, depth - 1) for m, n in zip(a, b, strict=True))


def _captured_by(function: Any) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    return values


class Kernels:
    """An op's kernels for the active backend."""

    def __init__(self) -> None:
        self.declared: list[Kernel] = []

    def add(self, kernel: Kernel) -> None:
        self.declared = [*(old for old in self.declared if not kernel.replaces(old)), kernel]

    def choose(
        self, op: Declaration, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Declaration:
        """The op's declaration with the best kernel for this call, or unchanged if no kernel suits."""
        found = self.matching(op, arguments, options)
        if len(found) > 1 and found[0].priority == found[1].priority:
            raise ValueError(
                f"{op.label} has two kernels for this call, {found[0].name!r} and {found[1].name!r}. "
                "Give one a higher `priority=`, or narrow its `when`."
            )
        return declaration_with(found[0], op) if found else op

    def matching(
        self, op: Declaration, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> list[Kernel]:
        """The kernels that suit the call, from the highest priority down."""
        inputs = dict(zip(op.inputs, arguments, strict=True))
        found = [kernel for kernel in self.declared if kernel.suits(inputs, options)]
        return sorted(found, key=lambda kernel: -kernel.priority)


def declare_kernel(
    op: Declaration, backend: str, when: Any, priority: Any, gradient: Any
) -> Callable[[Callable[..., Any]], Kernel]:
    backends = sorted(metadata.entry_points(group=GROUP).names)
    takes = f"A kernel of op {op.name!r} takes"
    if backend not in backends:
        raise ValueError(
            f"{takes} the name of a backend first, one of {backends}, not {backend!r:.60}."
        )
    if when is not None and not callable(when):
        raise ValueError(f"{takes} a function as `when`, not {when!r:.60}.")
    if not isinstance(priority, numbers.Real):
        raise ValueError(f"{takes} a number as `priority`, not {priority!r:.60}.")
    if gradient not in (None, "autodiff"):
        raise ValueError(f"{takes} None or 'autodiff' as `gradient`, not {gradient!r:.60}.")

    def declare(function: Callable[..., Any]) -> Kernel:
        kernel = Kernel(op, function, when, float(priority), gradient == "autodiff")
        if backend == plugin_name():
            op.kernels = op.kernels or Kernels()
            op.kernels.add(kernel)
            op.plans.clear()
        return kernel

    return declare


def declaration_with(kernel: Kernel, op: Declaration) -> Declaration:
    """A copy of the op's declaration that runs this kernel as its forward."""
    portable, declaration = op.portable(), op.portable()
    is_checked = False

    def forward(*arguments: Any, **options: Any) -> Any:
        nonlocal is_checked
        returned = kernel(*arguments, **{name: options[name] for name in kernel.options})
        if not is_checked:
            _require_same_form(kernel, returned, portable, arguments, options)
            is_checked = True
        return _output_of(returned) if kernel.is_autodiff else returned

    declaration.forward, declaration.is_direct = forward, kernel.is_autodiff
    declaration.forward_hint, declaration.rules, declaration.wanted = "", {}, ()
    declaration.portable_forward = None if kernel.own_backward else op.forward
    if kernel.own_backward or op.is_direct:
        wanted = (
            *op.inputs,
            *op.options,
            *(kernel.own_backward.wanted if kernel.own_backward else ()),
        )
        backward = functools.partial(_backward, kernel.own_backward, portable)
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
            f"{kernel.label} returned {describe(found)}, and the op gives {describe(own)}. Return the "
            "same shapes and dtypes, or leave these inputs out with `when=`."
        )
    if kernel.own_backward is None and not kernel.is_autodiff and op.watches_variables:
        saved = returned.values if isinstance(returned, Saved) else {}
        wanted_by_backward = op.rules[BACKWARD].wanted if BACKWARD in op.rules else ()
        known = {*op.inputs, *op.options, *saved, "output", "needs"}
        if missing := set(wanted_by_backward) - known:
            name = min(missing)
            raise TypeError(
                f"{kernel.label} doesn't save {name!r}, which the op's backward names. Return "
                f"`multigrad.save(output, {name}=...)`, give the kernel a backward, or pass "
                "`gradient='autodiff'`."
            )


def _on_flat(
    op: Declaration, known: Mapping[str, Any]
) -> tuple[Callable[..., Any], list[Tensor], Any]:
    """Returns the portable op as a function of flat inputs, those inputs, and their structure."""
    inputs, structure = nests.flatten(tuple(known[name] for name in op.inputs))
    constants = (op, structure, *op.flat_options({name: known[name] for name in op.options}))
    return functools.partial(run_op, constants), inputs, structure


def _backward(rule: DeclaredRule | None, op: Declaration, dy: Any, /, **known: Any) -> Any:
    """Runs a kernel's backward. The engine may not see into that, so its derivative is the portable op's."""
    function, inputs, structure = _on_flat(op, known)
    count, varies = len(inputs), [is_differentiable(dtype_of(x)) for x in inputs]
    varied = [index for index, flag in enumerate(varies) if flag]
    given, packing = nests.flatten(
        [dy, {name: known[name] for name in (rule.wanted if rule else ())}]
    )
    tensors = [index for index, leaf in enumerate(given) if ops.is_tensor(leaf)]
    dy_count = len(nests.flatten(dy)[0])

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
    own = Rule(op.name, op.label, native, second)
    results = plugin().custom_vjp(own, values) if rule else portable(values)
    nested = nests.unflatten(structure, nests.replaced([None] * count, varied, results))
    return nested[0] if len(op.inputs) == 1 else nested


def _jvp(op: Declaration, dx: Any) -> NoReturn:
    """Refuses forward mode, which gets here only through a kernel's trace that the engine cached earlier."""
    raise Unsupported.of(
        "forward-mode",
        f"{op.label} has a jvp rule, which forward mode can't reach in a kernel that was compiled "
        "earlier. Compile around `multigrad.jvp`, not inside it.",
    )
