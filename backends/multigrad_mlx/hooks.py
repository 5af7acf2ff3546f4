"""This plugin's rows of the table of hooks."""

import mlx.core as mx
from multigrad.extend import BACKEND_OPS, CONDITIONS, ESCAPES, NUMPY_PROTOCOLS, Hook

_WAYS_OUT = ("__float__", "__complex__", "item", "tolist")
ESCAPES.add(*((mx.array, name) for name in _WAYS_OUT))
ESCAPES.add(*((mx.array, *method) for method in NUMPY_PROTOCOLS))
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
EVALUATIONS = Hook(
    "mlx: evaluations",
    "After an inner derivative, a look at a value drops the graph that an outer `mx.grad` needs.",
    *((mx.array, name) for name in (*_WAYS_OUT, "__bool__", "__int__", "__index__", "__repr__")),
    (mx, "eval"),
    (mx, "async_eval"),
    (BACKEND_OPS.core, "convert_to_numpy"),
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
