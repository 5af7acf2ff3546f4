import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from scipy import special
from support import BACKEND, close, numpy, tensor
from sweeps import sweep_on

X = np.float32([[-1.6, -0.3, 0.4, 1.2], [2.7, -0.8, -0.1, -2.2]])


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [1, 3, 7, 100])
@sweep_on("jax", "1", "7")
def test_values_and_gradients_match_scipy(chunk_size):
    hidden, kernel, dy = random(2, 3, 4) * 9, random(4, 7, seed=1), random(2, 3, seed=2)
    labels = np.int32([[0, 6, -1], [3, 3, 5]])
    op = mg.ops.linear_cross_entropy.with_options(chunk_size=chunk_size, ignore_class=-1)
    logits, onehot, kept = np.float64(hidden) @ kernel, np.eye(7)[labels], labels >= 0
    dz = (dy * kept)[..., None] * (special.softmax(logits, -1) - onehot)
    y, pull = mg.vjp(op, hidden, kernel, labels)
    close(y, -np.sum(special.log_softmax(logits, -1) * onehot, -1) * kept, 1e-5)
    close(pull(dy)[0], dz @ kernel.T, 1e-5)
    close(pull(dy)[1], np.einsum("abw,abc->wc", hidden, dz), 2e-5)
    bad = numpy(op(hidden, kernel, np.int32([[0, 7, -2], [1, 1, 1]])))
    assert np.isnan(bad).tolist() == [[False, True, True], [False] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 1100])
@sweep_on("jax tensorflow", "3")
def test_the_default_chunk_for_few_and_many_rows(rows):
    """The 1,100 rows take two whole chunks and a rest. TensorFlow counts them only at run time."""
    hidden, kernel = random(rows, 2), random(2, 2000, seed=1)
    labels = np.random.default_rng(0).integers(0, 2000, rows, "int32")
    logits = np.float64(hidden) @ kernel
    dz = special.softmax(logits, -1) - np.eye(2000)[labels]

    class Head(keras.Layer):
        def call(self, inputs):
            hidden, labels = inputs
            both = mg.value_and_grad(mg.ops.linear_cross_entropy, (0, 1))
            loss, (d_hidden, d_kernel) = both(hidden, tensor(kernel), labels)
            return loss, d_hidden, d_kernel[None]

        def compute_output_shape(self, shapes):
            return shapes[1], shapes[0], (None, *kernel.shape)

    inputs = keras.Input((2,)), keras.Input((), dtype="int32")
    model = keras.Model(inputs, Head()(inputs))
    found = [model((hidden, labels))]
    for jit_compile in {BACKEND != "torch", False}:
        model.compile(jit_compile=jit_compile)
        for count in (1, 2, rows):  # After two sizes, TensorFlow traces for any.
            outputs = model.predict_on_batch((hidden[:count], labels[:count]))
        found.append(outputs)
    for loss, d_hidden, d_kernel in found:
        close(loss, -special.log_softmax(logits, -1)[np.arange(rows), labels], 1e-5)
        close(d_hidden, dz @ kernel.T, 1e-5)
        close(d_kernel[0], hidden.T @ dz, 1e-5)


@pytest.mark.slow
@sweep_on("jax")
def test_a_certain_prediction_has_no_loss():
    kernel = random(64, 40)
    hidden = 100 * kernel.T  # Each row leads its other classes by thousands.
    both = mg.value_and_grad(mg.ops.linear_cross_entropy)
    loss, slope = both(hidden, kernel, np.arange(40, dtype="int32"), chunk_size=16)
    close(loss, np.zeros(40))
    close(slope, np.zeros((40, 64)))


def test_infinite_and_huge_logits_give_the_exact_loss():
    loss = mg.ops.linear_cross_entropy.with_options(chunk_size=2)
    one, label = np.float32([[1]]), np.int32([2])
    close(loss(one, np.float32([[-np.inf, -np.inf, 0, 1]]), label), [np.log(1 + np.e)])
    value, slope = mg.value_and_grad(loss, 1)(one, np.float32([[1e8] * 4]), label)
    close(numpy(value).sum(), np.log(4))
    close(slope, [[0.25, 0.25, -0.75, 0.25]])


@pytest.mark.slow
def test_narrow_labels_and_nan_padding():
    loss = mg.ops.linear_cross_entropy
    close(loss(X[:1], ops.zeros((4, 200)), np.uint8([156]), ignore_class=-100), [np.log(200)])
    padded = np.float32([[1], [np.nan]])
    close(
        mg.grad(loss, 1)(padded, ops.zeros((1, 2)), np.int32([0, -1]), ignore_class=-1),
        [[-0.5, 0.5]],
    )
