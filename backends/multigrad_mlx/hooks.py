"""This plugin's rows of the table of hooks."""

from typing import Any

import keras
import mlx.core as mx
import numpy as np
from keras_mlx.src.variable import Variable
from multigrad.extend import BACKEND_OPS, CONDITIONS, ESCAPES, NUMPY_PROTOCOLS, Hook

_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.power, np.matmul)


def _apply_ufunc(_: mx.array, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if ufunc in _ARITHMETIC and method == "__call__" and not options:
        return getattr(keras.ops, ufunc.__name__)(*inputs)
    arrays = (keras.ops.convert_to_numpy(x) if isinstance(x, mx.array) else x for x in inputs)
    return getattr(ufunc, method)(*arrays, **options)


_WAYS_OUT = ("__float__", "__complex__", "item", "tolist")
ESCAPES.add(*((mx.array, name) for name in _WAYS_OUT))
ESCAPES.add(*((mx.array, *method) for method in NUMPY_PROTOCOLS))
ESCAPES.add((Variable, "__array__"))
CONDITIONS.add((mx.array, "__bool__"))
OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
AUGMENTED_ASSIGNMENTS = Hook(
    "mlx: augmented assignments",
    "In compiled code, `x += y` would change a carry or an argument for everyone, and elsewhere it doesn't.",
    *((mx.array, f"__i{name}__") for name in OPERATORS),
    is_hidden=True,
)
NUMPY_OPERANDS = Hook(
    "mlx: numpy operands",
    "NumPy would compute `array * x` itself, and lose the gradient.",
    (mx.array, "__array_ufunc__", _apply_ufunc),
    is_hidden=True,
)
EVALUATIONS = Hook(
    "mlx: evaluations",
    "After an inner derivative, a look at a value drops the graph that an outer `mx.grad` needs.",
    *(
        (mx.array, name)
        for name in (*_WAYS_OUT, "__bool__", "__int__", "__index__", "__repr__", "__format__")
    ),
    (mx, "eval"),
    (mx, "async_eval"),
    (BACKEND_OPS.core, "convert_to_numpy"),
)
EDITS = Hook(
    "mlx: edits",
    "Compiled code would keep the old value of an array that it closes over, and a second run see the new.",
    *((mx.array, name) for name in ("__setitem__", *(f"__i{name}__" for name in OPERATORS))),
)
CONVOLUTIONS = Hook(
    "mlx: convolutions",
    "`mx.vmap` mixes up the channels of a grouped one if only its kernel is mapped, as in a Jacobian.",
    *((mx, f"conv{kind}") for kind in ("1d", "2d", "3d", "_general")),
    *((mx, f"conv_transpose{rank}d") for rank in (1, 2, 3)),
)
KERAS_MAPS = Hook(
    "mlx: keras maps",
    "It is `mx.vmap`, which drops the backward of a custom gradient.",
    (BACKEND_OPS.core, "vectorized_map"),
)
CUSTOM_GRADIENTS = Hook(
    "mlx: custom gradients",
    "`mx.vmap` drops the backward of one that has no rule for maps.",
    (mx.custom_function, "__call__"),
)
STOPPED_GRADIENTS = Hook(
    "mlx: stopped gradients",
    "The export that lists a function's operations leaves these out.",
    (mx, "stop_gradient"),
)
WHILE_LOOPS = Hook(
    "mlx: while loops",
    "A run for shapes has made-up values, on which a loop may never end.",
    (BACKEND_OPS.core, "while_loop"),
)
