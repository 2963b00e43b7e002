import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from float64_attention import positions
from on_gpu import cpu_only, large
from paging import BF16, DTYPES, F16, F32, Paging, normal, to_numpy

from farspan import ops


class Batch:
    def __init__(self, seq_lens, query_lens, *, ratio=1, heads=8, width=128, page_size=64, dtype=BF16):
        self.lens, self.ratio = (seq_lens, query_lens), ratio
        self.paging = Paging([n // ratio for n in seq_lens], page_size)
        self.q = normal(sum(query_lens), heads, width, dtype=dtype)
        self.weights = torch.randn(sum(query_lens), heads)
        self.keys = [normal(n // ratio, width, dtype=dtype) for n in seq_lens]

    def run(self, k, poison=math.nan):
        cache = self.paging.cache(self.keys, poison)
        return ops.index_topk(
            self.q, self.weights, cache, self.paging.table, *self.lens, k=k, ratio=self.ratio
        )

    def scores(self):
        """For each query, of the keys that it sees; and the largest sum of the terms' sizes."""
        queries = zip(self.q.double(), self.weights.double(), strict=True)
        for keys, length, count in zip(self.keys, *self.lens, strict=True):
            wide = keys.double()
            for position in positions(length, count):
                q, weights = next(queries)
                terms = (wide[: (int(position) + 1) // self.ratio] @ q.T).relu()
                yield terms @ weights, max((terms @ weights.abs()).numpy(), default=0)

    def check(self, k):
        """No key that was left out beats one that was chosen, by more than float32's rounding."""
        out = self.run(k)
        assert (out.dtype, out.shape) == (torch.int32, (len(self.q), k))
        for row, (scores, size) in zip(out, self.scores(), strict=True):
            chosen = row[: len(scores)].long()
            assert (row[len(scores) :] == -1).all()
            assert (chosen.diff(prepend=torch.tensor([-1])) > 0).all()
            if len(scores) > k:
                assert scores.index_fill(0, chosen, -math.inf).max() <= scores[chosen].min() + 5e-7 * size
            else:
                assert chosen.tolist() == list(range(len(scores)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("k", "ratio"), [(1, 1), (8, 4), (133, 1), (192, 4), (2048, 1)])
def test_a_mixed_batch(k, ratio, dtype):
    Batch([5000, 40, 230, 9, 1], [3, 40, 50, 0, 1], ratio=ratio, dtype=dtype).check(k)


@pytest.mark.parametrize(
    ("heads", "width", "page_size"), [(1, 1, 1), (12, 72, 5), (64, 128, 256), (3, 1024, 32)]
)
def test_odd_shapes(heads, width, page_size):
    Batch([700], [8], heads=heads, width=width, page_size=page_size).check(133)


@large
def test_2048_of_128k():
    Batch([131072], [4], heads=64).check(2048)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("spread", [2**-4, 2**-7, 2**-10])
def test_scores_closer_than_fixed_point_tells_apart(spread, dtype):
    batch = Batch([6000], [8], dtype=dtype)
    batch.keys[0][:, 2:] = batch.keys[0][0, 2:].clone()
    batch.keys[0][:, :2] *= spread
    batch.check(500)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_few_keys_that_are_large_where_the_queries_are_not(dtype):
    batch = Batch([6000], [8], dtype=dtype)
    batch.q[..., 0] = 0
    batch.keys[0][::97, 0] = 30000
    batch.check(500)


@cpu_only
@pytest.mark.parametrize("seed", range(40))
def test_fixed_point_chooses_the_keys_of_float32(seed):
    """With keys that share a part of any size, a few long ones among them, and heads that may be alike."""
    torch.manual_seed(seed)
    k, heads, width = (int(torch.randint(1, limit, ())) for limit in (700, 20, 200))
    batch = Batch([5000], [20], heads=heads, width=width, dtype=F16)
    [keys] = batch.keys
    keys += (torch.ones(width) if seed % 2 else torch.randn(width)) * 3 ** (seed % 5)
    keys[:: 50 + seed, 0] *= 2 ** (seed % 7)
    if seed % 3 == 0:
        batch.q[:] = batch.q[:, :1].sign()
    batch.q[..., 0] = 0
    chosen = batch.run(k)
    batch.q = batch.q.float()
    assert torch.equal(chosen, batch.run(k))


def test_rounding_errors_that_all_point_one_way():
    """In fixed point, all the small channels of the best key round to zero."""
    batch = Batch([1000], [1], heads=1, dtype=F16)
    batch.q[:], batch.weights[:] = 1, 1
    [keys] = batch.keys
    keys[:] = 0
    keys[:, 0] = torch.arange(1000) / 16
    keys[7] = torch.tensor([23168, -23168] + [0.498] * 126)
    assert batch.run(1).tolist() == [[7]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [5, 1000])
def test_ties_go_to_the_lower_key(k, dtype):
    """Small integers make every score exact."""
    batch = Batch([9000], [5], heads=4, width=32, dtype=dtype)
    batch.q, batch.weights = batch.q.round(), batch.weights.round()
    batch.keys = [batch.keys[0].round()[torch.randint(0, 300, (9000,))]]
    best = [scores.argsort(descending=True, stable=True)[:k].sort().values for scores, _ in batch.scores()]
    assert torch.equal(batch.run(k).long(), torch.stack(best))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_scores_that_are_all_zero(dtype):
    batch = Batch([5000], [1], dtype=dtype)
    batch.q, batch.keys = batch.q.abs(), [-batch.keys[0].abs()]
    assert batch.run(100).tolist() == [list(range(100))]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_key_of_nan_is_chosen(dtype):
    batch = Batch([500], [1], dtype=dtype)
    batch.keys[0][321, 7] = math.nan
    assert batch.run(1).tolist() == [[321]]


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e4])
def test_unused_slots_change_nothing(poison):
    batch = Batch([13], [3], page_size=4)
    assert torch.equal(batch.run(4, poison), batch.run(4, 0))


def test_numpy_and_empty_sequences():
    batch = Batch([0, 300], [1, 2])
    arrays = map(to_numpy, [batch.q, batch.weights, batch.paging.cache(batch.keys), batch.paging.table])
    out = ops.index_topk(*arrays, *batch.lens, k=7)
    assert out.dtype == np.int32
    assert out.tolist() == [[-1] * 7, *batch.run(7)[1:].tolist()]


SCRATCH_PROGRAM = """
import re, sys
import numpy as np
import farspan

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

random = np.random.default_rng(0)
shapes = (256, 2, 32), (256, 2), (1024, 128, 32)
q, weights, keys = (random.random(shape, np.float32).astype(np.float16) for shape in shapes)
farspan.ops.set_num_threads(2)
open("/proc/self/clear_refs", "w").write("5")
before = peak()
out = farspan.ops.index_topk(q, weights, keys, [list(range(1024))], [131072], [256], k=2048)
assert out.min() >= 0 and "torch" not in sys.modules
print(peak() - before)
"""


@cpu_only
def test_scratch_memory_does_not_follow_queries_times_context():
    """The scores alone would take 128 MiB."""
    folder = Path(ops.__file__).parents[2]
    grown = subprocess.run(
        [sys.executable, "-c", SCRATCH_PROGRAM], cwd=folder, capture_output=True, check=True
    )
    assert int(grown.stdout) < 32 << 20
