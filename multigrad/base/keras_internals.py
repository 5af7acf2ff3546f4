"""The one module of `multigrad/` that imports `keras.src`.

`tests/extend/test_private_names.py` names each one that a new Keras has moved.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import keras
from keras.src import backend, tree
from keras.src.activations import activations
from keras.src.backend import config as backend_config
from keras.src.backend.common import AutocastScope, dtypes, global_state, masking
from keras.src.backend.common.variables import initialize_all_variables
from keras.src.layers.layer import CallContext
from keras.src.models.functional import Functional as _Functional
from keras.src.random import seed_generator
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers import compile_utils, epoch_iterator
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils
from keras.src.utils import backend_utils, python_utils, tracking
from multigrad.startup import ENGINES

Value = TypeVar("Value")
Functional: Any = _Functional  # The class of `keras.Model(inputs, outputs)`.
CompileLoss: Any = compile_utils.CompileLoss  # It matches a model's losses to its outputs.
SEED_GENERATORS: Any = seed_generator
ACTIVATIONS: Any = activations
SAVING: Any = saving_lib
DynamicBackend: Any = backend_utils.DynamicBackend  # What a preprocessing layer computes with.
EpochIterator: Any = epoch_iterator.EpochIterator  # A trainer's source of batches.
ArrayDataAdapter: Any = array_data_adapter.ArrayDataAdapter
ARRAY_SLICING: Any = array_slicing
ADAPTER_UTILS: Any = data_adapter_utils
standardize_data_format = backend_config.standardize_data_format
in_tf_graph = backend_utils.in_tf_graph
pythonify_logs = python_utils.pythonify_logs
# The modules behind `keras.ops`. Before Keras 3.16 they lay in `backend` itself.
BACKEND_OPS: Any = getattr(backend, "ops", backend)
# The module in which `keras.ops.convert_to_numpy` looks up the backend's.
NUMPY_CONVERTER: Any = BACKEND_OPS if BACKEND_OPS is backend else BACKEND_OPS.core
# Its `GLOBAL_STATE_TRACKER` holds a thread's open scopes. `clear_session` replaces that, so never keep it.
KERAS_STATE: Any = global_state
# The 32-bit dtype that a result gets in place of each 64-bit one.
NARROWED_DTYPES: dict[str, str] = dtypes.BIT64_TO_BIT32_DTYPE
# What trainers and `SwapEMAWeights` read from an optimizer, and so from one that wraps another.
OPTIMIZER_PARTS = ("_iterations", "_trainable_variables", "_model_variables_moving_average")
# The packages of Keras and the engines. A backend that is not a part of Keras has one of its own.
_ENGINES = {*ENGINES, keras.config.backend()}
FRAMEWORKS = (
    "keras",
    *_ENGINES,
    *(f"{x}_{name}" for x in ("keras", "multigrad") for name in _ENGINES),
)
_OURS = frozenset(("multigrad", *(f"multigrad_{name}" for name in _ENGINES)))
_CONTEXTS = ("stateless_scope", "symbolic_scope", "autocast_scope", "current_call_ctx")


def is_ours(module: str) -> bool:
    """Whether it is multigrad's or a plugin's. A user's module may well have a name that starts alike."""
    return module.partition(".")[0] in _OURS


def register_as_nest(cls: type) -> None:
    """Makes `keras.tree` look into a subclass of `dict`, by the methods of Keras's own such class."""
    flattening = ("tree_flatten", "tree_unflatten", "torchtree_")
    for name, method in vars(tracking.TrackedDict).items():
        if name.startswith(flattening):
            setattr(cls, name, method)
    tree.register_tree_node_class(cls)


def backend_function(module: str, name: str) -> tuple[Any, str]:
    """Where `keras.ops` looks a function up: in the backend, or else among Keras's own stand-ins."""
    own = getattr(BACKEND_OPS, module)
    return (
        (own, name) if hasattr(own, name) else (sys.modules[f"keras.src.ops.{module}"], f"_{name}")
    )


def holders_of(module: str, function: Callable[..., Any]) -> list[tuple[type, str]]:
    """Returns the `Operation` classes that keep their own reference to the function, since Keras 3.16."""
    members = vars(sys.modules[f"keras.src.ops.{module}"]).values()
    own = (each for each in members if inspect.isclass(each) and vars(each).get("call_fn"))
    return [(each, "call_fn") for each in own if vars(each)["call_fn"].__func__ is function]


def rnn_kernels(*names: str) -> list[tuple[Any, str]]:
    """Returns the places where an RNN looks up these fused kernels. Keras 3.16 moved them, and added some."""
    owner = backend if BACKEND_OPS is backend else backend.rnn
    return [(owner, name) for name in names if hasattr(owner, name)]


def running_build() -> object:
    """Returns a token for the innermost run in which Keras is only inferring shapes, or `None`."""
    return getattr(global_state.GLOBAL_STATE_TRACKER, "symbolic_scope", None)


def is_building() -> bool:
    """Whether Keras is only inferring shapes, from placeholders or made-up values."""
    return getattr(global_state.GLOBAL_STATE_TRACKER, "symbolic_scope", None) is not None


def output_spec(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's results as `KerasTensor`s, for arguments that hold some."""
    return backend.compute_output_spec(function, *args, **kwargs)


def is_plain_keras() -> bool:
    """Whether no layer is being called or built, and no scope is open."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    return not any(map(state.get, _CONTEXTS))


def in_stateless_scope() -> bool:
    """Whether a scope is holding back assignments to variables."""
    return current_scope() is not None


def current_scope() -> keras.StatelessScope | None:
    return getattr(global_state.GLOBAL_STATE_TRACKER, "stateless_scope", None)


TRAINABLE = "_trainable"  # Where a layer or a variable keeps `trainable`.


def own_value(variable: keras.Variable) -> Any:
    """What the variable itself holds, whatever the scope. A stateless trainer leaves `None` there."""
    return variable._value


def own_values_of(variables: Iterable[keras.Variable]) -> list[Any]:
    """Returns `own_value` of each variable, without the cost of a call for each."""
    return [variable._value for variable in variables]


def set_own_values(pairs: Iterable[tuple[keras.Variable, Any]]) -> None:
    """Does what a stateless trainer's `assign` does, whatever the scope, and without its checks."""
    for variable, value in pairs:
        variable._value = value


def awaits_initializer(variable: keras.Variable) -> bool:
    """Whether the variable was made in a scope, and has no value yet. Each read then draws a new one."""
    return variable._value is None and variable._initializer is not None


def in_scope(
    scope: keras.StatelessScope | None, function: Callable[..., Value], /, *args: Any, **kwargs: Any
) -> Value:
    """Calls the function with this as Keras's scope. In `None`, variables are really made and assigned.

    It is no `with` block, since Ctrl-C can skip an `__exit__`, and every later write would be lost.
    """
    outer = current_scope()
    try:
        global_state.GLOBAL_STATE_TRACKER.stateless_scope = scope
        return function(*args, **kwargs)
    finally:
        global_state.GLOBAL_STATE_TRACKER.stateless_scope = outer


def has_new_variables() -> bool:
    """Whether any variable was made inside a scope, and still waits for its value."""
    return bool(global_state.get_global_attribute("uninitialized_variables"))


def initialize_new_variables() -> None:
    """Does now what Keras would do on leaving the outermost scope."""
    in_scope(None, initialize_all_variables)


def in_layer_call() -> bool:
    return global_state.get_global_attribute("current_call_ctx") is not None


def ids_of_losses(layer: keras.Layer) -> set[int]:
    """The `id` of each loss in a scope that counts as this layer's. A new call of a model clears them."""
    return layer._loss_ids


def own_losses(layer: keras.Layer) -> list[Any]:
    """Returns what the layer's last call passed to `add_loss`."""
    return layer._get_own_losses()


def set_losses(layers: Sequence[keras.Layer], losses: Sequence[Any]) -> None:
    """Makes each loss its layer's, in place of all that these layers had."""
    for layer in layers:
        layer._losses[:] = []
    for layer, loss in zip(layers, losses, strict=True):
        layer._losses.append(loss)


@contextlib.contextmanager
def keeping_losses(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """A block after which these layers list the losses that they did before."""
    before = [(list(layer._losses), set(layer._loss_ids)) for layer in layers]
    try:
        yield
    finally:
        for layer, (losses, ids) in zip(layers, before, strict=True):
            layer._losses[:] = losses
            layer._loss_ids.clear()
            layer._loss_ids.update(ids)


def existing_global_seed() -> keras.random.SeedGenerator | None:
    """The generator of draws that have no seed. `set_random_seed` drops it."""
    return global_state.get_global_attribute("global_seed_generator")


def global_seed_generator() -> keras.random.SeedGenerator:
    """Returns Keras's global generator, made if need be. Keras's own function refuses in a JAX trace."""
    if existing_global_seed() is None:
        global_state.set_global_attribute("global_seed_generator", keras.random.SeedGenerator())
    return existing_global_seed()


def loss_tracker(model: keras.Model) -> keras.Metric:
    """The metric that Keras's own steps give the loss to."""
    return model._loss_tracker


def takes_training(layer: keras.Layer) -> bool:
    """Whether the layer's `call` has a parameter `training`."""
    return layer._call_has_training_arg


def with_portable_optimizers(config: Any) -> Any:
    """Returns the config with Keras's public optimizer classes in place of the torch-only ones."""
    if isinstance(config, keras.optimizers.Optimizer):
        config = keras.saving.serialize_keras_object(config)
    if isinstance(config, (list, tuple)):
        return (list if isinstance(config, list) else tuple)(map(with_portable_optimizers, config))
    if not isinstance(config, dict):
        return config
    config = {key: with_portable_optimizers(value) for key, value in config.items()}
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers."):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def mask_of(tensor: Any) -> Any:
    """Returns the tensor's mask. Keras ties that to a tensor's identity, so a copy or cast has none."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    masking.set_keras_mask(tensor, mask)


def set_masks(tensors: Iterable[Any], masks: Iterable[Any]) -> None:
    for tensor, mask in zip(tensors, masks, strict=True):
        if mask is not None:
            set_mask(tensor, mask)


def with_mask_of(original: Any, tensor: Any) -> Any:
    """Gives `tensor`, made from `original`, the mask that it has."""
    set_masks([tensor], [mask_of(original)])
    return tensor


def compiled_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, *, training: bool
) -> Any:
    """Calls the model's `compute_loss`, which gets `training` only if it names that."""
    return model._compute_loss(x, y, y_pred, sample_weight, training)


def has_compiled_loss(model: keras.Model) -> bool:
    return getattr(model, "_compile_loss", None) is not None


def data_loss(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> Any:
    """The compiled loss, without regularizers and added losses."""
    return model._compile_loss(y, y_pred, sample_weight)


def call_context() -> Any:
    """A copy of what Keras passes down from layer to layer, such as `training`."""
    return copy.copy(global_state.get_global_attribute("current_call_ctx"))


def call_context_in(layer: keras.Layer, training: bool | None) -> Any:
    """Returns the context that the layer passes down, even if JAX's `fit` ran its `call` directly."""
    context = call_context() or CallContext(entry_layer=layer)
    context.set_value("training", training)
    return context


def autocast_dtype() -> str | None:
    """The dtype that the running layer reads its variables in, under mixed precision."""
    return getattr(global_state.get_global_attribute("autocast_scope"), "dtype", None)


@contextlib.contextmanager
def building_at_once() -> Iterator[None]:
    """A block that builds each layer as it is loaded. Keras 3.16 would wait for the outermost one."""
    name = "serialization_deferred_build_state"
    outer = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, outer)


class WithoutAutocast:
    """A block in which each variable has its own dtype. In `AutocastScope(None)`, it reports `floatx`."""

    def __enter__(self) -> None:
        self._outer = global_state.get_global_attribute("autocast_scope")
        global_state.set_global_attribute("autocast_scope", None)

    def __exit__(self, *_: object) -> None:
        global_state.set_global_attribute("autocast_scope", self._outer)


def forget_logits(probabilities: Any) -> None:
    """Removes the logits that Keras ties to an activation's result, which a cross-entropy would use."""
    with contextlib.suppress(AttributeError):
        del probabilities._keras_logits


def pass_arguments_untouched(layer: keras.Layer) -> None:
    """Stops Keras from converting and checking a wrapper's arguments, which its inner layer will do."""
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True


def own_metrics(layer: keras.Layer) -> list[keras.Metric]:
    """Returns the metrics that the layer holds as attributes, without those from `compile`."""
    return layer._metrics


def call_signature(layer: keras.Layer) -> inspect.Signature:
    return layer._call_signature


class InCallContext:
    """A block in which layers get that context, and variables are read in that dtype, or their own.

    A generator that Ctrl-C left open would put the outer ones back later, when they have long ended.
    """

    def __init__(self, context: Any, dtype: str | None = None) -> None:
        self._inner = copy.copy(context), AutocastScope(dtype)

    def __enter__(self) -> None:
        self._outer = call_state()
        set_call_state(self._inner)

    def __exit__(self, *_: object) -> None:
        set_call_state(self._outer)


def call_state() -> tuple[Any, Any]:
    """The running layer's context and its scope for casting variables."""
    state = global_state.GLOBAL_STATE_TRACKER
    return getattr(state, "current_call_ctx", None), getattr(state, "autocast_scope", None)


def set_call_state(both: tuple[Any, Any]) -> None:
    state = global_state.GLOBAL_STATE_TRACKER
    state.current_call_ctx, state.autocast_scope = both


def take_initial_epoch(model: keras.Model) -> int:
    """Returns the epoch at which `BackupAndRestore` resumes, and clears it."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch or 0


class Saveable(KerasSaveable):
    """As an attribute of a model, gets a group of its own in the weights' file, and is no layer."""

    def _obj_type(self) -> str:
        return "Loss"  # Keras takes only its own kinds.


class Untracked(Generic[Value]):
    """Holds a value where Keras neither rewrites its containers nor saves what is in them."""

    def __init__(self, value: Value) -> None:
        self.value = value


@contextlib.contextmanager
def with_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block, unseen by Keras's tracking."""
    own: Any = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and each layer within it, once. Keras lists sublayers publicly only for models."""
    return root._flatten_layers()


def sublayers(root: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that `root` holds directly."""
    return root._layers


def saved_attributes(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """The attributes in which saving looks for sublayers, in its order."""
    return saving_lib._walk_saveable(layer)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights of the layer itself, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def untrained_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's own weights that were created as not trainable, such as statistics."""
    return layer._non_trainable_variables


def add_dotted_weight(layer: keras.Layer, name: str, **settings: Any) -> keras.Variable:
    """`add_weight` for a name such as "block.0.bias". On torch, a variable's path may hold no dot."""
    variable = layer.add_weight(name=name.replace(".", "__").replace("/", "__"), **settings)
    variable._name = name
    return variable


def weights_of(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for."""
    return optimizer._trainable_variables


def lower_loss_scale(optimizer: keras.optimizers.LossScaleOptimizer) -> None:
    """Lowers the loss scale, as the optimizer does when it skips a gradient that is not finite."""
    optimizer._stateful_handle_non_finite_grads()


def is_in_a_graph(layer: keras.Layer) -> bool:
    """Whether a functional or Sequential model calls the layer directly."""
    return bool(layer._inbound_nodes)


def compiled_metrics(model: keras.Model) -> list[Any]:
    """What `compile` got as `metrics` and `weighted_metrics`, which Keras wraps only at their first use."""
    compiled = getattr(model, "_compile_metrics", None)
    return [] if compiled is None else [compiled._user_metrics, compiled._user_weighted_metrics]


def unstacked(batches: Iterable[Any]) -> Any:
    """Marks batches as separate ones, for a trainer that would otherwise take them for one stack."""
    return data_adapter_utils.PartialBatchList(batches)
