import sys

import pytest
from multigrad.engine.plugin import plugin
from multigrad.extend import Plugin, Replicas
from multigrad.extend.conformance import check_plugin
from support import IS_STATELESS


@pytest.mark.slow
def test_the_plugin_conforms_and_a_broken_one_does_not(monkeypatch):
    assert len(check_plugin()) == 46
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
    unused = {*verbs_of(Plugin), *verbs_of(Replicas)} - used
    assert unused == (set() if IS_STATELESS else {"trainer_function"})
