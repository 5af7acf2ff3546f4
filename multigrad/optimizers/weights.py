"""The weights that multigrad's optimizers can take."""

from collections.abc import Sequence

import keras
from multigrad.engine.tensors import refuse_complex_weight


def other_weights_error(label: str, known: int, given: int) -> ValueError:
    return ValueError(
        f"{label} was built for other weights ({known}, against {given} now). After freezing or "
        "adding layers, compile with a new optimizer."
    )


def require_steppable(label: str, variables: Sequence[keras.Variable]) -> None:
    if not len(variables):
        raise ValueError(f"{label} has no trainable weights to work on. Unfreeze some.")
    for variable in variables:
        refuse_complex_weight(variable)
    if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
        raise ValueError(f"{label} can't train float8 layers, whose weights take no steps.")
