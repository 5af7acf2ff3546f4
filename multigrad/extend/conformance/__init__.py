"""The conformance suite for plugins. Call `check_plugin()` with the plugin's backend active."""

import numpy as np
from keras import ops
from multigrad.engine.plugin import plugin
from multigrad.extend.conformance import backward, forward
from multigrad.extend.conformance.samples import one_two
from multigrad.transforms.gradients import grad

__all__ = ["check_plugin"]


def check_plugin(*, forward_only: bool = False) -> list[str]:
    """Runs the checks and returns their names, or raises an `AssertionError` listing the failures.

    A `forward_only` plugin must refuse gradients with a `NotImplementedError`.
    """
    checks = forward.CHECKS + ([_gradients_are_refused] if forward_only else backward.CHECKS)
    failures = []
    for check in checks:
        try:
            check()
        except Exception as error:
            failures.append(f"{check.__name__.strip('_')}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"{type(plugin()).__name__} does not conform:", *failures]))
    return [check.__name__.strip("_") for check in checks]


def _gradients_are_refused() -> None:
    np.testing.assert_raises(NotImplementedError, grad(ops.square), one_two())
