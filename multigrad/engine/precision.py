"""Float64 for the whole process, and a block without TF32."""

import contextlib
from collections.abc import Iterator

from multigrad.base.mode import changed
from multigrad.engine.plugin import plugin

SETTINGS = contextlib.ExitStack()  # Closing it undoes `use_float64`.


def use_float64() -> None:
    """Makes layers, NumPy arrays and Python floats keep 64 bits, for the rest of the process.

    Call it before you make any tensor, layer or optimizer. It sets Keras's `floatx`, its dtype policy
    and its x64 mode, and whatever else the engine needs. complex128 needs it too. MLX has no float64.
    """
    SETTINGS.enter_context(plugin().setting("float64 by default"))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A block in which no product rounds to TF32, in the backend or in foreign code."""
    with plugin().setting("full precision"), changed(is_full_precision=True):
        yield
