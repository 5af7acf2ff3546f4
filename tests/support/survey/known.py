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
}
"""By case: why mathematics leaves its result open."""

IN_FLOAT32 = (
    "ops.abs, complex|ops.angle, complex|ops.ctc_|losses.ctc|losses.CTC|ops.hamming|ops.kaiser|"
    "ops.logaddexp2|ops.sinc|ops.image.resize, lanczos|layers.MelSpectrogram|layers.TernaryDense|"
    "layers.ContrastLimited"
)
"""Matches the cases that keep only float32's digits in a float64 run, on some backend."""
