"""An optimizer whose step sees all weights as one vector, and all gradients as another."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import add_hint, check_names, is_count, wanted_names
from multigrad.base.errors import Unsupported
from multigrad.base.keras_internals import Untracked, weights_of
from multigrad.base.mode import mode
from multigrad.engine.host_calls import call_host
from multigrad.engine.plugin import plugin, run_as_written
from multigrad.engine.rule import ResultSpec, Tensor
from multigrad.engine.tensors import cast, dtype_of, is_tensor
from multigrad.optimizers.config import SelfConfiguring
from multigrad.optimizers.looks import Looks, offered_looks
from multigrad.optimizers.minimizing import minimize
from multigrad.optimizers.model_step import replace_stock_steps
from multigrad.optimizers.packing import Packing
from multigrad.optimizers.weights import other_weights_error, require_steppable
from multigrad.variables.state import StateForm, as_stored, constant_initializer, stored
from multigrad.variables.step import wrap_new_steps

Nest = TypeVar("Nest")
_VALUES, _LOOKS = ("learning_rate", "iteration", "loss"), ("value_and_grad", "hvp")
_DRIFT = (
    "took different steps on different replicas. Each needs the same weights and gradients, and "
    "any random numbers must come from the same seed."
)


class FlatOptimizer(SelfConfiguring):
    """A Keras optimizer defined by `initial_state(x)` and `step(state, x, g)`.

    `x` holds all trainable weights as one vector, in their widest dtype and at least float32. `g` is their
    gradient. It is dense, with repeated embedding rows summed before clipping. An unused weight has a zero
    gradient, and is stepped and decayed like any other. If a step raises an error, or changes the state's
    structure, shapes or dtypes, no weight changes.

    Set the class attribute `host = True` to write both methods in NumPy. Plain `fit` then copies the state
    at each step, and on TensorFlow needs `jit_compile=False`.

    On TensorFlow, an `initial_state` that depends on the values of `x` needs the model built before `fit`.
    Under `mixed_float16`, a step that names `loss` needs `compile(auto_scale_loss=False)` and the
    optimizer's own `loss_scale_factor`, unless it also looks again.

    Args:
        learning_rate: A number or a schedule, for a `step` that names it.
        **kwargs: Keras's standard arguments, such as `clipnorm` and `weight_decay`.

    Looking again:
        A call of `value_and_grad` or `hvp` in `step` is a look. Its results are not scaled or clipped.
        Under `mixed_float16`, a look that overflows skips the step and lowers the loss scale. In a driver
        it sees all the data, and a point outside the bounds is moved onto them. On torch, a step that
        looks again runs eagerly, even with `jit_compile=True`.

        Such a step refuses a bare `apply`, a `MultiOptimizer`, `host = True`, gradient accumulation and a
        trainable `TorchModuleWrapper`. On TensorFlow and torch, it also refuses replicas, and a weight
        that is read inside `keras.remat`. On JAX and MLX, it refuses a model that assigns a variable which
        the model doesn't list, such as a stateful RNN's or the seed of an unseeded draw.

    Examples:
        >>> class Descent(mg.FlatOptimizer):
        ...     def step(self, state, x, g, learning_rate):
        ...         return x - learning_rate * g, state
        >>> weight = keras.Variable([1.0, 2.0])
        >>> Descent(0.5).apply([ops.ones(2)], [weight])
        >>> weight.numpy().tolist()
        [0.5, 1.5]
    """

    host = False
    step: Callable[..., tuple[Any, Any]]
    """`step(state, x, g)` returns the new `(x, state)`.

    It may also name `learning_rate`, `iteration` (the number of earlier steps) and `loss`, and
    two functions on vectors like `x`, for this batch's loss: `value_and_grad(x)`, and `hvp(v)`, the
    product with the Hessian at the point where `g` was taken.
    """
    minimize = minimize

    def __init__(self, learning_rate: Any = 0.001, **kwargs: Any) -> None:
        if "host" in kwargs:
            raise TypeError(f"{type(self).__name__} got `host=`. Set it as a class attribute.")
        if isinstance(learning_rate, (int, np.number)):
            learning_rate = float(learning_rate)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._label = f"The optimizer {type(self).__name__}"
        if isinstance(learning_rate, float):  # On JAX, Keras rounds it to float32 on the way in.
            self.learning_rate = cast(learning_rate, keras.config.floatx())
        if not hasattr(self, "step"):
            raise TypeError(f"{self._label} must define `step(self, state, x, g)`.")
        who = f"The step of {type(self).__name__}"
        names = wanted_names(self.step, ["state", "x", "g"], who, [*_VALUES, *_LOOKS])
        check_names(names, [*_VALUES, *_LOOKS], who)
        self._wanted = tuple(name for name in names if name in _VALUES)
        self._wanted_looks = tuple(name for name in names if name in _LOOKS)
        self._looks_again = bool(self._wanted_looks)
        if self._looks_again:
            self._refuse_settings_without_looks(f"{who} names `{self._wanted_looks[0]}`")
            replace_stock_steps()
        if self.host:
            wrap_new_steps()
        self._in_transit = _InTransit()

    def _refuse_settings_without_looks(self, cause: str) -> None:
        if self.host:
            raise Unsupported.of(
                "step",
                f"{cause}, but with `host = True` it runs outside the engine, where it can't call the "
                "model. Write it with `keras.ops`, and branch with `keras.ops.cond`.",
            )
        if self.gradient_accumulation_steps:
            raise Unsupported.of(
                "step",
                f"{cause}, which sees one batch, but with `gradient_accumulation_steps` its `g` would be "
                "a mean over several. Use a larger batch instead.",
            )

    def _require_count(self, name: str, value: Any) -> int:
        if not is_count(value):
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass a positive integer.")
        return int(value)

    def _require_above(self, name: str, value: Any, bound: float) -> float:
        if not isinstance(value, (int, float, np.number)) or not bound < value < np.inf:
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass a number above {bound}.")
        return float(value)

    def _require_fraction(self, name: str, value: Any) -> float:
        if not isinstance(value, (int, float, np.number)) or not 0 <= value < 1:
            raise ValueError(f"{self._label} has `{name}={value!r}`. Pass at least 0, and below 1.")
        return float(value)

    @property
    def paths(self) -> list[str]:
        """The weights' paths, in the order of `unflatten`."""
        self._built_packing()
        return list(self._paths.value)

    @property
    def supports_jit(self) -> bool:
        """Whether plain `fit` can run this optimizer with `jit_compile=True`."""
        return not self.host or plugin(self._label).compiles_calls_to("python")

    def initial_state(self, x: Any) -> Any:
        """Returns the first state for the weights `x`: a nest of any shapes. The default is no state."""
        return None

    def flatten(self, parts: Sequence[Any]) -> Any:
        """Joins one tensor or array per weight into a vector like `x`."""
        shapes = [tuple(np.shape(part) if not is_tensor(part) else part.shape) for part in parts]
        if shapes != self._built_packing().shapes:
            raise ValueError(
                f"{self._label} can't flatten parts of shapes {shapes}: its weights have shapes "
                f"{self._packing.shapes}."
            )
        return self._packing.join([part if is_tensor(part) else np.asarray(part) for part in parts])

    def unflatten(self, vector: Any) -> list[Any]:
        """Splits a vector like `x` into one tensor or array per weight."""
        if tuple(vector.shape) != (self._built_packing().size,):
            raise ValueError(
                f"{self._label} can't unflatten shape {tuple(vector.shape)}: `x` has shape "
                f"({self._packing.size},)."
            )
        return self._packing.split(
            vector if isinstance(vector, np.ndarray) else plugin().as_tensor(vector)
        )

    def _built_packing(self) -> Packing:
        if not hasattr(self, "_packing"):
            raise ValueError(f"{self._label} does not know its weights until it is built.")
        return self._packing

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._check_weights(variables)
        self._packing = packing = Packing(variables)
        self._paths = Untracked([variable.path for variable in variables])
        with plugin(self._label).setting("outside traces"):
            x = packing.join([plugin().read(variable) for variable in variables])
            is_known = tuple(x.shape) == (packing.size,)
            self._form = form = self._form_at(x) if is_known else self._form_without_values()
        super().build(variables)
        self._state_variables = [
            self.add_variable(
                array.shape, constant_initializer(array), stored(dtype), name=f"state_{index}"
            )
            for index, (array, dtype) in enumerate(zip(form.initial, form.dtypes, strict=True))
        ]
        form.forget_initial_values()  # An n-by-n matrix should not be held twice.
        if self.gradient_accumulation_steps and "loss" in self._wanted:
            self._loss_sum = self.add_variable((), dtype=packing.dtype, name="loss_sum")

    def _form_at(self, x: Tensor) -> StateForm:
        try:
            initial = self.initial_state(np.array(ops.convert_to_numpy(x)) if self.host else x)
        except MemoryError as error:
            error.add_note(f"{self._label} has no room for its state, for {x.shape[0]:,} weights.")
            raise
        except Exception as error:
            self._hint_at_host(error)
            raise
        return StateForm(initial, self._packing.dtype, self._label)

    def _form_without_values(self) -> StateForm:
        """Finds the state from constants, as weights made in TensorFlow's first trace have no values yet."""
        shape, dtype = (self._packing.size,), self._packing.dtype
        first, second = (self._form_at(ops.full(shape, value, dtype)) for value in (1.0, 2.0))
        pairs = zip(first.initial, second.initial, strict=True)
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
            raise ValueError(
                f"{self._label} starts from the weights' values, which don't exist yet. Build the "
                "model before `fit`, with a `keras.Input` or by calling it."
            )
        return first

    def _check_weights(self, variables: Sequence[keras.Variable]) -> None:
        require_steppable(self._label, variables)

    def scale_loss(self, loss: Tensor) -> Tensor:
        if "loss" in self._wanted:  # This is the only place where Keras shows the loss.
            self._in_transit.by_replica[plugin().replicas.position()[0]] = ops.stop_gradient(loss)
        return super().scale_loss(loss)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step. The gradients are first made dense and combined over replicas, for clipping."""

        looks = self._offered_looks() if self._looks_again else None

        def apply_whole(grads: Sequence[Any], loss: Tensor | None) -> None:
            if not self.built and trainable_variables is not None:
                self.build(list(trainable_variables))
            grads = self._dense_gradients(grads, trainable_variables)
            if "loss" in self._wanted:
                self._in_transit.loss = self._mean_loss(loss)
            self._in_transit.looks = looks
            super(FlatOptimizer, self).apply(grads, None)

        replicas = plugin().replicas
        try:
            loss = self._in_transit.by_replica.pop(replicas.position()[0], None)
            mode().run(replicas.update, apply_whole, list(grads), loss)
        finally:
            self._in_transit.loss = self._in_transit.looks = None

    def _offered_looks(self) -> Looks:
        looks = offered_looks(self._label, weights_of(self))
        if plugin().replicas.splits_batch():
            raise Unsupported.of(
                "replicas",
                f"{self._label} names `{self._wanted_looks[0]}`, but its step runs once for all "
                "replicas, and can't reach their rows. Use one device, or `multigrad.fit_full_batch`.",
            )
        return looks

    def _dense_gradients(self, grads: Sequence[Any], variables: Any) -> list[Tensor]:
        self._built_packing()
        known = weights_of(self)
        given = known if variables is None else list(variables)
        if len(given) != len(known) or any(a is not b for a, b in zip(given, known, strict=True)):
            by_key = dict(zip(map(self._var_key, given), grads, strict=True))
            if set(by_key) != set(map(self._var_key, known)):
                raise other_weights_error(self._label, len(known), len(given))
            grads = [by_key[self._var_key(variable)] for variable in known]
        return list(map(_dense_gradient, grads, known))

    def _mean_loss(self, loss: Tensor | None) -> Tensor:
        if loss is None:
            raise ValueError(
                f"{self._label} needs the loss. Under mixed_float16, compile with "
                "`auto_scale_loss=False` and set `loss_scale_factor`. In a training loop of your own, "
                "call `optimizer.scale_loss(loss)` before `apply`."
            )
        if len(shape := tuple(loss.shape)):
            raise ValueError(f"{self._label} needs a scalar loss, not shape {shape}. Reduce it.")
        loss = cast(loss, self._packing.dtype)
        if not (steps := self.gradient_accumulation_steps):
            return loss
        total = loss + ops.where(ops.equal(self._iterations % steps, 0), 0.0, self._loss_sum.value)
        self._loss_sum.assign(total)
        return total / steps

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        """Does nothing. Decay is part of the flat update, so that a refused step changes no weight."""

    def _backend_increment_gradient_accumulators(self, grads: Any, totals: Any) -> None:
        """Accumulates by plain assignments, since TensorFlow's version runs only inside a replica."""
        for total, gradient in zip(totals, grads, strict=True):
            total.assign(total + gradient)

    def _backend_update_step(self, grads: Sequence[Tensor], _: Any, learning_rate: Any) -> None:
        """Runs `step`. This is Keras's one hook that sees all gradients after clipping and accumulation."""
        engine, packing, weights = plugin(), self._packing, weights_of(self)
        rate = cast(learning_rate, packing.dtype)
        x, g = packing.join(weights), packing.join(grads)
        undecayed = x
        if self.weight_decay:
            decays = np.repeat(
                [self._use_weight_decay(weight) for weight in weights], packing.sizes
            )
            rates = self.weight_decay if decays.all() else self.weight_decay * decays
            x = x - x * (rate * cast(rates, packing.dtype))
        state = list(map(cast, self._state_variables, self._form.dtypes))
        known = {"learning_rate": rate, "iteration": self.iterations, "loss": self._in_transit.loss}
        named = [engine.as_tensor(known[name]) for name in self._wanted]
        if self.host:
            x, *state = run_as_written(self._step_on_host, undecayed, state, [x, g, *named])
        else:
            x, *state = self._step_on_tensors(x, state, g, named)
        engine.replicas.require_same([x], f"{self._label} {_DRIFT}")
        engine.assign(weights, packing.split_and_cast(x))
        engine.assign(self._state_variables, as_stored(state, self._state_variables))

    def _call_step(
        self, x: Any, state: Sequence[Any], g: Any, named: Sequence[Any]
    ) -> tuple[Any, Any]:
        nest = nests.unflatten(self._form.structure, state)
        looks = {name: getattr(self, f"_{name}") for name in self._wanted_looks}
        result = self.step(nest, x, g, **dict(zip(self._wanted, named, strict=True)), **looks)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(
                f"{self._label} returned {nests.outline_of(result)} from `step`. Return the pair "
                "(x, state)."
            )
        if tuple(getattr(result[0], "shape", ())) != (self._packing.size,):
            raise ValueError(
                f"{self._label} returned {nests.outline_of(result[0])} as the new `x`, which must "
                f"have shape ({self._packing.size},). Return the pair (x, state)."
            )
        return result[0], result[1]

    def _value_and_grad(self, x: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = self._in_transit.looks.value_and_grad(self._parts("value_and_grad", x))
        return cast(loss, self._packing.dtype), self._packing.join(gradient)

    def _hvp(self, v: Tensor) -> Tensor:
        return self._packing.join(self._in_transit.looks.hvp(self._parts("hvp", v)))

    def _parts(self, look: str, vector: Tensor) -> list[Tensor]:
        if tuple(getattr(vector, "shape", ())) != (self._packing.size,):
            raise ValueError(
                f"{self._label} called `{look}` on {nests.outline_of(vector):.80}. Pass a vector like "
                f"`x`, of shape ({self._packing.size},). `self.flatten` makes one from parts."
            )
        return self._packing.split_and_cast(vector)

    def _step_on_tensors(
        self, x: Any, state: Sequence[Any], g: Any, named: Sequence[Any]
    ) -> list[Any]:
        try:
            with plugin().stepping(self._label):
                x, g, *state = map(plugin().immutable, (x, g, *state))
                x, new_state = self._call_step(x, state, g, named)
        except Exception as error:
            self._hint_at_host(error)
            raise
        return [x, *self._form.check_tensors(new_state, state)]

    def _hint_at_host(self, error: Exception) -> None:
        if not (self.host or self._looks_again):
            hint = "It gets tensors. For NumPy, or `if` on values, set `host = True` in its class."
            add_hint(error, f"optimizer {type(self).__name__}", hint)

    def _step_on_host(self, x: Any, state: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        """Runs `step` in a host call. `given` holds its x, g and named values.

        While gradients accumulate, the step is skipped, and `x` and `state` are returned as they are.
        """
        shapes = [tuple(leaf.shape) for leaf in state]
        specs = [ResultSpec(tuple(each.shape), dtype_of(each)) for each in (x, *state)]

        def step(*views: np.ndarray) -> list[np.ndarray]:
            arrays = [np.array(view) for view in views]
            leaves, (x, g, *scalars) = arrays[: len(shapes)], arrays[len(shapes) :]
            x, new_state = self._call_step(x, leaves, g, [scalar.item() for scalar in scalars])
            return [np.array(x, self._packing.dtype), *self._form.check_arrays(new_state, shapes)]

        def run() -> list[Tensor]:
            return call_host(self._label, step, [*state, *given], specs)

        if not (steps := self.gradient_accumulation_steps):
            return run()
        # JAX steps on every micro-batch and discards the result. Python should not see those.
        return ops.cond(ops.equal((self._iterations + 1) % steps, 0), run, lambda: [x, *state])


def refreshed_if(is_due: Tensor, refresh: Callable[[Nest], Nest], old: Nest) -> Nest:
    """`refresh(old)`, computed only if it is due, and otherwise `old`."""
    if plugin().is_tracing():
        return ops.cond(is_due, lambda: refresh(old), lambda: old)
    return refresh(old) if is_due else old  # An eager `cond` may compile its branches in each call.


class _InTransit:
    """Carries the loss and the looks to the step, unseen by Keras's attribute tracking."""

    def __init__(self) -> None:
        self.by_replica: dict[int, Tensor] = {}
        self.loss: Tensor | None = None  # Of the whole batch.
        self.looks: Any = None


def _dense_gradient(gradient: Any, variable: keras.Variable) -> Tensor:
    if gradient is None:
        return ops.zeros(variable.shape, variable.dtype)
    dense = plugin().as_tensor(gradient)
    # A sparse gradient that has passed through a branch has forgotten its shape.
    return dense if dense is gradient else ops.reshape(dense, variable.shape)
