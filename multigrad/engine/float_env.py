"""Engines flush subnormal floats to zero on their own threads, which would change NumPy's answers."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_C = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
_Environment = ctypes.c_uint64 * 16  # Larger than any platform's fenv_t.
_ordinary = _Environment()
_C.fegetenv(_ordinary)


@contextlib.contextmanager
def ordinary_floats() -> Iterator[None]:
    """Runs the block in the floating-point environment of the thread that imported multigrad."""
    current = _Environment()
    _C.fegetenv(current)
    _C.fesetenv(_ordinary)
    try:
        yield
    finally:
        _C.fesetenv(current)
