"""JAX as the author of foreign code."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.interpreters import ad
from multigrad.extend import (
    Flat,
    Guest,
    KeptPullback,
    Order,
    ResultSpec,
    Tensor,
    Traits,
    Unfit,
    replaced,
)

from multigrad_jax.custom_gradients import checking_transposes
from multigrad_jax.precision import without_tf32
from multigrad_jax.versions import enable_x64, taking_zeros

Result = TypeVar("Result")
# By the names of their classes, which are private.
_EFFECTS = {
    **dict.fromkeys(("WriteEffect", "AccumEffect"), "assigns a `jax.Ref`"),
    **dict.fromkeys(("IOEffect", "OrderedIOEffect"), "calls Python by `io_callback`"),
}
_WIDE = (np.dtype("float64"), np.dtype("complex128"))
_NEED_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class JaxGuest(Guest):
    name = "jax"
    alignment = 16  # XLA on a GPU takes no buffer that starts elsewhere.
    full_precision = staticmethod(without_tf32)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def trace(self, function: Flat, inputs: Sequence[ResultSpec]) -> Traits:
        with width_for(inputs):
            shapes = [jax.ShapeDtypeStruct(x.shape, _usable(x.dtype)) for x in inputs]
            try:
                # A new function, as JAX would not run one that it has traced before.
                traced = jax.make_jaxpr(lambda *xs: function(*xs))(*shapes)
            except jax.errors.NonConcreteBooleanIndexError:
                raise Unfit.size_from_data() from None
            except jax.errors.ConcretizationTypeError as error:
                if "size argument" not in str(error) and "`size`" not in str(error):
                    raise
                raise Unfit.size_from_data() from None
        effects = (_EFFECTS.get(type(each).__name__) for each in traced.effects)
        results = [ResultSpec(y.shape, y.dtype.name) for y in traced.out_avals]
        return Traits(results, effect=next(filter(None, effects), None))

    def needs_values(self, error: Exception) -> bool:
        return isinstance(error, _NEED_VALUES)

    def contents(self, value: Any) -> tuple[Any, ...] | None:
        """The leaves and the structure of a pytree, such as a Flax module."""
        leaves, tree = jax.tree.flatten(value)
        return None if jax.tree_util.treedef_is_leaf(tree) else (hash(tree), *leaves)

    def compile(self, function: Flat) -> Flat:
        return _for_any_width(jax.jit(function))

    def keeping(
        self, function: Flat, varied: tuple[int, ...]
    ) -> Callable[..., tuple[list[Tensor], KeptPullback]]:
        @jax.jit
        def forward(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor], _Backward]:
            outputs, pull = _vjp(function, inputs, varied)
            backward = _Backward(pull, varied, inputs, outputs)
            return outputs, backward.computed_parts(pull), backward

        def run(*inputs: Tensor) -> tuple[list[Tensor], KeptPullback]:
            outputs, computed, backward = forward(*inputs)
            return outputs, functools.partial(backward, inputs, computed)

        return _for_any_width(run)

    def derivative(self, function: Flat, orders: tuple[Order, ...]) -> Flat:
        return functools.reduce(_differentiated, orders, function)

    def from_host(self, value: Any) -> Tensor:
        if isinstance(value, np.ndarray):  # A compiled function takes it as it is.
            return value
        if value.is_cpu and "bfloat16" not in str(
            value.dtype
        ):  # So it needs no DLPack, which is slow.
            return value.numpy()
        with enable_x64(True):  # Or 64-bit values would be narrowed without a word.
            return jax.dlpack.from_dlpack(value)

    def to_dlpack(self, tensor: Tensor, on_cpu: bool) -> Any:
        if not on_cpu or tensor.device.platform == "cpu":
            return tensor
        with enable_x64(True):
            return jax.device_put(tensor, jax.local_devices(backend="cpu")[0])

    def has_device(self, kind: str, index: int) -> bool:
        gpus = (x for x in jax.local_devices() if x.platform == "gpu")
        return kind == "cuda" and any(x.local_hardware_id == index for x in gpus)

    def run_at_home(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        with width_for(inputs):
            return function(*inputs)


@jax.tree_util.register_static
class _Backward:
    """The part of a pullback that all calls of one trace share.

    JAX's pullback is a tree of tensors. A compiled function would copy each one that it returns, so
    the forward returns only those that it computed, and not its inputs or constants.
    """

    def __init__(
        self,
        pull: Any,
        varied: tuple[int, ...],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        leaves, tree = jax.tree.flatten(pull)
        places = {id(x): index for index, x in enumerate(inputs)}
        given = {i: places[id(x)] for i, x in enumerate(leaves) if id(x) in places}
        constants = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
        computed = [i for i, x in enumerate(constants) if x is None and i not in given]
        zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]

        def backward(
            order: Order, parts: list[Tensor], cotangents: Sequence[Tensor]
        ) -> list[Tensor]:
            pull = tree.unflatten(replaced(constants, [*given, *computed], parts))
            seeds = replaced(zeros, order.used, [dy.conj() for dy in cotangents])
            gradients = dict(zip(varied, taking_zeros(pull)(seeds), strict=True))
            return [gradients[index].conj() for index in order.varied]

        self.varied, self.given, self.computed = set(varied), list(given.values()), computed
        self.backward = jax.jit(backward, static_argnums=0)

    def computed_parts(self, pull: Any) -> list[Tensor]:
        leaves = jax.tree.leaves(pull)
        return [leaves[index] for index in self.computed]

    def __call__(
        self,
        inputs: Sequence[Tensor],
        computed: list[Tensor],
        orders: tuple[Order, ...],
        cotangents: Sequence[Tensor],
    ) -> list[Tensor] | None:
        if len(orders) > 1 or not self.varied.issuperset(orders[0].varied):
            return None
        with width_for(inputs):
            return self.backward(
                orders[0], [*(inputs[i] for i in self.given), *computed], cotangents
            )


def _vjp(
    function: Flat, inputs: Sequence[Tensor], varied: Sequence[int]
) -> tuple[list[Tensor], Any]:
    return jax.vjp(
        lambda *xs: function(*replaced(inputs, varied, xs)), *(inputs[i] for i in varied)
    )


def _differentiated(function: Flat, order: Order) -> Flat:
    def used(*inputs: Tensor) -> list[Tensor]:
        outputs = function(*inputs)
        return [outputs[index] for index in order.used]

    def derivative(*values: Tensor) -> list[Tensor]:
        inputs, cotangents = values[: -len(order.used)], values[-len(order.used) :]
        with checking_transposes():
            pull = _vjp(used, inputs, order.varied)[1]
        return [dx.conj() for dx in pull([dy.conj() for dy in cotangents])]

    return derivative


def _for_any_width(function: Callable[..., Result]) -> Callable[..., Result]:
    def run(*inputs: Any) -> Result:
        with width_for(inputs):
            return function(*map(_checked_integers, inputs))

    return run


def width_for(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """64-bit floats put JAX in its 64-bit mode, in which Python's floats keep their digits too."""
    is_wide = any(np.dtype(x.dtype) in _WIDE for x in inputs)
    return enable_x64(True) if is_wide else contextlib.nullcontext()


def _usable(dtype: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.dtype(dtype))


def _checked_integers(x: Any) -> Any:
    if x.dtype.kind not in "iu" or _usable(x.dtype) == x.dtype:
        return x
    narrow = (wide := np.asarray(x)).astype(_usable(x.dtype))
    if not np.array_equal(narrow, wide):
        raise OverflowError(f"JAX code got integers beyond {narrow.dtype}. Set `JAX_ENABLE_X64=1`.")
    return narrow
