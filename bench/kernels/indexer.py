"""The indexer's scores and top-k. PyTorch's keys are not paged, and its choice is left unsorted."""

import math

import torch

from bench.kernels.cases import HEAD_WIDTH, Case
from bench.kernels.problem import Axes, Call, Problem, in_turn, normal
from bench.kernels.results import Settings
from farspan import ops


class Indexer(Problem):
    # PyTorch's bfloat16 scores swap keys near the cut.
    tolerance = 0.03

    def __init__(self, case: Case) -> None:
        super().__init__(case, page_rows=64)
        self.q = normal(case.queries, case.heads, HEAD_WIDTH)
        self.weights = normal(case.queries, case.heads)
        self.keys = normal(case.rows, HEAD_WIDTH)
        self.caches = self.pooled(self.paged(self.keys))

    def farspan(self, turn: int) -> torch.Tensor:
        [keys] = in_turn(self.caches, turn)
        return ops.index_topk(self.q, self.weights, keys, self.block_table, *self.lengths, k=self.case.top_k)

    def difference(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """The fraction of PyTorch's keys that Farspan did not choose, for the worst query."""
        pairs = zip(theirs, ours, strict=True)
        return max(float(torch.isin(*pair, invert=True).float().mean()) for pair in pairs)

    def make_peer_cache(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
        return self.pooled(self.keys.to(dtype))

    def axes(self) -> Axes:
        return {
            "keys a tile": [tile for tile in (2048, 512, 1024, 4096, 8192, 32768) if tile <= self.case.rows],
            "products": ["keys by queries", "queries by keys", "queries by keys, batched sum"],
            "queries a tile": self.query_tiles(),
        }

    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        case, caches, products = self.case, self.peer_cache(dtype), settings["products"]
        key_tile, tile = int(settings["keys a tile"]), int(settings["queries a tile"])
        q_tiles = self.q.to(dtype).view(-1, tile * case.heads, HEAD_WIDTH).unbind()
        weight_tiles = self.weights.to(dtype)[:, None].split(tile)
        # These make the sum over each query's heads one plain product.
        diagonals = [torch.block_diag(*weights) for weights in weight_tiles]
        scores = torch.empty(case.queries, case.rows, dtype=dtype)
        future = torch.ones(case.queries, case.queries, dtype=torch.bool).triu(1)

        def score(keys: torch.Tensor, i: int) -> torch.Tensor:
            if products == "keys by queries":
                return ((keys @ q_tiles[i].T).relu_() @ diagonals[i].T).T
            by_head = (q_tiles[i] @ keys.T).relu_()
            if products == "queries by keys":
                return diagonals[i] @ by_head
            return (weight_tiles[i] @ by_head.view(tile, case.heads, -1))[:, 0]

        def call(turn: int) -> torch.Tensor:
            [cache] = in_turn(caches, turn)
            for keys, columns in zip(cache.split(key_tile), scores.split(key_tile, 1), strict=True):
                for i, block in enumerate(columns.split(tile)):
                    block.copy_(score(keys, i))
            scores[:, -case.queries :].masked_fill_(future, -math.inf)
            return scores.topk(case.top_k, sorted=False).indices

        return call
