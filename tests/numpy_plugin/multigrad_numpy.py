"""A forward-only plugin for Keras's NumPy backend."""

import numpy as np
from multigrad.extend import Plugin, is_building


class NumpyPlugin(Plugin):
    def custom_vjp(self, rule, inputs):
        return rule.forward(inputs)

    def vjp(self, function, primals):
        raise NotImplementedError("Keras's NumPy backend has no gradients.")

    def host_call(self, label, function, inputs, results):
        if is_building():  # This backend finds shapes by running on made-up data.
            return [np.zeros(spec.shape, spec.dtype) for spec in results]
        return function([np.asarray(x) for x in inputs], False)
