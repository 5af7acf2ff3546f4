"""Sharpness-aware minimization."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from multigrad.base.keras_internals import weights_of
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, widest
from multigrad.optimizers.looks import offered_looks
from multigrad.optimizers.minimizing import minimize
from multigrad.optimizers.model_step import replace_stock_steps
from multigrad.optimizers.weights import require_steppable
from multigrad.optimizers.wrapper import Wrapper
from multigrad.variables.scope import current_value


@keras.saving.register_keras_serializable("multigrad")
class SAM(Wrapper):
    """Sharpness-aware minimization (Foret et al., arXiv 2010.01412), around any Keras optimizer.

    With g the gradient at the weights x, `inner` steps from x by the gradient at x + ρ·g/|g|.

    The logs describe the first evaluation. With gradient accumulation, each batch gets its own ascent, which
    the paper calls m-sharpness. `SAM` has the other limits of a `FlatOptimizer` that looks again, but runs
    on replicas, if the loss is a mean over rows and there is no `LossScaleOptimizer`.

    Args:
        inner: The optimizer that takes the steps: any without a line search. It holds all other settings,
            and clips only the second gradient. Callbacks reach its learning rate and its averages.
        rho: ρ, the distance at which to look.

    Examples:
        >>> weight = keras.Variable(3.0)
        >>> sam = mg.optimizers.SAM(keras.optimizers.SGD(0.25), rho=1.0)
        >>> float(sam.minimize(lambda: weight * weight, [weight])), float(weight.value)
        (9.0, 1.0)
    """

    _looks_again = True
    minimize = minimize

    def __init__(
        self,
        inner: keras.optimizers.Optimizer | str,
        rho: float = 0.05,
        *,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner, name, **kwargs)
        if not isinstance(rho, numbers.Real) or not 0 <= rho < math.inf:
            raise ValueError(f"{self._label} has `rho={rho!r}`. Pass a number that is at least 0.")
        self.rho: float = float(rho)
        replace_stock_steps()

    def build(self, variables: Sequence[keras.Variable]) -> None:
        require_steppable(self._label, variables)
        super().build(variables)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        weights = weights_of(self)
        looks = offered_looks(self._label, weights)
        stride = self.rho / (_norm(grads) + 1e-12)  # The squares of a smaller norm may underflow.
        pairs = zip(map(current_value, weights), grads, strict=True)
        _, grads = looks.value_and_grad([x + _scaled(g, stride) for x, g in pairs])
        if scale := self.loss_scale_factor:  # `inner` will divide by it.
            grads = [g * scale for g in grads]
        self.inner.apply(grads, weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rho": self.rho}


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """Multiplies in the factor's dtype, since the factor may be too large for half precision."""
    return cast(factor * cast(x, dtype_of(factor)), dtype_of(x))


def _norm(parts: Sequence[Tensor]) -> Tensor:
    dtype = widest(["float32", *map(dtype_of, parts)])
    parts = [cast(x, dtype) for x in parts]
    if not plugin().is_tracing():  # One sum is quicker for an eager engine, and slower for XLA.
        parts = [plugin().join(parts)]
    return sum(ops.sum(x * x) for x in parts) ** 0.5
