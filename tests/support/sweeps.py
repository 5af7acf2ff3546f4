"""Takes cases out of the default run on the backends where they cost most."""

from fnmatch import fnmatchcase

import pytest
from support import BACKEND


def sweep_on(backends, *cases):
    """On these backends, marks as `sweep` the cases whose ids match a pattern, or else all of them.

    Unlike `pytest.param`, it reaches one combination of parameters, and those of fixtures.
    """
    return pytest.mark.sweep_cases(*(cases or ["*"]) if BACKEND in backends.split() else ())


def is_swept(item):
    case = item.callspec.id if hasattr(item, "callspec") else ""
    marks = item.iter_markers("sweep_cases")
    return any(fnmatchcase(case, pattern) for mark in marks for pattern in mark.args)
