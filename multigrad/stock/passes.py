"""Makes each trainer pass over its data equally often.

A dataset shuffles and draws anew in each pass. Some trainers begin one only to see the shapes, and some
open the next before they need it.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from multigrad.base import hooks
from multigrad.base.keras_internals import (
    ADAPTER_UTILS,
    KERAS_STATE,
    ArrayDataAdapter,
    with_attribute,
)
from multigrad.engine.plugin import plugin
from multigrad.stock.order import Order, OrderedDataset, adapter_methods, shuffle_arrays

_epoch_on_thread: dict[int, int] = {}


def handlers(seed: int) -> dict[hooks.Hook, hooks.Handler]:
    return {
        hooks.NEW_EPOCHS: functools.partial(_prepare, seed),
        hooks.SYMBOLIC_BUILDS: _begin_a_look,
        hooks.EPOCH_RESETS: _end_the_look,
        hooks.EPOCH_NUMBERS: _note_epoch,
        hooks.EPOCHS: _run_epoch,
    }


def _prepare(seed: int, proceed: Callable[..., None], epochs: Any, x: Any, **options: Any) -> None:
    # A later `set_random_seed` counts, and `clear_session` forgets it.
    seed, order, look = KERAS_STATE.get_global_attribute("global_random_seed", seed), None, None
    first_batches = max(2, options.get("steps_per_execution", 1))
    if isinstance(x, keras.utils.PyDataset):
        order = Order(seed) if options.get("shuffle") and x.num_batches is not None else None
        x, options["shuffle"] = OrderedDataset(x, order, first_batches), False
    proceed(epochs, x, **options)
    adapter = epochs.data_adapter
    if isinstance(adapter, ArrayDataAdapter):
        order = shuffle_arrays(adapter, seed) if options.get("shuffle") else None
    elif not isinstance(x, OrderedDataset):
        look = _Look(adapter, first_batches)
    if isinstance(x, (OrderedDataset, Iterator)):
        for name in adapter_methods(adapter, "_dataset"):
            setattr(adapter, name, functools.partial(_on_demand, getattr(adapter, name)))
    epochs.multigrad_order, epochs.multigrad_look = order, look


def _on_demand(make_dataset: Callable[[], Any]) -> Any:
    """Makes the dataset without prefetching, since Python code may draw for each batch."""
    with plugin().setting("no prefetching"):
        return make_dataset()


class _Look:
    """Keeps the pass that a trainer has begun for its shapes, so that the first epoch goes on with it."""

    def __init__(self, adapter: Any, most_batches: int) -> None:
        self.most_batches, self.has_ended = most_batches, False
        self.seen: list[Any] = []
        self.rest: Iterator[Any] | None = None
        for name in adapter_methods(adapter, "_iterator", "_dataloader"):
            setattr(adapter, name, functools.partial(self._open, getattr(adapter, name)))

    def _open(self, method: Callable[..., Iterable[Any]], **options: Any) -> Iterable[Any]:
        if not self.has_ended and self.rest is None and not any(options.values()):
            self.rest = iter(())  # One method may call another, which must not note them again.
            self.rest = iter(method())
            return self._noting(self.rest)
        if not self.has_ended or self.rest is None or len(self.seen) > self.most_batches:
            return method(**options)
        batches, self.seen, self.rest = itertools.chain(self.seen, self.rest), [], None
        size = options.get("super_batch")  # For a trainer that takes a stack of batches at a time.
        return ADAPTER_UTILS.super_batch_iterator(batches, size, np.stack) if size else batches

    def _noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if len(self.seen) <= self.most_batches:
                self.seen.append(batch)
            yield batch


def _begin_a_look(
    proceed: Callable[..., None], model: keras.Model, iterator: Any = None, **options: Any
) -> None:
    """`fit` keeps its source of validation batches, so that may get a look in each epoch."""
    if look := getattr(iterator, "multigrad_look", None):
        look.has_ended, look.seen, look.rest = False, [], None
        iterator._current_iterator = (
            None  # Or the look would take a batch of the last validation's.
        )
    if (dataset := _ordered_dataset(iterator)) is not None:
        dataset.is_looking = True
    proceed(model, iterator, **options)


def _ordered_dataset(epochs: Any) -> OrderedDataset | None:
    dataset = getattr(getattr(epochs, "data_adapter", None), "py_dataset", None)
    return dataset if isinstance(dataset, OrderedDataset) else None


def _end_the_look(proceed: Callable[..., None], epochs: Any) -> None:
    if (dataset := _ordered_dataset(epochs)) is not None:
        dataset.has_ended = False  # Each reset ends an epoch, on every backend.
    proceed(epochs)
    if look := getattr(epochs, "multigrad_look", None):
        look.has_ended = True
    if workers := getattr(epochs.data_adapter, "enqueuer", None):
        workers.ready_queue.queue.clear()  # What they read for the look would open the next epoch.


def _note_epoch(proceed: Callable[..., None], callbacks: Any, epoch: int, logs: Any = None) -> None:
    proceed(callbacks, epoch, logs)  # First, since a callback may run a `fit` of its own.
    _epoch_on_thread[threading.get_ident()] = epoch


def _run_epoch(proceed: Callable[..., Iterator[Any]], epochs: Any) -> Iterator[Any]:
    is_new_pass = epochs._current_iterator is None or epochs.steps_per_epoch is None
    # Workers start again in each epoch, even if the last one didn't finish its pass.
    has_workers = getattr(epochs.data_adapter, "enqueuer", None) is not None
    if (order := getattr(epochs, "multigrad_order", None)) and (is_new_pass or has_workers):
        order.begin(_epoch_on_thread.get(threading.get_ident(), 0))
    steps = proceed(epochs)
    step = next(steps, None)
    while step is not None:
        yield step
        with with_attribute(epochs, "_get_iterator", tuple):  # It would open the next pass early.
            step = next(steps, None)
    if epochs._steps_seen == 0:
        epochs._current_iterator = None
