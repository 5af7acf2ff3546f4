"""Puts other functions in the place of Keras's activations, however a model calls them.

Every way to call an activation ends in one function of the backend, so that function is hooked.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops
from multigrad.base import hooks
from multigrad.base.keras_internals import forget_logits
from multigrad.base.mode import changed, thread
from multigrad.engine.rule import Tensor
from multigrad.variables.visits import unfused

_REASON = "A view must reach this activation, and tell its calls from those inside another."
_IN_NN = """
celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu
relu6 selu sigmoid silu soft_shrink softmax softplus softsign sparse_plus sparse_sigmoid sparsemax
squareplus tanh_shrink threshold
"""
HOOKS = {name: hooks.on_backend_functions(_REASON, f"nn.{name}") for name in _IN_NN.split()}
HOOKS |= {"tanh": hooks.on_backend_functions(_REASON, "numpy.tanh"), "mish": hooks.MISH}
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}
_CROSS_ENTROPIES = [
    hooks.on_backend_functions(
        "It may work from the logits of a replaced activation.", f"nn.{kind}_crossentropy"
    )
    for kind in ("binary", "categorical", "sparse_categorical")
]


def name_of(key: Any) -> str:
    """The activation that a key stands for: its name, or its function in Keras."""
    name = key if isinstance(key, str) else getattr(key, "__name__", "")
    own = getattr(keras.activations, name, None), getattr(ops, name, None)
    if _ALIASES.get(name, name) not in HOOKS or not (isinstance(key, str) or key in own):
        raise ValueError(
            f"`activations` has {key!r:.60} as a key, but takes only {', '.join(sorted(HOOKS))}. For "
            "any other function, name its layers in `outputs`."
        )
    return _ALIASES.get(name, name)


class Replacements:
    """The hook handlers that replace activations during one call of a view.

    Args:
        functions: By an activation's name, what takes its place.
        reaches: A function of that name, which says whether the running call is to be replaced.

    Attributes:
        seen: The names of the other activations that the model has called.
    """

    def __init__(
        self, functions: Mapping[str, Callable[..., Tensor]], reaches: Callable[[str], bool]
    ) -> None:
        self._functions, self._reaches = functions, reaches
        self._probabilities: list[Tensor] = []
        self.seen: set[str] = set()

    def handlers(self) -> dict[hooks.Hook, hooks.Handler]:
        handlers: dict[hooks.Hook, hooks.Handler] = {
            hook: functools.partial(self._on_call, name) for name, hook in HOOKS.items()
        }
        handlers[hooks.RELU_VARIANTS] = self._on_relu
        if self._functions.keys() & {"sigmoid", "softmax"}:
            handlers |= dict.fromkeys(_CROSS_ENTROPIES, self._on_loss)
        if self._functions.keys() & {"sigmoid", "tanh"}:
            handlers |= {hooks.FUSED_RNNS: unfused, hooks.FUSED_DIRECTIONS: unfused}
        return handlers

    def forget_logits(self) -> None:
        """Drops the logits that Keras caches on probabilities.

        TensorFlow's cross-entropy would use them, and so bypass the replacement.
        """
        while self._probabilities:
            forget_logits(self._probabilities.pop())

    def _on_call(
        self, name: str, proceed: Callable[..., Tensor], x: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self in thread.mode.paused:
            return proceed(x, *args, **kwargs)
        is_capped = name == "relu6" and name not in self._functions
        key = "relu" if is_capped else name
        # What an activation or its replacement is made of differs by backend, and is left alone.
        with changed(paused=(*thread.mode.paused, self)):
            if key not in self._functions:
                self.seen.add(name)
            if key not in self._functions or not self._reaches(key):
                return proceed(x, *args, **kwargs)
            function, x = self._functions[key], ops.convert_to_tensor(x)
            y = function(x, **_options_for(function, name, x, args, kwargs))
        if name in ("sigmoid", "softmax"):
            self._probabilities.append(y)
        return ops.where(y >= 6, ops.full_like(y, 6), y) if is_capped else y

    def _on_relu(
        self,
        proceed: Callable[..., Tensor],
        x: Any,
        negative_slope: float = 0.0,
        max_value: float | None = None,
        threshold: float = 0.0,
    ) -> Tensor:
        if not threshold and not (negative_slope and max_value is not None):
            return proceed(x, negative_slope, max_value)
        with changed(paused=(*thread.mode.paused, self)):
            return proceed(x, negative_slope, max_value, threshold)

    def _on_loss(self, proceed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.forget_logits()
        return proceed(*args, **kwargs)


def _options_for(
    function: Callable[..., Tensor], name: str, x: Tensor, args: Any, kwargs: Any
) -> dict[str, Any]:
    """Those options of the activation, such as `axis`, that the function names."""
    if not args and not kwargs:
        return {}
    names = list(inspect.signature(getattr(ops, name)).parameters)[1:]
    options = dict(zip(names, args, strict=False)) | kwargs
    try:
        named = inspect.signature(function).parameters
    except ValueError:  # Some builtins have no signature.
        named = {}  # type: ignore[assignment]
    if "axis" not in named and options.get("axis", -1) not in (-1, len(x.shape) - 1):
        raise TypeError(
            f"The model takes a {name} along axis {options['axis']}, which its replacement can't know. "
            "Give that function a parameter `axis`."
        )
    return {key: value for key, value in options.items() if key in named}
