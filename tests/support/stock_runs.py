"""Plain Keras for `multigrad compare --portable`: the examples, data pipelines, and a run to resume."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
from keras import layers

X, Y = (
    np.random.default_rng(0).uniform(size=(12, 6, 6, 1)).astype("float32"),
    np.eye(12, 2, dtype="float32"),
)
BACKEND = keras.config.backend()


def small(*noise):
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), *noise, layers.Dense(2)])
    model.compile("sgd", "mae")
    return model


def augmentation():
    warp = layers.RandomTranslation(0.3, 0.3, "wrap")
    return layers.Pipeline(
        [
            layers.RandomFlip(),
            warp,
            layers.RandomElasticTransform(1.0, 0.5),
            layers.Resizing(6, 6, "bicubic"),
        ]
    )


def fit_on_tf_data():
    import tensorflow as tf

    augment, mix = augmentation(), layers.MixUp()
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12).batch(4)
    rows = rows.map(lambda x, y: tuple(mix({"images": augment(x), "labels": y}).values())).prefetch(
        2
    )
    rows = rows.map(lambda x, y: (x + keras.random.normal(tf.shape(x)) / 4, y))
    model = small()
    for _ in range(2):  # The second starts on a model that is built.
        model.fit(rows, epochs=3, validation_data=rows, shuffle=False, verbose=0)


def fit_on_grain():
    import grain

    augment = augmentation()
    batches = grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(4)
    batches = batches.to_iter_dataset(grain.ReadOptions(0, 0)).map(lambda b: (augment(b[0]), b[1]))
    small().fit(batches, epochs=3, shuffle=False, verbose=0)


def train(model, file, **options):
    model.fit(X, Y, batch_size=4, epochs=3, verbose=0, **options)
    np.save(file, model.get_weights()[0])


def resume():
    for file in Path(sys.argv[1]).glob("*-1.keras"):
        model = keras.models.load_model(file)
        train(model, file.with_name(f"{file.stem[:-2]}-{BACKEND}.npy"), initial_epoch=1)


if __name__ == "__main__":
    for name in ("convnet", "transformer", "lstm"):
        runpy.run_path(
            str(Path(__file__).parents[2] / f"examples/stock/{name}.py"), run_name="__main__"
        )
    for package, fit in (("tensorflow", fit_on_tf_data), ("grain", fit_on_grain)):
        if find_spec(package):
            fit()
    saving = keras.callbacks.ModelCheckpoint(f"{sys.argv[1]}/{BACKEND}-{{epoch}}.keras")
    train(
        small(layers.Dropout(0.3), layers.GaussianNoise(0.1)),
        f"{sys.argv[1]}/{BACKEND}.npy",
        callbacks=[saving],
    )
