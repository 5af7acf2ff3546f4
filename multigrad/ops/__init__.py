"""Ready-made ops: surrogate gradients, losses that save time or memory, and solvers."""

from multigrad.ops.cross_entropy import linear_cross_entropy
from multigrad.ops.dtw import soft_dtw
from multigrad.ops.solvers import argmin, fixed_point, linear_solve, root
from multigrad.ops.surrogates import (
    block_relu,
    clip_gradient,
    learned_step_quantize,
    reverse_gradient,
    spike,
    straight_through,
)

__all__ = [
    "argmin",
    "block_relu",
    "clip_gradient",
    "fixed_point",
    "learned_step_quantize",
    "linear_cross_entropy",
    "linear_solve",
    "reverse_gradient",
    "root",
    "soft_dtw",
    "spike",
    "straight_through",
]
