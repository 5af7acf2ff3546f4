"""Keras layers built on the core."""
