"""Where a rule finds each name that it asks for, among a call's inputs and results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from multigrad.base import nests
from multigrad.base.cache import Cache
from multigrad.core.checks import check_complex, checked_once
from multigrad.core.declaration import Declaration
from multigrad.engine.rule import Tensors
from multigrad.engine.tensors import Spec

# A host op's own backward asks for the built-in values by these names, which no user's can hide.
OUTPUT, NEEDS = "<output>", "<needs>"
_DISCRETE = ("int", "uint", "bool")


class SavedForm(NamedTuple):
    """The form of the saved values that the rules name.

    Attributes:
        is_tensor: Whether each leaf is a tensor.
        hides_tensors: Whether any other leaf, such as a pullback, might refer to tensors.
    """

    structure: nests.Structure = None
    is_tensor: tuple[bool, ...] = ()
    hides_tensors: bool = False


class Layout:
    """The form of a call's results, and where each value that a rule may name is found.

    Positions count through the inputs, the outputs, the saved tensors, and then the saved values
    that are not tensors.
    """

    def __init__(
        self,
        declaration: Declaration,
        structure: nests.Structure,
        input_specs: Sequence[Spec],
        output_structure: nests.Structure,
        saved_form: SavedForm,
        results: Tensors,
    ) -> None:
        saved_structure, is_tensor, hides_tensors = saved_form
        self.hides_tensors = hides_tensors
        self.output_structure, self.output_count = output_structure, nests.size(output_structure)
        specs = [Spec.of(y) for y in results]
        self.outputs, saved = specs[: self.output_count], specs[self.output_count :]
        self.saved_count = len(saved)
        check_complex(declaration, self.outputs, nests.paths(output_structure, "output"))
        # The (position, axis) of each size that is known only at run time.
        self.open_axes = [
            (position, axis)
            for position, spec in enumerate([*input_specs, *self.outputs])
            for axis, size in enumerate(spec.shape)
            if size is None
        ]

        inputs = range(len(input_specs))
        outputs = range(inputs.stop, inputs.stop + self.output_count)
        saved_tensors = range(outputs.stop, outputs.stop + len(saved))
        constants = range(saved_tensors.stop, saved_tensors.stop + is_tensor.count(False))
        following = {True: iter(saved_tensors), False: iter(constants)}
        saved_positions = [next(following[flag]) for flag in is_tensor]

        # A later entry hides an earlier one, so the user's own names hide the built-in ones.
        output = nests.unflatten(output_structure, outputs)
        places = {name: output for name in ("output", OUTPUT) if name not in declaration.options}
        places.update(zip(declaration.inputs, nests.unflatten(structure, inputs), strict=True))
        places.update(nests.unflatten(saved_structure, saved_positions) or {})

        # A higher derivative through a saved float runs the forward again, on all the inputs.
        may_rerun = hides_tensors or any(not spec.dtype.startswith(_DISCRETE) for spec in saved)
        named = nests.flatten([places[name] for name in declaration.wanted if name in places])[0]
        # The positions of the tensors to keep for the rules, in order.
        self.kept = sorted({*named, *(inputs if may_rerun else ())}.difference(constants))
        self.arguments = {
            kind: Arguments(declaration, kind, places, [*self.kept, *constants])
            for kind in declaration.rules
        }
        self.linear_rules: Cache[bool] = Cache()  # The uses of a rule that are known to be linear.


class Arguments:
    """How to fill the names that one rule asks for.

    Attributes:
        function: The user's rule, wrapped in a purity check until one call has passed that.
        leaves: Each name of one value, with its index among the kept tensors and then the constants.
        nests: Each name of a nest, with its structure and such indices.
        options: The names of options.
        names_of_needs: The names under which the rule asks which inputs need a gradient.
    """

    def __init__(
        self,
        declaration: Declaration,
        kind: str,
        places: Mapping[str, Any],
        available: Sequence[int],
    ) -> None:
        """`places` maps each name to its nest of positions. The rule's values are at `available`."""
        rule = declaration.rules[kind]
        self.function = checked_once(declaration, kind, self._skip_check)
        found = {name: nests.flatten(places[name]) for name in rule.wanted if name in places}
        index_of = {position: index for index, position in enumerate(available)}
        sources = [
            (name, structure, [index_of[position] for position in positions])
            for name, (positions, structure) in found.items()
        ]
        self.leaves = [(name, at[0]) for name, structure, at in sources if structure == nests.LEAF]
        self.nests = [source for source in sources if source[1] != nests.LEAF]
        rest = [name for name in rule.wanted if name not in places]
        self.options = [name for name in rest if name in declaration.options]
        self.names_of_needs = {"needs", NEEDS}.intersection(rest).difference(declaration.options)

    def _skip_check(self, function: Callable[..., Any]) -> None:
        self.function = function
