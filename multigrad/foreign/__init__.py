"""Another engine's code as an op or a layer."""
