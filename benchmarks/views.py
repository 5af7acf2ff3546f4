"""A view's step against the same model written by hand, and Grad-CAM against Captum's."""

import importlib.util

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, training_steps
from keras import layers, ops
from multigrad.parametrizations import Prune, Quantize, WeightNorm

TARGET = 1.15 if BACKEND == "torch" else 1.05
SIZES = {"small": (32, 32), "large": (512, 256)}  # Width and rows, for four dense layers.
quantize = mg.ops.learned_step_quantize.with_options(bits=4, gradient_scale=1.0)


class ByHand(layers.Dense):
    """A dense layer that has one of the changes built in."""

    def __init__(self, units, change):
        super().__init__(units)
        self.change = change

    def build(self, shape):
        super().build(shape)
        if self.change == "pruned":
            mask = np.random.default_rng(0).random(self.kernel.shape) > 0.9
            self.mask = self.add_weight(self.kernel.shape, "ones", trainable=False)
            self.mask.assign(mask.astype("float32"))
        elif self.change == "quantized":
            self.log_step = self.add_weight((), keras.initializers.Constant(-3.0))
        elif self.change == "weight norm":
            self.size = self.add_weight((1, self.units), "ones")

    def call(self, x):
        kernel = self.kernel.value
        if self.change == "pruned":
            kernel = kernel * self.mask.value
        elif self.change == "quantized":
            kernel = quantize(kernel, ops.exp(self.log_step))
        elif self.change == "weight norm":
            kernel = kernel * (
                self.size.value / ops.sqrt(ops.sum(kernel * kernel, 0, keepdims=True))
            )
        y = ops.add(ops.matmul(x, kernel), self.bias)
        if self.change == "activations":
            return ops.silu(y)
        return ops.sin(ops.relu(y)) if self.change == "outputs" else ops.relu(y)


CHANGES = {
    "pruned": {"weights": {"*/kernel": Prune(0.9)}},
    "quantized": {"weights": {"*/kernel": Quantize(4)}},
    "weight norm": {"weights": {"*/kernel": WeightNorm()}},
    "outputs": {"outputs": {layers.Dense: ops.sin}},
    "activations": {"activations": {"relu": ops.silu}},
}


def steps():
    for size, (width, rows) in SIZES.items():
        x = np.random.default_rng(0).normal(size=(rows, width)).astype("float32")
        for name, change in CHANGES.items():
            plain = keras.Sequential(
                [keras.Input((width,)), *(layers.Dense(width, "relu") for _ in range(4))]
            )
            by_hand = keras.Sequential(
                [keras.Input((width,)), *(ByHand(width, name) for _ in range(4))]
            )
            models = {"view": mg.rewrite(plain, **change), "by hand": by_hand}
            for model in models.values():
                model.compile("adam", "mse")
            seconds = race(
                {key: training_steps(each, x, x) for key, each in models.items()}, seconds=4
            )
            report(f"view, {name}, {size}: step / by hand", *seconds.values(), at_most=TARGET)


def small_convnet():
    convolutions = [layers.Conv2D(16, 3, activation="relu", name=f"conv{i}") for i in range(3)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((32, 32, 3)), *convolutions, *head])


def grad_cam():
    """On torch, a Keras model is a module, so Captum runs the very same one."""
    from captum.attr import LayerGradCam

    resnet = keras.applications.ResNet50(weights=None)
    for name, model, layer, rows in [
        ("small convnet", small_convnet(), "conv2", 8),
        ("ResNet-50", resnet, "conv5_block3_out", 4),
    ]:
        x = ops.convert_to_tensor(
            np.random.default_rng(0).random((rows, *model.input_shape[1:]), "float32")
        )
        layer = model.get_layer(layer)
        captum = LayerGradCam(
            model, layer
        )  # It pools the wrong axes of this layout, at the same cost.
        contenders = {
            "ours": lambda: mg.explain.grad_cam(model, x, layer, 1),  # noqa: B023
            "Captum": lambda: captum.attribute(x, 1, relu_attributions=True),  # noqa: B023
        }
        report(f"Grad-CAM, {name}: time / Captum", *race(contenders).values(), at_most=1.1)


if __name__ == "__main__":
    steps()
    if BACKEND == "torch" and importlib.util.find_spec("captum"):
        grad_cam()
