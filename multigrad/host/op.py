"""`host_op`, the decorator."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, ParamSpec

from multigrad.core.op import Op, declare
from multigrad.host.declaration import HostDeclaration
from multigrad.host.finite_difference import FiniteDifference
from multigrad.host.spsa import SPSA

P = ParamSpec("P")


def host_op(
    signature: str,
    *,
    name: str | None = None,
    gradient: FiniteDifference | SPSA | None = None,
    dtype: Any = None,
    vectorized: bool = False,
    workers: int | Executor = 1,
    retries: int = 0,
    timeout: float | None = None,
) -> Callable[[Callable[P, Any]], Op[P]]:
    """Declares an op whose forward and backward are plain Python on NumPy arrays.

    The function must be pure, and may not read a trainable weight. It is never called on made-up data.
    It gets its own writable arrays, in which float16 and bfloat16 arrive as float32, and int32 as int64.
    What it returns is copied, cast and checked against the signature.

    Args:
        signature: The shape of one row of each input and output, as in `"(n),(n,3)->()"`. The function
            is called once per row of the leading axes, which broadcast. A size is a number, a name from
            the inputs or an integer option, or has the form `n+1`, `n-1` or `2*n`. As in NumPy, `n?` is
            left out if an input has too few axes.
        name: As for `op`. Give one to a function that you didn't write, since all ops over it would share
            its name. A saved model refuses an op of its name with another signature, dtype or gradient.
        gradient: A `FiniteDifference` or an `SPSA`, for a function without a backward.
        dtype: The dtype of the outputs, or one per output. Defaults to the inputs' float or complex
            dtype.
        vectorized: Whether to hand over all rows in one call. Shared inputs are then not broadcast.
            With `gradient=`, rows may not affect each other, and the first gradient makes three more
            calls to check that.
        workers: A number of threads, or a `concurrent.futures.Executor`, which all calls of the op share.
            With 1, calls never overlap. Idle threads end, so pass an executor if each keeps a connection.
        retries: How many times to repeat a call that raised. The pause starts at 0.05 s, and doubles up
            to 5 s.
        timeout: The most seconds to wait for each call. One that takes longer fails with a
            `TimeoutError`, which `retries` counts as a failure.

    Existing functions:
        Parameters that have defaults, and that the signature doesn't describe, keep those defaults. A
        ufunc's inputs are named `x`, or `x1`, `x2` and so on. Those of `*args` are named `args_0`,
        `args_1` and so on. A rule may also ask for them all, as `args` or `*args`. It then gets or
        returns a tuple with one derivative per input, even if there is only one.

    Saved values:
        The op keeps what its last 16 calls gave to `save`, until their backwards have run. A backward
        that finds its values gone runs the forward again. The op then keeps twice as many, up to 1,024.

    Processes:
        Give a `ProcessPoolExecutor` the "spawn" context, since forking an engine can hang. Declare the op
        at the top level of a module, and keep training under `if __name__ == "__main__":`. In a forked
        process, such as a `DataLoader` worker, the op ignores its executor, and can't use a GPU that the
        parent has started.

    Failures:
        After a failure or Ctrl-C no further call starts, and the error doesn't wait for running calls,
        though a compiled step may finish first. `RollBackOnError` describes what the model keeps.

        Python can't kill a thread, so a call that timed out runs on as a daemon. It may overlap later
        calls, and keeps its locks and memory. C code that hangs while it holds the GIL stops the timer
        too, even in a process pool, so start such code with `subprocess.run(..., timeout=)`.

    Nested calls:
        The function may run a frozen model or another op. A call that would wait for itself runs at once,
        beyond the limit of `workers`. On JAX and TensorFlow, such a circle through compiled code is
        refused. On TensorFlow with 16 cores or fewer, a `tf.function` that the function calls runs eagerly
        if it can, since a graph could wait for ever for a free thread.

    Examples:
        >>> @mg.host_op("(n)->()", gradient=mg.FiniteDifference())
        ... def length(x):
        ...     return np.linalg.norm(x)
        >>> slope = mg.grad(length)(np.float32([3, 4]))
        >>> np.allclose(ops.convert_to_numpy(slope), [0.6, 0.8], atol=1e-3)
        True
    """
    if not isinstance(signature, str):
        raise TypeError(
            f'host_op takes a signature first, as in `@host_op("(n)->(n)")`, not {signature!r}.'
        )
    return lambda function: declare(
        HostDeclaration(
            function, name, signature, gradient, dtype, vectorized, workers, retries, timeout
        )
    )
