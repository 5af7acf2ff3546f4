"""multigrad's plugin for JAX."""
