"""An identity that refuses, by name, to be run in forward mode or to be exported.

JAX notices both only when it compiles, and does not say which function is at fault.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from multigrad.extend import Tensor

_refuse = Primitive("multigrad_refuse")


def refuse_forward_mode(x: Tensor, message: str) -> Tensor:
    return _refuse.bind(x, message=message, when="differentiated")


def refuse_export(x: Tensor, message: str) -> Tensor:
    return _refuse.bind(x, message=message, when="exported")


def _run(x: Any, *, message: str, when: str) -> Any:
    if when == "run":
        raise NotImplementedError(message)
    return x


def _lower(context: Any, x: Any, *, message: str, when: str) -> list[Any]:
    if when == "exported" and context.module_context.lowering_parameters.for_export:
        raise NotImplementedError(message)
    return [_run(x, message=message, when=when)]


def _tangent(tangent: Tensor, _: Tensor, *, message: str, when: str) -> Tensor:
    """Reverse mode transposes this away. Forward mode runs it."""
    return tangent if when == "exported" else _refuse.bind(tangent, message=message, when="run")


_refuse.def_impl(_run)
_refuse.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_refuse, _lower)
batching.defvectorized(_refuse)
ad.defjvp(_refuse, _tangent)
ad.primitive_transposes[_refuse] = lambda cotangent, _, **__: [cotangent]
