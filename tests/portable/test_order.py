"""The order of the batches in `fit` depends on the seed and the epoch alone."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from support import numpy

pytestmark = pytest.mark.usefixtures("portable")
ROWS = np.arange(7, dtype="float32")[:, None]


class Tape(keras.Layer):
    """Writes the rows that it sees in training on a tape."""

    def build(self, shape):
        self.scale = self.add_weight((), "ones")
        self.tape = self.add_weight((40,), keras.initializers.Constant(-1), trainable=False)

    def call(self, x, training=False):
        if training:
            self.tape.assign(ops.concatenate([self.tape, x[:, 0]])[-40:])
        return x * self.scale


def rows_seen(*data, compiled=(), **options):
    model = keras.Sequential([keras.Input((1,)), tape := Tape()])
    model.compile(keras.optimizers.SGD(0.0), "mse", **dict(compiled))
    history = model.fit(*data, verbose=0, **options).history
    assert not any(history["loss"]), "Targets must stay with their rows."
    return [int(each) for each in numpy(tape.tape) if each >= 0]


def order(epoch, count=7, seed=3):
    return np.random.RandomState([seed, epoch]).permutation(count).tolist()


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_arrays_get_one_order_for_each_epoch(steps_per_execution):
    compiled = {"steps_per_execution": steps_per_execution}
    seen = rows_seen(ROWS, ROWS, compiled=compiled, batch_size=3, epochs=3, initial_epoch=1)
    assert seen == order(1) + order(2)


def test_a_later_seed_counts_and_shuffling_can_be_turned_off():
    keras.utils.set_random_seed(9)
    assert rows_seen(ROWS, ROWS, batch_size=7) == order(0, seed=9)
    assert rows_seen(ROWS, ROWS, batch_size=7, shuffle=False) == list(range(7))


def test_rows_can_be_shuffled_within_their_batches():
    seen = rows_seen(ROWS, ROWS, batch_size=4, shuffle="batch")
    assert seen == sorted(order(0), key=lambda row: row // 4) != list(range(7))


def test_a_pass_that_spans_epochs_keeps_its_order():
    seen = rows_seen(ROWS[:4], ROWS[:4], batch_size=1, steps_per_epoch=2, epochs=4)
    assert seen == order(0, 4) + order(2, 4)


class Logged(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.calls = []

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.calls.append(index)
        return ROWS[index : index + 1], ROWS[index : index + 1]

    def on_epoch_begin(self):
        self.calls.append("begin")

    def on_epoch_end(self):
        self.calls.append("end")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_py_dataset_gets_the_same_calls_on_every_backend(workers):
    dataset = Logged(workers=workers)
    assert rows_seen(dataset, epochs=2) == order(0) + order(1)
    expected = ["begin", 0, 1, "end", "begin", *order(0), "end", "begin", *order(1), "end"]
    assert workers > 1 or dataset.calls == expected


def test_prediction_keeps_the_order_of_a_py_dataset():
    assert keras.Sequential([Tape()]).predict(Logged(), verbose=0).tolist() == ROWS.tolist()


def test_a_generator_loses_no_batch():
    assert rows_seen(((row[None], row[None]) for row in ROWS), shuffle=False) == list(range(7))


class OwnSteps(mg.Model):
    """Its compiled loss is never built, so some trainers look at the data before each validation."""

    def train_step(self, data):
        return {"row": data[0][0, 0]}

    test_step = train_step


def test_validation_reads_the_same_batches_while_a_part_is_unbuilt():
    dataset, model = Logged(), OwnSteps()
    model.compile(loss="mse")
    model.fit(ROWS, ROWS, validation_data=dataset, epochs=3, verbose=0)
    assert [each for each in dataset.calls if isinstance(each, int)] == [0, 1, *[*range(7)] * 3]


def test_a_short_last_execution_ends_its_epoch_once():
    rows_seen(dataset := Logged(), epochs=2, compiled={"steps_per_execution": 3})
    assert dataset.calls.count("end") == 3  # The first follows the look at the shapes.


def test_a_generator_gives_validation_the_same_batches_while_a_layer_is_unbuilt():
    class Spare(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.spare = Tape(), keras.layers.Dense(1)

        def call(self, x):
            return self.used(x)

    batches = ((np.float32([[i]]), np.float32([[0]])) for i in range(99))
    (model := Spare()).compile(keras.optimizers.SGD(0.0), "mae")
    run = model.fit(ROWS, ROWS, epochs=3, validation_data=batches, validation_steps=3, verbose=0)
    # Keras begins each pass with the two batches that it first peeked at.
    np.testing.assert_allclose(run.history["val_loss"], [(0 + 1 + i) / 3 for i in (2, 3, 4)], 1e-6)
