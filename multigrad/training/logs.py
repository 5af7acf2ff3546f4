"""The logs of an own step: each is a metric's result, or is averaged over the rows of an epoch."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.keras_internals import with_attribute
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import cast, dtype_of, is_tensor, widest
from multigrad.variables.compiled_code import made_outside
from multigrad.variables.models import log_totals

Logs = dict[str, Tensor]
_RESULT = "<result>"


def flat_logs(logs: Any, label: str) -> Logs:
    """Checks a step's logs, and flattens the inner dict that a metric with several results gives."""
    flat: Logs = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else [("", None)]:
        flat.update(value if isinstance(value, Mapping) else {name: value})
    if not all(map(is_tensor, flat.values())):
        raise TypeError(
            f"{label} returned {nests.outline_of(logs):.200}. Return its logs as a dict of "
            'tensors, such as `{"loss": loss}`.'
        )
    return flat


class Results:
    """Context manager that records the tensors which a model's metrics return. Replicas may share it."""

    def __init__(self, model: keras.Model, others: Sequence[keras.Metric]) -> None:
        metrics = {id(each): each for each in (*model.metrics, *others)}.values()
        self._places = [(model, "get_metrics_result"), *((each, "result") for each in metrics)]
        self._noted: list[tuple[Callable[[], Any], list[Tensor]]] = []
        self._stack, self._entries = contextlib.ExitStack(), 0

    def __enter__(self) -> None:
        for owner, name in () if self._entries else self._places:
            noting = functools.partial(self._note, getattr(owner, name))
            self._stack.enter_context(with_attribute(owner, name, noting))
        self._entries += 1

    def __exit__(self, *_: object) -> None:
        self._entries -= 1
        if not self._entries:
            self._stack.close()
            self._noted = []

    def _note(self, method: Callable[[], Any]) -> Any:
        self._noted.append((method, _values(result := method())))
        return result

    def tell_apart(self, logs: Logs) -> tuple[list[str], Logs]:
        """Returns the names of the logs to average, and the metric results that those may still equal.

        On some engines, a result that has left a branch or a transform is another tensor. `with_means` then
        recognizes it by its value.
        """
        noted, returned = self._noted[:], set(map(id, logs.values()))
        results = {id(x) for _, values in noted for x in values}
        plain = [name for name, x in logs.items() if id(x) not in results]
        others = (read for read, values in noted if not returned.issuperset(map(id, values)))
        again = [x for read in dict.fromkeys(others) for x in _values(read())] if plain else []
        return plain, {f"{_RESULT}{i}": ops.convert_to_tensor(x) for i, x in enumerate(again)}


def _values(result: Any) -> list[Tensor]:
    return list(result.values()) if isinstance(result, Mapping) else [result]


def add_to_totals(model: keras.Model, logs: Logs, data: Any) -> None:
    """Adds each log, times the batch's rows, to a running total. The total's last entry counts the rows."""
    if not logs:
        return
    totals, names = log_totals(model), tuple(logs)
    if names not in totals:
        dtype = widest([keras.config.floatx(), "float32"])
        totals[names] = made_outside(_new_total, len(names) + 1, dtype)
    dtype = dtype_of(total := totals[names])
    with_rows = [x for x in nests.flatten(data)[0] if getattr(x, "shape", ()) != ()]
    rows = ops.shape(with_rows[0])[0] if with_rows else 1
    means = [x if x.shape == () else ops.mean(x) for x in (cast(x, dtype) for x in logs.values())]
    values = plugin().join([*means, ops.ones((), dtype)])
    if not isinstance(rows, int) or not rows:  # A replica with no rows has the mean NaN.
        rows = ops.cast(rows, dtype)
        values = ops.where(rows > 0, values, ops.zeros_like(values))
    total.assign(total.value + ops.stop_gradient(values) * rows)


def _new_total(size: int, dtype: str) -> keras.Variable:
    """Makes a total in which, as in a metric, each replica adds to its own copy."""
    settings = {"trainable": False, "aggregation": "sum", "synchronization": "on_read"}
    return keras.Variable("zeros", (size,), dtype, name="log_totals", **settings)


def with_means(model: keras.Model, logs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the logs with each averaged scalar replaced by its mean, and resets the totals."""
    sums: dict[str, np.ndarray] = {}
    for names, total in log_totals(model).items():
        with plugin().replicas.of_model(model):
            (whole,) = plugin().replicas.sum([plugin().as_tensor(total)])
        *values, rows = ops.convert_to_numpy(whole)
        for name, value in zip(names, values, strict=True):
            sums[name] = sums.get(name, 0) + np.array([value, rows])
    reset_totals(model)
    means = {name: float(value / rows) for name, (value, rows) in sums.items() if rows}
    results = [means.pop(name) for name in list(means) if name.startswith(_RESULT)]
    return dict(logs) | {
        name: mean
        for name, mean in means.items()
        if not np.ndim(logs.get(name, 0)) and not np.isclose(mean, results, 1e-6, 0).any()
    }


def reset_totals(model: keras.Model) -> None:
    for total in log_totals(model).values():
        total.assign(ops.zeros(total.shape, total.dtype))
