"""Turns a function that uses layers into a function of their weights' values.

`lift`, `wrt=`, the drivers and `record_model` all run the user's code inside `standing_in`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
from multigrad.base import keras_internals, nests
from multigrad.base.interception import Interception
from multigrad.base.keras_internals import current_scope
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Pullback, Tensor
from multigrad.variables.scope import VariableScope

_TORCH_MODULES = Interception((keras.layers.TorchModuleWrapper, "call"))
_DROPOUT = Interception((keras_internals.backend.random, "dropout"))


def noticing_dropout(on_draw: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `on_draw` before dropout draws a new mask.

    A scope sees other draws as writes to a seed. On torch, unseeded dropout writes no variable.
    """

    def notice(
        proceed: Callable[..., Any], x: Any, rate: Any, noise_shape: Any = None, seed: Any = None
    ) -> Any:
        is_off = isinstance(rate, (int, float)) and not rate
        if not is_off and (seed is None or isinstance(seed, keras.random.SeedGenerator)):
            on_draw()
        return proceed(x, rate, noise_shape=noise_shape, seed=seed)

    return _DROPOUT.by(notice)


@contextlib.contextmanager
def standing_in(
    user: str,
    values: Iterable[tuple[keras.Variable, Tensor]],
    kind: Callable[..., VariableScope] = VariableScope,
    *,
    are_own: bool = False,
) -> Iterator[VariableScope]:
    """A scope in which tensors stand in for variables. It refuses code that would not see them.

    The tensors stand in only during the forward pass, so code that is run again on the way back
    gets the variables themselves. That is harmless only if `are_own`: the values are the same.
    `user` names the caller in errors.
    """
    pairs = list(values)
    varied = {id(variable) for variable, _ in pairs if variable.trainable}

    def refuse_remat(variable: keras.Variable, is_written: bool) -> None:
        if (is_written or (not are_own and id(variable) in varied)) and plugin().in_remat():
            raise NotImplementedError(
                f"On this backend, {user} can't differentiate a model that uses "
                f"{variable.path!r} inside `keras.remat` or a `RematScope`. Do without it, or pass "
                "`weight.value` to the function as a positional argument."
            )

    def refuse_module(
        proceed: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any
    ) -> Any:
        if varied.intersection(map(id, layer.trainable_weights)):
            raise NotImplementedError(
                f"{user} can't differentiate by the weights of {layer.name!r}, a torch module, which "
                "reads them behind Keras's back. Freeze it, or write it with Keras layers."
            )
        return proceed(layer, *args, **kwargs)

    with (
        _TORCH_MODULES.by(refuse_module),
        kind(pairs, refuse_remat, is_differentiated=True) as scope,
    ):
        yield scope


def pull_without_weights(pull: Pullback, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    with VariableScope() as scope:
        gradients = pull(cotangents)
    for variable in scope.reads.values():
        if variable.trainable:
            raise ValueError(
                f"A custom gradient reads the weight {variable.path!r}, which does not hold the "
                "point being tried. Pass `weight.value` to that function as an "
                "argument."
            )
    return gradients


def lift(
    f: Callable[..., Any], *example_args: Any
) -> tuple[Callable[..., Any], list[keras.Variable]]:
    """Returns `pure` and the variables that `f` reads, frozen ones too, in the order of first use.

    `pure(values, *args)` runs `f(*args)` with `values` in place of those variables. So it can be the
    forward of an op, or be differentiated at weights that the layers don't hold.

    Args:
        f: A function that uses layers or variables, and writes none.
        *example_args: `f` runs once on these, which also builds its layers.

    Examples:
        >>> dense, x = keras.layers.Dense(1, use_bias=False), ops.ones((1, 1))
        >>> pure, variables = mg.lift(dense, x)
        >>> len(variables), float(pure([ops.full((1, 1), 3.0)], x)[0, 0])
        (1, 3.0)
    """
    if not callable(f):
        raise TypeError(f"`lift` takes a function or a layer first, not {f!r:.60}.")
    if any(isinstance(leaf, keras.KerasTensor) for leaf in nests.flatten(example_args)[0]):
        raise TypeError(
            "`lift` got a symbolic KerasTensor, on which a layer may not read its weights. Pass real "
            "values, such as `keras.ops.zeros(...)`, or call `lift` inside a layer's `call`."
        )
    variables = plugin().run_uncompiled(_variables_read, f, example_args)

    def pure(values: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        _require_one_value_each(values, variables)
        with (
            standing_in("a lifted function", zip(variables, values, strict=True)) as scope,
            noticing_dropout(_refuse_dropout),
        ):
            result = f(*args, **kwargs)
        _refuse_writes(scope)
        for key in scope.reads.keys() - map(id, variables):
            raise ValueError(
                f"A lifted function reads the variable {scope.reads[key].path!r}, which it did not on "
                "the example arguments. Lift it on arguments that take the same path."
            )
        return result

    return functools.partial(plugin().run_uncompiled, pure), list(variables)


def _variables_read(f: Callable[..., Any], args: Sequence[Any]) -> list[keras.Variable]:
    def refuse_module(_: Any, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"`lift` can't see the variables of {layer.name!r}, a torch module, which reads them behind "
            "Keras's back. Write it with Keras layers."
        )

    with (
        _TORCH_MODULES.by(refuse_module),
        noticing_dropout(_refuse_dropout),
        VariableScope() as scope,
    ):
        f(*args)
    _refuse_writes(scope)
    return list(scope.reads.values())


def _refuse_writes(scope: VariableScope) -> None:
    for variable, _ in scope.writes.values():
        raise _impurity(f"writes the variable {variable.path!r}")


def _refuse_dropout() -> None:
    raise _impurity("uses dropout, which writes the state of a random generator")


def _impurity(what: str) -> Exception:
    return ValueError(
        f"A lifted function must be pure, but this one {what}. Call its layers with "
        "`training=False`, and pass random numbers in as an argument."
    )


def _require_one_value_each(values: Any, variables: Sequence[keras.Variable]) -> None:
    shapes = [tuple(variable.shape) for variable in variables]
    is_list = isinstance(values, (list, tuple))
    if not is_list or [tuple(getattr(value, "shape", ())) for value in values] != shapes:
        raise ValueError(
            f"A lifted function first takes a list of values, with the shapes {shapes} of its "
            f"variables, and got {nests.outline_of(values):.200}."
        )


class VaryingScope(VariableScope):
    """For `wrt=`. It holds back only writes to the varied variables, which the backward still needs.

    Any other write goes straight on, so it happens exactly once, even in a TensorFlow loop.
    """

    passes_writes_on = True

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        if id(variable) in self.state_mapping:
            # A layer may normalize its own weight, as `SpectralNormalization` does.
            return super().add_update(update)
        if self.on_use:
            self.on_use(variable, True)
        return self.pass_on(variable, value)


def is_varied(variable: keras.Variable) -> bool:
    """Whether a running `wrt=` differentiates by the variable."""
    scope = current_scope()
    while scope is not None:
        if isinstance(scope, VaryingScope) and id(variable) in scope.state_mapping:
            return True
        scope = scope.original_scope
    return False
