"""The state of layers and optimizers: its fixed form, the check on each new value, and its one write."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from multigrad.base import nests
from multigrad.base.errors import Unsupported, impure_map
from multigrad.base.keras_internals import is_building
from multigrad.base.mode import mode, thread
from multigrad.base.stateless_trainer import is_dropped_by_trainer
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor
from multigrad.engine.tensors import Shape, cast, is_float, is_tensor, may_equal


class StateForm:
    """The structure, dtypes and initial values of some state.

    Floats take `float_dtype`, unless they are tensors made float64 on purpose. Integers from the
    host become int32, which every engine has.
    """

    def __init__(self, initial: Any, float_dtype: str, owner: str) -> None:
        self.owner = owner
        leaves, self.structure = nests.flatten(initial)
        self.paths = nests.paths(self.structure, "state")
        self.initial, self.dtypes = [], []
        for leaf, path in zip(leaves, self.paths, strict=True):
            array = np.array(ops.convert_to_numpy(leaf) if is_tensor(leaf) else leaf)
            dtype = array.dtype.name
            if is_float(dtype):
                wide = is_tensor(leaf) and dtype == "float64" != keras.config.floatx()
                dtype = dtype if wide else float_dtype
            elif array.dtype.kind not in "biu":
                raise TypeError(
                    f"{owner} has {leaf!r:.60} as its initial {path}. Return tensors, arrays or real "
                    "numbers from `initial_state`."
                )
            elif dtype == "int64" and not is_tensor(leaf):
                dtype = "int32"
                if not np.array_equal(array.astype(dtype), array):
                    raise OverflowError(
                        f"{owner} has integers beyond int32 in its initial {path}. Return a float, or "
                        "an int64 tensor."
                    )
            self.initial.append(array.astype("float32" if dtype == "bfloat16" else dtype))
            self.dtypes.append(dtype)

    def forget_initial_values(self) -> None:
        self.initial = [np.zeros((), array.dtype) for array in self.initial]

    def arrays_in(self, variables: Sequence[keras.Variable]) -> Any:
        """A NumPy copy of the state that these variables hold."""
        pairs = zip(variables, self.dtypes, strict=True)
        arrays = [np.array(ops.convert_to_numpy(cast(each, dtype))) for each, dtype in pairs]
        return nests.unflatten(self.structure, arrays)

    def leaves_of(self, state: Any, shapes: Sequence[Shape], *, on_host: bool = False) -> list[Any]:
        leaves = nests.align(self.structure, state, lists_as_arrays=on_host)
        if leaves is None or any(leaf is None for leaf in leaves):
            raise ValueError(
                f"{self.owner} got the new state {nests.outline_of(state)}, but its state is "
                f"{nests.outline(self.structure, shapes)}. The structure is fixed by `initial_state`."
            )
        return leaves

    def check_tensors(self, state: Any, old: Sequence[Tensor], hint: str = "") -> list[Tensor]:
        """Returns the leaves of what a step gave as its new state, if they are like the `old`."""
        shapes = [tuple(leaf.shape) for leaf in old]
        leaves = self.leaves_of(state, shapes)
        unknown = False
        for index, (leaf, shape, dtype) in enumerate(zip(leaves, shapes, self.dtypes, strict=True)):
            if not is_tensor(leaf):
                leaves[index] = leaf = cast(self._check_array(leaf, index, shape, hint), dtype)
            found = tuple(leaf.shape)
            open_axes = [size is None for size in found]
            # A model is built for any batch, so an open axis can't fill a fixed one.
            too_open = any(open_axes) and is_building() and found != shape
            if too_open or not may_equal(found, shape):
                raise self._shape_error(index, found, shape, hint)
            if ops.dtype(leaf) != dtype:
                raise ValueError(
                    f"{self.owner} got a new {self.paths[index]} of dtype {ops.dtype(leaf)} and shape "
                    f"{found}, but it has dtype {dtype} and shape {shape}. Cast it in `step`."
                )
            unknown = unknown or any(open_axes) or None in shape
        if not unknown:
            return leaves
        message = f"{self.owner} got a new state of another shape.{hint}"
        return plugin().ensure_shapes(leaves, [ops.shape(leaf) for leaf in old], message)

    def check_arrays(self, state: Any, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """As `check_tensors`, for arrays from the host, which are cast within their kind of dtype."""
        leaves = self.leaves_of(state, shapes, on_host=True)
        return [self._check_array(leaf, index, shapes[index]) for index, leaf in enumerate(leaves)]

    def _check_array(self, leaf: Any, index: int, shape: Shape, hint: str = "") -> np.ndarray:
        array = np.asarray(ops.convert_to_numpy(leaf) if is_tensor(leaf) else leaf)
        if not may_equal(array.shape, shape):
            raise self._shape_error(index, array.shape, shape, hint)
        dtype = self.initial[index].dtype
        fits = array.dtype.name == self.dtypes[index] or np.can_cast(
            array.dtype, dtype, "same_kind"
        )
        if not fits or (dtype.kind != "f" and not np.array_equal(array.astype(dtype), array)):
            raise ValueError(
                f"{self.owner} got a new {self.paths[index]} of dtype {array.dtype} and shape "
                f"{array.shape}, which does not fit its dtype {self.dtypes[index]} and shape {shape}."
            )
        return array.astype(dtype)

    def _shape_error(self, index: int, found: Shape, shape: Shape, hint: str) -> Exception:
        return ValueError(
            f"{self.owner} got a new {self.paths[index]} of shape {found}, but it has shape "
            f"{shape}.{hint}"
        )


def constant_initializer(array: np.ndarray) -> Any:
    """Returns an initializer for the array. While Keras builds a model, a variable can't take a value."""
    return lambda shape, dtype=None: cast(np.broadcast_to(array, shape).copy(), dtype)


def stored(dtype: str) -> str:
    """The dtype of the variable that holds such state.

    TensorFlow keeps int32 variables on the host, where XLA on a GPU can't reach them. Keras's "int"
    is int64 there, and int32 on the other engines.
    """
    return keras.backend.standardize_dtype("int") if dtype == "int32" else dtype


def as_stored(values: Sequence[Tensor], variables: Sequence[keras.Variable]) -> list[Tensor]:
    return [cast(x, variable.dtype) for x, variable in zip(values, variables, strict=True)]


def write_state(label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    """Assigns new state, as constants, or refuses if the call could be run twice or be lost."""
    require_one_write(label, variables, values)
    if not is_building():
        plugin().assign(variables, as_stored(values, variables), as_constants=True)


def require_one_write(
    label: str, variables: Sequence[keras.Variable], values: Sequence[Tensor]
) -> None:
    if file := plugin().frozen_file():
        raise Unsupported.of(
            "export",
            f"{label} can't advance its state inside {file.name}, which holds only constants. To export "
            "the state as it is now, make the layer with `update='training'`. Or export with "
            f"`format={file.other_format!r}`, which keeps the variables.",
        )
    if not _is_being_found(variables) and (where := plugin().repeats("state", variables, values)):
        raise Unsupported.of(
            "state",
            f"{label} can't advance its state exactly once inside {where}. Call the layer outside of it, "
            "from a model that holds it, or use `multigrad.scan`, `multigrad.checkpoint` or `multigrad.jit`.",
        )


def _is_being_found(variables: Sequence[keras.Variable]) -> bool:
    """Whether a `Carrier` has yet to find these variables. It will then trace again, and check the write."""
    carried = thread.mode.carried
    return carried is not None and not all(id(each) in carried for each in variables)


def check_draw(label: str, seed: object) -> None:
    """Refuses a draw from a generator where it would be repeated, or the seed's advance be lost."""
    if isinstance(seed, keras.random.SeedGenerator):
        mode().run(_refuse_repeated_draw, label, seed.state)


def _refuse_repeated_draw(label: str, state: keras.Variable) -> None:
    file = plugin().frozen_file()
    if mode().row_marker is not None:
        raise impure_map("draws random numbers")
    if _is_being_found([state]):
        return
    if is_dropped_by_trainer(state):
        raise Unsupported.of(
            "draw",
            f"{label} would draw the same numbers in every step, since on this backend Keras's step keeps "
            "only the model's own variables. Pass as `seed` a `keras.random.SeedGenerator` that is an "
            "attribute of the layer, or write the step in a `multigrad.Model`.",
        )
    if where := file.name if file else plugin().repeats("draw", [state]):
        raise Unsupported.of(
            "draw",
            f"{label} can't draw new numbers exactly once inside {where}. Use `multigrad.scan`, "
            "`multigrad.checkpoint` or `multigrad.jit`, or draw them outside and pass them in. In "
            "`fit`, the generator must be an attribute of the model or of one of its layers.",
        )
