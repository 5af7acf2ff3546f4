"""Explanations of a model's prediction, by gradients inside it.

In each, `x` is a batch or a nest of batches, and the result is a tensor or a nest of them. The model
runs in inference mode, and keeps its state.

`target` says what to explain: a class, one class for each row, or a function that maps the model's
outputs to one score for each row. The default is each row's top class. For a model with one output, the
other class is `lambda y: -y`. A class out of range is an error, or gives NaN if it is a tensor in
compiled code or on a GPU. With `logits=True`, the outputs are taken before their softmax or sigmoid.
"""

from multigrad.explain.methods import grad_cam, guided_backprop, guided_relu, integrated_gradients

__all__ = ["grad_cam", "guided_backprop", "guided_relu", "integrated_gradients"]
