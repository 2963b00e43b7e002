"""What Python decides about a call on a GPU. The tensors only claim to lie on one, so none is needed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from on_gpu import cpu_only

from farspan import _core, ops
from farspan.ops._arrays import View

pytestmark = cpu_only


class OnFirstGpu(torch.Tensor):
    is_cpu, is_cuda = False, True

    def get_device(self):
        return 0


class OnSecondGpu(OnFirstGpu):
    def get_device(self):
        return 1


def zeros(*shape, kind=OnSecondGpu, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype).as_subclass(kind)


def attend(kind=OnSecondGpu, **changes):
    cache = zeros(1, 8, 1, 32, kind=kind)
    arguments = {"q": zeros(1, 2, 32, kind=kind), "k_cache": cache, "v_cache": cache}
    return ops.paged_attention(
        **arguments | {"block_table": [[0]], "seq_lens": [8], "query_lens": [1]} | changes
    )


@pytest.fixture(autouse=True)
def current_streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: SimpleNamespace(cuda_stream=0))


@pytest.fixture
def kernel(monkeypatch):
    """Takes the place of every kernel, and notes its stream. The first `failures` calls lack memory."""
    kernel = SimpleNamespace(log=[], failures=0)

    def run(*arguments):
        kernel.log.append(arguments[-1])
        kernel.failures -= 1
        if kernel.failures >= 0:
            raise MemoryError("out of GPU memory")

    monkeypatch.setattr(ops, "_shared", SimpleNamespace(paged_attention=run, gather=run, merge=run))
    monkeypatch.setattr(_core, "CudaStream", lambda *stream: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: SimpleNamespace(cuda_stream=700 + gpu))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: kernel.log.append("emptied"))
    return kernel


def test_a_call_takes_the_current_stream_of_its_first_array(kernel):
    out, lse = attend(seq_lens=zeros(1, dtype=torch.int32), query_lens=np.ones(1, int), return_lse=True)
    pages = ops.Fp8Pages.from_bytes(zeros(1, 656, kind=OnFirstGpu, dtype=torch.float8_e4m3fn), 656, 1)
    rows = ops.gather(pages, torch.tensor([0]), [0])
    merged, _ = ops.merge(out[None], lse[None])
    assert attend(torch.Tensor).is_cpu
    assert [type(result) for result in (out, lse, merged, rows)] == [OnSecondGpu] * 3 + [OnFirstGpu]
    assert kernel.log == [(1, 701), (0, 700), (1, 701), None]


@pytest.mark.parametrize(
    ("kind", "name", "value", "expected", "got"),
    [
        (OnSecondGpu, "k_cache", zeros(1, 8, 1, 32, kind=torch.Tensor), "cuda:1", "the CPU"),
        (OnSecondGpu, "sink", np.zeros(2, np.float32), "cuda:1", "the CPU"),
        (OnFirstGpu, "v_cache", zeros(1, 8, 1, 32), "cuda:0", "cuda:1"),
        (OnFirstGpu, "block_table", zeros(1, 1, dtype=torch.int32), "cuda:0", "cuda:1"),
        (torch.Tensor, "k_cache", zeros(1, 8, 1, 32), "the CPU", "cuda:1"),
        (torch.Tensor, "seq_lens", zeros(1, kind=OnFirstGpu, dtype=torch.int32), "the CPU", "cuda:0"),
    ],
)
def test_mixed_devices(kind, name, value, expected, got):
    with pytest.raises(ValueError, match=f"^{name}: expected an array on {expected}, got one on {got}$"):
        attend(kind, **{name: value})


def test_fp8_pages_lie_on_one_device():
    codes, rope = zeros(1, 8, 448, dtype=torch.uint8), zeros(1, 8, 64)
    with pytest.raises(ValueError, match="scales: expected an array on cuda:1"):
        ops.Fp8Pages(codes, rope, torch.ones(1, 8))
    pages, q = ops.Fp8Pages(codes, rope, zeros(1, 8)), torch.zeros(1, 1, 512)
    with pytest.raises(ValueError, match="entries: expected an array on the CPU"):
        ops.compressed_attention(q, pages, [[0]], pages, [[0]], [1], [1], ratio=1)


def test_other_readers_of_arrays_take_only_the_cpus():
    with pytest.raises(ValueError, match="logits: expected an array on the CPU"):
        View("logits", zeros(3))


def test_a_gpu_that_cannot_run_the_call_says_why():
    """There is no CUDA in the build, or no driver, or the memory is not the GPU's."""
    with pytest.raises(ValueError, match=r"CUDA|driver|GPU"):
        attend(OnFirstGpu)


def test_a_gpu_array_of_another_library_is_refused():
    class Foreign:
        def __dlpack_device__(self):
            return 2, 0  # kDLCUDA

        def __dlpack__(self, **options):
            raise AssertionError("it has no current stream to run on")

        def __array__(self, *arguments, **options):
            raise TypeError("it lies on a GPU")

    for name in "q", "block_table":
        with pytest.raises(ValueError, match=f"{name} must be an? (NumPy )?array"):
            attend(**{name: Foreign()})


def test_pytorchs_cache_is_emptied_when_scratch_memory_runs_out(kernel):
    kernel.failures = 1
    attend()
    assert kernel.log == [(1, 701), "emptied", (1, 701)]
    kernel.failures = 2
    with pytest.raises(MemoryError, match="out of GPU memory"):
        attend()


def test_no_room_for_the_result_is_a_memory_error(monkeypatch):
    def new_empty(*arguments, **options):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(OnSecondGpu, "new_empty", new_empty)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        attend()
