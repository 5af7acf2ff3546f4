import gc
import signal
import threading

import pytest


@pytest.fixture
def ctrl_c():
    """A function that interrupts the main thread with a real signal."""
    # A background job ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in a finalizer, as of another test's graph.
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    gc.enable()
    signal.signal(signal.SIGINT, handler)
