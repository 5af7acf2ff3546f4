"""How Keras's callbacks see `fit_full_batch`, and what they may change. No engine decides that."""

import multigrad as mg
import keras
import numpy as np
import pytest
from multigrad.drivers.model_objective import ModelObjective
from multigrad.optimizers import LBFGS, LevenbergMarquardt, RAlgorithm
from small_models import COLUMN, Scale, X, Y, cubed, flat, line, linear, network
from support import close


def test_a_schedule_acts_on_time():
    rates = [0.1, 0.05, 0.02]
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch])
    model = line(keras.optimizers.SGD(1e-3))
    mg.fit_full_batch(model, COLUMN, 0 * COLUMN, max_iterations=3, callbacks=[schedule], verbose=0)
    close(model.weights[0], [[np.prod(1 - 28 / 3 * np.array(rates))]])


def test_a_schedule_reaches_a_ready_made_optimizer():
    def end(optimizer, *callbacks):
        model = line(optimizer)
        mg.fit_full_batch(
            model, COLUMN, 3 * COLUMN, max_iterations=1, callbacks=callbacks, verbose=0
        )
        return flat(model)

    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.25)
    close(end(RAlgorithm(), schedule), end(RAlgorithm(learning_rate=0.25)), 0)


def test_weights_set_as_training_begins_are_the_start():
    model = line()
    load = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.set_weights([np.float32([[3]])])
    )
    close(
        mg.fit_full_batch(model, COLUMN, COLUMN, callbacks=[load], verbose=0).history[0], 4 * 14 / 3
    )


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_callback_that_changes_the_problem_is_refused(hook, index):
    frozen = Scale(cubed)
    frozen.trainable = False
    weight = (model := line(None, frozen)).weights[index]
    meddle = keras.callbacks.LambdaCallback(**{hook: lambda *_: weight.assign(weight * 2)})
    with pytest.raises(ValueError, match=f"A callback changed '{weight.path}'"):
        mg.fit_full_batch(model, COLUMN, 2 * COLUMN, callbacks=[meddle], verbose=0)


def test_the_result_follows_weights_that_a_callback_puts_back():
    stopping = keras.callbacks.EarlyStopping("loss", 1e3, 50, restore_best_weights=True)
    result = mg.fit_full_batch(model := linear(LBFGS()), X, Y, callbacks=[stopping], verbose=0)
    assert not result.success and result.fun > result.history[-1]
    close(model.evaluate(X, Y, verbose=0), result.fun, 1e-5)


@pytest.mark.parametrize("optimizer", [LevenbergMarquardt, LBFGS])
def test_each_accepted_step_is_an_epoch_and_an_iteration_of_the_optimizer(optimizer):
    model, seen = network(optimizer()), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["loss"]))
    mg.fit_full_batch(model, X, Y, max_iterations=2, verbose=0)
    result = mg.fit_full_batch(model, X, Y, max_iterations=3, callbacks=[note], verbose=0)
    assert seen == result.history[1:] and int(model.optimizer.iterations) == 5
    assert [x.shape for x in result.jac] == [x.shape for x in result.x]


def test_ctrl_c_leaves_the_best_point(monkeypatch):
    reference, model = network(LBFGS()), network(LBFGS())
    result = mg.fit_full_batch(reference, X, Y, max_iterations=3, verbose=0)
    evaluate, left = ModelObjective.value_and_grad, iter(range(result.nfev))

    def interrupted(self, x):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return evaluate(self, x)

    monkeypatch.setattr(ModelObjective, "value_and_grad", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mg.fit_full_batch(model, X, Y, verbose=0)
    close(flat(model), flat(reference), 0)
