"""What a hook can learn about the step that it is called in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Context:
    """A step of S requests. Unlike nano-vllm's it may mix prompts and decoding, and is then a prefill."""

    is_prefill: bool = False
    cu_seqlens_q: torch.Tensor | None = None  # [S + 1]: where the rows of each request start
    cu_seqlens_k: torch.Tensor | None = None  # [S + 1]: running sums of context_lens
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    context_lens: torch.Tensor | None = None  # [S]: tokens so far, those of this step included


_current: ContextVar[Context] = ContextVar("context")


def get_context() -> Context:
    """Outside a hook, every field has its default."""
    return _current.get(Context())


def context_of(positions: torch.Tensor, requests: torch.Tensor, *, is_prefill: bool) -> Context:
    """Builds the context from the position and the request of each row."""
    query_lens = requests.unique_consecutive(return_counts=True)[1]
    query_starts = _starts(query_lens)
    context_lens = positions[query_starts[1:] - 1].int() + 1
    return Context(
        is_prefill=is_prefill,
        cu_seqlens_q=query_starts,
        cu_seqlens_k=_starts(context_lens),
        max_seqlen_q=int(query_lens.max()),
        max_seqlen_k=int(context_lens.max()),
        context_lens=context_lens,
    )


@contextmanager
def within(context: Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def _starts(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
