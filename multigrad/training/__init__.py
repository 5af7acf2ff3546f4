"""A model whose steps are written once, for every backend."""
