"""This plugin's rows of the table of hooks."""

import torch
from multigrad.extend import BACKEND_OPS, CONDITIONS, ESCAPES, UPDATES_IN_PLACE, Hook

_WAYS_OUT = ("__array__", "__float__", "__complex__", "item", "tolist", "numpy")
ESCAPES.add(*((torch.Tensor, name) for name in _WAYS_OUT))
# The second name is the only sign of a function that was made earlier. An older Keras has neither.
_GRAD_NAMES = ("grad", "standardize_argnums") if hasattr(BACKEND_OPS.core, "grad") else ()
KERAS_GRADS = Hook(
    "torch: keras gradients",
    "`keras.ops.grad` detaches its arguments and its result, so an outer gradient would be zero.",
    *((BACKEND_OPS.core, name) for name in _GRAD_NAMES),
)
KERAS_MAPS = Hook(
    "torch: keras maps",
    "`torch.vmap` drops a tensor's class, and with it the mark of a gradient that kept no graph.",
    (BACKEND_OPS.core, "vectorized_map"),
)
AUGMENTED_ASSIGNMENTS = Hook(
    "torch: augmented assignments",
    "In compiled code, `x += y` would change a carry or an argument for everyone, and elsewhere it doesn't.",
    is_hidden=True,
)
OLD_TF32_FLAG = Hook(
    "torch: old TF32 flag",
    "`cudnn.flags` and `torch.export` read it to put it back, and it raises under the newer setting.",
    (torch._C, "_get_cudnn_allow_tf32"),
)
RECURRENT_KERNELS = Hook(
    "torch: recurrent kernels",
    "cuDNN's have no second derivative, nor a first in inference, and its one switch slows convolutions.",
    *((torch._VF, name) for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")),
)
REENTRANT_CHECKS = Hook(
    "torch: reentrant checks",
    "A reentrant checkpoint refuses a plain backward pass, if that runs inside `autograd.grad`.",
    (torch.autograd, "_is_checkpoint_valid"),
)
CUSTOM_BACKWARDS = Hook(
    "torch: custom backwards",
    "One that is not linear would be transposed unchecked.",
    (torch.autograd.function.BackwardCFunction, "apply"),
)
CUSTOM_FUNCTIONS = Hook(
    "torch: custom functions",
    "Under a map, the backward of one with shared arguments would run once for all rows.",
    (torch.autograd.function, "custom_function_call"),
)
KERAS_CUSTOM_GRADIENTS = Hook(
    "torch: keras custom gradients",
    "What its backward closes over is computed with no graph, which loses terms of a second derivative.",
    (getattr(BACKEND_OPS.core, "CustomGradientFunction", None), "forward"),
)


def add_places_to_shared_hooks() -> None:
    """For the active backend. torch imports this module as a guest too."""
    optimizers = "keras.src.backend.torch.optimizers"
    parallel = f"{optimizers}.torch_parallel_optimizer:TorchParallelOptimizer"
    ESCAPES.add((BACKEND_OPS.core.Variable, "__array__"))  # Keras 3.13's detaches the value first.
    CONDITIONS.add((torch.Tensor, "__bool__"))
    UPDATES_IN_PLACE.add(
        (f"{optimizers}.torch_optimizer:TorchOptimizer", "_apply_weight_decay"),
        (parallel, "_backend_update_step"),
        (parallel, "_backend_reset_gradient_accumulators"),
        (parallel, "_backend_increment_gradient_accumulators"),
    )
