"""The weights that multigrad's optimizers can take."""

from collections.abc import Sequence

import keras
from multigrad.engine.tensors import refuse_complex_weight


def require_steppable(label: str, variables: Sequence[keras.Variable]) -> None:
    if not len(variables):
        raise ValueError(f"{label} has no trainable weights to work on. Unfreeze some.")
    for variable in variables:
        refuse_complex_weight(variable)
    if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
        raise ValueError(f"{label} can't train float8 layers, whose weights take no steps.")
