"""Errors in a host function reach the user, and are retried on request."""

import time
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import pytest
from keras import ops
from sample_host_ops import Refused, checked_sqrt, host
from support import close, numpy, tensor


def test_the_users_message_shows_and_the_op_goes_on(run):
    both = run(
        mg.value_and_grad(host("()->()", checked_sqrt, lambda dy, output: dy / (2 * output)))
    )
    with pytest.raises(Exception, match="no root of a negative"):
        numpy(both(tensor(-1))[0])
    close(ops.stack(both(tensor(9))), [3, 1 / 6])


@pytest.mark.parametrize("workers", [1, 4])
def test_retries_repeat_only_failed_calls_on_fresh_arguments(workers):
    calls = []

    def flaky(x):
        calls.append(float(x))
        if x == 1 and calls.count(1) % 3:
            x += 100
            raise Refused(1, "busy")
        return x

    close(host("()->()", flaky, retries=2, workers=workers)(tensor([0, 1, 2])), [0, 1, 2])
    assert sorted(calls) == [0, 1, 1, 1, 2]
    with pytest.raises(Refused):
        host("()->()", flaky, retries=1, workers=workers)(tensor([0, 1, 2]))


def test_ctrl_c_starts_no_further_calls(ctrl_c):
    calls = []

    def slow(x):
        calls.append(x)
        if x == 10:
            ctrl_c()
        time.sleep(0.05)
        return x

    op = host("()->()", slow, workers=2, retries=5)
    with pytest.raises(KeyboardInterrupt):
        op(ops.arange(200.0))
    close(op(ops.ones(2)), [1, 1])  # This waits behind anything left in the queue.
    assert len(calls) < 100


def test_retries_give_up_on_a_dead_server_together():
    calls = []
    dead = host("()->()", lambda x: calls.append(x) or checked_sqrt(x), workers=4, retries=2)
    with pytest.raises(Refused):
        dead(-ops.ones(200))
    assert len(calls) < 30


def test_a_failure_stops_the_queue_even_while_the_caller_is_busy():
    class KeepsTheCaller(ThreadPoolExecutor):
        def submit(self, *args):
            job = super().submit(*args)
            job.exception()
            return job

    calls = []
    with KeepsTheCaller(1) as pool, pytest.raises(Refused):
        host("()->()", lambda x: calls.append(x) or checked_sqrt(x), workers=pool)(
            tensor([1, -1, 4])
        )
    assert calls == [1, -1]
