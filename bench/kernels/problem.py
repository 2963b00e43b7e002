"""The inputs of a case, and the calls on them that are timed."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from bench.kernels.cases import Case
from bench.kernels.results import Settings

# A call takes its turn's number, which picks a copy of the KV cache and a selection of rows.
Call = Callable[[int], torch.Tensor]
Axes = dict[str, list[str] | list[int]]
Item = TypeVar("Item")


class Problem(ABC):
    """Farspan reads bfloat16 or FP8 from shuffled pages. PyTorch gets the same values."""

    # This is the limit on `difference`. PyTorch's bfloat16 scores account for up to 1%.
    tolerance = 0.02

    def __init__(self, case: Case, page_rows: int) -> None:
        torch.manual_seed(0)
        self.case = case
        self.page_rows = page_rows
        self.block_table = torch.randperm(case.rows // page_rows, dtype=torch.int32)[None]
        self.lengths = torch.tensor([[case.context], [case.queries]], dtype=torch.int32).unbind()
        # Farspan and PyTorch share this counter, so that neither gets rows that the other has just read.
        self.turns = itertools.count(1)
        self.peer_cache = functools.lru_cache(maxsize=1)(self.make_peer_cache)

    @abstractmethod
    def farspan(self, turn: int) -> torch.Tensor: ...

    @abstractmethod
    def axes(self) -> Axes:
        """PyTorch's choices besides the dtype. The search starts from the first of each."""

    @abstractmethod
    def peer(self, dtype: torch.dtype, settings: Settings) -> Call:
        """Prepares PyTorch's call, and returns it. The preparation is not timed."""

    def make_peer_cache(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
        """Copies of the cache in the form that suits PyTorch, if that is not Farspan's."""
        return []

    def difference(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """The relative L2 error of the worst token."""
        ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
        return float(((ours - theirs).norm(dim=1) / ours.norm(dim=1)).max())

    def paged(self, rows: torch.Tensor) -> torch.Tensor:
        """[N, ...] -> [P, B, ...], in the order of the block table."""
        return rows.unflatten(0, (-1, self.page_rows))[self.block_table[0].argsort()]

    def pooled(self, *cache: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        """As many copies of the cache as fill the pool, like the layers of a model."""
        return copies(cache, max(1, math.ceil(self.case.pool_bytes / sum(part.nbytes for part in cache))))

    def turns_in_pool(self) -> int:
        return math.ceil(self.case.pool_bytes / self.case.bytes_read)

    def selections(self) -> list[torch.Tensor]:
        """For each turn, int32 [T, top_k]: random rows that all queries see, ascending like an indexer's."""
        case, random = self.case, np.random.default_rng(0)
        visible = (case.positions[0] + 1) // case.ratio
        count = self.turns_in_pool() * case.queries
        lists = np.sort([random.choice(visible, case.top_k, replace=False) for _ in range(count)])
        return list(torch.from_numpy(lists).int().split(case.queries))

    def query_tiles(self) -> list[int]:
        return [tile for tile in (4, 1, 2, 8, 16) if tile <= self.case.queries]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def copies(parts: tuple[torch.Tensor, ...], count: int) -> list[tuple[torch.Tensor, ...]]:
    """The copies get huge pages, like the memory ceiling's test. NumPy asks for those, unlike PyTorch."""
    stacks = []
    for part in parts:
        memory = torch.from_numpy(np.empty(count * part.nbytes + 4096, np.uint8))
        aligned = memory[-memory.data_ptr() % 4096 :][: count * part.nbytes]
        stacks.append(aligned.view(part.dtype).view(count, *part.shape).copy_(part))
    return list(zip(*stacks, strict=True))


def in_turn(items: list[Item], turn: int) -> Item:
    return items[turn % len(items)]
