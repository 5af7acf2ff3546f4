"""The three explanations, against closed forms. `test_against_peers.py` has whole networks."""

import multigrad as mg
import keras
import numpy as np
import pytest
from inner_models import HIDDEN, KINDS, W1, W2, Apply, X, network, scaling
from keras import layers, ops
from multigrad.explain import grad_cam, guided_backprop, integrated_gradients
from scipy.special import expit, softmax
from support import BACKEND, close, compiled, numpy, on_gpu, tensor
from sweeps import sweep_on

IMAGES = np.random.default_rng(0).normal(size=(2, 2, 4, 3)).astype("float32")
CLASSES = np.int32([1, 0, 1])


def pooled_classifier(data_format="channels_last"):
    """Its Grad-CAM is the class activation map, divided by the number of positions."""
    shape = (2, 4, 3) if data_format == "channels_last" else (3, 2, 4)
    features = keras.Sequential([layers.Activation("tanh", name="last")], name="features")
    pool = layers.GlobalAveragePooling2D(data_format)
    model = keras.Sequential([keras.Input(shape), features, pool, layers.Dense(2, use_bias=False)])
    model.set_weights([W2])
    return model


def class_maps(classes):
    return np.maximum(np.einsum("rhwc,cr->rhw", np.tanh(IMAGES), W2[:, classes]) / 8, 0)


def test_grad_cam_takes_each_kind_of_target_and_layer():
    model = pooled_classifier()
    top = (np.tanh(IMAGES).mean((1, 2)) @ W2).argmax(1)
    for layer, target, classes in [
        ("last", None, top),
        ("features/last", 1, [1, 1]),
        (model.layers[0], [0, 1], [0, 1]),
        (mg.input_of(model.layers[1]), tensor([1, 0], "int32"), [1, 0]),
        ("features", lambda y: y[:, 0], [0, 0]),
    ]:
        close(grad_cam(model, IMAGES, layer, target), class_maps(classes))
    close(
        grad_cam(pooled_classifier("channels_first"), IMAGES.transpose(0, 3, 1, 2), "last"),
        class_maps(top),
    )


def test_grad_cam_under_mixed_precision_is_float32():
    keras.config.set_dtype_policy("mixed_bfloat16")
    heat = grad_cam(pooled_classifier(), IMAGES, "last", 0)
    assert ops.dtype(heat) == "float32"
    close(heat, class_maps([0, 0]), 1e-2)


def guided(classes):
    return (np.maximum(W2.T[classes], 0) * (HIDDEN > 0)) @ W1.T


@pytest.mark.parametrize("kind", KINDS)
def test_guided_backprop_drops_negative_slopes(kind):
    close(guided_backprop(network(kind)[0], X, CLASSES), guided(CLASSES))


def test_integrated_gradients_are_exact_for_a_polynomial_and_keep_the_class_of_x():
    model = Apply(lambda x: ops.stack([x[:, 0] ** 2 * x[:, 1], 1 + 0 * x[:, 0]], 1))
    close(integrated_gradients(model, np.float32([[2, 3]]), steps=2), [[8, 4]], 1e-5)
    close(
        integrated_gradients(model, np.uint8([[2, 3]]), baseline=[0, 3], steps=1), [[12, 0]], 1e-5
    )


def test_integrated_gradients_of_several_inputs():
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, inputs["a"] * inputs["b"])
    x, baseline = {"b": np.float32([[4]]), "a": np.float32([[3]])}, {"a": 1, "b": 0}
    shares = integrated_gradients(model, x, baseline=baseline, steps=1)
    close(shares["a"], [[2 * 2]])
    close(shares["b"], [[4 * 2]])


def test_integrated_gradients_of_an_embedding_with_a_mask():
    embedding = layers.Embedding(3, 1, mask_zero=True)
    steps = [embedding, layers.Activation(ops.square), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *steps])
    model.set_weights([np.float32([[1], [2], [3]])])
    shares = integrated_gradients(model, np.int32([[1, 2, 0]]), layer=embedding, steps=1)
    close(shares[0, :, 0], [3 / 2, 8 / 2, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
@sweep_on("jax", "softmax-eager")
def test_logits_are_those_of_the_last_activation_alone(name, wrap):
    def ending(model):
        return keras.Sequential([model, layers.Activation(name)])

    twice = ending(layers.Activation(name))
    inner = {"softmax": lambda x: softmax(x, 1), "sigmoid": expit}[name]
    shares = wrap(lambda x: integrated_gradients(twice, x, 0, steps=8, logits=True))(X)
    close(numpy(shares).sum(1), inner(X)[:, 0] - 0.5, 1e-5)
    classifier, model = ending(pooled_classifier()), ending(network()[0])
    close(
        wrap(lambda x: grad_cam(classifier, x, "last", 1, logits=True))(IMAGES), class_maps([1, 1])
    )
    close(wrap(lambda x: guided_backprop(model, x, CLASSES, logits=True))(X), guided(CLASSES))


def test_grad_cam_follows_the_channels_through_a_permutation():
    first = layers.MaxPooling2D(1, data_format="channels_first")
    turn, classifier = layers.Permute((2, 3, 1)), pooled_classifier()
    model, images = keras.Sequential([first, turn, classifier]), IMAGES.transpose(0, 3, 1, 2)
    close(grad_cam(model, images, "last", 0), class_maps([0, 0]))
    assert grad_cam(model, images, mg.input_of(turn)).shape == (2, 2, 4)


def test_a_second_explanation_finds_the_relu_in_compiled_code():
    inner = compiled(lambda x: ops.relu(x))
    model = Apply(lambda x: inner(x))
    for _ in range(2):
        close(guided_backprop(model, X, lambda y: y[:, 0] - y[:, 1]), (X > 0) * [1, 0])


def test_all_three_compile():
    classifier, (model, *_) = pooled_classifier(), network()
    square = layers.Activation(ops.square)

    @mg.jit
    def explain(images, x, classes):
        heat = grad_cam(classifier, images, "last", classes[:2])
        return (
            heat,
            guided_backprop(model, x, classes),
            integrated_gradients(square, x, classes, steps=2),
        )

    heat, slopes, shares = explain(IMAGES, X, CLASSES)
    close(heat, class_maps(CLASSES[:2]))
    close(slopes, guided(CLASSES))
    close(shares, X**2 * np.eye(2)[CLASSES], 1e-5)
    if BACKEND == "torch" and not on_gpu():
        with pytest.raises(ValueError, match="the class 2"):
            explain(IMAGES, X, 2 * CLASSES)
    else:  # A traced class can't raise, and one on a GPU is not read back.
        assert all(np.isnan(numpy(each)[0]).any() for each in explain(IMAGES, X, 2 * CLASSES))


def test_an_explanation_runs_in_inference_and_keeps_the_state():
    rnn = layers.SimpleRNN(
        1, "relu", stateful=True, kernel_initializer="ones", recurrent_initializer="ones"
    )
    model = keras.Sequential([keras.Input(batch_shape=(1, 1, 1)), layers.Dropout(0.9), rnn])
    x = np.float32([[[2]]])
    close(integrated_gradients(model, x, steps=2), x)
    close(guided_backprop(model, x), [[[1]]])
    close(rnn.states[0], [[0]])


def test_mistakes_give_errors_and_no_map_of_zeros():
    model, (dense, *_) = pooled_classifier(), network()
    side, x = layers.Identity(name="side"), keras.Input((2, 4, 3))
    forked = keras.Model(x, [model(x), side(x)])
    tokens = keras.Sequential([keras.Input((2,)), layers.Embedding(4, 1), layers.Flatten()])
    for error, message, call in [
        (
            ValueError,
            "the class 2, but the model's 2 outputs",
            lambda: grad_cam(model, IMAGES, "last", 2),
        ),
        (ValueError, "lambda y: -y", lambda: integrated_gradients(scaling(1), X[:, :1], 1)),
        (ValueError, "the class -1", lambda: guided_backprop(dense, X, [0, -1, 0])),
        (ValueError, "2 classes for 3 rows", lambda: integrated_gradients(dense, X, [0, 1])),
        (TypeError, "as integers", lambda: guided_backprop(dense, X, np.eye(2)[CLASSES])),
        (
            ValueError,
            "one score for each of the 3 rows",
            lambda: guided_backprop(dense, X, ops.sum),
        ),
        (ValueError, "Pass a function", lambda: grad_cam(forked, IMAGES, "last")),
        (
            ValueError,
            "doesn't depend",
            lambda: grad_cam(forked, IMAGES, side, lambda y: y[0][:, 0]),
        ),
        (ValueError, "never ran", lambda: grad_cam(model, IMAGES, scaling(1))),
        (ValueError, "matches nothing.*features/last", lambda: grad_cam(model, IMAGES, "conv")),
        (ValueError, "before the pooling", lambda: grad_cam(model, IMAGES, model.layers[-1])),
        (ValueError, "never calls 'relu'.* are: tanh", lambda: guided_backprop(model, IMAGES)),
        (
            TypeError,
            "embedding as `layer`",
            lambda: integrated_gradients(tokens, np.int32([[1, 2]])),
        ),
        (ValueError, "doesn't depend", lambda: integrated_gradients(tokens, np.float32([[1, 2]]))),
        (ValueError, "doesn't broadcast", lambda: integrated_gradients(dense, X, baseline=W1)),
        (ValueError, "`steps`", lambda: integrated_gradients(dense, X, steps=0)),
        (ValueError, "straight from a softmax", lambda: guided_backprop(dense, X, logits=True)),
        (TypeError, "must be a batch", lambda: guided_backprop(dense, 1.0)),
    ]:
        with pytest.raises(error, match=message):
            call()
