"""Most kernels here are wrong on purpose, so that it shows which code ran."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare
from support import BACKEND, ENGINES, GUEST, close, numpy, script, sgd_step, tensor
from sweeps import sweep_on

X = np.float32([1, 2])


def cube():
    return declare(
        lambda x, *, by=1.0: mg.save(by * x**3, square=x * x),
        lambda dy, square, by: 3 * by * dy * square,
        "cube with kernels",
    )


def opaque(x):
    return ops.stop_gradient(x)


def test_when_priority_and_replacement(run):
    op, dtype = cube(), tensor(0).dtype
    op.kernel(next(each for each in ENGINES if each != BACKEND))(lambda x: 1 / 0)

    def declare_kernel(value):
        cell = f"def constant(x, *, by): return mg.save(0 * x + {value} * by, square=x)"
        exec(cell, names := {"mg": mg, "__name__": "notebook"})
        op.kernel(BACKEND, when=lambda x, by: x.shape == (2,) and x.dtype == dtype and by < 5)(
            names["constant"]
        )

    declare_kernel(5)
    close(op(X), [5, 5])
    declare_kernel(7)
    close(run(lambda x: op(x, by=2.0))(tensor(X)), [14, 14])
    close(op(X, by=9.0), [9, 72])
    close(op(X[:1]), [1])
    op.kernel(BACKEND, priority=1, gradient="autodiff")(lambda x: -x)
    close(op(X), -X)
    close(op(X, by=2.0), [14, 14])  # The new kernel doesn't take that option.
    op.kernel(BACKEND, priority=1, gradient="autodiff")(lambda x: x)
    with pytest.raises(ValueError, match=r"two kernels.*`priority=`"):
        op(X)


def test_a_factory_s_kernels_stand_side_by_side():
    op = cube()

    def add_kernel(size, value):
        @op.kernel(BACKEND, when=lambda x: x.shape == (size,), gradient="autodiff")
        def constant(x):
            return 0 * x + value

    for size, value in ((1, 5), (2, 5), (2, 5)):  # The third is the second again.
        add_kernel(size, value)
    close(op(X[:1]), [5])
    close(op(X), [5, 5])
    add_kernel(2, 7)
    with pytest.raises(ValueError, match="two kernels"):
        op(X)


def is_chosen(when, is_open=False):
    (op := cube()).kernel(BACKEND, when=when, gradient="autodiff")(lambda x: -x)
    if is_open:
        import tensorflow as tf

        op = tf.function(op, [tf.TensorSpec([None])])
    return numpy(op(tensor(X)))[0] < 0


def test_when_takes_a_dtype_or_its_name():
    own = tensor(0).dtype
    assert is_chosen(lambda x: x.dtype == "float32") and is_chosen(lambda x: x.dtype in {"float32"})
    assert is_chosen(lambda x: x.dtype == own) and is_chosen(lambda x: x.dtype in {own})
    assert is_chosen(lambda x: x.dtype is own) == (tensor(0).dtype is own)  # MLX makes new ones.
    assert is_chosen(lambda x: x.dtype == "float16" or x.dtype == own)
    # MLX's dtype says that it equals no other object, before that can answer.
    assert is_chosen(lambda x: x.dtype in ("float16", own)) == (BACKEND != "mlx")
    assert not is_chosen(lambda x: x.dtype != "float32")
    assert not is_chosen(lambda x: x.dtype == "float16")


def test_a_test_of_an_unknown_size_is_false():
    is_open = BACKEND == "tensorflow"  # The other engines compile for each size.
    for when in (
        lambda x: x.shape[0] != 1,
        lambda x: x.shape != (1,),
        lambda x: x.shape[0] % 2 < 1,
    ):
        assert is_chosen(when) and is_chosen(when, is_open) != is_open
    assert is_chosen(lambda x: None in x.shape, is_open) == is_open
    assert is_chosen(lambda x: x.shape[0] is None, is_open) == is_open
    with pytest.raises(TypeError, match="NoneType"):
        is_chosen(lambda x: x.ndim > None, is_open)


def test_each_source_of_a_gradient(run):
    saving, own, automatic = cube(), cube(), cube()
    saving.kernel(BACKEND)(lambda x: mg.save(opaque(x**3), square=opaque(10 * x * x)))
    own.kernel(BACKEND)(lambda x: mg.save(opaque(x**3), z=x + 1)).backward(
        lambda dy, z: opaque(dy * z)
    )
    automatic.kernel(BACKEND, gradient="autodiff")(lambda x: x**4)
    for op, first, second in (
        (saving, 30 * X**2, 6 * X),
        (own, X + 1, 6 * X),
        (automatic, 4 * X**3, 12 * X**2),
    ):
        close(run(mg.grad(op))(tensor(X)), first)
        close(run(mg.grad(mg.vmap(op)))(tensor(X)), first)
        close(run(mg.grad(mg.grad(op)))(tensor(X)), second)  # Beyond the first, the portable one's.
        close(mg.jvp(op, (X,), (X,))[1], 3 * X**3)


def test_host_and_foreign_ops_take_kernels():
    host = mg.host_op("()->()")(lambda x: mg.save(x * x, twice=2 * x))
    host.backward(lambda dy, twice: dy * twice)
    for op in (host, mg.foreign_op(GUEST)(lambda x: x * x)):
        op.kernel(BACKEND)(lambda x: opaque(-x))
        y, dx = mg.value_and_grad(op)(X)
        close(y, -X)
        close(dx, 2 * X)


@pytest.mark.slow
def test_in_a_model_whose_file_holds_only_the_name(tmp_path):
    op = declare(lambda x, w: x * w, lambda dy, x, w: (dy * w, dy * x), "product with a kernel")
    op.kernel(BACKEND, priority=1, when=lambda x: x.shape[0] > 99)(lambda x, w: 1 / 0)
    op.kernel(BACKEND)(lambda x, w: x * w).backward(lambda dy, x: (None, 5 * dy * x))
    model = keras.Sequential([keras.Input((1,)), mg.OpLayer(op, {"w": mg.Weight((), "ones")})])
    close(sgd_step(model, X[:, None], jit_compile=True)[0], 15)
    model.save(tmp_path / "model.keras")
    declare(lambda x, w: x * w, lambda dy, x, w: (dy * w, dy * x), "product with a kernel")
    close(
        sgd_step(keras.models.load_model(tmp_path / "model.keras", compile=False), X[:, None])[0], 3
    )


@pytest.mark.slow
@sweep_on("jax tensorflow")
def test_a_package_adds_a_kernel_to_a_ready_made_op():
    script(
        """
        import multigrad as mg, keras, numpy as np, outside_kernels
        v = np.float32([[0.5, 1.25]])
        y, dv = mg.value_and_grad(mg.ops.spike)(v)
        assert [keras.ops.convert_to_numpy(t).tolist() for t in (y, dv)] == [[[0, 1]], [[0.5, 0.75]]]
        assert outside_kernels.calls == [keras.config.backend()]
        mg.testing.check_op(mg.ops.spike, v, order=0)
        """
    )


def native_product(x, w):
    """A Pallas kernel on JAX."""
    if BACKEND != "jax":
        return opaque(x * w)
    import jax
    from jax.experimental import pallas

    def body(x_ref, w_ref, y_ref):
        y_ref[...] = x_ref[...] * w_ref[...]

    return pallas.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.slow
def test_check_op_names_the_kernel_that_differs():
    op = declare(lambda x: x * x, lambda dy, x: 2 * dy * x, "square with kernels")

    @op.kernel(BACKEND, priority=1)
    def fused(x):
        return native_product(x, x)

    fused.backward(lambda dy, x: native_product(2 * dy, x))
    mg.testing.check_op(op, X, order=2)

    @op.kernel(BACKEND)
    def planted(x):
        return native_product(x, x + 0.01)

    with pytest.raises(AssertionError, match=r"its kernel '.*planted'.*value 0"):
        mg.testing.check_op(op, X)
    fused.backward(lambda dy, x: native_product(dy, x))
    with pytest.raises(AssertionError, match=r"its kernel '.*fused'.*value 1"):
        mg.testing.check_op(op, X)


def calling(kernel):
    (op := cube()).kernel(BACKEND)(kernel)
    return op(X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: calling(lambda x: x[:1]), r"returned <tensor \(1,\) float32>.*`when=`"),
        (lambda: calling(lambda x: ops.cast(x, "float16")), "float16>, and the op gives"),
        (lambda: calling(lambda x: x), "doesn't save 'square'"),
        (lambda: calling(lambda x, y: x), r"must take the inputs \(x\)"),
        (lambda: cube().kernel("cuda"), "name of a backend"),
        (lambda: cube().kernel(BACKEND, gradient="auto"), "as `gradient`"),
        (lambda: cube().kernel(BACKEND, when=lambda y: True)(lambda x: x), "asks for 'y'"),
        (lambda: cube().with_options(by=2).kernel(BACKEND), "on the op itself"),
        (lambda: mg.ops.block_relu.kernel(BACKEND)(lambda x: x), "ignores the option 'block_size'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
