from importlib.util import find_spec

import pytest
from support import BACKEND, GUESTS


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name == BACKEND else pytest.mark.extras)
        for name in GUESTS
        if find_spec(name)
    ]
)
def engine(request):
    """Each installed engine, as the one that the foreign code is written for."""
    return request.param
