import math

import pytest
import torch
from float64_attention import assert_near, attend_each, causal, counted, positions
from on_gpu import large
from paging import BF16, F16, F32, NO_PAGE, Paging, awkward, normal, same_bits

from farspan import ops


def stored(paging, sequences, layout, poison=math.nan):
    if layout == "plain":
        return paging.cache(sequences, poison), sequences
    return paging.fp8_cache(sequences, layout, poison)


class Batch:
    """A page of entries spans 128 tokens."""

    def __init__(self, seq_lens, query_lens, *, ratio, heads=8, layout="one scale", dtype=BF16):
        self.lens, self.ratio, self.layout = (seq_lens, query_lens), ratio, layout
        self.q = normal(sum(query_lens), heads, 512, dtype=dtype)
        self.entries = [normal(n // ratio, 512, dtype=dtype) for n in seq_lens]
        self.window = [normal(n, 512, dtype=dtype) for n in seq_lens]
        self.entry_paging = Paging([n // ratio for n in seq_lens], 128 // ratio)
        self.window_paging = Paging(seq_lens, 64)

    def run(self, poison=math.nan, **options):
        entries, self.entry_values = stored(self.entry_paging, self.entries, self.layout, poison)
        window, self.window_values = stored(self.window_paging, self.window, self.layout, poison)
        sources = entries, self.entry_paging.table, window, self.window_paging.table
        return ops.compressed_attention(
            self.q, *sources, *self.lens, ratio=self.ratio, return_lse=True, **options
        )

    def expected(self, indices=None, window_size=128, window_lens=None, sink=None, scale=512**-0.5):
        rows, counts = [], []
        for s, (length, queries) in enumerate(zip(*self.lens, strict=True)):
            entries = length // self.ratio
            if indices is None:
                chosen = torch.arange(entries) < (positions(length, queries) + 1) // self.ratio
            else:
                chosen = counted(indices.split(self.lens[1])[s], entries)
            recent = causal(length, queries, window_size)
            if window_lens is not None:
                recent[:, : length - window_lens[s]] = False
            counts.append(torch.cat([chosen, recent], 1))
            rows.append(torch.cat([self.entry_values[s], self.window_values[s]])[:, None])
        return attend_each(self.q, self.lens[1], rows, rows, counts, scale, sink)

    def check(self, **options):
        assert_near(self.run(**options), self.expected(**options))

    def selection(self, k):
        """Up to k of the entries that each query has completed, in no order."""
        lists = []
        for position in torch.cat(list(map(positions, *self.lens))):
            chosen = torch.randperm((int(position) + 1) // self.ratio)[:k]
            lists.append(torch.nn.functional.pad(chosen, (0, k - len(chosen)), value=-1))
        return torch.stack(lists)


FORMATS = [("one scale", BF16), ("one scale", F32), ("seven scales", F16), (584, BF16), ("plain", BF16)]


@pytest.mark.parametrize(("layout", "dtype"), FORMATS, ids=str)
def test_csa(layout, dtype):
    batch = Batch([2500, 20, 135, 3], [2, 20, 9, 1], ratio=4, heads=64, layout=layout, dtype=dtype)
    batch.check(indices=batch.selection(512), sink=3 * torch.randn(64))


@pytest.mark.parametrize(("layout", "dtype"), FORMATS, ids=str)
def test_hca(layout, dtype):
    batch = Batch([1500, 127, 130, 256], [1, 1, 6, 1], ratio=128, heads=128, layout=layout, dtype=dtype)
    batch.check(sink=3 * torch.randn(128))


@pytest.mark.parametrize("ratio", [4, 128])
def test_a_whole_prefill(ratio):
    Batch([260], [260], ratio=ratio).check(scale=0.05)


@pytest.mark.parametrize("window_size", [0, 1, 300])
def test_other_windows(window_size):
    Batch([400, 2], [10, 2], ratio=4).check(window_size=window_size)


def test_rows_before_window_lens_are_never_read():
    batch = Batch([500, 300, 90], [4, 1, 2], ratio=4)
    window_lens = [2, 0, 90]
    batch.window[0][:-2] = batch.window[1][:] = math.nan
    batch.window_paging.table[0, :7] = batch.window_paging.table[1] = 0
    batch.check(window_lens=window_lens)


@pytest.mark.parametrize("sink", [None, torch.ones(8)])
def test_a_query_with_no_keys_gives_zeros(sink):
    out, lse = Batch([50], [1], ratio=4).run(indices=[[-1] * 8], window_lens=[0], sink=sink)
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("layout", ["one scale", 584, "plain"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e4])
def test_unused_slots_change_no_bit(poison, layout):
    batch = Batch([53], [2], ratio=4, layout=layout)
    assert all(map(same_bits, batch.run(poison), batch.run(0)))


@pytest.mark.parametrize(("ratio", "length", "k"), [(4, 2**17, 512), (128, 2**17, None), (128, 2**20, None)])
def test_long_contexts_with_a_ring(ratio, length, k):
    paging = Paging([length // ratio], 128 // ratio)
    entries, [entry_values] = paging.fp8_cache([normal(length // ratio, 512)], "one scale")
    ring = Paging([128], 128)
    window, [window_values] = ring.fp8_cache([normal(128, 512)], "one scale")
    window_table = torch.full((1, length // 128), NO_PAGE)
    window_table[0, -1] = ring.table[0, 0]
    indices = k and torch.randperm(length // ratio)[None, :k]
    q, sink = normal(1, 64, 512), torch.randn(64)

    sources = entries, paging.table, window, window_table
    options = {"ratio": ratio, "indices": indices, "sink": sink, "return_lse": True}
    result = ops.compressed_attention(q, *sources, [length], [1], **options)
    rows = torch.cat([entry_values[indices[0]] if k else entry_values, window_values])[:, None]
    assert_near(result, attend_each(q, [1], [rows], [rows], [torch.ones(1, len(rows))], 512**-0.5, sink))


@large
def test_decoding_through_rings_gives_the_bits_of_one_prefill():
    batch = Batch([260, 260], [260, 260], ratio=4, heads=2, layout="plain")
    prefill = batch.run()[0].unflatten(0, (2, 260))
    entries, table = batch.entry_paging.cache(batch.entries), batch.entry_paging.table
    rings, ring_table = torch.full((2, 128, 512), math.nan, dtype=BF16), [[1] * 3, [0] * 3]
    for t in range(260):
        lens = [t + 1] * 2, [1, 1]
        ops.write_rows(rings, ring_table, torch.stack([rows[t] for rows in batch.window]), *lens)
        out = ops.compressed_attention(batch.q[t::260], entries, table, rings, ring_table, *lens, ratio=4)
        assert same_bits(out, prefill[:, t])


@pytest.mark.parametrize("kind", ["large", "constant", "one-sided", "close"])
def test_awkward_entries_with_repeated_indices(kind):
    batch = Batch([8192], [2], ratio=4)
    batch.entries, batch.window = ([awkward(rows, kind)] for [rows] in (batch.entries, batch.window))
    batch.q /= 8192 if kind == "large" else 4
    batch.check()
    batch.check(indices=torch.randint(-1, 2048, (2, 1500)))


def test_a_ring_serves_a_chunk_if_it_has_room_for_all_its_windows():
    batch = Batch([1000], [65], ratio=4, layout="plain")
    ring, table = torch.full((3, 64, 512), math.nan, dtype=BF16), [[page % 3 for page in range(16)]]
    ops.write_rows(ring, table, batch.window[0], [1000], [1000])
    entries = batch.entry_paging.cache(batch.entries), batch.entry_paging.table
    assert same_bits(
        ops.compressed_attention(batch.q, *entries, ring, table, *batch.lens, ratio=4), batch.run()[0]
    )
