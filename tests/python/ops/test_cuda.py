"""What only a real GPU shows: PyTorch's streams and allocator, and large sizes."""

import math

import on_gpu
import pytest
import torch
from paging import BF16, same_bits

from farspan import ops

pytestmark = pytest.mark.skipif(on_gpu.DEVICE != "cuda", reason="needs a GPU and FARSPAN_TEST_DEVICE=cuda")

HALF_A_SECOND = 10**9  # in cycles, at 2 GHz


def normal(*shape, device="cuda"):
    return torch.randn(shape, dtype=BF16, device=device)


def attend(q, cache, table=((2, 0, 1),)):
    return ops.paged_attention(q, cache, cache, table, [150], [len(q)])


@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_a_call_joins_the_current_stream_and_does_not_wait_for_it(stream):
    q, cache, table = normal(5, 4, 64), normal(3, 64, 2, 64), torch.tensor([[2, 0, 1]])
    expected = attend(q, cache)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream()):
        late = torch.full_like(q, math.nan)
        attend(late, cache).clone().fill_(0)  # loading a kernel, or growing PyTorch's cache, may wait
        torch.cuda._sleep(HALF_A_SECOND)
        out = attend(late.copy_(q), cache, table)
        assert not torch.cuda.current_stream().query()
        table.fill_(-1)
        late.fill_(math.nan)
        assert same_bits(out, expected)


def test_arguments_may_be_freed_while_the_call_is_queued():
    q, cache = normal(5, 4, 64), normal(3, 64, 2, 64)
    expected = attend(q, cache)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = cache.clone()
        torch.cuda._sleep(HALF_A_SECOND)
        address, out = copy.data_ptr(), attend(q.clone(), copy)
        del copy
        reused = [torch.full_like(q, math.nan) for _ in range(200)]
        assert any(0 <= tensor.data_ptr() - address < cache.nbytes for tensor in reused)
        assert same_bits(out, expected)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_call_within_a_graph_capture_is_refused(is_first):
    q, cache = normal(5, 4, 64), normal(3, 64, 2, 64)
    expected, graph = attend(q, cache), torch.cuda.CUDAGraph()
    if is_first:
        ops.set_num_threads(ops.get_num_threads())  # lets go of the GPU
    with torch.cuda.graph(graph):
        doubled = 2 * q
        with pytest.raises(ValueError, match="CUDA graph"):
            attend(q, cache)
    graph.replay()
    assert same_bits(doubled, 2 * q)
    assert same_bits(attend(q, cache), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one():
    q, cache = normal(5, 4, 64, device="cuda:1"), normal(3, 64, 2, 64, device="cuda:1")
    out = attend(q, cache)
    assert (out.device, torch.cuda.current_device()) == (q.device, 0)
    assert same_bits(out.cuda(0), attend(q.cuda(0), cache.cuda(0)))


def test_the_lists_of_a_long_prefill():
    """It takes several runs of tokens."""
    tokens, table = 16384, torch.randperm(256, device="cuda")[None]
    q, cache = normal(tokens, 8, 576), normal(256, 64, 1, 576)
    indices = torch.randint(-1, tokens, (tokens, 2048), device="cuda")

    def run(part):
        arrays = *q[part].split([512, 64], 2), *cache.split([512, 64], 3)
        return ops.mla_attention(*arrays, table, [tokens], [len(q[part])], scale=0.04, indices=indices[part])

    assert same_bits(run(slice(None))[5::1000], run(slice(5, None, 1000)))
    indices[-1, -1] = 2**32
    with pytest.raises(ValueError, match=r"indices\[16383, 2047\].* got 4294967296"):
        run(slice(None))


def test_pages_beyond_32_bit_offsets():
    cache = torch.full((58256, 64, 1, 576), math.nan, dtype=BF16, device="cuda")
    rows, q = normal(64, 1, 576), normal(1, 4, 576)

    def results(page):
        batch = [[page]], [64], [1]
        ops.write_rows(cache, [[page]], rows, [64], [64])
        assert same_bits(cache[page], rows)
        mla = *q.split([512, 64], 2), *cache.split([512, 64], 3)
        found = [
            ops.paged_attention(q, cache, cache, *batch),
            ops.mla_attention(*mla, *batch, scale=0.04, indices=[[63, 2, 40]]),
            ops.index_topk(q, q[:, :, 0].abs(), cache[:, :, 0], *batch, k=5),
            ops.gather(cache, [page], [63, 0]),
        ]
        cache[page] = math.nan
        return found

    first = results(0)
    for page in 29127, 29128, 58254, 58255:  # across and past 2 GiB, and 4 GiB
        assert all(map(same_bits, results(page), first))


def test_running_out_of_memory():
    pages, one = normal(1, 8, 1024), torch.zeros(1, 1, dtype=torch.int64, device="cuda")
    with pytest.raises(MemoryError):  # for the result
        ops.gather(pages, [0], one[0].expand(2**29))
    q = normal(1024, 1, 1024)
    with pytest.raises(MemoryError, match="out of GPU memory"):  # for the narrowed lists
        ops.mla_attention(q, q, pages, pages, [[0]], [0], [1024], scale=1, indices=one.expand(1024, 2**29))
    assert same_bits(ops.gather(pages, [0], range(8)), pages[0])
