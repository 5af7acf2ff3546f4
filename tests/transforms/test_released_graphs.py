"""A transform's results keep no graph alive, and no derivative goes missing for that."""

import copy
import gc
import pickle
import weakref

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from own_steps import X, line
from support import BACKEND, KERAS, as_numpy_takes, close, compiled, tensor

only_torch = pytest.mark.skipif(BACKEND != "torch", reason="Only torch records without a tape.")
if BACKEND == "torch":
    import torch


def squares(net):
    return lambda x: ops.sum(ops.square(net(x)))


def test_a_loop_of_gradients_keeps_nothing_and_numpy_takes_the_result():
    net, image, hidden = line(), tensor(X), []

    def loss(x):
        hidden.append(weakref.ref(y := net(x)))
        return ops.sum(y * y)

    for _ in range(5):
        image += 0.01 * mg.grad(loss)(image)
    close(as_numpy_takes(image), X * 1.02**5)
    gc.collect()
    assert not any(each() is not None for each in hidden)


def test_numpy_takes_the_result_of_each_transform():
    f, x = squares(net := line()), tensor(X[:1])
    value, (by_weight,) = mg.value_and_grad(f, wrt=net)(x)
    results = [value, by_weight, mg.vjp(f, x)[1](1.0)[0], mg.jvp(f, (x,), (x,))[1]]
    results += [mg.jacobian(f)(x), mg.hessian(f)(x), mg.vmap(mg.grad(f))(x[None])]
    close([as_numpy_takes(each).item() for each in results], [1, 2, 2, 2, 2, 2, 2])


def test_a_gradient_is_a_tensor_like_any_other():
    net = line()
    slope = mg.grad(squares(net))(X)
    for use in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), keras.Variable, net):
        close(use(slope), 2 * X)
    close(compiled(lambda x: x + 1)(slope), 2 * X + 1)
    close(mg.ops.straight_through(slope), 2 * X)
    assert f"{slope[0, 0]:.1f}" == "2.0" and "Released" not in repr(slope)
    net.compile(keras.optimizers.SGD(0.01), "mse")
    net.fit(slope, 0 * slope, verbose=0)  # To a step, an earlier result is data.
    close(net.weights[0], [[0.4]])


@only_torch
@pytest.mark.skipif(KERAS < (3, 15), reason="This Keras keeps a call's tensors in a cycle.")
def test_a_remat_keeps_only_its_checkpoints():
    net, hidden, counts = line(), [], []

    @ops.custom_gradient
    def counting(x):
        def backward(*_, upstream):
            counts.append(sum(each() is not None for each in hidden))
            return upstream

        return x * 1, backward

    def step(x):
        y = ops.exp(net(counting(x)))
        hidden.append(weakref.ref(y.untyped_storage()))
        return ops.log(y)

    def simulate(x):
        for _ in range(20):
            x = keras.remat(step)(x)
        return x

    close(mg.grad(simulate)(X), np.ones_like(X), 1e-5)
    assert len(counts) == 20 and max(counts) <= 2


@only_torch
def test_a_penalty_in_torch_s_own_loop_is_right_or_refused():
    f = squares(net := line())
    (w,) = net.parameters()
    slope = mg.grad(f)  # 2·w²·x
    penalties = [
        lambda: slope(X),
        lambda: slope(net(X)),
        lambda: mg.grad(f, wrt=net)(X)[0],
        lambda: mg.jvp(f, (X,), (X,))[1],
        lambda: mg.jacobian(f)(X),
        lambda: mg.vmap(slope)(X[:, None]),
        lambda: mg.value_and_grad(f)(X)[0],
        lambda: mg.grad(ops.square)(slope(X)),
        lambda: mg.vmap(ops.sin)(slope(X)),
        lambda: mg.jacobian(lambda x, c=slope(X): c * x)(X),  # noqa: B008
        lambda: keras.layers.Lambda(mg.grad(ops.square))(slope(X)),
        lambda: mg.ops.straight_through(slope(X)),
        lambda: ops.zeros((4, 1)).add_(slope(X)),
        lambda: ops.custom_gradient(lambda x: (x * 1, lambda *_, upstream: upstream))(slope(X)),
        lambda: ops.vectorized_map(ops.sin, slope(X)),
        lambda: ((whole := ops.zeros((2, 4, 1)))[0].copy_(slope(X)), whole)[1],
        lambda: keras.layers.ReLU()(ops.concatenate([slope(X), X])),
    ]
    for penalty in penalties:
        for pull in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, [w])):
            with pytest.raises(NotImplementedError, match=r"kept no graph.*requires_grad_"):
                pull(f(X) + ops.sum(penalty()))
    assert w.grad is None

    def by_weight(loss):
        return torch.autograd.grad(ops.sum(loss), [w])[0]

    close(by_weight(slope(tensor(X).requires_grad_())), [[40]])
    close(by_weight(mg.vmap(net)(X[:, None])), [[10]])
    close(by_weight(keras.layers.Lambda(slope)(X)), [[40]])
    close(by_weight(f(ops.stop_gradient(slope(X)))), [[240]])
    close(by_weight(f(slope(X).sign())), [[8]])
