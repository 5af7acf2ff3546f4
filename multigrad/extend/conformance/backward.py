"""The checks of derivatives, and of steps that train."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.core.declaration import Linearity, save
from multigrad.core.op import declaration_of
from multigrad.engine.plugin import plugin
from multigrad.extend.conformance.samples import expect, host_op_of, one_two, op_of
from multigrad.training.model import Model
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import grad, vjp
from multigrad.transforms.jacobians import jacobian
from multigrad.transforms.mapping import vmap


def _a_checkpoint_keeps_the_gradient_of_a_closure() -> None:
    def cubed(x: Any) -> Any:
        return plugin().checkpoint(lambda given: [given[0] * x * x], [x])[0]

    expect(plugin().compile(grad(cubed))(one_two()), [3, 12])


def _an_own_step_keeps_its_updates() -> None:
    class Counting(Model):
        def __init__(self) -> None:
            super().__init__()
            self.total = self.add_weight((), "zeros", "float32", trainable=False)

        def train_step(self, data: Any) -> Any:
            self.total.assign_add(ops.sum(data))
            return {"total": self.total}

    model = Counting()
    model.compile()
    model.fit(np.ones(3, "float32"), batch_size=2, shuffle=False, verbose=0)
    expect(model.total, 3)


def _a_failed_step_changes_nothing() -> None:
    def fail(x: np.ndarray) -> np.ndarray:
        raise ZeroDivisionError

    failing = host_op_of(fail)
    norm = keras.layers.BatchNormalization()
    call = keras.layers.Lambda(lambda x: failing(norm(x, training=True)))
    model = keras.Sequential([keras.Input((1,)), norm, call])
    model.compile(jit_compile=failing.supports_jit and "auto")
    np.testing.assert_raises(ZeroDivisionError, model.predict_on_batch, np.ones((2, 1), "float32"))
    expect(norm.moving_variance, [1])


def _steps_train_through_the_host() -> None:
    """An engine that can't compile a host call must run the step as it is."""
    doubled = host_op_of(lambda x: 2 * x)
    doubled.backward(lambda dy: 3 * dy)

    class Descending(Model):
        def train_step(self, data: Any) -> Any:
            self.optimizer.apply(
                grad(lambda: doubled(self(data)), wrt=self)(), self.trainable_weights
            )
            return {}

    for kind in (keras.Model, Descending):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = kind(x := keras.Input((1,)), dense(x))
        model.compile(keras.optimizers.SGD(1.0), lambda _, y: doubled(y))
        ones = np.ones((1, 1), "float32")
        model.fit(*[ones] * (2 if kind is keras.Model else 1), verbose=0)
        expect(dense.kernel, [[-3]])


def _a_pullback_is_of_its_own_run() -> None:
    """An engine that runs the function again must not see new values, assign twice, or call the host."""
    weight, calls = keras.Variable(2.0, dtype="float32", trainable=False), []

    def counted(x: np.ndarray) -> np.ndarray:
        calls.append(x)
        return x

    def function(x: Any) -> Any:
        factor = plugin().read(weight) * counter(ops.ones((), "float32"))
        weight.assign_add(1.0)
        return factor * x

    counter = host_op_of(counted)
    _, pull = vjp(function, one_two())
    for _ in range(2):
        expect(pull(one_two())[0], [2, 4])
    expect(weight, 3)
    assert len(calls) == 1


def _a_look_at_a_value_loses_no_gradient() -> None:
    """Not even after an inner derivative has been over the same graph."""

    def function(x: Any) -> Any:
        cube = x * x * x
        slope = grad(lambda z: z * z * cube)(x)
        plugin().wait_for([slope])
        assert ops.sum(slope + cube) > 0
        return slope + cube

    expect(grad(function)(one_two()), [11, 76])  # 8x³ + 3x²


def _a_saved_value_has_no_cotangent() -> None:
    """Zeros in its place would meet the infinite slope of this root."""
    rooted = op_of(lambda x: save(x + 0, root=ops.sqrt(x - 1)), lambda dy, root: dy * root)
    expect(grad(rooted)(one_two()), [0, 1])


def _stopped_and_integer_results_keep_their_places() -> None:
    ranked = op_of(lambda x: (ops.argsort(x), x + 0), lambda dy: 3 * dy[1])

    def function(x: Any) -> Any:
        order, same = ranked(x)
        return ops.stop_gradient(x), ops.take(same, order)

    expect(vjp(function, one_two())[1]((10 * one_two(), one_two()))[0], [3, 6])


def _maps_keep_the_engine_s_own_rules() -> None:
    @ops.custom_gradient
    def tripled(x: Any) -> Any:
        return x + 0, lambda *args, upstream=None: 3 * (args[0] if upstream is None else upstream)

    expect(grad(vmap(tripled))(one_two()), [3, 3])


def _an_edit_in_place_is_counted() -> None:
    old = new = one_two()
    count, version = plugin().edits_of(old), getattr(old, "_version", None)
    new *= 3
    is_counted = (plugin().edits_of(old), getattr(old, "_version", None)) != (count, version)
    assert new is not old or is_counted


def _a_jacobian_keeps_a_kernel_s_channels_apart() -> None:
    x = ops.convert_to_tensor([[[1.0, 10.0], [2.0, 20.0]]], "float32")
    convolve = functools.partial(ops.depthwise_conv, x, data_format="channels_last")
    found = jacobian(convolve, mode="reverse")(ops.ones((1, 2, 1), "float32"))
    expect(ops.ravel(found), [1, 0, 0, 10, 2, 0, 0, 20])


def _pools_say_how_they_treat_ties() -> None:
    slope = grad(lambda x: ops.max_pool(x, 2, 2, data_format="channels_last"))(ops.ones((1, 2, 1)))
    expect(slope, [[[0.5], [0.5]]] if plugin().pools_share_ties else [[[1], [0]]])


def _dependence_is_never_made_up() -> None:
    def function(x: Any) -> list[Any]:
        assert not plugin().depends_on(one_two() * ops.stop_gradient(x), [x])
        return [x]

    plugin().vjp(function, [one_two()])


def _augmented_assignment_rebinds() -> None:
    with plugin().stepping("conformance"):
        old = new = plugin().immutable(one_two())
        new += 1
    expect(ops.stack([old, new]), [[1, 2], [2, 3]])


def _the_rule_replaces_the_slope() -> None:
    odd = op_of(lambda x: ops.round(x), lambda dy, x: dy * x)
    expect(grad(odd)(one_two()), [1, 2])
    expect(grad(plugin().compile(odd, "differentiable"))(one_two()), [1, 2])
    expect(plugin().compile(grad(odd))(one_two()), [1, 2])
    expect(jacobian(odd)(one_two()), [[1, 0], [0, 2]])
    expect(jacobian(odd)(ops.ones(10)), np.eye(10))  # So many passes are sized before they run.


def _pullbacks_repeat_and_skip() -> None:
    _, pull = vjp(lambda x, unused: (x * x, ops.sqrt(x - 1), ops.argmax(x)), one_two(), one_two())
    for _ in range(2):
        expect(ops.stack(pull((one_two(), None, None))), [[2, 8], [0, 0]])


def _second_derivatives_follow_the_contract() -> None:
    through_saved = op_of(lambda x: save(x, cube=x * x * x), lambda dy, cube: dy * cube)
    expect(grad(grad(through_saved))(one_two()), [3, 12])
    through_output = op_of(lambda x: x + 0, lambda dy, output: dy * output * output)
    expect(grad(grad(through_output))(one_two()), [2, 16])


def _forward_mode_is_refused() -> None:
    identity = op_of(lambda x: x + 0, lambda dy: 3 * dy)
    np.testing.assert_raises_regex(
        Exception, "conformance", ops.jvp, identity, (one_two(),), (one_two(),)
    )


def _forward_mode_follows_the_rules() -> None:
    if program := plugin().record(
        lambda xs, ws: [xs[0] * ws[0], xs[0] * xs[0]], [one_two()], [one_two()]
    ):
        assert program.nonlinearity("x", is_transposed=True)
        assert not program._replace(outputs=program.outputs[:1]).nonlinearity("x", True)
    tripled = op_of(lambda x: x + 0, lambda dy: 3 * dy)
    declaration_of(tripled).linearity = None if program else Linearity.LINEAR
    expect(jvp(tripled, (one_two(),), (one_two(),))[1], [3, 6])
    tripled.jvp(lambda dx: 5 * dx)
    expect(plugin().compile(lambda x: jvp(tripled, (x,), (x,))[1])(one_two()), [5, 10])


def _maps_keep_the_rules() -> None:
    product = op_of(lambda x, w: x + w, lambda dy, x, w: (dy * w, dy * x))
    gradients = grad(vmap(product, (0, None)), (0, 1))
    for function in (gradients, plugin().compile(gradients)):
        dx, dw = function(one_two(), one_two()[1])
        expect(ops.append(dx, dw), [2, 2, 3])
    expect(plugin().vmap(lambda a, b: [a * b], [ops.tile(one_two(), 3)] * 2, 4)[0], [1, 4] * 3)


def _complex_gradients_point_uphill() -> None:
    turn = op_of(lambda z: z * 1j, lambda dy: dy * -2j)
    slope = grad(lambda z: ops.real(turn(z)) + ops.abs(z) ** 2)
    if plugin().differentiates_complex:
        expect(ops.view_as_real(slope(1 + 2j)), [2, 2])
    else:
        np.testing.assert_raises(TypeError, slope, 1 + 2j)


CHECKS = [
    _a_checkpoint_keeps_the_gradient_of_a_closure,
    _an_own_step_keeps_its_updates,
    _a_failed_step_changes_nothing,
    _steps_train_through_the_host,
    _a_pullback_is_of_its_own_run,
    _a_look_at_a_value_loses_no_gradient,
    _a_saved_value_has_no_cotangent,
    _stopped_and_integer_results_keep_their_places,
    _maps_keep_the_engine_s_own_rules,
    _an_edit_in_place_is_counted,
    _a_jacobian_keeps_a_kernel_s_channels_apart,
    _pools_say_how_they_treat_ties,
    _dependence_is_never_made_up,
    _augmented_assignment_rebinds,
    _the_rule_replaces_the_slope,
    _pullbacks_repeat_and_skip,
    _second_derivatives_follow_the_contract,
    _forward_mode_is_refused,
    _forward_mode_follows_the_rules,
    _maps_keep_the_rules,
    _complex_gradients_point_uphill,
]
