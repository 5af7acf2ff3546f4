"""A torch module as a Keras layer, on any backend."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from multigrad.base import nests, saving
from multigrad.base.errors import RefusedValue, Unsupported
from multigrad.base.fields import as_dicts
from multigrad.base.hooks import COMPILED_LOSSES
from multigrad.base.keras_internals import (
    Untracked,
    add_dotted_weight,
    all_layers,
    call_context,
    in_stateless_scope,
    is_building,
)
from multigrad.base.stateless_trainer import sync_variables
from multigrad.base.versions import X64_REMEDY, keeps_64_bits
from multigrad.core.symbolic import symbolic_outputs
from multigrad.engine.guests import guest_for, require_guest
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import sees_only_some_rows
from multigrad.engine.tensors import cast, dtype_of, is_float, is_tensor
from multigrad.foreign.code import CallKind, ForeignCode
from multigrad.random.streams import check_seed
from multigrad.variables.reach import Reach
from multigrad.variables.state import check_draw, constant_initializer, stored, write_state

_OWN = ("training", "module_constants")
_NARROW = {"int64": "int32", "float64": "float32", "complex128": "complex64"}
_alive: "weakref.WeakSet[TorchLayer]" = weakref.WeakSet()


class _ModuleCode(ForeignCode):
    """The `ForeignCode` of a torch module, which takes its parameters, inputs and seed as arguments."""

    def __init__(self, adapter: Any, label: str) -> None:
        super().__init__("torch", adapter.module, label, ("parameters", "inputs", "seed"))
        self.adapter = adapter

    def stamp(self) -> Hashable:
        """The module's switches. If dropout is switched on, the seed must advance from then on."""
        return self.adapter.switches()

    def bound_to(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        return self.adapter.bound_to(
            options["call"], options["training"], options["is_frozen"], options["dtype"]
        )

    def reach(self, options: Mapping[str, Any]) -> Reach:
        roots = [*self.adapter.code(), ("arguments", options["call"])]
        return Reach(roots, self.adapter.attributes(), is_thorough=True)

    def seeds_draws(self, options: Mapping[str, Any]) -> bool:
        return options["is_seeded"]

    def needs_bridge_at_home(self, inputs: Sequence[Tensor]) -> bool:
        """True if a graph is recorded, as a checkpoint or a hook may read the module on the way back."""
        return self.adapter.records_graph(inputs)


class _Parts(NamedTuple):
    factory: Callable[[], Any] | None
    adapter: Any
    code: ForeignCode
    variables: dict[str, keras.Variable]
    ties: "weakref.WeakKeyDictionary[TorchLayer, str]"  # A parameter that another layer also took.


@keras.saving.register_keras_serializable("multigrad")
class TorchLayer(keras.Layer):
    """Runs a `torch.nn.Module`, whose parameters and buffers become the layer's variables.

    The variables keep their names and ties, and start with the module's values. The module itself is not
    trained: see `to_module`. It follows the rules of `foreign_op`, and also these:

    - The layer's arguments go to the module, but Keras's masks don't. A Hugging Face output comes back as
      a dict that also has the fields as attributes.
    - `training` goes to the module's `train`, which you can override to keep a part in one mode. Buffers
      move once per call, even inside a checkpoint.
    - `trainable = False` freezes the parameters and buffers. As in Keras, a normalization then uses its
      statistics, and dropout goes on.
    - Floats in the module's own precision follow the layer's dtype, and other tensors keep theirs. Complex
      parameters are refused.
    - Checkpoints, hooks and attributes work as in plain torch, but no file or rollback covers an attribute.
      If the layer is called twice for one gradient, a parameter's hook must be linear.
    - Two layers of one model may not share a parameter. Wrap one module that holds both uses.
    - On replicas of TensorFlow or torch, the module may not draw. Set its dropout rates to 0, and add
      `multigrad.random.Dropout` outside.

    Args:
        module: A module, or a function of no arguments that makes one. A saved model loads by that
            function's registered name, or else needs the module in `custom_objects`, under the
            layer's name.
        seed: Seeds the module's dropout and other draws. On a CPU, one seed gives the same numbers on
            every backend.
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
        code = _ModuleCode(adapter, f"The torch layer {self.name!r}")
        self.supports_jit = code.supports_jit()
        variables = {
            name: self._hold(name, array, is_trained, name in adapter.fixed_dtypes)
            for name, array, is_trained in adapter.entries()
        }
        self._parts = Untracked(
            _Parts(factory, adapter, code, variables, weakref.WeakKeyDictionary())
        )
        self._note_ties()
        self.built = True

    def _hold(
        self, name: str, array: np.ndarray, is_trained: bool, keeps_dtype: bool
    ) -> keras.Variable:
        """Adds a variable that holds `array` without loss. The module still gets its original dtype."""
        dtype = array.dtype.name
        if "int" in dtype:
            dtype = stored("int32") if np.can_cast(dtype, "int32") else "int64"
        elif is_float(dtype) and not (keeps_dtype and dtype == "float64"):
            dtype = self.variable_dtype
        is_exact = keeps_dtype or array.dtype == dtype  # Otherwise the user chose the precision.
        if dtype in _NARROW and not _backend_holds(dtype):
            dtype = _NARROW[dtype]
        if is_exact:
            self._require_fit(name, array, dtype)
        variable = add_dotted_weight(
            self,
            name,
            shape=array.shape,
            initializer=constant_initializer(array if is_float(dtype) else array.astype(dtype)),
            dtype=dtype,
            trainable=is_trained,
            autocast=False,
        )
        if dtype in _NARROW and not keeps_64_bits():
            # Keras then narrows what an initializer gives, but not what is assigned.
            if not in_stateless_scope():
                variable.assign(cast(array, dtype))
            elif is_exact:
                self._require_fit(name, array, _NARROW[dtype])
        return variable

    def _require_fit(self, name: str, array: np.ndarray, dtype: str) -> None:
        if not np.array_equal(array.astype(dtype), array, equal_nan=array.dtype.kind in "fc"):
            raise ValueError(
                f"The torch layer {self.name!r} has {array.dtype} values in {name!r} that its variable "
                f"would lose as {dtype}. Convert that tensor, or for 64 bits first call {X64_REMEDY}."
            )

    def _note_ties(self) -> None:
        own = self._parts.value.adapter.trained_ids()
        for other in list(_alive):
            theirs = other._parts.value.adapter.trained_ids()
            if (key := next((key for key in own if key in theirs), None)) is not None:
                self._parts.value.ties[other], other._parts.value.ties[self] = own[key], theirs[key]
        _alive.add(self)

    def _refuse_ties(self) -> None:
        """Refuses a parameter that another layer of this model shares, since the copies would drift."""
        outermost = getattr(call_context(), "entry_layer", self)
        for other in all_layers(outermost):
            name = self._parts.value.ties.get(other)
            if name and (self.trainable or other.trainable):
                raise RefusedValue.of(
                    "closure",
                    f"The torch layers {self.name!r} and {other.name!r} share the parameter {name!r}, "
                    "but each would train a copy of its own. Wrap one module that holds both, or call "
                    "one layer twice. To train them apart, give one a `copy.deepcopy` of its module.",
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Moves non-tensor keywords into `module_constants`, since Keras rejects a mix in `**kwargs`."""
        names = [
            name for name, value in kwargs.items() if name not in _OWN and not _holds_tensors(value)
        ]
        if names:
            kwargs["module_constants"] = {name: kwargs.pop(name) for name in names}
        return super().__call__(*args, **kwargs)

    def compute_output_spec(self, *args: Any, module_constants: Any = None, **kwargs: Any) -> Any:
        """Traces the module for its outputs. Constants are kept from Keras, which on JAX would trace them."""
        call = functools.partial(self.call, module_constants=module_constants)
        return symbolic_outputs(self._parts.value.code.label, call, *args, **kwargs)

    def call(
        self, *args: Any, training: bool = False, module_constants: Any = None, **kwargs: Any
    ) -> Any:
        return run_as_written(self._call, args, kwargs | (module_constants or {}), bool(training))

    def _call(self, args: Any, kwargs: Any, training: bool) -> Any:
        code, variables = self._parts.value.code, self._parts.value.variables
        if self._parts.value.ties:
            self._refuse_ties()
        leaves, call_structure = nests.flatten([args, kwargs])
        places = [index for index, leaf in enumerate(leaves) if is_tensor(leaf)]
        values = {name: plugin().as_tensor(variable) for name, variable in variables.items()}
        tensors = [plugin().as_tensor(leaves[i]) for i in places]
        options = {
            "call": nests.unflatten(
                call_structure, nests.replaced(leaves, places, [...] * len(places))
            ),
            "training": training,
            "is_frozen": not self.trainable,
            "dtype": self.compute_dtype,
        }

        def prepared(is_seeded: bool) -> tuple[CallKind, list[Tensor]]:
            seed = cast(plugin().as_tensor(self.generator.state), "int32") if is_seeded else None
            inputs, structure = nests.flatten((values, tensors, seed))
            return code.kind_of(inputs, structure, {**options, "is_seeded": is_seeded}), inputs

        # Few modules draw in inference, and the others then needn't read the seed.
        kind, inputs = prepared(training)
        if kind.draws and not training:
            kind, inputs = prepared(True)
        if kind.draws or (training and kind.draws is None):
            if sees_only_some_rows():
                raise Unsupported.of(
                    "replicas",
                    f"{code.label} would draw the same dropout mask on each replica. Use one device.",
                )
            check_draw(code.label, self.generator)
            self.generator.next()
        output, moved = kind(inputs)
        if isinstance(output, (dict, list, tuple)):
            _let_losses_take_fields()
        if moved and not is_building():
            targets = [variables[name] for name in moved]
            write_state(code.label, targets, list(moved.values()))
        return output

    def to_module(self) -> Any:
        """Returns a copy of the module, in its own mode, with the layer's present weights and buffers."""
        sync_variables()
        adapter, variables = self._parts.value.adapter, self._parts.value.variables
        return adapter.copy_with({name: variable.numpy() for name, variable in variables.items()})

    def get_config(self) -> dict[str, Any]:
        factory = saving.encode(self._parts.value.factory, f"The function that makes {self.name!r}")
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
        # The file may come from a backend that holds 64 bits.
        for index, variable in enumerate(
            (*self._trainable_variables, *self._non_trainable_variables)
        ):
            if variable.dtype == "int32" and str(index) in own:
                self._require_fit(variable.name, np.asarray(own[str(index)]), "int32")
        super().load_own_variables(own)
        if "multigrad_stream" in extra:
            state = self.generator.state
            state.assign(np.asarray(extra["multigrad_stream"]).astype(dtype_of(state)))


@functools.cache
def _let_losses_take_fields() -> None:
    """Makes compiled losses accept a Hugging Face output, by passing it on as a plain dict."""

    def on_dicts(
        proceed: Callable[..., Any], loss: Any, y_true: Any, y_pred: Any, *args: Any
    ) -> Any:
        return proceed(loss, y_true, as_dicts(y_pred), *args)

    COMPILED_LOSSES.always(on_dicts)


def _backend_holds(dtype: str) -> bool:
    with warnings.catch_warnings(action="ignore"):  # An engine may warn as it narrows.
        return dtype_of(cast(np.zeros(1, dtype), dtype)) == dtype


def _holds_tensors(nest: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in nests.flatten(nest)[0])
