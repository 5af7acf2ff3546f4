"""Python imports this in each process that a test starts. It saves over a second in each."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
