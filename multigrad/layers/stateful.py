"""A layer with state that one pure step advances."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops
from multigrad.base import nests, saving
from multigrad.base.arguments import add_hint, check_names, is_count, wanted_names
from multigrad.base.keras_internals import Untracked, all_layers, is_building, mask_of, set_mask
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.shards import Shard, all_have_rows, can_gather_rows, whole_batch
from multigrad.engine.tensors import cast, is_float, on_keras_device
from multigrad.layers.streams import first_rows, over_first_rows, refuse_batch_in_state
from multigrad.variables.state import StateForm, as_stored, constant_initializer, stored

_STREAMS_HINT = (
    " For one state per row of the batch, pass `streams=` with the batch size. For one state in all, "
    "reduce over the batch in `step`."
)
_BATCH_IN_STATE = f" gave an output with the rows of its state, not of its input.{_STREAMS_HINT}"
_DRIFT = (
    "has different states on different replicas. Assign or reset it in every process, and draw any "
    "random numbers in `initial_state` and `step` from the same seed."
)
# Holds the layer whose `step` is running. A context variable would break torch.compile's graph.
_this_thread = threading.local()


class StatefulLayer(keras.Layer):
    """A layer that carries state from each call to the next. Define `initial_state` and `step`.

    Args:
        streams: If given, each of up to this many rows of a batch has a state of its own.
            Otherwise the whole batch shares one.
        update: "always", or "training" to advance the state only when `training` is true.
        **kwargs: As for `keras.Layer`. `trainable=False` freezes weights, not state.

    Example:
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
        given = tuple(name for name in ("streams", "update") if name in kwargs)
        object.__setattr__(layer, "_given", given)
        return layer

    def __init__(
        self,
        *,
        streams: int | None = None,
        update: Literal["always", "training"] = "always",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._label = f"The stateful layer {self.name!r}"
        if streams is not None and not is_count(streams):
            raise ValueError(
                f"{self._label} has `streams={streams!r}`. Pass the batch size, or None."
            )
        if update not in ("always", "training"):
            raise ValueError(f"{self._label} has `update={update!r}`. Pass 'always' or 'training'.")
        for method in ("initial_state", "step"):
            if getattr(type(self), method) is getattr(StatefulLayer, method):
                raise TypeError(f"{self._label} must define `{method}`.")
        self.streams = streams and int(streams)
        self.update = update
        who = f"The step of layer {self.name!r}"
        self._wanted = wanted_names(self.step, ["state", "x"], who)
        check_names(self._wanted, ["training", "mask"], who)
        self._has_only_rows = True
        # Calls from several threads take turns.
        self._multigrad_lock = Untracked(threading.RLock())
        self._form: StateForm | None = None
        self._state_variables: list[keras.Variable] = []

    def initial_state(self, input_shape: Any) -> Any:
        """Returns a tensor or a nest. With `streams`, it describes one row."""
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
        input_shape = keras.tree.map_shape_structure(_plain_shape, input_shape)
        with plugin(self._label).outside_traces():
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
        try:
            if can_gather_rows():
                return plugin().run_uncompiled(self._advance_together, inputs, bool(training), mask)
            if plugin().replicas.position()[1] > 1:  # Their threads take turns, and would deadlock.
                return self._advance(inputs, bool(training), mask)
            with plugin().locked(self._multigrad_lock.value):
                return self._advance(inputs, bool(training), mask)
        except Exception:
            plugin().rescue_weights()
            raise

    def _advance_together(self, inputs: Any, training: bool, mask: Any) -> Any:
        """A step may combine rows in any way, so each replica runs it on the whole batch."""
        if not self._has_only_rows:
            raise ValueError(
                f"{self._label} runs on several replicas, so the first axis of each input and "
                "output must be the batch."
            )
        shard = Shard(nests.flatten(inputs)[0][0], self._label)
        inputs, mask = shard.gather((inputs, mask))
        with whole_batch():
            outputs = self._advance(inputs, training, mask)
        state = [plugin().as_tensor(variable) for variable in self.non_trainable_weights]
        plugin().replicas.require_same(state, f"{self._label} {_DRIFT}")
        return shard.own_rows(outputs)

    def _advance(self, inputs: Any, training: bool, mask: Any) -> Any:
        form, engine = self._built_form(), plugin()
        inputs = _for_step(inputs, mask, self.variable_dtype)
        whole = [
            cast(engine.read(each), dtype)
            for each, dtype in zip(self._state_variables, form.dtypes, strict=True)
        ]
        state = whole
        if self.streams is not None:
            state = first_rows(whole, self.streams, nests.flatten(inputs)[0][0], self._label)
        own = [engine.immutable(leaf) for leaf in state]
        known = {"training": training, "mask": mask}
        outer, _this_thread.stepping = getattr(_this_thread, "stepping", None), self
        try:
            with engine.rebinding([*own, *nests.flatten(inputs)[0]]):
                result = self.step(
                    nests.unflatten(form.structure, own),
                    inputs,
                    **{name: known[name] for name in self._wanted},
                )
        except Exception as error:
            if self.streams is None:
                add_hint(error, repr(self.name), _STREAMS_HINT.strip())
            raise
        finally:
            _this_thread.stepping = outer
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(
                f"{self._label} returned {nests.outline_of(result)} from `step`. Return the pair "
                "(output, new_state)."
            )
        new = form.check_tensors(result[1], state, _STREAMS_HINT if self.streams is None else "")
        if self.streams is None:
            new = refuse_batch_in_state(result[0], new, inputs, self._label + _BATCH_IN_STATE)
        if is_building():  # Changes nothing, but lets the engine refuse early.
            self._has_only_rows &= all_have_rows((inputs, result[0]))
            _write(self, whole)
        elif training or self.update == "always":
            if self.streams is not None:
                new = [over_first_rows(*pair) for pair in zip(new, whole, strict=True)]
            _write(self, new)
        return _cast_floats(result[0], self.compute_dtype)

    @property
    def state(self) -> Any:
        """A NumPy copy of the state. It can be assigned."""
        form = self._built_form()
        plugin().sync_variables()
        return form.arrays_in(self._state_variables)

    @state.setter
    def state(self, value: Any) -> None:
        shapes = [tuple(variable.shape) for variable in self._state_variables]
        self._assign(self._built_form().check_arrays(value, shapes))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":  # Engines would track the value as a part of the layer.
            object.__setattr__(self, name, value)
        elif _is_set_in_step(self, value):
            raise TypeError(
                f"{self._label} sets `self.{name}` in `step`, which a compiled call would not "
                "repeat. Return that value as part of the new state."
            )
        else:
            super().__setattr__(name, value)

    def reset_state(self) -> None:
        """Puts the state back to its initial value."""
        if self._form is not None:
            self._assign(self._form.initial)

    def _assign(self, arrays: Sequence[np.ndarray]) -> None:
        plugin().sync_variables()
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


def _then_add_state(build: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `build` need not call ours."""

    @functools.wraps(build)
    def wrapper(self: StatefulLayer, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if type(self).build is wrapper:
            self._add_state([*args, *kwargs.values()][0])

    return wrapper


def _is_set_in_step(layer: StatefulLayer, value: Any) -> bool:
    is_tensor = not isinstance(value, keras.Variable) and ops.is_tensor(value)
    return is_tensor and getattr(_this_thread, "stepping", None) is layer


def _plain_shape(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _for_step(inputs: Any, mask: Any, dtype: str) -> Any:
    """The inputs as `step` gets them, each with its mask for the sublayers to find."""
    leaves, structure = nests.flatten(inputs)
    masks = nests.align(structure, mask) or [None] * len(leaves)
    prepared = []
    for x, given in zip(leaves, masks, strict=True):
        own = mask_of(x)
        y = plugin().immutable(on_keras_device(_cast_floats(x, dtype)))
        if given is not None and given is not own:
            set_mask(y := ops.copy(y) if y is x else y, given)
        elif own is not None:
            set_mask(y, own)
        prepared.append(y)
    return nests.unflatten(structure, prepared)


def _cast_floats(nest: Any, dtype: str) -> Any:
    def with_mask(x: Tensor) -> Tensor:
        found = ops.dtype(x)
        if found == dtype or not is_float(found):
            return x
        y = ops.cast(x, dtype)
        if (mask := mask_of(x)) is not None:
            set_mask(y, mask)
        return y

    return nests.map_leaves(with_mask, nest)


def _write(layer: StatefulLayer, state: Sequence[Tensor]) -> None:
    variables = layer._state_variables
    plugin().write_state(layer._label, variables, as_stored(state, variables))
