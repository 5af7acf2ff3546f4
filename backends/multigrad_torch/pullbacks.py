"""The graph of one run of torch code, from which derivatives of every order are taken."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from multigrad.extend import (
    Flat,
    Order,
    Tensor,
    Unsupported,
    missing_derivative,
    mode,
    noting,
    replaced,
)

from multigrad_torch import fused
from multigrad_torch.custom_gradients import checking_transposes
from multigrad_torch.graphs import (
    escape_error,
    is_differentiated,
    new_input,
    nodes_behind,
    refuse_single_use_backwards,
)
from multigrad_torch.hooks import REENTRANT_CHECKS

# A call swaps a module's tensors and seeds torch's one generator, and engines call from many threads.
lock = threading.RLock()
Block = Callable[[], contextlib.AbstractContextManager[Any]]


def around_each_pull(block: Block) -> None:
    """Has each backward pass of the running code take place in this block."""
    mode().notes.get("blocks_for_pulls", []).append(block)


def _refuse_outside_pulls(_: Tensor) -> None:
    if "is_pulling" not in mode().notes:
        raise escape_error()


class Graph:
    """Runs a function on leaves of its own, and is then its pullback."""

    have_run = False  # Until then, no transform needs to look for such leaves.

    def __init__(self, function: Flat, varied: Sequence[int], inputs: Sequence[Tensor]) -> None:
        self.inputs = replaced(inputs, varied, [new_input(inputs[index]) for index in varied])
        self.varied = set(varied)
        self.blocks: list[Block] = []
        with lock, torch.enable_grad(), noting(blocks_for_pulls=self.blocks):
            self.outputs = function(*self.inputs)
        nodes, own = nodes_behind(self.outputs), set(map(id, self.inputs))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self.closes_over_leaf = any(is_differentiated(x) and id(x) not in own for x in leaves)
        Graph.have_run = True
        for leaf in map(self.inputs.__getitem__, varied):
            leaf._multigrad_is_private = True
            leaf.register_hook(_refuse_outside_pulls)
        kinds = set(map(type, nodes))
        self.runs_python = any(
            issubclass(x, torch.autograd.function.BackwardCFunction) for x in kinds
        )
        self.attention = [x for x in nodes if type(x).__name__.startswith("ScaledDotProduct")]
        self.names = {kind.__name__ for kind in kinds}

    def __call__(
        self, orders: tuple[Order, ...], cotangents: Sequence[Tensor]
    ) -> list[Tensor] | None:
        count = len(self.inputs)
        if any(i < count and i not in self.varied for order in orders for i in order.varied):
            return None
        # The backwards of the fused attention kernels have no derivative. A plain one draws another mask.
        if len(orders) > 1 and self.attention:
            if any(getattr(node, "_saved_dropout_p", 0) for node in self.attention):
                raise missing_derivative("torch", "fused attention with dropout")
            return None
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock)
            stack.enter_context(noting(is_pulling=True))
            for block in self.blocks:
                stack.enter_context(block())
            # A GPU's backward would otherwise run on a thread of its own, which may be waiting for the lock.
            with torch.autograd.set_multithreading_enabled(False), checking_transposes():
                return self._pull(orders, cotangents)

    def _pull(self, orders: tuple[Order, ...], cotangents: Sequence[Tensor]) -> list[Tensor]:
        inputs, outputs = list(self.inputs), self.outputs
        # The check that a custom gradient is linear follows the graph of its backward.
        is_recorded = len(orders) > 1 or mode().pull.is_transposing
        if is_recorded and "CheckpointFunctionBackward" in self.names:
            raise Unsupported.of(
                "derivative",
                "torch has no second derivative or forward mode through a reentrant checkpoint. Pass it "
                "`use_reentrant=False`.",
            )
        for level, order in enumerate(orders, 1):
            dys, cotangents = cotangents[: len(order.used)], cotangents[len(order.used) :]
            is_last = level == len(orders)
            dys = dys if is_last else list(map(new_input, dys))
            xs, ys = [inputs[i] for i in order.varied], [outputs[i] for i in order.used]
            seeds = [(y, dy) for y, dy in zip(ys, dys, strict=True) if y.requires_grad]
            ys, inputs = [y for y, _ in seeds], [*inputs, *dys]
            found: Sequence[Tensor | None] = [None] * len(xs)
            if seeds and self.runs_python and not is_recorded:
                found = self._accumulated(ys, [dy for _, dy in seeds], xs)
            elif seeds:
                records = not is_last or mode().pull.is_transposing
                found = fused.grad(ys, xs, [dy for _, dy in seeds], create_graph=records)
            with torch.set_grad_enabled(not is_last):
                pairs = zip(xs, found, strict=True)
                outputs = [torch.zeros_like(x) if dx is None else dx.to_dense() for x, dx in pairs]
            if not is_last:
                refuse_single_use_backwards(outputs)
        return [dx.detach() for dx in outputs]

    def _accumulated(
        self, ys: Sequence[Tensor], dys: Sequence[Tensor], xs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Pulls by `backward`, and reads the gradients from `grad`.

        A backward in Python may start a pass of its own, as a reentrant checkpoint does. The gradients by the
        weights that it uses then show only there.
        """
        try:
            with REENTRANT_CHECKS.by(lambda _: True):
                torch.autograd.backward(ys, dys, retain_graph=True)
            return [x.grad for x in xs]
        finally:
            for index in self.varied:
                self.inputs[index].grad = None
