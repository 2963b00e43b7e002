"""Each instruction set, and the reference, on arrays that lie against memory that cannot be touched."""

import ctypes
import math
import mmap

import pytest
import torch
from float64_attention import assert_near, attend, causal, counted
from on_gpu import cpu_only
from paging import BF16, DTYPES, dequantise, normal, quantise, same_bits

from farspan import _core, ops

pytestmark = cpu_only

ROWS, PAGE_ROWS, QUERIES = 21, 7, 3


@pytest.fixture(autouse=True, params=sorted({*_core.system_info()["instruction_sets"], "reference"}))
def back_end(request, monkeypatch):
    monkeypatch.setenv("FARSPAN_ISA", request.param)
    monkeypatch.setattr(ops, "_shared", None)


@pytest.fixture(params=["before", "after"])
def fenced(request):
    """Copies a tensor next to a page of no access, so that a stray read or write ends the process."""
    mprotect = ctypes.CDLL(None).mprotect

    def copy(tensor):
        inner = math.ceil(tensor.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), dtype=torch.uint8)
        for offset in 0, mmap.PAGESIZE + inner:
            assert (
                mprotect(ctypes.c_void_p(memory.data_ptr() + offset), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
            )
        first = mmap.PAGESIZE + (inner - tensor.nbytes if request.param == "after" else 0)
        return memory[first : first + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return copy


def paged(rows):
    """Every slot is in use."""
    return rows.unflatten(0, (-1, PAGE_ROWS))


def batch():
    return [torch.tensor(values, dtype=torch.int32) for values in ([[0, 1, 2]], [ROWS], [QUERIES])]


def lists():
    return torch.tensor([[0, ROWS - 1, -1], [-1, 5, 5], [ROWS - 1, -1, 0]], dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 33, 128])
def test_plain_pages(width, dtype, fenced):
    q, rows = normal(QUERIES, 3, width, dtype=dtype), normal(ROWS, 1, width, dtype=dtype)
    table, *lens = map(fenced, batch())
    cache, sink = fenced(torch.zeros_like(paged(rows))), normal(3, dtype=dtype)
    ops.write_rows(cache, table, fenced(rows), [ROWS], [ROWS])
    assert same_bits(ops.gather(cache, table[0], fenced(lists()[0]))[:2], rows[[0, -1]].to(BF16))

    seen = causal(ROWS, QUERIES)
    out, lse = ops.paged_attention(fenced(q), cache, cache, table, *lens, return_lse=True)
    merged = ops.merge([fenced(out)], [fenced(lse)])
    assert_near(merged, attend(q, rows, rows, seen, width**-0.5))
    result = ops.paged_attention(fenced(q), cache, cache, table, *lens, sink=fenced(sink), return_lse=True)
    assert_near(result, attend(q, rows, rows, seen, width**-0.5, sink))

    options = {"scale": 0.05, "indices": fenced(lists()), "return_lse": True}
    result = ops.mla_attention(fenced(q), fenced(q), cache, cache, table, *lens, **options)
    assert_near(result, attend(q, rows, rows, counted(lists(), ROWS), 0.1))

    weights = normal(QUERIES, 3, dtype=dtype)
    scores = (weights.double()[..., None] * (q.double() @ rows[:, 0].double().T).relu()).sum(1)
    best = scores.where(seen, -math.inf).argsort(descending=True, stable=True)[:, :4].sort().values
    assert torch.equal(ops.index_topk(fenced(q), fenced(weights), cache, table, *lens, k=4).long(), best)


@pytest.mark.parametrize("layout", ["one scale", "seven scales"])
def test_fp8_pages(layout, fenced):
    q, given = normal(QUERIES, 3, 512), normal(ROWS, 512)
    table, *lens = map(fenced, batch())
    pages = ops.Fp8Pages(*(fenced(torch.zeros_like(paged(part))) for part in quantise(given, layout)))
    ops.write_rows(pages, table, fenced(given), [ROWS], [ROWS])
    rows = dequantise(*quantise(given, layout))
    assert same_bits(ops.gather(pages, table[0], range(ROWS)), rows.to(BF16))

    for indices, chosen in (None, causal(ROWS, QUERIES).float()), (fenced(lists()), counted(lists(), ROWS)):
        options = {"ratio": 1, "indices": indices, "window_size": 5, "return_lse": True}
        result = ops.compressed_attention(fenced(q), pages, table, pages, table, *lens, **options)
        counts = chosen + causal(ROWS, QUERIES, 5)
        assert_near(result, attend(q, rows[:, None], rows[:, None], counts, 512**-0.5))


def test_the_log_sum_exp_is_natural():
    keys = torch.ones(1, 8, 1, 32, dtype=BF16)
    _, lse = ops.paged_attention(0 * keys[0, :1], keys, keys, [[0]], [8], [1], return_lse=True)
    assert lse.item() == pytest.approx(math.log(8))
