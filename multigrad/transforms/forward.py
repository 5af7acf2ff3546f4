"""Forward mode, as the transpose of a pullback. So it follows the same rules as reverse mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import BACKEND_OPS
from multigrad.base.mode import Block, Pull, changed, mode
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import (
    are_tensors,
    as_tensors,
    cast,
    dtype_of,
    form_of,
    has_unknown,
    is_complex,
    is_differentiable,
    with_shape,
)
from multigrad.transforms.arguments import (
    differentiated_part,
    require_function,
    tensors_of,
    uncompiled,
    without_aux,
)
from multigrad.transforms.reverse import Linearized, for_gradients, linearize
from multigrad.transforms.weights import has_places, leaves_of, linearize_by, refuse_replicas
from multigrad.variables.scope import current_value


@uncompiled
def jvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Any,
    *,
    wrt: Any = None,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Returns `f(*primals)`, and its derivative along `tangents`.

    Args:
        f: Any function of tensors, such as an op, a layer or a model.
        primals: A tuple or list of its arguments.
        tangents: Shaped like `primals`, with `None` for zeros, and for integers and booleans. An
            integer output's tangent is `None` too.
        wrt: As for `grad`. `tangents` are then shaped like `wrt`, and `primals` stay still.
        has_aux: If true, `f` returns `(output, aux)` and the result is `(output, tangent, aux)`.

    Examples:
        >>> y, dy = mg.jvp(ops.square, (3.0,), (0.5,))
        >>> float(y), float(dy)
        (9.0, 3.0)
    """
    require_function(f)
    errors: list[Exception] = []
    with before_forward_mode(errors):
        found, directions = _along(f, primals, tangents, wrt)
    output = differentiated_part(found.value, has_aux)
    tangent = pushforward(output, without_aux(found.pull, has_aux), errors)(directions)
    found.finish()
    found.require_places()
    return (output, tangent, found.value[1]) if has_aux else (output, tangent)


def _along(f: Callable[..., Any], primals: Any, tangents: Any, wrt: Any) -> tuple[Linearized, Any]:
    """Linearizes `f` at the primals. Also returns the tangents, in the structure of its gradients."""
    if wrt is not None:
        return along_wrt("jvp", f, primals, tangents, wrt)
    inputs, structure, directions = checked_tangents("jvp", primals, tangents)
    leaves = nests.flatten(tuple(primals))[0]
    varied = [index for index, tangent in enumerate(directions) if tangent is not None]

    def of_varied(*values: Tensor) -> Any:
        return f(*nests.unflatten(structure, nests.replaced(inputs, varied, values)))

    # A variable goes in as it was given, so that a read by closure is noticed.
    given = [leaves[i] if isinstance(leaves[i], keras.Variable) else inputs[i] for i in varied]
    return Linearized(*linearize(of_varied, given), given), tuple(directions[i] for i in varied)


def along_wrt(
    name: str, f: Callable[..., Any], primals: Any, tangents: Any, wrt: Any
) -> tuple[Linearized, Any]:
    """Linearizes `f(*primals)` by `wrt`. Also returns the tangents, in the structure of its gradients."""
    _require_tuple(name, "primals", primals)
    refuse_replicas(f"`{name}`")
    run = functools.cache(lambda: linearize_by(lambda: f(*primals), wrt))
    # Only a run shows a place's shape. Otherwise a mistake is found before anything changes.
    leaves, structure = nests.flatten(run().point) if has_places(wrt) else leaves_of(wrt)
    inputs = [current_value(x) if isinstance(x, keras.Variable) else x for x in leaves]
    directions = _fitted(name, tangents, "wrt", inputs, structure)
    return run(), nests.unflatten(structure, directions)


def before_forward_mode(errors: list[Exception]) -> Block:
    """A block in which to run a function for forward mode. Ops that can't take part add to `errors`."""
    return changed(pull=Pull.UNKNOWN, forward_mode_errors=(*mode().forward_mode_errors, errors))


def pushforward(
    output: Any,
    pull: Callable[[Any], Any],
    errors: Sequence[Exception],
    purpose: Pull = Pull.FORWARD_MODE,
) -> Callable[[Any], Any]:
    """Transposes `pull`, from `linearize`. The result maps a nest like its gradients to a tangent."""
    if errors:
        raise errors[0]
    outputs, structure = nests.flatten(output)
    varied = [index for index, y in enumerate(outputs) if is_differentiable(dtype_of(y))]
    gradient_structures = []

    def as_output(values: Sequence[Tensor]) -> Any:
        return nests.unflatten(structure, nests.replaced([None] * len(outputs), varied, values))

    def transposing(*zeros: Tensor) -> list[Tensor]:
        with changed(pull=purpose):
            gradients, gradient_structure = nests.flatten(pull(as_output(zeros)))
        gradient_structures.append(gradient_structure)
        return gradients

    _, push = plugin().vjp(
        transposing, [BACKEND_OPS.numpy.zeros_like(outputs[index]) for index in varied]
    )
    return for_gradients(
        lambda tangent: as_output(push(nests.align(gradient_structures[0], tangent) or []))
    )


def checked_tangents(
    name: str, primals: Any, tangents: Any
) -> tuple[list[Tensor], nests.Structure, list[Tensor | None]]:
    """The leaves and structure of the primals, and a tangent or `None` for each leaf."""
    _require_tuple(name, "primals", primals)
    _require_tuple(name, "tangents", tangents)
    leaves, structure = nests.flatten(tuple(primals))
    inputs = tensors_of(leaves, structure, "primals")
    return inputs, structure, _fitted(name, tangents, "primals", inputs, structure)


def _require_tuple(name: str, argument: str, value: Any) -> None:
    if not isinstance(value, (list, tuple)):
        raise TypeError(
            f"{name}'s `{argument}` must be a tuple with one entry per argument, such as `(x,)`, "
            f"not {nests.outline_of(value):.80}."
        )


def _fitted(
    name: str, tangents: Any, root: str, inputs: Sequence[Tensor], structure: nests.Structure
) -> list[Tensor | None]:
    entries = nests.align(structure, tangents)
    if entries is None:
        raise ValueError(
            f"{name}'s `tangents` are {nests.outline_of(tangents)}, but must be shaped like `{root}`, "
            f"{nests.outline(structure, [tuple(x.shape) for x in inputs])}."
        )
    if are_tensors(entries) and all(map(_is_alike, entries, inputs)):
        return entries
    checked: list[Tensor | None] = []
    for entry, x, path in zip(entries, inputs, nests.paths(structure, ""), strict=True):
        if entry is None:
            checked.append(None)
            continue
        dtype, who = dtype_of(x), f"{name}'s tangents{path}"
        if not is_differentiable(dtype):
            raise TypeError(
                f"{who} must be None, as {root}{path} is {dtype}. Or cast that to a float."
            )
        tangent = _beside(x, entry, who)
        if is_complex(dtype_of(tangent)) and not is_complex(dtype):
            raise TypeError(f"{who} is complex, but {root}{path} is {dtype}. Make both complex.")
        message = f"{who} has shape {tuple(tangent.shape)}, but {root}{path} has {tuple(x.shape)}."
        checked.append(with_shape(cast(tangent, dtype), ops.shape(x), message))
    return checked


def _is_alike(tangent: Tensor, x: Tensor) -> bool:
    """Whether there is nothing to check or convert."""
    is_known = is_differentiable(dtype_of(x)) and not has_unknown(x.shape)
    return is_known and form_of(tangent) == form_of(x)


def _beside(primal: Tensor, tangent: Any, who: str) -> Tensor:
    """Converts the tangent in the primal's precision."""
    return as_tensors([tangent, primal], lambda _: who)[0]
