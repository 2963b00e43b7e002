import math

import pytest
import torch
from float64_attention import assert_near, attend
from on_gpu import cpu_only
from paging import BF16, F32, normal, same_bits, to_numpy

from farspan import ops


@pytest.mark.parametrize("seed", range(30))
def test_any_cut_of_the_keys_merges_to_the_whole(seed):
    """In any order and grouping, empty parts included."""
    torch.manual_seed(seed)
    length, parts, heads = (int(torch.randint(*span, ())) for span in [(3, 2500), (1, 7), (1, 9)])
    q, rows = normal(3, heads, 80, dtype=F32), normal(length, 1, 80, dtype=F32)
    sink = 3 * torch.randn(heads) if seed % 2 else None
    owners = torch.rand(parts).pow(8).multinomial(3 * length, replacement=True).view(3, length)

    def over(part):
        arrays = *q.split([64, 16], 2), *rows[None].split([64, 16], 3)
        indices = torch.arange(length).where(owners == part, -1)
        return ops.mla_attention(*arrays, [[0]], [length], [3], scale=0.2, indices=indices, return_lse=True)

    results = [over(part) for part in range(parts)]
    expected = attend(q, rows, rows[..., :64], torch.ones(3, length), 0.2, sink)
    assert_near(ops.merge(*zip(*results, strict=True), sink=sink), expected)
    while len(results) > 1:
        pair = [results.pop(int(torch.randint(len(results), ()))) for _ in range(2)]
        results.append(ops.merge(*zip(*pair, strict=True)))
    assert_near(ops.merge(*zip(*results, strict=True), sink=sink), expected)


def test_parts_weigh_by_their_natural_log_sum_exp():
    q, keys = torch.zeros(1, 1, 32), torch.ones(1, 8, 1, 32)
    eight = ops.paged_attention(q, keys, 0 * keys, [[0]], [8], [1], return_lse=True)
    two = ops.paged_attention(q, keys, keys, [[0]], [2], [1], return_lse=True)
    out, lse = ops.merge(*zip(eight, two, strict=True))
    torch.testing.assert_close(out, torch.full((1, 1, 32), 0.2))
    torch.testing.assert_close(lse, torch.tensor([[math.log(10)]]))


@pytest.mark.parametrize("nothing", [-math.inf, math.inf])
def test_an_empty_part_changes_nothing_whatever_it_holds(nothing):
    x, lse = normal(3, 4, 40), torch.randn(3, 4)
    empty, empty_lse = torch.full_like(x, math.nan), torch.full_like(lse, nothing)
    merged, merged_lse = ops.merge([empty, x, empty], [empty_lse, lse, empty_lse])
    assert same_bits(merged, x)
    torch.testing.assert_close(merged_lse, lse)
    merged, merged_lse = ops.merge([empty, empty], [empty_lse, empty_lse])
    assert not merged.any()
    assert (merged_lse == -math.inf).all()


@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_stacked_parts_far_from_zero(offset):
    outs, lses = normal(5, 3, 4, 40), torch.randn(5, 3, 4) + offset
    expected = (lses.double().softmax(0)[..., None] * outs).sum(0), lses.double().logsumexp(0)
    out, lse = ops.merge(outs, lses)
    assert out.dtype == BF16
    assert_near((out, lse), expected)


@cpu_only
def test_numpy_gives_the_same_bits():
    outs, lses = normal(5, 3, 4, 40), torch.randn(5, 3, 4)
    out, _ = ops.merge(outs, lses)
    assert ops.merge(to_numpy(outs), to_numpy(lses))[0].tobytes() == to_numpy(out).tobytes()
