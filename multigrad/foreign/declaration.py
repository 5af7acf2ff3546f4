"""A foreign op: one engine's code, differentiated by that engine, on any backend."""

from collections.abc import Callable
from typing import Any, ParamSpec

from multigrad.base import nests
from multigrad.core.declaration import Declaration, DeclaredRule
from multigrad.core.op import Op, declare
from multigrad.engine.guests import require_guest
from multigrad.foreign.code import ForeignCode

P = ParamSpec("P")


def foreign_op(engine: str, *, name: str | None = None) -> Callable[[Callable[P, Any]], Op[P]]:
    """Declares an op that is written for one engine, and runs on every backend.

    The op needs no backward, since that engine differentiates it, to any order. As for `op`, parameters
    before `*` are inputs and those after it are options. Forward mode needs each custom gradient in the
    code to be linear, or else the op to have a `jvp` rule.

    Args:
        engine: "jax", "torch" or "tensorflow". The function gets and returns that engine's tensors. The
            engine is imported when the op first runs.
        name: As for `op`.

    Dtypes:
        The function gets the dtypes that the model computes in, but torch code gets int32 as int64. JAX
        code runs in its 64-bit mode if it is given float64. Otherwise it gets int64 as int32, and a value
        that doesn't fit is an error.

    Tracing:
        The function is first traced without values, to find its shapes. What that changes in torch code
        is undone. JAX and TensorFlow code is then compiled, without AutoGraph.

        If an option, a closure or a global changes, the next call uses the new value, though a compiled
        step may keep the old one until you `compile` again. Changes are found by the names in the code.
        An engine's tensor that you edit in place goes unseen, as may a partial edit of an array over
        1 MB, so pass those as inputs.

    Unknown sizes:
        A size that is unknown, while a model is built or in a TensorFlow graph, is traced as 96 and 2, or
        as others up to 512 if the code rejects those. On torch, Keras picks 83 and 89. An output size that
        differs between the two traces is unknown, and any other is taken as fixed. `x[:, ::128]` thus only
        looks fixed, and a TensorFlow graph raises an error when it computes another size. To avoid that,
        give the size in `keras.Input`. On TensorFlow, its own code must read such a size by `tf.shape`.

    Draws and state:
        Code that draws or changes state is refused wherever a call would be repeated or shared: under a
        map, `keras.remat`, a checkpoint or `torch.compile`, on replicas, and in a higher derivative of JAX
        or TensorFlow code on another backend.

    Between JAX and TensorFlow:
        Code that `jax2tf` can't convert goes through a callback, which TensorFlow's XLA and exports refuse.
        That is code which draws or changes state, JAX code which needs a size that the graph doesn't know,
        and TensorFlow code in 64 bits, with variables, or beyond XLA.
    """
    require_guest(engine, "`foreign_op`")
    return lambda function: declare(ForeignDeclaration(function, name, engine))


class ForeignDeclaration(Declaration):
    kind = "Foreign op"
    is_direct = True
    forward_hint = ""

    def __init__(self, function: Callable[..., Any], name: str | None, engine: str) -> None:
        super().__init__(function, name)
        self.code = ForeignCode(engine, function, self.label, self.inputs)
        self.forward = self._forward

    def supports_jit(self) -> bool:
        return self.code.supports_jit()

    def set_rule(self, kind: str, rule: DeclaredRule) -> None:
        """With a rule of its own, it is a plain op whose forward is foreign."""
        super().set_rule(kind, rule)
        self.is_direct = False

    def _forward(self, /, *arguments: Any, **options: Any) -> Any:
        inputs, structure = nests.flatten(arguments)
        return self.code.kind_of(inputs, structure, options)(inputs)
