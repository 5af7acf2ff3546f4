"""This plugin's rows of the table of hooks."""

import keras
import tensorflow as tf
from keras.src.losses import loss
from multigrad.extend import (
    BACKEND_OPS,
    CONDITIONS,
    ESCAPES,
    INDEX_SHUFFLES,
    NUMPY_PROTOCOLS,
    UPDATES_IN_PLACE,
    VARIABLE_KEYS,
    Hook,
)
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import tensor_util
from tensorflow.python.framework.ops import EagerTensor, SymbolicTensor, _gradient_registry
from tensorflow.python.ops import custom_gradient
from tensorflow.python.ops.parallel_for import pfor

_WAYS_OUT = (
    *((EagerTensor, *method) for method in NUMPY_PROTOCOLS),
    (EagerTensor, "__float__"),
    (EagerTensor, "__complex__"),
    (EagerTensor, "numpy"),
    (EagerTensor, "__array__"),
    (tf.Tensor, "__array__"),
    # `math` falls back on this one, which an older TensorFlow lacks.
    *([(SymbolicTensor, "__index__")] if hasattr(SymbolicTensor, "__index__") else []),
)
_UPDATES_IN_PLACE = (
    "assign",
    "assign_add",
    "assign_sub",
    "_apply_weight_decay",
    "_backend_update_step",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_overwrite_model_variables_with_average_value",
)


def add_places_to_shared_hooks() -> None:
    """For the active backend. TensorFlow imports this module as a guest too."""
    optimizer = keras.optimizers.Optimizer.__base__
    ESCAPES.add(*_WAYS_OUT)
    INDEX_SHUFFLES.add((tf.random.experimental, "stateless_shuffle"))
    CONDITIONS.add((EagerTensor, "__bool__"))
    UPDATES_IN_PLACE.add(*((optimizer, x) for x in _UPDATES_IN_PLACE if x in vars(optimizer)))
    VARIABLE_KEYS.add((optimizer, "_var_key"))


STATIC_VALUES = Hook(
    "tensorflow: static values",
    "TensorFlow looks at values for checks and constants of its own, which lose no gradient.",
    (tensor_util, "constant_value"),
)
CUSTOM_GRADIENTS = Hook(
    "tensorflow: custom gradients",
    "`tf.recompute_grad` loses gradients, and `pfor` drops any custom one without a word.",
    (custom_gradient, "_eager_mode_decorator"),
    (custom_gradient, "_graph_mode_decorator"),
)
GRADIENT_FUNCTIONS = Hook(
    "tensorflow: gradient functions",
    "A tape takes a gradient kernel that has no gradient of its own for a constant.",
    (type(_gradient_registry), "lookup"),
)
FUNCTIONS = Hook(
    "tensorflow: functions",
    "A `tf.function` keeps its first reads and backward, and inside host code waits for a thread.",
    (Function, "__call__"),
)
GRAPHS = Hook(
    "tensorflow: graphs",
    "A graph reads variables behind Keras's back, and inside host code can wait for ever for a thread.",
    (ConcreteFunction, "_call_flat"),
)
DATASETS = Hook(
    "tensorflow: datasets",
    "A dataset inside host code needs a thread of its own, for the same reason.",
    (tf.data.Dataset, "__iter__"),
)
PREFETCHES = Hook(
    "tensorflow: prefetches",
    "Keras reads ahead in a generator or a `PyDataset`, which may draw, and other backends don't.",
    (tf.data.Dataset, "prefetch"),
)
CONVERSIONS = Hook(
    "tensorflow: conversions",
    "Keras hands a variable back as it is, where compiled code must get its present value.",
    (BACKEND_OPS.core, "convert_to_tensor"),
    (BACKEND_OPS.numpy, "array"),
)
PYTHON_FLOATS = {
    name: Hook(
        f"tensorflow: floats in {name}",
        "TensorFlow rounds a Python float to float32 whatever Keras's `floatx`, even on its way to float64.",
        (tf, name),
    )
    for name in ("convert_to_tensor", "cast")
}
LOSS_SCALING = Hook(
    "tensorflow: loss scaling",
    "Keras divides a loss among the replicas, and an own step takes plain means.",
    (loss, "scale_loss_for_distribution"),
)
GRADIENT_SUMS = Hook(
    "tensorflow: gradient sums",
    "Keras adds the replicas' gradients, and an own step's are those of the whole batch already.",
    (keras.optimizers.Optimizer, "_all_reduce_sum_gradients"),
)
MOMENTS = Hook(
    "tensorflow: moments",
    "Before 2.22 its variance holds the mean constant, which is right only for a first derivative.",
    (tf.nn, "moments"),
)
HSV_TO_RGB = Hook(
    "tensorflow: hsv to rgb",
    "Its kernel counts as a constant, and a tape keeps nothing from which to find its gradient.",
    (tf.image, "hsv_to_rgb"),
)
WARPS = Hook(
    "tensorflow: warps",
    "The gradient of its kernel is not the transpose, and a tape doesn't keep the fill value.",
    (tf.raw_ops, "ImageProjectiveTransformV3"),
)
PFOR_CONVERTERS = Hook(
    "tensorflow: pfor converters",
    "`pfor` drops an op's rule, and has no public hook for a node.",
    (pfor, "_pfor_converter_registry"),
)
SCANS = Hook(
    "tensorflow: scans",
    "`keras.ops.scan` keeps its carry in a `TensorArray`, on which tf2onnx fails.",
    (BACKEND_OPS.core, "scan"),
)
ONNX_GRAPHS = Hook(
    "tensorflow: onnx graphs",
    "tf2onnx runs after the trace has ended. This finds out whether the graph holds multigrad's nodes.",
    ("tf2onnx.tfonnx", "process_graphs"),
)
ONNX_NODES = Hook(
    "tensorflow: onnx nodes",
    "tf2onnx mistranslates three kinds of node, and only logs one that it can't convert.",
    ("tf2onnx.tfonnx", "tensorflow_onnx_mapping"),
)
