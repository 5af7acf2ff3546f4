"""The order in which `fit` takes arrays and a `PyDataset`. It depends on the seed and the epoch alone."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.hooks import INDEX_SHUFFLES, SLICEABLES
from multigrad.engine.plugin import plugin, run_as_written


class Order:
    """A permutation for each epoch. With `batch_size`, it moves rows only within their batch."""

    def __init__(self, seed: int, batch_size: int | None = None) -> None:
        self.seed, self.batch_size, self.epoch = seed, batch_size, 0
        self.variable: keras.Variable | None = None  # For a pipeline that runs in the engine.
        self._last: tuple[tuple[int, int], np.ndarray] | None = None

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        if self.variable is not None:
            self.variable.assign(self.of(self.variable.shape[0]))

    def of(self, count: int) -> np.ndarray:
        if self._last is None or self._last[0] != (self.epoch, count):
            # Unlike `default_rng`, this class gives the same numbers in every version of NumPy.
            order = np.random.RandomState([self.seed, self.epoch]).permutation(count)
            if self.batch_size:
                order = order[np.argsort(order // self.batch_size, kind="stable")]
            self._last = (self.epoch, count), order
        return self._last[1]


def shuffle_arrays(adapter: Any, seed: int) -> Order:
    """Makes Keras's adapter for arrays follow an `Order`, whichever way it is asked for its batches."""
    count = adapter._num_samples
    order = Order(seed, adapter.batch_size if adapter._shuffle == "batch" else None)

    def reordered(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wrap = lambda x: x if x is None else _Reordered(x, order, count)  # noqa: E731
        return keras.tree.map_structure(wrap, proceed(*args, **kwargs))

    def on_host(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        adapter._shuffle = False
        with SLICEABLES.by(reordered):
            return method(*args, **kwargs)

    def in_engine(method: Callable[..., Any]) -> Any:
        adapter._shuffle = True
        with plugin().replicas.alone(), keras.device("cpu:0"):
            order.variable = variable = keras.Variable(
                order.of(count), dtype="int", trainable=False
            )
        look_up = lambda indices: run_as_written(ops.take, variable, indices)  # noqa: E731
        with INDEX_SHUFFLES.by(lambda _, indices, **__: ops.cast(look_up(indices), indices.dtype)):
            return method()

    for around, endings in ((in_engine, ["_dataset"]), (on_host, ["_iterator", "_dataloader"])):
        for name in adapter_methods(adapter, *endings):
            setattr(adapter, name, functools.partial(around, getattr(adapter, name)))
    return order


def adapter_methods(adapter: Any, *endings: str) -> list[str]:
    """Returns the names of the adapter's `get_` methods for batches. A "_dataset" runs in its engine."""
    return [
        name for name in dir(type(adapter)) if name.startswith("get_") and name.endswith(endings)
    ]


class _Reordered:
    """One of the adapter's arrays, with its rows in the order of the running epoch."""

    def __init__(self, rows: Any, order: Order, count: int) -> None:
        self.rows, self.order, self.count = rows, order, count

    def __getitem__(self, indices: Any) -> Any:
        return self.rows[self.order.of(self.count)[indices]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rows, name)


class OrderedDataset(keras.utils.PyDataset):
    """Stands in for a `PyDataset`, which then gets the same calls on every backend.

    Each trainer takes its own look at the first batches, and a dataset may draw whenever it is read. So
    this class takes one look for all of them, and serves those batches until the look has ended.
    """

    def __init__(self, dataset: Any, order: Order | None, first_batches: int) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self.dataset, self.order, self.is_looking = dataset, order, True
        self.has_ended = False
        dataset.on_epoch_begin()
        count = first_batches if self.num_batches is None else min(first_batches, self.num_batches)
        self.seen = [dataset[index] for index in range(count)]

    @property
    def num_batches(self) -> int | None:
        return self.dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        if self.is_looking:
            return self.seen[index] if index < len(self.seen) else self.dataset[index]
        if self.order is not None and self.num_batches is not None:
            index = int(self.order.of(self.num_batches)[index])
        return self.dataset[index]

    def on_epoch_begin(self) -> None:
        self.has_ended = False
        if not self.is_looking:
            self.dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if not self.has_ended:  # On torch, a short last execution ends its epoch twice.
            self.is_looking, self.has_ended = False, True
            self.dataset.on_epoch_end()
