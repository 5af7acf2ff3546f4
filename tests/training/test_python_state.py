"""A step that is compiled gives what one that runs for each batch would, or is refused."""

import dataclasses
import itertools
import random
import sys
import types

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.base.bytecode import is_installed
from own_steps import RUN, SGD, X, descend, stepping
from support import close, no_warning

ONE, SETTINGS, SCALE = X[:1], {"scale": 1.0}, 1.0
GENERATOR = np.random.default_rng(0)


class Scaling(keras.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.built = 1.0, True

    def call(self, x):
        return self.factor * x


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0
    steps: int = 0

    def add(self, x):
        self.steps += 1
        return x * self.steps


def each_epoch(change):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: change(epoch + 1.0))]


def set_global(_, value):
    global SCALE
    SCALE = value


READS = {
    "an attribute": (lambda self: self.beta, lambda self, x: setattr(self, "beta", x)),
    "a layer's attribute": (
        lambda self: self.scaling(ops.ones(())),
        lambda self, x: setattr(self.scaling, "factor", x),
    ),
    "a record's field": (
        lambda self: self.record.beta,
        lambda self, x: setattr(self.record, "beta", x),
    ),
    "a slot": (lambda self: self.slotted.beta, lambda self, x: setattr(self.slotted, "beta", x)),
    "an attribute that comes later": (
        lambda self: getattr(self, "late", 1.0),
        lambda self, x: x > 1 and setattr(self, "late", x),
    ),
    "an array's entry": (lambda self: float(self.array[0]), lambda self, x: self.array.fill(x)),
    "a dict's entry": (lambda self: SETTINGS["scale"], lambda _, x: SETTINGS.update(scale=x)),
    "a global": (lambda self: SCALE, set_global),
    "a variable from outside": (
        lambda self: self.record.outside * 1.0,
        lambda self, x: self.record.outside.assign(x),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_step_sees_what_a_callback_changes(name):
    read, change = READS[name]
    model = stepping(lambda self, x: descend(self, self.optimizer, x * read(self)))
    model.beta, model.scaling, model.array = 1.0, Scaling(), np.ones(1)
    model.slotted = Slotted()
    model.record = types.SimpleNamespace(beta=1.0, outside=keras.Variable(1.0))
    model.fit(ONE, epochs=3, callbacks=each_epoch(lambda x: change(model, x)), **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_a_schedule_sees_a_variable_from_outside():
    rate = keras.Variable(1.0)
    model = stepping(lambda self, x: descend(self, self.optimizer, x), SGD(lambda: rate * 1.0))
    model.fit(ONE, epochs=3, callbacks=each_epoch(rate.assign), **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_a_step_sees_a_stock_layer_s_new_setting():
    model = stepping(lambda self, x: descend(self, self.optimizer, self.rescale(x)))
    model.rescale = keras.layers.Rescaling(1.0)
    callbacks = each_epoch(lambda x: setattr(model.rescale, "scale", x))
    model.fit(ONE, epochs=3, callbacks=callbacks, **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_a_layer_may_be_frozen_during_fit():
    def step(self, x):
        gradients = mg.grad(lambda: self.net(x) + self.offset, wrt=self)()
        self.optimizer.apply(gradients, self.trainable_weights)
        return {}

    model = stepping(step)
    model.offset = model.add_weight((), "zeros")
    callbacks = each_epoch(lambda epoch: setattr(model.net, "trainable", epoch < 2))
    model.fit(ONE, epochs=3, callbacks=callbacks, **RUN)
    close(model.net.weights[0], [[0]]), close(model.offset, -3)


@pytest.mark.slow
def test_frequent_changes_point_to_a_variable():
    model = stepping(lambda self, x: descend(self, self.optimizer, x * self.beta))
    callbacks = each_epoch(lambda x: setattr(model, "beta", x))
    with pytest.warns(UserWarning, match=r"`self\.beta`, which keeps changing.*keras\.Variable"):
        model.fit(ONE, epochs=6, callbacks=callbacks, **RUN)
    close(model.net.weights[0], [[1 - 21]])


def count(self, x):
    self.steps += 1
    return x * self.steps


def count_in_a_dict(self, x):
    self.counts["steps"] += 1
    return x * self.counts["steps"]


def keep(self, x):
    self.last = x
    return x


def keep_in_a_list(self, x):
    self.seen.append(ops.sum(x))
    return x


CHANGES = {
    r"changes `self\.steps`": count,
    r"changes `self\.counts\['steps'\]`": count_in_a_dict,
    r"changes `self\.pool\.steps`": lambda self, x: self.pool.add(x),
    r"takes the next item of `self\.counter`": lambda self, x: x * next(self.counter),
    r"keeps a tensor in `self\.last`": keep,
    r"keeps a tensor in `self\.seen`": keep_in_a_list,
    r"draws random numbers from `np\.random\.uniform`": lambda _, x: x * np.random.uniform(),
    r"draws random numbers from `random\.random`": lambda _, x: x * random.random(),
    "draws random numbers from `GENERATOR`": lambda _, x: x * GENERATOR.uniform(),
    r"from `np\.random\.default_rng\(\)`": lambda _, x: x * np.random.default_rng(None).uniform(),
}


def changing(change, **settings):
    model = stepping(lambda self, x: descend(self, self.optimizer, change(self, x)), **settings)
    model.steps, model.counts, model.seen = 0, {"steps": 0}, []
    model.pool, model.counter = Slotted(), itertools.count()
    return model


@pytest.mark.parametrize("message", CHANGES)
def test_a_step_that_changes_python_state_is_refused_and_loses_nothing(message):
    model = changing(CHANGES[message])
    for _ in range(2):
        with pytest.raises(mg.Refusal, match=f"{message}.*run_eagerly=True"):
            model.fit(X, **RUN)
    close(model.net.weights[0], [[1]], 0), close(model.optimizer.iterations, 0, 0)
    assert (model.steps, model.counts["steps"], list(model.seen)) == (0, 0, [])
    assert not hasattr(model, "last")


@pytest.mark.parametrize("change", [count, count_in_a_dict])
def test_an_eager_step_may_change_python_state(change):
    model = changing(change, run_eagerly=True)
    model.fit(ONE, epochs=3, **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_what_gives_the_same_on_each_run_is_allowed():
    def cached(self, x):
        self.width = x.shape[1]
        if self.table is None:
            self.table = np.random.RandomState(0).permutation(3)
        return x * self.width * float(self.table.sum())

    model = changing(cached)
    model.table = None
    with no_warning():
        model.fit(ONE, epochs=2, callbacks=each_epoch(lambda _: np.random.uniform()), **RUN)
    close(model.net.weights[0], [[1 - 3 - 3]])


def test_a_host_op_may_keep_python_state():
    calls = types.SimpleNamespace(count=0)

    @mg.host_op("(n)->(n)", vectorized=True)
    def counted(x):
        calls.count += 1
        return x * calls.count

    model = changing(lambda _, x: counted(x))
    model.fit(ONE, epochs=3, **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_a_step_sees_what_an_op_reads():
    settings = {"scale": 1.0}

    @mg.op
    def scaled(x):
        return settings["scale"] * x

    model = changing(lambda _, x: scaled(x))
    model.fit(ONE, epochs=3, callbacks=each_epoch(lambda x: settings.update(scale=x)), **RUN)
    close(model.net.weights[0], [[1 - 1 - 2 - 3]])


def test_an_inherited_step_and_keras_s_own_see_new_values():
    class Parent(mg.Model):
        def call(self, x):
            return self.beta * x

        def train_step(self, data):
            return {"beta": ops.mean(self(data[0]))}

    class Child(Parent):
        def train_step(self, data):
            return super().train_step(data)

    (model := Child()).beta = 0.0
    model.compile(loss="mae", metrics=[lambda y, _: y + SETTINGS["scale"]])

    def change(x):
        model.beta = SETTINGS["scale"] = x

    run = {"validation_data": (ONE, 0 * ONE), "callbacks": each_epoch(change), "epochs": 3}
    history = model.fit(ONE, ONE, **run, **RUN).history
    assert history == {name: [1, 2, 3] for name in ("beta", "val_loss", "val_lambda")}
    close(model.predict(ONE, verbose=0), [[3]])


def test_a_global_with_the_name_of_a_local_compiles_nothing(monkeypatch):
    def step(self, rows):
        gradients = mg.grad(lambda: self.net(rows), wrt=self.net)()
        self.optimizer.apply(gradients, self.net.trainable_weights)
        return {}

    model, functions = stepping(step), []
    for rows in (X, 2 * X):
        monkeypatch.setitem(globals(), "rows", rows)
        model.train_on_batch(rows)
        functions.append(model.train_function)
    assert functions[0] is functions[1]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("frozen_after", [0, 2])
def test_a_callback_may_hold_variables_and_layers_itself(frozen_after, eager):
    def step(self, x):
        gradients = mg.grad(lambda: self.net(x) + self.count * self.offset, wrt=self)()
        self.optimizer.apply(gradients, self.trainable_weights)
        return {}

    def after_batch(batch, logs):
        model.count.assign(model.count + 1)
        model.net.trainable = batch < frozen_after

    model = stepping(step, run_eagerly=eager)
    model.offset = model.add_weight((), "zeros")
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    model.fit(np.ones((3, 1)), batch_size=1, callbacks=[callback], verbose=0)
    close(model.net.weights[0], [[-frozen_after]]), close(model.offset, -(0 + 1 + 2))


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages", "target"])
def test_a_package_is_not_searched_wherever_it_is_installed(folder, tmp_path, monkeypatch):
    """A search of an engine's own globals takes minutes, and undoing their changes breaks it."""
    site = tmp_path / folder
    (site / "parcel").mkdir(parents=True)
    files = {"parcel.inner": site / "parcel" / "inner.py", "lone": site / "lone.py"}
    own = site / "own.py" if folder == "target" else tmp_path / "own.py"
    if folder == "target":
        (site / "parcel-1.dist-info").mkdir()
        (site / "parcel-1.dist-info" / "RECORD").write_text("parcel/inner.py,,\nlone.py,,\n")
    for name, file in {**files, "own": own}.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(file)))
    assert all(map(is_installed, files)) and not is_installed("own")
