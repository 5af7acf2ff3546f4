"""`lift`: a function that uses layers, as a function of their weights' values."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.hooks import TORCH_MODULES
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensors
from multigrad.engine.tensors import on_keras_device
from multigrad.transforms.arguments import uncompiled
from multigrad.transforms.weights import has_places, leaves_of, require_reads
from multigrad.variables.functional import functional, noticing_dropout
from multigrad.variables.models import is_built
from multigrad.variables.scope import Scope


def lift(
    f: Callable[..., Any], *example_args: Any, wrt: Any = None
) -> tuple[Callable[..., Any], list[keras.Variable]]:
    """Returns `pure` and the variables that `f` reads, frozen ones too, in the order of first use.

    `pure(values, *args)` runs `f(*args)` with `values` in place of those variables. So it can be the
    forward of an op, or be differentiated at weights that the layers don't hold.

    Args:
        f: A function that uses layers or variables. Without `wrt`, it may write none.
        *example_args: `f` runs once on these, which also builds its layers. With `wrt`, they are
            needed only if a layer is not built yet.
        wrt: As for `grad`. Exactly these variables are lifted, in this order, as a flat list. All
            others act as usual, so `f` may update statistics and draw.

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
    is_pure = wrt is None
    if is_pure:
        variables = run_as_written(_variables_read, f, example_args)
    else:
        variables = _variables_chosen(f, example_args, wrt)
    of_values = functional(f, variables, differentiated_by="a lifted function")
    finish = _require_pure if is_pure else _pass_effects_on

    @uncompiled
    def pure(values: Tensors, /, *args: Any, **kwargs: Any) -> Any:
        with noticing_dropout(_refuse_dropout) if is_pure else contextlib.nullcontext():
            result, scope = of_values(_one_for_each(values, variables), *args, **kwargs)
        finish(scope, variables)
        return result

    return pure, list(variables)


def _require_pure(scope: Scope, variables: Sequence[keras.Variable]) -> None:
    _refuse_writes(scope)
    if others := scope.reads.keys() - map(id, variables):
        raise RefusedValue.of(
            "closure",
            f"A lifted function reads the variable {scope.reads[others.pop()].path!r}, which it did "
            "not on the example arguments. Lift it on arguments that take the same path.",
        )


def _pass_effects_on(scope: Scope, variables: Sequence[keras.Variable]) -> None:
    require_reads(variables, scope.reads)
    if lost := [each for each in variables if id(each) in scope.written]:
        raise RefusedValue.of(
            "impure",
            f"A lifted function assigns to {lost[0].path!r}, whose value is its argument, so the new "
            "one would be lost. Leave that variable out of `wrt`, or call its layer with "
            "`training=False`.",
        )
    scope.pass_all_on()


def _variables_chosen(
    f: Callable[..., Any], example_args: Sequence[Any], wrt: Any
) -> list[keras.Variable]:
    if has_places(wrt):
        raise TypeError(
            "`lift`'s `wrt` takes variables and layers, and no place. To give a layer another output, use "
            "`multigrad.rewrite`."
        )
    layers = [leaf for leaf in nests.flatten(wrt)[0] if isinstance(leaf, keras.Layer)]
    if example_args and not all(map(is_built, layers)):
        with plugin().setting("repeatable"):
            run_as_written(Scope().run, f, *example_args)
    return list({id(each): each for each in leaves_of(wrt)[0]}.values())


def _variables_read(f: Callable[..., Any], args: Sequence[Any]) -> list[keras.Variable]:
    with TORCH_MODULES.by(_refuse_module), noticing_dropout(_refuse_dropout):
        scope = functional(plugin().run_uncached)([], lambda: f(*args), ()).scope
    _refuse_writes(scope)
    return list(scope.reads.values())


def _refuse_module(_: object, layer: keras.Layer, *args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported.of(
        "derivative",
        f"`lift` can't see the variables of {layer.name!r}, a torch module, which reads them behind "
        "Keras's back. Write it with Keras layers.",
    )


def _refuse_writes(scope: Scope) -> None:
    if scope.written:
        variable, _ = next(iter(scope.written.values()))
        raise _impurity(f"writes the variable {variable.path!r}")


def _refuse_dropout() -> NoReturn:
    raise _impurity("uses dropout, which writes the state of a random generator")


def _impurity(what: str) -> Exception:
    return RefusedValue.of(
        "impure",
        f"A function that is lifted or solved must be pure, but this one {what}. Call its layers with "
        "`training=False`, and pass random numbers in as an argument. `lift` allows it with `wrt=`.",
    )


def _one_for_each(values: Any, variables: Sequence[keras.Variable]) -> list[Any]:
    shapes = [tuple(variable.shape) for variable in variables]
    is_list = isinstance(values, (list, tuple))
    if not is_list or [tuple(getattr(value, "shape", ())) for value in values] != shapes:
        raise ValueError(
            f"A lifted function first takes a list of values, with the shapes {shapes} of its "
            f"variables, and got {nests.outline_of(values):.200}."
        )
    return [on_keras_device(x) if ops.is_tensor(x) else x for x in values]
