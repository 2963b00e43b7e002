"""Compressed attention with a window and a sink. Both engines read the same FP8 pages, scaled by row."""

import math

import torch

from bench.kernels.cases import CODE_WIDTH, LATENT_WIDTH, WINDOW, Case
from bench.kernels.problem import Axes, Call, Problem, copies, in_turn, normal
from bench.kernels.results import Settings
from bench.kernels.torch_attention import PRODUCTS, attend, merge
from farspan import ops

BLOCK_TOKENS = 128  # the tokens that one page of compressed entries stands for
WINDOW_PAGE_ROWS = 64
WINDOW_PAGES = 3  # a ring, with room for the windows of 64 queries
SCALE = LATENT_WIDTH**-0.5

Fp8Arrays = tuple[torch.Tensor, ...]  # codes, rope and scales


def random_pages(pages: int, page_rows: int) -> Fp8Arrays:
    rows = torch.randn(pages, page_rows, LATENT_WIDTH)
    scales = rows[..., :CODE_WIDTH].abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
    codes = (rows[..., :CODE_WIDTH] / scales[..., None]).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), rows[..., CODE_WIDTH:].bfloat16(), scales


def dequantise(pages: Fp8Arrays, slots: torch.Tensor, out: torch.Tensor, method: str | int) -> None:
    """out [..., 512] = the rows at slots [...], which count through all pages."""
    codes, rope, scales = (array.flatten(0, 1).index_select(0, slots.reshape(-1)) for array in pages)
    if method == "cast":
        values = codes.view(torch.float8_e4m3fn)
    else:
        # Moved into a float16, a code's bits are worth 2^-8 of it.
        values = codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        scales = scales * 256
    values, scales = values.to(out.dtype).view(*slots.shape, -1), scales.to(out.dtype).view(*slots.shape, 1)
    torch.mul(values, scales, out=out[..., :CODE_WIDTH])
    out[..., CODE_WIDTH:] = rope.view(*slots.shape, -1)


class Compressed(Problem):
    def __init__(self, case: Case) -> None:
        super().__init__(case, page_rows=BLOCK_TOKENS // case.ratio)
        self.q = normal(case.queries, case.heads, LATENT_WIDTH)
        # The sink is near the log-sum-exp, so that leaving it out would show.
        self.sink = torch.randn(case.heads) + math.log(case.top_k or case.rows)
        self.indices = self.selections() if case.top_k else [None]

        self.entries = self.pooled(*random_pages(self.block_table.shape[1], self.page_rows))
        self.windows = copies(random_pages(WINDOW_PAGES, WINDOW_PAGE_ROWS), self.turns_in_pool())
        self.entry_pages = [ops.Fp8Pages(*arrays) for arrays in self.entries]
        self.window_pages = [ops.Fp8Pages(*arrays) for arrays in self.windows]
        self.window_table = (torch.arange(case.context // WINDOW_PAGE_ROWS) % WINDOW_PAGES).int()[None]

        # PyTorch is spared the look-up of pages.
        self.entry_slots = (self.block_table.T * self.page_rows + torch.arange(self.page_rows)).flatten()
        recent = torch.arange(case.positions[0] + 1 - WINDOW, case.context)
        self.window_slots = recent % (WINDOW_PAGES * WINDOW_PAGE_ROWS)

    def farspan(self, turn: int) -> torch.Tensor:
        return ops.compressed_attention(
            self.q,
            in_turn(self.entry_pages, turn),
            self.block_table,
            in_turn(self.window_pages, turn),
            self.window_table,
            *self.lengths,
            ratio=self.case.ratio,
            indices=in_turn(self.indices, turn),
            window_size=WINDOW,
            sink=self.sink,
        )

    def axes(self) -> Axes:
        return {"products": PRODUCTS, "queries a tile": self.query_tiles(), "FP8 by": ["bit shifts", "cast"]}

    def peer_inputs(self, dtype: torch.dtype, settings: Settings) -> tuple[torch.Tensor, str, int, str | int]:
        """The scaled queries, and the choice on each of the three `axes`."""
        q = (self.q.float() * SCALE).to(dtype)
        return q, str(settings["products"]), int(settings["queries a tile"]), settings["FP8 by"]


class Csa(Compressed):
    """Each query's entries and window are laid end to end."""

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        case, (q, products, tile, method) = self.case, self.peer_inputs(dtype, settings)
        recent = torch.empty(len(self.window_slots), LATENT_WIDTH, dtype=dtype)
        windows = recent.unfold(0, WINDOW, 1).mT
        rows = torch.empty(tile, case.top_k + WINDOW, LATENT_WIDTH, dtype=dtype)
        keys = rows.squeeze(0)

        def call(turn: int) -> torch.Tensor:
            out = torch.empty_like(q)
            slots = self.entry_slots[in_turn(self.indices, turn)]
            dequantise(in_turn(self.windows, turn), self.window_slots, recent, method)
            for first in range(0, case.queries, tile):
                queries = slice(first, first + tile)
                dequantise(in_turn(self.entries, turn), slots[queries], rows[:, : case.top_k], method)
                rows[:, case.top_k :] = windows[queries]
                merge([attend(q[queries], keys, keys, products, with_lse=True)], self.sink, out[queries])
            return out

        return call


class Hca(Compressed):
    """Each row is dequantised once for all queries. The window goes with the last tile of entries."""

    def axes(self) -> Axes:
        tiles = {min(tile, self.case.rows) for tile in (8192, 4096, 2048, 1024, 512)}
        return super().axes() | {"entries a tile": sorted(tiles, reverse=True)}

    def mask(self) -> torch.Tensor:
        """[T, 1, M], over the last entry, which only the last query sees, and the rows of all windows."""
        case = self.case
        positions = torch.tensor(case.positions)[:, None]
        ages = positions - torch.arange(case.context - len(self.window_slots), case.context)
        seen = torch.cat([(positions + 1) // case.ratio == case.rows, (ages >= 0) & (ages < WINDOW)], 1)
        return torch.where(seen, 0, -math.inf)[:, None]

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        case, (q, products, tile, method) = self.case, self.peer_inputs(dtype, settings)
        entries = int(settings["entries a tile"])
        query_tiles = [slice(first, first + tile) for first in range(0, case.queries, tile)]
        entry_tiles = self.entry_slots.split(entries)
        rows = torch.empty(entries + len(self.window_slots), LATENT_WIDTH, dtype=dtype)
        masks = self.mask().to(dtype)

        def call(turn: int) -> torch.Tensor:
            dequantise(in_turn(self.windows, turn), self.window_slots, rows[entries:], method)
            parts = []  # by tile of entries, then of queries
            for slots in entry_tiles:
                dequantise(in_turn(self.entries, turn), slots, rows[:entries], method)
                last = slots is entry_tiles[-1]
                keys, masked = rows if last else rows[:entries], last and case.queries > 1
                parts.append(
                    [
                        attend(q[t], keys, keys, products, mask=masks[t] if masked else None, with_lse=True)
                        for t in query_tiles
                    ]
                )
            out = torch.empty_like(q)
            for i, queries in enumerate(query_tiles):
                merge([of_entries[i] for of_entries in parts], self.sink, out[queries])
            return out

        return call
