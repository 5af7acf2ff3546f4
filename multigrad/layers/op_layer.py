"""A layer that owns some inputs of an op as weights."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from multigrad.base import nests, saving
from multigrad.base.errors import RefusedValue
from multigrad.base.keras_internals import Untracked, add_dotted_weight, is_building
from multigrad.base.stateless_trainer import own_values
from multigrad.core.op import Op, declaration_of
from multigrad.core.symbolic import adopt_layers, call_owned, layer_name, symbolic_outputs
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.tensors import to_numpy
from multigrad.layers.weights import (
    config_of,
    described,
    has_no_value,
    initializer_of,
    weights_from,
)

_LAYER_ARGUMENTS = set(inspect.signature(keras.Layer.__init__).parameters)


@keras.saving.register_keras_serializable("multigrad")
class OpLayer(keras.Layer):
    """A layer that calls an op, and holds some of the op's inputs as weights.

    The layer's input fills the op's other inputs in order; pass a list for several. Once built,
    `layer.op_weights` maps each name to its variable, or its nest of them.

    Args:
        op: An op, with any options bound by `with_options`.
        weights: Maps names of the op's inputs to `Weight`s, to arrays of first values, or to nests
            of those, such as a JAX model's parameters. A `clone_model` copy starts from an array
            too. A config finds one of over 1,024 entries only while the first layer or a copy is alive;
            otherwise the layer refuses to run until that weight is loaded or set.
        **layer_kwargs: As for `keras.Layer`, such as `name` and `dtype`.
    """

    op: Op[...]
    op_weights: dict[str, Any]

    def __init__(
        self, op: Op[...], weights: Mapping[str, Any] | None = None, **layer_kwargs: Any
    ) -> None:
        if not isinstance(op, Op):
            raise TypeError(f"OpLayer takes an op, not {op!r}. Decorate it with `@multigrad.op`.")
        declaration = declaration_of(op)
        if misplaced := set(layer_kwargs) & set(declaration.options) - _LAYER_ARGUMENTS:
            name = min(misplaced)
            raise TypeError(
                f"OpLayer got the op's option {name!r}. Pass it `op.with_options({name}=...)`."
            )
        layer_kwargs.setdefault("name", layer_name(op))
        super().__init__(**layer_kwargs)
        weights = {} if weights is None else weights
        if not isinstance(weights, Mapping):
            raise TypeError(f"OpLayer's `weights` must be a dict of Weights, not {weights!r:.60}.")
        for name in weights:
            if name not in declaration.inputs:
                raise ValueError(
                    f"{declaration.label} has no input {name!r} for OpLayer's `weights` to fill. "
                    f"Its inputs are ({', '.join(declaration.inputs)})."
                )
        self.op = op
        self.supports_jit = op.supports_jit
        adopt_layers(self, op)
        self._uses_layers = declaration.layer_option is not None
        who = f"For op {op.registry_name!r}, OpLayer's weights"
        self._weight_specs = Untracked(
            {
                name: (nests.flatten(nest)[1], described(nest, f"{who}[{name!r}]"))
                for name, nest in weights.items()
            }
        )
        self._has_nests = any(
            structure != nests.LEAF for structure, _ in self._weight_specs.value.values()
        )
        self._free_inputs = tuple(name for name in declaration.inputs if name not in weights)
        if not self._free_inputs:
            raise ValueError(
                f"OpLayer's `weights` fill every input of op {op.registry_name!r}. Leave one for the "
                "layer's input."
            )
        places = tuple(map([*self._free_inputs, *weights].index, declaration.inputs))
        self._places = Untracked(places)
        self.op_weights = {}
        self._unset: Untracked[list[keras.Variable]] = Untracked([])

    def build(self, input_shape: Any) -> None:
        first = input_shape
        while isinstance(first, dict) or any(isinstance(x, (list, tuple, dict)) for x in first):
            parts = [first[key] for key in sorted(first)] if isinstance(first, dict) else first
            first = next(part for part in parts if part is not None)
        for name, (structure, specs) in self._weight_specs.value.items():
            variables = [
                add_dotted_weight(
                    self,
                    path.replace("[", ".").replace("]", "").replace("'", ""),
                    shape=[self._size(size, first, path) for size in spec.shape],
                    initializer=initializer_of(spec),
                    regularizer=spec.regularizer,
                    constraint=spec.constraint,
                    trainable=spec.trainable,
                )
                for spec, path in zip(specs, nests.paths(structure, name), strict=True)
            ]
            self.op_weights[name] = nests.unflatten(structure, variables)
            self._unset.value += itertools.compress(variables, map(has_no_value, specs))

    def _size(self, size: int, input_shape: Sequence[int | None], name: str) -> int:
        if size >= 0:
            return size
        if -size > len(input_shape) or (found := input_shape[size]) is None:
            raise ValueError(
                f"The weight {name!r} of op {self.op.registry_name!r} takes its size from axis {size} of "
                f"the input, but the input's shape is {tuple(input_shape)}. Give that axis a "
                "size, or write the number in the Weight."
            )
        return found

    def call(self, inputs: Any) -> Any:
        if self._unset.value and not is_building():
            run_as_written(self._require_values)
        free = self._free_inputs
        several = len(free) > 1 and isinstance(inputs, (list, tuple))
        values = inputs if several else [inputs]
        if len(values) > len(free):
            raise ValueError(
                f"The layer for op {self.op.registry_name!r} got {len(values)} inputs, but only "
                f"({', '.join(free)}) are left to fill."
            )
        uses_defaults = len(values) < len(free)
        if uses_defaults or self._uses_layers or self._has_nests:
            return call_owned(
                self, **dict(zip(free, values, strict=False)), **self._plain_weights()
            )
        engine, known, arguments = plugin(), list(values), []
        for weight in self.op_weights.values():  # Plain loops cost an eager step least.
            known.append(engine.as_tensor(weight))
        for place in self._places.value:
            arguments.append(known[place])
        return self.op(*arguments)

    def _require_values(self) -> None:
        self._forget_those_set()
        if self._unset.value:
            raise RefusedValue.of(
                "state",
                f"The weight {self._unset.value[0].path!r} has no value. It was made from a config, which "
                "does not hold so large an array. Call `load_weights` or `set_weights` first.",
            )

    def _forget_those_set(self) -> None:
        """Drops from `_unset` each weight that has been given a value, and so is no longer all NaN."""
        with plugin().setting("outside traces"):
            values = own_values(self._unset.value)
            is_unset = [x is None or np.isnan(to_numpy(x)).all() for x in values]
        self._unset.value = list(itertools.compress(self._unset.value, is_unset))

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._forget_those_set()  # Now, as the first call may be an export's, which has no values.

    def _plain_weights(self) -> dict[str, Any]:
        """`op_weights` in the containers that the user gave. Keras wraps them in its own."""
        return {
            name: nests.unflatten(structure, nests.flatten(self.op_weights[name])[0])
            for name, (structure, _) in self._weight_specs.value.items()
        }

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Returns the outputs' shapes, for wrappers such as `TimeDistributed`."""
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, self.compute_dtype), input_shape
        )
        return keras.tree.map_structure(lambda y: y.shape, self.compute_output_spec(inputs))

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the op, since a layer with `compute_output_shape` would only guess at dtypes."""
        if type(self).compute_output_shape is OpLayer.compute_output_shape:
            spec = symbolic_outputs(declaration_of(self.op).label, self.call, *args, **kwargs)
        else:
            spec = super().compute_output_spec(*args, **kwargs)
        self.supports_jit &= self.op.supports_jit  # A trace may show that XLA can't take the op.
        return spec

    def __repr__(self) -> str:
        return f"<OpLayer name={self.name}, op={self.op!r}, built={self.built}>"

    def get_config(self) -> dict[str, Any]:
        op = keras.saving.serialize_keras_object(self.op)
        # A list, because the order of the weights is part of the file.
        weights = [
            [name, config_of(structure, iter(specs))]
            for name, (structure, specs) in self._weight_specs.value.items()
        ]
        config = {**super().get_config(), "op": op, "weights": weights}
        if self.supports_masking:  # Users set it on the layer, and Keras doesn't save it.
            config["multigrad_passes_mask"] = True
        return saving.versioned(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OpLayer":
        config = saving.unversioned(config)
        op = keras.saving.deserialize_keras_object(saving.entry(config, "op", dict, "OpLayer"))
        pairs = saving.entry(config, "weights", list | tuple, "OpLayer")
        weights = {name: weights_from(spec) for name, spec in pairs}
        passes_mask = config.pop("multigrad_passes_mask", False)
        layer = cls(op, weights, **config)
        layer.supports_masking |= bool(passes_mask)
        return layer
