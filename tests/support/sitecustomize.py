"""Speeds up each process that a test starts. Python imports a module of this name by itself."""

import atexit
import gc

from shortcuts import take_shortcuts
from unfused import leave_kernels_unfused

# At Python's default of 700, looking for cycles among the engines' objects takes a tenth of the time.
gc.set_threshold(50_000)
atexit.register(gc.freeze)  # Spares the last search.
leave_kernels_unfused()
take_shortcuts()
