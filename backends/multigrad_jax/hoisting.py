"""Keeps a call in its loop.

Under a gradient, a scan hoists any call whose inputs are the same in each step, even if it has effects.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval
from multigrad.extend import Tensor, call_stack

_varies = Primitive("multigrad_varies")


def held_in_loops(x: Tensor) -> Tensor:
    """The same values, which a scan takes to differ from step to step."""
    return jax.numpy.where(_varies.bind(True), x, x)


def _evaluate_partly(trace: Any, flag: Any) -> Any:
    # Only the call stack tells this partial evaluation from the one that splits off a backward pass.
    is_hoisting = any(frame.f_code.co_name == "_scan_known_hoisting" for frame in call_stack())
    flag = trace.to_jaxpr_tracer(flag)
    return trace.default_process_primitive(
        _varies, [trace.instantiate_const(flag) if is_hoisting else flag], {}
    )


_varies.def_impl(jax.numpy.asarray)
_varies.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_varies, lambda _, flag: [flag])
partial_eval.custom_partial_eval_rules[_varies] = _evaluate_partly
