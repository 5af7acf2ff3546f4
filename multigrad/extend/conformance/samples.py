"""What the checks are made of."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from multigrad.core.declaration import Declaration
from multigrad.core.op import Op
from multigrad.host.declaration import HostDeclaration


def op_of(forward: Callable[..., Any], backward: Callable[..., Any]) -> Op[...]:
    made: Op[...] = Op(Declaration(forward, "conformance"), {})
    made.backward(backward)
    return made


def expect(found: Any, wanted: Any) -> None:
    np.testing.assert_allclose(
        ops.convert_to_numpy(found), np.float32(wanted), 1e-6, 1e-6, strict=True
    )


def one_two() -> Any:
    return ops.convert_to_tensor([1.0, 2.0], "float32")


def host_op_of(function: Callable[..., Any]) -> Op[...]:
    return Op(HostDeclaration(function, "conformance", "()->()", None, None, True, 1, 0), {})
