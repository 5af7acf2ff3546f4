"""Names that differ between the versions of JAX that multigrad supports."""

import jax.experimental
import jax.extend.core

# JAX 0.8 moved it.
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
# These came to `jax.extend.core` from `jax.core`.
_core = jax.extend.core if hasattr(jax.extend.core, "jaxprs_in_params") else jax.core
find_top_trace, jaxprs_in_params = _core.find_top_trace, _core.jaxprs_in_params
