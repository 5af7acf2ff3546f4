"""Hooks on other libraries, and the table of them all.

A hook is installed at its first use and stays, since replacing an attribute again and again slows its
class for good, and other threads would see it come and go. Outside our blocks it only makes the
original call. Nothing in NumPy or the standard library is hooked.

The rows for Keras are below. Each plugin adds those for its engine, in its own `hooks.py`.
`stock/repairs.py` and `views/activations.py` add one for each function behind `keras.ops` that they change.
"""

import contextlib
import functools
import inspect
import itertools
import pkgutil
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
from multigrad.base import keras_internals
from multigrad.base.frames import TRAINER_METHODS
from multigrad.base.mode import Block, thread

Handler = Callable[..., Any]
"""`handler(proceed, *args, **kwargs)` stands in for a call, and makes it by calling `proceed`."""


class Place(NamedTuple):
    """A function, method, property or registry of functions, as an attribute of a class or module.

    Attributes:
        owner: The class or module, or the name of a module that is not imported yet.
        default: For a hidden hook, and a method that the class lacks: what it does in a block.
    """

    owner: Any
    name: str
    default: Callable[..., Any] | None = None


TABLE: dict[str, "Hook"] = {}
EVERYWHERE: dict[str, Handler] = {}
"""By a hook's name, the handler that holds on all threads for now."""
_installing = threading.Lock()


class Hook:
    """Wraps some functions of another library, so that a block can see and change their calls.

    Args:
        name: Its key in the table.
        reason: What can't be done without it.
        *places: Each is the arguments of a `Place`.
        is_hidden: Whether a lookup outside its blocks finds a class's original method. That is for
            tensors, whose engines tell methods by their identity.
    """

    def __init__(
        self, name: str, reason: str, *places: tuple[Any, ...], is_hidden: bool = False
    ) -> None:
        self.name, self.reason, self.is_hidden = name, reason, is_hidden
        self.places: list[Place] = []
        self._waiting: list[Place] = []
        self._lasting: tuple[Handler, ...] = ()
        self._standing: dict[object, Handler] = {}
        self.add(*places)
        TABLE[name] = self

    def add(self, *places: tuple[Any, ...]) -> None:
        """Gives the hook further places, such as an engine's ways to do what Keras's places do."""
        new = [place for place in itertools.starmap(Place, places) if place not in self.places]
        self.places += new
        self._waiting += new

    def by(self, handler: Handler) -> Block:
        """A block that sends this thread's calls through `handler`, and then those of outer blocks."""
        return Block({"handlers": with_handlers({self: handler})})

    def always(self, handler: Handler) -> None:
        """Sends every call through `handler` from now on, even outside multigrad's code.

        The handler must change nothing for a model that doesn't use multigrad. Giving it again does
        nothing, and other handlers stay.
        """
        if handler not in self._lasting:
            self._lasting += (handler,)
        self.install()

    def everywhere(self, handler: Handler) -> contextlib.ExitStack:
        """Sends the calls of all threads through `handler`, until the result is closed."""
        self.install()
        key, undo = object(), contextlib.ExitStack()
        self._standing[key] = EVERYWHERE[self.name] = handler
        undo.callback(self._take_back, key)
        return undo

    def _take_back(self, key: object) -> None:
        """Removes one handler of `everywhere`. Two threads can close their blocks in either order."""
        del self._standing[key]
        if self._standing:
            EVERYWHERE[self.name] = next(reversed(self._standing.values()))
        else:
            del EVERYWHERE[self.name]

    def install(self) -> None:
        """Puts the hook in those of its places that don't have it yet."""
        with _installing:
            while self._waiting:
                owner, name, default = self._waiting[-1]
                owner = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
                setattr(owner, name, self._replacement(owner, name, default))
                self._waiting.pop()

    def _replacement(self, owner: Any, name: str, default: Callable[..., Any] | None) -> Any:
        if isinstance(hidden := vars(owner).get(name), _OnlyInBlocks):  # It stays outermost.
            return _OnlyInBlocks(hidden.hook, self._wrapped(hidden.original), None)
        found = getattr(owner, name, None)
        if isinstance(found, property) and found.fget is not None:
            return found.getter(self._wrapped(found.fget))
        if isinstance(found, dict):
            return type("Registry", (dict,), {"get": self._wrapped(dict.get)})(found)
        if self.is_hidden and inspect.isclass(owner):
            return _OnlyInBlocks(self, found, default)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        return staticmethod(self._wrapped(found)) if is_static else self._wrapped(found)

    def _wrapped(self, original: Any) -> Callable[..., Any]:
        name = self.name

        def hooked(*args: Any, **kwargs: Any) -> Any:
            call = original
            for handler in self._lasting:
                call = functools.partial(handler, call)
            if (standing := EVERYWHERE.get(name)) is not None:
                call = functools.partial(standing, call)
            for handler in thread.mode.handlers.get(name, ()):
                call = functools.partial(handler, call)
            return call(*args, **kwargs)

        # `torch.compile` keeps only a few variants of one code object, so each hook has its own.
        hooked.__code__ = hooked.__code__.replace()
        return functools.update_wrapper(hooked, original)


class _OnlyInBlocks:
    """A method that is found only while a block of its hook is open on this thread."""

    def __init__(self, hook: Hook, original: Any, default: Any) -> None:
        self.hook, self.original, self.method = hook, original, hook._wrapped(original or default)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self.method if self.hook.name in thread.mode.handlers else self.original
        if method is None:
            raise AttributeError(self.method.__name__)
        # Not by the method's own `__get__`, on which the compiler of torch 2.14 fails.
        return method if instance is None else types.MethodType(method, instance)


def with_handlers(new: Mapping[Hook, Handler]) -> dict[str, tuple[Handler, ...]]:
    """Returns the mode's handlers with `new` added innermost, and installs their hooks if need be."""
    handlers = dict(thread.mode.handlers)
    for hook, handler in new.items():
        if hook._waiting:
            hook.install()
        handlers[hook.name] = (*handlers.get(hook.name, ()), handler)
    return handlers


def _defining(name: str, *classes: type | None) -> list[tuple[type, str]]:
    """The classes that define the method, which are not always those that Keras exports.

    A backend or a version of Keras may lack the class, or the method.
    """
    found = (
        next(base for base in inspect.getmro(each) if name in vars(base))
        for each in classes
        if each is not None and hasattr(each, name)
    )
    return [(each, name) for each in dict.fromkeys(found)]


def on_backend_functions(reason: str, *paths: str) -> Hook:
    """Returns the hook for functions behind `keras.ops`, such as "nn.relu". An older Keras lacks some.

    Features share a row, since of two hooks on one function, the outer could hide a call from the inner.
    """
    if row := TABLE.get(paths[0]):
        row.reason += f" {reason}"
        return row
    row = Hook(paths[0], reason)
    for module, name in (path.split(".") for path in paths):
        if hasattr(*(place := keras_internals.backend_function(module, name))):
            row.add(place, *keras_internals.holders_of(module, getattr(*place)))
    return row


_OPTIMIZERS = (
    keras.optimizers.Optimizer,
    keras.optimizers.LossScaleOptimizer,
    getattr(keras.optimizers, "MultiOptimizer", None),  # An older Keras has none.
)

READS = Hook(
    "reads",
    "Keras shows reads only to a scope that also defers new variables and takes over losses.",
    *_defining("value", keras.Variable),
)
WRITES = Hook(
    "writes",
    "Keras shows assignments only to a scope that also holds them back.",
    *_defining("assign", keras.Variable),
)
ESCAPES = Hook(
    "escapes",
    "A value that leaves the engine loses its gradient, and most engines say nothing.",
    (keras_internals.NUMPY_CONVERTER, "convert_to_numpy"),
    *_defining("numpy", keras.Variable),
    is_hidden=True,
)
NUMPY_PROTOCOLS = (
    (
        "__array_wrap__",
        lambda _, array, context=None, is_scalar=False: array[()] if is_scalar else array,
    ),
    (
        "__array_function__",
        lambda _, function, types, args, kwargs: function.__wrapped__(*args, **kwargs),
    ),
)
"""For `ESCAPES`, where NumPy reads a tensor's memory directly. It calls the tensor only if these exist."""
CONDITIONS = Hook(
    "conditions",
    "An eager engine would let Python branch on a tensor, in code that the others trace.",
    is_hidden=True,
)
BRANCHES = Hook(
    "branches",
    "A value that a branch assigns in a scope would leak from its trace.",
    (keras_internals.BACKEND_OPS.core, "cond"),
    (keras_internals.BACKEND_OPS, "cond"),  # Keras's optimizers call it by this name.
)
SWITCHES = Hook(
    "switches",
    "A value that one of its branches assigns in a scope would leak too.",
    (keras_internals.BACKEND_OPS.core, "switch"),
)
NEW_VARIABLES = Hook(
    "new variables",
    "Compiled code would make a variable once, where an eager engine makes one in each call.",
    *_defining("__init__", keras.Variable),
)
GLOBAL_SEEDS = Hook(
    "global seeds",
    "On JAX, Keras refuses a draw with no seed in any trace, though its state can be carried like any other.",
    (keras_internals.SEED_GENERATORS, "global_seed_generator"),
)
TRAINERS = Hook(
    "trainers",
    "A trainer empties the variables, or compiles their values, and knows nothing of scopes.",
    *(place for name in TRAINER_METHODS for place in _defining(name, keras.Model)),
)
RNN_CALLS = Hook(
    "rnn calls",
    "An RNN draws its dropout masks even in inference, where they are unused, and a draw may be refused.",
    (keras.layers.RNN, "call"),
)
RNN_MASKS = Hook(
    "rnn masks",
    "This is where its cells draw them, without knowing whether they are training.",
    *_defining("_create_dropout_mask", keras.layers.LSTMCell),
)
DRAWS = {
    name: Hook(
        f"random.{name}",
        "Each backend draws other numbers. On torch, unseeded dropout writes nothing that a scope sees.",
        (keras_internals.backend.random, name),
    )
    for name in (
        *("normal", "truncated_normal", "uniform", "beta", "gamma"),
        *("binomial", "categorical", "dropout", "randint", "shuffle"),
    )
}
OWN_DRAWS = Hook(
    "own draws",
    "Noise would hide whether a loss is a sum over rows, so copies of a row must get the same draws.",
    ("multigrad.random.streams", "_words"),
)
TORCH_MODULES = Hook(
    "torch modules",
    "A wrapped module reads its own parameters, and not the values that a scope gives them.",
    (keras.layers.TorchModuleWrapper, "call"),
)
UPDATES = Hook(
    "updates",
    "Compiled code's optimizers must be built outside its trace, and may write past `assign`.",
    *_defining("apply", *_OPTIMIZERS),
)
UPDATES_IN_PLACE = Hook(
    "updates in place",
    "These methods of a backend's optimizers change its own variables, and so get past a scope.",
)
VARIABLE_KEYS = Hook(
    "variable keys",
    "TensorFlow's optimizers tell variables apart by what they hold, which a scope replaces.",
)
LOSS_SCALES = Hook(
    "loss scales",
    "An optimizer divides by its loss scale even if an own step never multiplied by it.",
    *_defining("scale_loss", *_OPTIMIZERS[:2]),
)
BUILDS = Hook(
    "builds",
    "On torch, a layer that has been built lists its variables themselves, and a step's reads give values.",
    *_defining("_post_build", keras.Layer),
)
METRIC_VARIABLES = Hook(
    "metric variables",
    "Compiled code builds metrics, and a TensorFlow graph can't give replicas their first values.",
    (keras.Metric, "add_variable"),
)
BACKUPS = Hook(
    "backups",
    "`BackupAndRestore` builds the compiled optimizer on all the weights, which an own step may not give it.",
    (keras.callbacks.BackupAndRestore, "on_train_begin"),
)
AVERAGE_SWAPS = Hook(
    "average swaps",
    "`SwapEMAWeights` knows only the compiled optimizer, and an own step may apply others.",
    (keras.callbacks.SwapEMAWeights, "_swap_variables"),
    (keras.callbacks.SwapEMAWeights, "_finalize_ema_values"),
)
RATE_SCHEDULES = Hook(
    "rate schedules",
    "These callbacks set the compiled optimizer's rate, even if an own step never uses it.",
    (keras.callbacks.LearningRateScheduler, "on_epoch_begin"),
    (keras.callbacks.ReduceLROnPlateau, "on_train_begin"),
)
SUMMARIES = Hook(
    "summaries",
    "`TensorBoard` reports the compiled optimizer's rate and steps, even if an own step never uses it.",
    *((keras.callbacks.TensorBoard, f"on_{x}") for x in ("epoch_begin", "epoch_end", "test_end")),
)
STEP_FUNCTIONS = {
    kind: Hook(
        f"{kind} function",
        "A snapshot must precede a step that calls the host, and Keras tells no layer when one begins.",
        *_defining(f"make_{kind}_function", keras.Model),
    )
    for kind in ("train", "test", "predict")
}
STOCK_STEPS = Hook(
    "stock steps",
    "Keras's step gives an optimizer no loss to evaluate again. Under `portable`, a stateless trainer "
    "would drop a layer's write to a trainable weight, and a graph may reorder a read.",
    *_defining("train_step", keras.Model),
)
STOCK_INFERENCE = Hook(
    "stock inference",
    "A stateless trainer would drop a layer's write to a trainable weight there too.",
    *_defining("test_step", keras.Model),
    *_defining("predict_step", keras.Model),
)
STATE_SYNCS = Hook(
    "state syncs",
    "After `predict`, MLX's trainer puts back only the variables that are not trainable.",
    *_defining("state_sync", keras.Model),
)
TOTAL_LOSSES = Hook(
    "total losses",
    "For a model that has no loss, Keras raises on most backends, and reports 0 on JAX.",
    *_defining("compute_loss", keras.Model),
)
MINIMIZE = Hook(
    "minimize",
    "`compile` may wrap an own step's optimizer in a `LossScaleOptimizer`, which lacks this method.",
    is_hidden=True,
)
TIME_DISTRIBUTED = Hook(
    "time distributed",
    "Keras doesn't tell a stateful layer that it is wrapped, and so gets no gradient through time.",
    (keras.layers.TimeDistributed, "build"),
)
COMPILED_LOSSES = Hook(
    "compiled losses",
    "Keras matches a dict of losses or targets only to outputs that are of that very type.",
    (keras_internals.CompileLoss, "call"),
)

# These serve places and views.
LAYER_CALLS = Hook(
    "layer calls",
    "Keras lets no one see or change what a layer takes and gives, short of editing the model.",
    (keras.Layer, "__call__"),
)
DIRECT_CALLS = Hook(
    "direct calls",
    "`TimeDistributed`, `stateless_call` and some users go to a layer's `call` past its `__call__`.",
    (keras.Layer, "call"),  # A class is added when one of its layers is first visited.
)
FUSED_RNNS = Hook(
    "fused rnns",
    "Some backends run an LSTM or a GRU without calling its cell, or its activations.",
    *keras_internals.rnn_kernels("lstm", "gru"),
)
FUSED_DIRECTIONS = Hook(
    "fused directions",
    "Some backends run a `Bidirectional` without calling its two layers.",
    *keras_internals.rnn_kernels("bidirectional_lstm", "bidirectional_gru"),
)
RELU_VARIANTS = Hook(
    "relu variants",
    "Keras builds a ReLU with a slope or a threshold from plain ones, which are not the model's own.",
    (keras_internals.ACTIVATIONS.ReLU, "static_call"),
)
MISH = Hook(
    "mish",
    "This activation has no function behind `keras.ops`.",
    (keras_internals.ACTIVATIONS.Mish, "static_call"),
)

# These serve `multigrad.portable` alone.
PIPELINE_BACKENDS = Hook(
    "pipeline backends",
    "In `tf.data`, a preprocessing layer runs on TensorFlow's backend, whatever the active one.",
    (keras_internals.DynamicBackend, "__getattr__"),
)
PIPELINE_SEEDS = Hook(
    "pipeline seeds",
    "There it gets a generator with a new seed, unless TensorFlow's backend is the active one.",
    *_defining("_get_seed_generator", keras.layers.RandomFlip),
)
AUGMIX_SAMPLES = Hook(
    "augmix samples",
    "`AugMix` draws for each of its layers in a trace, and eagerly only for those that it has chosen.",
    *_defining("_sample_layer_transformations", keras.layers.AugMix),
)
NEW_EPOCHS = Hook(
    "new epochs",
    "Each backend shuffles in its own way, and takes its own look at the first batches.",
    (keras_internals.EpochIterator, "__init__"),
)
SYMBOLIC_BUILDS = Hook(
    "symbolic builds",
    "While a part of a model is unbuilt, some trainers look at the first batches before each validation.",
    *_defining("_symbolic_build", keras.Model),
    *_defining("_maybe_symbolic_build", keras.Model),
)
EPOCH_RESETS = Hook(
    "epoch resets",
    "This is the only sign that a trainer has ended its look at the first batches.",
    (keras_internals.EpochIterator, "reset"),
)
EPOCH_NUMBERS = Hook(
    "epoch numbers",
    "Only callbacks are told the epoch. A look at `fit`'s frame would keep its last iterator alive.",
    (keras.callbacks.CallbackList, "on_epoch_begin"),
)
EPOCHS = Hook(
    "epochs",
    "Each pass over the data needs its order, and some backends open the next one too early.",
    (keras_internals.EpochIterator, "_enumerate_iterator"),
)
SLICEABLES = Hook(
    "sliceables",
    "The adapter for arrays takes no order from outside, but reads all its rows through these.",
    (keras_internals.ARRAY_SLICING, "convert_to_sliceable"),
)
INDEX_SHUFFLES = Hook(
    "index shuffles",
    "Where that adapter makes an engine's own pipeline, this is where it asks for an order.",
)
STATE_SAVES = Hook(
    "state saves",
    "Keras saves no generators, so a resumed run would draw other numbers.",
    (keras_internals.SAVING, "_save_state"),
)
STATE_LOADS = Hook(
    "state loads",
    "Keras loads no generators either.",
    (keras_internals.SAVING, "_load_state"),
)
COMPILE_CONFIGS = Hook(
    "compile configs",
    "On torch, Keras saves its optimizers as classes that no other backend can train with.",
    *_defining("get_compile_config", keras.Model),
)
SCOPED_READS = Hook(
    "scoped reads",
    "A stateless trainer compiles in the value of any variable that is not its model's.",
    (keras.StatelessScope, "get_current_value"),
)
LISTED_VARIABLES = Hook(
    "listed variables",
    "A stateless trainer carries only the variables that a layer lists, and an RNN doesn't list its states.",
    (keras.Layer, "variables"),
)
STATELESS_UPDATES = Hook(
    "stateless updates",
    "A stateless trainer's optimizer must start from the value that a layer has assigned.",
    *_defining("stateless_apply", *_OPTIMIZERS),
)
FITS = Hook(
    "fits",
    "`multigrad compare --portable` records the runs of a script that knows nothing of it.",
    *_defining("fit", keras.Model),
)
