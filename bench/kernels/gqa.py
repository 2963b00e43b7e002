"""Grouped-query attention. PyTorch's cache is not paged, and has each head in one piece."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.kernels.cases import HEAD_WIDTH, KV_HEADS, Case
from bench.kernels.problem import Axes, Call, Problem, in_turn, normal
from bench.kernels.results import Settings
from bench.kernels.torch_attention import PRODUCTS, attend
from farspan import ops


class Gqa(Problem):
    def __init__(self, case: Case) -> None:
        super().__init__(case, page_rows=128)
        self.q = normal(case.queries, case.heads, HEAD_WIDTH)
        self.keys_and_values = [normal(case.rows, KV_HEADS, HEAD_WIDTH) for _ in range(2)]
        self.caches = self.pooled(*map(self.paged, self.keys_and_values))

    def farspan(self, turn: int) -> torch.Tensor:
        keys, values = in_turn(self.caches, turn)
        return ops.paged_attention(self.q, keys, values, self.block_table, *self.lengths)

    def make_peer_cache(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
        return self.pooled(*(rows.transpose(0, 1).contiguous().to(dtype) for rows in self.keys_and_values))


class Prefill(Gqa):
    def axes(self) -> Axes:
        return {"KV heads": ["shared", "repeated", "one a call"]}

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        group = self.case.heads // KV_HEADS
        q = self.q.transpose(0, 1).contiguous().to(dtype)
        [cache] = self.peer_cache(dtype)
        if settings["KV heads"] == "repeated":
            cache = tuple(rows.repeat_interleave(group, 0) for rows in cache)
        calls = KV_HEADS if settings["KV heads"] == "one a call" else 1
        tiles = list(zip(*(tensor[None].chunk(calls, 1) for tensor in (q, *cache)), strict=True))

        def call(turn: int) -> torch.Tensor:
            outs = [scaled_dot_product_attention(*tile, is_causal=True, enable_gqa=True) for tile in tiles]
            return (torch.cat(outs, 1) if calls > 1 else outs[0])[0].transpose(0, 1)

        return call


class Decode(Gqa):
    def axes(self) -> Axes:
        return {"products": [*reversed(PRODUCTS), "fused, head by head"]}

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        caches, products = self.peer_cache(dtype), str(settings["products"])
        q = self.q.to(dtype)

        def by_groups(turn: int) -> torch.Tensor:
            keys, values = in_turn(caches, turn)
            out, _ = attend(q.view(KV_HEADS, -1, HEAD_WIDTH) * HEAD_WIDTH**-0.5, keys, values, products)
            return out.reshape(q.shape)

        def by_heads(turn: int) -> torch.Tensor:
            keys, values = in_turn(caches, turn)
            return scaled_dot_product_attention(q[:, :, None], keys[None], values[None], enable_gqa=True)

        return by_groups if products in PRODUCTS else by_heads
