"""Full float32 products, for JAX as the backend and as a guest."""

from contextlib import AbstractContextManager
from typing import Any

import jax


def without_tf32() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")
