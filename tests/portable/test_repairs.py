"""The conventions of `mg.portable`, and whether each backend needs each repair."""

import re
import sys

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.stock.repairs import REPAIRS
from scipy import ndimage, special
from support import BACKEND, close, native_grad, numpy, on_gpu, tensor
from survey import of_layers  # noqa: F401
from survey.cases import CASES
from survey.report import difference
from sweeps import sweep_on

pytestmark = pytest.mark.usefixtures("portable")
SELU = 1.0507009873554805 * 1.6732632423543772
INDICES = np.int32([0, 0, 0, 1])


def scattered(x, reduction):
    return ops.scatter_update(x[:2], INDICES[:, None], x[2:], reduction)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (ops.abs, [0, -1], [0, -1]),
        (ops.celu, [0], [1]),
        (ops.selu, [0], [SELU]),
        (ops.leaky_relu, [0], [0.2]),
        (ops.hard_tanh, [-1, 1, 2], [1, 1, 0]),
        (lambda x: ops.clip(x, 0, 1), [0, 1, 2], [1, 1, 0]),
        (lambda x: ops.maximum(x, 1.0) + 2 * ops.minimum(x, 2.0), [1, 2], [2.5, 2]),
        (ops.median, [2, 1, 2, 2, 5], [1 / 3, 0, 1 / 3, 1 / 3, 0]),
        (lambda x: ops.quantile(x, 0.25), [1, 3, 3], [0.5, 0.25, 0.25]),
        (lambda x: ops.segment_max(x, INDICES, 3)[:2], [2, 2, 1, 1], [0.5, 0.5, 0, 1]),
        (lambda x: ops.segment_min(x, INDICES, 3)[:2], [1, 1, 1, 3], [1 / 3, 1 / 3, 1 / 3, 1]),
        (lambda x: scattered(x, "max"), [2, 5, 2, 2, 1, 1], [1 / 3, 1, 1 / 3, 1 / 3, 0, 0]),
        (lambda x: scattered(x, "min"), [2, 5, 2, 2, 1, 5], [0, 0.5, 0, 0, 1, 0.5]),
        (ops.norm, [0, 0], [0, 0]),
        (ops.std, [2, 2], [0, 0]),
        (lambda x: ops.hypot(x[0], x[1]) + ops.arctan2(x[0], x[1]), [0, 0], [0, 0]),
        *[(getattr(ops, "sinc", None), [0, 1e-4], [0, -(np.pi**2) / 3e4])]
        * hasattr(ops, "sinc"),  # An older Keras lacks it.
        (lambda x: ops.power(x[0], x[1]) + ops.power(x[2], x[3]), [0, 0, -3, 2], [0, 0, -6, 0]),
        (ops.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda x: ops.sqrt(ops.where(x > 0, x, 0)), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: keras.losses.mean_absolute_error(tensor([1, 1]), x), [1, 2], [0, 0.5]),
        (lambda x: keras.losses.hinge(tensor([1, -1]), x), [1, 0], [-0.25, 0.5]),
    ],
)
def test_slopes_follow_the_conventions(function, x, slope):
    close(native_grad(function, tensor(x)), slope, 1e-5)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_index_of_an_extreme_is_that_of_a_nan(name):
    x = np.float32([[1, np.nan, 2], [np.nan, 1, np.nan], [3, 4, 0]])
    for axis in (None, -1):
        close(getattr(ops, name)(x, axis), getattr(np, name)(x, axis))


def test_eigh_takes_the_symmetric_part():
    def largest(x):
        return ops.eigh(x)[0][1]

    x = tensor([[2, 0], [2, 2]])
    close(largest(x), 3)
    if BACKEND == "mlx":
        with pytest.raises(mg.Refusal, match="MLX has no derivative of `Eigh`"):
            mg.grad(largest)(x)
    else:
        close(native_grad(largest, x), np.full((2, 2), 0.5), 1e-5)


@pytest.mark.parametrize("shapes", [[(), (), ()], [(2, 1), (3,), ()], [(0,), (2, 1), (0,)]])
def test_where_broadcasts_and_keeps_what_is_not_finite(shapes):
    choices = [0, 0.5], [np.inf, 1, -0.0], [np.nan, 2]
    arrays = [np.resize(x, shape) for x, shape in zip(choices, shapes, strict=True)]
    found = ops.where(*map(tensor, arrays))
    np.testing.assert_array_equal(numpy(found), np.float32(np.where(*arrays)), strict=True)


@pytest.mark.parametrize(("padding", "before"), [("valid", 0), ("same", 1)])
def test_a_max_pool_gives_the_gradient_to_the_first_largest_entry(padding, before):
    image = np.random.default_rng(0).integers(-2, 0, (5, 7)).astype(float)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, before, constant_values=-np.inf), (3, 3)
    )[::2, ::2]
    slope = np.zeros_like(image)
    for place in np.ndindex(windows.shape[:2]):
        slope[tuple(2 * np.array(place) - before + divmod(windows[place].argmax(), 3))] += 1

    def pool(x):
        return ops.max_pool(x[None, ..., None], 3, 2, padding)[0, ..., 0]

    close(pool(tensor(image)), windows.max((2, 3)))
    close(native_grad(pool, tensor(image)), slope)


def test_the_nodes_of_a_functional_model_are_repaired_too():
    x = keras.Input((1,))
    model = keras.Model(x, ops.leaky_relu(x) + ops.abs(x) + 2 * ops.maximum(x, 0.0) + ops.selu(x))
    close(native_grad(model, tensor([[0]])), [[0.2 + 0 + 1 + SELU]], 1e-5)


@pytest.mark.parametrize(
    ("loss", "target", "activation", "slope"),
    [
        ("binary_crossentropy", [[0]], "sigmoid", [1]),
        ("categorical_crossentropy", [[0, 1]], "softmax", [1, -1]),
        ("sparse_categorical_crossentropy", [1], "softmax", [1, -1]),
    ],
)
def test_a_saturated_probability_keeps_its_loss_and_slope_in_fit(loss, target, activation, slope):
    logits = np.float32([20, 0][: len(slope)])
    dense = keras.layers.Dense(len(slope), activation, bias_initializer=lambda *_, **__: logits)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(1.0), loss)
    close(model.fit(np.zeros((1, 1)), np.array(target), verbose=0).history["loss"], [20])
    close(logits - numpy(dense.bias), slope)


def test_a_cross_entropy_takes_no_logits_from_an_activation_of_another_kind():
    x, y = np.array([[0.5, -1], [2, 1]]), np.eye(2)
    p = special.softmax(x, 0)
    close(
        ops.binary_crossentropy(tensor(y), ops.softmax(tensor(x), 0)),
        -np.log(np.where(y, p, 1 - p)),
    )
    close(
        ops.categorical_crossentropy(tensor(y), ops.softmax(tensor(x), 0)),
        -np.log(p.diagonal() / p.sum(1)),
    )


def test_a_probability_that_was_changed_in_place_has_no_logits():
    p = ops.sigmoid(tensor([0]))
    p *= 0.5
    close(ops.binary_crossentropy(tensor([1]), p), [np.log(4)])


def test_a_probability_with_an_assigned_entry_has_no_logits():
    p = ops.sigmoid(tensor([0]))
    if BACKEND in ("jax", "tensorflow"):
        with pytest.raises(TypeError, match="item assignment"):
            p[0] = 0.25
    else:
        p[0] = 0.25
        close(ops.binary_crossentropy(tensor([1]), p), [np.log(4)])


def test_a_later_change_of_the_logits_does_not_reach_the_loss():
    p = ops.sigmoid(x := tensor([0]))
    x += 1
    close(ops.binary_crossentropy(tensor([1]), p), [np.log(2)])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles_are_exact_at_places_that_are_whole_or_halves(method, dtype):
    x, places = np.arange(22).reshape(11, 2) ** 2, np.arange(21) / 2
    below, above = x[np.floor(places).astype(int)], x[np.ceil(places).astype(int)]
    sides = {"lower": below, "higher": above, "nearest": x[np.round(places).astype(int)]}
    found = ops.quantile(tensor(x, dtype), [each / 20 for each in range(21)], 0, method)
    close(found, sides.get(method, (below + above) / 2))


@pytest.mark.parametrize("fill", ["constant", "nearest", "wrap", "mirror", "reflect"])
def test_a_warp_is_scipy_s_and_its_gradient_the_transpose(fill):
    a = [1.3, 0.2, -2.1, -0.3, 0.8, 1.4, 0.02, -0.01]
    y, x = np.mgrid[:4, :5]
    places = np.array([a[3] * x + a[4] * y + a[5], a[0] * x + a[1] * y + a[2]]) / (
        a[6] * x + a[7] * y + 1
    )
    mode = f"grid-{fill}" if fill in ("constant", "wrap") else fill
    matrix = np.stack(
        [
            ndimage.map_coordinates(e, places, order=1, mode=mode)
            for e in np.eye(20).reshape(20, 4, 5)
        ]
    )
    image, weights = np.random.default_rng(0).normal(size=(2, 4, 5))

    def warped(x):
        return ops.image.affine_transform(x[..., None], tensor(a), fill_mode=fill)[..., 0]

    close(warped(tensor(image)), np.tensordot(image.ravel(), matrix, 1), 1e-5)
    slope = native_grad(lambda x: warped(x) * tensor(weights), tensor(image))
    close(slope, np.tensordot(matrix, weights).reshape(4, 5), 1e-5)


def test_bicubic_resizing_keeps_a_parabola():
    """Of Keys's kernels, only that with a = −0.5 does."""
    image, places = (np.arange(8.0) ** 2)[:, None, None], np.arange(20) * 0.4 - 0.3
    close(
        numpy(ops.image.resize(tensor(image), (20, 1), "bicubic"))[4:16, 0, 0],
        places[4:16] ** 2,
        1e-5,
    )


def test_a_query_that_sees_no_key_takes_the_mean_and_no_gradient():
    x, mask = (
        tensor(np.arange(4.0).reshape(1, 2, 1, 2)),
        np.array([[[[False, False], [True, False]]]]),
    )
    close(ops.dot_product_attention(x, x, x, mask=tensor(mask, "bool"))[0, :, 0], [[1, 2], [0, 1]])
    slope = native_grad(lambda x: ops.dot_product_attention(x, x, x, mask=tensor(mask, "bool")), x)
    close(slope[0, :, 0], [[1.5, 1.5], [0.5, 0.5]])


# By row, the survey's cases that show what it mends, if they don't just bear its name.
WITNESSES = {
    "numpy.where": ["ops.where, steep"],
    "numpy.sinc": ["ops.sinc, near zero"],
    "numpy.clip": ["ops.clip, by tensors"],
    "numpy.max": ["ops.max, initial"],
    "numpy.min": ["ops.min, initial"],
    "numpy.quantile": ["ops.quantile, linear"],
    "numpy.nanquantile": ["ops.nanquantile, linear"],
    "numpy.ravel": ["ops.binary_crossentropy, after nothing"],
    "numpy.percentile": ["ops.percentile, ties"],
    "numpy.nanpercentile": ["ops.nanpercentile, ties"],
    "numpy.argmax": ["ops.argmax, gaps"],
    "numpy.fmax": ["ops.fmax", "ops.fmax, gaps"],
    "numpy.median": ["ops.median, ties"],
    "numpy.nanmedian": ["ops.nanmedian, ties"],
    "numpy.std": ["ops.std, ties"],
    "numpy.nanstd": ["ops.nanstd, gaps"],
    "linalg.norm": ["ops.norm, ties"],
    "linalg.det": ["ops.det, singular"],
    "linalg.eigh": ["ops.eigh, lopsided"],
    "linalg.cholesky": ["ops.cholesky, lopsided"],
    "math.segment_max": ["ops.segment_max, empty", "ops.segment_max, ties"],
    "math.segment_min": ["ops.segment_min, empty", "ops.segment_min, ties"],
    "core.scatter_update": ["ops.scatter_update, None"],
    "nn.max_pool": ["ops.max_pool, 3D ties"],
    "nn.adaptive_max_pool": ["ops.adaptive_max_pool, ties", "ops.adaptive_max_pool, 3D ties"],
    "nn.one_hot": ["layers.ContrastLimitedAdaptiveHistogramEqualization"],
    "nn.sigmoid": ["ops.binary_crossentropy, saturated"],
    "nn.softmax": ["ops.categorical_crossentropy, saturated"],
    "nn.binary_crossentropy": [
        "ops.binary_crossentropy, after softmax",
        "ops.binary_crossentropy, saturated",
    ],
    "nn.categorical_crossentropy": [
        "ops.categorical_crossentropy, after sigmoid",
        "ops.categorical_crossentropy, saturated",
    ],
    "nn.sparse_categorical_crossentropy": [
        "ops.sparse_categorical_crossentropy, after sigmoid",
        "ops.sparse_categorical_crossentropy, saturated",
    ],
    "nn.dot_product_attention": ["ops.dot_product_attention, rows masked whole"],
    "nn.ctc_decode": ["ops.ctc_decode, greedy", "ops.ctc_decode, beam_search"],
    "image.affine_transform": ["ops.image.affine_transform, projective"],
    "image.perspective_transform": ["ops.image.perspective_transform, bilinear"],
    "image.map_coordinates": ["ops.image.map_coordinates, nearest ties"],
    "image.resize": ["ops.image.resize, bicubic 9"],
    "image.rgb_to_hsv": ["ops.image.rgb_to_hsv, ties"],
    "image.hsv_to_rgb": ["ops.image.hsv_to_rgb, ties"],
}
NEEDED_ELSEWHERE = {("jax", "core.scatter_update")}  # On a GPU.
if BACKEND == "jax" and sys.modules["jax"].__version_info__ >= (0, 11):
    NEEDED_ELSEWHERE.add(("jax", "numpy.sinc"))  # On an older JAX, which has no series near zero.
if BACKEND == "torch":  # Version 2.14 changed the slopes at some kinks.
    is_new = sys.modules["torch"].__version__ >= "2.14"
    NEEDED_ELSEWHERE.add(("torch", "numpy.ldexp" if is_new else "image.hsv_to_rgb"))
IN_FLOAT64 = (
    "nn.gelu",
    "nn.hard_sigmoid",
    "nn.leaky_relu",
    "nn.dot_product_attention",
    "image.perspective_transform",
)


@pytest.mark.slow
@pytest.mark.parametrize("hook", REPAIRS, ids=lambda hook: hook.name)
@sweep_on("jax", "nn.ctc_decode", "image.elastic_transform", "numpy.histogram")
def test_a_backend_gets_the_repairs_that_change_its_results_and_no_others(hook, request):
    if is_wide := hook.name in IN_FLOAT64 and BACKEND != "mlx":  # MLX has no float64.
        request.getfixturevalue("float64")
    names = WITNESSES.get(hook.name, [re.sub(r"^(?!image)\w+\.|^", "ops.", hook.name, count=1)])

    errors = set()

    def changes(name):
        runs = {}
        for side, handler in (("stock", lambda f, *a, **k: f(*a, **k)), ("mended", REPAIRS[hook])):
            with hook.everywhere(handler):
                try:
                    runs[side] = CASES[name](BACKEND == "jax")
                except RuntimeError:
                    if side == "stock" and on_gpu():  # As Keras's `histogram` does on torch.
                        return False
                    raise
        errors.update(side for side, arrays in runs.items() if "error" in arrays)
        # An error is no silent difference, so no repair has to mend it.
        runs = {
            side: {k: x for k, x in arrays.items() if k != "error"} for side, arrays in runs.items()
        }
        return difference(runs, 1e-10 if is_wide else 1e-4)

    # One list serves every device and version, so a repair may be idle on some.
    if any(map(changes, names)):
        assert hook.name not in plugin().needless_repairs
    elif not (on_gpu() or errors == {"stock"} or (BACKEND, hook.name) in NEEDED_ELSEWHERE):
        assert hook.name in plugin().needless_repairs


@sweep_on("jax", "eager")
def test_the_last_update_of_a_place_wins(run, request):
    request.addfinalizer(mg.portable().close)
    random = np.random.default_rng(0)
    indices = random.integers(0 if BACKEND == "tensorflow" else -2, 2, (500, 2))
    start, updates = random.normal(size=(3, 4, 2)), random.normal(size=(500, 2))
    wanted, winners = start.copy(), np.full((3, 4), -1)
    for turn, place in enumerate(map(tuple, indices)):
        wanted[place], winners[place] = updates[turn], turn

    def update(x, new):
        return ops.scatter_update(x, tensor(indices, "int32"), new)

    close(run(update)(tensor(start), tensor(updates)), wanted)
    by_start, by_updates = mg.grad(update, (0, 1))(tensor(start), tensor(updates))
    close(by_start[..., 0], winners < 0)
    close(by_updates[:, 0], np.isin(np.arange(500), winners))
