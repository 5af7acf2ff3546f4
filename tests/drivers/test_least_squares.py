import warnings

import multigrad as mg
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from problems import PROBLEMS, c
from sample_ops import declare
from scipy import optimize
from support import close, tensor

T = np.linspace(0, 4, 30)
Y = 3 * np.exp(-0.8 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 30)


def decay(p, dtype="float64"):
    return p[0] * ops.exp(-p[1] * tensor(T, dtype)) + p[2] - tensor(Y, dtype)


def curve_fit(**settings):
    def curve(t, a, k, b):
        return a * np.exp(-k * t) + b

    return optimize.curve_fit(curve, T, Y, [1, 1, 0], xtol=1e-14, ftol=1e-14, **settings)


@pytest.mark.parametrize("number", range(len(PROBLEMS)))
def test_the_classic_problems(float64, number):
    residual, start, minima = PROBLEMS[number]
    result = mg.least_squares(residual, np.float64(start))
    assert result.success and result.status == 0, result.message
    assert any(result.fun == pytest.approx(each, rel=1e-5, abs=1e-20) for each in minima)
    assert result.history == sorted(result.history, reverse=True)


def test_a_curve_fit_and_its_covariance(float64):
    result, (x, covariance) = mg.least_squares(decay, np.float64([1, 1, 0])), curve_fit()
    close(result["x"], x, 1e-7)
    np.testing.assert_allclose(result.covariance, covariance, 1e-5)
    close(result.fun, np.sum((x[0] * np.exp(-x[1] * T) + x[2] - Y) ** 2), 1e-10)
    close(result.jac, np.zeros(3), 1e-6)
    assert result.nfev <= 12


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_float32_at_any_scale_and_with_nests(scale):
    def residual(p):
        r = scale * decay([p["a"] * 1e6, *ops.unstack(p["rest"])], "float32")
        return {"head": r[:5], "tail": [r[5:]]}

    result = mg.least_squares(residual, {"a": 1e-6, "rest": np.float32([1, 0])})
    assert result.success and result.x["rest"].dtype == np.float32
    close(np.append(result.x["a"] * 1e6, result.x["rest"]), curve_fit()[0], 1e-3)


def test_a_long_step_does_not_strand_a_rate(float64):
    t = c(np.arange(1.0, 9))
    result = mg.least_squares(
        lambda p: p[0] * (1 - ops.exp(-p[1] * t)) - 500 * (1 - ops.exp(-t / 2)), np.ones(2)
    )
    close(result.x, [500, 0.5], 1e-8)


def test_a_rank_deficient_jacobian_converges_and_says_so(float64):
    result = mg.least_squares(lambda p: decay([p[0] * p[3], p[1], p[2]]), np.ones(5))
    assert result.success and np.isinf(result.covariance).all() and result.x[4] == 1
    close(result.x[0] * result.x[3], curve_fit()[0][0], 1e-6)


@settings(max_examples=6)
@given(st.sampled_from([(9, 4), (130, 110), (20, 110), (3, 5)]), st.booleans(), st.integers(0, 99))
def test_linear_problems_of_each_form_with_and_without_bounds(shape, is_bounded, seed):
    random = np.random.default_rng(seed)
    a, b = (
        random.normal(size=shape).astype("float32"),
        random.normal(size=shape[0]).astype("float32"),
    )
    limits = (-0.05, 0.1) if is_bounded else (-np.inf, np.inf)
    result = mg.least_squares(
        lambda x: ops.matmul(a, x) - tensor(b), ops.zeros(shape[1]), bounds=mg.Bounds(*limits)
    )
    assert result.success, result.message
    close(
        result.fun, 2 * optimize.lsq_linear(np.float64(a), np.float64(b), limits, "bvls").cost, 1e-4
    )


def test_bounds_are_never_crossed(float64):
    seen = []
    spy = mg.host_op("(n)->(n)")(lambda p: seen.append(p) or p)
    spy.jvp(lambda dx: dx)
    lower, upper = [0, 1, -np.inf], [2.9, 5, np.inf]
    result = mg.least_squares(
        lambda p: decay(spy(p)), np.float64([9, -1, 0]), bounds=mg.Bounds(lower, upper)
    )
    close(result.x, curve_fit(bounds=(lower, upper))[0], 1e-6)
    assert result.success and result.x[1] == 1 and seen[0].tolist() == [2.9, 1, 0]
    assert (np.array(seen) >= lower).all() and (np.array(seen) <= upper).all()


@pytest.mark.parametrize(("signature", "width"), [("(3)->(30)", 3), ("()->()", 1)])
def test_a_jacobian_costs_one_set_of_differences(float64, signature, width):
    calls = []

    @mg.host_op(signature, gradient=mg.FiniteDifference(), vectorized=True)
    def black_box(x):
        calls.append(1)
        return np.exp(x) if width == 1 else x[0] * np.exp(-x[1] * T) + x[2]

    def residual(p):
        return (p[0] * black_box(-p[1] * c(T)) + p[2] if width == 1 else black_box(p)) - c(Y)

    result = mg.least_squares(residual, np.float64([1, 1, 0]))
    close(result.x, curve_fit()[0], 1e-6)
    assert len(calls) <= result.nfev + result.njev * (1 + 2 * width)


def test_complex_values():
    z = np.complex64([1 + 2j, -3j])
    result = mg.least_squares(lambda w: ops.subtract(w * w, z), np.complex64([1, 1]))
    close(result.x**2, z, 1e-5)


def test_how_a_run_ends():
    def run(residual=lambda p: decay(p, "float32"), **settings):
        return mg.least_squares(residual, np.float32([1, 1, 0]), **settings)

    assert (run(max_iterations=1).status, run(callback=lambda _: True).status) == (1, 99)
    assert np.abs(run(tolerance=0.1).jac).max() <= 0.1 < np.abs(run(max_iterations=0).jac).max()
    assert "precision floor" in run(tolerance=0).message
    backwards = declare(lambda x: x * 1, lambda dy: -dy)
    wrong = run(lambda p: backwards(p) - 3)
    assert (wrong.status, wrong.success, wrong.x.tolist()) == (2, False, [1, 1, 0])


@pytest.mark.parametrize(
    ("residual", "settings", "message"),
    [
        (lambda p: ops.log(p - 1), {}, "not finite: residual 0 is -inf"),
        (lambda p: ops.sqrt(p - 1), {}, "Jacobian is not finite"),
        (lambda p: 1.0, {}, "Return floats"),
        (lambda p: p[:0], {}, "no entries"),
        (
            lambda p: ops.tile(p, 50),
            {"max_matrix_bytes": 100},
            "100-by-2 matrix.*`max_matrix_bytes`",
        ),
        (lambda p: p, {"bounds": (0, 1)}, "multigrad.Bounds"),
    ],
)
def test_mistakes_are_named(residual, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.least_squares(residual, ops.ones(2), **settings)


def test_a_large_offset_does_not_hide_the_other_unknowns():
    result = mg.least_squares(
        lambda p: p[0] + p[1] * ops.exp(-p[2] * tensor(T)) - tensor(1e5 + 3 * np.exp(-0.8 * T)),
        np.float32([1e5, 2, 1]),
    )
    assert result.success
    np.testing.assert_allclose(result.x - [1e5, 0, 0], [0, 3, 0.8], atol=0.02)


@pytest.mark.parametrize("large", [1e6, 1e12])
@pytest.mark.parametrize("sign", [1, -1], ids=["right", "wrong Jacobian"])
def test_each_unknown_is_judged_by_its_own_size(large, sign):
    same = declare(lambda x: x * 1, lambda dy: sign * dy)
    result = mg.least_squares(lambda p: [p[0] - large, same(p[1]) - 1], np.float32([large, 0]))
    assert result.success == (sign == 1)
    close(result.x[1], max(sign, 0), 1e-5)


@pytest.mark.parametrize("edge", [0, 1])
def test_a_minimum_on_a_bound_where_the_slope_is_infinite(edge):
    def residual(p):
        return [ops.sqrt(p[0] - edge) + 1, ops.exp(p[1]) - 20]

    result = mg.least_squares(residual, np.float32([edge + 1, 2]), bounds=mg.Bounds(edge))
    assert result.success, result.message
    close(result.x, [edge, np.log(20)], 1e-3)


def test_a_step_onto_such_a_bound_does_not_stay_there():
    def residual(p):
        return [ops.sqrt(p[0]) - p[1], 10 * (ops.exp(0.5 - p[1]) - 1)]

    for start in ([4, 0.5], [1, -4], [9, -0.3]):
        result = mg.least_squares(residual, np.float32(start), bounds=mg.Bounds([0, None]))
        assert result.success, result.message
        close(result.x, [0.25, 0.5], 1e-4)


@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_a_start_that_was_moved_onto_a_bound_is_named(driver):
    with pytest.raises(
        ValueError, match=r"not finite.*on its bound, 0,.*outside the bounds is moved"
    ):
        driver(lambda p: ops.sqrt(p) + 1, -1.0, bounds=mg.Bounds(0))


def test_the_coarsest_dtype_sets_the_precision(float64):
    y = tensor(3 * np.exp(-0.8 * T) + 0.5 + 1e-7 * np.sin(9 * T))
    result = mg.least_squares(
        lambda p: ops.cast(p[0] * ops.exp(-p[1] * c(T)) + p[2], "float32") - ops.cast(y, "float32"),
        np.float64([1, 1, 0]),
    )
    assert result.success, result.message
    close(result.x, [3, 0.8, 0.5], 1e-5)
    with pytest.raises(ValueError, match="half precision, and a residual uses bfloat16"):
        mg.least_squares(lambda p: ops.cast(p, "bfloat16"), np.ones(2))


@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_a_float64_start_is_kept_or_warned_of(driver):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = driver(ops.square, np.array(1.0), max_iterations=0)
    is_warned = any("set_x64_mode" in str(each.message) for each in caught)
    assert is_warned == (result.x.dtype != np.float64)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("driver", [mg.least_squares, mg.minimize])
def test_numpy_in_the_function_points_to_host_ops(driver):
    with pytest.raises((TypeError, RuntimeError), match=r"For NumPy, use `multigrad\.host_op`"):
        driver(lambda p: np.exp(p) - 2, 1.0)


def test_a_result_reads_like_a_dict():
    result = mg.optimizers.Result(1.0, fun=2.0)
    assert "fun" in result and "hess" not in result and 0 not in result
    assert dict(result)["fun"] == 2 and list(result)[:2] == ["x", "fun"]
