"""Derivatives of any function or model, by JAX's conventions, on any engine."""
