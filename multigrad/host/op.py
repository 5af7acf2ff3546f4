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

    Args:
        signature: The core dimensions of each input and output, as in `"(n),(n,3)->()"`. The
            function is called once per row of the leading axes, which broadcast. It may be a ufunc, or
            take `*args`.
        name: As for `op`.
        gradient: A `FiniteDifference` or an `SPSA`, for a function without a backward.
        dtype: The dtype of the outputs, or one per output. Defaults to the inputs' float or complex
            dtype.
        vectorized: Whether to hand over all rows in one call.
        workers: A number of threads, or an executor such as a process pool.
        retries: How many times to repeat a call that raised, with growing pauses.
        timeout: The most seconds to wait for each call. One that takes longer fails with a
            `TimeoutError`, and is left running on a thread that nothing waits for.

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
