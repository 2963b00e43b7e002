"""Sparse latent attention. PyTorch's cache is not paged, and has the latent and RoPE in one row."""

import torch

from bench.kernels.cases import LATENT_WIDTH, ROPE_WIDTH, Case
from bench.kernels.problem import Axes, Call, Problem, in_turn, normal
from bench.kernels.results import Settings
from bench.kernels.torch_attention import PRODUCTS, attend
from farspan import ops

WIDTHS = [LATENT_WIDTH, ROPE_WIDTH]
WIDTH = sum(WIDTHS)
SCALE = WIDTH**-0.5


class SparseMla(Problem):
    def __init__(self, case: Case) -> None:
        super().__init__(case, page_rows=128)
        self.q = normal(case.queries, case.heads, WIDTH)
        self.q_parts = [part.contiguous() for part in self.q.split(WIDTHS, -1)]
        self.rows = normal(case.rows, WIDTH)
        self.caches = self.pooled(*(self.paged(part[:, None]) for part in self.rows.split(WIDTHS, -1)))
        self.indices = self.selections()

    def farspan(self, turn: int) -> torch.Tensor:
        (q_nope, q_rope), (latent, rope) = self.q_parts, in_turn(self.caches, turn)
        indices = in_turn(self.indices, turn)
        return ops.mla_attention(
            q_nope, q_rope, latent, rope, self.block_table, *self.lengths, scale=SCALE, indices=indices
        )

    def make_peer_cache(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
        return self.pooled(self.rows.to(dtype))

    def axes(self) -> Axes:
        return {
            "products": PRODUCTS,
            "queries a tile": self.query_tiles(),
            "values": ["sliced", "whole rows"],
        }

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        caches, q = self.peer_cache(dtype), (self.q.float() * SCALE).to(dtype)
        products, tile = str(settings["products"]), int(settings["queries a tile"])
        # A product over whole rows does an eighth more work, but may save a copy.
        value_width = LATENT_WIDTH if settings["values"] == "sliced" else WIDTH
        gathered = torch.empty(tile * self.case.top_k, WIDTH, dtype=dtype)
        keys = gathered.view(tile, -1, WIDTH).squeeze(0)

        def call(turn: int) -> torch.Tensor:
            [cache], outs = in_turn(caches, turn), []
            for queries, indices in zip(q.split(tile), in_turn(self.indices, turn).split(tile), strict=True):
                torch.index_select(cache, 0, indices.view(-1), out=gathered)
                out, _ = attend(queries, keys, keys[..., :value_width], products)
                outs.append(out[..., :LATENT_WIDTH])
            return torch.cat(outs) if len(outs) > 1 else outs[0]

        return call
