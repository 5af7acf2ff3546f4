"""Ctrl-C may land at any call. Wherever it does, nothing of multigrad's stays open."""

import functools
import gc
import itertools
import sys

import multigrad as mg
import keras
import pytest
from keras import ops
from multigrad.base.mode import Mode, mode
from multigrad.engine.plugin import plugin
from sample_ops import declare
from support import BACKEND, tensor


def is_ours(frame):
    """Also a `with` block's own entry and exit, which Python's library or Keras runs for us."""
    names = [each.f_globals.get("__name__", "") for each in (frame, frame.f_back)]
    is_block = frame.f_code.co_name in ("__enter__", "__exit__") and names[1].startswith(
        "multigrad"
    )
    return names[0].startswith("multigrad") or (
        is_block and names[0].startswith(("keras", "contextlib"))
    )


def interrupted(function, point):
    """Interrupts the function at that one of the points where Python handles signals, if it has so many."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and is_ours(frame) and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return None


def by_weights(w):
    return mg.grad(lambda: w * w, wrt=w)


def lifted(w):
    pure, _ = mg.lift(lambda: w * w)
    return lambda: pure([tensor(2)])


def compiled(w):
    return functools.partial(mg.jit(lambda x: x * w), 1.0)


def first_call_of_an_op(w):
    return lambda: declare(lambda x: x * x)(w)


# An interrupt that lands in a finalizer is dropped.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("make", [by_weights, lifted, compiled, first_call_of_an_op])
def test_assignments_still_happen_after_an_interrupt(make):
    w = keras.Variable(1.0)
    function, before = make(w), mode()
    function()
    kept = []  # As a notebook keeps the last traceback, and with it any generator that was left open.
    for point in itertools.count():
        kept.append(interrupted(function, point))
        if kept[-3:] == [None] * 3:
            break
        w.assign(point)
        assert float(ops.convert_to_numpy(w._value)) == point and mode() is before
    assert len(kept) > 30
    is_traced = mg.jit(lambda x: x + float(plugin().is_tracing()))(0.0)
    assert float(is_traced) == (BACKEND != "torch")  # The compiler is still on.
    kept.clear()
    gc.collect()
    w.assign(-1)
    assert float(ops.convert_to_numpy(w._value)) == -1 and mode()._replace(handlers={}) == Mode()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_compiled_call_undoes_no_earlier_write():
    w = keras.Variable(0.0)
    add = mg.jit(lambda x: w.assign_add(x))
    for point in itertools.count():
        add(1.0)
        w.assign(100)
        interrupt = interrupted(lambda: add(1.0), point)
        assert float(w.numpy()) in (100, 101)
        if interrupt is None:
            break
    assert point > 30
