import threading
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from support import close

X = np.float32([[0.5, 1, 2], [3, 4, 6]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "workers", [1, 2, ThreadPoolExecutor(1)], ids=["alone", "threads", "executor"]
)
def test_a_call_that_hangs_fails_and_blocks_nothing(workers):
    release, hangs = threading.Event(), []

    def simulate(x):
        if hangs and hangs.pop():
            release.wait()
        return 2 * x

    op, patient = (
        mg.host_op("(n)->(n)", timeout=0.5, retries=n, workers=workers)(simulate) for n in (0, 2)
    )
    model = keras.Sequential([keras.Input((3,)), mg.OpLayer(op)])
    try:
        hangs[:] = [True]
        with pytest.raises(TimeoutError, match=r"simulate' took more than its `timeout` of 0\.5 s"):
            model.predict(X[:1], verbose=0)
        close(model.predict(X, verbose=0), 2 * X)
        hangs[:] = [True, True]
        close(patient(X[0]), 2 * X[0])
    finally:
        release.set()


@pytest.mark.parametrize("timeout", [0, -1, "1", True, float("nan")])
def test_a_bad_timeout(timeout):
    with pytest.raises(ValueError, match="`timeout="):
        mg.host_op("()->()", timeout=timeout)(np.sin)
