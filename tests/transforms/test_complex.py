import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from sample_ops import declare, product
from support import close, numpy, sgd_step, tensor
from sweeps import sweep_on

Z = np.complex64([1 + 2j, 0.5 - 1j])


def cube(slope=lambda z: ops.conj(3 * z * z)):
    return declare(lambda z: z * z * z, lambda dy, z: dy * slope(z), "complex cube")


def power(z):
    return ops.abs(z) ** 2


def test_the_gradient_points_uphill(run):
    z = tensor(Z, "complex64")
    close(run(mg.grad(power))(z), 2 * Z, 1e-5)
    close(run(mg.grad(lambda z: power(cube()(z))))(z), 6 * abs(Z) ** 4 * Z, 1e-5)
    close(mg.jvp(ops.conj, (Z,), (Z,))[1], Z.conj())
    close(mg.vjp(ops.exp, Z)[1](Z)[0], Z * np.exp(Z).conj(), 1e-5)
    close(mg.jvp(cube(), (Z,), (np.full(2, 1j),))[1], 3j * Z**2, 1e-5)


def test_a_real_input_gets_the_real_part(run):
    op = declare(
        lambda x, z: ops.multiply(x, z), lambda dy, x, z: (dy * ops.conj(z), ops.multiply(dy, x))
    )
    dx, dz = run(mg.grad(lambda x, z: ops.imag(op(x, z)), (0, 1)))(
        tensor(3), tensor(Z, "complex64")
    )
    assert ops.dtype(dx) == "float32"
    close(dx, Z.imag.sum())
    close(dz, [3j, 3j])


@pytest.mark.parametrize(
    ("part", "expected"),
    [(ops.real, np.real), (ops.imag, lambda z: 1j * z.imag), (ops.abs, np.copy)],
)
def test_the_parts_of_a_complex128_keep_64_bits(run, float64, part, expected):
    z = np.array([1 + 2j, 0.1 - 0.3j])
    gradient = mg.grad(lambda z: ops.sum(part(z) ** 2) / 2)
    close(run(gradient)(tensor(z, "complex128")), expected(z), 1e-13)


def test_numbers_take_the_precision_of_tensors(float64):
    assert ops.dtype(declare(lambda x, z: z * 1)(tensor(1, "float32"), 1j)) == "complex64"
    y = declare(lambda x, z: z * 1)(tensor(1, "float64"), 0.1j)
    assert numpy(y) == 0.1j


def host_cube(**settings):
    op = mg.host_op("()->()", **settings)(lambda z: z**3)
    if "gradient" not in settings:
        op.backward(lambda dy, z: dy * np.conj(3 * z * z))
        op.jvp(lambda dx, z: dx * 3 * z * z)
    return op


@pytest.mark.parametrize("settings", [{}, {"gradient": mg.FiniteDifference()}])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_host_op_is_differentiated(run, settings, dtype, request):
    if dtype == "complex128":
        request.getfixturevalue("float64")
    op, tolerance = host_cube(**settings), 1e-3 if dtype == "complex64" else 1e-8
    z = Z.astype(dtype) / 3
    close(run(mg.grad(lambda z: power(op(z))))(tensor(z, dtype)), 6 * abs(z) ** 4 * z, tolerance)
    close(run(lambda z: mg.jvp(op, (z,), (z * 1j,))[1])(tensor(z, dtype)), 3j * z**3, tolerance)


def test_a_host_op_between_real_and_complex():
    differences = {"gradient": mg.FiniteDifference()}
    turn = mg.host_op("()->()", dtype="complex64", **differences)(lambda x: np.exp(1j * x))
    height = mg.host_op("()->()", dtype="float32", **differences)(lambda z: z.imag)
    close(mg.grad(lambda x: height(turn(x)))(1.0), np.cos(1), 1e-3)
    with pytest.raises(TypeError, match=r"returned complex values.*dtype='complex64'"):
        mg.host_op("()->()")(lambda x: 1j * x)(1.0)


@pytest.mark.slow
@sweep_on("jax")
def test_the_checks_catch_a_missing_conjugate():
    mg.testing.check_op(cube(), Z, order=2)
    mg.gradcheck(host_cube(), Z)
    with pytest.raises(AssertionError, match="is wrong for 'z'"):
        mg.gradcheck(cube(lambda z: 3 * z * z), Z)


def test_minimize_takes_complex_unknowns():
    result = mg.minimize(
        lambda p: ops.sum(power(ops.subtract(p["z"] ** 2, Z))) + p["x"] ** 2, {"z": Z, "x": 1.0}
    )
    assert result.success and result.x["z"].dtype == np.complex64
    close(result.x["z"] ** 2, Z, 1e-4)


def test_weights_kept_as_pairs_train():
    class Turn(keras.Layer):
        def __init__(self):
            super().__init__()
            self.pair = self.add_weight((2,), keras.initializers.Constant([1, 2]))

        def call(self, x):
            return x * power(cube()(ops.view_as_complex(self.pair)))

    close(sgd_step(keras.Sequential([keras.Input((1,)), Turn()]), [[1]])[0], [150, 300], 1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: mg.grad(ops.exp)(1j), "needs a real output"),
        (lambda w: mg.grad(lambda: power(w), wrt=w)(), "pairs of floats"),
        (lambda w: product(Z, w), "pairs of floats"),
        (lambda w: mg.optimizers.LBFGS().build([w]), "pairs of floats"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(keras.Variable(Z, dtype="complex64"))
