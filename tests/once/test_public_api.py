"""Pins the public names and signatures. A released line may only gain options."""

import inspect
import re

import multigrad as mg
from multigrad import extend
from multigrad.extend import conformance
from support import ROOT


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))


def members(cls):
    """Those that a class adds to its public bases."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("keras")]
    if mg.FlatOptimizer in cls.__mro__[1:]:
        return []
    ours = [base for base in cls.__mro__ if base.__module__.startswith("multigrad")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    names = {name for name in names if name[0] != "_"}
    return sorted(names.difference(*map(dir, bases)))


def describe(path, value):
    if inspect.ismodule(value):
        for name in sorted(value.__all__):
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif not getattr(value, "__module__", "").startswith("multigrad") or not callable(value):
        yield path
    elif not inspect.isclass(value):
        yield path + signature(value)
    else:
        is_made_by_users = inspect.isfunction(value.__init__) and value not in (mg.Op, extend.Rule)
        yield path + (signature(value.__init__) if is_made_by_users else "")
        for name in members(value):
            member = getattr(value, name, None)
            is_method = inspect.isroutine(member) and callable(member)
            yield f"{path}.{name}{signature(member) if is_method else ''}"


def public_api():
    roots = {"mg": mg, "mg.extend": extend, "mg.extend.conformance": conformance}
    lines = [line for path, value in roots.items() for line in describe(path, value)]
    return [re.sub(r"\(self,? ?", "(", line) for line in lines]


def pinned(name):
    return (ROOT / "tests" / name).read_text("utf-8").splitlines()


def released():
    return pinned("public_api.txt") + pinned("public_api_0.2.txt")


def keeps(released, now):
    """Whether `now` is the released line, but for optional arguments at the end."""
    for ending in (", **kwargs)", ")"):
        if released.endswith(ending) and now.endswith(ending):
            start = re.escape(released.removesuffix(ending))
            return re.fullmatch(rf"{start}(, \*|, \w+=[^,]+)*{re.escape(ending)}", now)
    return released == now


def test_released_names_and_signatures_stay():
    now = public_api()
    assert not [line for line in released() if not any(keeps(line, x) for x in now)]


def test_what_is_new_is_pinned():
    added = set(public_api()).difference(released())
    assert added == set(pinned("public_api_added.txt"))


def test_reprs():
    @mg.host_op("(n)->(n)", name="halve")
    def halve(x, *, by=2):
        return x / by

    assert repr(halve.with_options(by=3)) == "<host op halve(x, by=3)>"
    assert "op=<op multigrad.spike(v)>" in repr(mg.OpLayer(mg.ops.spike))
    assert repr(mg.optimizers.LBFGS(5)) == "LBFGS(memory=5)"
    assert repr(mg.random.Initializer(seed=1)) == "Initializer('glorot_uniform', seed=1)"
