"""The kernel cases: their shapes, and the minimum work that each takes."""

from dataclasses import dataclass, replace
from typing import Literal

KIB = 2**10
MIB = 2**20

KV_HEADS = 8  # of GQA
HEAD_WIDTH = 128  # of GQA and of the indexer
LATENT_WIDTH = 512
ROPE_WIDTH = 64
CODE_WIDTH = LATENT_WIDTH - ROPE_WIDTH  # the FP8 channels of a compressed entry
ENTRY_BYTES = CODE_WIDTH + 2 * ROPE_WIDTH + 4
WINDOW = 128

# At 32, every case still has more rows than its top-k.
SHRINK_FACTORS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Case:
    """The last `queries` tokens of one sequence of `context` tokens."""

    name: str
    kind: Literal["prefill", "decode", "mla", "csa", "hca", "indexer"]
    context: int
    queries: int
    heads: int
    top_k: int = 0
    ratio: int = 1  # tokens for each row of the cache
    pool_bytes: int = 2**31  # Calls rotate over this much KV cache, so their rows miss the CPU's caches.

    @property
    def rows(self) -> int:
        return self.context // self.ratio

    @property
    def positions(self) -> range:
        return range(self.context - self.queries, self.context)

    @property
    def is_sparse(self) -> bool:
        return self.kind in ("mla", "csa")

    @property
    def flop(self) -> int:
        """The operations of the matrix products over the keys that a query may see. All else is free."""
        channels = {
            "prefill": 2 * HEAD_WIDTH,
            "decode": 2 * HEAD_WIDTH,
            "mla": 2 * LATENT_WIDTH + ROPE_WIDTH,
            "csa": 2 * LATENT_WIDTH,
            "hca": 2 * LATENT_WIDTH,
            "indexer": HEAD_WIDTH,
        }[self.kind]
        window = WINDOW if self.ratio > 1 else 0
        keys = sum(window + (self.top_k if self.is_sparse else (t + 1) // self.ratio) for t in self.positions)
        return 2 * self.heads * channels * keys

    @property
    def bytes_read(self) -> int:
        """The bytes of the KV cache that a call reads, with each row counted once."""
        row_bytes = {
            "prefill": 4 * KV_HEADS * HEAD_WIDTH,
            "decode": 4 * KV_HEADS * HEAD_WIDTH,
            "mla": 2 * (LATENT_WIDTH + ROPE_WIDTH),
            "csa": ENTRY_BYTES,
            "hca": ENTRY_BYTES,
            "indexer": 2 * HEAD_WIDTH,
        }[self.kind]
        window = WINDOW + self.queries - 1 if self.ratio > 1 else 0
        # Each query chooses by itself, at random.
        fraction = 1 - (1 - self.top_k / self.rows) ** self.queries if self.is_sparse else 1
        return row_bytes * (window + round(fraction * self.rows))

    @property
    def title(self) -> str:
        context = length_text(self.context)
        queries = "1 query" if self.queries == 1 else f"{self.queries} queries"
        return {
            "prefill": f"causal GQA prefill, {context}",
            "decode": f"GQA decode at {context}",
            "mla": f"sparse MLA, top {self.top_k} of {context}, {queries}",
            "csa": f"CSA, top {self.top_k} at {context}, {queries}",
            "hca": f"HCA at {context}, {queries}",
            "indexer": f"indexer, top {self.top_k} of {context}, {queries}",
        }[self.kind]

    def shrunk(self, factor: int) -> "Case":
        context = self.context // factor
        queries = context if self.kind == "prefill" else self.queries
        return replace(self, context=context, queries=queries, pool_bytes=self.pool_bytes // factor)

    def stand_in(self) -> "Case":
        """The case on which PyTorch's settings are chosen: this one, unless a call takes many seconds."""
        return self.shrunk(max(1, self.context // (4 * KIB))) if self.kind == "prefill" else self


def length_text(tokens: int) -> str:
    return f"{tokens // MIB}M" if tokens >= MIB else f"{tokens // KIB}K" if tokens >= KIB else str(tokens)


def _cases() -> list[Case]:
    def name(kind: str, context: int, queries: int | None = None) -> str:
        return f"{kind}-{length_text(context).lower()}" + (f"-q{queries}" if queries else "")

    cases = [Case(name("prefill", n), "prefill", n, n, 16, pool_bytes=0) for n in (4 * KIB, 32 * KIB)]
    cases.append(Case("decode-32k", "decode", 32 * KIB, 1, 16))
    cases += [
        Case(name("mla", 128 * KIB, queries), "mla", 128 * KIB, queries, 128, top_k=2048)
        for queries in (1, 16)
    ]
    sizes = [(context, queries) for context in (128 * KIB, MIB) for queries in (1, 16)]
    cases += [Case(name("csa", *size), "csa", *size, 64, top_k=512, ratio=4) for size in sizes]
    cases += [Case(name("hca", *size), "hca", *size, 128, ratio=128) for size in sizes]
    return [*cases, Case("indexer-128k-q16", "indexer", 128 * KIB, 16, 64, top_k=2048)]


CASES = {case.name: case for case in _cases()}
