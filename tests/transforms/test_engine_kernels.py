"""The engines' kernels whose own derivatives are wrong or missing."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from nestings import assert_nested_slopes, with_derivatives
from support import BACKEND, close, compiled, numpy, tensor
from sweeps import sweep_on


@pytest.mark.slow
@pytest.mark.parametrize("nesting", ["grad of grad of grad", "grad of jvp", "jvp of mapped grad"])
def test_layer_normalization_has_the_derivatives_of_its_formula(nesting):
    x, v, w = map(tensor, np.random.default_rng(0).normal(size=(3, 2, 4)))
    layer = keras.layers.LayerNormalization()
    layer.build((None, 4))

    def formula(x):
        centered = x - ops.mean(x, -1, keepdims=True)
        return centered * ops.rsqrt(ops.mean(centered**2, -1, keepdims=True) + layer.epsilon)

    def derivatives(f):
        function = with_derivatives(lambda t: ops.sum(ops.sin(f(x + t * v) + w)), nesting)
        return numpy((compiled(function) if BACKEND == "jax" else function)(tensor(0)))

    close(derivatives(layer), derivatives(formula), 1e-4)


@pytest.mark.parametrize("length", [4, 5, 9])
@sweep_on("jax", "eager-*")
def test_a_real_fft_may_crop_or_pad(run, length):
    x, dy = np.linspace(1, 2, 7), np.random.default_rng(0).normal(size=(2, length // 2 + 1))
    matrix = np.fft.rfft(np.eye(7), length)

    def f(x):
        return ops.stack(ops.rfft(x, fft_length=length))

    wanted = matrix.real @ dy[0] + matrix.imag @ dy[1]
    close(run(mg.grad(lambda x: f(x) * tensor(dy)))(tensor(x)), wanted, 1e-5)
    close(mg.jvp(f, (tensor(x),), (tensor(x),))[1], [x @ matrix.real, x @ matrix.imag], 1e-5)


@pytest.mark.parametrize("length", [4, 5, 14])
def test_an_inverse_real_fft_may_crop_or_pad(length):
    x, dy = ops.ones(6), np.random.default_rng(0).normal(size=length)
    found = mg.grad(lambda *z: ops.irfft(z, fft_length=length) * tensor(dy), (0, 1))(x, x)
    for gradient, unit in zip(found, (1, 1j), strict=True):
        close(gradient, np.fft.irfft(unit * np.eye(6), length) @ dy, 1e-5)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "reflect", "wrap"])
@sweep_on("jax", "*-nearest", "wrap-*", "reflect-*")
def test_a_warp_keeps_its_values_and_its_gradient_is_the_transpose(interpolation, fill_mode):
    images, dy = map(tensor, np.random.default_rng(0).uniform(size=(2, 1, 5, 6, 2)))

    def warp(images):
        transform = tensor([[2.31, 0.43, -4.17, -0.79, 3.13, -1.57, 0, 0]])  # Keras 3.13 edits it.
        return ops.image.affine_transform(images, transform, interpolation, fill_mode, 0.5)

    y, pull = mg.vjp(warp, images)
    close(y, numpy(warp(images)), 1e-5)
    close(ops.sum(pull(dy)[0] * images), numpy(ops.sum(dy * (y - warp(0 * images)))), 1e-5)


def test_hsv_to_rgb_keeps_its_values_under_a_gradient():
    images = tensor(np.random.default_rng(0).uniform(size=(1, 5, 6, 3)))
    y, pull = mg.vjp(ops.image.hsv_to_rgb, images)
    close(y, numpy(ops.image.hsv_to_rgb(images)), 1e-5)
    close(pull(ops.ones_like(y))[0][..., 2], numpy(ops.sum(y, -1) / images[..., 2]), 1e-5)


if BACKEND == "torch":
    import torch
    from torch.nn import functional as F

    def recurrent(kind):
        module = kind(4, 4, batch_first=True).to(ops.ones(()).device, torch.float64)
        return lambda x, w: module(x * w)[0]

    LABELS = [[0, 1, 2, 3], [3, 1, 1, 0]]
    # Each takes x, shaped (2, 4, 4), and a weight, shaped (4,).
    FUSED = {
        "layer_norm": lambda x, w: F.layer_norm(x, (4,), w, w.square()),
        "layer_norm, bare": lambda x, w: F.layer_norm(x * w, (4, 4)),
        "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, w.square(), training=True),
        "batch_norm, bare": lambda x, w: F.batch_norm(x * w, None, None, training=True),
        "batch_norm, running": lambda x, w: F.batch_norm(x, x.new_zeros(4), x.new_ones(4), w, w),
        "instance_norm": lambda x, w: F.instance_norm(x, weight=w, bias=w.square()),
        "group_norm": lambda x, w: F.group_norm(x, 2, w, w.square()),
        "rms_norm": lambda x, w: F.rms_norm(x, (4,), w, 1e-3),
        "weight_norm": lambda x, w: torch._weight_norm(x[0], w[:, None], 0),
        "weight_norm, by column": lambda x, w: torch._weight_norm(x[0], w[None], 1),
        "local_response_norm": lambda x, w: F.local_response_norm(x * w, 2, 1.0),
        "normalize": lambda x, w: F.normalize(x * w, 3),
        "cosine_similarity": lambda x, w: F.cosine_similarity(x, w, -1),
        "attention": lambda x, w: F.scaled_dot_product_attention(x[None], x[None] * w, x[None]),
        "softmax": lambda x, w: F.softmax(x * w, 1) + F.log_softmax(x, 2) + x.logsumexp(1, True),
        "activations": lambda x, w: (
            F.gelu(x) + F.silu(x * w) + F.mish(x) + F.gelu(x, approximate="tanh")
        ),
        "kinked": lambda x, w: F.elu(x) + F.prelu(x, w) + F.hardswish(x) + F.celu(x) + F.selu(x),
        "soft": lambda x, w: F.softplus(x * w) + F.logsigmoid(x) + F.softshrink(x) + x.erf(),
        "glu": lambda x, w: F.glu(x * w),
        "moments": lambda x, w: sum(torch.var_mean(x * w, 1)) + x.std(2) + x.prod(1),
        "cross_entropy": lambda x, w: F.cross_entropy(
            x, x.new_tensor(LABELS).long(), label_smoothing=0.1
        ),
        "binary_cross_entropy": lambda x, w: F.binary_cross_entropy(x.sigmoid(), (x * w).sigmoid()),
        "with_logits": lambda x, w: F.binary_cross_entropy_with_logits(x, (x * w).sigmoid()),
        "regression": lambda x, w: (
            F.huber_loss(x, x * w) + F.smooth_l1_loss(x * w, x) + F.mse_loss(x, x * w)
        ),
        "kl_div": lambda x, w: F.kl_div(x, (x * w).softmax(-1), reduction="batchmean"),
        "soft_margin": lambda x, w: F.soft_margin_loss(x * w, x.new_ones(2, 4, 4)),
        "bilinear": lambda x, w: F.bilinear(x[0], x[1], x * w),
        "conv": lambda x, w: F.conv_transpose1d(F.conv1d(x, x[..., :2], w[:2]), x[..., 2:]),
        "interpolate": lambda x, w: F.interpolate(
            x[None] * w, (3, 5), mode="bicubic", antialias=True
        ),
        "gru": recurrent(torch.nn.GRU),
        "lstm": recurrent(torch.nn.LSTM),
    }

    @pytest.mark.parametrize("name", FUSED)
    def test_a_fused_kernel_has_true_higher_derivatives(name, float64):
        def along_a_line():
            random, shapes = np.random.default_rng(0), [(2, 4, 4)] * 2 + [4] * 2
            x, dx, w, dw = (tensor(random.normal(size=shape), "float64") for shape in shapes)

            def f(t):
                y = FUSED[name](x + t * dx, w + t * dw).flatten()
                return (y + torch.arange(len(y), device=y.device)).sin().sum()

            return f

        nestings = [
            "grad of grad of grad of grad",
            "jvp of jvp",
            "grad of mapped grad",
            "mapped grad of grad of grad",
        ]
        assert_nested_slopes(along_a_line, nestings, name.startswith("weight_norm"))
