"""Reads a function's jaxpr as a `Program`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from multigrad.extend import Linear, Node, Program, Tensor

from multigrad_jax.versions import scan_layout

_LINEAR = Linear.by_name(
    (
        Linear.ALL,
        "add add_any complex concatenate pad stack sub",
    ),
    (
        Linear.FIRST,
        "broadcast_in_dim conj convert_element_type copy cumsum device_put div dynamic_slice fft "
        "gather imag multigrad_refuse name neg real reduce_precision reduce_sum reduce_window_sum "
        "reshape reshard rev select_and_gather_add select_and_scatter_add sharding_constraint slice "
        "split squeeze stop_gradient tile transpose unstack",
    ),
    (Linear.SECOND, "triangular_solve"),
    (Linear.EITHER, "conv_general_dilated dot_general mul"),
    (Linear.ALL_BUT_FIRST, "select_n"),
    ([{0, 1}], "dynamic_update_slice"),
    ([{0, 2}], "scatter scatter-add scatter-sub scatter_add scatter_sub"),
)
_CALLS = ("checkpoint", "closed_call", "jit", "pjit", "remat2")
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def record(
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Program:
    # A new function, as JAX would not run one that it has traced before.
    jaxpr = jax.make_jaxpr(lambda *both: list(function(*both)))(list(inputs), list(constants))
    nodes = [Node("input", size=_size(x)) for x in inputs]
    return Program(nodes, _inlined(jaxpr, [*nodes, *(Node.constant() for _ in constants)]))


def _inlined(closed: Any, arguments: Sequence[Node]) -> list[Node]:
    jaxpr = getattr(closed, "jaxpr", closed)
    nodes = dict(zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ())), strict=True))
    nodes.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Node]:
        return [_constant(x.val) if isinstance(x, Literal) else nodes[x] for x in atoms]

    for equation in jaxpr.eqns:
        nodes.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _constant(value: Any) -> Node:
    return Node.constant(not isinstance(value, jax.Array) and not np.any(value))


def _size(x: Any) -> int:
    return math.prod(n for n in getattr(x, "shape", ()) if isinstance(n, int))


def _results(equation: Any, arguments: list[Node]) -> list[Node]:
    name, parameters = equation.primitive.name, equation.params
    sizes = [_size(y.aval) for y in equation.outvars]
    if name in _CALLS:
        return _inlined(parameters.get("jaxpr") or parameters["call_jaxpr"], arguments)
    if name in _CUSTOM_CALLS:
        results = _inlined(parameters["call_jaxpr"], arguments)
        return [Node("a custom gradient", [y], Linear.ALL, is_hidden=True) for y in results]
    if name == "cond":
        branches = [_inlined(branch, arguments[1:]) for branch in parameters["branches"]]
        columns = zip(*branches, strict=True)
        return [Node(name, [arguments[0], *each], Linear.ALL_BUT_FIRST) for each in columns]
    if name == "scan":
        start, count = scan_layout(equation)
        end = start + count
        carry = [Node(name, [x], Linear.ALL) for x in arguments[start:end]]
        results = _inlined(parameters["jaxpr"], [*arguments[:start], *carry, *arguments[end:]])
        stacks = zip(results[len(carry) :], sizes[len(carry) :], strict=True)
        return _closed(carry, results) + [Node(name, [y], Linear.ALL, size=n) for y, n in stacks]
    if name == "while":
        start, end = (
            parameters["cond_nconsts"],
            parameters["cond_nconsts"] + parameters["body_nconsts"],
        )
        carry = [Node(name, [x], Linear.ALL) for x in arguments[end:]]
        goes_on = _inlined(parameters["cond_jaxpr"], [*arguments[:start], *carry])
        _closed(carry, _inlined(parameters["body_jaxpr"], [*arguments[start:end], *carry]))
        return [Node(name, [*goes_on, x], Linear.SECOND) for x in carry]
    groups = _LINEAR.get(name, ())
    if name == "custom_linear_solve":
        groups = [range(sum(parameters["const_lengths"]), len(arguments))]
    if name == "convert_element_type" and _rounds(equation):
        groups = ()
    return [Node(name, arguments, groups, name == "stop_gradient", size) for size in sizes]


def _closed(carry: list[Node], results: Sequence[Node]) -> list[Node]:
    """Makes each of a loop's carried values depend on what its body gives for it."""
    for node, result in zip(carry, results, strict=False):
        node.arguments.append(result)
    return carry


def _rounds(cast: Any) -> bool:
    dtypes = (x.aval.dtype for x in (*cast.invars, *cast.outvars))
    return [jax.dtypes.issubdtype(each, np.inexact) for each in dtypes] == [True, False]
