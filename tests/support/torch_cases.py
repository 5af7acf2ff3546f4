"""torch modules, and the plain torch loop that a `TorchLayer` is held to."""

import numpy as np
import torch
from support import close
from torch import nn


class Custom(nn.Module):
    """A module from a function of it and its input. Tensors among the attributes are buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            is_buffer = type(value) is torch.Tensor
            self.register_buffer(name, value) if is_buffer else setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def made(make):
    """The same module each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def plain_losses(module, loss_of, batches, rate):
    """Trains the module by SGD, with no Keras."""
    optimizer, losses = torch.optim.SGD(module.train().parameters(), rate), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(*map(torch.tensor, batch))).backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def assert_same_weights(layer, module, tolerance=1e-5):
    wanted = dict(module.named_parameters()) | dict(module.named_buffers())
    assert sorted(each.name for each in layer.weights) == sorted(wanted)
    for variable in layer.weights:
        close(variable, wanted[variable.name].detach().numpy(), tolerance)
