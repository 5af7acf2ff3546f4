"""Names that differ between the versions of JAX that multigrad supports."""

import jax.experimental

# JAX 0.8 moved it.
enable_x64 = getattr(jax, "enable_x64", None) or jax.experimental.enable_x64
