"""Ops under an engine's own settings. Only torch has autocast, or tensors on several devices."""

import contextlib

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Total
from sample_ops import dense
from scipy import special
from support import BACKEND, close, numpy, tensor

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(4, 16)), RANDOM.normal(size=(16, 9))
LABELS = np.int32([0, 3, 8, 1])


def autocast():
    if BACKEND != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.autocast(ops.zeros(()).device.type, torch.bfloat16)


def test_a_dense_op_under_autocast():
    with autocast():
        y, pull = mg.vjp(dense, tensor(X), tensor(W), ops.zeros(9))
    close(pull(ops.ones_like(y))[0], np.ones((4, 9)) @ W.T, 0.05)


@pytest.mark.slow
def test_ready_made_ops_are_as_accurate_under_autocast():
    with autocast():
        slope = mg.grad(mg.ops.linear_cross_entropy)(tensor(X), tensor(W), LABELS)
        z = mg.ops.fixed_point(
            ops.zeros((4, 9)), (tensor(X @ W),), fn=lambda z, b: z @ ops.eye(9) / 2 + b
        )
    close(slope, (special.softmax(X @ W, 1) - np.eye(9)[LABELS]) @ W.T, 1e-5)
    close(z, 2 * X @ W, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        mg.ops.straight_through,
        mg.ops.spike,
        lambda x: mg.ops.block_relu(x, block_size=2),
        lambda x: mg.ops.learned_step_quantize(x, 0.5),
        lambda x: mg.ops.linear_cross_entropy(x, np.float32(W), LABELS),
        lambda x: mg.ops.soft_dtw(x[:, :2, None], x[:, :3, None]),
        lambda x: mg.random.Dropout(0.5, seed=0)(x, training=True),
        lambda x: Total(streams=4)(x),
    ],
)
def test_tensors_are_moved_to_keras_s_device(use):
    x = tensor(X)
    expected = numpy(use(x))
    with keras.device("meta" if BACKEND == "torch" else "cpu:0"):
        y = use(x)
    assert tuple(y.shape) == expected.shape
    assert y.is_meta if BACKEND == "torch" else np.allclose(numpy(y), expected, atol=1e-5)
