"""Tensors in the memory of the CUDA simulator. Touching one from the host ends the process."""

import ctypes
import math
import weakref
from types import SimpleNamespace

import torch

from farspan import _core

module = ctypes.CDLL(_core.__file__)


class Tensor(torch.Tensor):
    is_cpu, is_cuda = False, True

    def get_device(self):
        return 0

    def __repr__(self):
        return f"simulated {self.dtype} {list(self.shape)}"

    def new_empty(self, shape, dtype=None):
        return empty(shape, dtype or self.dtype)

    def cpu(self):
        return copy(torch.empty(self.shape, dtype=self.dtype), self)


def empty(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype).as_subclass(Tensor)
    address = module.simulated_allocate(ctypes.c_int64(size))
    memory = (ctypes.c_byte * size).from_address(address)
    weakref.finalize(memory, module.simulated_release, ctypes.c_void_p(address))
    return torch.frombuffer(memory, dtype=dtype).view(shape).as_subclass(Tensor)


def copy(target, source):
    assert source.is_contiguous()
    addresses = map(ctypes.c_void_p, (target.data_ptr(), source.data_ptr()))
    module.simulated_copy(*addresses, ctypes.c_int64(source.nbytes))
    return target


def upload(tensor):
    return copy(empty(tensor.shape, tensor.dtype), tensor)


def pose_as_pytorchs_gpu():
    assert hasattr(module, "simulated_stream"), f"{_core.__file__} is not of `make build-simulated`"
    module.simulated_stream.restype = module.simulated_allocate.restype = ctypes.c_void_p
    torch.cuda.current_stream = lambda gpu: SimpleNamespace(cuda_stream=module.simulated_stream())
