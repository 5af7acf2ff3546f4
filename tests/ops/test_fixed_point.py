import gc

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import layers, ops
from multigrad.core.op import declaration_of
from multigrad.ops.solving.rule import op_named
from support import close, compilations, compiled, numpy, reloaded, sgd_step, tensor
from sweeps import sweep_on

register = keras.saving.register_keras_serializable("equilibrium")
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
SOLVERS = ["iterate", "anderson"]


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@register
class Cell(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        start = mg.random.Initializer("random_normal", stddev=0.2, seed=0)
        self.dense, self.norm = (
            layers.Dense(3, kernel_initializer=start),
            layers.BatchNormalization(),
        )

    def call(self, z, x):
        return ops.tanh(self.norm(self.dense(z), training=False) + x)


@register
class Equilibrium(keras.Layer):
    def __init__(self, how, **kwargs):
        super().__init__(**kwargs)
        self.how, self.cell = how, Cell()

    def call(self, x):
        z = ops.zeros_like(x)
        if self.how == "unrolled":
            for _ in range(25):
                z = self.cell(z, x)
            return z
        fn = self.cell if self.how == "iterate" else lambda z, x: self.cell(z, x)
        return mg.ops.fixed_point(z, (x,), fn=fn, solver=self.how)


def model_of(how):
    x = keras.Input((3,))
    h = layers.Dense(3, kernel_initializer="identity")(x)
    if how == "symbolic":
        return keras.Model(x, mg.ops.fixed_point(ops.zeros_like(h), (h,), fn=Cell()))
    return keras.Model(x, Equilibrium(how)(h))


@pytest.fixture(scope="module")
def unrolled():
    return sgd_step(model_of("unrolled"), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [pytest.param("iterate", marks=pytest.mark.sweep), "anderson", "symbolic"]
)
@sweep_on("jax tensorflow", "anderson")
def test_sublayers_get_the_unrolled_gradient_and_are_saved(how, unrolled, tmp_path):
    model = model_of(how)
    for found, wanted in zip(sgd_step(model, X), unrolled, strict=True):
        close(found, wanted, 1e-4)
    model = model_of(how)
    model.set_weights([0.9 * each for each in model.get_weights()])
    close(reloaded(model, tmp_path).predict(X, batch_size=3, verbose=0), numpy(model(X)), 1e-5)


@pytest.mark.slow
def test_mixed_precision_gives_nearly_the_unrolled_gradient(unrolled):
    keras.config.set_dtype_policy("mixed_bfloat16")
    for found, exact in zip(sgd_step(model_of("iterate"), X), unrolled, strict=True):
        close(found, exact, 0.1)


@pytest.mark.slow
def test_both_passes_see_training_and_masks():
    class Solved(keras.Layer):
        def __init__(self):
            super().__init__()
            self.step = Step()

        def call(self, x, training=False):
            return mg.ops.fixed_point(x[:, 0], (x,), fn=self.step)

    class Step(keras.Layer):
        def __init__(self):
            super().__init__()
            self.w, self.pool = self.add_weight((), "ones"), layers.GlobalAveragePooling1D()

        def call(self, z, x, training=False):
            return (0.5 if training else 0.0) * z + self.w * self.pool(x)

    model = keras.Sequential([keras.Input((3, 1)), layers.Masking(), Solved()])
    close(sgd_step(model, [[[2], [4], [0]]])[0], 6, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
@sweep_on("jax", "eager-*", "compiled-iterate")
@sweep_on("tensorflow", "compiled-anderson")
def test_a_nest_is_solved_and_differentiated(run, solver):
    def solved(c):  # u = v = 2c, and s = 4Σc.
        def fn(z, c):
            return {"v": z["u"] / 2 + c, "rest": [ops.sum(z["u"] + z["v"])], "u": z["v"] / 2 + c}

        return mg.ops.fixed_point(
            {"u": c * 0, "v": c * 0, "rest": [0.0]}, (c,), fn=fn, solver=solver
        )

    close(run(solved)(tensor([1, 2]))["u"], [2, 4], 1e-5)
    close(run(mg.grad(lambda c: solved(c)["rest"][0]))(tensor([1, 2])), [4, 4], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [lambda z: z, ops.tanh], ids=["linear", "tanh"])
@sweep_on("jax")
@sweep_on("tensorflow", "linear")
def test_anderson_needs_a_third_of_the_iterations(slope):
    random = np.random.default_rng(0)
    q = np.linalg.qr(random.normal(size=(32, 32)))[0]
    w, b = tensor(q * np.linspace(0, 0.95, 32) @ q.T), tensor(0.003 * random.normal(size=(8, 32)))

    def solve(solver, budget):
        def fn(z):
            return slope(z @ w) + b

        return numpy(
            mg.ops.fixed_point(0 * b, fn=fn, solver=solver, max_iterations=budget, on_limit="last")
        )

    exact = np.zeros((8, 32))
    for _ in range(1000):
        exact = (np.tanh if slope is ops.tanh else slope)(exact @ numpy(w)) + numpy(b)
    plain, fast = (
        np.abs(solve(*each) - exact).max() for each in (("iterate", 120), ("anderson", 40))
    )
    assert fast < plain
    close(solve("anderson", 1000), exact, 1e-6)


@sweep_on("jax")
def test_anderson_keeps_rows_of_any_scale():
    a, x = tensor([0.1, 0.99]), tensor([1e4, 0.01])
    z = mg.ops.fixed_point(0 * x, (a, x), fn=lambda z, a, x: a * z + x, solver="anderson")
    np.testing.assert_allclose(numpy(z), [1e5 / 9, 1], 2e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_solution_is_a_failure(solver):
    solve = mg.ops.fixed_point.with_options(
        fn=lambda z: z * z + 1, solver=solver, max_iterations=60
    )
    with pytest.raises(
        ArithmeticError, match=r"fixed_point' found no solution: .*(diverges|converged)"
    ):
        solve(1.0)
    assert np.isnan(numpy(solve(1.0, on_limit="nan")))


def ridge_step():
    """A step of gradient descent, with one feature 1,000 times larger than the other."""
    data, y = random(20, 2) * [1000, 1], random(20, seed=1)
    hessian, pull = data.T @ data + np.eye(2), data.T @ y
    rate = 1 / np.linalg.eigvalsh(hessian)[-1]
    solution = np.linalg.solve(hessian, pull)

    def step(z):
        dtype = ops.dtype(z)
        return z - ops.matmul(tensor(rate * hessian, dtype), z) + tensor(rate * pull, dtype)

    return step, [0, 2], solution


SLOW_MAPS = {
    "drift": (lambda z: z + 1e-5 * (1050 - z), 1000, 1050),
    "ridge": ridge_step(),
    "below rounding": (lambda z: z + 1e-9 * (1050 - z), 1000, 1050),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_MAPS)
@sweep_on("tensorflow", "drift", "ridge")
def test_a_small_move_is_not_taken_for_convergence(name):
    fn, start, _ = SLOW_MAPS[name]
    with pytest.raises(ArithmeticError, match="fixed_point' found no solution"):
        mg.jit(lambda z: mg.ops.fixed_point(z, fn=fn))(tensor(start))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["drift", "ridge"])
@sweep_on("jax tensorflow", "ridge")
def test_anderson_finishes_a_slow_map_in_float64(name, float64):
    fn, start, solution = SLOW_MAPS[name]
    z = mg.jit(lambda z: mg.ops.fixed_point(z, fn=fn, solver="anderson"))(tensor(start, "float64"))
    np.testing.assert_allclose(numpy(z), solution, 1e-5)


def test_a_map_in_half_precision_goes_on_until_it_rests():
    def fn(z):
        return ops.cast(z, "bfloat16") * 15 / 16 + 1

    np.testing.assert_allclose(numpy(mg.ops.fixed_point(tensor(0, "bfloat16"), fn=fn)), 16, 0.07)


def two_rows(rate, size, **options):
    """The solution is [2000, size]."""
    a, x = tensor([0.5, rate]), tensor([1000, size * (1 - rate)])
    return numpy(mg.ops.fixed_point(0 * x, (a, x), fn=lambda z, a, x: a * z + x, **options))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "limit"), [(0.1, 1000), (1e-4, 1000), (0.1, 20), (0.1, 23)])
@sweep_on("tensorflow", "*-1000")
def test_a_small_entry_that_is_still_far_off_at_the_limit_is_a_failure(size, limit):
    assert np.isnan(two_rows(0.999, size, max_iterations=limit, on_limit="nan")).all()
    last = two_rows(0.999, size, max_iterations=limit, on_limit="last")
    close(last[1] / size, 1 - 0.999**limit, 1e-3)


@pytest.mark.slow
@sweep_on("tensorflow")
def test_a_small_entry_that_is_nearly_there_at_the_limit_is_kept():
    np.testing.assert_allclose(two_rows(0.993, 0.1), [2000, 0.1], 2e-3)


@sweep_on("jax")
def test_anderson_sees_a_small_entry_improve_beside_one_that_jitters():
    def fn(z):  # The first entry hops between two neighbouring floats.
        large = ops.where(z[0] > 2048, 2048.0, 2048 + 2.0**-12)
        return ops.stack([large, 0.999 * z[1] + 1e-4])

    z = mg.ops.fixed_point(tensor([2048, 0]), fn=fn, solver="anderson", max_iterations=40)
    np.testing.assert_allclose(numpy(z), [2048, 0.1], 1e-2)


@pytest.mark.parametrize("start", [1e-7, -1e-3, [0.1, -0.2, 0.3]])
@pytest.mark.parametrize("solver", SOLVERS)
@sweep_on("jax", "*-start2")
def test_a_point_that_repels_is_left(start, solver):
    z = mg.ops.fixed_point(tensor(start), fn=lambda z: ops.tanh(2 * z), solver=solver)
    close(z, 0.957504024 * np.sign(start), 1e-5)


def test_a_start_on_a_point_that_repels_is_a_failure():
    with pytest.raises(ArithmeticError, match="repels"):
        mg.ops.fixed_point(0.0, fn=lambda z: ops.tanh(2 * z))


@pytest.mark.slow
def test_anderson_gives_a_point_that_attracts_or_fails():
    options = {"solver": "anderson", "max_iterations": 60, "on_limit": "nan"}
    solve = mg.jit(
        lambda w, b: mg.ops.fixed_point(
            0 * b, (w, b), fn=lambda *x: ops.tanh(affine(*x)), **options
        )
    )
    radii = []
    for seed in range(16):
        w = random(3, 3, seed=seed)
        if np.isfinite(z := numpy(solve(tensor(w), tensor(0.3 * random(3, seed=seed + 99))))).all():
            radii.append(np.abs(np.linalg.eigvals(w * (1 - z * z))).max())
    assert len(radii) > 4
    assert max(radii) < 1


def test_a_fixed_budget():
    def solved(c):
        return mg.ops.fixed_point(
            0.0, (c,), fn=lambda z, c: z / 2 + c, max_iterations=3, on_limit="last"
        )

    value, slope = mg.value_and_grad(solved)(1.0)
    close(value, 1.75)
    close(slope, 2)


def in_a_model(fn):
    x = keras.Input((3,))
    return mg.ops.fixed_point(x, fn=fn)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: mg.ops.fixed_point(X, fn=d, solver="newton"), "as `solver`"),
        (lambda d: mg.ops.fixed_point(X, fn=d, on_limit=0), "as `on_limit`"),
        (lambda d: mg.ops.fixed_point([X, X], fn=lambda z: z[0]), "keep the shape"),
        (
            lambda d: mg.ops.fixed_point(X, fn=layers.ActivityRegularization(1)),
            "loss that `fn` adds",
        ),
        (
            lambda d: mg.ops.fixed_point(
                X, fn=lambda z: layers.BatchNormalization()(z, training=True)
            ),
            "writes",
        ),
        (
            lambda d: mg.ops.fixed_point(X, fn=lambda z: layers.Dropout(0.5)(z, training=True)),
            "uses dropout",
        ),
        (lambda d: mg.lift(lambda x: keras.random.dropout(x, 0.5), X), "uses dropout"),
        (lambda d: mg.lift(layers.Dropout(0.5), X)[0]([], X, training=True), "uses dropout"),
        (lambda d: in_a_model(lambda z: d(z)), "its layer doesn't own"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mistake(layers.Dense(3))


def affine(z, w, b):
    return ops.matmul(z, w) + b


@pytest.mark.slow
@sweep_on("jax", "eager")
def test_fixed_point_of_a_linear_map(run):
    w, b, dy = random(3, 3) / 4, random(2, 3, seed=1), 1e-9 * random(2, 3, seed=2)
    solve, inverse = mg.ops.fixed_point.with_options(fn=affine), np.linalg.inv(np.eye(3) - w)
    both = mg.value_and_grad(lambda w, b: solve(ops.zeros_like(b), (w, b)) * tensor(dy), (0, 1))
    y, (dw, db) = run(both)(tensor(w), tensor(b))
    close(1e9 * y, 1e9 * dy * (b @ inverse), 1e-5)
    close(1e9 * db, 1e9 * dy @ inverse.T, 1e-5)
    close(1e9 * dw, 1e9 * (b @ inverse).T @ dy @ inverse.T, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [3, 0.99])
def test_a_fixed_point_that_does_not_converge_has_no_gradient(slope):
    options = {"fn": lambda z, b: slope * z + b, "max_iterations": 100, "on_limit": "nan"}
    y, db = mg.value_and_grad(lambda b: mg.ops.fixed_point(1.0, (b,), **options))(0.0)
    assert np.isnan([numpy(y), numpy(db)]).all()


def scaled(z, a, x):
    return a * z + x


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@sweep_on("jax tensorflow", "1", "100000000.0")
def test_each_entry_of_a_fixed_point_converges_at_its_own_scale(scale):
    x = tensor(scale * np.array([1e4, 0.01]))
    both = mg.value_and_grad(lambda a: mg.ops.fixed_point(ops.zeros(2), (a, x), fn=scaled))
    # Thousands of iterations are slow eagerly, so only one case runs that way.
    z, slope = (both if scale == 1 else compiled(both))(tensor([0.1, 0.99]))
    close(numpy(z) / scale / [1e4 / 0.9, 1], [1, 1], 3e-4)
    close(numpy(slope) / scale / [1e4 / 0.81, 100], [1, 1], 1e-3)


@pytest.mark.slow
@sweep_on("tensorflow")
def test_an_entry_that_tends_to_zero_converges_in_good_time():
    calls = []

    def halve(z):
        calls.append(1)
        return z * tensor([0.5, 0.5]) + tensor([0, 1])

    close(mg.ops.fixed_point(ops.ones(2), fn=halve), [0, 2], 1e-5)
    assert len(calls) < 100
    close(mg.ops.fixed_point(ops.ones(1), fn=lambda z: 0.98 * z), [0], 1e-6)


def test_the_second_derivative_of_a_fixed_point():
    root = mg.ops.fixed_point.with_options(fn=lambda z, a: (z + a / z) / 2)
    close(mg.grad(mg.grad(lambda a: root(1.0, (a,))))(4.0), -1 / 32)


def test_repeated_gradients_of_a_fixed_point_leave_no_plans():
    plans, counts = declaration_of(op_named("multigrad.fixed_point")).plans, []
    for _ in range(3):
        mg.grad(lambda x: mg.ops.fixed_point(0.0, (0.0, x), fn=scaled))(1.0)
        gc.collect()
        counts.append(len(plans))
    assert counts[-1] <= counts[0]


@sweep_on("jax")
def test_a_change_that_travels_through_a_small_row_is_not_taken_for_rounding():
    a, x = np.zeros((21, 21)), np.r_[1e4, 1e-3, np.zeros(19)]
    a[0, 0], a[1:, 1:] = 0.1, 0.9 * np.roll(np.eye(20), 1, 0)
    z = mg.ops.fixed_point(
        ops.zeros(21), (tensor(a), tensor(x)), fn=lambda z, a, x: ops.sum(a * z, 1) + x
    )
    close(numpy(z) / np.linalg.solve(np.eye(21) - a, x), np.ones(21), 1e-4)


@pytest.mark.slow
def test_a_repeated_eager_call_is_not_compiled_again_but_sees_each_change():
    def solve(a):
        return mg.ops.fixed_point(ops.zeros_like(a), (a,), fn=lambda z, a: rate * z + a)

    for rate in (0.5, 0.75):
        close(mg.grad(solve)(tensor(X)), np.full_like(X, 1 / (1 - rate)), 1e-4)
    close(solve(tensor(X)), 4 * X, 1e-4)
    assert compilations(lambda: (solve(tensor(X)), mg.grad(solve)(tensor(X)))) == 0


@pytest.mark.slow
@sweep_on("jax tensorflow")
def test_a_solve_trains_under_jit_compile():
    x = keras.Input((1,))
    a = (dense := keras.layers.Dense(1, use_bias=False, kernel_initializer="ones"))(x)
    model = keras.Model(x, mg.ops.fixed_point(x, (a,), fn=lambda z, a: z / 2 + a))
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
    close(dense.kernel, [[1 - 0.1 * 8]], 1e-5)  # The solution is 2a, so the loss is 4a².
