"""A foreign op: one engine's code, differentiated by that engine, on any backend."""

from collections.abc import Callable
from typing import Any, ParamSpec

from multigrad.base import nests
from multigrad.core.declaration import Declaration, DeclaredRule
from multigrad.core.op import Op, declare
from multigrad.engine.guests import require_guest
from multigrad.foreign.code import ForeignCode

P = ParamSpec("P")


def foreign_op(engine: str, *, name: str | None = None) -> Callable[[Callable[P, Any]], Op[P]]:
    """Declares an op that is written for one engine, and runs on every backend.

    It needs no backward: that engine differentiates it, to any order. As for `op`, parameters before
    `*` are inputs and those after it are options.

    Args:
        engine: "jax", "torch" or "tensorflow". The function gets and returns that engine's tensors.
        name: As for `op`.
    """
    require_guest(engine, "`foreign_op`")
    return lambda function: declare(ForeignDeclaration(function, name, engine))


class ForeignDeclaration(Declaration):
    kind = "Foreign op"
    is_direct = True
    forward_hint = ""

    def __init__(self, function: Callable[..., Any], name: str | None, engine: str) -> None:
        super().__init__(function, name)
        self.code = ForeignCode(engine, function, self.label, self.inputs)
        self.forward = self._forward

    def supports_jit(self) -> bool:
        return self.code.supports_jit()

    def set_rule(self, kind: str, rule: DeclaredRule) -> None:
        """With a rule of its own, it is a plain op whose forward is foreign."""
        super().set_rule(kind, rule)
        self.is_direct = False

    def _forward(self, /, *arguments: Any, **options: Any) -> Any:
        inputs, structure = nests.flatten(arguments)
        return self.code.kind_of(inputs, structure, options)(inputs)
