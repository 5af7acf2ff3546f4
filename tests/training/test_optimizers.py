import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import RUN, SGD, X, descend, stepping
from sample_optimizers import Momentum
from support import BACKEND, close


def test_callbacks_see_and_set_a_held_optimizer_with_no_retrace():
    traces, rates = [], []
    model = stepping(lambda self, x: traces.append(1) or descend(self, self.other, x))

    class Halving(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rates.append((len(traces), int(self.model.other.iterations)))
            self.model.other.learning_rate = 0.25

    model.fit(X, shuffle=False, epochs=2, callbacks=[Halving()], **RUN)
    assert [count for _, count in rates] == [1, 2, 3, 4]
    assert len(traces) == (4 if BACKEND == "torch" else rates[0][0])  # torch runs it eagerly.
    close(model.net.weights[0], [[1 - 0.75 - 1.25 - 1 - 1.375]])


@pytest.mark.parametrize("inner", [SGD, Momentum])
def test_loss_scaling_skips_a_step_that_overflows(inner):
    keras.config.set_dtype_policy("mixed_float16")

    def step(self, x):
        def scaled():
            return self.optimizer.scale_loss(ops.cast(ops.mean(self.net(x)), "float32"))

        loss, (gradient,) = mg.value_and_grad(scaled, wrt=self.net)()
        # On a GPU, XLA may keep a float16 result in float32, where it would not overflow.
        gradient = ops.where(gradient > 65504, np.inf, gradient)
        self.optimizer.apply([gradient], self.net.trainable_weights)
        return {"loss": loss}

    model = stepping(step, inner(0.5))
    model.fit(np.full((4, 1), 3, "float32"), **RUN)  # 3·2¹⁵ is beyond float16, and 3·2¹⁴ is not.
    close(model.net.weights[0], [[1 - 1.5]]), close(model.optimizer.dynamic_scale, 2**14)


def test_a_held_optimizer_is_finalized():
    model = stepping(lambda self, x: descend(self, self.other, x))
    model.other = SGD(1.0, use_ema=True, ema_momentum=0.5)
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[(-0.5 - 4) / 2]])


def test_the_compiled_optimizer_is_finalized_on_its_own_weights():
    model = stepping(lambda self, x: descend(self, self.optimizer, x))
    model.idle = keras.Variable(3.0)
    model.compile(SGD(1.0, use_ema=True, ema_momentum=0.5))
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[(-0.5 - 4) / 2]]), close(model.idle, 3)


@pytest.mark.parametrize("compiles_the_wrapper", [False, True])
def test_an_optimizer_inside_another_is_finalized(compiles_the_wrapper):
    inner = SGD(1.0, use_ema=True, ema_momentum=0.5)
    wrapper = keras.optimizers.LossScaleOptimizer(inner)
    if compiles_the_wrapper:
        model = stepping(lambda self, x: descend(self, inner, x), wrapper)
    else:
        model = stepping(lambda self, x: descend(self, wrapper, x, wrapper.scale_loss), inner)
        model.other = wrapper
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[(-0.5 - 4) / 2]])


def test_a_schedule_that_assigns_does_so_once_a_step():
    def rate():
        model.count.assign_add(1)
        return model.count * 1.0

    model = stepping(lambda self, x: descend(self, self.optimizer, x), SGD(rate))
    model.fit(X, shuffle=False, **RUN)
    close(model.net.weights[0], [[1 - 1.5 - 2 * 3.5]])


def test_each_part_of_a_multi_optimizer_takes_its_own_step():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has none.")
    outside = keras.Variable(0.5, name="outside")

    def trained(second_rate):
        parts = {"first": SGD(0.25), "second": SGD(second_rate)}

        class Pair(mg.Model):
            def train_step(self, x):
                gradients = mg.grad(lambda: self.first + 2 * self.second, wrt=self)()
                self.optimizer.apply(gradients, self.trainable_weights)
                return {}

        model = Pair()
        model.first, model.second = (model.add_weight((), "zeros", name=name) for name in parts)
        model.compile(keras.optimizers.MultiOptimizer(lambda weight: parts[weight.name]))
        model.fit(np.ones((3, 1)), batch_size=1, verbose=0)
        return model.get_weights()

    close(trained(0.5), [-0.75, -3])
    close(trained(lambda: outside * 1.0), [-0.75, -3])


def test_a_replaced_optimizer_is_used_without_a_new_compile():
    model = stepping(lambda self, x: descend(self, self.other, x))
    model.train_on_batch(X)
    model.other = SGD(2.0)
    model.train_on_batch(X)
    close(model.net.weights[0], [[1 - 1.25 - 5]])
