"""Foreign code for one engine, for whichever backend is active."""

import functools
import importlib

import multigrad as mg
import keras
import numpy as np


def library(engine):
    names = {
        "jax": "jax.numpy",
        "torch": "torch",
        "tensorflow": "tensorflow.math",
        "mlx": "mlx.core",
    }
    return importlib.import_module(names[engine])


def bent(engine, of_dy=lambda dy: 3 * dy):
    """sin x, with the gradient `of_dy(dy)`·cos x by that engine's own custom gradient."""
    m, module = library(engine), importlib.import_module(engine)
    if engine == "jax":
        f = module.custom_vjp(lambda x: m.sin(x))
        f.defvjp(lambda x: (f(x), x), lambda x, dy: (of_dy(dy) * m.cos(x),))
        return f
    if engine == "tensorflow":
        return module.custom_gradient(lambda x: (m.sin(x), lambda dy: of_dy(dy) * m.cos(x)))

    class Bent(module.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: m.sin(x))
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, dy: of_dy(dy) * m.cos(ctx.saved_tensors[0]))

    return Bent.apply


@functools.cache
def wave(engine):
    sine = bent(engine)

    @mg.foreign_op(engine, name=f"cases.{engine}.wave")
    def wave(x, params, *, power=1):
        return sine(x * params["w"]) + params["rest"][0] ** power

    return wave


def wave_model(engine):
    weights = {"params": {"w": np.float32([0.5, 0.25]), "rest": (mg.Weight((), "ones"),)}}
    return keras.Sequential(
        [keras.Input((2,)), mg.OpLayer(wave(engine).with_options(power=2), weights)]
    )


@keras.saving.register_keras_serializable("cases")
def torch_network(dropout=0.0):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(3)
            self.last.weight = self.first.weight
            self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout, "gelu", batch_first=True)

        def forward(self, x):
            return self.last(self.attend(self.norm(self.first(x))))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Network()
