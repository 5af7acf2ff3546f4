"""Refuses what can't live in a file that turns each variable into a constant, such as an ONNX file.

A converter drops an assignment without a word, so the refusal comes while the model is traced.
"""

# mypy: disable-error-code="safe-super"

import abc
from collections.abc import Callable, Mapping, Sequence

import keras
from multigrad.base.keras_internals import calling_modules, is_building
from multigrad.engine.plugin import Plugin
from multigrad.engine.rule import Tensor, draw_refusal

ONNX = "an ONNX file"


def file_being_written(files_by_module: Mapping[str, str]) -> str | None:
    """The first of these files whose exporter is tracing the model. Only the call stack tells."""
    modules = () if is_building() else calling_modules()
    return next((file for module, file in files_by_module.items() if module in modules), None)


class FrozenFiles(Plugin):
    """It comes first among a plugin's parts, and passes on what it doesn't refuse."""

    _format_with_variables: str

    @abc.abstractmethod
    def _frozen_file(self) -> str | None:
        """The kind of file that the model is being traced for."""

    def write_state(
        self, label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
    ) -> None:
        if file := self._frozen_file():
            raise NotImplementedError(
                f"{label} can't advance its state inside {file}, which holds only constants. To export "
                "the state as it is now, give the layer `update='training'`. Or export with "
                f"`format={self._format_with_variables!r}`, which keeps the variables."
            )
        super().write_state(label, variables, values)

    def check_draw(self, label: str, seed: keras.Variable) -> None:
        if file := self._frozen_file():
            raise NotImplementedError(draw_refusal(label, file))
        super().check_draw(label, seed)

    def run_elementwise(
        self, function: Callable[..., Sequence[Tensor]], vector: Tensor, shared: Tensor
    ) -> Sequence[Tensor]:
        if self._frozen_file() == ONNX:
            raise NotImplementedError(
                "`multigrad.random` can't be exported to ONNX, whose converters don't keep its integer "
                "arithmetic. Draw the numbers in `build`, or pass them in."
            )
        return super().run_elementwise(function, vector, shared)
