import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from float64_attention import assert_near, attend_each, causal
from on_gpu import cpu_only, large
from paging import BF16, DTYPES, F32, NO_PAGE, Paging, normal, same_bits, to_numpy

from farspan import ops


class Batch:
    def __init__(self, seq_lens, query_lens, *, heads=(4, 2), widths=(64, 64), page_size=16, dtype=BF16):
        self.lens = seq_lens, query_lens
        self.paging = Paging(seq_lens, page_size)
        self.q = normal(sum(query_lens), heads[0], widths[0], dtype=dtype)
        self.keys = [normal(n, heads[1], widths[0], dtype=dtype) for n in seq_lens]
        self.values = [normal(n, heads[1], widths[1], dtype=dtype) for n in seq_lens]

    def arrays(self, poison=math.nan):
        caches = self.paging.cache(self.keys, poison), self.paging.cache(self.values, poison)
        return self.q, *caches, self.paging.table

    def run(self, poison=math.nan, **options):
        return ops.paged_attention(*self.arrays(poison), *self.lens, return_lse=True, **options)

    def expected(self, scale=None, window=math.inf, sink=None):
        seen = [causal(n, queries, window) for n, queries in zip(*self.lens, strict=True)]
        scale = self.q.shape[2] ** -0.5 if scale is None else scale
        return attend_each(self.q, self.lens[1], self.keys, self.values, seen, scale, sink)

    def check(self, **options):
        result = self.run(**options)
        assert result[0].dtype == self.q.dtype
        assert_near(result, self.expected(**options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "widths", "page_size"),
    [
        ((16, 8), (128, 128), 128),
        ((4, 4), (32, 32), 1),
        ((12, 1), (576, 512), 64),
        ((6, 2), (80, 48), 7),
        ((3, 3), (192, 128), 300),
        ((2, 1), (1, 1024), 16),
        ((5, 1), (1024, 33), 16),
    ],
    ids=str,
)
def test_a_mixed_batch(heads, widths, page_size, dtype):
    lens = [1, 1100, 70, 30, 257], [1, 1, 70, 0, 9]
    Batch(*lens, heads=heads, widths=widths, page_size=page_size, dtype=dtype).check()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("window", [1, 16, 129, 1025, 2**62])
def test_a_window_with_a_sink(window, dtype):
    sink = torch.tensor([-math.inf, 0, 3, 8])
    Batch([1300, 40, 2100], [300, 40, 1], dtype=dtype).check(window=window, sink=sink)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("scale", [0, -0.2, 0.3])
def test_any_scale(scale, dtype):
    Batch([300], [5], dtype=dtype).check(scale=scale)


def test_pages_before_the_window_are_not_needed():
    batch = Batch([1000], [3])
    batch.paging.table[0, : (1000 - 2 - 100) // 16] = 0  # a page of NaN
    batch.keys[0][: 1000 - 2 - 100] = batch.values[0][: 1000 - 2 - 100] = math.nan
    q, k_cache, v_cache, table = batch.arrays()
    table[table == 0] = NO_PAGE
    result = ops.paged_attention(q, k_cache, v_cache, table, *batch.lens, window=100, return_lse=True)
    assert_near(result, batch.expected(window=100))


@large
def test_a_context_of_128k():
    batch = Batch([131072], [2], heads=(4, 1), widths=(32, 32), page_size=128)
    batch.keys[0][[5, 70000, 131071]] = 2 * batch.q[1, :3, None]
    batch.check()


@large
def test_more_tokens_than_one_run_takes():
    Batch([50] * 12, [45] * 12, heads=(16, 1), widths=(256, 256)).check()


def test_float32_queries_read_a_16_bit_cache():
    batch = Batch([300], [4])
    batch.q = normal(4, 4, 64, dtype=F32)
    batch.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e4])
def test_unused_slots_change_no_bit(poison, dtype):
    batch = Batch([13], [3], page_size=4, dtype=dtype)
    assert all(map(same_bits, batch.run(poison), batch.run(0)))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("token", [3, 4, 7, 8, 127, 128])
def test_a_later_token_changes_no_earlier_bit(token, dtype):
    batch = Batch([140], [140], dtype=dtype)
    before, _ = batch.run()
    batch.keys[0][token] = batch.values[0][token] = math.nan
    after, _ = batch.run()
    assert same_bits(after[:token], before[:token])
    assert after[token:].isnan().all()


@pytest.mark.parametrize("chunk", [1, 3])
def test_chunks_give_the_bits_of_one_prefill(chunk):
    q, k_cache, v_cache, table = Batch([261], [261]).arrays()
    parts = [
        ops.paged_attention(q[end - chunk : end], k_cache, v_cache, table, [end], [chunk])
        for end in range(chunk, 262, chunk)
    ]
    assert same_bits(torch.cat(parts), ops.paged_attention(q, k_cache, v_cache, table, [261], [261]))


@pytest.mark.parametrize("sink", [None, torch.zeros(4)])
def test_empty_sequences_give_zeros(sink):
    batch = Batch([0, 5, 0], [1, 1, 1])
    out, lse = batch.run(sink=sink)
    assert not out[[0, 2]].any()
    assert (lse[[0, 2]] == -math.inf).all()
    assert_near((out, lse), batch.expected(sink=sink))


def test_no_tokens():
    out, lse = Batch([5], [0]).run()
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))


def test_no_sequences():
    q, k_cache, v_cache, _ = Batch([5], [0]).arrays()
    assert ops.paged_attention(q, k_cache, v_cache, [], [], []).shape == (0, 4, 64)
    assert ops.mla_attention(q, q, *[k_cache[:, :, 0]] * 2, [], [], [], scale=1, indices=[]).shape == (
        0,
        4,
        64,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_of_like_values_do_not_overflow(dtype):
    batch = Batch([4096], [1], heads=(1, 1), widths=(128, 128), dtype=dtype)
    batch.q[:] = batch.keys[0][:] = 1
    batch.values[0][:] = 3
    torch.testing.assert_close(batch.run()[0], torch.full((1, 1, 128), 3, dtype=dtype))
    batch.values[0] = 10 + normal(4096, 1, 128, dtype=dtype)
    batch.check()
    batch.keys[0][1234] = 8
    torch.testing.assert_close(batch.run()[0][0], batch.values[0][1234])


@cpu_only
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_size_of_the_values_does_not_matter(size):
    batch = Batch([600], [3])
    batch.values[0] *= size
    batch.keys[0] *= size
    batch.q /= size
    batch.check()


def test_the_error_of_a_score_follows_the_norms():
    batch = Batch([1] * 256, [1] * 256, heads=(1, 1), widths=(128, 128))
    batch.q *= 30
    norms = batch.q.double().norm(dim=2) * torch.cat(batch.keys).double().norm(dim=2)
    errors = (batch.run(scale=1)[1] - batch.expected(scale=1)[1]) / norms
    assert errors.square().mean().sqrt() < 1.5e-5


def test_the_log_sum_exp_is_natural_and_leaves_out_the_sink():
    batch = Batch([8], [1])
    batch.q[:] = 0
    torch.testing.assert_close(batch.run(sink=torch.full((4,), 5.0))[1], torch.full((1, 4), math.log(8)))


@cpu_only
def test_pages_beyond_32_bit_offsets():
    pages, page_values = 58256, 64 * 576
    memory = mmap.mmap(-1, pages * page_values * 2, flags=mmap.MAP_PRIVATE)  # only what is written is backed
    cache = torch.frombuffer(memory, dtype=BF16).view(pages, 64, 1, 576)
    rows, q = normal(64, 1, 576), normal(1, 4, 576)

    def results(page):
        batch = [[page]], [64], [1]
        ops.write_rows(cache, [[page]], rows, [64], [64])
        assert same_bits(cache[page], rows)
        mla = q[..., :512], q[..., 512:], cache[..., :512], cache[..., 512:]
        found = [
            ops.paged_attention(q, cache, cache, *batch),
            ops.mla_attention(*mla, *batch, scale=0.04, indices=[[63, 2, 40]]),
            ops.index_topk(q, torch.ones(1, 4), cache[:, :, 0], *batch, k=5),
            ops.gather(cache, [page], [63, 0]),
        ]
        cache[page] = math.nan
        return found

    first = results(0)
    for page in 29127, 29128, 58254, 58255:  # across and past 2 GiB, and 4 GiB
        assert all(map(same_bits, results(page), first))


def test_strided_views_are_read_in_place():
    batch = Batch([100, 37], [6, 2])
    q, k_cache, v_cache, table = batch.arrays()
    fused_q = torch.cat([q, q, q], 1)[:, 4:8]
    fused_kv = torch.stack([k_cache, v_cache], 2)
    heads_first = v_cache.transpose(1, 2).contiguous().transpose(1, 2)
    every_other = k_cache.repeat_interleave(2, 0)[::2]
    columns_first = table.T.contiguous().T
    expected, _ = batch.run()
    for caches in fused_kv.unbind(2), (every_other, heads_first):
        assert same_bits(ops.paged_attention(fused_q, *caches, columns_first, *batch.lens), expected)


@cpu_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numpy_gives_numpy_with_the_same_bits(dtype):
    batch = Batch([100, 37], [6, 2], dtype=dtype)
    q, k_cache, v_cache, table = map(to_numpy, batch.arrays())
    backwards = k_cache[::-1].copy()[::-1]
    unaligned = np.frombuffer(b"\0" + v_cache.tobytes(), v_cache.dtype, offset=1).reshape(v_cache.shape)
    lens = np.array(batch.lens[0], np.int32), np.array(batch.lens[1], np.int64)
    result = ops.paged_attention(q, backwards, unaligned, table.astype(np.int64), *lens, return_lse=True)
    for array, tensor in zip(result, map(to_numpy, batch.run()), strict=True):
        assert (type(array), array.dtype, array.shape) == (np.ndarray, tensor.dtype, tensor.shape)
        assert array.tobytes() == tensor.tobytes()


def test_a_table_may_be_ragged_lists():
    batch = Batch([100, 37], [6, 2])
    *arrays, table = batch.arrays()
    lists = [[page for page in row if page != NO_PAGE] for row in table.tolist()]
    assert same_bits(ops.paged_attention(*arrays, lists, *batch.lens), batch.run()[0])


def test_threads_change_no_bit():
    batch = Batch([5000, 300], [1, 200])
    default, expected = ops.get_num_threads(), batch.run()
    try:
        for threads in 1, 5:
            ops.set_num_threads(threads)
            assert ops.get_num_threads() == threads
            assert all(map(same_bits, batch.run(), expected))
    finally:
        ops.set_num_threads(default)


def test_callers_on_several_threads():
    batches = [Batch([500 + i], [20]) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Batch.run, batches))
    assert all(same_bits(out, batch.run()[0]) for (out, _), batch in zip(results, batches, strict=True))
