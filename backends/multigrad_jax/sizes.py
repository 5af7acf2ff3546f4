"""In an export, sizes are symbols. Checks on them must wait until the exported model is run."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

# Only this private check is carried into an export.
from jax._src.export.shape_poly import shape_assertion
from multigrad.extend import Plugin


class JaxSizes(Plugin):
    def require_at_most(self, size: Any, limit: int, message: str) -> None:
        if not jax.export.is_symbolic_dim(size):
            return super().require_at_most(size, limit, message)
        return require_in_export(jax.numpy.asarray(size) <= limit, message)


def require_in_export(condition: Any, message: str) -> None:
    """`condition` may depend on symbolic sizes, but not on values."""
    template = message.replace("{", "(").replace("}", ")")
    shape_assertion(jnp.asarray(condition), error_message=template)


def is_saving_gradients() -> bool:
    """Writing a SavedModel traces every gradient, though no one has asked for it yet."""
    context = sys.modules.get("tensorflow.python.saved_model.save_context")
    return context is not None and context.in_save_context()
