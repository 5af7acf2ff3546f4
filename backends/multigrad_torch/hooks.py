"""This plugin's rows of the table of hooks."""

import torch
from multigrad.extend import ESCAPES, Hook

ESCAPES.add(*((torch.Tensor, name) for name in ("__array__", "__float__", "item", "tolist")))
OLD_TF32_FLAG = Hook(
    "torch: old TF32 flag",
    "`cudnn.flags` and `torch.export` read it to put it back, and it raises under the newer setting.",
    (torch._C, "_get_cudnn_allow_tf32"),
)
