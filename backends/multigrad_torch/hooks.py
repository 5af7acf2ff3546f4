"""This plugin's rows of the table of hooks."""

import torch
from multigrad.extend import BACKEND_OPS, ESCAPES, Hook

_WAYS_OUT = ("__array__", "__float__", "__complex__", "item", "tolist", "numpy")
ESCAPES.add(*((torch.Tensor, name) for name in _WAYS_OUT))
# The second name is the only sign of a function that was made earlier. An older Keras has neither.
_GRAD_NAMES = ("grad", "standardize_argnums") if hasattr(BACKEND_OPS.core, "grad") else ()
KERAS_GRADS = Hook(
    "torch: keras gradients",
    "`keras.ops.grad` detaches its arguments and its result, so an outer gradient would be zero.",
    *((BACKEND_OPS.core, name) for name in _GRAD_NAMES),
)
OLD_TF32_FLAG = Hook(
    "torch: old TF32 flag",
    "`cudnn.flags` and `torch.export` read it to put it back, and it raises under the newer setting.",
    (torch._C, "_get_cudnn_allow_tf32"),
)
