"""A layer with state that one pure step advances."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
from multigrad.base import nests, saving
from multigrad.base.arguments import check_names, is_count, wanted_names
from multigrad.base.errors import RefusedType, RefusedValue
from multigrad.base.frames import is_being_made
from multigrad.base.hooks import TIME_DISTRIBUTED
from multigrad.base.keras_internals import Untracked, all_layers, is_building
from multigrad.base.stateless_trainer import sync_variables
from multigrad.engine.plugin import plugin
from multigrad.layers.stepping import advance_once, is_set_in_step, read_state_of, run_on_state
from multigrad.variables.state import StateForm, constant_initializer, stored

_SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "streams": (lambda value: value is None or is_count(value), "the batch size, or None"),
    "update": (lambda value: value in ("always", "training"), "'always' or 'training'"),
    "resettable": (lambda value: isinstance(value, bool), "True or False"),
}


class StatefulLayer(keras.Layer):
    """A layer that carries state from each call to the next. Define `initial_state` and `step`.

    - `step` must be pure. Its `state` is a constant, so no gradient reaches an earlier call. `state += x`
      makes a new tensor on every backend.
    - The state advances once per call, and never for building or tracing. Calls from several threads take
      turns. A new state of another structure, shape or dtype is an error, and the old one stays.
    - Floats in the state take the layer's variable dtype, and Python integers become int32. TensorFlow
      stores those as int64, which XLA can reach on a GPU.
    - Under mixed precision, the state, the input, the weights and the sublayers are float32, and the
      output is cast to the compute dtype. So don't share a sublayer with a part of the model that should
      stay in half precision.
    - Sublayers see the input's mask. To pass it on, set `self.supports_masking = True`.
    - A saved model holds the state and its initial value.

    `streams`, `update` and `resettable` are fixed once the constructor has returned.

    Args:
        streams: If given, each of up to this many rows of a batch has a state of its own. A shorter batch
            advances only the first states. Without it, the whole batch shares one state.
        update: "always", or "training" to advance the state only when `training` is true.
        resettable: False marks learned state, such as a codebook. Only the layer's own `reset_state`
            then resets it, and `reset_states`, `preserve_states` and `ResetStates` skip it.
        **kwargs: As for `keras.Layer`. `trainable=False` freezes weights, not state.

    Examples:
        >>> class Total(mg.StatefulLayer):
        ...     def initial_state(self, input_shape):
        ...         return ops.zeros(input_shape[1:])
        ...     def step(self, state, x):
        ...         return state + x, state + x
        >>> total = Total(streams=2)
        >>> _ = total(np.float32([1, 2])), total(np.float32([10]))
        >>> total.state.tolist()
        [11.0, 2.0]
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in vars(cls):
            cls.build = _then_add_state(cls.build)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> "StatefulLayer":
        layer = super().__new__(cls, *args, **kwargs)
        given = tuple(name for name in _SETTINGS if name in kwargs)
        object.__setattr__(layer, "_given", given)
        TIME_DISTRIBUTED.always(_build_time_distributed)
        return layer

    def __init__(
        self,
        *,
        streams: int | None = None,
        update: Literal["always", "training"] = "always",
        resettable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._label = f"The stateful layer {self.name!r}"
        self.streams, self.update, self.resettable = streams, update, resettable
        for method in ("initial_state", "step"):
            if getattr(type(self), method) is getattr(StatefulLayer, method):
                raise TypeError(f"{self._label} must define `{method}`.")
        who = f"The step of layer {self.name!r}"
        self._wanted = wanted_names(self.step, ["state", "x"], who, ["training", "mask"])
        check_names(self._wanted, ["training", "mask"], who)
        self._has_only_rows = True
        # Calls from several threads take turns.
        self._lock_of_state = Untracked(threading.RLock())
        self._form: StateForm | None = None
        self._state_variables: list[keras.Variable] = []

    def initial_state(self, input_shape: Any) -> Any:
        """Returns the first state, as a tensor or a nest. With `streams`, it describes one row.

        This runs once, when the layer is built, so the initial state can't be learned.
        """
        raise NotImplementedError

    step: Callable[..., tuple[Any, Any]] = lambda self, state, x: NotImplemented
    """`step(state, x)` returns `(output, new_state)`. It may also name `training` and `mask`."""

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def build(self, input_shape: Any) -> None:
        if type(self).build is StatefulLayer.build:
            self._add_state(input_shape)

    def _add_state(self, input_shape: Any) -> None:
        if self._form is not None:
            return
        for layer in all_layers(self):
            if layer is not self and layer.compute_dtype != layer.variable_dtype:
                layer.dtype_policy = layer.variable_dtype
        cells = [layer for layer in all_layers(self) if hasattr(layer, "reset_dropout_mask")]
        self._keras_cells = Untracked(cells)
        input_shape = keras.tree.map_shape_structure(_plain_shape, input_shape)
        with plugin(self._label).setting("outside traces"):
            try:
                initial = self.initial_state(input_shape)
            except Exception as error:
                error.add_note(
                    f"`initial_state` got the input shape {input_shape}. Leave out the batch axis, "
                    "and pass `streams=` for one state per row."
                )
                raise
            self._form = form = StateForm(initial, self.variable_dtype, self._label)
        rows = () if self.streams is None else (self.streams,)
        for index, (array, dtype) in enumerate(zip(form.initial, form.dtypes, strict=True)):
            variable = self.add_weight(
                shape=rows + array.shape,
                initializer=constant_initializer(array),
                dtype=stored(dtype),
                trainable=False,
                aggregation="only_first_replica",
                name=f"state_{index}",
            )
            self._state_variables.append(variable)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return run_on_state(self, advance_once, inputs, bool(training), mask)

    @property
    def state(self) -> Any:
        """A NumPy copy of the state. It can be assigned."""
        form = self._built_form()
        sync_variables()
        return form.arrays_in(self._state_variables)

    @state.setter
    def state(self, value: Any) -> None:
        shapes = [tuple(variable.shape) for variable in self._state_variables]
        self._assign(self._built_form().check_arrays(value, shapes))

    @property
    def state_tensors(self) -> Any:
        """The state as constant tensors, for another layer to read in its `call`."""
        return nests.unflatten(self._built_form().structure, read_state_of(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":  # Engines would track the value as a part of the layer.
            object.__setattr__(self, name, value)
        elif name in _SETTINGS:
            super().__setattr__(name, self._checked_setting(name, value))
        elif is_set_in_step(self, value):
            raise RefusedType.of(
                "impure",
                f"{self._label} sets `self.{name}` in `step`, which a compiled call would not "
                "repeat. Return that value as part of the new state.",
            )
        else:
            super().__setattr__(name, value)

    def _checked_setting(self, name: str, value: Any) -> Any:
        is_valid, wanted = _SETTINGS[name]
        if not is_valid(value):
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass {wanted}.")
        if vars(self).get(name, value) != value and not is_being_made(self):
            raise RefusedValue.of(
                "state",
                f"{self._label} can't change `{name}`, as a compiled step or a saved file would keep "
                f"the old value. Pass `{name}={value!r}` to `StatefulLayer.__init__`. To keep what "
                "the layer has learned, make a new one and call `set_weights`.",
            )
        return int(value) if isinstance(value, np.integer) else value

    def reset_state(self) -> None:
        """Puts the state back to its initial value."""
        if self._form is not None:
            self._assign(self._form.initial)

    def _assign(self, arrays: Sequence[np.ndarray]) -> None:
        sync_variables()
        for variable, array in zip(self._state_variables, arrays, strict=True):
            variable.assign(constant_initializer(array)(tuple(variable.shape), variable.dtype))

    def _built_form(self) -> StateForm:
        if self._form is None:
            raise ValueError(
                f"{self._label} has no state until it is built. Call it, or its `build`."
            )
        return self._form

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self._given}}

    # Keras saves a subclass's constructor arguments only if `get_config` bears this mark.
    get_config._is_default = True  # type: ignore[attr-defined]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        # A random initial state could not be drawn again.
        initial = self._form.initial if self._form else []
        extra = {f"multigrad_initial_{index}": array for index, array in enumerate(initial)}
        for key, value in saving.versioned(extra).items():
            store[key] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        own, extra = saving.split_store(store)
        extra = saving.unversioned(extra)
        super().load_own_variables(own)
        if self._form is not None and extra:
            self._form.initial = [
                np.array(extra[f"multigrad_initial_{i}"]) for i in range(len(extra))
            ]


def carriers_of_state(holder: keras.Layer) -> list[StatefulLayer]:
    """The layers inside `holder` that take state from one call to the next, other than learned state."""
    inside = all_layers(holder)[1:]
    looped = [each.layer for each in inside if getattr(each, "_is_recurrent", False)]
    return [
        each
        for each in inside
        if isinstance(each, StatefulLayer)
        and each.resettable
        and (each.streams is not None or each not in looped)
    ]


def _build_time_distributed(
    build: Callable[..., None], wrapper: keras.Layer, input_shape: Any
) -> None:
    """Builds a `TimeDistributed`, and makes its `call` refuse a stateful layer inside it.

    Only running the wrapper is refused, so that a saved model that has one still opens.
    """
    build(wrapper, input_shape)
    if not (carriers := carriers_of_state(wrapper)):
        return
    call = wrapper.call

    @functools.wraps(call)
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if is_building():
            return call(*args, **kwargs)
        raise RefusedValue.of(
            "state",
            f"{carriers[0]._label} is inside `TimeDistributed`, where no gradient would pass from one "
            "time step to the next. Use `multigrad.Recurrent(layer)`.",
        )

    wrapper.call = refuse


def _then_add_state(build: Callable[..., None]) -> Callable[..., None]:
    """Wraps a subclass's `build` to add the state afterwards, so it need not call `super().build`."""

    @functools.wraps(build)
    def wrapper(self: StatefulLayer, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if type(self).build is wrapper:
            self._add_state([*args, *kwargs.values()][0])

    return wrapper


def _plain_shape(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)
