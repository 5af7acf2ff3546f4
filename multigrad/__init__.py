"""Custom gradients for Keras 3 that run the same on TensorFlow, JAX, PyTorch and MLX."""

from multigrad import startup as _startup

if not _startup.is_command():
    _startup.choose_engine()

    from multigrad import callbacks, explain, ops, optimizers, parametrizations, random, testing
    from multigrad.base.errors import Refusal
    from multigrad.core.declaration import save
    from multigrad.core.op import Op, op
    from multigrad.core.registry import registry
    from multigrad.drivers.api import fit_full_batch, least_squares, minimize
    from multigrad.engine.plugin import preload as _preload
    from multigrad.engine.precision import use_float64
    from multigrad.foreign.declaration import foreign_op
    from multigrad.foreign.torch_layer import TorchLayer
    from multigrad.host.finite_difference import FiniteDifference
    from multigrad.host.op import host_op
    from multigrad.host.spsa import SPSA
    from multigrad.layers.op_layer import OpLayer
    from multigrad.layers.recurrent import Recurrent
    from multigrad.layers.resets import preserve_states, reset_states
    from multigrad.layers.stateful import StatefulLayer
    from multigrad.layers.weights import Weight
    from multigrad.ops.implicit import implicit
    from multigrad.optimizers.bounds import Bounds
    from multigrad.optimizers.flat import FlatOptimizer
    from multigrad.stock.switch import portable
    from multigrad.testing.gradcheck import gradcheck
    from multigrad.training.model import Model
    from multigrad.transforms.checkpoints import checkpoint
    from multigrad.transforms.compiling import jit
    from multigrad.transforms.forward import jvp
    from multigrad.transforms.gradients import grad, value_and_grad, vjp
    from multigrad.transforms.jacobians import hessian, hvp, jacobian
    from multigrad.transforms.lifting import lift
    from multigrad.transforms.loops import scan, while_loop
    from multigrad.transforms.mapping import vmap
    from multigrad.transforms.places import capture, input_of, output_of
    from multigrad.views.rewriting import rewrite
    from multigrad.views.view import View

    _preload()

__version__ = "0.3.0"
__all__ = [
    "SPSA",
    "Bounds",
    "FiniteDifference",
    "FlatOptimizer",
    "Model",
    "Op",
    "OpLayer",
    "Recurrent",
    "Refusal",
    "StatefulLayer",
    "TorchLayer",
    "View",
    "Weight",
    "callbacks",
    "capture",
    "checkpoint",
    "explain",
    "fit_full_batch",
    "foreign_op",
    "grad",
    "gradcheck",
    "hessian",
    "host_op",
    "hvp",
    "implicit",
    "input_of",
    "jacobian",
    "jit",
    "jvp",
    "least_squares",
    "lift",
    "minimize",
    "op",
    "ops",
    "optimizers",
    "output_of",
    "parametrizations",
    "portable",
    "preserve_states",
    "random",
    "registry",
    "reset_states",
    "rewrite",
    "save",
    "scan",
    "testing",
    "use_float64",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
