"""On a GPU a compiled call returns at once, and an error in its host code comes at a later read."""

from collections.abc import Callable
from typing import Any

import jax

# What orders each thread's calls that have effects. `jax.effects_barrier` clears it only if none failed.
from jax._src.dispatch import runtime_tokens


def finished(run: Callable[[], Any]) -> Any:
    """Waits for the results. A failure is raised here, and by no later call."""
    try:
        return jax.block_until_ready(run())
    except Exception:
        for tokens in (runtime_tokens.current_tokens, runtime_tokens.output_runtime_tokens):
            for key, token in list(tokens.items()):
                try:
                    token.block_until_ready()
                except Exception:
                    del tokens[key]
        raise
