"""Host calls by `tf.numpy_function`."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from multigrad.extend import HostFunction, Plugin, ResultSpec, Tensor, export_refusal


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


class TensorFlowHostCalls(Plugin):
    compiles_host_calls = False

    def host_call(
        self,
        label: str,
        function: HostFunction,
        inputs: Sequence[Tensor],
        results: Sequence[ResultSpec],
    ) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            return [tf.constant(y) for y in function([np.asarray(x) for x in inputs], False)]
        if under_xla():
            raise NotImplementedError(
                f"{label} calls Python, which TensorFlow can't do under XLA. Pass `jit_compile=False` "
                "to `compile`."
            )
        # Exported, the call would look up whatever function had the same number in the new process.
        tf.compat.v1.get_default_graph().mark_as_unsaveable(export_refusal(label))
        outputs = tf.numpy_function(
            lambda *arrays: function([np.asarray(x) for x in arrays], True),
            inputs,
            [tf.as_dtype(spec.dtype) for spec in results],
            stateful=False,  # Lets the graph drop a call whose results are unused.
        )
        for y, spec in zip(outputs, results, strict=True):
            y.set_shape(spec.shape)
        return outputs
