import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import RUN, SGD, X, descend, line, stepping
from support import close


class Reporting(mg.Model):
    def train_step(self, x):
        return {"loss": ops.mean(x)}

    test_step = train_step


@pytest.mark.parametrize("settings", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_a_log_is_the_mean_over_all_rows(settings):
    (model := Reporting()).compile(**settings)
    errors, run = np.float32([[100], [100], [100], [100], [0]]), {"batch_size": 4, "verbose": 0}
    data = (errors / 2,)
    history = model.fit(errors, shuffle=False, validation_data=data, epochs=2, **run).history
    assert history == {"loss": [80, 80], "val_loss": [40, 40]}
    assert model.evaluate(errors, **run) == 80
    assert model.train_on_batch(errors[3:]) == 50 and model.test_on_batch(errors[4:]) == 0


RESULTS = {
    "directly": lambda metric, x: metric.result(),
    "as aux": lambda metric, x: mg.grad(lambda x: (x, metric.result()), has_aux=True)(x)[1],
    "from a branch": lambda metric, x: ops.cond(x[0, 0] > 0, metric.result, metric.result),
    "reshaped": lambda metric, x: ops.reshape(metric.result(), ()),
}


@pytest.mark.parametrize("how", RESULTS)
def test_a_metric_s_result_is_reported_as_it_is(how):
    def step(self, x):
        self.tracker.update_state(x)
        return {"total": RESULTS[how](self.tracker, x), "first": x[0, 0]}

    history = stepping(step).fit(X, shuffle=False, epochs=2, **RUN).history
    assert history == {"total": [10, 10], "first": [2, 2]}


def test_a_run_that_is_stopped_leaves_nothing_in_the_next_one_s_logs():
    class Failing(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            raise KeyError

    (model := Reporting()).compile()
    with pytest.raises(KeyError):
        model.evaluate(100 * X, callbacks=[Failing()], **RUN)
    assert model.evaluate(X, **RUN) == 2.5


def test_the_step_of_keras_s_guide_reports_the_loss_and_the_compiled_metrics():
    class Guide(mg.Model):
        def train_step(self, data):
            x, y = data

            def loss_and_outputs():
                outputs = self(x, training=True)
                return self.compute_loss(y=y, y_pred=outputs), outputs

            (loss, outputs), grads = mg.value_and_grad(loss_and_outputs, has_aux=True, wrt=self)()
            self.optimizer.apply(grads, self.trainable_weights)
            for metric in self.metrics:
                metric.update_state(*([loss] if metric.name == "loss" else [y, outputs]))
            return {metric.name: metric.result() for metric in self.metrics}

    x = keras.Input((1,))
    (model := Guide(x, line()(x))).compile(SGD(0.0), "mse", metrics=["mae"])
    assert model.fit(X, 2 * X, shuffle=False, **RUN).history == {"loss": [7.5], "mae": [2.5]}


def test_a_step_may_log_nothing():
    def step(model, x):
        descend(model, model.optimizer, x)
        return {}

    model = stepping(step, steps_per_execution=2)
    assert model.fit(X, shuffle=False, **RUN).history == {}
    close(model.net.get_weights()[0], [[1 - 1.5 - 3.5]])
