"""`predict`, `evaluate` and `fit`, called where multigrad holds the variables."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.variables.scope import Scope
from own_steps import X, line, stepping
from support import BACKEND, close, tensor


def doubling():
    (teacher := line()).set_weights([np.float32([[2]])])
    teacher.compile(keras.optimizers.SGD(0.1), "mse")
    return teacher


@pytest.mark.parametrize(
    "ask",
    [
        lambda teacher: teacher.predict(X, verbose=0)[0, 0],
        lambda teacher: teacher.predict_on_batch(X)[0, 0],
        lambda teacher: teacher.evaluate(X[:1], X[:1], verbose=0) + 1,
    ],
)
def test_a_teacher_keeps_its_weights(ask):
    teacher, student = doubling(), line()
    close(mg.grad(lambda: student(X) * float(ask(teacher)), wrt=student)()[0], [[20]])
    close(mg.grad(lambda x: teacher(x) * float(ask(teacher)))(X[:1]), [[4]])
    close(teacher.weights[0], [[2]])
    teacher.set_weights([np.float32([[3]])])  # The step that was compiled there serves here too.
    close(teacher.predict(X, verbose=0), 3 * X)


def test_a_teacher_keeps_its_weights_in_minimize():
    teacher = doubling()

    def distance(w):
        return ops.sum(ops.square(w * tensor(X) - tensor(teacher.predict(X, verbose=0))))

    close(mg.minimize(distance, np.float32(0), run_eagerly=True).x, 2, 1e-4)
    close(teacher.weights[0], [[2]])


def test_a_trainer_sees_the_scope_s_values_and_leaves_its_writes_there():
    teacher = doubling()
    (w,) = teacher.weights

    def train():
        close(teacher.predict(X, verbose=0), 5 * X)
        teacher.train_on_batch(X[:1], 0 * X[:1])
        return w.value

    close(Scope([(w, tensor([[5]]))]).run(train), [[4]]), close(w, [[2]])
    close(mg.grad(lambda x: x * float(teacher.train_on_batch(X[:1], 0 * X[:1]) > 0))(1.0), 1)
    close(w, [[1.6]])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_in_an_own_step_it_needs_real_values(run_eagerly):
    def step(self, x):
        def loss():
            return ops.mean(self.net(x[:1]) * tensor(self.teacher.predict(X, verbose=0)))

        return {"y": mg.value_and_grad(loss, wrt=self.net)()[0]}

    model = stepping(step, run_eagerly=run_eagerly)
    model.teacher = doubling()
    if run_eagerly or BACKEND == "torch":
        close(model.train_on_batch(X, return_dict=True)["y"], 5)
    else:
        with pytest.raises(NotImplementedError, match=r"need real values.*model\(x\)"):
            model.train_on_batch(X)
    close(model.teacher.weights[0], [[2]])


def test_a_method_that_bypasses_the_hook_is_refused_before_it_empties_anything():
    teacher, student = doubling(), line()
    looked_up_earlier = getattr(keras.Model.predict, "__wrapped__", keras.Model.predict)
    with pytest.raises(NotImplementedError, match="looked up earlier"):
        mg.grad(lambda: student(X) * tensor(looked_up_earlier(teacher, X)), wrt=student)()
    close(teacher.weights[0], [[2]])
