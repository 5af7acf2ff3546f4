import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare, softplus, tripled_slope
from support import BACKEND, close, sgd_step, tensor


def test_grad_follows_jax_conventions(run):
    def f(params, x, label, power=1):
        assert label == "static"
        return params["w"] * x**power

    w, x = {"w": tensor(3), "unused": tensor([1, 1])}, tensor([1, 2])
    dw, dx = run(lambda w, x: mg.grad(f, (0, 1))(w, x, "static", power=2))(w, x)
    close(dw["w"], 5)
    close(dw["unused"], [0, 0])
    close(dx, [6, 12])
    gradient, aux = mg.grad(lambda x: (x * x, {"twice": 2 * x}), has_aux=True)(3.0)
    close(gradient, 6)
    close(aux["twice"], 6)


def test_an_argument_is_distinct_from_the_same_tensor_in_a_closure(run):
    close(run(mg.grad(lambda x: x * mg.grad(lambda y: x + y)(x)))(tensor(1)), 1)
    close(run(mg.grad(lambda x: mg.grad(lambda y: x * y * y)(tensor(2))))(tensor(5)), 4)
    close(ops.stack(mg.grad(lambda a, b: a * b * b, (0, 1))(*[tensor(2)] * 2)), [4, 8])


def test_pull_is_reusable_and_differentiable():
    _, pull = mg.vjp(lambda x: (x * x, x, x), tensor([1, 2]))
    close(pull((tensor([1, 0]), None, None))[0], [2, 0])
    close(pull((None, tensor([1, 2]), tensor([10, 20])))[0], [11, 22])
    close(mg.grad(lambda dy: pull((dy, None, None))[0])(tensor([1, 1])), [2, 4])


def test_results_are_plain_values():
    assert ops.convert_to_numpy(mg.grad(softplus)(0.0)) == 0.5


def test_jacobian_and_hessian(run):
    x = np.array([[1.0, 2.0]], "float32")
    jacobian = run(mg.jacobian(lambda x: {"y": tripled_slope(x)[0] * x[0, 0]}))(tensor(x))
    close(jacobian["y"], [[[4, 0]], [[2, 3]]])
    hessian = run(mg.jacobian(mg.grad(softplus)))(tensor([0, 1]))
    close(hessian, np.diag([0.25, np.e / (1 + np.e) ** 2]))
    da, db = mg.jacobian(lambda a, b: a * b, (0, 1))(tensor([1, 2]), tensor(3))
    close(da, 3 * np.eye(2))
    close(db, [1, 2])


class Slope(keras.Layer):
    """Outputs the derivative of softplus(w·x) by x, which is w·σ(wx)."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform
        self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.5))

    def call(self, x):
        return self.transform(lambda x: softplus(self.w * x))(x)


def summed_jacobian(f):
    return lambda x: ops.sum(mg.jacobian(f)(x), axis=(0, 1))


@pytest.mark.parametrize(
    ("transform", "jit"),
    [
        (mg.grad, False),
        pytest.param(mg.grad, True, marks=pytest.mark.slow),
        (summed_jacobian, "auto"),
    ],
)
def test_a_transform_in_a_layer_trains_and_predicts(transform, jit):
    model = keras.Sequential([keras.Input((1,)), Slope(transform)])
    x = np.array([[1.0], [2.0], [-1.0]], "float32")
    s = 1 / (1 + np.exp(-0.5 * x))
    close(model.predict(x, batch_size=2, verbose=0), 0.5 * s)
    close(sgd_step(model, x, jit_compile=jit)[0], np.sum(s + 0.5 * x * s * (1 - s)), 1e-5)
    assert np.isfinite(model.evaluate(x, x, verbose=0))


def test_a_gradient_penalty_in_a_loss():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])

    def loss(_, y):
        return ops.sum(ops.square(mg.grad(lambda y: y**3)(y)))  # 9(wx)⁴

    close(sgd_step(model, [[0.5]], loss=loss)[0], [[36 * 0.5**4]])


def test_a_model_with_state_inside_a_transform():
    class Critic(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(momentum=0.5)
            self.drop = keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            return mg.grad(lambda x: self.drop(self.norm(x, training=training), training=training))(
                x
            )

    model = Critic()
    model.compile("sgd", "mse")
    x = np.array([[1.0], [3.0]], "float32")
    model.fit(x, x, verbose=0)
    close(model.norm.moving_mean, [1])


def test_inference_mode_and_losses_added_inside():
    if BACKEND == "torch":
        import torch

        with torch.no_grad():
            close(mg.grad(mg.grad(softplus))(0.0), 0.25)
        with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
            mg.grad(softplus)(0.0)
    layer = Slope(lambda f: mg.grad(lambda x: layer.add_loss(ops.sum(layer.w * x)) or 0 * f(x)))
    model = keras.Sequential([keras.Input((1,)), layer])
    close(sgd_step(model, [[2.0]])[0], 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.grad(ops.square)(2), "argument 0 is int32"),
        (lambda: mg.grad(ops.argmax)(tensor([1])), "output is int"),
        (lambda: mg.grad(ops.square, 1)(2.0), "argnums=1"),
        (lambda: mg.grad(2.0), "takes a function"),
        (lambda: mg.grad(ops.square, has_aux=True)(2.0), "must return a pair"),
        (lambda: mg.grad(ops.square)(keras.Input((1,))), "inside a layer"),
        (lambda: mg.vjp(ops.square, tensor([1, 2]))[1](1.0), r"shaped like the output"),
        (lambda: mg.gradcheck(ops.square, 2), "float argument"),
        (lambda: mg.gradcheck(ops.square, 2.0, order=0), "`order`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_unused_outputs_are_not_differentiated(run):
    bare = declare(lambda x: x)
    with_aux = mg.grad(lambda x: (x * x, (ops.sqrt(x), bare(x))), has_aux=True)
    close(run(lambda x: with_aux(x)[0])(tensor(0)), 0)
    close(mg.jacobian(lambda x: (2 * x, ops.sqrt(x)))(tensor(0))[0], 2)
    close(mg.grad(lambda x: mg.grad(lambda x: (x, x * x), has_aux=True)(x)[1])(3.0), 6)
    assert tuple(mg.jacobian(lambda x: x[:0])(ops.ones(2)).shape) == (0, 2)
