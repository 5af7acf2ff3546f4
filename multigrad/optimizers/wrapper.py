"""An optimizer that changes what another one is given, and has no settings or state of its own."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from multigrad.base import saving
from multigrad.base.keras_internals import OPTIMIZER_PARTS, with_portable_optimizers
from multigrad.engine.rule import Tensor
from multigrad.optimizers.ready_made import LineSearchOptimizer
from multigrad.variables.models import build_on_weights

_SETTINGS = (
    *("learning_rate", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema"),
    *(
        "ema_momentum",
        "ema_overwrite_frequency",
        "loss_scale_factor",
        "gradient_accumulation_steps",
    ),
)


class Wrapper(keras.optimizers.Optimizer):
    """Base of optimizers that wrap another. Keras sees the settings and variables of `inner`."""

    def __init__(
        self, inner: keras.optimizers.Optimizer | str, name: str | None, **others: Any
    ) -> None:
        self_name = type(self).__name__
        if others:
            raise TypeError(
                f"{self_name} got `{min(others)}=`. Give that to its `inner` optimizer."
            )
        inner = keras.optimizers.get(inner) if isinstance(inner, str) else inner
        if not isinstance(inner, keras.optimizers.Optimizer):
            raise TypeError(
                f"{self_name}'s `inner` must be a Keras optimizer such as Adam(), not {inner!r:.60}."
            )
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                f"{self_name}'s `inner` can't be a LossScaleOptimizer. Put that outside, as in "
                f"`LossScaleOptimizer({self_name}(inner))`, or leave it to `compile`."
            )
        if isinstance(inner, LineSearchOptimizer):
            raise ValueError(
                f"{self_name}'s `inner` can't be {type(inner).__name__}, which needs the true gradient "
                "at the points that it picks. Use an optimizer such as Adam."
            )
        super().__init__(learning_rate=0.0, name=name)
        self._label = f"The optimizer {self_name}"
        self.inner = inner

    @property
    def supports_jit(self) -> bool:
        return getattr(self.inner, "supports_jit", True)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.inner.built:
            build_on_weights(self.inner, list(variables))

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        self.inner.finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        self.inner.exclude_from_weight_decay(*args, **kwargs)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.inner.set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        """Keras saves `inner` as it does any attribute."""

    def load_own_variables(self, store: Any) -> None:
        """Keras loads `inner` as it does any attribute."""

    def get_config(self) -> dict[str, Any]:
        return saving.versioned({"name": self.name, "inner": with_portable_optimizers(self.inner)})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = saving.unversioned(config)
        inner = saving.entry(config, "inner", dict, cls.__name__)
        return cls(keras.saving.deserialize_keras_object(inner, custom_objects), **config)


def _of_inner(name: str) -> property:
    def set_value(wrapper: Wrapper, value: Any) -> None:
        if "inner" in vars(wrapper):  # Until then, Keras's constructor is setting its defaults.
            setattr(wrapper.inner, name, value)

    return property(lambda wrapper: getattr(wrapper.inner, name), set_value)


for _name in (*_SETTINGS, "built", "iterations", "variables", *OPTIMIZER_PARTS):
    setattr(Wrapper, _name, _of_inner(_name))
