"""Finds the generator and the library for a draw of Keras's.

`tf.data` traces its functions into TensorFlow graphs, where another engine's generator could not move on.
So on every backend, a generator has a twin for those graphs.
"""

from typing import Any

import keras
import numpy as np
from multigrad.base.frames import dataset_backend
from multigrad.base.keras_internals import SEED_GENERATORS
from multigrad.engine.plugin import plugin
from multigrad.random.libraries import BackendLibrary, Library
from multigrad.random.streams import KerasSeed


def keras_seed(seed: Any, ops: Library) -> KerasSeed:
    moves_on = seed is None or isinstance(seed, keras.random.SeedGenerator)
    if not moves_on or (backend := dataset_backend()) is None:
        return KerasSeed(seed, ops)
    with plugin().setting("outside traces"):
        generator = SEED_GENERATORS.global_seed_generator() if seed is None else seed
        if not hasattr(generator, "multigrad_twin"):
            first = int(keras.ops.convert_to_numpy(generator.state)[0]) % 2**32
            twin_seed = int(np.random.RandomState(first).randint(2**31 - 1))
            generator.multigrad_twin = keras.random.SeedGenerator(twin_seed, backend=backend)
    return KerasSeed(generator.multigrad_twin, BackendLibrary(backend.ops))
