"""An identity that refuses, by name, to be run in forward mode.

JAX notices forward mode only when it compiles, and does not say which function is at fault.
"""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from multigrad.extend import Tensor, Unsupported

_refuse = Primitive("multigrad_refuse")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_forward_mode(values: list[Tensor], message: str) -> list[Tensor]:
    """Returns the values. Only their tangents get the primitive, which a converter would not know."""
    return values


def _with_tangents(message: str, primals: Any, tangents: Any) -> tuple[list[Tensor], list[Any]]:
    """Reverse mode transposes the primitive away. Forward mode runs it."""
    return refuse_forward_mode(*primals, message), [
        dx if isinstance(dx, SymbolicZero) else _refuse.bind(dx, message=message)
        for dx in tangents[0]
    ]


refuse_forward_mode.defjvp(_with_tangents, symbolic_zeros=True)


def _run(*_: Any, message: str) -> Any:
    raise Unsupported(message)


_refuse.def_impl(_run)
_refuse.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_refuse, _run)
batching.defvectorized(_refuse)
ad.defjvp(_refuse, lambda tangent, _, **parameters: _refuse.bind(tangent, **parameters))
ad.primitive_transposes[_refuse] = lambda cotangent, _, **__: [cotangent]
