import math

import pytest
import torch
from float64_attention import assert_near, attend_each, causal, counted, positions
from on_gpu import large
from paging import BF16, DTYPES, F16, F32, NO_PAGE, Paging, awkward, normal, same_bits

from farspan import ops
from farspan._inspect.vectors import MLA_BATCHES, MLA_HEADS

SCALE = 576**-0.5


class Batch:
    def __init__(self, seq_lens, query_lens, *, heads=4, page_size=128, dtype=BF16):
        self.lens = seq_lens, query_lens
        self.paging = Paging(seq_lens, page_size)
        self.q = normal(sum(query_lens), heads, 576, dtype=dtype)
        self.rows = [normal(n, 1, 576, dtype=dtype) for n in seq_lens]

    def caches(self, poison=math.nan):
        return [self.paging.cache([rows[..., part] for rows in self.rows], poison) for part in self.parts]

    parts = slice(512), slice(512, None)

    def run(self, indices=None, caches=None):
        queries = [self.q[..., part] for part in self.parts]
        arguments = *queries, *(caches or self.caches()), self.paging.table, *self.lens
        return ops.mla_attention(*arguments, scale=SCALE, indices=indices, return_lse=True)

    def expected(self, indices=None):
        if indices is None:
            counts = list(map(causal, *self.lens))
        else:
            counts = list(map(counted, indices.split(self.lens[1]), self.lens[0]))
        values = [rows[..., :512] for rows in self.rows]
        return attend_each(self.q, self.lens[1], self.rows, values, counts, SCALE)

    def check(self, indices=None, caches=None):
        assert_near(self.run(indices, caches), self.expected(indices))


@large
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("seq_lens", "query_lens"), MLA_BATCHES.values(), ids=MLA_BATCHES)
def test_the_precision_matrix(seq_lens, query_lens, dtype):
    batch = Batch(seq_lens, query_lens, heads=MLA_HEADS[0], dtype=dtype)
    ranks = torch.arange(2048, dtype=torch.int32)
    indices = ranks.where(ranks <= torch.cat(list(map(positions, seq_lens, query_lens))), -1)[:, None]
    caches, all_heads = batch.caches(), batch.expected()[0].to(dtype).float()
    for heads in MLA_HEADS:
        batch.q, expected = batch.q[:, :heads].contiguous(), all_heads[:, :heads]
        out, _ = batch.run(indices, caches)
        assert out.dtype == dtype
        torch.testing.assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)
        error, size = (out.float() - expected).abs(), expected.abs()
        assert error.max() < 0.01 * size.max()
        assert error.mean() < 0.005 * size.mean()
        assert (error / size)[size >= size.max() / 2].max() < 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense(dtype):
    Batch([1300, 40, 129], [2, 40, 1], heads=16, dtype=dtype).check()


@pytest.mark.parametrize("heads", [4, 12, 64])
@pytest.mark.parametrize("k", [1, 133, 192])
@pytest.mark.parametrize("queries", [1, 2, 8])
def test_odd_shapes(heads, k, queries):
    Batch([300], [queries], heads=heads).check(torch.rand(queries, 300).topk(k).indices)


def test_true_selections_from_128k():
    """The rows that no query chose are NaN."""
    length, queries = 131072, 3
    batch = Batch([0], [queries], heads=128)
    batch.lens, batch.paging = ([length], [queries]), Paging([length], 128)
    indices = torch.rand(queries, length).topk(2048).indices
    indices[0, :2] = torch.tensor([0, length - 1])
    batch.rows = [torch.full((length, 1, 576), math.nan, dtype=BF16)]
    chosen = indices.unique()
    batch.rows[0][chosen] = normal(len(chosen), 1, 576)
    batch.check(indices)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_indices_are_taken_as_given(dtype):
    """Unsorted, repeated, with -1 among them, and of rows after the query."""
    indices = torch.randint(0, 90, (7, 1500)).where(torch.rand(7, 1500) < 0.8, -1)
    Batch([90, 500], [5, 2], dtype=dtype).check(indices)


def test_unused_indices_change_no_bit():
    batch = Batch([20], [2])
    out, lse = batch.run([[-1] * 64 + [3, 7], [-1] * 66])
    assert same_bits(out[0], batch.run([[3, 7], [0]])[0][0])
    assert not out[1].any()
    assert (lse[1] == -math.inf).all()
    assert not batch.run([[], []])[0].any()


def test_only_the_chosen_pages_are_needed():
    batch = Batch([1000], [1])
    indices, caches = torch.tensor([[300, 999, 301]]), batch.caches()
    batch.paging.table[0, [0, 1, 3, 4, 5, 6]] = NO_PAGE
    batch.check(indices, caches)


@pytest.mark.parametrize("indices", [None, [[12, 0, -1, 5]]])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e4])
def test_unused_slots_change_no_bit(poison, indices):
    batch = Batch([13], [1], page_size=4)
    assert all(map(same_bits, batch.run(indices, batch.caches(poison)), batch.run(indices, batch.caches(0))))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", ["large", "constant", "one-sided", "close"])
def test_awkward_values(kind, dtype):
    batch = Batch([4096], [2], dtype=dtype)
    batch.rows = [awkward(batch.rows[0], kind)]
    batch.q /= 8192 if kind == "large" else 4
    batch.check()
    batch.check(torch.rand(2, 4096).topk(2048).indices)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("layout", "width"), [(656, 576), (584, 512)])
def test_flash_mla_caches(layout, width, dtype):
    batch = Batch([700, 65], [3, 1], heads=16, page_size=64, dtype=dtype)
    pages, rows = batch.paging.fp8_cache([rows[:, 0, :width] for rows in batch.rows], layout)
    batch.q, batch.rows = batch.q[..., :width], [part[:, None] for part in rows]
    batch.parts = slice(width - 64), slice(width - 64, None)
    batch.check(None, [pages, None])
    batch.check(torch.randint(-1, 65, (4, 40)), [pages, None])


@large
def test_over_the_indexers_choice():
    """The prompt grows past k, so the first lists are padded and the last ones drop keys."""
    batch = Batch([300, 2000], [300, 2])
    keys = batch.paging.cache([normal(n, 32) for n in batch.lens[0]])
    indices = ops.index_topk(normal(302, 4, 32), normal(302, 4), keys, batch.paging.table, *batch.lens, k=133)
    batch.check(indices)
    assert same_bits(batch.run(indices)[0][:133], batch.run()[0][:133])
