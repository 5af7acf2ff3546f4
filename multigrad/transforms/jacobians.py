"""Whole matrices of derivatives, and the product of a Hessian with a vector."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.mode import Pull
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of
from multigrad.transforms.arguments import (
    Argnums,
    differentiated_part,
    require_floats,
    require_function,
    require_one_of,
    tensors_of,
    uncompiled,
    without_aux,
)
from multigrad.transforms.forward import (
    along_wrt,
    before_forward_mode,
    checked_tangents,
    pushforward,
)
from multigrad.transforms.gradients import grad, linearized, vjp
from multigrad.transforms.reverse import Linearized, for_gradients, linearize
from multigrad.transforms.weights import refuse_replicas

_MODES = ("reverse", "forward", "auto")
_MOST_ENTRIES = 2**32  # The limit for one result: 65,536², or 16 GiB in float32.
_GROUP_ENTRIES = 2**22  # How many entries the passes that run together may hold.
_FEW_PASSES = 8  # Up to this many passes run together, whatever they hold.
_OPEN_SIZE = 128  # The size that "auto" assumes for one that is known only at run time.
_REAL_ONLY = "`jacobian` and `hessian` take real values, such as `ops.view_as_real(z)`"
LinearMap = Callable[[Any], Any]


def jacobian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    wrt: Any = None,
    mode: Literal["reverse", "forward", "auto"] = "reverse",
) -> Callable[..., Any]:
    """Returns a function that gives the Jacobian of `f`, shaped `output.shape + input.shape`.

    With nests, the result is shaped like the output and holds a copy of the input's nest at each leaf.
    `argnums`, `has_aux` and `wrt` are as for `grad`. A result of more than 2³² entries is refused. If
    one slope is infinite, entries beside it that should be 0 may be NaN, depending on the mode and the
    backend.

    The passes run in groups, so besides the result they hold a few million entries, or as much as a few
    gradients do. There are two exceptions. On torch, a Jacobian that may be differentiated again keeps
    every pass's graph. In a TensorFlow graph, a size that is known only at run time is not split into
    groups.

    Args:
        mode: "reverse" costs a backward pass per output entry, and "forward" about as much per input
            entry. "auto" gives what "reverse" gives, by the cheaper mode, or by the other if an op
            refuses that one. It counts an unknown size as 128.

    Examples:
        >>> tuple(mg.jacobian(lambda p: p * ops.ones((500, 1)), mode="auto")(ops.ones(2)).shape)
        (500, 2, 2)
    """
    require_function(f)
    require_one_of(argnums, wrt)
    if mode not in _MODES:
        raise ValueError(f"jacobian's `mode` must be one of {_MODES}, not {mode!r}.")

    @uncompiled
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        if wrt is not None:
            refuse_replicas("`jacobian` or `hessian`")
        errors: list[Exception] = []
        with contextlib.nullcontext() if mode == "reverse" else before_forward_mode(errors):
            found = linearized(f, argnums, wrt, args, kwargs)
        value, pull = differentiated_part(found.value, has_aux), without_aux(found.pull, has_aux)
        leaves, structure = nests.flatten(found.point)
        point = nests.unflatten(structure, tensors_of(leaves, structure, "input"))
        require_floats(point, "input", _REAL_ONLY)
        require_floats(value, "output", _REAL_ONLY)
        _require_room(_entries(value, 1), _entries(point, 1))
        purpose = Pull.IN_PLACE_OF_REVERSE if mode == "auto" else Pull.FORWARD_MODE

        def by_rows() -> Any:
            return _by_rows(for_gradients(pull), value)

        def by_columns() -> Any:
            return _by_columns(pushforward(value, pull, errors, purpose), point, value)

        is_forward = _entries(value) > _entries(point) if mode == "auto" else mode == "forward"
        first, second = (by_columns, by_rows) if is_forward else (by_rows, by_columns)
        try:
            matrix = first()
        except Unsupported:
            if mode != "auto":
                raise
            matrix = second()
        found.finish()
        found.require_places()
        return (matrix, found.value[1]) if has_aux else matrix

    return jacobian_of_f


def hessian(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, wrt: Any = None
) -> Callable[..., Any]:
    """Returns a function that gives the Hessian of a scalar `f`, shaped `input.shape + input.shape`.

    The Hessian is the `jacobian` of the gradient. `argnums`, `has_aux` and `wrt` are as for `grad`.

    Examples:
        >>> float(mg.hessian(lambda x: x**3)(2.0))
        12.0
    """
    gradient = grad(_as_scalar("hessian", f, has_aux), argnums, has_aux=has_aux, wrt=wrt)
    return jacobian(gradient, argnums, has_aux=has_aux, wrt=wrt)


@uncompiled
def hvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Any,
    wrt: Any = None,
    *,
    has_aux: bool = False,
) -> Any:
    """Returns the Hessian of a scalar `f` times `tangents`, without forming the Hessian.

    The product costs a few gradients, and is shaped like `tangents`. The arguments are as for `jvp`.
    With `has_aux`, the result is `(product, aux)`.

    Examples:
        >>> float(mg.hvp(lambda x: x**3, (2.0,), (0.5,))[0])
        6.0
    """
    scalar = _as_scalar("hvp", f, has_aux)

    def gradient(*args: Any) -> Any:
        y, pull, *aux = vjp(scalar, *args, wrt=wrt, has_aux=has_aux)
        require_floats(y, "output", "`hvp` needs a real output")
        return pull(ops.ones_like(y)), aux

    if wrt is None:
        _, structure, directions = checked_tangents("hvp", primals, tangents)
        found = Linearized(*linearize(gradient, primals), primals)
        direction = nests.unflatten(structure, directions)
    else:
        found, direction = along_wrt("hvp", gradient, primals, tangents, wrt)
    product = for_gradients(found.pull)((direction, None))
    found.finish()
    return (product, *found.value[1]) if has_aux else product


def _as_scalar(name: str, f: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    require_function(f)

    def scalar(*args: Any, **kwargs: Any) -> Any:
        y = differentiated_part(returned := f(*args, **kwargs), has_aux)
        if isinstance(y, (list, tuple, dict)) or len(getattr(y, "shape", ())):
            raise ValueError(
                f"`{name}` needs a scalar, and the function returned {nests.outline_of(y)}. Sum it, "
                f"or map `{name}` over rows with `multigrad.vmap`."
            )
        return returned

    return scalar


def _entries(nest: Any, open_size: int = _OPEN_SIZE) -> int:
    shapes = [x.shape for x in nests.flatten(nest)[0]]
    return sum(math.prod(n if isinstance(n, int) else open_size for n in shape) for shape in shapes)


def _require_room(rows: int, columns: int) -> None:
    if rows * columns > _MOST_ENTRIES:
        raise RefusedValue.of(
            "derivative",
            f"This Jacobian or Hessian would have {rows:,} by {columns:,} entries, and the limit is "
            f"{_MOST_ENTRIES:,}. Take its products with vectors by `jvp` or `vjp`. If the rows of a "
            "batch are independent, map it over them with `multigrad.vmap`.",
        )


def _by_rows(pull: LinearMap, value: Any) -> Any:
    outputs, structure = nests.flatten(value)
    blocks = []
    for index, y in enumerate(outputs):
        stacks, inner = _on_unit_vectors(pull, outputs, structure, index)
        shaped = [ops.reshape(x, (*ops.shape(y), *ops.shape(x)[1:])) for x in stacks]
        blocks.append(nests.unflatten(inner, shaped))
    return nests.unflatten(structure, blocks)


def _by_columns(push: LinearMap, point: Any, value: Any) -> Any:
    (inputs, inner), (outputs, structure) = nests.flatten(point), nests.flatten(value)
    columns = [_on_unit_vectors(push, inputs, inner, index)[0] for index in range(len(inputs))]

    def block(stack: Tensor, y: Tensor, x: Tensor) -> Tensor:
        shaped = ops.reshape(ops.moveaxis(stack, 0, -1), (*ops.shape(y), *ops.shape(x)))
        return cast(shaped, dtype_of(x))  # As in reverse mode.

    rows = [
        [block(column[index], y, x) for column, x in zip(columns, inputs, strict=True)]
        for index, y in enumerate(outputs)
    ]
    return nests.unflatten(structure, [nests.unflatten(inner, row) for row in rows])


def _on_unit_vectors(
    linear: LinearMap, leaves: Sequence[Tensor], structure: nests.Structure, index: int
) -> tuple[Sequence[Tensor], nests.Structure]:
    """Applies the map to each unit vector of one leaf. Returns a stack for each leaf of its result."""
    x, structures = leaves[index], []
    count = math.prod(ops.shape(x))

    def apply(vector: Tensor) -> list[Tensor]:
        nest = nests.unflatten(structure, nests.replaced([None] * len(leaves), [index], [vector]))
        results, result_structure = nests.flatten(linear(nest))
        structures.append(result_structure)
        return results

    if isinstance(count, int) and count <= 1:
        return [y[None][:count] for y in apply(ops.ones_like(x))], structures[0]
    places = ops.arange(count, dtype="int32")
    grid = ops.reshape(places, ops.shape(x))
    at_once = _passes_at_once(apply, x, count) if isinstance(count, int) else None
    stacks = plugin().vmap(
        lambda i: apply(cast(ops.equal(grid, i), dtype_of(x))), [places], at_once
    )
    return stacks, structures[0]


def _passes_at_once(apply: Callable[[Tensor], list[Tensor]], x: Tensor, count: int) -> int:
    """How many passes to run together, judged by the intermediate values that one pass holds."""
    held = plugin().entries_in_pull(apply, ops.ones_like(x)) if count > _FEW_PASSES else 0
    return max(2, _GROUP_ENTRIES // max(count, held))
