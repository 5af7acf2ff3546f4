"""Declarations, checks and transforms, written once for every engine."""
