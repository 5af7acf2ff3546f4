"""Ops whose forward and backward are plain Python on NumPy arrays."""
