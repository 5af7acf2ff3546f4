"""Results of a transform that have let go of their graph, though they depend on weights.

torch records whatever involves a weight, with no tape to say whether that is wanted. A gradient that kept
its graph would pile up in a loop, and NumPy would refuse it. So it lets go, and becomes a `Released`. So
does whatever is computed from it, and torch's own `backward` refuses those, as a term would be missing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from multigrad.extend import Tensor, Unsupported, call_stack, mode, running_loops
from torch.utils._pytree import tree_leaves, tree_map_only  # torch's nests have no public name.

from multigrad_torch.graphs import in_function
from multigrad_torch.hooks import KERAS_MAPS

_as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_PULLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_SHOWING_THE_CLASS = {"__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_WITHOUT_SLOPE = {"sign", "round", "floor", "ceil", "trunc", "data", "grad"}


class Released(torch.Tensor):
    """A tensor that would have had a graph to some weights."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("backward", "grad") and function in _PULLS:
            _refuse_pull(args[0], args[1] if name == "grad" else kwargs.get("inputs"))
        if len(types) > 1 or name in _SHOWING_THE_CLASS:
            plain_args, plain_kwargs = tree_map_only(Released, plain, (args, kwargs))
            result = function(*plain_args, **plain_kwargs)
        else:
            with _as_plain_tensors():
                result = function(*args, **kwargs)
        changed = args[0] if name == "__setitem__" else result
        if isinstance(changed, (torch.Tensor, tuple, list)) and type(changed) is not torch.Size:
            if name == "__get__":  # Of a property.
                name = function.__self__.__name__  # type: ignore[attr-defined]
            if _passes_gradient(name, args):
                results = [changed] if isinstance(changed, torch.Tensor) else changed
                # A result may be a view that was edited in place, and its base with it.
                is_edit = name == "__setitem__" or (name.endswith("_") and name[-2] != "_")
                mark([*results, getattr(args[0], "_base", None)] if is_edit else results)
        return result

    # `Parameter` sets this on a subclass, as its last step. A new weight owes nothing to its first value.
    _is_param = property(lambda _: False, lambda x, _: setattr(x, "__class__", torch.nn.Parameter))


# A compiled graph would drop the class, or fail on it. This makes Dynamo leave such code uncompiled.
torch._dynamo.config.nontraceable_tensor_subclasses.add(Released)


def mark(values: Sequence[Any]) -> Any:
    """Makes each plain float tensor among these a `Released`, in place. Returns them all."""
    for x in values:
        if type(x) is torch.Tensor and (x.is_floating_point() or x.is_complex()):
            x.__class__ = Released
            _carry_through_maps()
    return values


@functools.cache
def _carry_through_maps() -> None:
    """Makes `ops.vectorized_map` keep the mark from now on, since `torch.vmap` drops a tensor's class."""

    def carry(proceed: Callable[..., Any], function: Callable[..., Any], elements: Any) -> Any:
        def noting(rows: Any) -> Any:
            seen.extend(tree_leaves(result := function(rows)))
            return result

        seen = tree_leaves(elements)
        result = proceed(noting, elements)
        if any_released(seen) and torch.is_grad_enabled():
            mark(tree_leaves(result))
        return result

    KERAS_MAPS.always(carry)


def plain(x: Tensor) -> Tensor:
    """The tensor without its mark. It keeps any graph that it has."""
    if type(x) is not Released:
        return x
    with torch.enable_grad():
        return x.as_subclass(torch.Tensor)


class Marks:
    """Carries the mark past a transform or a rule, which work on plain tensors."""

    is_due = False

    def take_off(self, tensors: Sequence[Any]) -> Any:
        if not any_released(tensors):
            return tensors
        self.is_due = True
        return list(map(plain, tensors))

    def put_on(self, results: Sequence[Tensor]) -> Any:
        return mark(results) if self.is_due and torch.is_grad_enabled() else results

    def hidden_from(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        """The function, which may close over marked tensors, with plain results."""
        return lambda *inputs: self.take_off(function(*inputs))

    def around(self, pull: Callable[..., list[Tensor]], cotangents: Sequence[Any]) -> list[Tensor]:
        own = Marks()
        return self.put_on(own.put_on(pull(own.take_off(cotangents))))


def any_released(values: Iterable[Any]) -> bool:
    return Released in map(type, values)


def is_training() -> bool:
    """Whether Keras is running a step that calls `backward`."""
    return any(running_loops(("fit", "train_on_batch")))


def _passes_gradient(name: str, args: Sequence[Any]) -> bool:
    if name == "detach":  # `Parameter` demands that this keeps the class.
        callers = itertools.islice(call_stack(), 5)
        return any(frame.f_code is torch.nn.Parameter.__new__.__code__ for frame in callers)
    if name in _WITHOUT_SLOPE or name.endswith("_like") or name.startswith("new_"):
        return False
    if name == "to" or name.endswith("_as"):  # A second tensor gives only its shape or type.
        return _records() and any_released(args[:1])
    return _records()


def _records() -> bool:
    """Whether a graph is being made. In a `Function`, one is, and torch turns both its modes off."""
    return torch.is_grad_enabled() or in_function()


def _refuse_pull(outputs: Any, inputs: Any) -> None:
    """Refuses torch's own gradient through a `Released`, except in a transform or in `fit`.

    There, a value that was computed earlier is a constant on every backend.
    """
    leaves = [] if inputs is None else tree_leaves(inputs)
    by_other_leaves = leaves and all(type(x) is torch.Tensor and x.is_leaf for x in leaves)
    if by_other_leaves or mode().notes.get("has_own_cotangents") or is_training():
        return
    if any_released(tree_leaves(outputs)):
        raise Unsupported.of(
            "derivative",
            "torch's own `backward` can't go through this result of a multigrad transform, which "
            "kept no graph. Take the outer gradient by `multigrad.grad(loss, wrt=model)`, or give the "
            "inner transform an argument made by `x.detach().requires_grad_()`. If the result is "
            "meant as a constant, pass it through `keras.ops.stop_gradient`.",
        )
