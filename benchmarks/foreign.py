"""A 784-512-10 training step in each installed engine's code, against the same in the backend's own."""

import functools
import importlib

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, race, report, resident_megabytes, training_steps
from keras import ops
from multigrad.startup import installed_engines

LIBRARIES = {"jax": "jax.numpy", "tensorflow": "tensorflow", "torch": "torch"}
SHAPES = [(784, 512), (512,), (512, 10), (10,)]


def network(tanh):
    return lambda x, w: tanh(x @ w[0] + w[1]) @ w[2] + w[3]


class Plain(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, [self.add_weight(shape) for shape in SHAPES]

    def call(self, x):
        return self.function(x, [ops.convert_to_tensor(each.value) for each in self.w])


def layer_in(engine):
    if engine == "module":
        from torch import nn

        return mg.TorchLayer(nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 10)))
    op = mg.foreign_op(engine)(network(importlib.import_module(LIBRARIES[engine]).tanh))
    return mg.OpLayer(op, {"w": list(map(mg.Weight, SHAPES))})


def model_of(layer, jit_compile="auto"):
    model = keras.Sequential([keras.Input((784,)), layer])
    model.compile("adam", "mse", jit_compile=jit_compile)
    return model


def batch(rows):
    return [np.random.default_rng(0).normal(size=(rows, n)).astype("float32") for n in (784, 10)]


def plain_torch_steps(rows, steps=2):
    """The same step with no Keras. It shows how torch's kernels compare with the backend's."""
    import torch

    w = [(0.05 * torch.randn(shape)).requires_grad_() for shape in SHAPES]
    (x, y), optimizer = map(torch.tensor, batch(rows)), torch.optim.Adam(w)

    def run():
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(torch.tanh)(x, w), y).backward()
            optimizer.step()

    return run


def compare(engine, rows, jit_compile="auto"):
    """Races one engine at a time, as idle thread pools take cores."""
    native = Plain(network(importlib.import_module(LIBRARIES[BACKEND]).tanh))
    layers = {"ours": layer_in(engine), "native": native}
    runs = {k: training_steps(model_of(x, jit_compile), *batch(rows)) for k, x in layers.items()}
    is_torch_s = engine in ("torch", "module")
    if is_torch_s and BACKEND != "torch":
        runs["plain torch"] = plain_torch_steps(rows)
    seconds, with_torch = race(runs, seconds=4), 1.6 if rows <= 128 else 1.3
    target = 1.02 if engine == BACKEND else with_torch if is_torch_s or BACKEND == "torch" else 1.15
    what = "a TorchLayer" if engine == "module" else f"{engine} code"
    title = f"step in {what}{' under XLA' * (jit_compile is True)}, batch {rows}"
    for peer in list(seconds)[1:]:
        report(f"{title} / {peer}", seconds["ours"], seconds[peer], at_most=target)


def report_growth(engine, steps=5000):
    """Megabytes gained from the 1,000th step to the last. One kept pullback would hold about two."""
    model, (x, y) = model_of(layer_in(engine)), batch(8)
    for name in ("prediction", "training"):
        predict = functools.partial(model.predict_on_batch, x)
        run, marks = predict if name == "prediction" else training_steps(model, x, y, 1), []
        for step in range(1, steps + 1):
            run()
            marks += [resident_megabytes()] if step in (1000, steps) else []
        title = f"MB gained over {steps} steps of {name}, {engine}"
        print(f"{BACKEND:<11}{title:<62}{marks[1] - marks[0]:6.1f}", flush=True)


def large_constant(engine):
    """A gradient of code that closes over 16 MB, against the same with 16 bytes."""

    def slope(size):
        table, x = np.ones(size, "float32"), ops.ones(4)
        gradient = mg.grad(mg.foreign_op(engine)(lambda x: x * x * float(table[0])))
        return lambda: gradient(x)

    seconds = race({"large": slope(2**22), "small": slope(4)}, seconds=1)
    report(
        f"gradient of {engine} code that closes over 16 MB / 16 bytes",
        *seconds.values(),
        at_most=1.2,
    )


def main():
    engines = [engine for engine in installed_engines() if engine in LIBRARIES]
    codes = [*engines, *["module"] * ("torch" in engines)]
    for rows in (128, 2048):
        for engine in codes:
            compare(engine, rows)
            if (BACKEND, engine) == ("tensorflow", "jax"):
                compare(engine, rows, jit_compile=True)
    for engine in engines:
        large_constant(engine)
    for engine in codes:
        if engine != BACKEND:
            report_growth(engine)


if __name__ == "__main__":
    main()
