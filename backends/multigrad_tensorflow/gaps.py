"""Mends the places where TensorFlow's own autodiff gives zeros without a word."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from multigrad.extend import current_scope, map_leaves, missing_derivative
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework.ops import _gradient_registry

from multigrad_tensorflow.hooks import CUSTOM_GRADIENTS, FUNCTIONS, GRADIENT_FUNCTIONS, MOMENTS
from multigrad_tensorflow.transposes import TRANSPOSES, transposed

_HOLDS_MEANS = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)
_GRADIENT_KERNEL = re.compile(r"(?!Stop|TensorArray).*(Grad(ient|Image|Boxes)?|Backprop.*)(V\d)?")


def with_missing_gradients() -> contextlib.AbstractContextManager[None]:
    """A block in which no gradient kernel counts as constant, and resizes and FFTs have true ones."""
    return GRADIENT_FUNCTIONS.by(_look_up)


def with_true_moments() -> contextlib.AbstractContextManager[None]:
    """A block in which batch and layer normalization have true higher derivatives."""
    return MOMENTS.by(_moments) if _HOLDS_MEANS else contextlib.nullcontext()


def without_remat() -> contextlib.AbstractContextManager[None]:
    """A block in which `keras.remat` only calls its function.

    `tf.recompute_grad` drops the gradient of a tensor that the function closes over, and has no
    second derivative.
    """
    return CUSTOM_GRADIENTS.by(_skip_remat)


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """A block in which a user's `tf.function` is a plain call. It would keep its first trace and backward."""
    return FUNCTIONS.by(_inline)


def inlining_in_scopes() -> contextlib.AbstractContextManager[None]:
    """A block that inlines a `tf.function` only while a scope is open, as in `stateless_call`."""

    def inline(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_plain = current_scope() is None
        return proceed(*args, **kwargs) if is_plain else _inline(proceed, *args, **kwargs)

    return FUNCTIONS.by(inline)


def is_builtin(function: Any) -> bool:
    """Whether the function is TensorFlow's, Keras's or this plugin's, and not a user's."""
    return str(getattr(function, "__module__", "")).startswith(
        ("keras.", "tensorflow.", "multigrad_tensorflow.")
    )


def _moments(
    moments: Callable[..., Any], x: Any, axes: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    mean, _ = moments(x, axes, *args, **kwargs)
    _, variance = moments(x - tf.reduce_mean(x, axes, keepdims=True), axes, *args, **kwargs)
    return mean, variance


def _inline(proceed: Callable[..., Any], function: Function, *args: Any, **kwargs: Any) -> Any:
    body = function.python_function
    if is_builtin(body) and not isinstance(getattr(body, "__self__", body), keras.Layer):
        return proceed(function, *args, **kwargs)
    # As `tf.function` does, convert by the signature, and make each other array a tensor.
    specs = function.input_signature or ()
    args = (*map(_as_in_signature, args, specs), *args[len(specs) :])
    args, kwargs = map_leaves(_as_tensor_if_array, (args, kwargs))
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(body, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))(
        *args, **kwargs
    )


def _as_in_signature(argument: Any, spec: Any) -> Any:
    is_due = type(spec) is tf.TensorSpec and not isinstance(argument, tf.Tensor)
    return tf.convert_to_tensor(argument, spec.dtype) if is_due else argument


def _as_tensor_if_array(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _skip_remat(proceed: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    if getattr(function, "__qualname__", "") != "recompute_grad.<locals>.inner":
        return proceed(function, args, kwargs)
    return inspect.getclosurevars(function).nonlocals["f"](*args, **kwargs)


def _look_up(proceed: Callable[..., Any], registry: Any, name: str) -> Any:
    if registry is not _gradient_registry:
        return proceed(registry, name)
    name = tf.compat.as_str(name)
    if name in TRANSPOSES:
        return transposed(name, proceed(registry, name))
    if not _GRADIENT_KERNEL.fullmatch(name) or name.startswith("CustomGradient"):
        return proceed(registry, name)
    with contextlib.suppress(LookupError):
        return proceed(registry, name) or functools.partial(_refuse, name)
    return functools.partial(_refuse, name)


def _refuse(kernel: str, *_: Any) -> None:
    raise missing_derivative("TensorFlow", f"its gradient kernel {kernel}")
