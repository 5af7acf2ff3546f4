"""Loops that own an objective, and run an optimizer on it to the end."""
