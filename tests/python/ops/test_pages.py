"""write_rows, gather and the FP8 layouts, to the byte."""

import math
import mmap

import ml_dtypes
import numpy as np
import pytest
import torch
from float64_attention import assert_near, attend
from on_gpu import cpu_only
from paging import (
    BF16,
    DTYPES,
    F32,
    LAYOUTS,
    Paging,
    dequantise,
    flash_mla_bytes,
    fp8_pages,
    normal,
    quantise,
    same_bits,
)

from farspan import ops

LENGTHS = [70, 0, 33]


def varied_rows(layout, dtype=F32):
    """Of many sizes, with a row of zeros, and a peak that is a power of two times the largest code."""
    rows = torch.randn(sum(LENGTHS), LAYOUTS[layout][0] + 64) * torch.logspace(-15, 3, sum(LENGTHS))[:, None]
    rows[3] = 0
    rows[4, 5] = -448 * 4
    return rows.to(dtype)


def expected_arrays(paging, rows, layout):
    """Zeros in the unused slots."""
    return [paging.cache(part.split(LENGTHS), 0) for part in quantise(rows, layout)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["one scale", "seven scales"])
def test_writing_three_arrays(layout, dtype):
    paging, rows = Paging(LENGTHS, 32), varied_rows(layout, dtype)
    expected = expected_arrays(paging, rows, layout)
    codes, rope, scales = map(torch.zeros_like, expected)
    ops.write_rows(ops.Fp8Pages(codes, rope, scales.squeeze(2)), paging.table, rows, LENGTHS, LENGTHS)
    assert all(map(same_bits, (codes, rope, scales), expected))


@pytest.mark.parametrize("page_size", [1, 2, 64])
@pytest.mark.parametrize(("layout", "name"), [(656, "v3.2"), (584, "v4")])
def test_writing_flash_mla_bytes(layout, name, page_size):
    paging, rows = Paging(LENGTHS, page_size), varied_rows(layout)
    expected = flash_mla_bytes(*expected_arrays(paging, rows, layout), layout)
    used = page_size * layout
    stride = math.ceil(used / 576) * 576 if layout == 584 else used
    for view in [
        lambda memory: memory,
        lambda memory: memory.flatten(),
        lambda memory: memory.numpy().data.cast("B"),
        lambda memory: memory[:, :used].view(-1, page_size, 1, layout).view(torch.float8_e4m3fn),
    ]:
        memory = torch.zeros(paging.pages, stride, dtype=torch.uint8)
        pages = ops.Fp8Pages.from_bytes(view(memory), name, page_size)
        assert pages.shape == (paging.pages, page_size, rows.shape[1])
        ops.write_rows(pages, paging.table, rows, LENGTHS, LENGTHS)
        assert torch.equal(memory[:, :used], expected)
        assert not memory[:, used:].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gathering_fp8(layout):
    paging = Paging(LENGTHS, 32)
    pages, values = paging.fp8_cache(varied_rows(layout).split(LENGTHS), layout)
    assert same_bits(ops.gather(pages, paging.table[2], range(33)), values[2].to(BF16))
    indices = torch.randint(-1, 70, (5, 2, 40))
    expected = values[0][indices].where(indices[..., None] >= 0, 0).to(BF16)
    assert same_bits(ops.gather(pages, paging.table[0], indices), expected)


def test_every_code_has_its_value():
    codes = torch.arange(448).to(torch.uint8).view(1, 1, 448)
    row = ops.gather(ops.Fp8Pages(codes, normal(1, 1, 64), torch.full((1, 1), 0.5)), [0], 0)
    expected = (codes[0, 0].view(torch.float8_e4m3fn).float() / 2).to(BF16)
    torch.testing.assert_close(row[:448], expected, rtol=0, atol=0, equal_nan=True)


def test_the_scale_bytes_of_a_584_page_follow_its_rows():
    page = bytearray(3 * 576)
    page[576 + 64] = 0x38  # 1.0, in the second group of the second row
    page[2 * 576 + 8 + 1] = 120
    row = ops.gather(ops.Fp8Pages.from_bytes(page, 584, 2), [0], 1)
    assert (type(row), row.dtype) == (np.ndarray, ml_dtypes.bfloat16)
    assert row.tolist() == [0] * 64 + [2**-7] + [0] * 447


def test_what_is_not_finite_spoils_only_its_group():
    pages = ops.Fp8Pages.from_bytes(torch.zeros(1, 2 * 584, dtype=torch.uint8), 584, 2)
    rows = torch.ones(2, 512)
    rows[0, 70], rows[1, 0] = math.inf, math.nan
    ops.write_rows(pages, [[0]], rows, [2], [2])
    rows[0, 64:128] = rows[1, :64] = math.nan
    torch.testing.assert_close(ops.gather(pages, [0], [0, 1]).float(), rows, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("row_shape", [(512,), (3, 40)], ids=str)
def test_plain_pages_take_the_last_rows_only(row_shape, dtype):
    paging = Paging([70, 33], 16)
    sequences = [normal(n, *row_shape, dtype=F32) for n in (70, 33)]
    cache = paging.cache([rows[:-n].to(dtype) for rows, n in zip(sequences, (20, 1), strict=True)])
    ops.write_rows(cache, paging.table, torch.cat([sequences[0][-20:], sequences[1][-1:]]), [70, 33], [20, 1])
    assert same_bits(cache, paging.cache([rows.to(dtype) for rows in sequences]))
    assert same_bits(ops.gather(cache, paging.table[1], [32, 0]), sequences[1][[32, 0]].to(dtype).to(BF16))
    assert ops.gather(cache, paging.table[1], []).shape == (0, *row_shape)


def test_a_ring_keeps_the_latest_rows_of_a_long_write():
    ring, rows, table = torch.zeros(1, 128, 512, dtype=BF16), normal(9000, 512), [0] * 71
    ops.write_rows(ring, [table], rows, [9000], [9000])
    positions = torch.arange(9000 - 128, 9000).repeat(70)
    assert same_bits(ops.gather(ring, table, positions), rows[positions])


@cpu_only
@pytest.mark.parametrize("layout", [656, 584])
def test_fp8_pages_beyond_32_bit_offsets(layout):
    count = 2**32 // (72 * layout) + 2  # a page of 72 rows needs no padding
    memory = mmap.mmap(-1, count * 72 * layout, flags=mmap.MAP_PRIVATE)  # only what is written is backed
    pages = ops.Fp8Pages.from_bytes(memoryview(memory), layout, 72)
    rows, q = normal(72, pages.shape[2]), normal(1, 4, pages.shape[2])
    results = []
    for page in count - 1, count - 2, count // 2, 0:
        ops.write_rows(pages, [[page]], rows, [72], [72])
        results.append(
            ops.mla_attention(q[..., :-64], q[..., -64:], pages, None, [[page]], [72], [1], scale=0.04)
        )
        assert any(memoryview(memory)[page * 72 * layout :][:8])
        ops.write_rows(pages, [[page]], rows * math.nan, [72], [72])
    assert results[0].isfinite().all()
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize("layout", ["seven scales", 656])
def test_grouped_scales_that_are_not_powers_of_two_are_read(layout):
    codes, rope, scales = quantise(normal(40, LAYOUTS[layout][0] + 64), layout)
    scales *= 0.5 + torch.rand(scales.shape)
    pages, rows = fp8_pages(codes[None], rope[None], scales[None], layout), dequantise(codes, rope, scales)
    assert same_bits(ops.gather(pages, [0], range(40)), rows.to(BF16))
    q = normal(1, 4, rows.shape[1])
    result = ops.mla_attention(
        q[..., :-64], q[..., -64:], pages, None, [[0]], [40], [1], scale=0.04, return_lse=True
    )
    assert_near(result, attend(q, rows[:, None], rows[:, None, :512], torch.ones(1, 40), 0.04))
