"""Cases for the optimizers and for `fit` itself."""

import keras
import numpy as np
from keras import layers, ops

from survey.cases import as_array, case, find, normal, script

X, Y = normal(12, 3), normal(12, 2)
TOKENS = np.int32(
    [[1, 1, 2], [2, 0, 1], [3, 3, 3], [0, 2, 2]] * 3
)  # Repeated rows, and unused ones.


def fitted(model, is_compiled, optimizer="sgd", loss="mse", data=(X, Y), **options):
    """The history and the last weights, from given first weights and in the given order."""
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(ops.convert_to_tensor(normal(*weight.shape, seed=index) / 2, weight.dtype))
    model.compile(optimizer, loss, run_eagerly=not is_compiled)
    options = {"epochs": 2, "shuffle": False, "verbose": 0, **options}
    history = model.fit(*data, batch_size=4 if len(data) == 2 else None, **options).history
    arrays = {name: np.array(values) for name, values in history.items()}
    return arrays | {f"weight {i}": as_array(each) for i, each in enumerate(model.weights)}


def dense(*more):
    return keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh"), *more, layers.Dense(2)])


def embedding():
    parts = [layers.Embedding(6, 2), layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *parts])


class Unused(keras.Layer):
    def build(self, shape):
        self.spare = self.add_weight((2,))

    def call(self, x):
        return x


def optimizer(name, make=dense, data=(X, Y), **options):
    def evaluate(is_compiled):
        return fitted(make(), is_compiled, find(name)(0.05, **options), data=data)

    script(name, evaluate)


NAMES = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD ScheduleFreeAdamW"
for name in NAMES.split():
    optimizer(f"optimizers.{name}")
    optimizer(f"optimizers.{name}, embedding", embedding, (TOKENS, Y))
    optimizer(f"optimizers.{name}, unused weight", lambda: dense(Unused()), weight_decay=0.1)
optimizer("optimizers.SGD, momentum", momentum=0.9)
optimizer("optimizers.SGD, momentum and embedding", embedding, (TOKENS, Y), momentum=0.9)
optimizer("optimizers.SGD, nesterov", momentum=0.9, nesterov=True)
optimizer("optimizers.Adam, amsgrad", amsgrad=True)
optimizer("optimizers.RMSprop, centered", centered=True, momentum=0.5)
for option, value in {
    "clipnorm": 0.1,
    "clipvalue": 0.1,
    "global_clipnorm": 0.1,
    "use_ema": True,
    "gradient_accumulation_steps": 2,
    "loss_scale_factor": 8.0,
}.items():
    optimizer(f"optimizers.Adam, {option}", **{option: value})
    optimizer(f"optimizers.SGD, {option} and embedding", embedding, (TOKENS, Y), **{option: value})


def trained(name, make=dense, **options):
    """Each option is a function, so that each run gets a new one."""
    script(name, lambda how: fitted(make(), how, **{key: x() for key, x in options.items()}))


def _mapped():
    both = keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(), {".*bias": keras.optimizers.Adam()}
    )
    return keras.optimizers.MultiOptimizer(both)


trained("optimizers.MultiOptimizer", optimizer=_mapped)
trained(
    "optimizers.LossScaleOptimizer",
    optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0, 2),
)
for name, args in {
    "CosineDecay": (0.1, 6, 0.1, "decay", 0.3, 2),
    "CosineDecayRestarts": (0.1, 2),
    "ExponentialDecay": (0.1, 3, 0.5, True),
    "InverseTimeDecay": (0.1, 3, 0.5),
    "PiecewiseConstantDecay": ([2, 6], [0.3, 0.2, 0.1]),
    "PolynomialDecay": (0.1, 3, 0.01, 2.0, True),
}.items():
    case(
        f"optimizers.schedules.{name}",
        *args,
        call=lambda kind, *args: [kind(*args)(ops.array(step)) for step in (0, 1, 2, 3, 6, 14)],
    )


class Batches(keras.utils.PyDataset):
    def __init__(self, is_noisy=False, **options):
        super().__init__(**options)
        self.order, self.is_noisy = np.arange(12), is_noisy

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[2 * index : 2 * index + 2]
        return X[rows] + (np.random.normal(size=3) if self.is_noisy else 0), Y[rows]

    def on_epoch_end(self):
        if self.is_noisy:
            np.random.shuffle(self.order)


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight((), "ones", trainable=False)

    def call(self, x):
        return x * self.gain


def _assigning(is_compiled):
    model = dense(layer := Gain())
    halve = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: layer.gain.assign(0.5)
    )
    return fitted(model, is_compiled, callbacks=[halve])


def _annealed(is_compiled):
    factor = keras.Variable(1.0, trainable=False)
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(factor * 2))
    loss = lambda y, guess: factor * ops.mean((y - guess) ** 2)  # noqa: E731
    return fitted(dense(), is_compiled, loss=loss, callbacks=[grow])


def _stateful():
    return keras.Sequential([keras.Input((3, 1), 4), layers.LSTM(2, stateful=True)])


def _dropping():
    rnn = layers.GRU(2, dropout=0.3, recurrent_dropout=0.3)
    return keras.Sequential([keras.Input((3,)), layers.Dropout(0.2), layers.Reshape((3, 1)), rnn])


trained("Model.fit, shuffled", shuffle=lambda: True)
trained("Model.fit, shuffled in batches", shuffle=lambda: "batch")
trained("Model.fit, shuffled with a split", shuffle=lambda: True, validation_split=lambda: 0.25)
trained(
    "Model.fit, two steps an epoch",
    shuffle=lambda: True,
    steps_per_epoch=lambda: 2,
    epochs=lambda: 4,
)
trained("Model.fit, PyDataset", data=lambda: [Batches()], shuffle=lambda: True)
trained(
    "Model.fit, PyDataset that draws", data=lambda: [Batches(is_noisy=True)], shuffle=lambda: True
)
trained("Model.fit, PyDataset on threads", data=lambda: [Batches(workers=2)], shuffle=lambda: True)


def _endless():
    while True:
        yield X[:4] + np.random.normal(size=3), Y[:4]


trained(
    "Model.fit, generators that draw",
    data=lambda: [_endless()],
    steps_per_epoch=lambda: 3,
    validation_data=_endless,
    validation_steps=lambda: 2,
)
trained("Model.fit, dropout and validation", _dropping, validation_data=lambda: (X, Y))
trained("Model.fit, stateful RNN", _stateful, data=lambda: (X[..., None], Y))
trained(
    "Model.fit, linear loss",
    lambda: keras.Sequential([keras.Input((3,)), *map(layers.Dense, (3, 3, 3, 2))]),
    loss=lambda: lambda _, y: ops.sum(y),
)
trained("Model.fit, batch normalization", lambda: dense(layers.BatchNormalization()))
trained("Model.fit, spectral norm", lambda: dense(layers.SpectralNormalization(layers.Dense(3))))
script("Model.fit, a callback assigns", _assigning)
script("Model.fit, a loss reads a variable", _annealed)
