"""This plugin's rows of the table of hooks."""

import jax
from multigrad.extend import BACKEND_OPS, ESCAPES, Hook

ESCAPES.add((jax.core.Tracer, "__array__"), (jax.core.Tracer, "__float__"))
BRANCHES = Hook(
    "jax: branches",
    "A value that a branch assigns would leak from its trace.",
    (BACKEND_OPS.core, "cond"),
    (BACKEND_OPS, "cond"),  # Keras's optimizers call it by this name.
)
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
CUSTOM_GRADIENTS = Hook(
    "jax: custom gradients",
    "One that is not linear would be transposed unchecked, and under a map run once for all rows.",
    (jax.custom_vjp, "__call__"),
)
