"""Stock Keras under `mg.portable`, against the same Keras without it."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import multigrad as mg
import keras
import numpy as np
from harness import race, report

SCRIPTS = Path(__file__).parents[1] / "examples" / "stock"
SIZES = {"convnet": (16, 64), "transformer": (32, 128), "lstm": (32, 256)}
TARGET = 1.3 if keras.config.backend() == "torch" else 1.1


def serve(name, width, is_portable):
    """Runs ten steps of `fit` for each line. Each side has a process, as `portable` changes all of one."""
    if is_portable:
        mg.portable()
    script = runpy.run_path(str(SCRIPTS / f"{name}.py"))
    model, (x, y) = script["model"](width), script["data"]()

    def wait(batch, logs=None):
        if batch % 10 == 9:
            print(flush=True)
            model.stop_training = not sys.stdin.readline()

    # Long epochs, since TensorFlow waits up to a second at the end of each, with or without `portable`.
    rows = np.arange(64 * 500) % len(x)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=wait)
    model.fit(x[rows], y[rows], batch_size=64, epochs=10**6, callbacks=[callback], verbose=0)


def build(is_portable):
    """In a new process, since an engine compiles some draws once for each shape."""
    if is_portable:
        mg.portable()
    keras.ops.convert_to_numpy(keras.ops.ones(1) + 1)
    start = time.perf_counter()
    keras.applications.ResNet50(weights=None).get_weights()
    print(time.perf_counter() - start)


def started(call):
    code = f"from portable import *; {call}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent, **pipes)


def steps_of(process):
    def run():
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert process.stdout.readline()

    process.stdout.readline()
    return run


def main():
    for name, widths in SIZES.items():
        for width in widths:
            sides = [started(f"serve({name!r}, {width}, {side})") for side in (True, False)]
            seconds = race(dict(enumerate(map(steps_of, sides))), seconds=5)
            report(
                f"portable {name}, width {width}: step / stock", *seconds.values(), at_most=TARGET
            )
            for each in sides:
                each.communicate()
    rounds = [
        [float(started(f"build({x})").communicate()[0]) for x in (True, False)] for _ in range(5)
    ]
    report("portable ResNet-50, building / stock", *np.transpose(rounds), at_most=1.5)


if __name__ == "__main__":
    main()
