"""Tensors on the memory of a callback's arrays, which its engine takes back when the callback returns."""

import contextlib
import types
from collections.abc import Callable, Iterator

import numpy as np
import torch
from multigrad.extend import Tensor

# Only private functions tell who uses a storage, and move it. An older torch has only the first.
_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def uses_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@contextlib.contextmanager
def borrowing() -> Iterator[Callable[[np.ndarray], Tensor]]:
    """Copies only what the code still holds at the end. A prediction then copies no weight."""
    loans: list[tuple[torch.UntypedStorage, np.ndarray]] = []

    def lend(array: np.ndarray) -> Tensor:
        is_dense = array.flags.c_contiguous and array.flags.aligned
        if array.flags.writeable or not (_CAN_MOVE and is_dense and array.size):
            return own_tensor(array)
        # torch has no read-only tensors, and warns of such an array.
        interface = {"data": (array.ctypes.data, False), "shape": (array.nbytes,), "typestr": "|u1"}
        memory = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
        tensor = as_tensor(memory.view(array.dtype).reshape(array.shape))
        loans.append((tensor.untyped_storage(), memory))
        return tensor

    try:
        yield lend
    finally:
        for storage, memory in loans:
            if uses_of(storage) > 1:
                storage._swap_data_ptr_(torch.from_numpy(memory.copy()).untyped_storage())


def own_tensor(array: np.ndarray) -> Tensor:
    """Returns a tensor that is safe to keep. Only read-only arrays are borrowed, so only they are copied."""
    return as_tensor(np.require(array, requirements=["C", "A", "W"]))


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":  # torch doesn't know NumPy's.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether torch allocated its memory, and no other tensor has it too."""
    storage = tensor.untyped_storage()
    return storage.resizable() and uses_of(storage) == 2  # The tensor, and `storage`.
