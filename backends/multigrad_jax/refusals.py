"""An identity that refuses, by name, to be run in forward mode.

JAX notices forward mode only when it compiles, and does not say which function is at fault.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from multigrad.extend import Tensor

_refuse = Primitive("multigrad_refuse")


def refuse_forward_mode(x: Tensor, message: str) -> Tensor:
    return _refuse.bind(x, message=message, is_tangent=False)


def _run(x: Any, *, message: str, is_tangent: bool) -> Any:
    if is_tangent:
        raise NotImplementedError(message)
    return x


def _tangent(tangent: Tensor, _: Tensor, *, message: str, is_tangent: bool) -> Tensor:
    """Reverse mode transposes this away. Forward mode runs it."""
    return _refuse.bind(tangent, message=message, is_tangent=True)


_refuse.def_impl(_run)
_refuse.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_refuse, lambda _, x, **parameters: [_run(x, **parameters)])
batching.defvectorized(_refuse)
ad.defjvp(_refuse, _tangent)
ad.primitive_transposes[_refuse] = lambda cotangent, _, **__: [cotangent]
