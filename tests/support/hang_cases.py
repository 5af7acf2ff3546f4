"""What once hung or ran out of memory. Arguments: the number of cores to use, and the cases."""

import faulthandler
import os
import sys

if __name__ == "__main__" and hasattr(os, "sched_setaffinity"):  # Before an engine counts them.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_host_ops import host
from support import BACKEND, close, compiled, numpy, tensor

X = np.ones((4, 1), "float32")


def fork():
    double = host("()->()", lambda x: 2 * x, workers=2)
    close(double(X), 2 * X)
    if BACKEND == "torch":
        from torch.utils.data import DataLoader

        forked = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = DataLoader([X], collate_fn=lambda rows: double(rows[0]), **forked)
        return close(next(iter(loader)), 2 * X)

    def in_child():
        if BACKEND == "mlx":  # The thread that computes MLX's stream is not forked along.
            import mlx.core as mx

            mx.set_default_stream(mx.new_stream(mx.cpu))
        close(double(X), 2 * X)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def a_model_inside_a_host_op():
    inner = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    inner.trainable = False

    def function(a, b):
        return inner.predict(a * b, verbose=0)

    box = host("(1),(1)->(1)", function, gradient=mg.FiniteDifference(), vectorized=True)
    x = keras.Input((1,))
    parts = [keras.layers.Dense(1, None, False, "ones")(x) for _ in range(4)]
    model = keras.Model(x, box(*parts[:2]) + box(*parts[2:]))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, X, verbose=0)
    close(model.weights[0], [[0.8]], 1e-4)


def an_op_inside_a_host_op():
    inner = host("()->()", lambda x: 2 * x)
    outer = host("(n)->(n)", lambda x: numpy(compiled(inner)(ops.convert_to_tensor(x))))
    close(keras.Sequential([keras.Input((1,)), mg.OpLayer(outer)]).predict(X, verbose=0), 2 * X)


def an_unblocked_loop():
    step, z = compiled(host("(n)->(n)", lambda x: x, vectorized=True)), ops.zeros((128, 2048))
    for _ in range(100):
        z = step(z) + 1
    close(z, np.full((128, 2048), 100))


def a_dying_pool():
    pool, never = ThreadPoolExecutor(1), threading.Event()

    def die(x):
        time.sleep(0.1)  # Lets the other rows be queued.
        pool.shutdown(wait=False, cancel_futures=True)
        return x

    with pytest.raises(RuntimeError, match="'host' lost its `workers`"):
        host("()->()", die, workers=pool)(X)
    with pytest.raises(ZeroDivisionError):
        host("()->()", lambda x: 1 / int(x) if x == 0 else never.wait(), workers=2)(
            np.float32([1, 0])
        )
    never.set()


def a_call_that_never_returns():
    with pytest.raises(TimeoutError):
        mg.host_op("()->()", timeout=0.1, workers=2)(lambda x: threading.Event().wait())(1.0)


def ops_that_call_each_other(wrap=lambda op: op):
    """Each counts the nodes of a binary tree of depth x, and leaves the subtrees to the other."""

    def count(other, x):
        return x and 1 + numpy(other(tensor([x - 1] * 2))).sum()

    def meet(other, x):
        if x == 4:  # Each op holds all its workers before it calls the other.
            barrier.wait()
        return count(other, x)

    barrier = threading.Barrier(3)
    first = host("()->()", lambda x: meet(inner, x), name="first")
    second = host("()->()", lambda x: meet(first, x), name="second", workers=2)
    inner = wrap(second)
    close(first(tensor([3, 3, 3])), [7, 7, 7])
    return first, second


def ops_that_call_each_other_from_both_ends():
    first, second = ops_that_call_each_other()
    with ThreadPoolExecutor(1) as pool:
        other_end = pool.submit(lambda: numpy(second(tensor([4, 4]))))
        close(first(tensor(4)), 15)
        close(other_end.result(), [15, 15])


def ops_that_call_each_other_through_compiled_code():
    try:
        ops_that_call_each_other(compiled)
    except Exception as error:  # On torch it finishes, as the call stays on its thread.
        assert "calls itself through compiled code" in str(error)


CASES = {
    1: [an_unblocked_loop, a_model_inside_a_host_op, an_op_inside_a_host_op],
    2: [
        fork,
        a_dying_pool,
        ops_that_call_each_other_from_both_ends,
        ops_that_call_each_other_through_compiled_code,
        a_model_inside_a_host_op,
        an_op_inside_a_host_op,
        a_call_that_never_returns,
    ],
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        faulthandler.dump_traceback_later(60, exit=True)
        globals()[name]()
        print("finished", name, flush=True)
