"""NumPy gufunc signatures, and the shapes that they give a call."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from multigrad.engine.tensors import Shape

Core = tuple[int | str, ...]
_DIMENSION = r"(?:\d+|[A-Za-z_]\w*)"
_CORE = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*,?)?\)"
_SIDE = rf"{_CORE}(?:,{_CORE})*"


class Signature(NamedTuple):
    text: str
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]


class CallShapes(NamedTuple):
    """The shapes of one call. Sizes may be `None` or symbolic while tracing."""

    batch: Shape
    inputs: list[Shape]  # Core shapes, as are the outputs.
    outputs: list[Shape]


def parse(text: str, label: str, inputs: Sequence[str], options: Collection[str]) -> Signature:
    compact = re.sub(r"\s*([(),]|->)\s*", r"\1", text)
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", compact):
        raise ValueError(
            f"{label} has the malformed signature {text!r}. Give the core dimensions of each input "
            'and output as numbers or names, like "(n),(n,3)->()".'
        )
    signature = Signature(text, *map(_parse_side, compact.split("->")))
    if any("None" in core for core in signature.inputs + signature.outputs):
        raise ValueError(
            f"{label} has None in its signature {text!r}. Leave the batch axis out: a signature "
            "describes one row."
        )
    if len(signature.inputs) != len(inputs):
        raise ValueError(
            f"{label} has the inputs ({', '.join(inputs)}), but its signature {text!r} describes "
            f"{len(signature.inputs)}. Describe each input, and put options after a `*`."
        )
    known = {*options, *(size for core in signature.inputs for size in core)}
    for size in (size for core in signature.outputs for size in core):
        if isinstance(size, str) and size not in known:
            raise ValueError(
                f"{label} has the output dimension {size!r} in its signature {text!r}. It must be a "
                "number, a dimension of an input, or an integer option."
            )
    return signature


def _parse_side(side: str) -> tuple[Core, ...]:
    return tuple(
        tuple(int(size) if size.isdigit() else size for size in core.split(",") if size)
        for core in re.findall(r"\((.*?)\)", side)
    )


def match_shapes(
    signature: Signature,
    label: str,
    leaves: Sequence[tuple[str, Core, Shape]],
    options: Mapping[str, Any],
) -> CallShapes:
    """Matches each input leaf, given as (name, core dimensions, shape), to the signature."""
    sizes = _sizes_from_options(signature, label, options)
    batch: Shape = ()
    cores = []
    for name, core, shape in leaves:
        split = len(shape) - len(core)
        wanted = tuple(sizes.get(size, size) if isinstance(size, str) else size for size in core)
        if split < 0 or not all(map(_bind, [sizes] * len(core), core, shape[split:])):
            raise ValueError(
                f"{label} got {name!r} with shape {shape}, but by its signature {signature.text!r} "
                f"that shape must end in ({', '.join(map(str, wanted))})."
            )
        if (joined := _broadcast(batch, shape[:split])) is None:
            raise ValueError(
                f"{label} got {name!r} with shape {shape}, whose leading axes {shape[:split]} do not "
                f"broadcast with those of the other inputs, {batch}."
            )
        batch = joined
        cores.append(shape[split:])
    outputs = [
        tuple(sizes.get(size) if isinstance(size, str) else size for size in core)
        for core in signature.outputs
    ]
    named = {size for _, core, _ in leaves for size in core} | set(sizes)
    for size in (size for core in signature.outputs for size in core):
        if isinstance(size, str) and size not in named:
            raise ValueError(
                f"{label} takes the output dimension {size!r} from an input that is None."
            )
    return CallShapes(batch, cores, outputs)


def _sizes_from_options(
    signature: Signature, label: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    used = {size for core in signature.inputs + signature.outputs for size in core}
    sizes = {name: value for name, value in options.items() if name in used}
    for name, value in sizes.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
            raise ValueError(
                f"{label} uses the option {name!r} as a dimension, so it must be a non-negative "
                f"integer, not {value!r}."
            )
    return {name: int(value) for name, value in sizes.items()}


def _bind(sizes: dict[str, Any], dimension: int | str, size: Any) -> bool:
    if size is None:
        return True
    return bool(
        size == (sizes.setdefault(dimension, size) if isinstance(dimension, str) else dimension)
    )


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    rank = max(len(a), len(b))
    joined = []
    for m, n in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
        if m == 1 or (m is None and n != 1):
            joined.append(n)
        elif n is None or n in (1, m):
            joined.append(m)
        else:
            return None
    return tuple(joined)
