"""Keeps MLX from fusing the tests' programs, as it starts a C++ compiler for each kernel on a CPU.

They are still traced, simplified and replayed. With FULL_SWEEP=1 they are fused too.
"""

import ctypes
import os
from pathlib import Path

_NO_FUSE = 2  # Of `CompileMode`, which Python can't reach.


def leave_kernels_unfused():
    if os.environ.get("KERAS_BACKEND") != "mlx" or os.environ.get("FULL_SWEEP"):
        return
    import mlx.core as mx

    for path in Path(mx.__file__).parent.glob("lib/libmlx.so"):
        set_mode = ctypes.CDLL(path)["_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"]
        mx.enable_compile = lambda set_mode=set_mode: set_mode(_NO_FUSE)
        mx.enable_compile()
