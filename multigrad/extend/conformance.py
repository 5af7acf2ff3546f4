"""What a plugin must pass. Call `check_plugin()` with its backend active."""

import threading
import types
import typing
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.errors import Refusal
from multigrad.base.versions import keeps_64_bits
from multigrad.core.declaration import Declaration, Linearity, save
from multigrad.core.op import Op, declaration_of
from multigrad.engine.guests import ForeignFunction
from multigrad.engine.plugin import Use, plugin
from multigrad.engine.rule import ResultSpec
from multigrad.host.declaration import HostDeclaration
from multigrad.stock.repairs import REPAIRS
from multigrad.training.model import Model
from multigrad.transforms.compiling import jit
from multigrad.transforms.forward import jvp
from multigrad.transforms.gradients import grad, vjp
from multigrad.transforms.jacobians import jacobian
from multigrad.transforms.loops import scan
from multigrad.transforms.mapping import vmap
from multigrad.variables.functional import functional
from multigrad.views.rewriting import rewrite

__all__ = ["check_plugin"]


def check_plugin(*, forward_only: bool = False) -> list[str]:
    """Runs the checks and returns their names, or raises an `AssertionError` listing the failures.

    A `forward_only` plugin must refuse gradients with a `NotImplementedError`.
    """
    checks = _FORWARD + ([_gradients_are_refused] if forward_only else _BACKWARD)
    failures = []
    for check in checks:
        try:
            check()
        except Exception as error:
            failures.append(f"{check.__name__.strip('_')}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"{type(plugin()).__name__} does not conform:", *failures]))
    return [check.__name__.strip("_") for check in checks]


def _op(forward: Callable[..., Any], backward: Callable[..., Any]) -> Op[...]:
    made: Op[...] = Op(Declaration(forward, "conformance"), {})
    made.backward(backward)
    return made


def _expect(found: Any, wanted: Any) -> None:
    np.testing.assert_allclose(
        ops.convert_to_numpy(found), np.float32(wanted), 1e-6, 1e-6, strict=True
    )


def _x() -> Any:
    return ops.convert_to_tensor([1.0, 2.0], "float32")


def _results_keep_their_order() -> None:
    pair = _op(lambda x, w: save((x * w, x), z=x + 1), lambda dy, z: (z, None))
    for function in (pair, plugin().compile(pair, "differentiable")):
        _expect(ops.stack(function(_x(), _x() + 2)), [[3, 8], [1, 2]])


def _variables_are_inputs() -> None:
    _expect(
        _op(lambda x: 2 * x, lambda dy: dy)(keras.Variable([1.0, 2.0], dtype="float32")), [2, 4]
    )


def _host_calls_get_real_arrays_once() -> None:
    calls = []

    def function(arrays: Any, compiled: bool) -> list[np.ndarray]:
        calls.append(arrays[0].tolist())
        return [arrays[0] * 3]

    def call(x: Any) -> Any:
        return plugin().host_call("conformance", function, [x], [ResultSpec((2,), "float32")])[0]

    keras.layers.Lambda(call)(keras.Input(batch_shape=(2,), dtype="float32"))
    _expect(plugin().compile(call)(_x()), [3, 6])
    _expect(np.array(calls, "float32"), [[1, 2]])


def _a_check_raises_only_on_a_failure() -> None:
    def check(failure: Any) -> Any:
        return plugin().check(failure, ["the first cause", "the second cause"])

    for run in (check, plugin().compile(check)):
        assert int(run(ops.zeros((), "int32"))) == 0
        with np.testing.assert_raises_regex(Exception, "the second cause"):
            plugin().wait_for([run(ops.full((), 2, "int32"))])


def _a_read_is_a_snapshot() -> None:
    variable = keras.Variable([1.0, 2.0], dtype="float32", trainable=False)
    old = plugin().read(variable)
    plugin().assign([variable], [old + 1], as_constants=True)
    _expect(old, [1, 2])
    plugin().assign([variable], [plugin().read(variable) * 2])
    _expect(variable, [4, 6])
    _expect(plugin().read_again([variable], [old])[0], [4, 6])
    seen = plugin().as_value(variable.value)
    plugin().copy_on_write([variable])
    variable.assign([0, 0])
    _expect(seen, [4, 6])


def _values_become_tensors() -> None:
    engine = plugin()
    assert not engine.tensor_type or isinstance(_x(), engine.tensor_type)
    _expect(engine.as_tensor(keras.Variable([1.0, 2.0], dtype="float32")), [1, 2])
    _expect(engine.compile(ops.square)(engine.as_tensor(np.array([1, 2], "float32"))), [1, 4])


def _values_on_the_host_are_the_real_ones() -> None:
    seen = []

    def look(x: Any) -> Any:
        seen.append(plugin().on_host(x))
        return x

    plugin().compile(look)(_x())
    for values in (plugin().on_host(_x()), *seen):
        assert values is None or values.tolist() == [1, 2]


def _needless_repairs_are_rows_of_the_table() -> None:
    unknown = set(plugin().needless_repairs) - {hook.name for hook in REPAIRS}
    assert not unknown, f"There are no such repairs: {unknown}."


def _split_undoes_join() -> None:
    vector = plugin().join([ops.reshape(_x(), (2, 1)), _x()[1]])
    _expect(vector, [1, 2, 2])
    matrix, scalar = plugin().split(vector, [(2, 1), ()])
    _expect(matrix, [[1], [2]])
    _expect(scalar, 2)


def _augmented_assignment_rebinds() -> None:
    with plugin().stepping("conformance"):
        old = new = plugin().immutable(_x())
        new += 1
    _expect(ops.stack([old, new]), [[1, 2], [2, 3]])


def _wrappers_run_their_function() -> None:
    engine = plugin()
    _expect(engine.run_as_written(lambda c, xs: c[0] * xs[0], ([3], [_x()]), "conformance"), [3, 6])
    _expect(engine.run_as_written(ops.multiply, (_x(), 2.0)), [2, 4])
    _expect(engine.compile(ops.square, "eager")(_x()), [1, 4])
    seen: list[Any] = []
    engine.compile(lambda: seen.append(tuple(ops.square(_x()).shape)), "shapes")()
    assert seen == [(2,)]
    with engine.stepping("conformance", lock := threading.Lock()):
        assert lock.locked()


def _a_scan_carries_and_stacks() -> None:
    def scanned(x: Any) -> Any:
        return plugin().scan(lambda total, xs: ([total[0] + xs[0]], [2 * total[0]]), [x[0]], [x])

    (total,), (doubled,) = plugin().compile(scanned)(_x())
    _expect(ops.append(doubled, total), [2, 4, 4])


def _a_while_loop_stops_at_its_flag_or_its_limit() -> None:
    def doubled(x: Any, limit: int) -> Any:
        first = [ops.convert_to_tensor(True), x]
        return plugin().while_loop(lambda old: [old[1][0] < 4, 2 * old[1]], first, limit)[1]

    _expect(plugin().compile(lambda x: doubled(x, 9))(_x()), [8, 16])
    _expect(plugin().compile(lambda x: doubled(x, 2))(_x()), [4, 8])


def _a_compiled_function_assigns_once_in_each_call() -> None:
    total = keras.Variable(np.zeros(2, "float32"))
    add = jit(lambda x: scan(lambda _, y: (None, total.assign_add(y * x)), None, x)[1])
    add(_x())
    _expect(add(_x()), [[4, 8], [6, 12]])
    plugin().wait_for([total.value])
    _expect(total, [6, 12])


def _a_checkpoint_keeps_the_gradient_of_a_closure() -> None:
    def cubed(x: Any) -> Any:
        return plugin().checkpoint(lambda given: [given[0] * x * x], [x])[0]

    _expect(plugin().compile(grad(cubed))(_x()), [3, 12])


def _a_fold_visits_each_column_in_order() -> None:
    def body(start: Any, columns: Any, carry: Any) -> Any:
        return 2 * carry + ops.sum(columns), columns + ops.cast(start, "float32")

    def folded(x: Any) -> Any:
        return plugin().fold_columns(body, x[0, 0], x, 2)

    carry, joined = plugin().compile(folded)(ops.ones((1, 5), "float32"))
    _expect(ops.append(joined, carry), [1, 1, 3, 3, 5, 21])


def _elementwise_code_keeps_its_values() -> None:
    def scaled(x: Any) -> Any:
        return plugin().compile(lambda vector, by: [vector * by], "elementwise")(x, x[1])

    _expect(plugin().compile(scaled)(_x())[0], [2, 4])


def _values_are_real_outside_traces() -> None:
    def call(x: Any) -> Any:
        with plugin().setting("outside traces"):
            _expect(_x() + 1, [2, 3])
        return x

    keras.layers.Lambda(call)(keras.Input(batch_shape=(2,), dtype="float32"))


def _sizes_are_checked() -> None:
    ensure_shapes = plugin().ensure_shapes
    _expect(ensure_shapes([_x()], [(2,)], "conformance")[0], [1, 2])
    np.testing.assert_raises_regex(Exception, "too long", ensure_shapes, [_x()], [(1,)], "too long")


def _plain_code_is_refused_nothing() -> None:
    engine, seed = plugin(), keras.random.SeedGenerator(0).state
    assert engine.frozen_file() is None
    assert not any(engine.repeats(use, [seed], [seed.value]) for use in typing.get_args(Use))
    assert StopIteration in engine.end_of_data and not issubclass(ValueError, engine.end_of_data)


def _float64_is_kept_or_refused() -> None:
    engine, before = plugin(), keeps_64_bits()
    try:
        with engine.setting("float64"):
            assert ops.dtype(ops.convert_to_tensor(np.ones(1), "float64") + 1) == "float64"
        with engine.setting("float64 by default"):
            tenth = ops.multiply(ops.convert_to_tensor(np.ones(())), 0.1)
            assert ops.convert_to_numpy(tenth).item() == 0.1
    except Refusal as refusal:
        assert refusal.code == "precision" and "float64" in str(refusal)
    assert keeps_64_bits() == before


def _settings_hold_in_their_block() -> None:
    engine = plugin()
    with (
        engine.setting("full precision"),
        engine.setting("repeatable"),
        engine.setting("own dtypes"),
        engine.setting("reused loops"),
    ):
        matrix = ops.eye(64, dtype="float32") * (1 + 2.0**-16)  # TF32 would round that to 1.
        _expect(ops.matmul(matrix, matrix)[0, 0], 1 + 2.0**-15)


def _one_replica_changes_nothing() -> None:
    replicas, applied = plugin().replicas, []
    assert replicas.devices() and all(isinstance(name, str) for name in replicas.devices())
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with replicas.of_model(model):
        replicas.start_equal(model)
        _expect(replicas.spread(lambda rows: replicas.sum([ops.sum(rows)]), _x())[0], 3)
    with replicas.alone():
        assert replicas.position() == (0, 1) and not replicas.splits_batch()
        replicas.require_same([_x()], "conformance")
        _expect(replicas.checked_same([_x()], "conformance")[0], [1, 2])
        replicas.update(
            lambda gradients, loss: applied.extend([*gradients, loss]), [_x()], 2 * _x()
        )
    _expect(ops.stack(applied), [[1, 2], [2, 4]])


def _a_failed_step_changes_nothing() -> None:
    def fail(x: np.ndarray) -> np.ndarray:
        raise ZeroDivisionError

    failing: Op[...] = Op(
        HostDeclaration(fail, "conformance", "()->()", None, None, True, 1, 0), {}
    )
    norm = keras.layers.BatchNormalization()
    call = keras.layers.Lambda(lambda x: failing(norm(x, training=True)))
    model = keras.Sequential([keras.Input((1,)), norm, call])
    model.compile(jit_compile=failing.supports_jit and "auto")
    np.testing.assert_raises(ZeroDivisionError, model.predict_on_batch, np.ones((2, 1), "float32"))
    _expect(norm.moving_variance, [1])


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
    _expect(model.total, 3)


def _dependence_is_never_made_up() -> None:
    def function(x: Any) -> list[Any]:
        assert not plugin().depends_on(_x() * ops.stop_gradient(x), [x])
        return [x]

    plugin().vjp(function, [_x()])


def _compiled_code_sees_a_scope_s_values() -> None:
    weight = keras.Variable(1.0, dtype="float32")
    scaled = plugin().compile(lambda x: weight.value * x)
    scaled(_x())
    _expect(functional(scaled, [weight])([_x()[1]], _x()).result, [2, 4])


def _compiled_code_follows_a_view() -> None:
    compiled = plugin().compile(lambda x: ops.relu(x))
    _expect(compiled(-_x()), [0, 0])
    layer = keras.layers.Activation(compiled)
    for function, wanted in ((ops.abs, [1, 2]), (ops.square, [1, 4])):
        _expect(rewrite(layer, activations={"relu": function})(-_x()), wanted)
    _expect(compiled(-_x()), [0, 0])


def _gradients_are_refused() -> None:
    np.testing.assert_raises(NotImplementedError, grad(ops.square), _x())


def _the_rule_replaces_the_slope() -> None:
    odd = _op(lambda x: ops.round(x), lambda dy, x: dy * x)
    _expect(grad(odd)(_x()), [1, 2])
    _expect(grad(plugin().compile(odd, "differentiable"))(_x()), [1, 2])
    _expect(plugin().compile(grad(odd))(_x()), [1, 2])
    _expect(jacobian(odd)(_x()), [[1, 0], [0, 2]])
    _expect(jacobian(odd)(ops.ones(10)), np.eye(10))  # So many passes are sized before they run.


def _pullbacks_repeat_and_skip() -> None:
    _, pull = vjp(lambda x, unused: (x * x, ops.sqrt(x - 1), ops.argmax(x)), _x(), _x())
    for _ in range(2):
        _expect(ops.stack(pull((_x(), None, None))), [[2, 8], [0, 0]])


def _second_derivatives_follow_the_contract() -> None:
    through_saved = _op(lambda x: save(x, cube=x * x * x), lambda dy, cube: dy * cube)
    _expect(grad(grad(through_saved))(_x()), [3, 12])
    through_output = _op(lambda x: x + 0, lambda dy, output: dy * output * output)
    _expect(grad(grad(through_output))(_x()), [2, 16])


def _forward_mode_is_refused() -> None:
    identity = _op(lambda x: x + 0, lambda dy: 3 * dy)
    np.testing.assert_raises_regex(Exception, "conformance", ops.jvp, identity, (_x(),), (_x(),))


def _forward_mode_follows_the_rules() -> None:
    if program := plugin().record(lambda xs, ws: [xs[0] * ws[0], xs[0] * xs[0]], [_x()], [_x()]):
        assert program.nonlinearity("x", is_transposed=True)
        assert not program._replace(outputs=program.outputs[:1]).nonlinearity("x", True)
    tripled = _op(lambda x: x + 0, lambda dy: 3 * dy)
    declaration_of(tripled).linearity = None if program else Linearity.LINEAR
    _expect(jvp(tripled, (_x(),), (_x(),))[1], [3, 6])
    tripled.jvp(lambda dx: 5 * dx)
    _expect(plugin().compile(lambda x: jvp(tripled, (x,), (x,))[1])(_x()), [5, 10])


def _maps_keep_the_rules() -> None:
    product = _op(lambda x, w: x + w, lambda dy, x, w: (dy * w, dy * x))
    gradients = grad(vmap(product, (0, None)), (0, 1))
    for function in (gradients, plugin().compile(gradients)):
        dx, dw = function(_x(), _x()[1])
        _expect(ops.append(dx, dw), [2, 2, 3])
    _expect(plugin().vmap(lambda a, b: [a * b], [ops.tile(_x(), 3)] * 2, 4)[0], [1, 4] * 3)


def _complex_gradients_point_uphill() -> None:
    turn = _op(lambda z: z * 1j, lambda dy: dy * -2j)
    slope = grad(lambda z: ops.real(turn(z)) + ops.abs(z) ** 2)
    if plugin().differentiates_complex:
        _expect(ops.view_as_real(slope(1 + 2j)), [2, 2])
    else:
        np.testing.assert_raises(TypeError, slope, 1 + 2j)


def _an_unknown_guest_runs_or_is_left_to_the_host() -> None:
    engine = plugin()
    guest: Any = types.SimpleNamespace(
        name="conformance", alignment=1, from_host=ops.convert_to_numpy, has_device=lambda *_: False
    )
    foreign, specs = (
        ForeignFunction("conformance", guest, lambda x: [x * 2]),
        [ResultSpec((2,), "float32")],
    )
    for results in (
        engine.foreign_call(foreign, [_x()], specs),
        engine.shared_call("conformance", guest, lambda xs, lend: [lend(xs[0]) * 2], [_x()], specs),
    ):
        if results is not None:
            _expect(results[0], [2, 4])
    _expect(engine.on_device([_x(), "text"])[0], [1, 2])
    assert engine.compiles_calls_to("conformance") == engine.compiles_calls_to("python")


_FORWARD = [
    _results_keep_their_order,
    _variables_are_inputs,
    _host_calls_get_real_arrays_once,
    _a_check_raises_only_on_a_failure,
    _a_read_is_a_snapshot,
    _a_scan_carries_and_stacks,
    _a_while_loop_stops_at_its_flag_or_its_limit,
    _a_compiled_function_assigns_once_in_each_call,
    _a_fold_visits_each_column_in_order,
    _elementwise_code_keeps_its_values,
    _an_unknown_guest_runs_or_is_left_to_the_host,
    _values_become_tensors,
    _values_on_the_host_are_the_real_ones,
    _needless_repairs_are_rows_of_the_table,
    _split_undoes_join,
    _wrappers_run_their_function,
    _values_are_real_outside_traces,
    _compiled_code_sees_a_scope_s_values,
    _compiled_code_follows_a_view,
    _sizes_are_checked,
    _plain_code_is_refused_nothing,
    _float64_is_kept_or_refused,
    _settings_hold_in_their_block,
    _one_replica_changes_nothing,
]
_BACKWARD = [
    _a_checkpoint_keeps_the_gradient_of_a_closure,
    _an_own_step_keeps_its_updates,
    _a_failed_step_changes_nothing,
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
