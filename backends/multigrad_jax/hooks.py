"""This plugin's rows of the table of hooks."""

import jax
from jax._src.interpreters import ad
from jax.extend.core.primitives import cond_p, scan_p, while_p
from multigrad.extend import BACKEND_OPS, ESCAPES, Hook

_WAYS_OUT = ("__array__", "__float__", "__complex__", "item", "tolist")
ESCAPES.add(*((jax.core.Tracer, name) for name in _WAYS_OUT))
COUNTED_LOOPS = Hook(
    "jax: counted loops",
    "jax2onnx's `fori_loop` takes only constant bounds.",
    (BACKEND_OPS.core, "fori_loop"),
)
SOLVES = Hook(
    "jax: solves",
    "jax2onnx would fail once the trace is over, and name only a primitive.",
    (BACKEND_OPS.linalg, "solve"),
)
EAGER_LOOPS = {
    loop: Hook(
        f"jax: eager {loop.name}",
        "JAX compiles an eager loop or branch anew at each call, derivatives too, and keeps each result.",
        (loop, "impl"),
    )
    for loop in (scan_p, while_p, cond_p)
}
COTANGENT_SUMS = Hook(
    "jax: cotangent sums",
    "A scan gives the symbolic zero of a whole stack to each step, whose check of its shape then fails.",
    *([(ad.ValAccum, "accum")] if hasattr(ad, "ValAccum") else []),
)
CUSTOM_GRADIENTS = Hook(
    "jax: custom gradients",
    "One that is not linear would be transposed unchecked, and under a map run once for all rows.",
    (jax.custom_vjp, "__call__"),
)
