import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import optimize, special
from support import BACKEND, close, numpy, reloaded, sgd_step, tensor
from sweeps import sweep_on

pytestmark = pytest.mark.slow
register = keras.saving.register_keras_serializable("solvers")
sweep = pytest.mark.sweep


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def cubic(z, a):
    return z**3 + z - a


@mg.implicit(cubic)
@mg.host_op("(),()->()")
def by_scipy(z0, a):
    return optimize.brentq(cubic, -10, 10, (a,))


@mg.implicit(cubic)
def by_bisection(z0, a, steps=30):
    """Its own derivative is zero."""
    for step in range(steps):
        z0 = z0 - ops.sign(cubic(z0, a)) * 2.0 ** (1 - step)
    return z0


# The roots of the cubic at a = 2 and 10, and their first two derivatives.
A, Z = [2, 10], np.array([1, 2])
SLOPE, BEND = 1 / (3 * Z**2 + 1), -6 * Z / (3 * Z**2 + 1) ** 3
ROOTS = {
    "scipy": lambda a: by_scipy(0.0, a),
    "bisection": lambda a: by_bisection(0.0, a, steps=26),
    "root": lambda a: mg.ops.root(0.0, (a,), fn=cubic),
    "argmin": lambda a: mg.ops.argmin(0.0, (a,), fn=lambda z, a: z**4 / 4 + z**2 / 2 - a * z),
    "fixed_point": lambda a: mg.ops.fixed_point(0.0, (a,), fn=lambda z, a: z - cubic(z, a) / 14),
}


@pytest.mark.parametrize("name", ROOTS)
@sweep_on("tensorflow", "bisection", "argmin")
@sweep_on("jax", "bisection", "root")
def test_derivatives_match_the_closed_form(name):
    solve = ROOTS[name]
    both = mg.jit(lambda a: (*mg.jvp(solve, (a,), (3.0,)), *mg.value_and_grad(mg.grad(solve))(a)))
    for found, wanted in zip(both(10.0), (Z, 3 * SLOPE, SLOPE, BEND), strict=True):
        close(found, wanted[1], 1e-5)


@sweep_on("jax")
def test_a_map_of_gradients():
    close(mg.vmap(mg.grad(ROOTS["root"]))(tensor(A)), SLOPE, 1e-5)


@sweep
@pytest.mark.parametrize("name", ROOTS)
def test_a_compiled_map_of_gradients_and_the_gradient_of_a_map(name):
    solve = ROOTS[name]
    found = mg.jit(lambda a: (mg.vmap(mg.grad(solve))(a), mg.grad(mg.vmap(solve))(a)))(tensor(A))
    close(ops.stack(found), [SLOPE, SLOPE], 1e-5)


@sweep
def test_the_third_derivative():
    close(mg.jit(mg.grad(mg.grad(mg.grad(ROOTS["root"]))))(2.0), (90 - 6) / 4**5, 1e-5)


def test_a_driver_serves_as_the_solver():
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(2))

    @mg.implicit(lambda x, a: dense(x) - a)
    def solve(x0, a):
        return mg.minimize(lambda x: ops.sum((dense(x) - a) ** 2), x0).x

    dense.build((1, 1))
    x, (slope,) = mg.value_and_grad(solve, wrt=dense)(ops.zeros((1, 1)), tensor([[6]]))
    close(x, [[3]], 1e-5)
    close(slope, [[-6 / 4]], 1e-5)


def laplacian(n):
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


MATRICES = {
    "small, in unlike units": (
        random(5, 5) * np.logspace(-6, 6, 5)[:, None] * [1, 10, 1, 0.1, 1],
        False,
    ),
    "no contraction": (random(40, 40), False),
    "a rotation": (np.roll(np.eye(40), 1, 0), False),
    "diagonal, in unlike units": (np.diag(np.logspace(-6, 6, 40)), False),
    "definite": (laplacian(40), True),
    "indefinite": (random(40, 40) + random(40, 40).T, True),
}


@mg.jit
def solved_with_gradients(matrix, b, dy, symmetric):
    def solve(matrix, b):
        return mg.ops.linear_solve(
            b, (matrix,), fn=lambda x, m: ops.matmul(m, x), symmetric=symmetric
        )

    x, pull = mg.vjp(solve, matrix, b)
    return x, *pull(dy)


@pytest.mark.parametrize("name", MATRICES)
@sweep_on("tensorflow", "a rotation", "diagonal*", "definite", "no contraction")
def test_a_linear_system_and_its_gradients(name):
    matrix, symmetric = MATRICES[name]
    b, dy = matrix @ random(len(matrix), seed=1), random(len(matrix), seed=2)
    x, u = np.linalg.solve(matrix, b), np.linalg.solve(matrix.T, dy)
    found = solved_with_gradients(tensor(matrix), tensor(b), tensor(dy), symmetric)
    for each, wanted in zip(found, (x, -np.outer(u, x), u), strict=True):
        close(numpy(each) / np.abs(wanted).max(), wanted / np.abs(wanted).max(), 1e-3)


@sweep_on("tensorflow")
def test_a_hard_system_has_all_its_digits_in_float64(float64):
    turn = np.linalg.qr(random(40, 40))[0]
    matrix, x = turn * np.logspace(0, -7, 40) @ turn.T, random(40, seed=1)
    arguments = (tensor(each, "float64") for each in (matrix, matrix @ x, matrix @ x))
    found, _, u = solved_with_gradients(*arguments, False)
    close(ops.stack([found, u]), [x, x], 1e-7)


def test_a_fine_grid_is_not_taken_for_singular():
    def second_difference(x):
        return 2 * x - ops.pad(x[1:], [(0, 1)]) - ops.pad(x[:-1], [(1, 0)])

    found = mg.jit(lambda b: mg.ops.linear_solve(b, fn=second_difference, symmetric=True))(
        ops.ones(300)
    )
    np.testing.assert_allclose(numpy(found), np.arange(1, 301) * np.arange(300, 0, -1) / 2, 1e-3)


@sweep_on("tensorflow")
def test_a_large_root_and_its_derivatives():
    w, z, v = 2 * random(40, 40) / 40**0.5, random(40, seed=1), random(40, seed=2)
    jacobian = 3 * np.eye(40) + (1 - np.tanh(w @ z) ** 2)[:, None] * w

    def solve(b):
        return mg.ops.root(
            0 * b, (b,), fn=lambda z, b: 3 * z + ops.tanh(ops.matmul(tensor(w), z)) - b
        )

    both = mg.jit(lambda b: (*mg.jvp(solve, (b,), (tensor(v),)), mg.grad(solve)(b)))
    wanted = z, np.linalg.solve(jacobian, v), np.linalg.solve(jacobian.T, np.ones(40))
    close(ops.stack(both(tensor(3 * z + np.tanh(w @ z)))), wanted, 1e-5)


@sweep_on("tensorflow")
def test_each_row_of_a_batch_has_its_own_line_search_and_scale():
    """Full Newton steps diverge for most of these rows."""
    shifts, scales = np.linspace(-20, 20, 60).reshape(30, 2), np.logspace(-6, 6, 30)[:, None]

    def fn(z):
        return tensor(scales) * ops.arctan(
            ops.matmul(z - tensor(shifts), tensor([[1, 0.5], [-0.5, 1]]))
        )

    start = tensor(np.repeat(shifts[:, :1] + np.linspace(-9, 9, 30)[:, None], 2, 1))
    close(mg.jit(lambda z: mg.ops.root(z, fn=fn))(start), shifts, 1e-5)


def test_a_small_entry_of_a_root_settles_at_its_own_scale():
    solve = mg.jit(lambda z: mg.ops.root(z, fn=lambda z: z * z - tensor([2e12, 1e-12])))
    np.testing.assert_allclose(numpy(solve(tensor([1e6, 1e-3]))), [2e12**0.5, 1e-6], 1e-5)


@sweep_on("jax")
def test_a_small_row_of_a_gradient_keeps_its_digits():
    w, dy = random(2, 20, 20) * [[[0.02]], [[0.2]]], random(2, 20, seed=1) * [[1], [1e-7]]

    def solve(x):
        return mg.ops.fixed_point(
            0 * x, (x,), fn=lambda z, x: ops.einsum("rij,rj->ri", tensor(w), z) + x
        )

    found = mg.jit(lambda x: mg.vjp(solve, x)[1](tensor(dy))[0])(ops.ones((2, 20)))
    close(1e7 * found[1], 1e7 * np.linalg.solve(np.eye(20) - w[1].T, dy[1]), 1e-3)


def test_a_step_that_overshoots_by_far_is_shortened():
    found = mg.jit(lambda a: mg.ops.root(0.0, (a,), fn=lambda w, a: w * ops.exp(w) - a))(1e8)
    close(found, special.lambertw(1e8).real)


def valley(x):
    return ops.sum((1 - x[:-1]) ** 2 + 100 * (x[1:] - x[:-1] ** 2) ** 2)


def ring(x):
    """Its minima have a mean of ±1 and no spread. Zero is a saddle."""
    return ops.var(x) + (ops.mean(x) ** 2 - 1) ** 2


@pytest.mark.parametrize(
    ("fn", "start", "minimum"),
    [
        (valley, [-1.2, 1], [1, 1]),
        (ring, 0.01 + np.linspace(-1, 1, 40), np.ones(40)),
        (lambda x: ops.sum(keras.losses.huber(x[:, None], tensor([[1], [2]]))), [30, -50], [1, 2]),
        (
            lambda x: ops.sum((x * tensor([1e4, 1e-3]) + x[0] - 1) ** 2),
            [0, 0],
            [1 / 10001, 1e7 / 10001],
        ),
    ],
    ids=["valley", "past a saddle", "no curvature", "unlike units"],
)
@sweep_on("jax", "valley", "no curvature", "unlike units")
@sweep_on("tensorflow", "past a saddle", "no curvature")
def test_argmin_finds_the_minimum(fn, start, minimum):
    found = mg.jit(lambda x: mg.ops.argmin(x, fn=fn))(tensor(start))
    np.testing.assert_allclose(numpy(found), minimum, 1e-5)


def test_a_minimum_at_zero_is_found_though_rounding_is_all_there_is():
    data = tensor(random(500, 3) - random(500, 3).mean(0))
    found = mg.jit(lambda x: mg.ops.argmin(x, fn=lambda x: ops.sum((x - data) ** 2)))(ops.zeros(3))
    close(found, np.zeros(3))


def centred(x):
    return x - ops.mean(x)


FAILURES = {
    "no root": (lambda x: mg.ops.root(x, fn=lambda z: z * z + 1), 3, "root.*(progress|singular)"),
    "almost a root": (
        lambda x: mg.ops.root(x, fn=lambda z: (z - 1000) ** 2 + 0.01),
        990,
        "root.*(progress|singular)",
    ),
    "not finite": (lambda x: mg.ops.root(x, fn=ops.log), -1, "root.*not finite"),
    "limit": (
        lambda x: mg.ops.root(x, (9.0,), fn=cubic, max_iterations=2),
        0,
        "root.*max_iterations",
    ),
    "saddle": (lambda x: mg.ops.argmin(x, fn=ring), [1, -1], "argmin.*saddle"),
    "large saddle": (lambda x: mg.ops.argmin(x, fn=ring), np.zeros(64), "argmin.*saddle"),
    "singular": (lambda b: mg.ops.linear_solve(b, fn=centred), [1, -1], "linear_solve.*singular"),
    "singular to rounding": (
        lambda b: mg.ops.linear_solve(b, fn=centred, symmetric=True),
        np.ones(100),
        "linear_solve.*singular",
    ),
    "double root": (lambda x: mg.ops.root(x, fn=lambda z: (z - 1) ** 2), 2, "root.*singular"),
    "inflection": (lambda x: mg.ops.argmin(x, fn=lambda x: (x - 1) ** 3), 2, "argmin.*singular"),
    "a small row is off": (
        lambda a: mg.implicit(lambda z, a: z * z - a)(lambda z, a: tensor([1e4, 5]))(a, a),
        [1e8, 1],
        "implicit.*too soon",
    ),
    "not linear": (
        lambda b: mg.ops.linear_solve(b, fn=ops.tanh),
        [0.9],
        "linear_solve.*something else",
    ),
    "stops too soon": (
        lambda a: by_bisection(0.0, a, steps=6),
        3,
        r"implicit\(by_bisection\).*too soon",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
@sweep_on("jax", "large saddle", "almost a root", "not finite", "limit", "singular")
@sweep_on(
    "tensorflow",
    "large saddle",
    "singular to rounding",
    "double root",
    "inflection",
    "saddle",
    "almost a root",
)
def test_a_failure_names_the_op_and_the_cause(name):
    solve, argument, message = FAILURES[name]
    with pytest.raises(ArithmeticError, match=message):
        mg.jit(solve)(tensor(argument))


def square_root(a, **options):
    return mg.implicit(lambda z, a: z * z - a, **options)(lambda z0, a: ops.sqrt(ops.abs(a)))(a, a)


def test_a_failure_is_raised_eagerly_and_from_one_row_of_a_map():
    for solve in (square_root, mg.vmap(square_root), mg.jit(mg.vmap(square_root))):
        close(solve(tensor([4, 9])), [2, 3])
        with pytest.raises(ArithmeticError, match="found no solution"):
            solve(tensor([4, -9]))


def test_a_failure_is_nan_where_it_is_not_raised():
    found = mg.jit(mg.vmap(mg.value_and_grad(lambda a: square_root(a, on_limit="nan"))))(
        tensor([4, -9])
    )
    np.testing.assert_allclose(numpy(ops.stack(found)), [[2, np.nan], [0.25, np.nan]], 1e-6)
    if BACKEND == "tensorflow":
        assert np.isnan(numpy(mg.jit(square_root, jit_compile=True)(-9.0)))


@sweep_on("jax")
def test_a_derivative_that_fails_says_so():
    """The test of the solution pulls no zeros back, and so passes."""

    @mg.op
    def fragile(z):
        return 2 * z

    fragile.backward(lambda dy: ops.where(ops.equal(dy, 0), np.nan, 2 * dy))
    solve = mg.implicit(lambda z, a: fragile(z) + 0.5 * ops.mean(z) - a)(lambda z0, a: a / 2.5)
    with pytest.raises(ArithmeticError, match=r"found no derivative.*not finite"):
        mg.grad(lambda a: solve(a, a)[0])(ops.ones(40))


def test_the_gradient_sees_the_names_that_the_function_closed_over():
    def total(a):
        roots = []
        for k in (1, 4):
            roots.append(mg.implicit(lambda z, a: k * z - a)(lambda z, a, k: a / k)(a, a, k=k))  # noqa: B023
        return sum(roots)

    close(mg.grad(total)(1.0), 1.25)
    close(mg.jit(mg.grad(total))(1.0), 1.25)


@sweep_on("tensorflow")
def test_without_the_test_a_singular_row_spoils_no_other():
    def solve(a):
        return mg.ops.root(tensor([-1, -1, 0]), (a,), fn=lambda z, a: z * z - a, on_limit="last")

    found = mg.jit(mg.value_and_grad(solve))(tensor([4, 16, 0]))
    np.testing.assert_allclose(
        numpy(ops.stack(found)), [[-2, -4, 0], [-1 / 4, -1 / 8, np.nan]], 1e-5
    )


def test_a_cotangent_that_has_overflowed_gives_nan_for_loss_scaling():
    pull = mg.vjp(square_root, tensor([4, 9]))[1]
    assert np.isnan(numpy(pull(tensor([np.inf, 1]))[0])).all()


@register
class Solved(keras.Layer):
    """Each way gives z = x / (1 + w²), for the weight w of an inner layer."""

    def __init__(self, how, **kwargs):
        super().__init__(**kwargs)
        self.how, self.inner = how, layers.Dense(1, use_bias=False, kernel_initializer="ones")

    def build(self, shape):
        self.inner.build(shape)

    def times(self, z):
        return z + ops.cast(self.inner(self.inner(z)), z.dtype)

    def call(self, x):
        if self.how == "linear_solve":
            return mg.ops.linear_solve(x, fn=self.times)
        if self.how == "argmin":
            return mg.ops.argmin(x, (x,), fn=lambda z, x: ops.sum(z * self.times(z) / 2 - z * x))
        if self.how == "root":
            return mg.ops.root(x, (x,), fn=lambda z, x: self.times(z) - x)
        implicit = mg.implicit(lambda z, x: self.times(z) - x)
        return implicit(lambda z0, x: x / self.times(ops.ones_like(x)))(x, x)


@pytest.mark.parametrize(
    ("how", "policy"),
    [
        ("implicit", "float32"),
        ("argmin", "float32"),
        ("root", "mixed_bfloat16"),
        pytest.param("linear_solve", "float32", marks=sweep),
        pytest.param("argmin", "mixed_float16", marks=sweep),
    ],
)
@sweep_on("tensorflow", "argmin-*", "root-*")
@sweep_on("jax", "implicit-*")
def test_a_layer_in_the_equation_trains_and_is_saved(how, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((1,)), Solved(how)])
    tolerance = 1e-5 if policy == "float32" else 0.03
    close(sgd_step(model, [[1], [-3]])[0], [[1]], tolerance)  # −Σx·2w/(1 + w²)²
    model.set_weights([np.float32([[2]])])
    close(
        reloaded(model, tmp_path, compile=False).predict(np.float32([[5]]), verbose=0),
        [[1]],
        tolerance,
    )


def test_a_failure_in_fit_leaves_the_model_as_it_was():
    model = keras.Sequential(
        [
            keras.Input((1,)),
            layers.BatchNormalization(),
            layers.Lambda(lambda x: square_root(x + 1.2)),
        ]
    )
    model.compile("adam", "mse")
    model.fit(np.float32([[0], [1]]), np.ones(2), verbose=0)
    before = [numpy(each).copy() for each in model.weights + model.optimizer.variables]
    with pytest.raises(ArithmeticError, match="found no solution"):
        model.fit(np.float32([[0], [1], [1], [1]]), np.ones(4), verbose=0)
    for now, then in zip(model.weights + model.optimizer.variables, before, strict=True):
        close(now, then, 0)


def test_nests_and_symbolic_calls():
    def fn(z, a):
        return {"u": z["u"] + z["v"][0] - a, "v": [z["v"][0] * 2 - ops.sum(a)]}

    x = keras.Input(batch_shape=(2,))
    model = keras.Model(x, mg.ops.root({"u": x, "v": [0.0]}, (x,), fn=fn))
    close(mg.jit(model)(tensor([1, 3]))["u"], [-1, 1])


ONES = np.ones(2, "float32")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mg.ops.root(ONES, fn=ops.sum), r"root' needs `fn` to keep the shape \(2,\)"),
        (lambda: mg.ops.argmin(ONES, fn=ops.square), "argmin' needs a scalar from `fn`"),
        (lambda: mg.ops.linear_solve(ONES, fn=lambda x: x[:1]), "linear_solve' needs `fn` to keep"),
        (lambda: mg.ops.linear_solve(ONES, fn=ops.negative, symmetric="yes"), "as `symmetric`"),
        (lambda: mg.ops.root(np.int32([1]), fn=ops.sin), "floats as `z0`"),
        (lambda: mg.ops.root(ONES, fn=ops.sin, tolerance=0), "as `tolerance`"),
        (
            lambda: mg.implicit(ops.sum)(ops.sin)(ONES),
            r"implicit\(sin\)' needs `condition` to keep",
        ),
        (lambda: mg.implicit(ops.sin)(ops.sum)(ONES), "needs `solver` to keep the shape"),
        (lambda: mg.implicit(ops.sin, on_limit="warn"), "as `on_limit`"),
        (lambda: by_bisection(0.0, a=1.0), r"(?s)missing.*by_bisection.*by position"),
        (lambda: mg.implicit(3), "takes the condition"),
        (lambda: mg.implicit(ops.sin)(ONES), "takes the solver"),
        (lambda: by_bisection(0.0, 1.0, steps=tensor(3)), "a tensor in the option 'steps'"),
        (lambda: by_bisection(keras.Input(()), 1.0), "inside a layer"),
        (lambda: mg.ops.root.kernel("jax"), "use `multigrad.implicit`"),
        (lambda: mg.grad(lambda a: mg.ops.root(0.0, fn=lambda z: z - a))(1.0), "root.*closes over"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
