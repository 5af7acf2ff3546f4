"""`jit`: compiles any function, and finds the variables that it reads and assigns."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

import keras
import numpy as np
from multigrad.base import nests
from multigrad.base.cache import Cache
from multigrad.base.hooks import EVERYWHERE
from multigrad.base.keras_internals import Untracked, is_plain_keras
from multigrad.base.mode import mode, thread
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensors
from multigrad.engine.tensors import dtype_of
from multigrad.transforms.arguments import Function, require_function
from multigrad.transforms.compiled_call import REMEDY, CompiledCall, label_of, on_immutables
from multigrad.transforms.signatures import (
    Signature,
    each_as_tensor,
    is_plain_tensor,
    narrowed,
)
from multigrad.variables.compiled_code import run_as_compiled

_MOST_KINDS, _MANY_INTEGERS = 128, 10
_OF_EVERY_ENGINE = frozenset(map(np.dtype, ("bool", "uint8", "int32", "float16", "float32")))
_HOST_VALUES = (float, complex, np.ndarray, np.number, np.bool_)


@overload
def jit(f: Function, *, jit_compile: bool = False) -> Function: ...
@overload
def jit(*, jit_compile: bool = False) -> Callable[[Function], Function]: ...
def jit(f: Any = None, *, jit_compile: bool = False) -> Any:
    """Returns a function that does what `f` does, and is compiled once for each kind of input.

    `f` may read and assign any Keras variables: weights, optimizers, metrics, seeds and state. Each
    write happens once per call, also inside `ops.cond` and `ops.switch`. Layers and optimizers are
    built at their first use. `f` returns a nest of tensors and numbers.

    Arrays, tensors and Python floats are traced. A Python float is never half precision, so cast it for
    that. Unless `floatx` is float64, float64 arrays arrive in 32 bits, as do int64 arrays whose values
    fit. Other arguments, such as integers, strings and layers, are static, and must be hashable. A new
    shape, dtype or static value compiles again, and so does freezing or thawing a layer.

    Inside other compiled code, a transform or a layer, `f` runs as a part of that. These are refused:

    - on JAX, and on TensorFlow within a multigrad loop, an assignment inside `ops.scan`, `ops.fori_loop`
      or `keras.remat` (use `scan` or `checkpoint`);
    - on JAX and TensorFlow, `add_loss` inside `ops.cond`;
    - on TensorFlow, an assignment to a mirrored variable, since `jit` uses one device there;
    - on torch outside `fit`, torch's own `backward` through a result that depends on weights.

    JAX's `DataParallel` works, and each torch process acts alone.

    Args:
        f: A function, a method or a layer. Without one, `jit` returns a decorator.
        jit_compile: Whether to use XLA on TensorFlow, which refuses host ops, and `torch.compile` on
            torch, which leaves out transforms and loops. JAX and MLX compile either way.

    Examples:
        >>> total = keras.Variable(0.0)
        >>> add = mg.jit(lambda x: total.assign_add(x))
        >>> float(add(1.5)), float(add(2.0)), float(total.value)
        (1.5, 3.5, 3.5)
    """
    if not isinstance(jit_compile, bool):
        raise TypeError(f"jit's `jit_compile` must be True or False, not {jit_compile!r:.60}.")
    if f is None:
        return functools.partial(jit, jit_compile=jit_compile)
    require_function(f)
    return _Jitted(f, jit_compile)


class _Jitted:
    def __init__(self, f: Callable[..., Any], jit_compile: bool) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._jit_compile = f, jit_compile
        self._calls: Cache[CompiledCall] = Cache(_MOST_KINDS)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return plugin().run_as_written(self._call, (args, kwargs))

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        """Binds a method. The instance holds the code compiled for it, so that both are freed together."""
        if owner is None:
            return self
        if not hasattr(owner, "__dict__"):
            return types.MethodType(self, owner)
        held = vars(owner).setdefault("_multigrad_compiled", Untracked(Cache())).value
        method = held.find(self) or held.keep(self, _Jitted(self._f, self._jit_compile))
        return types.MethodType(method, owner)

    def _call(self, args: Any, kwargs: Any) -> Any:
        signature, inputs = Signature.split((args, kwargs), _is_traced)
        tensor_type, key = (
            plugin().tensor_type,
            [signature.structure, signature.masked, bool(EVERYWHERE)],
        )
        for index, x in enumerate(inputs):
            if not isinstance(x, tensor_type):
                x = inputs[index] = self._converted(x, signature, index)
            key += tuple(x.shape), dtype_of(x)
        for index, leaf in enumerate(signature.leaves):
            key.append(leaf if leaf is None else self._static_key(leaf, signature, index))
        if _is_inside_other_code():
            call_f = functools.partial(on_immutables, self._joined_with(signature), inputs)
            return mode().run(run_as_compiled, label_of(self._f), REMEDY, call_f)
        earlier = self._calls.get(kind := tuple(key))
        if earlier is not None and not earlier.python.changed_from_outside():
            return earlier.run(inputs)
        if any(isinstance(leaf, keras.KerasTensor) for leaf in signature.leaves):
            return self._f(*args, **kwargs)
        call = CompiledCall(self._f, signature, self._paths(signature), self._jit_compile)
        if earlier is None:
            self._warn_of_integers(call)
        else:
            call.python.succeed(self._calls.pop(kind, earlier).python)
        result = call.run(inputs)
        if len(self._calls) >= _MOST_KINDS:
            warnings.warn(
                f"{call.label} has had {_MOST_KINDS} kinds of input, and keeps no more. On most "
                "backends, each now compiles it again. Pad arrays to a few shapes, and pass the same "
                "functions and layers each time.",
                stacklevel=2,
            )
        self._calls.keep(kind, call)
        return result

    def _joined_with(self, signature: Signature) -> Callable[[Tensors], Any]:
        def call(inputs: Tensors) -> Any:
            args, kwargs = signature.join(inputs)
            return self._f(*args, **kwargs)

        return call

    def _converted(self, x: Any, signature: Signature, position: int) -> Any:
        """Copies a host array, since an engine may still be reading it when the caller refills it."""
        if isinstance(x, (float, np.ndarray, np.generic)):
            x = narrowed(np.array(x))
            if x.dtype in _OF_EVERY_ENGINE:
                return x
        return each_as_tensor([x], lambda _: self._paths(signature)[signature.traced[position]])[0]

    def _static_key(self, leaf: Any, signature: Signature, index: int) -> object:
        """The cache key of a static argument. An `id` is safe, as a cached call keeps its arguments alive."""
        if isinstance(leaf, keras.Variable) or type(leaf).__eq__ is object.__eq__:
            return id(leaf)
        try:
            hash(leaf)
        except TypeError:
            if index == 0 and hasattr(leaf, "_multigrad_compiled"):  # The `self` of a method.
                return id(leaf)
            raise TypeError(
                f"{label_of(self._f)} got {leaf!r:.60} as "
                f"`{self._paths(signature)[index]}`. Whatever is no array, tensor or float is static, and "
                "must be hashable. Pass a tuple, a named tuple or a dict in its place."
            ) from None
        return type(leaf), leaf

    def _paths(self, signature: Signature) -> list[str]:
        """Spells each leaf of the arguments by its parameter's name."""
        (_, _, positional), (_, keywords, named) = signature.structure[2]
        names = [*_names_of_parameters(self._f, len(positional)), *keywords]
        pairs = zip((*positional, *named), names, strict=True)
        return [path for structure, name in pairs for path in nests.paths(structure, name)]

    def _warn_of_integers(self, new: CompiledCall) -> None:
        alike = [
            x.signature
            for x in self._calls.values()
            if x.signature.structure == new.signature.structure
        ]
        for index, leaf in enumerate(new.signature.leaves):
            seen = {each.leaves[index] for each in alike if type(each.leaves[index]) is int}
            if type(leaf) is int and leaf not in seen and len(seen) + 1 == _MANY_INTEGERS:
                warnings.warn(
                    f"{new.label} has had {_MANY_INTEGERS} values of the integer "
                    f"`{self._paths(new.signature)[index]}`, which is static. On most backends, each "
                    "compiles it again. Pass it as a float or an array, or count in a `keras.Variable`.",
                    stacklevel=2,
                )


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, (plugin().tensor_type, _HOST_VALUES)) or is_plain_tensor(leaf)


def _is_inside_other_code() -> bool:
    """Whether the caller is a transform, a layer or a trace, which must see `f`'s operations itself."""
    now = thread.mode
    is_watched = (
        now.scopes or now.is_probing or now.is_rewired or plugin().replicas.position()[1] > 1
    )
    return bool(is_watched or not is_plain_keras() or plugin().is_tracing())


def _names_of_parameters(f: Callable[..., Any], count: int) -> Sequence[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # Some builtins have no signature.
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]
