"""Keras variables and models, seen as values."""
