"""The checks that need no gradient."""

import threading
import types
import typing
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base.errors import Refusal
from multigrad.base.versions import keeps_64_bits
from multigrad.core.declaration import save
from multigrad.engine.guests import ForeignFunction
from multigrad.engine.plugin import Use, plugin
from multigrad.engine.rule import ResultSpec
from multigrad.extend.conformance.samples import expect, one_two, op_of
from multigrad.stock.repairs import REPAIRS
from multigrad.transforms.compiling import jit
from multigrad.transforms.loops import scan
from multigrad.variables.functional import functional
from multigrad.views.rewriting import rewrite


def _results_keep_their_order() -> None:
    pair = op_of(lambda x, w: save((x * w, x), z=x + 1), lambda dy, z: (z, None))
    for function in (pair, plugin().compile(pair, "differentiable")):
        expect(ops.stack(function(one_two(), one_two() + 2)), [[3, 8], [1, 2]])


def _variables_are_inputs() -> None:
    expect(
        op_of(lambda x: 2 * x, lambda dy: dy)(keras.Variable([1.0, 2.0], dtype="float32")), [2, 4]
    )


def _host_calls_get_real_arrays_once() -> None:
    calls = []

    def function(arrays: Any, compiled: bool) -> list[np.ndarray]:
        calls.append(arrays[0].tolist())
        return [arrays[0] * 3]

    def call(x: Any) -> Any:
        return plugin().host_call("conformance", function, [x], [ResultSpec((2,), "float32")])[0]

    keras.layers.Lambda(call)(keras.Input(batch_shape=(2,), dtype="float32"))
    expect(plugin().compile(call)(one_two()), [3, 6])
    expect(np.array(calls, "float32"), [[1, 2]])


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
    expect(old, [1, 2])
    plugin().assign([variable], [plugin().read(variable) * 2])
    expect(variable, [4, 6])
    expect(plugin().read_again([variable], [old])[0], [4, 6])
    seen = plugin().as_value(variable.value)
    plugin().copy_on_write([variable])
    variable.assign([0, 0])
    expect(seen, [4, 6])


def _a_scan_carries_and_stacks() -> None:
    def scanned(x: Any) -> Any:
        return plugin().scan(lambda total, xs: ([total[0] + xs[0]], [2 * total[0]]), [x[0]], [x])

    (total,), (doubled,) = plugin().compile(scanned)(one_two())
    expect(ops.append(doubled, total), [2, 4, 4])


def _a_while_loop_stops_at_its_flag_or_its_limit() -> None:
    def doubled(x: Any, limit: int) -> Any:
        first = [ops.convert_to_tensor(True), x]
        return plugin().while_loop(lambda old: [old[1][0] < 4, 2 * old[1]], first, limit)[1]

    expect(plugin().compile(lambda x: doubled(x, 9))(one_two()), [8, 16])
    expect(plugin().compile(lambda x: doubled(x, 2))(one_two()), [4, 8])


def _a_compiled_function_assigns_once_in_each_call() -> None:
    total = keras.Variable(np.zeros(2, "float32"))
    add = jit(lambda x: scan(lambda _, y: (None, total.assign_add(y * x)), None, x)[1])
    add(one_two())
    expect(add(one_two()), [[4, 8], [6, 12]])
    plugin().wait_for([total.value])
    expect(total, [6, 12])


def _a_fold_visits_each_column_in_order() -> None:
    def body(start: Any, columns: Any, carry: Any) -> Any:
        return 2 * carry + ops.sum(columns), columns + ops.cast(start, "float32")

    def folded(x: Any) -> Any:
        return plugin().fold_columns(body, x[0, 0], x, 2)

    carry, joined = plugin().compile(folded)(ops.ones((1, 5), "float32"))
    expect(ops.append(joined, carry), [1, 1, 3, 3, 5, 21])


def _elementwise_code_keeps_its_values() -> None:
    def scaled(x: Any) -> Any:
        return plugin().compile(lambda vector, by: [vector * by], "elementwise")(x, x[1])

    expect(plugin().compile(scaled)(one_two())[0], [2, 4])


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
        engine.foreign_call(foreign, [one_two()], specs),
        engine.shared_call(
            "conformance", guest, lambda xs, lend: [lend(xs[0]) * 2], [one_two()], specs
        ),
    ):
        if results is not None:
            expect(results[0], [2, 4])
    expect(engine.on_device([one_two(), "text"])[0], [1, 2])
    assert engine.compiles_calls_to("conformance") == engine.compiles_calls_to("python")


def _values_become_tensors() -> None:
    engine = plugin()
    assert not engine.tensor_type or isinstance(one_two(), engine.tensor_type)
    expect(engine.as_tensor(keras.Variable([1.0, 2.0], dtype="float32")), [1, 2])
    expect(engine.compile(ops.square)(engine.as_tensor(np.array([1, 2], "float32"))), [1, 4])


def _values_on_the_host_are_the_real_ones() -> None:
    seen = []

    def look(x: Any) -> Any:
        seen.append(plugin().on_host(x))
        return x

    plugin().compile(look)(one_two())
    for values in (plugin().on_host(one_two()), *seen):
        assert values is None or values.tolist() == [1, 2]


def _needless_repairs_are_rows_of_the_table() -> None:
    unknown = set(plugin().needless_repairs) - {hook.name for hook in REPAIRS}
    assert not unknown, f"There are no such repairs: {unknown}."


def _split_undoes_join() -> None:
    vector = plugin().join([ops.reshape(one_two(), (2, 1)), one_two()[1]])
    expect(vector, [1, 2, 2])
    matrix, scalar = plugin().split(vector, [(2, 1), ()])
    expect(matrix, [[1], [2]])
    expect(scalar, 2)


def _wrappers_run_their_function() -> None:
    engine = plugin()
    expect(
        engine.run_as_written(lambda c, xs: c[0] * xs[0], ([3], [one_two()]), "conformance"), [3, 6]
    )
    expect(engine.run_as_written(ops.multiply, (one_two(), 2.0)), [2, 4])
    expect(engine.compile(ops.square, "eager")(one_two()), [1, 4])
    seen: list[Any] = []
    engine.compile(lambda: seen.append(tuple(ops.square(one_two()).shape)), "shapes")()
    assert seen == [(2,)]
    with engine.stepping("conformance", lock := threading.Lock()):
        assert lock.locked()


def _values_are_real_outside_traces() -> None:
    def call(x: Any) -> Any:
        with plugin().setting("outside traces"):
            expect(one_two() + 1, [2, 3])
        return x

    keras.layers.Lambda(call)(keras.Input(batch_shape=(2,), dtype="float32"))


def _compiled_code_sees_a_scope_s_values() -> None:
    weight = keras.Variable(1.0, dtype="float32")
    scaled = plugin().compile(lambda x: weight.value * x)
    scaled(one_two())
    expect(functional(scaled, [weight])([one_two()[1]], one_two()).result, [2, 4])


def _compiled_code_follows_a_view() -> None:
    compiled = plugin().compile(lambda x: ops.relu(x))
    expect(compiled(-one_two()), [0, 0])
    layer = keras.layers.Activation(compiled)
    for function, wanted in ((ops.abs, [1, 2]), (ops.square, [1, 4])):
        expect(rewrite(layer, activations={"relu": function})(-one_two()), wanted)
    expect(compiled(-one_two()), [0, 0])


def _compiled_code_may_close_over_its_argument() -> None:
    x = one_two()
    expect(plugin().compile(lambda y: x * y)(x), [1, 4])


def _sizes_are_checked() -> None:
    ensure_shapes = plugin().ensure_shapes
    expect(ensure_shapes([one_two()], [(2,)], "conformance")[0], [1, 2])
    np.testing.assert_raises_regex(
        Exception, "too long", ensure_shapes, [one_two()], [(1,)], "too long"
    )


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
        expect(ops.matmul(matrix, matrix)[0, 0], 1 + 2.0**-15)


def _one_replica_changes_nothing() -> None:
    replicas, applied = plugin().replicas, []
    assert replicas.devices() and all(isinstance(name, str) for name in replicas.devices())
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with replicas.of_model(model):
        replicas.start_equal(model)
        expect(replicas.spread(lambda rows: replicas.sum([ops.sum(rows)]), one_two())[0], 3)
    with replicas.alone():
        assert replicas.position() == (0, 1) and not replicas.splits_batch()
        replicas.require_same([one_two()], "conformance")
        expect(replicas.checked_same([one_two()], "conformance")[0], [1, 2])
        replicas.update(
            lambda gradients, loss: applied.extend([*gradients, loss]), [one_two()], 2 * one_two()
        )
    expect(ops.stack(applied), [[1, 2], [2, 4]])


CHECKS = [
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
    _compiled_code_may_close_over_its_argument,
    _sizes_are_checked,
    _plain_code_is_refused_nothing,
    _float64_is_kept_or_refused,
    _settings_hold_in_their_block,
    _one_replica_changes_nothing,
]
