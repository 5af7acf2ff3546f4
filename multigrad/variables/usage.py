"""Finds the variables that `jit`'s function or an own step uses, and gives it their values.

A read then gives what it gives on JAX: a value, which a later assignment does not change.
"""

from collections.abc import Callable

import keras
from multigrad.base.keras_internals import is_building, own_value
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.variables.scope import Scope

Listener = Callable[[keras.Variable], None]


class Usage:
    """The variables that have been used in its `scope`, by `id`.

    Args:
        on_new_read: Gets each variable at its first read.
        on_new_write: Gets each one before its first write.
    """

    def __init__(self, on_new_read: Listener, on_new_write: Listener) -> None:
        self.on_new_read, self.on_new_write = on_new_read, on_new_write
        self.reads: dict[int, keras.Variable] = {}
        self.written: dict[int, keras.Variable] = {}
        self.scope = Scope(writes="pass", on_read=self._read, on_write=self._write)

    def _read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if id(variable) not in self.reads and not is_building():
            self.on_new_read(variable)
            self.reads[id(variable)] = variable
        return plugin().as_value(value) if value is own_value(variable) else value

    def _write(self, variable: keras.Variable, _: Tensor) -> None:
        if id(variable) not in self.written and not is_building():
            self.on_new_write(variable)
            self.written[id(variable)] = variable
        if own_value(variable) is not None:
            plugin().copy_on_write([variable])
