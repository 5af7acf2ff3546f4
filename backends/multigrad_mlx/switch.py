"""Turns MLX's compiler off for a while. It has one switch, which all threads share."""

import contextlib
import threading

import mlx.core as mx
from multigrad.extend import mode, noting

from multigrad_mlx.traces import in_transform

_lock, _holders = threading.Lock(), set[int]()  # The threads that want it off.
_was_on = False
_runs: list[None] = []
_noting_runs = mx.compile(lambda x: _runs.append(x))


def without_compiler() -> contextlib.ExitStack:
    """A block in which functions that the user has compiled run their Python code, and cache nothing."""
    recover_from_interrupt()
    blocks = contextlib.ExitStack()
    blocks.enter_context(noting(is_uncompiled=True))
    if threading.get_ident() not in _holders:
        blocks.callback(_release)
        _hold()
    return blocks


def is_switched_off() -> bool:
    recover_from_interrupt()
    return bool(_holders)


def recover_from_interrupt() -> None:
    """Turns the compiler on again if Ctrl-C skipped a block's exit."""
    is_held = threading.get_ident() in _holders
    if is_held and "is_uncompiled" not in mode().notes and not in_transform():
        _release()


def _hold() -> None:
    global _was_on
    with _lock:
        if not _holders:
            _was_on = _is_on()
        _holders.add(threading.get_ident())
        mx.disable_compile()


def _release() -> None:
    with _lock:
        if _was_on and _holders == {threading.get_ident()}:
            mx.enable_compile()
        _holders.discard(threading.get_ident())


def _is_on() -> bool:
    """Whether compiling is on. MLX doesn't say, so this counts the runs of a compiled function."""
    _noting_runs(None)
    _runs.clear()
    _noting_runs(None)
    return not _runs
