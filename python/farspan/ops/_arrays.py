"""NumPy arrays and PyTorch tensors, seen in place. PyTorch is never imported here."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np

from farspan import _checks, _core

Array: TypeAlias = Any  # numpy.ndarray or torch.Tensor
Integers: TypeAlias = Array | Sequence[int] | Sequence[Sequence[int]]

_MAX_AXES = 5


class View(_core.Tensor):
    """Keeps alive the array that it describes, which must lie on `gpu`, or on the CPU if that is None."""

    def __init__(self, name: str, array: Array, gpu: int | None = None) -> None:
        if isinstance(array, np.ndarray):
            address, size = array.ctypes.data, array.itemsize
            if not array.dtype.isnative or any(stride % size for stride in array.strides):
                raise ValueError(f"{name}: expected native byte order and strides of whole elements")
            strides, on_cpu = [stride // size for stride in array.strides], True
        elif is_torch(array):
            address, strides, on_cpu = _address_of_tensor(name, array), array.stride(), array.is_cpu
        else:
            _checks.refuse(name, "a NumPy array or a PyTorch tensor", array)
        if not (on_cpu and gpu is None):
            require_place(name, array, gpu)
        dtype = _core_dtype(array.dtype)
        if dtype is None:
            raise ValueError(f"{name}: dtype {_name_of(array.dtype)} is not supported")
        if not 1 <= len(strides) <= _MAX_AXES:
            raise ValueError(f"{name}: expected 1 to {_MAX_AXES} axes, got shape {list(array.shape)}")
        super().__init__(address, dtype, array.shape, strides)
        self.array = array


def _address_of_tensor(name: str, tensor: Array) -> int:
    is_plain = tensor.layout == sys.modules["torch"].strided and not (tensor.is_nested or tensor.is_neg())
    if not ((tensor.is_cpu or tensor.is_cuda) and is_plain):
        raise ValueError(
            f"{name}: expected a plain tensor on the CPU or CUDA, got {tensor.layout} on {tensor.device}"
        )
    try:
        address: int = tensor.data_ptr()
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:  # A tensor that is being traced or transformed has no storage
        address = held = 0
    # Offloading code frees a tensor's storage and leaves its shape.
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    if held < needed and tensor.numel():
        raise ValueError(f"{name}: expected a tensor with {needed} bytes of memory behind it, got {held}")
    return address


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def gpu_of(array: Array) -> int | None:
    return array.get_device() if is_torch(array) and array.is_cuda else None


def require_place(name: str, array: Array, gpu: int | None) -> None:
    if gpu_of(array) != gpu:
        expected, got = ("the CPU" if index is None else f"cuda:{index}" for index in (gpu, gpu_of(array)))
        raise ValueError(f"{name}: expected an array on {expected}, got one on {got}")


def _name_of(dtype: Any) -> str:
    return str(dtype.name) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _core_dtype(dtype: Any) -> _core.DType | None:
    """Naming a dtype of NumPy's or PyTorch's takes microseconds, which count in a call for one query."""
    return _core.DType.__members__.get(_name_of(dtype))


def as_array(name: str, values: Integers) -> Array:
    """Lists become arrays. The rows of a list of lists may differ in length, and are padded with -1."""
    if isinstance(values, np.ndarray) or is_torch(values):
        return values
    if isinstance(values, list | tuple) and all(isinstance(row, list | tuple) for row in values):
        width = max(map(len, values), default=0)
        values = [[*row, *[-1] * (width - len(row))] for row in values]
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):  # ragged, or with items on a GPU
        array = np.asarray(None)
    if array.size and array.dtype.kind != "i":
        _checks.refuse(name, "an array or a list of 32-bit or 64-bit integers", values)
    return array.astype(np.int64, copy=False)
