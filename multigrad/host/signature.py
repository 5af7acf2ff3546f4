"""NumPy gufunc signatures, and the shapes that they give a call."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from multigrad.base.keras_internals import is_building
from multigrad.engine.tensors import Shape

_NAME = r"[A-Za-z_]\w*"
_DIMENSION = re.compile(
    rf"(?:(?P<fixed>\d+)|(?:(?P<before>[1-9]\d*)\*)?(?P<name>{_NAME})(?:\*(?P<after>[1-9]\d*))?"
    r"(?P<offset>[+-]\d+)?)(?P<optional>\?)?"
)
_SIDE = r"\([^()]*\)(?:,\([^()]*\))*"


class Dimension(NamedTuple):
    """A core dimension of size `scale`·`name` + `offset`. A fixed one has scale 0, and digits as its name."""

    text: str
    name: str
    scale: int
    offset: int
    is_optional: bool

    @property
    def is_computed(self) -> bool:
        return self.scale != 0 and (self.scale, self.offset) != (1, 0)

    def size_for(self, sizes: Mapping[str, Any]) -> Any:
        """Returns the size, given the values of the names, or `None` if it is not known."""
        if not self.scale:
            return self.offset
        value = sizes.get(self.name)
        return self.scale * value + self.offset if self.is_computed and value is not None else value


Core = tuple[Dimension, ...]


class Signature(NamedTuple):
    text: str
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]


class CallShapes(NamedTuple):
    """The shapes of one call. Sizes may be `None` or symbolic while tracing."""

    batch: Shape
    inputs: list[Shape]  # Core shapes, as are the outputs.
    outputs: list[Shape]


def parse(text: str, label: str) -> Signature:
    compact = re.sub(r"\s*([(),+*?]|->|-)\s*", r"\1", text)
    sides = [re.findall(r"\((.*?)\)", side) for side in compact.split("->")]
    found = [
        [
            [_DIMENSION.fullmatch(x) for x in core.removesuffix(",").split(",") if core]
            for core in side
        ]
        for side in sides
    ]
    matches = [match for side in found for core in side for match in core]
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", compact) or not all(matches):
        raise ValueError(
            f"{label} has the malformed signature {text!r}. Give the core dimensions of each input "
            'and output as numbers or names, like "(n),(n,3)->()", or in the forms n+1, 2*n and n?.'
        )
    if any(match and match["name"] == "None" for match in matches):
        raise ValueError(
            f"{label} has None in its signature {text!r}. Leave the batch axis out: a signature "
            "describes one row."
        )
    return Signature(
        text, *(tuple(tuple(map(_dimension, core)) for core in side) for side in found)
    )


def _dimension(match: Any) -> Dimension:
    if match["fixed"]:
        return Dimension(match[0], match["fixed"], 0, int(match["fixed"]), bool(match["optional"]))
    scale = int(match["before"] or 1) * int(match["after"] or 1)
    return Dimension(
        match[0], match["name"], scale, int(match["offset"] or 0), bool(match["optional"])
    )


def check_fit(
    signature: Signature, label: str, inputs: Sequence[str], options: Collection[str]
) -> None:
    """Checks the signature against the function's parameters."""
    if len(signature.inputs) != len(inputs):
        raise ValueError(
            f"{label} has the inputs ({', '.join(inputs)}), but its signature {signature.text!r} describes "
            f"{len(signature.inputs)}. Describe each input, and put options after a `*`."
        )
    known = {*options, *(each.name for core in signature.inputs for each in core)}
    for each in (each for core in signature.outputs for each in core):
        if each.scale and each.name not in known:
            raise ValueError(
                f"{label} has the output dimension {each.name!r} in its signature {signature.text!r}. It "
                "must be a number, a dimension of an input, or an integer option."
            )


def match_shapes(
    signature: Signature,
    label: str,
    leaves: Sequence[tuple[str, Core, Shape]],
    options: Mapping[str, Any],
) -> CallShapes:
    """Matches each input leaf, given as (name, core dimensions, shape), to the signature."""
    sizes, missing = _sizes_from_options(signature, label, options), _missing(leaves)
    batch: Shape = ()
    cores = []
    # While Keras builds, all unknown sizes may have one stand-in, which can't be both n and n+1.
    computed = {each.name for _, core, _ in leaves for each in core if each.is_computed}
    unchecked = computed if computed and is_building() else ()
    for name, whole_core, shape in leaves:
        core = _without(missing, whole_core)
        split = len(shape) - len(core)
        wanted = [
            each.text if (size := each.size_for(sizes)) is None else str(size) for each in core
        ]
        pairs = zip(core, shape[split:], strict=False)
        if split < 0 or not all(_bind(sizes, x, size) or x.name in unchecked for x, size in pairs):
            raise ValueError(
                f"{label} got {name!r} with shape {shape}, but by its signature {signature.text!r} "
                f"that shape must end in ({', '.join(wanted)})."
            )
        if (joined := _broadcast(batch, shape[:split])) is None:
            raise ValueError(
                f"{label} got {name!r} with shape {shape}, whose leading axes {shape[:split]} do not "
                f"broadcast with those of the other inputs, {batch}."
            )
        batch = joined
        cores.append(shape[split:])
    named = {each.name for _, core, _ in leaves for each in core} | set(sizes)
    outputs = [_without(missing, core) for core in signature.outputs]
    for each in (each for core in outputs for each in core):
        if each.scale and each.name not in named:
            raise ValueError(
                f"{label} takes the output dimension {each.name!r} from an input that is None."
            )
        if isinstance(size := each.size_for(sizes), int) and size < 0:
            raise ValueError(
                f"{label} has the output dimension {each.text!r}, which comes out as {size}, since "
                f"{each.name} is {sizes[each.name]}. Pass a longer input."
            )
    return CallShapes(
        batch, cores, [tuple(each.size_for(sizes) for each in core) for core in outputs]
    )


def _missing(leaves: Sequence[tuple[str, Core, Shape]]) -> set[str]:
    """The optional dimensions to leave out. As in NumPy, if one input lacks one, all inputs do."""
    missing: set[str] = set()
    for _, core, shape in leaves:
        for each in core:
            if each.is_optional and len(_without(missing, core)) > len(shape):
                missing.add(each.name)
    return missing


def _without(missing: Collection[str], core: Core) -> Core:
    return tuple(each for each in core if not (each.is_optional and each.name in missing))


def _sizes_from_options(
    signature: Signature, label: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    used = {each.name for core in signature.inputs + signature.outputs for each in core}
    sizes = {name: value for name, value in options.items() if name in used}
    for name, value in sizes.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
            raise ValueError(
                f"{label} uses the option {name!r} as a dimension, so it must be a non-negative "
                f"integer, not {value!r}."
            )
    return {name: int(value) for name, value in sizes.items()}


def _bind(sizes: dict[str, Any], dimension: Dimension, size: Any) -> bool:
    """Learns the name's value from the size, or checks the size against it."""
    if size is None:
        return True
    if dimension.scale and dimension.name not in sizes:
        sizes[dimension.name] = value = (size - dimension.offset) // dimension.scale
        if not isinstance(size, int):  # A symbol may not divide.
            return True
        if value < 0:
            return False
    return bool(size == dimension.size_for(sizes))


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
