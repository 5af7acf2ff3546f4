"""Lets an optimizer that looks again evaluate a driver's objective."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.drivers.objective import Objective
from multigrad.engine.host_calls import call_host
from multigrad.engine.rule import ResultSpec, Tensor, Tensors
from multigrad.engine.tensors import Shape
from multigrad.optimizers.methods.box import inside


@dataclasses.dataclass
class ObjectiveLooks:
    """The `Looks` at the point `x`. They are host calls, since a step may take one in a traced branch."""

    objective: Objective
    weights: Sequence[keras.Variable]
    x: np.ndarray

    def value_and_grad(self, values: Tensors) -> tuple[Tensor, list[Tensor]]:
        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            return self.objective(inside(self.objective.box, x))

        loss, gradient = self._on_host("`value_and_grad`", evaluate, values, (), self.x.shape)
        return loss, self.objective.packing.split_and_cast(gradient)

    def hvp(self, tangents: Tensors) -> list[Tensor]:
        def multiply(v: np.ndarray) -> list[np.ndarray]:
            return [self.objective.hvp(self.x, v)]

        (product,) = self._on_host("`hvp`", multiply, tangents, self.x.shape)
        return self.objective.packing.split_and_cast(product)

    def _on_host(
        self, label: str, function: Callable[..., Sequence[Any]], parts: Tensors, *shapes: Shape
    ) -> list[Tensor]:
        packing = self.objective.packing

        def run(vector: np.ndarray) -> list[np.ndarray]:
            return [np.array(each, packing.dtype) for each in function(np.array(vector))]

        results = [ResultSpec(shape, packing.dtype) for shape in shapes]
        # Under a trace, a copy is traced too, so the call waits until its branch is taken.
        return call_host(label, run, [ops.copy(packing.join(parts))], results)
