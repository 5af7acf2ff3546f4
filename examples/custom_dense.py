"""A dense layer with a hand-written backward, trained on digits by plain `compile` and `fit`.

KERAS_BACKEND=jax python examples/custom_dense.py [--mnist] [--epochs N]
"""

import argparse

import multigrad as mg
import keras
from digits import load_digits
from keras import ops


@mg.op(name="examples.dense")
def dense(x, w, b, *, activation=None):
    z = x @ w + b
    return mg.save(keras.activations.get(activation)(z), z=z)


@dense.backward
def dense_backward(dy, x, w, z, activation):
    _, pull = mg.vjp(keras.activations.get(activation), z)
    (dz,) = pull(dy)
    return dz @ ops.transpose(w), ops.transpose(x) @ dz, dz  # dz is summed to the shape of b.


def dense_layer(units, activation, seed):
    start = mg.random.Initializer("glorot_uniform", seed=seed)  # The same on every backend.
    weights = {"w": mg.Weight((-1, units), start), "b": mg.Weight((units,), "zeros")}
    return mg.OpLayer(dense.with_options(activation=activation), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", action="store_true", help="download and use full MNIST")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    (x, y), (x_test, y_test) = load_digits(mnist=args.mnist)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            dense_layer(512, "tanh", seed=1),
            dense_layer(10, "softmax", seed=2),
        ]
    )
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, epochs=args.epochs, shuffle=False, verbose=2)
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    mg.testing.record("loss per epoch", history.history["loss"])  # For `multigrad compare`.
    mg.testing.record("weights", model.weights)
    mg.testing.record("test predictions", model.predict(x_test, verbose=0))
    print(f"Test accuracy on {keras.config.backend()}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
