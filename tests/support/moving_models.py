"""Run on each backend: `save FOLDER` trains and saves, and `resume FOLDER` loads the others' files."""

import sys
from pathlib import Path

import multigrad as mg
import codebook
import keras
import looking
import numpy as np
from foreign_cases import torch_network, wave, wave_model
from moving_gan import resume_gans, save_gan
from sample_layers import Affine, Counter
from sample_ops import dense_layer, rounded_product, scale_layer
from support import BACKEND, BACKENDS, GUESTS, IS_STATELESS

WITH_GUESTS = [name for name in BACKENDS if name in GUESTS]

POINTS = np.random.default_rng(0).normal(size=(16, 2))
RAMP = np.arange(1.0, 17)[None]
SERIES = np.ones((2, 3, 4), "float32")


def train_dense(stem):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 6)).astype("float32"), random.integers(0, 3, 100)
    start = [random.normal(0, 0.3, shape) for shape in [(6, 16), (16,), (16, 3), (3,)]]
    for name, layer in (("stock", keras.layers.Dense), ("custom", dense_layer)):
        model = keras.Sequential([keras.Input((6,)), layer(16, "relu"), layer(3, "softmax")])
        model.set_weights(start)
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x, y, epochs=10, shuffle=False, verbose=0)
        moved = [(new - old).ravel() for new, old in zip(model.get_weights(), start, strict=True)]
        np.save(f"{stem}-dense-{name}", np.concatenate(moved))


def save_rule(stem):
    model = keras.Sequential([keras.Input((1,)), scale_layer(rounded_product, 1.2)])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    model.save(f"{stem}-rule.keras")


def resume_rule(stem):
    model = keras.models.load_model(f"{stem}-rule.keras", {"SGD": keras.optimizers.SGD})
    x = np.array([[2.0]])
    assert model.predict(x, verbose=0) == 2
    model.fit(x, np.zeros((1, 1)), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 1.2 - 0.25 * 2, rtol=1e-6)


def save_state(stem):
    model = keras.Sequential([keras.Input((2,)), layer := Affine(w=2.0, streams=2), Counter()])
    np.save(f"{stem}-start", layer.state)
    model.predict(np.ones((3, 2)), batch_size=2, verbose=0)
    model.save(f"{stem}-state.keras")


def resume_state(stem):
    model, start = keras.models.load_model(f"{stem}-state.keras"), np.load(f"{stem}-start.npy")
    layer, counter = model.layers
    expected = start * [[8], [4]] + [[7], [3]]
    np.testing.assert_allclose(model.predict(np.ones((2, 2)), verbose=0), expected + 3, atol=1e-5)
    assert counter.state == {"calls": 3, "rows": 5}
    mg.reset_states(model)
    np.testing.assert_array_equal(layer.state, start)


def save_codebook(stem):
    codebook.trained()[0].save(f"{stem}-codebook.keras")


def resume_codebook(stem):
    codebook.check(keras.models.load_model(f"{stem}-codebook.keras"))


def save_view(stem):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(16, use_bias=False)])
    model.compile("adam", "mse")  # On torch, Keras would save this one as a class of that backend.
    model.set_weights([RAMP])
    view = mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Prune(0.75, steps=4)})
    view.compile(keras.optimizers.SGD(0.25, momentum=0.5), "mae")
    view.fit(np.ones((2, 1)), np.zeros((2, 16)), batch_size=1, verbose=0)
    view.save(f"{stem}-view.keras")
    view.bake().save(f"{stem}-baked.keras")


def ramp_after(steps):
    """Pruning has zeroed 7, 10, 12 and 12 entries, and each step has pushed the others down."""
    descent = sum(0.25 / 16 * (2 - 0.5**step) for step in range(steps))
    return (RAMP - descent) * (np.arange(16) >= [0, 7, 10, 12, 12][steps])


def resume_view(stem):
    view = keras.models.load_model(f"{stem}-view.keras")
    for steps in (2, 3):
        np.testing.assert_allclose(
            view.predict(np.ones((1, 1)), verbose=0), ramp_after(steps), 1e-6
        )
        view.train_on_batch(np.ones((1, 1)), np.zeros((1, 16)))


def save_foreign(stem):
    inputs = keras.Input((3, 4))
    h = keras.layers.Reshape((6, 2))(mg.TorchLayer(torch_network)(inputs))
    for engine in WITH_GUESTS:
        h = wave_model(engine).layers[0](h)
    model = keras.Model(inputs, h)
    model.compile("sgd", "mse")
    model.fit(SERIES, np.zeros((2, 6, 2)), verbose=0)
    model.save(f"{stem}-foreign.keras")
    resume_foreign(stem)


def resume_foreign(stem):
    for engine in WITH_GUESTS:
        wave(engine)  # Declares the op.
    model = keras.models.load_model(f"{stem}-foreign.keras", compile=False)
    np.save(f"{stem}-foreign-on-{BACKEND}", model.predict(SERIES, verbose=0))


def save_looking(stem):
    for name, make in looking.OPTIMIZERS.items():
        (model := looking.network()).compile(make(), "mse")
        looking.fit(model, last=2)
        model.save(f"{stem}-{name}.keras")


def resume_looking(stem):
    for name, reference in looking.REFERENCES.items():
        model = keras.models.load_model(f"{stem}-{name}.keras")
        model.jit_compile = IS_STATELESS  # The file has the default of its own backend.
        looking.fit(model, first=2, last=5)
        looking.check_run(model, reference(), 5)


def iterate(model, count):
    result = mg.fit_full_batch(
        model, POINTS, np.sin(POINTS[:, :1]), max_iterations=count, verbose=0
    )
    return np.concatenate([part.ravel() for part in result.x])


def new_lbfgs_model():
    layers = [keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)]
    model, random = keras.Sequential([keras.Input((2,)), *layers]), np.random.default_rng(1)
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    model.compile(mg.optimizers.LBFGS(memory=4), "mse")
    return model


def save_lbfgs(stem):
    iterate(model := new_lbfgs_model(), 5)
    model.save(f"{stem}-lbfgs.keras")


def resume_lbfgs(stem):
    resumed = iterate(keras.models.load_model(f"{stem}-lbfgs.keras"), 10)
    np.testing.assert_allclose(resumed, iterate(new_lbfgs_model(), 15), atol=1e-9)


def main(action, folder):
    others = [Path(folder, name) for name in BACKENDS if name != BACKEND]
    saves = [train_dense, save_rule, save_state, save_codebook, save_view, save_foreign]
    resumes = [resume_rule, resume_state, resume_codebook, resume_view, resume_foreign]
    saves, resumes = [*saves, save_looking], [*resumes, resume_looking]
    stems, narrow, wide = {
        "save": ([Path(folder, BACKEND)], saves, save_lbfgs),
        "resume": (others, resumes, resume_lbfgs),
    }[action]
    for stem in stems:
        for function in narrow:
            function(stem)
    {"save": save_gan, "resume": resume_gans}[action](Path(folder))
    if BACKEND != "mlx":  # It has no float64, and so neither saves nor resumes this run.
        mg.use_float64()
        for stem in stems:
            if stem.name != "mlx":
                wide(stem)


if __name__ == "__main__":
    main(*sys.argv[1:])
