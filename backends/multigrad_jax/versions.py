"""Names that differ between the versions of JAX that multigrad supports."""

import jax.experimental

# JAX 0.8 moved it.
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
