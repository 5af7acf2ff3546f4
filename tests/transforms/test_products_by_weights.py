"""`vjp`, `jvp`, `hvp` and `lift` with `wrt=`, and `has_aux` throughout."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from sample_ops import tripled_slope
from support import close, numpy, tensor

X = np.float32([[1], [3]])


@pytest.fixture(params=[lambda f: f, mg.jit], ids=["eager", "jit"])
def how(request):
    return request.param


def line(slope):
    layer = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(slope))
    layer.build((None, 1))
    return layer


def flat(nest):
    return np.concatenate([numpy(x).ravel() for x in keras.tree.flatten(nest)])


def test_one_forward_gives_a_gradient_for_each_loss_even_after_an_update(how):
    first, second, runs = line(2), line(5), keras.Variable(0.0, trainable=False)

    def losses(x):
        runs.assign_add(1.0)
        y = ops.sum(second(tripled_slope(first(x))))
        return (y, y * y), x + 1

    def f(x):
        values, pull, aux = mg.vjp(losses, x, wrt={"a": first, "b": [second.kernel]}, has_aux=True)
        of_first = pull((1.0, None))
        first.kernel.assign([[0]])
        return values, of_first["a"], of_first["b"], pull((None, 0.5))["b"], aux

    close(flat(how(f)(X)), [40, 1600, 3 * 5 * 4, 8, 40 * 8, 2, 4])
    close(runs, 1)


def test_forward_mode_by_weights(how):
    first, second, norm = line(2), line(5), layers.BatchNormalization(momentum=0.5)

    def f(x):
        return second(tripled_slope(first(x))), norm(x, training=True)

    def pushed(x):
        tangents = [[ops.ones((1, 1))], None]
        return mg.jvp(f, (x,), tangents, wrt=[first, second], has_aux=True)[:2]

    close(flat(how(pushed)(X)), [10, 30, 15, 45])
    close(norm.moving_mean, [1])


def test_a_hessian_vector_product_is_the_hessian_s(how):
    w = keras.Variable(np.float32([1, 2]))

    def f(x, count=2):
        return x[0] ** 2 * x[1] ** 3 * ops.cast(count, "float32") / 2

    v, wanted = np.float32([1, 10]), np.float32([[16, 24], [24, 12]]) @ [1, 10]
    product, none = how(lambda x: mg.hvp(f, (x, np.int32(2)), (v, None)))(numpy(w))
    close(product, wanted)
    assert none is None
    found = how(lambda: mg.hvp(lambda: (f(w), 7.0), (), {"w": v}, {"w": w}, has_aux=True))()
    close(flat(found), [*wanted, 7])


def test_the_hessian_of_a_variance():
    found = mg.hessian(lambda x: ops.moments(x, [0])[1])(tensor([1, 2, 4, 8]))
    close(found, (np.eye(4) - 1 / 4) / 2)


def test_aux_leaves_jacobians_and_hessians(how):
    def f(x):
        return ops.sum(x**3), {"count": np.int32(2), "twice": 2 * x}

    def all_of(x):
        by_mode = [mg.jacobian(f, has_aux=True, mode=mode)(x) for mode in ("reverse", "forward")]
        return *by_mode, mg.hessian(f, has_aux=True)(x), mg.vjp(f, x, has_aux=True)[2]

    aux = [2, 2, 4]
    close(flat(how(all_of)(tensor([1, 2]))), [3, 12, *aux, 3, 12, *aux, 6, 0, 0, 12, *aux, *aux])


def test_lifting_some_weights_lets_the_others_act_as_usual(how):
    first, second, norm = line(2), line(5), layers.BatchNormalization(momentum=0.5)
    dropout, alone = (mg.random.Dropout(0.5, seed=0) for _ in range(2))

    def f(x):
        norm(first(x), training=True)
        return dropout(second(first(x)), training=True)

    lifted, variables = mg.lift(f, X, wrt=[second, first, second.kernel])
    assert list(map(id, variables)) == [id(second.kernel), id(first.kernel)]
    slopes = how(mg.grad(lifted))([tensor([[7]]), tensor([[10]])], X)
    total = (numpy(alone(X, training=True))).sum()
    assert total
    close(flat(slopes), [10 * total, 7 * total])
    close(norm.moving_mean, [10])
    close(flat(variables), [5, 2])


def test_lifting_builds_the_layer_on_the_example():
    lifted, variables = mg.lift(dense := layers.Dense(1, use_bias=False), X, wrt=dense)
    assert variables[0] is dense.kernel
    close(lifted([tensor([[2]])], X), 2 * X)


def test_mistakes_are_named():
    layer, norm = line(2), layers.BatchNormalization()
    norm.build((None, 1))
    y, values = layer(X), list(map(numpy, norm.weights))
    for mistake, message in [
        (lambda: mg.vjp(lambda: y, wrt=layer), "reads none of the variables"),
        (lambda: mg.lift(lambda: y, wrt=layer)[0]([np.float32([[1]])]), "reads none of the"),
        (lambda: mg.jvp(layer, (X,), [X], wrt=layer), r"tangents\[0\] has shape .* wrt\[0\] has"),
        (lambda: mg.jvp(layer, (X,), X, wrt=layer), "must be shaped like `wrt`"),
        (lambda: mg.hvp(layer, (X,), (X,)), "`hvp` needs a scalar"),
        (lambda: mg.hvp(ops.sum, X, X), "hvp's `primals` must be a tuple"),
        (lambda: mg.jacobian(layer, has_aux=True)(X), r"must return a pair \(output, aux\)"),
        (
            lambda: mg.lift(norm, wrt=norm.weights)[0](values, X, training=True),
            r"assigns to .*moving_.*out of `wrt`",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
