"""The table of repairs: each function behind `keras.ops` that differs between backends, and how.

A plugin lists the rows that its engine doesn't need. `tests/portable/test_repairs.py` holds it to that
list, and so finds a row that a later Keras has made needless.
"""

import math

from keras import ops
from multigrad.base.hooks import Handler, Hook, on_backend_functions
from multigrad.engine.plugin import plugin
from multigrad.stock import images, kinks, probabilities, quantiles, reductions, warps

_KINK = "Its slope at a kink differs."
_TIE = "Tied arguments get other shares of the gradient."
_NAN = "Its slope at zero is NaN on some backends."
_SATURATED = "Only TensorFlow's backend works from the logits of a saturated probability."
_ROUNDED = "In float64, some backends round its constants to float32."
_WARP = "The backends differ at the edges, at halves, and in the gradient."
_SEGMENT = "An empty one is finite on TensorFlow, and MLX gives each tie the whole gradient."
_percent = lambda q: ops.divide(q, 100.0)  # noqa: E731

_ROWS: dict[str, tuple[Handler, str]] = {
    "numpy.absolute numpy.fabs numpy.copysign": (kinks.flat_at_zero, _KINK),
    "numpy.where": (kinks.where, "MLX multiplies by the condition, and infinity times 0 is NaN."),
    "numpy.clip": (kinks.clip, _KINK),
    "numpy.fmod": (kinks.fmod, _KINK),
    "numpy.nextafter": (kinks.nextafter, _KINK),
    "nn.celu": (kinks.celu, _KINK),
    "nn.hard_tanh": (kinks.hard_tanh, _KINK),
    "nn.leaky_relu": (kinks.leaky_relu, f"{_KINK} {_ROUNDED}"),
    "nn.selu": (kinks.selu, _KINK),
    "nn.sparse_sigmoid": (kinks.sparse_sigmoid, _KINK),
    "numpy.maximum numpy.minimum": (kinks.sharing_ties, _TIE),
    "numpy.fmax numpy.fmin": (kinks.skipping_nan, f"{_TIE} torch 2.14 gives one to a NaN."),
    "numpy.max": (reductions.from_initial(ops.maximum), _TIE),
    "numpy.min": (reductions.from_initial(ops.minimum), _TIE),
    "numpy.quantile": (quantiles.quantile(skips_nan=False), _TIE),
    "numpy.nanquantile": (quantiles.quantile(skips_nan=True), _TIE),
    "numpy.median": (quantiles.by_quantile("quantile", lambda: 0.5), _TIE),
    "numpy.nanmedian": (quantiles.by_quantile("nanquantile", lambda: 0.5), _TIE),
    "numpy.percentile": (quantiles.by_quantile("quantile", _percent), _TIE),
    "numpy.nanpercentile": (quantiles.by_quantile("nanquantile", _percent), _TIE),
    "nn.max_pool": (reductions.max_pool, _TIE),
    "nn.adaptive_max_pool": (reductions.adaptive_max_pool, _TIE),
    "image.rgb_to_hsv": (images.rgb_to_hsv, _TIE),
    "nn.gelu": (kinks.gelu, _ROUNDED),
    "nn.hard_sigmoid": (kinks.hard_sigmoid, _ROUNDED),
    "numpy.angle": (kinks.angle, _NAN),
    "numpy.arctan2": (kinks.flat_at_origin, _NAN),
    "numpy.hypot": (kinks.flat_at_origin, _NAN),
    "numpy.cbrt": (kinks.cbrt, _NAN),
    "numpy.sinc": (kinks.sinc, f"{_NAN} Near zero, it is only rounding."),
    "numpy.power numpy.float_power": (kinks.power, _NAN),
    "numpy.std": (reductions.root_of("var"), _NAN),
    "numpy.nanstd": (reductions.root_of("nanvar"), _NAN),
    "math.gammainc": (kinks.gammainc, _NAN),
    "linalg.norm": (reductions.norm, _NAN),
    "nn.sigmoid": (probabilities.sigmoid, _SATURATED),
    "nn.softmax": (probabilities.softmax, _SATURATED),
    "nn.binary_crossentropy": (probabilities.binary_crossentropy, _SATURATED),
    "nn.categorical_crossentropy": (probabilities.categorical_crossentropy, _SATURATED),
    "nn.sparse_categorical_crossentropy": (
        probabilities.sparse_categorical_crossentropy,
        _SATURATED,
    ),
    "numpy.ravel numpy.reshape numpy.broadcast_to numpy.concatenate numpy.squeeze numpy.transpose "
    "numpy.tile numpy.pad core.stop_gradient": (
        probabilities.forgetting,
        "Where it changes nothing, only some backends return the tensor that knows its logits.",
    ),
    "nn.dot_product_attention": (
        probabilities.dot_product_attention,
        "torch has the wrong gradient for a query that is masked whole, and JAX rounds float64.",
    ),
    "nn.ctc_decode": (probabilities.ctc_decode, "The gradient of its score is missing or NaN."),
    "image.affine_transform": (warps.affine_transform, _WARP),
    "image.perspective_transform": (warps.perspective_transform, _WARP),
    "image.elastic_transform": (warps.elastic_transform, "It draws from the engine's generator."),
    "image.map_coordinates": (warps.map_coordinates, "JAX rounds a half away from zero."),
    "image.resize": (
        images.resize,
        "Bicubic is another kernel on torch, and a table on TensorFlow.",
    ),
    "image.hsv_to_rgb": (images.hsv_to_rgb, "TensorFlow gives it no gradient."),
    "image.sobel_edges": (images.sobel_edges, "TensorFlow mirrors the image at its edge."),
    "numpy.argmax numpy.argmin": (reductions.first_nan, "TensorFlow passes over a NaN."),
    "numpy.argpartition": (
        reductions.argpartition,
        "The order is open, and torch truncates floats.",
    ),
    "numpy.histogram": (reductions.histogram, "Rounded edges move a value that lies on one."),
    "numpy.ldexp": (kinks.ldexp, "torch has no slope for a negative exponent."),
    "nn.one_hot": (reductions.one_hot, "For Keras's own layers, torch makes integers."),
    "numpy.unique": (reductions.unique, "Without a size, only MLX gives it a gradient."),
    "numpy.nonzero": (reductions.nonzero, "torch stacks its results."),
    "math.segment_max": (reductions.segment_extreme(-math.inf), _SEGMENT),
    "math.segment_min": (reductions.segment_extreme(math.inf), _SEGMENT),
    "core.scatter_update": (
        reductions.scatter_update,
        f"An overwritten update keeps its gradient, and on a GPU any may win. {_TIE}",
    ),
    "linalg.det": (reductions.det, "torch gives a singular matrix no gradient."),
    "linalg.eigh": (reductions.symmetrized, "Only JAX reads both triangles."),
    "linalg.cholesky": (reductions.symmetrized, "Only JAX reads both triangles."),
    "linalg.cholesky_inverse": (
        reductions.cholesky_inverse,
        "torch gives the unread triangle a gradient.",
    ),
}
REPAIRS: dict[Hook, Handler] = {
    on_backend_functions(reason, *paths.split()): repair
    for paths, (repair, reason) in _ROWS.items()
}


def needed_repairs() -> dict[Hook, Handler]:
    needless = plugin("`multigrad.portable`").needless_repairs
    return {hook: repair for hook, repair in REPAIRS.items() if hook.name not in needless}
