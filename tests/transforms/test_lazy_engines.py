"""What goes wrong on an engine that computes late, runs a function again for a pull, or can't compile it."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_host_ops import host
from sample_ops import declare, tripled_slope
from support import BACKEND, close, native_grad, no_warning, refusal_on, script, sgd_step, tensor

ONE = np.ones((1, 1), "float32")


def doubling(*layers):
    first = keras.layers.Dense(1, None, False, keras.initializers.Constant(2))
    return keras.Sequential([keras.Input((1,)), first, *layers])


def looking_after_a_gradient(x):
    """2x⁴ + x³, with the host's look at it. Its slope is 8x³ + 3x²."""
    cube = x * x * x
    total = mg.grad(lambda z: z * z * cube)(x) + cube
    return total + host("()->()", np.zeros_like)(ops.stop_gradient(total + cube))


def test_a_host_call_after_an_inner_gradient_keeps_the_outer_one(jit):
    close(mg.grad(looking_after_a_gradient)(tensor(2)), 76)
    close(native_grad(looking_after_a_gradient, tensor(2)), 76)
    model = doubling(keras.layers.Lambda(looking_after_a_gradient))
    close(sgd_step(model, ONE, jit_compile=jit and "auto")[0], [[76]])


def test_a_pullback_keeps_the_names_and_weights_of_its_time():
    weight, pulls = keras.Variable(1.0), []
    for scale in (2.0, 3.0):
        pulls.append(mg.vjp(lambda x: scale * weight * x, 1.0, wrt=weight)[1])  # noqa: B023
        weight.assign(5.0)
    close([float(pull(1.0)) for pull in pulls], [2, 3])


def test_a_pullback_of_numpy_s_draw_is_right_or_refused():
    y, pull = mg.vjp(lambda x: x * (1 + np.random.rand()), 1.0)
    with refusal_on("mlx", "run the function again, and it gave another result", mg.Refusal):
        close(pull(1.0)[0], float(y))


def test_a_jacobian_of_a_map_over_the_host_has_each_row_s_own_value():
    square = host("()->()", np.square, lambda dy, x: 3 * dy * x)
    jacobian = mg.jacobian(lambda x: mg.vmap(square)(x) * mg.vmap(square)(x + 1))
    x = np.float32([1, 2, 3])
    close(jacobian(x), np.diag(3 * x * (x + 1) ** 2 + 3 * x * x * (x + 1)))


def test_a_view_leaves_a_solve_s_activation_alone_in_its_derivative_too():
    def solved(a):
        return mg.ops.root(0 * a, (a,), fn=lambda z, a: 4 * ops.tanh(z) - a)

    model = doubling(keras.layers.Lambda(solved), keras.layers.Activation("tanh"))
    view = mg.rewrite(model, activations={"tanh": lambda x: 3 * x})
    close(view(ONE), [[3 * np.arctanh(0.5)]], 1e-5)
    close(mg.grad(view)(ONE), [[3 * 0.5 / (1 - 0.25)]], 1e-5)


def test_a_loop_in_a_loss_trains_by_default():
    def grown(_, y):
        return mg.while_loop(lambda y: y[0, 0] < 5, lambda y: 2 * tripled_slope(y), y, max_steps=9)

    value = float(mg.grad(lambda y: grown(None, y))(2 * ONE)[0, 0])
    with no_warning():
        close(sgd_step(doubling(), ONE, loss=grown)[0], [[value]])
    assert value == (2 * 3) ** 2


def test_a_checkpoint_that_closes_over_its_own_argument_or_a_weight_s_value():
    weight = keras.Variable(2.0)

    def f(x):
        early = weight.value
        return mg.checkpoint(lambda y: y * x * weight * early)(x)

    close(mg.grad(f)(3.0), 2 * 3 * 4)
    close(mg.grad(f, wrt=weight)(tensor(3)), 9 * 2 * 2)
    close(mg.grad(mg.grad(f))(3.0), 2 * 4)


def test_the_engine_s_own_gradient_of_its_own_map_keeps_the_rule():
    op = declare(lambda x: x * 1, lambda dy, x: dy * x)
    with refusal_on("tensorflow", "vectorized_map"):
        close(native_grad(lambda x: ops.vectorized_map(op, x), tensor([1, 2])), [1, 2])


def test_numpy_may_look_after_an_inner_gradient():
    def looking(x):
        slope = mg.grad(lambda z: z * z * z)(x)
        ops.convert_to_numpy(ops.stop_gradient(slope * slope)), f"{ops.stop_gradient(slope * x)}"
        if BACKEND == "mlx":  # The others refuse this look.
            np.asarray(slope)
        return slope * slope

    close(mg.grad(looking)(tensor(1)), 36)
    close(native_grad(looking, tensor(1)), 36)


def test_a_layer_with_a_host_op_may_be_built_inside_a_pullback_or_a_checkpoint():
    square = host("()->()", np.square, lambda dy, x: 3 * dy * x)

    def unbuilt():
        return keras.Sequential([keras.layers.Lambda(lambda x: square(x))])

    close(mg.vjp(unbuilt(), 2 * ONE)[1](ONE)[0], [[6]])
    close(mg.value_and_grad(mg.checkpoint(unbuilt()))(2 * ONE), [[[4]], [[6]]])


def test_the_user_s_handler_never_sees_a_trace_being_abandoned():
    square = host("()->()", np.square)

    def guarded(x):
        try:
            return square(x)
        except Exception:
            return 0 * x

    for transform in (mg.jit, mg.vmap):
        close(transform(guarded)(tensor([1, 2])), [1, 4])


def test_a_tensor_that_is_edited_before_a_pull_is_kept_or_refused():
    scale = tensor([1, 1])
    _, pull = mg.vjp(lambda x: x * scale, tensor([0, 0]))
    scale *= 5
    with refusal_on("mlx", "`scale`, which has been edited"), refusal_on("torch", "inplace"):
        close(pull(tensor([1, 1]))[0], [1, 1])


def test_compiled_code_follows_an_edit_in_place():
    scale = tensor([1, 2])
    scaled = mg.jit(lambda x: x * scale)
    close(scaled(tensor([1, 1])), [1, 2])
    scale *= 3
    close(scaled(tensor([1, 1])), [3, 6])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_jacobian_by_a_depthwise_kernel(mode):
    x = np.float32([[[1, 10], [2, 20]]])
    by_kernel = mg.jacobian(lambda kernel: ops.depthwise_conv(x, kernel), mode=mode)
    close(ops.ravel(by_kernel(ops.ones((1, 2, 1)))), [1, 0, 0, 10, 2, 0, 0, 20])


@pytest.mark.skipif(BACKEND != "mlx", reason="These are MLX's own functions.")
def test_mlx_s_own_draws_maps_and_compiler():
    import mlx.core as mx

    draw = mg.jit(lambda x: x + mx.random.normal())
    assert len({float(draw(0.0)) for _ in range(3)}) == 3
    sevenfold = ops.custom_gradient(lambda x: (x * 1, lambda dy: 7 * dy))
    close(mg.grad(lambda x: ops.vectorized_map(sevenfold, x))(tensor([1, 2])), [7, 7])
    seed = keras.random.SeedGenerator(0)
    noisy = mx.compile(lambda x: x + mg.random.normal((), seed=seed))
    callback = keras.callbacks.LambdaCallback(on_predict_begin=lambda _: noisy(tensor(0)))
    with pytest.raises(mg.Refusal, match="inside MLX's own"):
        doubling().predict(ONE, callbacks=[callback], verbose=0)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "mlx", reason="The other engines have environments to themselves.")
def test_mlx_conforms_alone_and_with_fused_kernels():
    code = """
        import sys
        from multigrad.extend.conformance import check_plugin
        check_plugin()
        assert not {"multigrad_jax", "multigrad_torch"} & set(sys.modules)
    """
    script(code, FULL_SWEEP="1")
