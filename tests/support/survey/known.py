"""What the survey leaves out, and the differences that it accepts. Each has its reason."""

_WITH_LOOKUPS = (
    "activations constraints initializers layers losses optimizers optimizers.schedules "
    "regularizers"
)
SKIPPED = {
    "It returns no numbers, or arbitrary ones": (
        "ops.convert_to_numpy ops.dtype ops.is_tensor ops.empty ops.empty_like"
    ),
    "It finds or saves an object": " ".join(
        f"{module}.{name}"
        for module in _WITH_LOOKUPS.split()
        for name in ("get", "serialize", "deserialize")
    ),
    "It is a base class, or only describes": (
        "constraints.Constraint initializers.Initializer layers.Input layers.InputLayer layers.InputSpec "
        "layers.Layer layers.Wrapper losses.Loss optimizers.Optimizer optimizers.OptimizerMap "
        "optimizers.schedules.LearningRateSchedule regularizers.Regularizer"
    ),
    "It only pads a list of boxes": "layers.MaxNumBoundingBoxes",
    "It runs one engine's own code, whatever the backend": (
        "layers.FlaxLayer layers.JaxLayer layers.TFSMLayer layers.TorchModuleWrapper layers.HashedCrossing "
        "layers.Hashing layers.IntegerLookup layers.StringLookup layers.TextVectorization"
    ),
}

_SIGNS = "Each vector's sign is free."
OPEN = {
    "ops.eig, vectors": _SIGNS,
    "ops.eigh, vectors": _SIGNS,
    "ops.qr, vectors": _SIGNS,
    "ops.svd, vectors": _SIGNS,
    "ops.image.resize, bilinear bytes": "A mean of two bytes that ends in .5 may round either way.",
    "layers.MelSpectrogram, ties": "A bin's size has no slope at 0, and rounding decides whether it is 0.",
    "regularizers.OrthogonalRegularizer, orthogonal": "Rounding decides the sign of a product of 0.",
}
"""By case: why mathematics leaves its result open."""

IN_FLOAT32 = (
    "ops.abs, complex|ops.angle, complex|ops.ctc_|losses.ctc|losses.CTC|ops.hamming|ops.kaiser|"
    "ops.logaddexp2|ops.sinc|ops.image.resize, lanczos|layers.MelSpectrogram|layers.TernaryDense|"
    "layers.ContrastLimited"
)
"""Matches the cases that keep only float32's digits in a float64 run, on some backend."""

_ERRORS = {
    "MLX has no derivative of an SVD.": (
        "ops.norm, matrix 2|ops.norm, matrix nuc|ops.pinv|ops.lstsq|ops.lstsq, tall|ops.svd|"
        "ops.svd, vectors"
    ),
    "MLX has no derivative of an inverse.": "ops.inv|ops.cholesky_inverse|ops.solve_triangular",
    "MLX has no derivative of this factorization.": (
        "ops.lu_factor|ops.qr|ops.qr, vectors|ops.cholesky|ops.cholesky, upper|ops.eig|ops.eigh|"
        "ops.cholesky, lopsided|ops.eig, vectors|ops.eigh, vectors|ops.eigh, lopsided"
    ),
    "MLX has no derivative of a scattered product.": (
        "ops.segment_prod|ops.segment_prod, ties|ops.segment_prod, empty|ops.scatter_update, mul"
    ),
    "MLX can't differentiate `solve` by its matrix.": (
        "ops.solve|ops.image.perspective_transform, bilinear"
    ),
    "MLX's `arctan2` gets complex numbers, and refuses them.": "ops.angle, complex",
    "It slices by tensors, which MLX refuses.": "layers.RandomCrop|layers.RandomCrop, ties",
}
FAILING_ON_MLX = {name: reason for reason, names in _ERRORS.items() for name in names.split("|")}
"""By case: why it raises an error on MLX."""
