"""The NumPy side of one call of a host op: splits it into rows, and checks what comes back."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import check_names
from multigrad.base.errors import RefusedValue
from multigrad.core.declaration import Declaration, DeclaredRule, Saved
from multigrad.core.gradients import input_paths, one_per_leaf
from multigrad.engine.tensors import Shape
from multigrad.host.parameters import Unnamed
from multigrad.host.signature import CallShapes, Signature, match_shapes
from multigrad.host.workers import Workers

Arrays = Sequence[np.ndarray]


@dataclasses.dataclass
class Job:
    """One call of a host op, with its options and the structure of its inputs."""

    declaration: Declaration
    signature: Signature
    vectorized: bool
    workers: Workers
    structure: nests.Structure
    options: Mapping[str, Any]
    unnamed: Unnamed | None

    def __post_init__(self) -> None:
        self.label = self.declaration.label
        self.paths = input_paths(self.declaration, self.structure)
        pairs = zip(self.signature.inputs, self.structure[2], strict=True)
        self.cores = [core for core, child in pairs for _ in range(nests.size(child))]
        self._last_shapes: tuple[list[Shape], CallShapes] | None = None

    def shapes(self, inputs: Sequence[Any]) -> CallShapes:
        given = [tuple(x.shape) for x in inputs]
        last = self._last_shapes  # A compiled step calls again and again with the same shapes.
        if last is None or last[0] != given:
            leaves = list(zip(self.paths, self.cores, given, strict=True))
            last = given, match_shapes(self.signature, self.label, leaves, self.options)
            if all(type(size) is int for shape in given for size in shape):
                self._last_shapes = last
        return last[1]

    def refuse_crossed_rows(self, inputs: Sequence[Any]) -> None:
        """Refuses labels and predictions that would broadcast to all pairs of rows.

        Keras gives labels a last axis if the predictions are one wide. Both then have the shape (B, 1), but
        under "(),(1)->()" only the predictions count that axis as part of a row.
        """
        cores = self.shapes(inputs).inputs
        for one, other in itertools.permutations(range(len(inputs)), 2):
            if cores[one] or cores[other] != (1,):
                continue
            shape = tuple(inputs[one].shape)
            if shape == tuple(inputs[other].shape) and any(size != 1 for size in shape):
                raise RefusedValue.of(
                    "map",
                    f"{self.label} got {self.paths[one]!r} and {self.paths[other]!r} with the shape "
                    f"{shape}, and would pair each row of one with every row of the other. Write (1) "
                    f"for {self.paths[one]!r} in the signature {self.signature.text!r}. To get all "
                    f"pairs, give {self.paths[other]!r} a first axis of 1.",
                )

    def require_separate_rows(
        self, inputs: Arrays, within_bounds: Callable[..., np.ndarray]
    ) -> bool:
        """Refuses a vectorized function in which one row affects another.

        It compares the middle row's result with that in a batch of copies of this row. Returns false if the
        rows are all alike, so that the test shows nothing.
        """
        shapes = self.shapes(inputs)
        copies = [
            within_bounds(np.broadcast_to(_middle_row(x, core), x.shape), x)
            for x, core in zip(inputs, shapes.inputs, strict=True)
            if x.size
        ]
        if len(copies) < len(inputs) or all(map(np.array_equal, inputs, copies)):
            return False
        results = [outputs for outputs, _ in self.evaluate([inputs, inputs, copies], shapes)]
        for core, y, again, alone in zip(shapes.outputs, *results, strict=True):
            gap = np.abs(_middle_row(y, core) - 1.0 * _middle_row(alone, core))
            # A solver that picks one step size for all rows moves each a little.
            is_moved = np.any(gap > 0.01 * np.max(np.abs(y), initial=0))
            if is_moved and np.array_equal(y, again):  # Or else it is noisy.
                raise RefusedValue.of(
                    "map",
                    f"{self.label} lets one row affect another, so moving all rows at once would give "
                    "a wrong gradient. Make it work along the last axes, as by `axis=-1`, or drop "
                    "`vectorized=True`.",
                )
        return True

    def evaluate(
        self, points: Sequence[Arrays], shapes: CallShapes
    ) -> list[tuple[list[np.ndarray], list[dict[str, Any]]]]:
        """Runs the forward at several points at once. Each gives outputs, and what each row saved."""
        calls = [
            (nests.unflatten(self.structure, row), self.options)
            for point in points
            for row in self._rows(point, shapes.inputs, shapes)
        ]
        results = self.workers.run(self.declaration.function, calls)
        count = len(calls) // len(points)
        return [
            self._collect(results[start * count :][:count], shapes, self.label)
            for start in range(len(points))
        ]

    def differentiate(
        self,
        backward: DeclaredRule,
        inputs: Arrays,
        cotangents: Arrays,
        outputs: Arrays,
        saved: Sequence[Mapping[str, Any]] | None,
        needs: frozenset[str],
    ) -> list[np.ndarray]:
        """Runs the user's backward. `outputs` is empty unless it asks for them."""
        shapes = self.shapes(inputs)
        dys = list(map(_bare, self._rows(cotangents, shapes.outputs, shapes)))
        results = self._run_rule(backward, dys, inputs, outputs, saved, needs)
        expected = [x.shape for x in inputs] if self.vectorized else shapes.inputs
        per_row = [
            one_per_leaf(result, self.declaration, self.structure, expected, on_host=True)
            for result in results
        ]
        return [
            self._total([row[index] for row in per_row], index, x, shapes)
            for index, x in enumerate(inputs)
        ]

    def push(
        self,
        rule: DeclaredRule,
        inputs: Arrays,
        tangents: Arrays,
        outputs: Arrays,
        saved: Sequence[Mapping[str, Any]] | None,
        needs: frozenset[str],
    ) -> list[np.ndarray]:
        """Runs the user's jvp rule."""
        shapes = self.shapes(inputs)
        rows = self._rows(tangents, shapes.inputs, shapes)
        dxs = [_bare(nests.unflatten(self.structure, row)) for row in rows]
        results = self._run_rule(rule, dxs, inputs, outputs, saved, needs)
        zeros = [np.zeros(shapes.batch * self.vectorized + core) for core in shapes.outputs]

        def dense(result: Any) -> Any:
            parts = [result] * len(zeros) if len(zeros) == 1 or result is None else result
            if not isinstance(parts, (list, tuple)) or len(parts) != len(zeros):
                return result
            return _bare(
                [zero if dy is None else dy for dy, zero in zip(parts, zeros, strict=True)]
            )

        who = f"The jvp rule of host op {self.declaration.name!r}"
        return self._collect(list(map(dense, results)), shapes, who)[0]

    def _run_rule(
        self,
        rule: DeclaredRule,
        seeds: Sequence[Any],
        inputs: Arrays,
        outputs: Arrays,
        saved: Sequence[Mapping[str, Any]] | None,
        needs: frozenset[str],
    ) -> list[Any]:
        """Makes one call per seed, which is a row's dy or dx."""
        shapes, calls = self.shapes(inputs), []
        ys = self._rows(outputs, shapes.outputs, shapes) if outputs else None
        for index, row in enumerate(self._rows(inputs, shapes.inputs, shapes)):
            known = {"output": ys and _bare(ys[index]), "needs": needs, **self.options}
            known.update(
                zip(self.declaration.inputs, nests.unflatten(self.structure, row), strict=True)
            )
            if self.unnamed:
                known[self.unnamed.name] = tuple(known[name] for name in self.unnamed.inputs)
            known.update(saved[index] if saved else {})
            calls.append(([seeds[index]], {name: known[name] for name in rule.wanted}))
        return self.workers.run(rule.function, calls)

    def check_saved(self, wanted: Sequence[str], saved: Sequence[Mapping[str, Any]]) -> None:
        given = [*self.declaration.inputs, *self.options, *(self.unnamed or ())[:1]]
        for names in {tuple(row) for row in saved}:
            if taken := set(names) & set(given):
                raise ValueError(
                    f"{self.label} saves a value as {min(taken)!r}, which already names an input or "
                    "option. Save it under another name."
                )
            who = f"The backward or jvp rule of host op {self.declaration.name!r}"
            check_names(wanted, [*given, *names, "output", "needs"], who)

    def _rows(self, arrays: Arrays, cores: Sequence[Shape], shapes: CallShapes) -> list[Arrays]:
        """The arguments of each call. An empty batch makes none."""
        if self.vectorized:
            return [] if 0 in shapes.batch else [arrays]
        full = [
            np.broadcast_to(x, shapes.batch + core) for x, core in zip(arrays, cores, strict=True)
        ]
        return [[x[(*row, ...)] for x in full] for row in np.ndindex(shapes.batch)]

    def _collect(
        self, results: Sequence[Any], shapes: CallShapes, who: str
    ) -> tuple[list[np.ndarray], list[dict[str, Any]]]:
        saved = [result.values if isinstance(result, Saved) else {} for result in results]
        rows = [self._outputs(result, shapes, who) for result in results]
        outputs = [
            self._join([row[index] for row in rows], shapes.batch + core)
            for index, core in enumerate(shapes.outputs)
        ]
        return outputs, saved

    def _join(self, parts: Arrays, shape: Shape) -> np.ndarray:
        return parts[0] if self.vectorized and parts else np.array(parts).reshape(shape)

    def _outputs(self, result: Any, shapes: CallShapes, who: str) -> list[np.ndarray]:
        result = result.output if isinstance(result, Saved) else result
        count = len(shapes.outputs)
        if count > 1 and not (isinstance(result, (list, tuple)) and len(result) == count):
            raise ValueError(
                f"{who} returned {result!r:.80}, but its signature {self.signature.text!r} "
                f"has {count} outputs. Return a tuple of {count}."
            )
        outputs = [self._numeric(y, f"{who} returned") for y in (result if count > 1 else [result])]
        for index, (y, core) in enumerate(zip(outputs, shapes.outputs, strict=True)):
            if y.shape != (shape := shapes.batch + core if self.vectorized else core):
                raise ValueError(
                    f"{who} returned shape {y.shape} for output {index}, but by its signature "
                    f"{self.signature.text!r} that must be {shape} for "
                    f"{'this batch' if self.vectorized else 'each row'}."
                )
        return outputs

    def _numeric(self, value: Any, subject: str) -> np.ndarray:
        try:
            array = np.asarray(value)
        except ValueError:  # A ragged list.
            array = np.asarray(None)
        if array.dtype.kind not in "biufc" or np.ma.is_masked(value):
            raise TypeError(f"{subject} {value!r:.80}, which is not an array of numbers.")
        return array

    def _total(
        self, parts: Sequence[Any], index: int, x: np.ndarray, shapes: CallShapes
    ) -> np.ndarray:
        """Joins the gradients that the calls gave for one input, summing where it was shared."""
        if x.dtype.kind not in "fc" or all(part is None for part in parts):
            return np.zeros_like(x)
        core = shapes.inputs[index]
        if self.vectorized:
            gradient = self._fit(parts[0], index, x.shape, shapes.batch, shapes)
        else:
            rows = [
                np.zeros(core) if part is None else self._fit(part, index, core, (), shapes)
                for part in parts
            ]
            gradient = self._join(rows, shapes.batch + core)
        gradient = gradient if x.dtype.kind == "c" else gradient.real
        return sum_to(gradient, x.shape).astype(x.dtype, copy=False)

    def _fit(
        self, part: Any, index: int, own: Shape, batch: Shape, shapes: CallShapes
    ) -> np.ndarray:
        """Checks a gradient's shape. As in any op, it may have that of an output, and is then summed."""
        gradient, core = (
            self._numeric(part, f"{self.label} gave the gradient"),
            shapes.inputs[index],
        )
        if gradient.shape in (own, batch + core):
            return gradient
        for output in shapes.outputs:
            padded = (1,) * (len(output) - len(core)) + core
            fits = len(padded) == len(output) and all(
                size in (1, other) for size, other in zip(padded, output, strict=True)
            )
            if fits and gradient.shape == batch + output:
                return sum_to(gradient, batch + padded).reshape(batch + core)
        raise ValueError(
            f"The backward of host op {self.declaration.name!r} returned a gradient of shape "
            f"{gradient.shape} for {self.paths[index]!r}, which has shape {own}. Return that shape, "
            "or the shape of an output that the input broadcasts to."
        )


def sum_to(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Undoes a broadcast from `shape`."""
    if array.shape == shape:
        return array
    extra = array.ndim - len(shape)
    axes = [*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1)]
    return np.asarray(array.sum(tuple(axes), dtype=np.result_type(array, np.float64))).reshape(
        shape
    )


def _middle_row(x: np.ndarray, core: Shape) -> np.ndarray:
    return x[tuple(size // 2 for size in x.shape[: x.ndim - len(core)])]


def _bare(arrays: Arrays) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
