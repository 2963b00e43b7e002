"""The attention kernels by themselves, on NumPy arrays or PyTorch tensors, which are read in place.

The new tokens of S sequences are packed on the first axis, T. `seq_lens[S]` counts a sequence's tokens, its
`query_lens[S]` new ones included, and `block_table[S, n]` lists its pages. A call runs on the device of its
first array, on a GPU in PyTorch's current stream. docs/kernels.md has the details.
"""

import math
from collections.abc import Sequence

import numpy as np

from farspan import _checks, _core
from farspan.ops._arrays import Array, Integers, as_array
from farspan.ops._call import Call, Result
from farspan.ops._pages import Fp8Pages, Pages, arrays_of

__all__ = [
    "Fp8Pages",
    "compressed_attention",
    "gather",
    "get_num_threads",
    "index_topk",
    "merge",
    "mla_attention",
    "paged_attention",
    "set_num_threads",
    "write_rows",
]

_MAX_K = 2**24
_shared: _core.Kernels | None = None


def _kernels() -> _core.Kernels:
    global _shared
    if _shared is None:
        _shared = _core.Kernels(None)
    return _shared


def set_num_threads(threads: int) -> None:
    """The default is the physical cores that affinity and the cgroup allow. It changes no bit of a result."""
    global _shared
    _shared = _core.Kernels(_checks.integer("threads", threads, low=1, high=1024))


def get_num_threads() -> int:
    return _kernels().threads


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Integers,
    seq_lens: Integers,
    query_lens: Integers,
    *,
    scale: float | None = None,
    window: int | None = None,
    sink: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Causal attention of q [T, H, D] over k_cache [P, B, Hkv, D] and v_cache [P, B, Hkv, Dv] -> [T, H, Dv].

    A query sees at most `window` keys, its own included. `sink` [H] is an extra score that has no value.
    """
    call = Call(q)
    views = call.floats("q", q), call.floats("k_cache", k_cache), call.floats("v_cache", v_cache)
    result = Result(call, q, v_cache.shape[-1], return_lse)
    call.run(
        _kernels().paged_attention,
        *views,
        call.batch(block_table, seq_lens, query_lens),
        _checks.optional(_checks.number, "scale", scale),
        _checks.optional(_checks.integer, "window", window),
        call.optional("sink", sink),
        result,
    )
    return result.value


def mla_attention(
    q_nope: Array,
    q_rope: Array,
    latent_cache: Pages,
    rope_cache: Array | None,
    block_table: Integers,
    seq_lens: Integers,
    query_lens: Integers,
    *,
    scale: float,
    indices: Integers | None = None,
    return_lse: bool = False,
) -> Array:
    """Attention of q_nope [T, H, 512] and q_rope [T, H, 64] over one shared head -> [T, H, 512].

    The key is a row of latent_cache [P, B, 1, 512] and one of rope_cache [P, B, 1, 64], or a row of Fp8Pages,
    with None for rope_cache. The value is the latent. `indices` [T, K] picks rows; without it, all are seen
    up to the query's own.
    """
    call = Call(q_nope)
    views = call.floats("q_nope", q_nope), call.floats("q_rope", q_rope)
    latent = call.pages("latent_cache", latent_cache)
    width = latent.latent_width if isinstance(latent, _core.Fp8Pages) else q_nope.shape[-1]
    result = Result(call, q_nope, width, return_lse)
    call.run(
        _kernels().mla_attention,
        *views,
        latent,
        call.optional("rope_cache", rope_cache),
        call.batch(block_table, seq_lens, query_lens),
        _checks.number("scale", scale),
        call.integer_rows("indices", indices),
        result,
    )
    return result.value


def compressed_attention(
    q: Array,
    entries: Pages,
    block_table: Integers,
    window: Pages,
    window_table: Integers,
    seq_lens: Integers,
    query_lens: Integers,
    *,
    ratio: int,
    scale: float | None = None,
    indices: Integers | None = None,
    window_size: int = 128,
    window_lens: Integers | None = None,
    sink: Array | None = None,
    return_lse: bool = False,
) -> Array:
    """Attention of q [T, H, 512] over entries and a window, under one softmax -> [T, H, 512].

    Each row is both key and value. The query at position t sees the entries before (t + 1) // ratio, or those
    in `indices` [T, K], and the window's rows for the last `window_size` tokens up to t. `window_lens` [S]
    says that only so many of a sequence's latest tokens were written there.
    """
    call = Call(q)
    queries = call.floats("q", q)
    result = Result(call, q, q.shape[-1], return_lse)
    call.run(
        _kernels().compressed_attention,
        queries,
        call.pages("entries", entries),
        call.pages("window", window),
        call.integer_rows("window_table", window_table),
        call.batch(block_table, seq_lens, query_lens),
        _checks.integer("ratio", ratio),
        _checks.optional(_checks.number, "scale", scale),
        call.integer_rows("indices", indices),
        _checks.integer("window_size", window_size),
        call.integers("window_lens", window_lens),
        call.optional("sink", sink),
        result,
    )
    return result.value


def merge(outs: Sequence[Array], lses: Sequence[Array], *, sink: Array | None = None) -> tuple[Array, Array]:
    """Joins results [T, H, Dv] over different keys, by their log-sum-exps [T, H] -> (out, lse).

    The parts are computed without a sink, and it is given here, so that it counts once.
    """
    for name, parts in ("outs", outs), ("lses", lses):
        if not _checks.is_list(parts):
            _checks.refuse(name, "a list of arrays, or an array of them", parts)
    outs, lses = list(outs), list(lses)
    if not outs or len(lses) != len(outs):
        raise ValueError(
            f"outs and lses: expected as many of each, at least one, got {len(outs)} and {len(lses)}"
        )
    call = Call(outs[0])
    out_views = [call.floats(f"outs[{i}]", out) for i, out in enumerate(outs)]
    lse_views = [call.floats(f"lses[{i}]", lse) for i, lse in enumerate(lses)]
    result = Result(call, outs[0], outs[0].shape[-1], True)
    results = list(map(_core.AttentionResult, out_views, lse_views))
    call.run(_kernels().merge, results, call.optional("sink", sink), result)
    return result.value


def index_topk(
    q: Array,
    weights: Array,
    key_cache: Array,
    block_table: Integers,
    seq_lens: Integers,
    query_lens: Integers,
    *,
    k: int,
    ratio: int = 1,
) -> Array:
    """The best k of key_cache [P, B, Di], by the sum over heads of weight * relu(q . key) -> int32 [T, k].

    q is [T, Hi, Di] and weights [T, Hi]. The query at position t chooses among the keys before
    (t + 1) // ratio. Ties go to the lower key. The result is ascending, then -1.
    """
    call = Call(q)
    views = call.floats("q", q), call.floats("weights", weights), call.floats("key_cache", key_cache)
    out = call.empty([q.shape[0], _checks.integer("k", k, low=1, high=_MAX_K)], "int32")
    batch = call.batch(block_table, seq_lens, query_lens)
    call.run(_kernels().index_topk, *views, batch, _checks.integer("ratio", ratio), call.floats("out", out))
    return out


def write_rows(
    pages: Pages, block_table: Integers, rows: Array, seq_lens: Integers, query_lens: Integers
) -> None:
    """Stores rows [T, D] as the last of their sequences, rounded to the pages' format. Lengths count rows."""
    call = Call(pages)
    stored = call.pages("pages", pages)
    if any(isinstance(array, np.ndarray) and not array.flags.writeable for array in arrays_of(pages)):
        raise ValueError("pages: expected memory that can be written, got a read-only array")
    call.run(
        _kernels().write_rows,
        stored,
        call.batch(block_table, seq_lens, query_lens),
        call.floats("rows", rows),
    )


def gather(pages: Pages, block_table: Integers, indices: Integers) -> Array:
    """The rows `indices` [...] of the sequence whose pages are block_table [n] -> bfloat16 [..., D].

    An index of -1 gives zeros.
    """
    call = Call(pages)
    stored = call.pages("pages", pages)
    wanted = as_array("indices", indices)
    count = math.prod(wanted.shape)
    out = call.empty([count, *pages.shape[2:]], "bfloat16")
    call.run(
        _kernels().gather,
        stored,
        call.integers("block_table", block_table),
        call.integers("indices", wanted.reshape(count)),
        call.floats("out", out),
    )
    return out.reshape(*wanted.shape, *pages.shape[2:])
