"""Cases for `keras.ops` and `keras.activations`."""

import itertools

import numpy as np
from keras import ops

from survey.cases import case, normal, tied, unit

_SIZES = np.array([1e-6, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 6, 20, 80])
POINTS = np.concatenate([[0], _SIZES, -_SIZES])  # Zero, each kink and bound, and saturation.
PAIRS = np.array(list(itertools.product([0, 0.375, 1, 2, 30, -0.375, -1, -2], repeat=2))).T
M, V, SQUARE = normal(3, 4), normal(5), normal(3, 3) + 2 * np.eye(3)
POSITIVE_DEFINITE = SQUARE @ SQUARE.T
# A row of zeros, one with one zero, one of equal values, and two with ties at each end.
TIES = np.array([[0, 0, 0, 0], [1, 0, -2, 3], [2, 2, 2, 2], [3, 1, 3, 1], [-1, 2, 0.5, 2.0]])
GAPS = np.where(np.eye(5, 4) > 0, np.nan, TIES)
WHOLE = np.array([[7, -3, 0, 12], [2, 5, 1, 4]])
IMAGES, LABELS = unit(2, 6, 5, 3), np.array([0, 2, 1, 3, 3])
TARGETS = np.eye(4)[LABELS]


def each(names, *args, variant="", module="ops", **options):
    for name in names.split():
        case(f"{module}.{name}{variant and ', '}{variant}", *args, **options)


# One entry at a time.

ACTIVATIONS = (
    "celu elu gelu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh leaky_relu log_sigmoid relu "
    "relu6 selu sigmoid silu soft_shrink softplus softsign sparse_plus sparse_sigmoid squareplus swish "
    "tanh tanh_shrink"
)
each(
    f"{ACTIVATIONS} abs absolute angle arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conj "
    "conjugate copy cos cosh deg2rad erf erfc erfinv exp exp2 expm1 fabs floor i0 imag isfinite isinf "
    "isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not nan_to_num negative rad2deg "
    "real reciprocal round rsqrt sign signbit sin sinc sinh sqrt square stop_gradient tan trunc",
    POINTS,
    by_entry=True,
)
each(f"{ACTIVATIONS} exponential linear mish", POINTS, module="activations", by_entry=True)
for module in ("ops", "activations"):
    each("threshold", POINTS, 1.0, 0.25, module=module, by_entry=True)
    each("celu elu leaky_relu", POINTS, 0.5, variant="0.5", module=module, by_entry=True)
    each("gelu", POINTS, module == "activations", variant="other", module=module, by_entry=True)
    each("glu log_softmax softmax sparsemax", M, module=module)
    each("glu log_softmax softmax sparsemax", 20 * TIES, variant="ties", module=module)
    each("log_softmax softmax", normal(2, 3, 4), variant="two axes", module=module, axis=(1, 2))
for index, options in enumerate(
    [(0.1, 2.0, 0.5), (0, 2.0, 0), (0, 6, 0), (0.1, None, 0), (0, None, 1)]
):
    case(f"activations.relu, options {index}", POINTS, *options, by_entry=True)
case("ops.sinc, near zero", np.geomspace(1e-6, 0.1, 21), by_entry=True)
case("ops.clip", POINTS, -1.0, 2.0, by_entry=True)
case("ops.clip, by tensors", *PAIRS, np.full(64, 30.0), by_entry=True)
case("ops.round, decimals", np.array([0.25, 0.75, -1.25, 3.14]), 1)
case("ops.nan_to_num, gaps", np.array([np.nan, np.inf, -np.inf, 1]), 0.5, 9.0, -9.0)
each(
    "add arctan2 copysign divide divide_no_nan equal float_power floor_divide fmax fmin fmod gammainc "
    "greater greater_equal heaviside hypot isclose less less_equal logaddexp logaddexp2 logical_and "
    "logical_or logical_xor maximum minimum mod multiply nextafter not_equal polar power subtract "
    "true_divide",
    *PAIRS,
    by_entry=True,
)
each("maximum minimum fmax fmin", POINTS, 0.0, variant="number", by_entry=True)
each("maximum minimum fmax fmin", GAPS.ravel(), np.ones(20), variant="gaps", by_entry=True)
each("maximum minimum add multiply", TIES, TIES[3], variant="broadcast")
for exponent in (0, 0.5, 1, 2, 2.0, 3):
    case(f"ops.power, {exponent}", POINTS, exponent, by_entry=True)
case("ops.ldexp", normal(2, 4), WHOLE)
each("cast saturate_cast", np.array([0.5, 1.5, 2.7, -1.5, 100]), "int32")
case("ops.saturate_cast, beyond", np.array([-300.0, 300, 2.5]), "uint8")
case("ops.view", np.array([1, 2]), "int16")
each(
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift left_shift right_shift "
    "gcd lcm",
    *WHOLE,
)
each("floor_divide mod fmod power divide", *WHOLE, variant="integers")
each("bitwise_invert bitwise_not", WHOLE)
each("abs mean median sign sum var", WHOLE, variant="integers")

# Reductions and sorts.

SKIPPING = (
    "nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum "
    "nanvar"
)
ALONG_AN_AXIS = (
    f"{SKIPPING} all amax amin any argmax argmin argsort average count_nonzero cumprod cumsum diff flip "
    "logsumexp max mean median min norm normalize prod ptp rms_normalization layer_normalization sort "
    "std sum trapezoid var"
)
each(ALONG_AN_AXIS, M)
each(ALONG_AN_AXIS, TIES, variant="ties", axis=-1)
each("argmax argmin", GAPS, variant="gaps", axis=0)
each("median nanmedian sort max", TIES, variant="odd", axis=0)
each("median nanmedian max", TIES, variant="all ties")
each("median nanmedian", TIES[:3, :3], variant="odd ties", axis=(0, 1), keepdims=True)
each("quantile nanquantile percentile", TIES, [0.1, 0.5], 1, variant="several")
for method in ("lower", "higher", "nearest"):
    each(
        "percentile",
        np.arange(11.0),
        list(range(0, 101, 5)),
        None,
        method,
        variant=f"{method} on a place",
    )
each("quantile", np.arange(11), [0.05, 0.15, 0.25], None, "nearest", variant="integers")
each("quantile median", GAPS, 0, variant="with NaN")
each(SKIPPING, GAPS, variant="gaps", axis=-1)
each("max min", TIES, variant="initial", axis=-1, initial=2.0)
for method in ("linear", "lower", "higher", "midpoint", "nearest"):
    each("quantile nanquantile", TIES, 0.5, variant=method, axis=-1, method=method)
each("quantile nanquantile percentile nanpercentile", M, 0.3)
each("percentile nanpercentile", TIES, 30, variant="ties", axis=-1)
for order in (1, 3, np.inf, -np.inf):
    case(f"ops.norm, {order}", TIES, order, -1)
for order in ("fro", 1, 2, np.inf, "nuc"):
    case(f"ops.norm, matrix {order}", M, order, (0, 1))
case("ops.norm, zero matrix", 0 * M, "fro", (0, 1))
case("ops.normalize, 1", TIES, order=1)
case("ops.average, weights", M, 1, unit(4))
case("ops.moments", TIES, [1])
case("ops.allclose", M, M, is_traceable=False)
case("ops.top_k", M, 2)
case("ops.top_k, ties", TIES, 2)
case("ops.in_top_k", LABELS, TIES, 2)
case("ops.argpartition", V, 2)
case("ops.unique", TIES.ravel(), is_traceable=False)
case("ops.nonzero", TIES, is_traceable=False)
case("ops.isin", WHOLE, LABELS, is_traceable=False)
case("ops.bincount", LABELS, V, is_traceable=False)
case("ops.histogram", TIES.ravel(), 5, is_traceable=False)
case("ops.digitize", TIES, np.array([0.0, 1, 2]), is_traceable=False)
for side in ("left", "right"):
    case(f"ops.searchsorted, {side}", np.array([0.0, 1, 1, 2]), TIES[1], side)
SEGMENTS = "segment_max segment_min segment_prod segment_sum"
each(SEGMENTS, normal(5, 2), LABELS, 4)
each(SEGMENTS, TIES, np.array([0, 0, 1, 1, 1]), 2, variant="ties")
each(SEGMENTS, V, LABELS, 5, variant="empty")
each("segment_max segment_min", V[:3], np.array([0, 0, 2]), variant="uncounted", is_traceable=False)

# Shapes, places and new tensors.

each(
    "array convert_to_tensor diag diagflat diagonal fliplr flipud ndim ones_like ravel rot90 shape size "
    "trace transpose tril triu unstack zeros_like corrcoef cov",
    M,
)
each("column_stack concatenate dstack hstack stack vstack", [M, normal(3, 4, seed=1)])
each("array_split split", V[:4], 2)
each("dsplit hsplit vsplit", normal(2, 2, 2), 2)
each("expand_dims repeat roll full_like", M, 1)
each("moveaxis swapaxes", M, 0, 1)
each("reshape", M, (2, 6))
each("tile", M, (2, 1))
each("broadcast_to", M, (2, 3, 4))
each("squeeze", M[:1])
each("append", M, M)
each("meshgrid", V, M[0])
each("vander", V - V[0], 3)
each("get_item", M, 1)
each("rearrange", M, "a b -> b a")
each("take", M, np.array([2, -1, 0, 2]), 1)
each("take_along_axis", M, np.array([[1, 1], [0, -1], [2, 3]]), 1)
each("slice", M, (1, 1), (2, 2))
each("slice_update", M, (1, 1), normal(2, 2))
each("scatter", np.array([[0], [2], [0]]), V[:3], (4,))
each("scatter_update", V, np.array([[0], [2]]), normal(2))
for reduction in (None, "add", "max", "min", "mul"):
    case(
        f"ops.scatter_update, {reduction}",
        TIES[1],
        np.array([[0], [0], [3]]),
        TIES[3, 1:],
        reduction,
    )
each("where", TIES > 0, TIES, normal(5, 4))
case("ops.where, steep", POINTS, call=lambda f, x: ops.sqrt(f(x > 0, x, 0)), by_entry=True)
each("select", [TIES > 1, TIES > 0], [TIES, normal(5, 4)])
for mode in ("constant", "reflect", "symmetric"):
    case(f"ops.pad, {mode}", M, ((0, 0), (2, 1)), mode)
each("one_hot multi_hot", LABELS, 4)
each("one_hot", np.array([-1, 1]), 3, variant="negative")
each("unravel_index", LABELS, (2, 2))
each("bartlett blackman eye hamming hanning identity tri", 5, is_traceable=False)
each("kaiser", 5, 2.0, is_traceable=False)
each("ones zeros", (2, 3))
each("full", (2, 3), 0.1)
each("arange", 0, 1, 0.1)
each("geomspace linspace logspace", 0.1, 2.0, 5)

# Products, factors and signals.

each("dot matmul", M, normal(4, 2))
each("cdist inner kron vdot tensordot", M, normal(3, 4, seed=1))
each("cdist", TIES, TIES, variant="zeros")
each("outer correlate", V, normal(3))
for mode in ("same", "full"):
    case(f"ops.correlate, {mode}", V, normal(4), mode)
each("cross", SQUARE, normal(3, 3, seed=1))
each("einsum", "ij,kj->ik", M, TIES)
each("det inv lu_factor matrix_rank pinv slogdet", SQUARE)
each("det", np.array([[1.0, 2], [2, 4]]), variant="singular")
each("cholesky logdet", POSITIVE_DEFINITE)
each("cholesky", POSITIVE_DEFINITE, True, variant="upper")
each("cholesky_inverse", np.linalg.cholesky(POSITIVE_DEFINITE))
each("matrix_power", SQUARE, 3)
each("solve lstsq solve_triangular", SQUARE, M)
each("lstsq", M.T, normal(4, 2), variant="tall")
each("eig eigh", POSITIVE_DEFINITE, variant="vectors")
each("qr svd", SQUARE, variant="vectors")
# What mathematics does fix about these factors.
each("eigh", POSITIVE_DEFINITE, call=lambda f, x: (f(x)[0], f(x)[1] ** 2))
LOPSIDED = POSITIVE_DEFINITE + np.tri(3) / 4
each("cholesky", LOPSIDED, variant="lopsided")
each("eigh", LOPSIDED, variant="lopsided", call=lambda f, x: f(x)[0])
each("eig", POSITIVE_DEFINITE, call=lambda f, x: ops.sort(ops.real(f(x)[0])))
each("qr svd", SQUARE, call=lambda f, x: [y**2 for y in f(x)])
each("fft fft2 ifft2", (M, normal(3, 4, seed=1)))
each("rfft", M)
each("rfft", normal(2, 8), 6, variant="cropped")
each("irfft", (M, normal(3, 4, seed=1)))
each("stft", normal(2, 16), 4, 2, 8)
each("istft", (normal(2, 5, 5), normal(2, 5, 5, seed=1)), 4, 2, 8)
each("extract_sequences", V, 3, 1)
each("view_as_complex", normal(3, 2))
each(
    "view_as_real abs angle",
    normal(3, 2),
    variant="complex",
    call=lambda f, x: f(ops.view_as_complex(x)),
)

# Networks.

for padding, stride in (("valid", 1), ("same", 1), ("same", 2)):
    variant = f"{padding} {stride}"
    each("conv depthwise_conv", IMAGES, normal(2, 3, 3, 2), stride, padding, variant=variant)
    each("conv_transpose", IMAGES, normal(2, 3, 2, 3), stride, padding, variant=variant)
    kernels = normal(2, 2, 3, 1), normal(1, 1, 3, 2)
    each("separable_conv", IMAGES, *kernels, stride, padding, variant=variant)
    for size in (2, 3):
        each("average_pool max_pool", IMAGES, size, stride, padding, variant=f"{variant} {size}")
    each("max_pool", tied(2, 6, 5, 3), 2, stride, padding, variant=f"{variant} ties")
each("max_pool", tied(1, 4, 3, 3, 2), 2, 1, "same", variant="3D ties")
each("adaptive_max_pool", tied(1, 4, 3, 3, 2), (2, 2, 2), variant="3D ties")
each("conv", IMAGES, normal(2, 2, 3, 2), 1, "same", variant="dilated", dilation_rate=2)
each("conv", IMAGES, normal(2, 2, 1, 3), variant="groups")
each("adaptive_average_pool adaptive_max_pool", IMAGES, (4, 2))
each("adaptive_max_pool", tied(2, 6, 5, 3), (4, 2), variant="ties")
each("depth_to_space space_to_depth", normal(1, 2, 2, 8), 2)
each("unfold", IMAGES, 2)
each("fold", normal(1, 8, 4), 3, 2)
each("batch_normalization", M, normal(4), unit(4), -1, normal(4, seed=1), normal(4, seed=2))
each("psnr", IMAGES, unit(2, 6, 5, 3, seed=1), 1.0)
HEADS = [normal(2, 3, 2, 3, seed=seed) for seed in range(3)]
each("dot_product_attention", *HEADS)
each("dot_product_attention", *HEADS, variant="causal", is_causal=True)
each("dot_product_attention", *HEADS, normal(2, 2, 3, 3), variant="bias")
each("dot_product_attention", *HEADS, None, tied(2, 2, 3, 3) > 0, variant="rows masked whole")
CTC = np.array([[1, 2], [2, 0]]), normal(2, 4, 3), np.array([2, 1]), np.array([4, 3])
each("ctc_loss", *CTC)
for strategy in ("greedy", "beam_search"):
    case(f"ops.ctc_decode, {strategy}", CTC[1], CTC[3], strategy, 4, is_traceable=False)
for name, target, squash in (
    ("binary_crossentropy", TARGETS, ops.sigmoid),
    ("categorical_crossentropy", TARGETS, ops.softmax),
    ("sparse_categorical_crossentropy", LABELS, ops.softmax),
):
    case(f"ops.{name}", target, unit(5, 4))
    case(f"ops.{name}, bounds", target, np.eye(4)[[0, 1, 2, 3, 0]])
    case(f"ops.{name}, logits", target, 10 * TIES, True)
    for other in (ops.sigmoid, ops.softmax):
        both = lambda f, y, x, s=other: [f(y, s(x)), f(y, s(x), True)]  # noqa: E731
        case(f"ops.{name}, after {other.__name__}", target, normal(5, 4), call=both)
    case(f"ops.{name}, saturated", target, 10 * TIES, call=lambda f, y, x, s=squash: f(y, s(x)))


def _after_nothing(loss, y, x):
    p = ops.sigmoid(x)
    same = (
        ops.ravel(p),
        ops.reshape(p, (-1,)),
        ops.concatenate([p]),
        ops.transpose(p),
        ops.stop_gradient(p),
    )
    return [loss(y, each) for each in same]


case("ops.binary_crossentropy, after nothing", TARGETS[1], 10 * TIES[1], call=_after_nothing)
case("ops.categorical_crossentropy, soft targets", unit(5, 4), normal(5, 4), True)

# Images.

WARPS = np.array([[0.8, 0.3, 0.7, -0.2, 1.2, -0.9, 0, 0], [1.3, 0, -2.2, 0, 0.6, 1.6, 0, 0]])
HALVES = np.array([[1, 0, 0.5, 0, 1, -1.5, 0, 0], [1, 0, 1, 0, 1, 0, 0, 0]])
CORNERS = np.tile([[0.0, 0], [0, 5], [4, 0], [4, 5]], (2, 1, 1))
for fill in ("constant", "nearest", "wrap", "mirror", "reflect"):
    for order, interpolation in enumerate(["nearest", "bilinear"]):
        variant, how = f"{interpolation} {fill}", (interpolation, fill, 0.25)
        case(f"ops.image.affine_transform, {variant}", IMAGES, WARPS + 0.001 * (WARPS != 0), *how)
        case(f"ops.image.map_coordinates, {variant}", M, 3 * normal(2, 12), order, fill, 0.25)
for order, interpolation in enumerate(["nearest", "bilinear"]):
    case(f"ops.image.affine_transform, {interpolation} ties", IMAGES, HALVES, interpolation)
    case(f"ops.image.map_coordinates, {interpolation} ties", M, 0.5 * tied(2, 12), order)
    moved = CORNERS + 0.4 * normal(2, 4, 2)
    case(f"ops.image.perspective_transform, {interpolation}", IMAGES, CORNERS, moved, interpolation)
case("ops.image.affine_transform, projective", IMAGES, WARPS + 0.021)
for interpolation in ("nearest", "bilinear", "bicubic", "lanczos3"):
    for size, antialias in itertools.product([(9, 8), (3, 2)], [False, True]):
        variant = f"{interpolation} {size[0]}{' antialiased' * antialias}"
        case(f"ops.image.resize, {variant}", IMAGES, size, interpolation, antialias)
for interpolation, how in itertools.product(["bilinear", "bicubic"], ["crop", "pad"]):
    options = {f"{how}_to_aspect_ratio": True}
    case(f"ops.image.resize, {interpolation} {how}", IMAGES, (3, 6), interpolation, **options)
each("hsv_to_rgb rgb_to_grayscale rgb_to_hsv sobel_edges gaussian_blur", IMAGES, module="ops.image")
each("hsv_to_rgb rgb_to_hsv", (tied(1, 6, 5, 3) + 1) / 4, module="ops.image", variant="ties")
BYTES = np.uint8(255 * IMAGES)
for interpolation in ("nearest", "bilinear", "bicubic"):
    case(f"ops.image.resize, {interpolation} bytes", BYTES, (7, 3), interpolation)
case("ops.image.affine_transform, bytes", BYTES, WARPS + 0.0013 * (WARPS != 0))
each("rgb_to_grayscale", BYTES, module="ops.image", variant="bytes")
case("ops.image.gaussian_blur, uneven", IMAGES, (3, 4), (0.5, 2.0))
case("ops.image.elastic_transform", IMAGES, 2.0, 0.5, seed=3, is_traceable=False)
each("crop_images pad_images", IMAGES, 1, 1, 2, 0, module="ops.image")
case("ops.image.extract_patches", IMAGES, 2, padding="same")
case("ops.image.extract_patches_3d", normal(1, 2, 4, 2, 2), 2)
case("ops.image.reconstruct_patches", normal(1, 2, 2, 8), 2, (4, 4))
for method in ("linear", "cubic", "lanczos3"):
    motion = np.array([1.3, 0.7]), np.array([0.3, -0.2])
    case(f"ops.image.scale_and_translate, {method}", M, (4, 3), *motion, (0, 1), method)
case("ops.image.ssim", IMAGES, unit(2, 6, 5, 3, seed=1), filter_size=3)

# Control flow.

case("ops.cond", V, call=lambda f, x: f(x[0] > 0, lambda: x * x, lambda: -x))
case("ops.switch", V, call=lambda f, x: f(ops.array(1), [ops.sin, ops.cos], x))
case("ops.fori_loop", V, call=lambda f, x: f(0, 3, lambda _, y: ops.sin(y), x))
case("ops.while_loop", call=lambda f: f(lambda i: i < 3, lambda i: (i + 1,), (ops.array(0),)))
case("ops.scan", M, call=lambda f, x: f(lambda total, row: (total * row, total), x[0], x))
case("ops.associative_scan", M, call=lambda f, x: f(ops.multiply, x))
each("map vectorized_map", M, call=lambda f, x: f(ops.cumsum, x))
case("ops.vectorize", M, call=lambda f, x: f(ops.sin)(x))
case("ops.jvp", V, call=lambda f, x: ops.stop_gradient(f(ops.sin, (x,), (x,))[1]))
case("ops.grad", V, call=lambda f, x: ops.stop_gradient(f(lambda x: ops.sum(x**3))(x)))


def _tripled(x):
    return x * x, lambda *args, upstream=None: 3 * (args[0] if upstream is None else upstream)


case("ops.custom_gradient", V, call=lambda f, x: f(_tripled)(x))
