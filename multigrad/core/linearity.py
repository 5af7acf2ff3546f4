"""Whether an op's rule is linear in its first argument, as forward mode needs.

The answer is read from the rule's operations, so it holds for all values, compiled or not.
"""

from collections.abc import Sequence

from multigrad.base import nests
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import is_building
from multigrad.core.call import Call
from multigrad.core.checks import PLAIN
from multigrad.core.declaration import BACKWARD, RULE_NAMES, Linearity
from multigrad.engine.plugin import plugin
from multigrad.engine.programs import read_linearity
from multigrad.engine.rule import Backward, Gradients, Tensor, Tensors

_REMEDY = "If it is linear, pass `linear=True` to `multigrad.op`."
_OTHER_WAYS = " If not, declare a rule with the op's `jvp` decorator, or use reverse mode."


def require_linear(
    call: Call,
    kind: str,
    rule: Backward,
    residuals: Tensors,
    given: Gradients,
    needs: Sequence[bool],
) -> None:
    """Refuses forward mode, unless `rule`, which runs the op's rule of this kind, is linear in `given`."""
    op = call.declaration
    if op.linearity in (Linearity.LINEAR, Linearity.OPAQUE) or is_building():
        return
    used = [index for index, each in enumerate(given) if each is not None]
    # Saved Python values can steer a rule too.
    is_plain = not call.layout.hides_tensors and all(isinstance(x, PLAIN) for x in call.constants)
    key = (kind, tuple(used), tuple(needs), *call.constants) if is_plain else None
    if call.layout.linear_rules.find(key):
        return

    def flat(inputs: Tensors, constants: Tensors) -> list[Tensor]:
        results = rule(constants, nests.replaced(given, used, inputs), needs)
        wanted = needs if kind == BACKWARD else [True] * len(results)
        return [y for y, flag in zip(results, wanted, strict=True) if flag and y is not None]

    variable, inputs = "dy" if kind == BACKWARD else "dx", [given[index] for index in used]
    reason, is_general = read_linearity(
        lambda: plugin().record(flat, inputs, residuals), variable, is_transposed=kind == BACKWARD
    )
    if reason:
        raise Unsupported.of(
            "forward-mode",
            f"{op.label} has no forward mode, as its {RULE_NAMES[kind]} is not linear in {variable}, or "
            f"can't be shown to be: {reason}. {_REMEDY}{_OTHER_WAYS if kind == BACKWARD else ''}",
        )
    if key and is_general:
        call.layout.linear_rules.keep(key, True)
