"""Spares the engines bookkeeping that no result depends on. FULL_SWEEP=1 leaves them as they are.

Each shortcut waits for its module, so that a process imports no engine for its sake.
"""

import contextlib
import functools
import importlib.util
import os
import sys
import threading


def _share_mlir_contexts(mlir):
    """JAX loads all of MLIR's dialects anew for each program, even for one eager operation."""
    make, own = mlir.make_ir_context, threading.local()

    def make_ir_context():
        with contextlib.suppress(ValueError):  # An older JAX raises where there is none.
            if mlir.ir.Context.current is not None:
                return make()  # Amid another lowering, a shared one would nest the two modules.
        uses = getattr(own, "uses", 0)
        if uses % 100 == 0:  # A context keeps each constant that it has seen.
            own.context = make()
        own.uses = uses + 1
        return own.context

    mlir.make_ir_context = make_ir_context


def _emit_plain_loops(compiler):
    """They compile faster. In XLA_FLAGS, the option would end a process that has TensorFlow too."""
    if "--xla_backend_optimization_level=0" not in os.environ.get("XLA_FLAGS", ""):
        return  # tox sets that for the pinned JAX alone, and another may lack the option.
    get = compiler.get_compile_options

    def get_compile_options(*args, **kwargs):
        options = get(*args, **kwargs)
        plain = ("xla_cpu_use_fusion_emitters", False)
        options.env_option_overrides = [plain, *options.env_option_overrides]
        return options

    compiler.get_compile_options = get_compile_options


def _share_one_traceback(tf_stack):
    """TensorFlow walks Python's stack for each node, only to say where a failed one was made."""
    first = functools.cache(tf_stack.extract_stack)
    tf_stack.extract_stack = lambda stacklevel=1: first()


_WAITING = {
    "jax._src.interpreters.mlir": _share_mlir_contexts,
    "jax._src.compiler": _emit_plain_loops,
    "tensorflow.python.util.tf_stack": _share_one_traceback,
}


class _AfterImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _WAITING:
            return None
        shortcut, spec = _WAITING.pop(name), importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), shortcut(module))
        return spec


def take_shortcuts():
    if os.environ.get("FULL_SWEEP") or _AfterImport in sys.meta_path:
        return
    for name in _WAITING.keys() & sys.modules.keys():
        _WAITING.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport)
