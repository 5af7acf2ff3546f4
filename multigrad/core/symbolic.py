"""An op called on `KerasTensor`s becomes a layer of the functional model."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
from multigrad.base import nests, saving, sharing
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import Untracked, output_spec
from multigrad.engine.plugin import run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import is_tensor
from multigrad.variables.scope import Scope

_PLACE = "<layer input>"
# Where a word starts in CamelCase. The pattern must split names as Keras does.
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


def call_symbolically(op: Any, leaves: Sequence[Any], structure: nests.Structure) -> Any:
    symbolic = [isinstance(leaf, keras.KerasTensor) for leaf in leaves]
    # A string can't be an input, so it safely marks the place of each symbolic one.
    template = [
        _PLACE if flag else _hold(leaf) for leaf, flag in zip(leaves, symbolic, strict=True)
    ]
    layer = OpCall(op, nests.unflatten(structure, template))
    return layer([leaf for leaf, flag in zip(leaves, symbolic, strict=True) if flag])


def _hold(value: Any) -> Any:
    constant = is_tensor(value) and not isinstance(value, keras.Variable)
    return keras.ops.convert_to_numpy(value) if constant else nests.copied(value)


def symbolic_outputs(label: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A layer's `compute_output_spec`, with a clear error for a `None` among the outputs."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        for path, y in keras.tree.flatten_with_path(outputs := call(*args, **kwargs)):
            if y is None:
                place = "".join(f"[{step!r}]" for step in path)
                raise ValueError(
                    f"{label} returns `None` as `output{place}`, and a functional model holds only "
                    "tensors. Leave that out of what the code returns, or call it in a layer of your own."
                )
        return outputs

    return output_spec(checked, *args, **kwargs)


def layer_name(op: Any) -> str:
    """A unique name such as `dense_1`, drawn from the counter that Keras's layers share."""
    stem = "".join(letter for letter in op.__name__ if letter.isalnum() or letter == "_")
    stem = _WORD_START.sub("_", stem.strip("_") or "op").lower()
    earlier = keras.backend.get_uid(stem) - 1
    return f"{stem}_{earlier}" if earlier else stem


def adopt_layers(holder: keras.Layer, op: Any) -> None:
    """Makes a layer in the op's options a sublayer, so that its weights are trained and saved."""
    option = op._options.get(op._declaration.layer_option)
    if isinstance(layer := getattr(option, "__self__", option), keras.Layer):
        holder.op_sublayer = layer
        sharing.hold(holder, layer)


def call_owned(holder: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the holder's op, and refuses a weight that it reaches by closure, as nothing would train it."""

    def require_owned(variable: keras.Variable, value: Tensor) -> Tensor:
        if variable.trainable and not any(variable is own for own in holder.variables):
            raise RefusedValue.of(
                "closure",
                f"Op {holder.op.registry_name!r} uses the weight {variable.path!r}, which its layer "
                "doesn't own. Pass a layer as the option, or call the op inside a layer of your own.",
            )
        return value

    if holder.op._declaration.layer_option is None:
        return holder.op(*args, **kwargs)
    watch = Scope(writes="pass", on_read=require_owned)
    return run_as_written(watch.run, holder.op, *args, **kwargs)


@keras.saving.register_keras_serializable("multigrad")
class OpCall(keras.Layer):
    """Calls `op` on `arguments`, with the layer's inputs in the marked places."""

    def __init__(self, op: Any, arguments: Sequence[Any], **kwargs: Any) -> None:
        kwargs.setdefault("name", layer_name(op))
        super().__init__(**{**kwargs, "autocast": False})
        self.op = op
        self.supports_jit = op.supports_jit
        leaves, structure = nests.flatten(arguments)
        self.held_variables = [leaf for leaf in leaves if isinstance(leaf, keras.Variable)]
        adopt_layers(self, op)
        self._arguments = Untracked((leaves, structure))

    def call(self, inputs: list[Tensor]) -> Any:
        leaves, structure = self._arguments.value
        given = iter(inputs)
        filled = [next(given) if _is_place(leaf) else leaf for leaf in leaves]
        return call_owned(self, *nests.unflatten(structure, filled))

    def compute_output_spec(self, inputs: list[Any]) -> Any:
        spec = symbolic_outputs(self.op._declaration.label, self.call, inputs)
        self.supports_jit &= self.op.supports_jit  # A trace may show that XLA can't take the op.
        return spec

    def get_config(self) -> dict[str, Any]:
        leaves, structure = self._arguments.value
        arguments = saving.encode(nests.unflatten(structure, leaves), f"An input of {self.op!r}")
        op = keras.saving.serialize_keras_object(self.op)
        return saving.versioned({**super().get_config(), "op": op, "arguments": arguments})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OpCall":
        config = saving.unversioned(config)
        op = keras.saving.deserialize_keras_object(saving.entry(config, "op", dict, "op call"))
        arguments = saving.entry(config, "arguments", dict, f"call of {op!r}")
        return cls(op, saving.decode(arguments, f"An input of {op!r}"), **config)


def _is_place(leaf: Any) -> bool:
    return isinstance(leaf, str) and leaf == _PLACE
