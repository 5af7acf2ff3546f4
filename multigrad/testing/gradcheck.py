"""Compares gradients with finite differences."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Refusal, Unsupported
from multigrad.core.op import Op, declaration_of
from multigrad.engine.plugin import plugin
from multigrad.engine.precision import full_precision
from multigrad.engine.tensors import (
    as_pairs,
    as_tensors,
    from_pairs,
    is_complex,
    is_differentiable,
    real_dtype,
)
from multigrad.testing.slopes import Probe, to_numpy
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import vjp
from multigrad.transforms.mapping import vmap


def gradcheck(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    rtol: float | None = None,
    seed: int = 0,
    atol: float = 0.0,
) -> None:
    """Raises an `AssertionError` unless the gradients of `f` at `args` match finite differences.

    The check runs in float64 if `f` accepts it, and otherwise in the arguments' dtype. Forward
    mode and `vmap` must agree with those gradients, unless they refuse `f`.

    Args:
        f: An op or any other function of tensors.
        *args: Where to check. Integer and boolean arguments are held fixed.
        order: The highest derivative to check.
        rtol: The allowed relative error. Defaults to 1e-5 in float64 and 2e-3 in float32.
        seed: Seeds the random weights on the outputs, and the directions for large inputs.
        atol: An error in a slope that is always allowed, such as what a solver's tolerance leaves.

    Examples:
        >>> mg.gradcheck(ops.softplus, np.array([-1.0, 0.5]), order=2)
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"gradcheck's `order` must be a positive integer, not {order!r}.")
    if not (isinstance(atol, numbers.Real) and float(atol) >= 0):
        raise ValueError(f"gradcheck's `atol` must be a number from 0, not {atol!r}.")
    leaves, structure = nests.flatten(args)
    names = declaration_of(f).inputs if isinstance(f, Op) else ()
    roots = [*names, *(f"argument {index}" for index in range(len(names), len(args)))]
    paths = [path for pair in zip(structure[2], roots, strict=False) for path in nests.paths(*pair)]
    tensors = as_tensors(leaves, lambda index: f"gradcheck's {paths[index]}")
    varied = [index for index, tensor in enumerate(tensors) if is_differentiable(ops.dtype(tensor))]
    if not varied:
        raise ValueError("gradcheck needs at least one float argument to differentiate by.")

    # As pairs of floats, complex values need nothing else: their gradient is the pair's.
    are_pairs = [is_complex(ops.dtype(tensors[index])) for index in varied]

    def flat(*reals: Any) -> list[Any]:
        values = [from_pairs(x) if flag else x for x, flag in zip(reals, are_pairs, strict=True)]
        filled = nests.replaced(tensors, varied, values)
        outputs = nests.flatten(f(*nests.unflatten(structure, filled)))[0]
        return [_as_real(y) for y in outputs if is_differentiable(ops.dtype(y))]

    point = [to_numpy(_as_real(tensors[index])) for index in varied]
    dtypes = [real_dtype(ops.dtype(tensors[index])) for index in varied]
    name = getattr(f, "__name__", f)
    random = np.random.default_rng(seed)
    with full_precision(), _best_precision(flat, point, dtypes) as dtypes:
        function = flat
        for level in range(1, order + 1):
            probe = Probe(function, point, dtypes, random, rtol, atol)
            title = "gradient" if level == 1 else f"derivative of order {level}"
            for position, index in enumerate(varied):
                probe.check(position, f"The {title} of {name}", paths[index])
            if level == 1:
                for position, index in enumerate(varied):
                    _check_forward_mode(probe, position, f"The jvp of {name}", paths[index])
                _check_map(probe, f"`vmap` of {name}")
            function = probe.gradient


def _as_real(x: Any) -> Any:
    return as_pairs(x) if is_complex(ops.dtype(x)) else x


def _check_forward_mode(probe: Probe, position: int, title: str, path: str) -> None:
    """Checks ⟨weights, jvp(v)⟩ = ⟨gradient, v⟩, now that the gradient is known to be right."""
    gradient, primals = probe.claimed[position], probe.tensors(probe.point)
    # With the gradient's signs, no terms cancel.
    way = probe.random.uniform(0.5, 1.5, gradient.shape) * np.where(gradient < 0, -1, 1)
    try:
        tangents = jvp(
            probe.function, primals, nests.replaced([None] * len(primals), [position], [way])
        )[1]
    except Unsupported:
        return
    terms = np.concatenate(
        [np.ravel(w * to_numpy(dy)) for w, dy in zip(probe.weights, tangents, strict=True)]
    )
    found, wanted = terms.sum(), np.sum(gradient * way)
    allowed = probe.rtol * (wanted + np.linalg.norm(terms)) + probe.allowed[position]
    if not abs(found - wanted) <= allowed:
        raise AssertionError(
            f"{title} is wrong for {path!r}. Along a random tangent it gives {found / probe.unit:.7g}, "
            f"and the gradient, which finite differences confirm, gives {wanted / probe.unit:.7g}."
        )


def _check_map(probe: Probe, title: str) -> None:
    """Maps over two copies of the point, and pulls back different cotangents through the two."""
    stacks = probe.tensors([np.stack([x, x]) for x in probe.point])
    try:
        _, pull = vjp(vmap(probe.function), *stacks)
        gradients = pull([np.stack([weight, 0 * weight]) for weight in probe.weights])
    except Refusal:
        return
    for stack, claimed, allowed in zip(gradients, probe.claimed, probe.allowed, strict=True):
        gap = np.abs(to_numpy(stack) - np.stack([claimed, 0 * claimed])).max(initial=0)
        if not gap <= probe.rtol * np.abs(claimed).max(initial=0) + allowed:
            raise AssertionError(f"{title} has gradients that are off by {gap:.3g} from a loop's.")


@contextlib.contextmanager
def _best_precision(
    function: Callable[..., list[Any]], point: Sequence[np.ndarray], dtypes: list[str]
) -> Iterator[list[str]]:
    with contextlib.ExitStack() as in_float64:
        try:
            in_float64.enter_context(plugin().setting("float64"))
            outputs, pull = vjp(function, *[ops.convert_to_tensor(x, "float64") for x in point])
            pull([ops.ones_like(output) for output in outputs])
            works = all(ops.dtype(output) == "float64" for output in outputs)
        except Exception:  # Float32 weights, or no float64 at all. A real fault shows again below.
            works = False
        if works:
            yield ["float64"] * len(point)
            return
    yield dtypes
