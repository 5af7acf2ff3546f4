"""The cases run in a new process, which ends itself after a minute without progress."""

import functools

import pytest
from hang_cases import CASES
from support import python

pytestmark = pytest.mark.slow


@functools.cache
def run_on(cores):
    names = [case.__name__ for case in CASES[cores]]
    # No engine can be forked once it has started a GPU.
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return python("hang_cases.py", cores, *names, check=False, timeout=600, **on_cpu)


@pytest.mark.parametrize(
    ("cores", "name"), [(cores, case.__name__) for cores in CASES for case in CASES[cores]]
)
def test_a_host_call_does_not_deadlock(cores, name):
    result = run_on(cores)
    assert f"finished {name}" in result.stdout, result.stderr[-4000:]


def test_a_call_that_hangs_lets_the_program_end():
    result = run_on(2)
    assert "finished a_call_that_never_returns" in result.stdout
    assert result.returncode == 0, result.stderr[-4000:]
