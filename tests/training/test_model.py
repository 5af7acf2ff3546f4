import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import RUN, SGD, X, descend, line, stepping
from sample_host_ops import host
from support import close, no_warning, numpy, reloaded, script
from sweeps import sweep_on


def counting():
    """A new class, since Keras changes the bases of one that is given inputs and outputs."""

    class Counting(mg.Model):
        def train_step(self, data):
            return super().train_step(data) | {"own": ops.ones(())}

        def test_step(self, data):
            return super().test_step(data) | {"own": ops.ones(())}

        def predict_step(self, data):
            return 2 * super().predict_step(data)

    return Counting


def functional(cls):
    x = keras.Input((1,))
    dense = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    return cls(x, dense(keras.layers.BatchNormalization()(x)))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [mg.Model, counting()])
def test_keras_s_own_steps_by_default_and_through_super(cls):
    results = []
    for model in (functional(keras.Model), functional(cls)):
        model.compile(SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
        history = model.fit(
            X, X * X, sample_weight=X[:, 0], shuffle=False, validation_data=(X, X), **RUN
        )
        results.append((history.history, model.get_weights(), model.predict(X, **RUN)))
    (logs, weights, outputs), (own_logs, own_weights, own_outputs) = results
    for name, values in logs.items():
        close(own_logs[name], values, 1e-5)
    close(np.concatenate(own_weights, None), np.concatenate(weights, None), 1e-5)
    close(own_outputs, outputs * (2 if cls is not mg.Model else 1), 1e-5)
    assert ("val_own" in own_logs) == (cls is not mg.Model) and isinstance(model, mg.Model)


def test_it_mixes_in_and_stays_subclassable():
    def task():
        class Task(keras.Model):
            def __init__(self):
                x = keras.Input((1,))
                super().__init__(x, line()(x))

        return Task

    class Before(counting(), task()):
        pass

    class After(task(), counting()):
        pass

    class Stack(counting(), keras.Sequential):
        pass

    class Lazy(counting()):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, None, False, "ones")

        def call(self, x):
            return self.dense(x)

    for model in (Before(), After(), Stack([line()]), Lazy()):
        model.compile(SGD(0.125), "mse")
        assert model.train_on_batch(X[:1], 3 * X[:1], return_dict=True) == {"loss": 4, "own": 1}
        close(model.predict_on_batch(X), 3 * X)


@pytest.mark.parametrize("settings", [{}, {"run_eagerly": True}])
@pytest.mark.parametrize("kind", ["train", "test", "predict"])
def test_no_update_is_lost_in_any_step(kind, settings):
    def step(self, data):
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        self.count.assign_add(1.0), self.tracker.update_state(1.0)
        descend(self, self.optimizer, x)
        logs = descend(self, self.other, x)
        return x if kind == "predict" else logs

    model = stepping(step, kind=kind, **settings)
    {"train": model.fit, "test": model.evaluate, "predict": model.predict}[kind](
        X, **RUN, **({"shuffle": False} if kind == "train" else {})
    )
    close(model.net.weights[0], [[1 - 5 - 0.75 - (0.375 + 1.75)]])
    counts = [
        model.count,
        model.tracker.result(),
        model.optimizer.iterations,
        model.other.iterations,
    ]
    assert [float(numpy(each)) for each in counts] == [2] * 4


def test_a_branch_may_update_and_draw():
    def step(self, x):
        def update():
            descend(self, self.other, self.drop(x, training=True) * 0 + x)

        ops.cond(self.count.value > 0.5, update, lambda: None)
        self.count.assign_add(1.0)
        return {}

    model = stepping(step)
    model.drop = mg.random.Dropout(0.5, seed=0)
    model.drop.build((None, 1))
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[1 - 1.75]]), close(model.drop.generator.state, [0, 1])


def test_building_calls_no_host_op_and_a_failure_in_the_first_step_loses_nothing():
    calls = []

    def fail_once(x):
        calls.append(x.tolist())
        return x if len(calls) > 1 else 1 / 0

    op = host("(n)->(n)", fail_once, vectorized=True)

    def step(self, x):
        descend(self, self.other, x)
        return {"y": ops.sum(op(self.net(x)))}

    model = stepping(step)
    with pytest.raises(ZeroDivisionError):
        model.fit(X[:2], shuffle=False, **RUN)
    close(model.net.weights[0], [[1]])
    model.fit(X[:2], shuffle=False, **RUN)
    close(model.net.weights[0], [[0.25]])
    assert calls == [[[0.25], [0.5]]] * 2


def test_a_model_may_define_equality():
    class Doubling(mg.Model):
        def __eq__(self, other):
            return self is other

        def call(self, x):
            return 2 * x

    close(Doubling().predict(X, verbose=0), 2 * X)


def test_an_own_step_can_turn_eager_without_a_new_compile():
    model = stepping(lambda self, x: descend(self, self.other, x))
    model.other = SGD(1.0)
    model.fit(X, shuffle=False, **RUN)
    model.run_eagerly = True
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[-9]])


def test_a_functional_model_and_an_optimizer_set_later_are_saved(tmp_path):
    (model := functional(mg.Model)).compile("adam", "mse")
    model.extra = SGD(0.25, momentum=0.5)
    model.extra.apply([ops.ones(1)], [model.weights[1]])
    model.fit(X, X, **RUN)
    with no_warning():
        loaded = reloaded(model, tmp_path)
        assert not hasattr(reloaded(model, tmp_path, compile=False), "extra")
    assert isinstance(loaded, mg.Model) and int(loaded.optimizer.iterations) == 2
    close(loaded.extra.variables[-1], [-0.25])


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "read", [lambda w: w.value, ops.convert_to_tensor, ops.array, ops.copy, ops.stop_gradient]
)
def test_a_read_is_a_value_that_later_updates_leave_alone(read, eager):
    def step(self, x):
        (w,), logs = self.net.weights, {"steps": read(self.other.iterations)}
        first = read(w)
        descend(self, self.other, x)
        second = read(w)
        w.assign(first)
        return logs | {"second": ops.sum(second)}

    model = stepping(step, run_eagerly=eager)
    assert model.train_on_batch(X, return_dict=True) == {"steps": 0, "second": -0.25}
    close(model.net.weights[0], [[1]])


def test_on_batch_methods_pass_the_data_as_fit_does():
    seen = []
    model = stepping(
        lambda self, data: seen.append(keras.tree.map_structure(ops.dtype, data)) or {}
    )
    model.train_on_batch(np.float64(X))
    assert seen[-1] == "float32"
    model.train_on_batch(X, X)
    assert seen[-1] == ("float32", "float32")


def test_compiled_metrics_may_serve_validation_alone():
    class Idle(mg.Model):
        def train_step(self, data):
            return {"idle": ops.zeros(())}

    x = keras.Input((1,))
    (model := Idle(x, line()(x))).compile("sgd", "mse", metrics=["mae"])
    close(model.fit(X, X, epochs=2, validation_data=(X, X + 2), **RUN).history["val_mae"], [2, 2])


def test_a_step_differentiates_by_weights_inside_remat():
    def step(self, x):
        squared = keras.remat(lambda x: ops.sum(self.net(x) ** 2))
        return {"slope": ops.sum(mg.grad(squared, wrt=self.net)(x)[0])}

    close(stepping(step).train_on_batch(X, return_dict=True)["slope"], 2 * np.sum(X**2))


@pytest.mark.parametrize("eager", [False, True])
def test_several_steps_at_once_skip_no_batch(eager):
    class Summing(mg.Model):
        def __init__(self):
            super().__init__()
            self.total = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            return x

        def train_step(self, x):
            self.total.assign_add(ops.sum(x))
            return {}

    model = Summing()
    model.compile(steps_per_execution=3, run_eagerly=eager)
    model.fit(2 ** np.arange(7, dtype="float32"), batch_size=1, verbose=0)
    close(model.total, 127)


def test_super_s_step_passes_training_as_keras_s_does():
    def fitted(base):
        class Unaware(base):
            def __init__(self):
                super().__init__()
                self.norm = keras.layers.BatchNormalization()

            def call(self, x):
                return self.norm(x)

        (model := Unaware()).compile(SGD(0.1), "mse")
        return model.fit(X, X * X, shuffle=False, **RUN).history["loss"], model.get_weights()

    for found, expected in zip(fitted(counting()), fitted(keras.Model), strict=True):
        close(found, expected, 1e-5)


@pytest.mark.parametrize("place", ["loss", "metrics"])
def test_a_loss_or_a_metric_may_hold_a_frozen_network(place):
    class Perceptual(keras.Loss):
        def __init__(self):
            super().__init__(name="seen")
            self.net = line()
            self.net.set_weights([np.float32([[2]])])
            self.net.trainable = False

        def call(self, y, outputs):
            return ops.square(self.net(y) - self.net(outputs))

    x = keras.Input((1,))
    model = counting()(x, line()(x))
    loss, metrics = (Perceptual(), None) if place == "loss" else ("mse", [Perceptual()])
    model.compile(SGD(0.125), loss, metrics=metrics)
    logs = model.train_on_batch(X[:1], 3 * X[:1], return_dict=True)
    assert logs["loss" if place == "loss" else "seen"] == 16
    close(model.get_weights()[0], [[3 if place == "loss" else 1.5]])


def test_a_stateful_rnn_carries_its_state():
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    model = stepping(lambda self, x: {"y": ops.sum(self.rnn(x[:, None]))})
    model.rnn = keras.layers.SimpleRNN(1, None, stateful=True, **ones)
    model.rnn.build((1, 1, 1))
    history = model.fit(X, batch_size=1, shuffle=False, verbose=0).history
    close(history["y"], [(1 + 3 + 6 + 10) / 4]), close(model.rnn.states[0], [[10]])


def test_a_subclassed_model_with_dropout_may_first_be_called_in_the_step():
    class Augmenter(keras.Model):
        def __init__(self):
            super().__init__()
            self.drop = keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            return x + 0 * self.drop(x, training=training)

    model = stepping(lambda self, x: descend(self, self.optimizer, self.augment(x, training=True)))
    model.augment = Augmenter()
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[1 - 1.5 - 3.5]])


@pytest.mark.parametrize("source", [mg.Model, keras.Model])
def test_weights_move_between_this_model_and_keras_s(source, tmp_path):
    first, second = functional(source), functional({mg.Model: keras.Model}.get(source, mg.Model))
    for model in (first, second):
        model.compile("adam", "mse")
    first.fit(X, X * X, **RUN)
    first.save_weights(path := tmp_path / "model.weights.h5")
    second.optimizer.build(second.trainable_weights)
    with no_warning():
        second.load_weights(path)
    close(np.concatenate(second.get_weights(), None), np.concatenate(first.get_weights(), None), 0)
    assert int(second.optimizer.iterations) == 2


def test_a_callback_may_copy_one_weight_to_another():
    model = stepping(lambda self, x: descend(self, self.optimizer, self.target(x)))
    model.target = line()

    class Following(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.target.weights[0].assign(self.model.net.weights[0])

    model.fit(X[2:3], epochs=3, callbacks=[Following()], **RUN)
    close(model.net.weights[0], [[(1 - 3) ** 3]])


@pytest.mark.slow
@pytest.mark.extras
@sweep_on("tensorflow torch")
def test_keras_s_nnx_mode():
    pytest.importorskip("flax")
    code = """
        import multigrad as mg, keras
        from own_steps import RUN, SGD, X, descend, line, stepping
        own = stepping(lambda self, x: descend(self, self.optimizer, x))
        own.fit(X, shuffle=False, **RUN)
        plain = mg.Model(x := keras.Input((1,)), line()(x))
        plain.compile(SGD(1.0), "mae")
        plain.fit(X, X - 99, shuffle=False, **RUN)
        print(keras.config.is_nnx_enabled(), *(x.get_weights()[0][0, 0] for x in (own.net, plain)))
    """
    assert script(code, KERAS_NNX_ENABLED="true").stdout.split()[-3:] == ["True", "-4.0", "-4.0"]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_generator_s_batch_arrives_as_that_of_arrays(parts):
    def step(self, data):
        return {"sum": ops.sum(2 * (data[0] if isinstance(data, tuple) else data))}

    batches = ((X,) * parts for _ in range(2))
    assert stepping(step).fit(batches, shuffle=False, verbose=0).history == {"sum": [20]}


def test_an_optimizer_that_a_sub_model_shares_is_loaded(tmp_path):
    def made():
        (inner := line()).compile(optimizer := keras.optimizers.Adam())
        (model := counting()(x := keras.Input((1,)), inner(x))).compile(optimizer, "mse")
        return model

    (model := made()).fit(X, X, **RUN)
    model.save_weights(path := tmp_path / "model.weights.h5")
    (model := made()).load_weights(path)
    assert int(model.optimizer.iterations) == 2


def test_a_step_may_use_the_names_of_keras_2():
    class Old(mg.Model):
        def test_step(self, data):
            x, y = data
            self.compiled_metrics.update_state(y, y_pred := self(x))
            self.compiled_loss(y, y_pred)
            return {each.name: each.result() for each in self.metrics}

    model = Old(x := keras.Input((1,)), keras.layers.Rescaling(2.0)(x))
    model.compile(loss="mse", metrics=["mae"])
    logs = model.evaluate(*np.float32([[[1], [3]]] * 2), batch_size=1, return_dict=True, verbose=0)
    assert logs == {"loss": 5, "mae": 2}
