"""Checkpoints as rules, since `mx.checkpoint` drops the gradient of all that its function closes over."""

from collections.abc import Callable, Sequence

import mlx.core as mx
from multigrad.extend import Rerun, Rule, Scope, Tensor, gradients_of

from multigrad_mlx.graphs import are_differentiated
from multigrad_mlx.rules import computed_after, custom_vjp
from multigrad_mlx.traces import NOTES, in_keras_map, in_transform, open_traces


def checkpoint(
    function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> list[Tensor]:
    # A map's placeholders would hide what the function closes over.
    if not in_transform() or {"map", "shapes"} & set(open_traces()) or in_keras_map():
        return function(inputs)
    rerun = Rerun(lambda *inputs: function(inputs), NOTES)
    # With nodes of their own, the inputs and weights differ from the same tensors in a closure.
    inputs, weights = list(map(mx.contiguous, inputs)), dict[int, Tensor]()
    scope = Scope(on_read=lambda each, value: weights.setdefault(id(each), mx.contiguous(value)))
    results = scope.run(rerun.first, *inputs)
    sources, count = [*inputs, *rerun.values], len(inputs)
    if any(
        are_differentiated(results, apart_from=sources)
    ):  # It closes over a differentiated tensor.
        return results

    def again(sources: Sequence[Tensor]) -> list[Tensor]:
        return rerun.again(*sources[:count], values=sources[count:])

    def backward(
        sources: Sequence[Tensor], cotangents: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        # Or else MLX would compute it again at once, or take it for the first run.
        later = computed_after(sources, [dy for dy in cotangents if dy is not None])
        return gradients_of(again, later, cotangents, needs)

    # The forward is a run of its own, so that a closure that went unseen is refused like an op's.
    rule = Rule("checkpoint", "`multigrad.checkpoint`", again, backward, first_call=True)
    return list(custom_vjp(rule, sources))
