"""Probes whether a backward is linear in `dy`, as only then is its transpose a derivative.

Compiled code has no values to try, so the probe makes some up. Each backend then reaches the same
verdict, compiled or not.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.core.declaration import Declaration, Linearity
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Pullback, Tensor
from multigrad.engine.tensors import (
    HALF,
    Spec,
    cast,
    dtype_of,
    is_complex,
    is_differentiable,
    to_numpy,
    widen_half,
)
from multigrad.variables.functional import probe

Function = Callable[[Sequence[Tensor]], list[Tensor]]
_OPEN_SIZE = 2
_TOLERANCE, _HALF_TOLERANCE = 1e-2, 5e-2  # A backward may round to bfloat16 on the way.


def require_transpose(declaration: Declaration, linearity: Linearity) -> None:
    if linearity in (Linearity.NOT_LINEAR, Linearity.OPAQUE):
        raise Unsupported.of(
            "forward-mode",
            f"{declaration.label} has no forward mode: {declaration.no_transpose_reason}.",
        )
    if linearity is Linearity.UNTESTABLE:
        warnings.warn(
            f"{declaration.label} doesn't run on made-up inputs, so nothing has checked that its "
            "backward is linear in dy, as forward mode needs. If it is, pass `linear=True` to "
            "`multigrad.op`. If not, declare a rule with the op's `jvp` decorator.",
            stacklevel=2,
        )


def linearity_of(op: Function, inputs: Sequence[Spec]) -> Linearity:
    """The verdict on the op's backward, for inputs of this form."""
    return probe(_verdict, op, inputs)


def _verdict(op: Function, inputs: Sequence[Spec]) -> Linearity:
    random, verdict = np.random.default_rng(0), Linearity.UNTESTABLE
    for make_up in (_of_both_signs, _in_most_domains):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            point = [cast(make_up(spec, random), spec.dtype) for spec in inputs]
            found = _verdict_at(op, point, random)
            if found is Linearity.NOT_LINEAR:
                return found
            verdict = found if found is Linearity.LINEAR else verdict
    return verdict


def _of_both_signs(spec: Spec, random: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else _OPEN_SIZE for size in spec.shape]
    if not is_differentiable(spec.dtype):
        return np.asarray(random.integers(0, 2, shape))
    real, imaginary = random.normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if is_complex(spec.dtype) else real)


def _in_most_domains(spec: Spec, random: np.random.Generator) -> np.ndarray:
    """Between 0 and 1, and positive definite if square."""
    x = _of_both_signs(spec, random)
    if not is_differentiable(spec.dtype):
        return np.zeros_like(x)
    x = np.asarray(0.5 + 0.4 * np.tanh(x.real))
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return x
    return 0.5 * np.eye(size := x.shape[-1]) + (x + x.swapaxes(-1, -2)) / (5 * size)


def _verdict_at(op: Function, point: Sequence[Tensor], random: np.random.Generator) -> Linearity:
    varied = [index for index, x in enumerate(point) if is_differentiable(dtype_of(x))]

    def of_varied(*primals: Tensor) -> list[Tensor]:
        outputs = op(nests.replaced(point, varied, primals))
        return [y for y in outputs if is_differentiable(dtype_of(y))]

    outputs, pull = plugin().vjp(of_varied, [point[index] for index in varied])
    dys = [_of_both_signs(Spec.of(y), random) for y in outputs]
    kinds = set(map(dtype_of, (*point, *outputs)))
    tolerance = _HALF_TOLERANCE if kinds.intersection(HALF) else _TOLERANCE
    large = 2.0**6 if "float16" in kinds else 2.0**20

    def pulled(cotangents: Sequence[np.ndarray], scale: float = 1) -> list[np.ndarray]:
        pairs = zip(cotangents, outputs, strict=True)
        return [
            _array(dx) / scale for dx in pull([cast(scale * dy, dtype_of(y)) for dy, y in pairs])
        ]

    gradients = pulled(dys)
    if not all(np.isfinite(dx).any() for dx in gradients if dx.size):
        return Linearity.UNTESTABLE
    parts = [dy * random.uniform(size=dy.shape) for dy in dys]
    in_two_parts = list(map(np.add, pulled(parts), pulled(list(map(np.subtract, dys, parts)))))
    for others in (pulled(dys, -large), pulled(dys, 1 / large), in_two_parts):
        for dx, other in zip(gradients, others, strict=True):
            both = np.isfinite(dx + other)
            if np.linalg.norm((dx - other)[both]) > tolerance * np.linalg.norm(dx[both]):
                return Linearity.NOT_LINEAR
    if not all(np.isfinite(dx).all() for dx in gradients):
        return Linearity.UNTESTABLE
    dtypes = [dtype_of(point[index]) for index in varied]
    is_adjoint = _has_transpose(
        pull, outputs, dys, list(zip(gradients, dtypes, strict=True)), tolerance
    )
    return Linearity.LINEAR if is_adjoint else Linearity.NOT_LINEAR


def _has_transpose(
    pull: Pullback,
    outputs: Sequence[Tensor],
    dys: Sequence[np.ndarray],
    gradients: Sequence[tuple[np.ndarray, str]],
    tolerance: float,
) -> bool:
    """Checks ⟨pull(dy), v⟩ = ⟨dy, push(v)⟩, with v along pull(dy) so that nothing cancels.

    It catches a backward that hides `dy` from the engine.
    """
    ways = [(dx / (np.abs(dx).max(initial=0) or 1), dtype) for dx, dtype in gradients]
    _, push = plugin().vjp(lambda *zeros: pull(zeros), [ops.zeros_like(y) for y in outputs])
    tangents = push([cast(way, dtype) for way, dtype in ways])
    left = sum(np.vdot(dx, way).real for (dx, _), (way, _) in zip(gradients, ways, strict=True))
    right = sum(np.vdot(dy, _array(each)).real for dy, each in zip(dys, tangents, strict=True))
    return bool(abs(left - right) <= tolerance * abs(left))


def _array(tensor: Tensor) -> np.ndarray:
    array = to_numpy(widen_half(tensor))
    return array.astype(np.result_type(array, np.float64))
