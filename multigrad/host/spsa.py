"""Gradients of a noisy black box, from a few random directions."""

import collections
import dataclasses
import itertools
import math
import numbers
import zlib
from collections.abc import Iterator

import numpy as np
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.engine.host_calls import callers, noisy_gradient_refusal, note_noisy_gradient
from multigrad.host.difference_quotients import real_rows, within_bounds
from multigrad.host.finite_difference import (
    as_gradient,
    quotients,
    running_jacobian,
    weighted,
)
from multigrad.host.job import Arrays, Job
from multigrad.variables.step import Step

# Lambdas and local functions have one stream between them, so they take turns in it.
_backwards_of_unnamed: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)


@dataclasses.dataclass(frozen=True)
class SPSA:
    """Estimates a host op's gradient by simultaneous perturbation (Spall, 1992). Pass it as `gradient=`.

    SPSA moves all the entries of a row at once, each by ±`step` at random, and takes a central
    difference. That costs 2·`samples` calls per row and input, at any width. The gradient is right only
    on average, so it suits SGD and Adam. Line searches, Levenberg-Marquardt, forward mode and the replicas
    of TensorFlow and torch refuse it.

    The directions depend on `seed`, the op's name, the training step, the row and the input. In `fit` the
    step is the optimizer's count, so a saved model goes on as the unbroken run would. Elsewhere it is the
    number of the op's earlier backwards. Several calls of one op in a step get their directions in the
    order in which the engine runs their backwards.

    Args:
        samples: How many directions to average over.
        step: How far each entry moves. Make the change that it causes larger than the noise.
        seed: Selects the sequence of directions.
    """

    samples: int = 1
    step: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        if not is_count(self.samples):
            raise ValueError(f"SPSA's `samples` must be a positive integer, not {self.samples!r}.")
        if not (isinstance(self.step, numbers.Real) and 0 < float(self.step) < math.inf):
            raise ValueError(f"SPSA's `step` must be a positive number, not {self.step!r}.")
        if not is_count(self.seed, least=0):
            raise ValueError(f"SPSA's `seed` must be an integer from 0, not {self.seed!r}.")


class Sampler:
    """Draws one op's directions."""

    def __init__(self, settings: SPSA, name: str | None) -> None:
        self.settings = settings
        # Two ops in a row that shared their directions would give a biased gradient.
        self.stream = zlib.crc32((name or "").encode())
        # Counted by input, since engines differ in which unused gradients they compute.
        self.backwards = collections.defaultdict(itertools.count) if name else _backwards_of_unnamed

    def estimate(self, job: Job, index: int, inputs: Arrays, cotangents: Arrays) -> np.ndarray:
        if running_jacobian():
            raise noisy_gradient_refusal(job.label, "Levenberg-Marquardt")
        note_noisy_gradient(job.label)
        samples, step, seed = dataclasses.astuple(self.settings)
        shapes, x = job.shapes(inputs), inputs[index]
        rows = real_rows(x, shapes.inputs[index])
        random = np.random.default_rng([seed, self.stream, index, *self._position(index)])
        # Drawn row by row, so that a row's directions don't depend on how many rows follow it.
        draws = random.random((*rows.shape[:-1], samples, rows.shape[-1]))
        shifts = np.moveaxis(np.where(draws < 0.5, -step, step), -2, 0)
        ends = np.stack([rows + shifts, rows - shifts]).astype(rows.dtype, order="C")
        above, below = within_bounds(ends, rows) if x.dtype.kind == "f" else ends
        is_pinned = (above == below) & (ends[0] != ends[1])  # Its two bounds are equal.
        points = [
            nests.replaced(inputs, [index], [end.view(x.dtype).reshape(x.shape)])
            for end in (*above, *below)
        ]
        values = [ys for ys, _ in job.evaluate(points, shapes)]
        slopes = np.zeros((*shapes.batch, rows.shape[-1]))
        for sample in range(samples):
            changes = quotients(values[sample], values[samples + sample], np.ones(()), shapes)
            with np.errstate(all="ignore"):
                gaps = above[sample].astype(np.float64) - below[sample]  # What rounding left.
                gaps[is_pinned[sample]] = np.inf
                slopes += weighted(changes, cotangents, shapes)[..., None] / gaps
        return as_gradient(slopes / samples, job, index, inputs, cotangents)

    def _position(self, index: int) -> tuple[int, int]:
        """The step, and the number of earlier backwards in it.

        In training the optimizers count the steps, so a model that is saved or rolled back keeps its place.
        """
        steps = [each for each in callers() if isinstance(each, Step) and each.kind == "train"]
        if not steps:
            return next(self.backwards[index]), 0
        step = steps[-1]
        repeat, ahead = divmod(next(step.draws[self.stream, index]), step.model.steps_per_execution)
        return step.updates + ahead, repeat
