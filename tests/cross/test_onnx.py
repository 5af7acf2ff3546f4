"""Runs the ONNX cases once on each backend, with all three engines and their converters installed."""

import pytest
from support import BACKENDS, ROOT, SUPPORT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_file_agrees_with_numpy_or_is_refused(backend):
    arguments = "-q", "-p", "no:cacheprovider", "--tb=short", SUPPORT / "onnx_cases.py"
    python("-m", "pytest", *arguments, backend=backend, cwd=ROOT)
