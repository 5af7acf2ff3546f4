"""Evaluates a kernel's `when` condition, so that it means the same on every backend."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from multigrad.base import nests
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import dtype_of


class Form(NamedTuple):
    """What `when` sees of a tensor. `dtype` is the engine's own, and an unknown size is `None`."""

    shape: tuple[int | None, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


def holds(when: Callable[..., Any], inputs: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Whether `when` is true of the inputs and options that it names.

    The result is false if `when` depends on a size that is not known yet.
    """
    if any(not isinstance(n, int) for x in nests.flatten(inputs)[0] for n in x.shape):
        try:  # `None != 1` is true, so first see whether it computes with such a size.
            _ask(when, inputs, options, _UnknownSize)
        except _SizeIsUnknown:
            return False
    return _ask(when, inputs, options, lambda: None)


def _ask(
    when: Callable[..., Any],
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
    unknown: Callable[[], Any],
) -> bool:
    """Calls `when` on the inputs' forms, with `unknown()` for each unknown size.

    An engine's dtype may not equal its own name. So `when` first gets dtypes that equal both, and that
    answer counts if `when` compared one with a string. Otherwise `when` runs again on the real dtypes.
    """

    def answer(dtype_for: Callable[[Tensor], Any]) -> bool:
        def form(x: Tensor) -> Form:
            return Form(
                tuple(n if isinstance(n, int) else unknown() for n in x.shape), dtype_for(x)
            )

        return bool(when(**nests.map_leaves(form, inputs), **options))

    names_tested: list[str] = []
    # `when` may need a real dtype. A fault of its own shows again below.
    with contextlib.suppress(TypeError, AttributeError, KeyError, ValueError):
        result = answer(lambda x: _DtypeName(x, names_tested))
        if names_tested:
            return result
    return answer(lambda x: x.dtype)


class _DtypeName:
    """A stand-in for a tensor's dtype that equals both the dtype and its name."""

    def __init__(self, x: Tensor, names_tested: list[str]) -> None:
        self._own, self._name, self._names_tested = x.dtype, dtype_of(x), names_tested

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            self._names_tested.append(other)
            return other == self._name
        return bool(self._own == (other._own if isinstance(other, _DtypeName) else other))

    def __hash__(self) -> int:
        return hash(self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __str__(self) -> str:
        return str(self._own)


class _SizeIsUnknown(Exception):
    pass


class _UnknownSize:
    """A stand-in for an unknown size, which raises at any use but a comparison with `None`."""

    def __eq__(self, other: object) -> bool:
        return other is None or self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise _SizeIsUnknown

    __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = __index__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __and__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __rand__ = __rshift__ = __lshift__ = __divmod__ = __getattr__ = _refuse
