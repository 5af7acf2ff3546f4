"""Saves a GAN in mid-run, or goes on with those that the other backends saved."""

import multigrad as mg  # noqa: F401
import keras
import numpy as np
from gan import GAN, adam
from support import BACKEND, BACKENDS, close

X = np.random.default_rng(0).uniform(size=(16, 64)).astype("float32")


def trained(gan):
    gan.fit(X, batch_size=8, shuffle=False, verbose=0)
    return np.concatenate(gan.get_weights(), None)


def save_gan(folder):
    (gan := GAN(width=8)).compile(adam(), generator_optimizer=adam())
    trained(gan)
    gan.save(folder / f"gan-{BACKEND}.keras")
    np.save(folder / f"gan-{BACKEND}.npy", trained(gan))


def resume_gans(folder):
    for other in set(BACKENDS) - {BACKEND}:
        gan = keras.models.load_model(folder / f"gan-{other}.keras")
        close(trained(gan), np.load(folder / f"gan-{other}.npy"), 1e-5)
