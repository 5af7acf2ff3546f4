"""After `use_float64`, nothing on the way to a result is rounded to 32 bits."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import close, compiled, no_warning, numpy, script

TENTHS = {
    "a Python float": lambda: ops.convert_to_tensor(0.1),
    "an array": lambda: ops.convert_to_tensor(np.array(0.1)),
    "a list": lambda: ops.array([0.1, 1])[0],
    "an operator": lambda: ops.ones(()) * 0.1,
    "compiled code": lambda: compiled(lambda x: x * 0.1)(ops.ones(())),
    "an op on floats alone": lambda: ops.sqrt(0.01),
    "an op on integers": lambda: ops.divide(ops.array(1), 10),
    "a cast": lambda: ops.cast(0.1, "float64"),
    "a variable": lambda: keras.Variable(0.1),
    "a layer": lambda: keras.layers.Rescaling(0.1)(np.ones(1))[0],
    "a learning rate": lambda: keras.optimizers.SGD(0.1).learning_rate,
    "a gradient": lambda: mg.grad(lambda x: x * x / 2)(0.1),
}


@pytest.mark.parametrize("name", TENTHS)
def test_a_tenth_keeps_all_its_digits(name, float64):
    with no_warning():
        tenth = numpy(TENTHS[name]())
    assert tenth.dtype == np.float64 and abs(tenth - 0.1) < 1e-16


def test_an_ill_conditioned_fit_gets_the_digits_of_its_data(float64):
    t, truth = np.linspace(0, 1.15, 24), np.array([[0.0951, 0.8607, 1.5576], [1, 3, 5]])
    y = truth[0] @ np.exp(-np.outer(truth[1], t))  # Lanczos's sum of exponentials.
    t, y, start = map(ops.convert_to_tensor, (t, y, np.array([[0.5, 3.6, 4], [0.7, 4.2, 6.3]])))
    result = mg.least_squares(lambda p: ops.dot(p[0], ops.exp(-ops.outer(p[1], t))) - y, start)
    assert result.success, result.message
    close(result.x, truth, 1e-9)


@pytest.mark.slow
def test_one_call_serves_a_script_and_its_threads_without_a_warning(has_float64):
    script("""
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        import multigrad as mg
        import keras
        import numpy as np

        warnings.simplefilter("error", UserWarning)
        mg.use_float64()
        mg.use_float64()
        x = np.array([[0.1]])
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        ThreadPoolExecutor().submit(model.fit, x, 0 * x, verbose=0).result()
        assert abs(model.predict(x, verbose=0).item() - (0.0998 - 0.02)) < 1e-16
    """)
