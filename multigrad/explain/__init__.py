"""Explanations of a model's prediction, by gradients inside it.

In each, `target` says what to explain: a class, one class for each row, or a function that maps the
model's outputs to one score for each row. The default is each row's top class. With `logits=True`, the
outputs are taken before their softmax or sigmoid. The model runs in inference mode, and keeps its state.
"""

from multigrad.explain.methods import grad_cam, guided_backprop, guided_relu, integrated_gradients

__all__ = ["grad_cam", "guided_backprop", "guided_relu", "integrated_gradients"]
