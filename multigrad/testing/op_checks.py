"""Everything that an op's author should test, in one call."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.core.kernels import declaration_with
from multigrad.core.op import Op, declaration_of
from multigrad.engine.plugin import Purpose, plugin
from multigrad.engine.precision import full_precision
from multigrad.engine.tensors import as_tensors, cast, dtype_of, is_differentiable, is_float
from multigrad.testing.gradcheck import gradcheck
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import vjp
from multigrad.transforms.mapping import vmap

Flat = Callable[..., list[Any]]


def check_op(
    op: Op[...], *args: Any, order: int = 1, half_tolerance: float = 0.05, atol: float = 0.0
) -> None:
    """Raises an `AssertionError` that names the first check that `op` fails at `args`.

    In order, it checks that each kernel matches the portable definition, that the op is pure, that its
    gradients and forward mode match finite differences, that compiled code matches eager code, and that
    `vmap` matches a loop. It then tries symbolic shapes, saving, and float16.

    Args:
        op: An op, with its options bound by `with_options`.
        *args: Its inputs, away from any kinks and jumps.
        order: The highest derivative to compare with finite differences. Pass 0 for a rule that is
            not meant to be the true derivative.
        half_tolerance: How far results in float16 may be off, relative to their largest entry.
        atol: As for `gradcheck`.
    """
    if not isinstance(op, Op):
        raise TypeError(f"check_op takes an op, not {op!r}. For a plain function, use gradcheck.")
    leaves, structure = nests.flatten(args)
    floatx = keras.config.floatx()
    inputs = as_tensors(leaves, lambda index: f"check_op's {nests.paths(structure, 'args')[index]}")
    inputs = [cast(x, floatx) if is_float(dtype_of(x)) else x for x in inputs]

    flat = functools.partial(_flat, op, structure)

    for kernel, on_kernel, portable in _kernels_for(op, nests.unflatten(structure, inputs)):
        with _checking(op, f"its kernel {kernel!r}"):
            found, wanted = (
                _results(functools.partial(_flat, each, structure), inputs)
                for each in (on_kernel, portable)
            )
            _require_close(found, wanted, 1e-4, "the kernel's result")
    with _checking(op, "purity"):
        before = [_array(x) for x in inputs]
        expected = [_array(each) for each in _results(flat, inputs)]
        if any(np.isnan(each).any() for each in expected):
            raise AssertionError("its outputs or gradients hold NaN at these inputs.")
        _require_close(_results(flat, inputs), expected, 1e-6, "a second run")
        _require_close(inputs, before, 0, "an input, after the call,")
    if order:
        with _checking(op, "gradients"):
            gradcheck(op, *nests.unflatten(structure, inputs), order=order, atol=atol)
    with _checking(op, "compiling"):
        inner = _results(plugin().compile(flat, "differentiable"), inputs)
        purpose: Purpose = "xla" if op.supports_jit else "many calls"
        whole = plugin().compile(functools.partial(_results, flat), purpose)(inputs)
        for results in (inner, whole):
            _require_close(results, expected, 1e-4, "the compiled result")
    with _checking(op, "forward mode"), contextlib.suppress(Unsupported):
        pushed = functools.partial(_tangents, flat)
        wanted = pushed(inputs)
        found = plugin().compile(pushed)(inputs)
        _require_close(found, wanted, 1e-4, "the compiled tangent")
    with _checking(op, "maps"):
        stacks = [ops.stack([x, x]) for x in inputs]
        looped = _results(functools.partial(_on_two_rows, flat), stacks)
        mapped = plugin().compile(functools.partial(_results, vmap(flat)))(stacks)
        _require_close(mapped, looped, 1e-4, "the mapped result")
    with _checking(op, "symbolic shapes"):
        symbols = [keras.Input(batch_shape=tuple(x.shape), dtype=dtype_of(x)) for x in inputs]
        outputs = flat(*symbols)
        found, real = (
            [(tuple(y.shape), ops.dtype(y)) for y in ys] for ys in (outputs, flat(*inputs))
        )
        if found != real:
            raise AssertionError(f"a symbolic call gives {found}, and a real one {real}.")
    with _checking(op, "saving"), tempfile.TemporaryDirectory() as folder:
        keras.Model(symbols, outputs).save(path := Path(folder, "op.keras"))
        loaded = keras.models.load_model(path)
        results = _results(lambda *tensors: nests.flatten(loaded(list(tensors)))[0], inputs)
        _require_close(results, expected, 1e-6, "the loaded model's result")
    with _checking(op, "mixed precision"):
        halves = [cast(x, "float16") if is_float(dtype_of(x)) else x for x in inputs]
        rounded = [cast(half, dtype_of(x)) for half, x in zip(halves, inputs, strict=True)]
        _require_close(
            _results(flat, halves), _results(flat, rounded), half_tolerance, "the float16 result"
        )


def _flat(op: Op[...], structure: nests.Structure, *tensors: Any) -> list[Any]:
    return nests.flatten(op(*nests.unflatten(structure, tensors)))[0]


def _kernels_for(op: Op[...], args: Sequence[Any]) -> Iterator[tuple[str, Op[...], Op[...]]]:
    """For each kernel that suits the call: its name, the op on it alone, and the op on none."""
    if (declaration := declaration_of(op)).kernels:
        arguments, given = declaration.bind(tuple(args), {}, op._options)
        options = {name: declaration.require(name, given) for name in declaration.options}
        leaves, structure = nests.flatten(arguments)
        arguments = nests.unflatten(structure, as_tensors(leaves, lambda _: "A default"))
        for kernel in declaration.kernels.matching(declaration, arguments, options):
            versions = declaration_with(kernel, declaration), declaration.portable()
            yield kernel.name, Op(versions[0], given), Op(versions[1], given)


@contextlib.contextmanager
def _checking(op: Op[...], what: str) -> Iterator[None]:
    try:
        with full_precision():
            yield
    except Exception as error:
        raise AssertionError(
            f"Op {op.registry_name!r} fails the check of {what}: {error}"
        ) from error


def _results(function: Flat, inputs: Sequence[Any]) -> list[Any]:
    """The outputs, then the gradients for seeded cotangents."""
    outputs, pull = vjp(function, *inputs)
    random = np.random.default_rng(0)
    gradients = pull([random.uniform(0.5, 1.5, tuple(y.shape)) for y in outputs])
    return [each for each in (*outputs, *gradients) if each is not None]


def _on_two_rows(function: Flat, *stacks: Any) -> list[Any]:
    first, second = (function(*[x[row] for x in stacks]) for row in (0, 1))
    return [ops.stack(pair) for pair in zip(first, second, strict=True)]


def _tangents(function: Flat, inputs: Sequence[Any]) -> list[Any]:
    """Along a seeded direction. Many ops ignore a shift by ones, which would leave only rounding."""
    random = np.random.default_rng(0)
    ways = [
        random.uniform(-1, 1, tuple(x.shape)) if is_differentiable(dtype_of(x)) else None
        for x in inputs
    ]
    return [each for each in jvp(function, inputs, ways)[1] if each is not None]


def _array(value: Any) -> np.ndarray:
    array = value if isinstance(value, np.ndarray) else ops.convert_to_numpy(value)
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def _require_close(
    found: Sequence[Any], wanted: Sequence[Any], tolerance: float, what: str
) -> None:
    for index, (a, b) in enumerate(zip(map(_array, found), map(_array, wanted), strict=True)):
        size = np.abs(b).max(initial=0, where=np.isfinite(b))
        if a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=tolerance * size):
            raise AssertionError(
                f"{what} differs in value {index} (outputs, then gradients): {a!r:.200} against {b!r:.200}"
            )
