"""Turns the changes to Keras on, and off again."""

import contextlib
import gc
import random
import warnings
import weakref
from typing import Any

import keras
import numpy as np
from multigrad.base.arguments import is_count
from multigrad.base.errors import Unsupported
from multigrad.base.hooks import Handler, Hook
from multigrad.base.keras_internals import KERAS_STATE, own_weights
from multigrad.base.versions import KERAS_VERSION
from multigrad.engine.plugin import plugin
from multigrad.stock import draws, passes, pipelines, saving, trainers
from multigrad.stock.repairs import needed_repairs

_SEEDED = (keras.Layer, keras.random.SeedGenerator, keras.initializers.Initializer)
_accounted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_open: list[contextlib.ExitStack] = []


def portable(seed: int = 0) -> contextlib.AbstractContextManager[Any]:
    """Makes stock Keras give the same run on every backend, from here on and on every thread.

    Call it in place of `keras.utils.set_random_seed`, before you make or load any layer. It warns if a
    layer, initializer or generator has drawn already. As a `with` block, it undoes itself at the end, except
    for TensorFlow's seed on another backend. It needs Keras 3.16.

    **Draws and data**

    - `keras.random` draws from `multigrad.random`, with its checks and refusals. Float64 draws need
      `multigrad.use_float64()`. `keras.random.shuffle` keeps each slice whole.
    - In `tf.data`, a generator draws from a second stream. An RNN draws nothing in inference.
    - `fit` shuffles arrays and a `PyDataset` by the seed and the epoch's number. A later `set_random_seed`
      changes that seed. No backend prefetches from a generator or a `PyDataset`.
    - `save` and `save_weights` add each layer's generators, which stock Keras ignores on loading.

    **Training**

    - Optimizers get dense gradients. An unused weight's gradient is zero, so that weight decays.
    - No weight is updated before every gradient has read it, and `ScheduleFreeAdamW` takes its paper's steps.
    - JAX and MLX keep a callback's assignment to a variable, a stateful RNN's state, and the kernel of
      `SpectralNormalization`. They compile the step again when you assign a variable that it reads, but
      that the model doesn't hold.

    **Gradients**

    - At 0, `abs` and `relu` have slope 0. `leaky_relu`, `selu` and `celu` have the slope of their left side.
    - At a bound, `clip` and `hard_tanh` have slope 1. `relu6`, `hard_sigmoid` and `sparse_sigmoid` have 0.
    - Ties share the gradient equally in `maximum`, `minimum`, `max`, `min`, their segment and scatter forms,
      medians and quantiles. Max pooling gives it to the first entry, and sorts keep the order.
    - `norm`, `std`, `hypot`, `arctan2`, `angle` and `sinc` have slope 0 at 0. `power` has slope 0 at 0⁰, and
      by the exponent of a base that isn't positive.
    - The side that `where` doesn't take gets a gradient of 0, even if the slope after it is infinite.
    - An image warp's gradient is its transpose.

    **Values**

    - A cross-entropy straight after its own kind of sigmoid or softmax works from the logits.
    - In `dot_product_attention`, a query that may see no key takes the mean of the values.
    - A warp's "wrap" has the image's period, bicubic resizing uses Keys's kernel with a = −0.5, and
      `sobel_edges` pads with zeros.
    - Quantiles and `map_coordinates` round halves to even, and warps round them away from zero.
    - `eigh` and `cholesky` take the symmetric part of their matrix.

    Args:
        seed: An integer from 0 to 2³¹ − 1.
    """
    if not is_count(seed, 0) or seed >= 2**31:
        raise ValueError(f"`seed` must be an integer from 0 to 2**31 - 1, not {seed!r}.")
    if KERAS_VERSION < (3, 16):
        raise Unsupported.of(
            "version",
            "`multigrad.portable` needs Keras 3.16 or later. In an older one, many more ops differ between "
            "the backends, among them pools and transposed convolutions. Upgrade, or use `multigrad.random`.",
        )
    handlers = _handlers(int(seed))
    earlier = _alive()
    if not _open:
        _warn_if_late(earlier)
    _drop_compiled_steps(earlier)
    _open.append(undo := contextlib.ExitStack())
    undo.callback(_close, undo, [weakref.ref(each) for each in earlier])
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.enter_context(plugin().setting("repeatable"))
    for name in ("global_random_seed", "global_seed_generator"):
        undo.callback(
            KERAS_STATE.set_global_attribute, name, KERAS_STATE.get_global_attribute(name)
        )
    keras.utils.set_random_seed(int(seed))
    for hook, handler in handlers.items():
        undo.enter_context(hook.everywhere(handler))
    return undo


def _handlers(seed: int) -> dict[Hook, Handler]:
    parts = [each.HANDLERS for each in (draws, pipelines, saving, trainers)]
    parts += passes.handlers(seed), needed_repairs()
    return {hook: handler for part in parts for hook, handler in part.items()}


def _close(undo: contextlib.ExitStack, earlier: list[weakref.ref[Any]]) -> None:
    _open.remove(undo)
    alive, old = _alive(), {id(each()) for each in earlier}
    _accounted.update({id(each): each for each in alive if id(each) not in old})
    _drop_compiled_steps(alive)


def _alive() -> list[Any]:
    """Finds all layers, generators and initializers through the garbage collector.

    Keras keeps no list of them, and importing multigrad must not start one.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _SEEDED)}
    return [each for each in objects if type(each) in kinds] if kinds else []


def _drop_compiled_steps(objects: list[Any]) -> None:
    """Makes each model compile its steps again, so that none keeps the numbers from before the switch."""
    for each in objects:
        for name in ("train_function", "test_function", "predict_function"):
            if isinstance(each, keras.Model) and getattr(each, name, None) is not None:
                setattr(each, name, None)


def _warn_if_late(objects: list[Any]) -> None:
    """Warns of an object that has drawn already. It may be unused or loaded, so this is no refusal."""
    early = [weakref.ref(x) for x in objects if id(x) not in _accounted and _has_drawn(x)]
    if early:
        objects.clear()
        gc.collect()  # A layer that was dropped lives on in its cycles until then.
        objects += _alive()
    found = [each for each in (ref() for ref in early) if each is not None]
    if found:
        first = min(found, key=lambda each: not isinstance(each, keras.Layer))
        name = f" {first.name!r}" if hasattr(first, "name") else ""
        warnings.warn(
            f"`multigrad.portable` comes too late for the {type(first).__name__}{name}, which has drawn "
            "its weights or its seed already. A run that uses it will differ between the backends. Call "
            "`multigrad.portable` before you make or load any layer, initializer or SeedGenerator, and "
            "before you draw from `keras.random`.",
            stacklevel=3,
        )


def _has_drawn(thing: Any) -> bool:
    if isinstance(thing, keras.Layer):
        return "_trainable_variables" in vars(thing) and bool(own_weights(thing))
    return any(vars(thing).get(name, 0) is None for name in ("_init_seed", "_initial_seed"))
