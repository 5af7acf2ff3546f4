"""A torch module as a Keras layer, on any backend."""

import inspect
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests, saving
from multigrad.base.keras_internals import Untracked, add_dotted_weight, is_building
from multigrad.engine.guests import guest_for, require_guest
from multigrad.engine.plugin import plugin
from multigrad.engine.shards import sees_only_some_rows
from multigrad.engine.tensors import cast, dtype_of, is_float, is_tensor
from multigrad.foreign.code import ForeignCode
from multigrad.random.draws import check_draw, check_seed
from multigrad.variables.state import as_stored, constant_initializer, stored

_OWN = ("training", "module_constants")


@keras.saving.register_keras_serializable("multigrad")
class TorchLayer(keras.Layer):
    """Runs a `torch.nn.Module`, whose parameters and buffers become the layer's variables.

    They keep their names and start with the module's values. The module itself is not trained: see
    `to_module`. The layer's arguments go to the module, and `training` sets its mode.

    Args:
        module: A module, or a function of no arguments that makes one. A saved model loads by that
            function's registered name, or else needs the module in `custom_objects`, under the
            layer's name.
        seed: Of the module's dropout. The same seed gives the same masks on every backend.
        **layer_kwargs: As for `keras.Layer`. Under mixed precision the module runs in `torch.autocast`.
    """

    def __init__(self, module: Any, *, seed: int | None = None, **layer_kwargs: Any) -> None:
        require_guest("torch", "`TorchLayer`")
        factory = module if inspect.isfunction(module) else None
        adapter = guest_for("torch").adapt_module(module() if factory else module)
        if adapter.is_float64:
            layer_kwargs.setdefault("dtype", "float64")
        super().__init__(**layer_kwargs)
        self.seed = int(np.random.randint(2**31)) if seed is None else seed
        check_seed(self.seed)
        self.generator = keras.random.SeedGenerator(self.seed)
        code = ForeignCode("torch", adapter.run, f"The torch layer {self.name!r}")
        self.supports_jit = code.supports_jit()
        variables = {name: self._hold(name, array, flag) for name, array, flag in adapter.entries()}
        self._parts = Untracked((factory, adapter, code, variables))
        self.built = True

    def _hold(self, name: str, array: np.ndarray, is_trained: bool) -> keras.Variable:
        dtype = array.dtype.name
        dtype = (
            self.variable_dtype if is_float(dtype) else stored("int32") if "int" in dtype else dtype
        )
        first = constant_initializer(array)
        return add_dotted_weight(
            self,
            name,
            shape=array.shape,
            initializer=first,
            dtype=dtype,
            trainable=is_trained,
            autocast=False,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Keras lets `**kwargs` hold only tensors or none, so the rest go in an argument of their own."""
        names = [
            name for name, value in kwargs.items() if name not in _OWN and not _holds_tensors(value)
        ]
        if names:
            kwargs["module_constants"] = {name: kwargs.pop(name) for name in names}
        return super().__call__(*args, **kwargs)

    def call(
        self, *args: Any, training: bool = False, module_constants: Any = None, **kwargs: Any
    ) -> Any:
        return plugin().run_uncompiled(
            self._call, args, kwargs | (module_constants or {}), bool(training)
        )

    def _call(self, args: Any, kwargs: Any, training: bool) -> Any:
        _, _, code, variables = self._parts.value
        leaves, call_structure = nests.flatten([args, kwargs])
        places = [index for index, leaf in enumerate(leaves) if is_tensor(leaf)]
        values = {name: plugin().as_tensor(variable) for name, variable in variables.items()}
        seed = cast(plugin().as_tensor(self.generator.state), "int32") if training else None
        inputs, structure = nests.flatten(
            (values, [plugin().as_tensor(leaves[i]) for i in places], seed)
        )
        options = {
            "call": nests.unflatten(
                call_structure, nests.replaced(leaves, places, [...] * len(places))
            ),
            "training": training,
            "is_frozen": not self.trainable,
            "dtype": self.compute_dtype,
        }
        kind = code.kind_of(inputs, structure, options)
        if kind.draws and not training:
            raise ValueError(
                f"{code.label} draws random numbers outside training. Pass them as an input."
            )
        if training and kind.draws is not False:
            if sees_only_some_rows():
                raise NotImplementedError(
                    f"{code.label} would draw the same dropout mask on each replica. Use one device."
                )
            check_draw(code.label, self.generator)
            self.generator.next()
        output, moved = kind(inputs)
        if moved and not is_building():
            targets = [variables[name] for name in moved]
            plugin().write_state(code.label, targets, as_stored(list(moved.values()), targets))
        return output

    def to_module(self) -> Any:
        """Returns a copy of the module, with the layer's present weights and buffers."""
        plugin().sync_variables()
        _, adapter, _, variables = self._parts.value
        return adapter.copy_with({name: variable.numpy() for name, variable in variables.items()})

    def get_config(self) -> dict[str, Any]:
        factory = saving.encode(self._parts.value[0], f"The function that makes {self.name!r}")
        return saving.versioned({**super().get_config(), "module": factory, "seed": self.seed})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TorchLayer":
        config = saving.unversioned(config)
        saved, name = saving.entry(config, "module", dict | None, "TorchLayer"), config.get("name")
        module = keras.saving.get_registered_object(name)
        if module is None and (module := saving.decode(saved, f"The maker of {name!r}")) is None:
            raise ValueError(
                f"The torch layer {name!r} was given a module, and a file holds no code. Pass "
                f"`custom_objects={{{name!r}: module}}`."
            )
        return cls(module, seed=saving.entry(config, "seed", int, "TorchLayer"), **config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["multigrad_stream"] = ops.convert_to_numpy(self.generator.state).astype("int64")

    def load_own_variables(self, store: Any) -> None:
        own, extra = saving.split_store(store)
        super().load_own_variables(own)
        if "multigrad_stream" in extra:
            state = self.generator.state
            state.assign(np.asarray(extra["multigrad_stream"]).astype(dtype_of(state)))


def _holds_tensors(nest: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in nests.flatten(nest)[0])
