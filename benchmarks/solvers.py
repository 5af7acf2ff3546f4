"""The memory of the adjoint in `examples/neural_ode.py`, and of Levenberg-Marquardt, as they grow."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
from harness import BACKEND, peak_megabytes
from keras import ops
from multigrad.engine.plugin import plugin

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from neural_ode import Flow, network, runge_kutta


def ode_gradient(is_adjoint, steps):
    net, y = network(256), ops.ones((1024, 2))
    solve = Flow(net, 1.0, steps) if is_adjoint else lambda y: runge_kutta(net, y, 1.0, steps)
    gradient = plugin().compile(mg.grad(solve, wrt=net))
    return lambda: ops.convert_to_numpy(gradient(y)[0])


def levenberg_marquardt(rows):
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(50, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(mg.optimizers.LevenbergMarquardt(), "mse")
    x = np.random.default_rng(0).normal(size=(rows, 8)).astype("float32")
    return lambda: mg.fit_full_batch(
        model, x, x[:, :1], batch_size=2000, max_iterations=1, verbose=0
    )


CASES = {
    "ODE gradient by the adjoint, steps": (functools.partial(ode_gradient, True), 10, 100),
    "ODE gradient by autodiff, steps": (functools.partial(ode_gradient, False), 10, 100),
    "Levenberg-Marquardt on 501 weights, rows": (levenberg_marquardt, 20_000, 200_000),
}
# By default the C allocator keeps some freed blocks. With this setting it returns them.
ALLOCATORS = {"held": {}, "in use": {"MALLOC_MMAP_THRESHOLD_": "65536"}}

if __name__ == "__main__":
    if sys.argv[1:]:  # Each peak is taken in a new process.
        print(f"{peak_megabytes(CASES[sys.argv[1]][0](int(sys.argv[2]))):.0f}")
        sys.exit()
    for title, (_, *sizes) in CASES.items():
        commands = [[sys.executable, __file__, title, str(size)] for size in sizes]
        for name, settings in ALLOCATORS.items():
            run = functools.partial(subprocess.check_output, env=os.environ | settings, text=True)
            peaks = " and ".join(run(each).strip() for each in commands)
            print(f"{BACKEND:<11}{title} {sizes}, {name}: {peaks} MB", flush=True)
