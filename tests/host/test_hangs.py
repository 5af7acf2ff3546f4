"""Each case runs in a new process, which ends itself after a minute without progress."""

import functools

import pytest
from hang_cases import CASES
from support import python

pytestmark = pytest.mark.slow


@functools.cache
def run_on(cores):
    return python("hang_cases.py", cores, *(case.__name__ for case in CASES[cores]), check=False)


@pytest.mark.parametrize(
    ("cores", "name"), [(cores, case.__name__) for cores in CASES for case in CASES[cores]]
)
def test_it_finishes(cores, name):
    result = run_on(cores)
    assert f"finished {name}" in result.stdout, result.stderr[-4000:]
