"""A stateful layer among masks, threads and compilers."""

from concurrent.futures import ThreadPoolExecutor

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_layers import Counter
from sample_optimizers import Momentum
from support import BACKEND, close, tensor


class Pooling(mg.StatefulLayer):
    def __init__(self):
        super().__init__()
        self.pool, self.supports_masking = keras.layers.GlobalAveragePooling1D(), True

    def initial_state(self, _):
        return 0.0

    def step(self, state, x):
        return self.pool(x), state

    def compute_mask(self, inputs, mask):
        return None


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_mask_reaches_sublayers(policy):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((4, 1)), keras.layers.Masking(), Pooling()])
    x = np.float32([2, 4, 0, 0]).reshape(1, 4, 1)
    close(model(x), [[3]])
    close(np.float32(model.predict(x, verbose=0)), [[3]])


def test_each_in_place_operator_rebinds(run):
    class Each(mg.StatefulLayer):
        def initial_state(self, _):
            return 0.0

        def step(self, state, x):
            old = a = b = c = d = e = f = g = x[0]
            bits = h = i = j = x[1]
            a += 2; b -= 2; c *= 2; d /= 2; e //= 2; f %= 2; g **= 2  # fmt: skip  # noqa: E702
            h &= 6; i |= 6; j ^= 6  # fmt: skip  # noqa: E702
            before = state
            state += 1
            return [
                ops.stack([old, a, b, c, d, e, f, g, before]),
                ops.stack([bits, h, i, j]),
            ], state

    layer, x = Each(), [tensor(5), tensor(5, "int32")]
    layer.build([(), ()])
    step = layer.call if BACKEND != "jax" else lambda x: layer.stateless_call([], [0.0], x)[0]
    floats, integers = run(step)(x)
    close(floats, [5, 7, 3, 10, 2.5, 2, 1, 25, 0])
    close(integers, [5, 4, 7, 3])


def test_calls_from_several_threads_all_count():
    layer, x = Counter(), ops.ones((1, 1))
    layer.build((1, 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: layer(x), range(200)))
    assert layer.state["calls"] == 200


def test_integer_state_is_stored_where_xla_can_reach_it(tmp_path):
    seen = []

    class Counting(Momentum):
        def initial_state(self, x):
            return 0

        def step(self, state, x, g):
            seen.append(ops.dtype(state))
            return x, state + 1

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), counter := Counter()])
    model.compile(Counting(), "mse")
    model.fit(np.ones((3, 1)), np.ones((3, 1)), batch_size=1, verbose=0)
    stored = {counter.weights[0].dtype, model.optimizer.variables[-1].dtype}
    assert stored == {"int64" if BACKEND == "tensorflow" else "int32"}
    assert set(seen) == {"int32"} and counter.state["calls"].dtype == np.int32
    for dtype in ("int32", "int64"):  # As a file from any backend or version holds it.
        counter.load_own_variables({"0": np.array(7, dtype), "1": np.array(0.0)})
        assert counter.state["calls"] == 7
