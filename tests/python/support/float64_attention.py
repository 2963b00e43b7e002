"""Attention in float64, and how near to it a result must be."""

import math

import torch


def positions(length, queries):
    return torch.arange(length - queries, length)[:, None]


def causal(length, queries, window=math.inf):
    """[T, n]: whether a query sees a key."""
    ages = positions(length, queries) - torch.arange(length)
    return (ages >= 0) & (ages < window)


def counted(indices, length):
    """[T, n]: how often a query's list names a key."""
    counts = torch.zeros(len(indices), length + 1)
    return counts.scatter_add_(1, indices.long() + 1, torch.ones(indices.shape))[:, 1:]


def attend(q, keys, values, counts, scale, sink=None):
    """q [T, H, D], keys [n, Hkv, D], values [n, Hkv, Dv], counts [T, n] -> out, lse"""
    used = counts.any(0)
    keys, values, counts = keys[used].double(), values[used].double(), counts[:, used].double()
    grouped = q.double().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tgrd,ngd->tgrn", grouped, keys) * scale + counts.log()[:, None, None]
    lse = scores.logsumexp(3)
    total = lse if sink is None else torch.logaddexp(lse, sink.double().view(lse.shape[1:]))
    weights = (scores - total[..., None]).exp().where(scores > -math.inf, 0)
    return torch.einsum("tgrn,ngd->tgrd", weights, values).flatten(1, 2), lse.flatten(1)


def attend_each(q, query_lens, keys, values, counts, scale, sink=None):
    """The same for a batch, with lists of keys, values and counts."""
    parts = zip(q.split(query_lens), keys, values, counts, strict=True)
    outs, lses = zip(*(attend(*part, scale, sink) for part in parts), strict=True)
    return torch.cat(outs), torch.cat(lses)


def assert_near(result, expected):
    """Beyond the rounding to its dtype, a token's error is a small fraction of its own peak.

    The fraction for float32 is one that 16-bit arithmetic would miss.
    """
    (out, lse), (expected_out, expected_lse) = result, expected
    assert out.shape == expected_out.shape
    assert lse.dtype == torch.float32
    fraction = 2e-5 if out.dtype == torch.float32 else 2e-3
    size = expected_out.abs()
    allowed = size * torch.finfo(out.dtype).eps / 2 + fraction * size.amax((1, 2), keepdim=True)
    excess = (out.double() - expected_out).abs() - allowed
    assert excess.max() <= 0
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-6, atol=fraction)
