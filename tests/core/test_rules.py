import collections

import multigrad as mg
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from keras import ops
from sample_ops import declare, product, rounded, softplus, tripled_slope
from support import close, compiled, native_grad, numpy, tensor


def test_variable_as_an_input():
    w = keras.Variable(4.0)
    y, (dx, dw) = mg.value_and_grad(product, (0, 1))(tensor([1, 2]), w)
    close(y, [4, 8])
    close(dx, [4, 4])
    close(dw, 3)
    close(product(w=w, x=tensor([1, 2])), [4, 8])


@pytest.mark.slow
def test_rule_replaces_the_true_slope(run):
    x = tensor([0.4, 1.6, -2.7])
    close(run(rounded)(x), [0, 2, -3])
    close(native_grad(run(lambda x: rounded(x) * tensor([1, 2, 3])), x), [1, 2, 3])


def test_static_options_in_one_compiled_function():
    power = declare(
        lambda x, *, mode: x * x if mode == "square" else x * x * x,
        lambda dy, x, mode: dy * (2 * x if mode == "square" else 3 * x * x),
    )
    both = compiled(lambda x: (power(x, mode="square"), power(x, mode="cube")), fullgraph=True)
    x = tensor([-1, 2])
    close(ops.stack(both(x)), [[1, 4], [-1, 8]])
    close(native_grad(lambda x: both(x)[0], x), [-2, 4])
    close(native_grad(lambda x: both(x)[1], x), [3, 12])


def test_several_outputs(run):
    pair = declare(
        lambda a, b: (a * b, a + b), lambda dy, a, b: (dy[0] * b + dy[1], dy[0] * a + dy[1])
    )

    def gradients(a, b):
        both = mg.grad(lambda a, b: 3 * pair(a, b)[0] + pair(a, b)[1], (0, 1))(a, b)
        return ops.stack([*both, *mg.grad(lambda a, b: pair(a, b)[0], (0, 1))(a, b)])

    close(run(gradients)(tensor(2), tensor(5)), [16, 7, 5, 2])


def test_integer_outputs_and_inputs_get_no_gradient(run):
    def backward(dy, index):
        assert ops.dtype(dy["index"]) == "int32"
        return dy["value"] * ops.cast(index, "float32"), "ignored"

    tagged = declare(lambda x, index: {"value": x, "index": index + 1, "none": None}, backward)
    index = tensor([2, 5], "int32")
    close(run(mg.grad(lambda x: tagged(x, index)["value"]))(tensor([1, 1])), [2, 5])
    assert tagged(tensor([1, 1]), index)["none"] is None


def test_repeated_tensors_keep_their_own_gradients(run):
    twice = declare(
        lambda a, b: mg.save((a, a), kept=a), lambda dy, kept: (2 * dy[0] + 5 * dy[1], kept)
    )
    close(native_grad(run(lambda x: twice(x, x)[0] + 10 * twice(x, x)[1]), tensor(1)), 54)


def test_none_is_zero_and_an_absent_input():
    affine = declare(lambda x, w, b=None: x * w, lambda dy, b: (None, dy if b is None else 0, None))
    dx, dw = mg.grad(affine, (0, 1))(tensor([1, 2]), tensor(3))
    close(dx, [0, 0])
    close(dw, 2)


def test_sparse_cotangents_arrive_dense(run):
    doubled = declare(lambda x: x, lambda dy: ops.flip(dy, 0) * 2)
    taken = run(mg.grad(lambda x: ops.take(doubled(x), tensor([0, 0, 1], "int32"), axis=0)))
    close(taken(tensor([1, 2, 3])), [0, 2, 4])


@pytest.mark.slow
def test_needs_holds_the_wanted_inputs(run):
    seen = []

    def backward(dy, needs):
        seen.append(needs)
        return dy if "a" in needs else None, dy if "b" in needs else None, None

    total = declare(lambda a, b, n: a + b, backward)
    close(native_grad(run(lambda b: total(tensor(1), b, 3)), tensor(2)), 1)
    assert "b" in seen[-1] and "n" not in seen[-1]


def test_own_names_win_over_builtin_ones():
    shadow = declare(
        lambda output, *, needs=4.0: mg.save(output * 0, size=(1, "a")),
        lambda dy, needs, size, output: dy * output * needs * size[0],
    )
    close(mg.grad(shadow)(tensor(3)), 12)


def test_numbers_and_arrays_take_the_dtype_of_the_tensors():
    dtypes = []
    spy = declare(lambda a, b, c, d: dtypes.extend(map(ops.dtype, (a, b, c, d))) or a)
    spy(tensor(1, "float16"), 0.5, np.ones(2), 3)
    assert dtypes == ["float16", "float16", "float16", "int32"]
    assert ops.dtype(rounded(0.5)) == "float32"


@pytest.mark.slow
def test_float64(float64, run):
    dot = declare(lambda a, b: ops.sum(a * b), lambda dy, a, b: (dy * b, dy * a))
    a, b = tensor([1, 1], "float64"), np.array([1, 2.0**-40])
    assert numpy(run(lambda a: dot(a, b))(a)) - 1 == 2.0**-40
    assert numpy(mg.grad(product)(a, 1 + 2.0**-40))[0] - 1 == 2.0**-40


@pytest.mark.slow
def test_second_order(run):
    cube = declare(lambda x: x * x * x, lambda dy, x: 3 * dy * x * x)
    orders = run(lambda x: ops.stack([cube(x), mg.grad(cube)(x), mg.grad(mg.grad(cube))(x)]))
    close(orders(tensor(1.5)), [3.375, 6.75, 9])


@pytest.mark.slow
def test_higher_orders_through_a_saved_value(run):
    first = mg.grad(softplus)
    second = mg.grad(first)
    orders = run(lambda x: ops.stack([softplus(x), first(x), second(x), mg.grad(second)(x)]))
    close(orders(tensor(0)), [np.log(2), 0.5, 0.25, 0])
    s = 1 / (1 + np.exp(-1.0))
    close(orders(tensor(1))[1:], [s, s * (1 - s), s * (1 - s) * (1 - 2 * s)])


def test_second_order_through_the_output_uses_the_rule(run):
    # The rule says y' = y², so y'' = 2y·y' = 2y³, although the forward is the identity.
    odd = declare(lambda x: x + 0, lambda dy, output: dy * output * output)
    close(run(mg.grad(mg.grad(odd)))(tensor(2)), 16)
    # With y' = 3, (y²)'' = 2y'² = 18.
    close(run(mg.grad(mg.grad(lambda x: ops.square(tripled_slope(x)))))(tensor(2)), 18)


def test_in_a_conditional(run):
    def branch(x):
        return ops.cond(x > 0, lambda: product(x, tensor(3)), lambda: x)

    close(run(mg.grad(branch))(tensor(2)), 3)
    close(run(mg.grad(branch))(tensor(-2)), 1)


def test_in_scan(run):
    def scanned(x):
        return ops.scan(lambda total, row: (tripled_slope(total) + row,) * 2, x, ops.ones((2,)))[0]

    close(run(mg.grad(scanned))(tensor(1)), 9)


@pytest.mark.slow
def test_second_order_in_loops_and_branches(run):
    def twice(x):
        looped = ops.fori_loop(0, 2, lambda _, y: product(y, x), x)
        return ops.cond(x > 0, lambda: softplus(looped), lambda: x)

    s = 1 / (1 + np.exp(-1.0))  # softplus(x³) at 1.
    close(run(mg.grad(twice))(tensor(1)), 3 * s)
    close(run(mg.grad(mg.grad(twice)))(tensor(1)), 6 * s + 9 * s * (1 - s))


def test_under_remat(run):
    close(native_grad(run(lambda x: keras.remat(tripled_slope)(x * x)), tensor([1, 2])), [6, 12])


def test_ops_inside_ops(run):
    outer = declare(lambda x: rounded(x) * 2, lambda dy, x: mg.vjp(tripled_slope, x)[1](dy)[0])
    close(native_grad(run(outer), tensor([0.4, 1.6])), [3, 3])


def test_python_control_flow_works_eagerly():
    branchy = declare(lambda x: x if float(x) > 0 else -x, lambda dy, x: dy * (5 if x > 0 else 7))
    close(mg.grad(branchy)(tensor(-1)), 7)


@pytest.mark.slow
def test_forward_mode_is_refused_by_name(run):
    x = tensor([1, 2])
    with pytest.raises(Exception, match=r"sample_ops\.tripled_slope.*forward-mode"):
        run(lambda x: ops.jvp(tripled_slope, (x,), (x,)))(x)


@pytest.mark.slow
def test_vectorized_map_keeps_the_rule_or_names_the_op(run):
    x = tensor([[1, 2], [3, 4]])
    close(run(lambda x: ops.vectorized_map(rounded, x))(x + 0.2), numpy(x))
    close(run(lambda x: ops.vectorized_map(mg.grad(tripled_slope), x))(x), np.full((2, 2), 3))
    stepped = declare(lambda x: ops.cast(x > 0, "float32"), lambda dy: 3 * dy, name="stepped")
    mapped = run(mg.grad(lambda x: ops.vectorized_map(stepped, x)))
    if keras.config.backend() == "tensorflow":
        with pytest.raises(Exception, match=r"stepped.*vectorized_map"):
            mapped(x)
    else:
        close(mapped(x), np.full((2, 2), 3))


Pair = collections.namedtuple("Pair", "left right")
PACKINGS = [
    (lambda a, b: [a, b], lambda nest: nest),
    (lambda a, b: {"z": a, "a": (b, None)}, lambda nest: (nest["z"], nest["a"][0])),
    (lambda a, b: Pair({"only": a}, b), lambda nest: (nest.left["only"], nest.right)),
]


@pytest.mark.slow
@given(
    shapes=hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3),
    dtypes=st.tuples(*[st.sampled_from(["float32", "float16", "bfloat16", "int32"])] * 2),
    packing=st.sampled_from(PACKINGS),
    seed=st.integers(0, 99),
)
def test_nests_dtypes_and_broadcasting(shapes, dtypes, packing, seed):
    pack, unpack = packing
    random = np.random.default_rng(seed)
    a, b = (random.integers(-2, 3, shape) for shape in shapes.input_shapes)
    dy = random.integers(-1, 2, shapes.result_shape)

    def floats(nest):
        return [ops.cast(x, "float32") for x in unpack(nest)]

    def backward(dy, nest):
        a, b = floats(nest)
        return pack(2 * dy["y"] * b, -dy["y"] * a)

    times = declare(lambda nest: {"y": ops.multiply(*floats(nest))}, backward)
    y, pull = mg.vjp(times, pack(tensor(a, dtypes[0]), tensor(b, dtypes[1])))
    close(y["y"], a * b)
    gradients = unpack(pull({"y": tensor(dy)})[0])
    for gradient, x, dtype, full in zip(
        gradients, (a, b), dtypes, (2 * dy * b, -dy * a), strict=True
    ):
        if dtype == "int32":
            assert gradient is None
            continue
        source = np.broadcast_to(np.arange(x.size).reshape(x.shape), shapes.result_shape)
        assert ops.dtype(gradient) == dtype
        close(gradient, np.bincount(source.ravel(), np.ravel(full)).reshape(x.shape))


def test_dicts_keep_their_order():
    joined = declare(lambda parts, *, k: ops.stack([*parts.values()]) * next(iter(k.values())))
    close(joined({"z": 1.0, "a": 2.0}, k={"z": 10.0, "a": 0.0}), [10, 20])


def test_an_array_option(run):
    scaled = declare(lambda x, *, by: x * float(by[0]))
    close(run(scaled.with_options(by=np.array([3.0])))(tensor(2)), 6)


def test_a_variable_assigned_after_the_op_read_it():
    average = keras.Variable(4.0, trainable=False)
    close(native_grad(lambda x: (product(x, average), average.assign(1.0))[0], tensor(2)), 4)


def test_a_backward_that_closes_over_an_outer_argument():
    close(mg.grad(lambda a: mg.grad(declare(lambda x: x, lambda dy: dy * a))(1.0))(2.0), 1)
