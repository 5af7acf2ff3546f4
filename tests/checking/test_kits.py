import itertools
import sys

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.base.keras_internals import is_building
from multigrad.engine.plugin import plugin
from multigrad.extend import Plugin, Replicas
from multigrad.extend.conformance import check_plugin
from sample_host_ops import host
from sample_ops import declare, dense, rounded, softplus
from support import BACKEND, python

X = np.float32([[0.3, -1.2], [2.1, 0.7]])


def test_check_op_passes_right_ops():
    mg.testing.check_op(softplus, X, order=2)
    mg.testing.check_op(dense.with_options(activation="tanh"), X, X / 2, X[0])
    mg.testing.check_op(rounded, X, order=0)
    mg.testing.check_op(host("(n)->()", lambda x: x @ x, lambda dy, x: 2 * dy * x), X)


def drifting():
    counter = itertools.count()
    return declare(lambda x: x + next(counter), lambda dy: dy)


def differs_when_traced(x):
    try:
        return x + 0 * ops.convert_to_numpy(x)[0, 0]
    except Exception:
        return x + 1


@pytest.mark.parametrize(
    ("make", "check"),
    [
        (drifting, "purity"),
        (lambda: rounded, "gradients"),
        (lambda: declare(differs_when_traced, lambda dy: dy), "compiling"),
        (
            lambda: declare(lambda x: x[:1] if is_building() else x, lambda dy: dy),
            "symbolic shapes",
        ),
        (lambda: declare(lambda x: x, lambda dy: dy, name=None), "saving"),
        (lambda: declare(lambda x: x * 1e5 / 1e5, lambda dy: dy), "mixed precision"),
    ],
)
def test_check_op_names_a_planted_fault(make, check):
    if (BACKEND, check) == ("torch", "compiling"):
        pytest.importorskip("torch", "2.13")  # Before that, an op is never traced.
    with pytest.raises(AssertionError, match=f"fails the check of {check}"):
        mg.testing.check_op(make(), X)


def test_the_plugin_conforms_and_a_broken_one_does_not(monkeypatch):
    assert len(check_plugin()) == 27
    monkeypatch.setattr(plugin(), "custom_vjp", lambda rule, inputs: rule.forward(inputs))
    with pytest.raises(AssertionError, match="the_rule_replaces_the_slope"):
        check_plugin()


def verbs_of(contract):
    return [name for name in dir(contract) if name[0] != "_"]


def test_the_conformance_suite_uses_every_verb(monkeypatch):
    used = set()

    def note(self, name):
        if sys._getframe(1).f_globals["__name__"].startswith("multigrad."):
            used.add(name)
        return object.__getattribute__(self, name)

    for part in (plugin(), plugin().replicas):
        monkeypatch.setattr(type(part), "__getattribute__", note, raising=False)
    check_plugin()
    assert not {*verbs_of(Plugin), *verbs_of(Replicas)} - used


def test_recording_does_nothing_in_a_plain_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.testing.record("anything", object())
    mg.testing.record_model(model := keras.Sequential([keras.layers.Dense(1)]), X)
    assert not model.built and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_backend_is_not_a_comparison():
    arguments = ["-m", "multigrad", "compare", __file__, "--backends", BACKEND]
    result = python(*arguments, backend="nonsense", check=False)
    assert result.returncode == 2
    assert "at least two backends" in result.stderr and "Traceback" not in result.stderr
