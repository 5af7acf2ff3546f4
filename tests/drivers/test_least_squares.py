"""`least_squares` on each engine: residuals and their Jacobian reach the solver."""

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from problems import MEASURED, SPOILED, T, curve_fit, robust_fit
from sample_ops import declare
from scipy import optimize
from support import close, tensor


def decay(p, dtype="float64"):
    return p[0] * ops.exp(-p[1] * tensor(T, dtype)) + p[2] - tensor(MEASURED, dtype)


def test_a_curve_fit_and_its_covariance_match_scipy_s(float64):
    result, (x, covariance) = mg.least_squares(decay, np.float64([1, 1, 0])), curve_fit()
    close(result["x"], x, 1e-7)
    np.testing.assert_allclose(result.covariance, covariance, 1e-5)
    close(result.fun, np.sum((x[0] * np.exp(-x[1] * T) + x[2] - MEASURED) ** 2), 1e-10)
    close(result.jac, np.zeros(3), 1e-6)
    assert result.nfev <= 12


def test_the_unknowns_and_the_residuals_may_be_nests():
    def residual(p):
        r = decay([p["a"] * 1e6, *ops.unstack(p["rest"])], "float32")
        return {"head": r[:5], "tail": [r[5:]]}

    result = mg.least_squares(residual, {"a": 1e-6, "rest": np.float32([1, 0])})
    assert result.success and result.x["rest"].dtype == np.float32
    close(np.append(result.x["a"] * 1e6, result.x["rest"]), curve_fit()[0], 1e-3)


def test_a_robust_fit_takes_nests_bounds_and_a_callback():
    def residual(p):
        r = p["a"] * ops.exp(-p["rest"][0] * tensor(T)) + p["rest"][1] - tensor(SPOILED)
        return {"head": r[0], "tail": [ops.reshape(r[1:], (29, 1))]}

    start, seen = {"a": 1.0, "rest": np.float32([1, 0.1])}, []
    result = mg.least_squares(
        residual,
        start,
        bounds=mg.Bounds(0, 2.75),
        loss="cauchy",
        f_scale=0.05,
        callback=seen.append,
    )
    expected = robust_fit("cauchy", 0.05, bounds=(0, 2.75))
    assert result.success and result.x["a"] == 2.75
    close(result.x["rest"], expected.x[1:], 1e-3)
    close(result.fun, 2 * expected.cost, 1e-5)
    close(result.residuals["tail"][0], expected.fun[1:, None], 1e-3)
    first = seen[0]
    close(first.residuals["head"], first.x["a"] + first.x["rest"][1] - SPOILED[0], 1e-5)


def test_a_complex_residual_is_an_outlier_by_its_modulus():
    z = np.complex64([1 + 2j, 1.2 + 1.9j, 0.9 + 2.2j, 9 + 2.5j, -3 - 7j])

    def residual(w):
        return [ops.real(w) - 3, ops.subtract(w, z)]

    def moduli(p):
        return np.append(p[0] - 3, abs(p @ [1, 1j] - z))

    result = mg.least_squares(residual, np.complex64(0), loss="soft_l1", f_scale=0.3)
    expected = optimize.least_squares(moduli, [0, 0], loss="soft_l1", f_scale=0.3, ftol=1e-14)
    close(result.x, expected.x @ [1, 1j], 1e-3)
    close(result.fun, 2 * expected.cost, 1e-5)
    close(result.residuals[1], result.x - z)


def test_the_unknowns_and_the_residuals_may_be_complex():
    z = np.complex64([1 + 2j, -3j])
    result = mg.least_squares(lambda w: ops.subtract(w * w, z), np.complex64([1, 1]))
    close(result.x**2, z, 1e-5)


@pytest.mark.parametrize(("signature", "width"), [("(3)->(30)", 3), ("()->()", 1)])
def test_a_jacobian_costs_one_set_of_differences(float64, signature, width):
    calls = []

    @mg.host_op(signature, gradient=mg.FiniteDifference(), vectorized=True)
    def black_box(x):
        calls.append(1)
        return np.exp(x) if width == 1 else x[0] * np.exp(-x[1] * T) + x[2]

    def residual(p):
        return (
            p[0] * black_box(-p[1] * tensor(T, "float64")) + p[2] if width == 1 else black_box(p)
        ) - tensor(MEASURED, "float64")

    result = mg.least_squares(residual, np.float64([1, 1, 0]))
    close(result.x, curve_fit()[0], 1e-6)
    assert len(calls) <= result.nfev + result.njev * (1 + 2 * width)


def test_a_difference_may_not_dwarf_its_unknown():
    t = np.linspace(0, 4000, 21)
    model = mg.host_op("(2)->(21)", gradient=mg.FiniteDifference())(
        lambda p: p[0] * np.exp(-p[1] * t)
    )
    measured = tensor(3 * np.exp(-0.0008 * t))
    result = mg.least_squares(lambda p: model(p) - measured, np.float32([1, 0.001]))
    assert result.success, result.message
    close(result.x / [3, 0.0008], [1, 1], 1e-5)


def test_an_infinite_slope_times_zero_is_no_obstacle():
    t = np.linspace(0, 5, 21)
    measured = tensor(3 * np.exp(-((t / 2) ** 0.6)))
    result = mg.least_squares(
        lambda p: p[0] * ops.exp(-ops.power(tensor(t) / p[1], p[2])) - measured,
        np.float32([1, 1, 1]),
    )
    assert result.success, result.message
    close(result.x, [3, 2, 0.6], 1e-4)


def test_a_sum_that_is_all_rounding_is_a_success(float64):
    def trigonometric(x):  # Problem 26 of Moré, Garbow and Hillstrom.
        return 10 - ops.sum(ops.cos(x)) + ops.arange(1.0, 11) * (1 - ops.cos(x)) - ops.sin(x)

    result = mg.least_squares(trigonometric, np.full(10, 0.1))
    assert result.success and result.fun < 1e-28, result


def test_residuals_through_dropout_are_refused():
    dropout = keras.layers.Dropout(0.5)
    with pytest.raises(mg.Refusal, match=r"as dropout does.*`training=False`"):
        mg.least_squares(lambda p: dropout(p, training=True) - 1, ops.zeros(2))
    close(mg.least_squares(lambda p: dropout(p, training=False) - 1, ops.zeros(2)).x, [1, 1])


def test_half_precision_in_the_start_is_refused():
    with pytest.raises(ValueError, match="half precision, and `x0` uses float16"):
        mg.least_squares(lambda p: p, np.ones(2, "float16"))


def test_a_callback_stops_a_run():
    result = mg.least_squares(lambda p: p**3 - 8, 1.0, callback=lambda _: True)
    assert (result.status, result.nit) == (99, 1)


def test_the_jacobian_follows_an_op_s_own_backward():
    backwards = declare(lambda x: x * 1, lambda dy: -dy)
    wrong = mg.least_squares(lambda p: backwards(p) - 3, np.float32([1, 1, 0]))
    assert (wrong.status, wrong.success, wrong.x.tolist()) == (2, False, [1, 1, 0])


def test_the_coarsest_dtype_sets_the_precision(float64):
    y = tensor(3 * np.exp(-0.8 * T) + 0.5 + 1e-7 * np.sin(9 * T))
    result = mg.least_squares(
        lambda p: (
            ops.cast(p[0] * ops.exp(-p[1] * tensor(T, "float64")) + p[2], "float32")
            - ops.cast(y, "float32")
        ),
        np.float64([1, 1, 0]),
    )
    assert result.success, result.message
    close(result.x, [3, 0.8, 0.5], 1e-5)
    with pytest.raises(ValueError, match="half precision, and a residual uses bfloat16"):
        mg.least_squares(lambda p: ops.cast(p, "bfloat16"), np.ones(2))


@pytest.mark.parametrize(
    ("residual", "settings", "message"),
    [
        (lambda p: ops.log(p - 1), {}, "not finite: residual 0 is -inf"),
        (lambda p: ops.sqrt(p - 1), {}, r"Jacobian is not finite for residual 0 and x0\[0\]"),
        (lambda p: 1.0, {}, "Return floats"),
        (lambda p: p[:0], {}, "no entries"),
        (
            lambda p: ops.tile(p, 50),
            {"max_matrix_bytes": 100},
            "100-by-2 matrix.*`max_matrix_bytes`",
        ),
        (lambda p: p, {"bounds": (0, 1)}, "multigrad.Bounds"),
        (lambda p: p, {"loss": "mse"}, '`loss` must be "linear", .* not .mse.'),
        (lambda p: p, {"loss": np.log1p}, "`loss` must be .* use `multigrad.minimize`"),
        (lambda p: p, {"f_scale": 0}, "`f_scale` must be a finite number above 0, not 0"),
        (lambda p: p, {"f_scale": np.ones(2)}, "`f_scale`.*divide each residual by its own"),
    ],
)
def test_mistakes_are_named(residual, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.least_squares(residual, ops.ones(2), **settings)
