"""Adds up where the retrieval heads look during an answer, and ranks the passages by that."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farspan import _core
from farspan._documents.document import Document
from farspan._documents.sources.heads import Head, retrieval_heads
from farspan._documents.sources.spans import PromptText, Spans, spans_of
from farspan._text.token_texts import TokenTexts
from farspan._text.tokenizer import Tokenizer

# A passage with a smaller share of the best one's score is not listed.
_LEAST_SHARE = 0.1


class SourceTally:
    """The attention of one answer so far."""

    def __init__(self, spans: Spans, heads: list[Head], count: int) -> None:
        self._spans, self._heads, self._count = spans, heads, count
        self._sums = np.zeros(len(spans.starts))
        self._rows = 0

    def ask(self, params: _core.SamplingParams) -> None:
        params.attention_starts, params.attention_heads = self._spans.starts, self._heads

    def add(self, update: _core.Update) -> None:
        rows = np.frombuffer(update.attention, np.float32).reshape(-1, len(self._sums))
        self._sums += rows.sum(axis=0)
        self._rows += len(rows)

    def sources(self) -> list[dict[str, Any]]:
        """The best first. A score is the passage's share of those heads' attention, over the whole answer."""
        passages = self._spans.passages
        scores = self._sums * [passage is not None for passage in passages] / max(self._rows, 1)
        least = _LEAST_SHARE * scores.max()
        return [
            {key: value for key, value in dataclasses.asdict(passage).items() if value is not None}
            | {"score": float(scores[index])}
            for index in np.argsort(-scores, kind="stable")[: self._count]
            if (passage := passages[index]) is not None and scores[index] > least
        ]


class SourceFinder:
    """Any thread may use it."""

    def __init__(self, engine: _core.Engine, model: Path, tokenizer: Tokenizer) -> None:
        self._engine, self._model, self._tokenizer = engine, model, tokenizer
        self._texts = TokenTexts(tokenizer)
        self._heads: list[Head] = []
        self._lock = threading.Lock()

    def heads(self) -> list[Head]:
        with self._lock:
            if not self._heads:
                self._heads = retrieval_heads(self._engine, self._model, self._tokenizer, self._texts)
            return self._heads

    def tallies(
        self, prompt: Sequence[int], documents: Sequence[Document], count: int
    ) -> Callable[[], SourceTally]:
        """Returns what makes a tally for each answer to the prompt."""
        spans = spans_of(PromptText(prompt, self._tokenizer, self._texts), len(prompt), documents)
        if not any(spans.passages):
            raise ValueError("sources needs a document in the prompt, and the prompt holds no passage of one")
        return functools.partial(SourceTally, spans, self.heads(), count)
