"""FARSPAN_TEST_DEVICE=cuda: each call of farspan.ops on tensors runs on copies of them on the GPU.

FARSPAN_TEST_DEVICE=simulator: the same, with the module of `make build-simulated`.
"""

import functools
import os

import pytest
import simulated
import torch

from farspan import ops
from farspan.ops._pages import arrays_of

DEVICE = os.environ.get("FARSPAN_TEST_DEVICE")
ENABLED = DEVICE in ("cuda", "simulator")
KERNELS = [
    "paged_attention",
    "mla_attention",
    "compressed_attention",
    "merge",
    "index_topk",
    "write_rows",
    "gather",
]

cpu_only = pytest.mark.skipif(ENABLED, reason="tests the CPU")
large = pytest.mark.skipif(DEVICE == "simulator", reason="too large for the simulator")
upload = simulated.upload if DEVICE == "simulator" else torch.Tensor.cuda


def storage_of(tensor):
    return tensor.new_empty([0], dtype=torch.uint8).set_(tensor.untyped_storage())


def tensor_to_gpu(tensor):
    """With its strides and its offset. One that is no view of memory stays, to be refused."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return tensor
    size = tensor.untyped_storage().nbytes()
    if size % tensor.element_size() or (tensor.numel() and not size):
        return tensor
    memory = upload(storage_of(tensor))
    return memory.new_empty([0], dtype=tensor.dtype).set_(
        memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def to_gpu(value):
    if isinstance(value, ops.Fp8Pages):
        arrays = to_gpu(arrays_of(value))
        _, page_size, width = value.shape
        if len(arrays) == 3:
            return ops.Fp8Pages(*arrays)
        return ops.Fp8Pages.from_bytes(*arrays, 656 if width == 576 else 584, page_size)
    return type(value)(map(to_gpu, value)) if isinstance(value, list | tuple) else tensor_to_gpu(value)


def to_cpu(result):
    if isinstance(result, tuple):
        return tuple(map(to_cpu, result))
    assert result.is_cuda
    return result.cpu()


def on_gpu(kernel):
    @functools.wraps(kernel)
    def call(*arguments, **options):
        first = next(iter([*arguments, *options.values()]))
        moved = to_gpu(first)
        array = moved[0] if isinstance(moved, list | tuple) and moved else arrays_of(moved)[0]
        if array is arrays_of(first)[0] or not (torch.is_tensor(array) and array.is_cuda):
            return kernel(*arguments, **options)
        given = [moved if value is first else to_gpu(value) for value in arguments]
        named = {name: moved if value is first else to_gpu(value) for name, value in options.items()}
        try:
            result = kernel(*given, **named)
        finally:
            if kernel.__name__ == "write_rows":
                for pages, copy in zip(arrays_of(first), arrays_of(moved), strict=True):
                    storage_of(pages).copy_(storage_of(copy).cpu())
        return None if result is None else to_cpu(result)

    return call


def divert_kernels():
    if DEVICE == "simulator":
        simulated.pose_as_pytorchs_gpu()
    else:
        assert torch.cuda.is_available(), "FARSPAN_TEST_DEVICE=cuda needs a GPU that PyTorch can use"
    for name in KERNELS:
        setattr(ops, name, on_gpu(getattr(ops, name)))
