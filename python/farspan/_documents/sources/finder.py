"""Ranks the passages by where the retrieval heads look during a question and its answer."""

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
_LEAST_SHARE = 0.2
_QUESTION_TOKENS = 16  # at the end of the prompt


class SourceTally:
    """The most attention that any token of the question, and any of one answer, has given to each span.

    An answer often goes on to quote something else, at length. A mean over its tokens would rank that first,
    and so would its peak without the question's.
    """

    def __init__(self, spans: Spans, heads: list[Head], question: range, count: int) -> None:
        self._spans, self._heads, self._question, self._count = spans, heads, question, count
        self._question_peaks, self._answer_peaks = np.zeros((2, len(spans.starts)))

    def ask(self, params: _core.SamplingParams) -> None:
        params.attention_starts, params.attention_heads = self._spans.starts, self._heads
        params.attention_prompt_tokens = len(self._question)

    def add(self, update: _core.Update) -> None:
        """A request that is submitted again has a longer prompt, whose end is not the question."""
        shape = (-1, len(self._heads), len(self._spans.starts))
        rows = np.frombuffer(update.attention, np.float32).reshape(shape).mean(axis=1)
        for position, row in enumerate(rows, update.prompt_tokens_done - len(rows)):
            if position in self._question:
                np.maximum(self._question_peaks, row, out=self._question_peaks)
        if update.token is not None:
            np.maximum(self._answer_peaks, rows[-1], out=self._answer_peaks)

    def sources(self) -> list[dict[str, Any]]:
        """The best first."""
        passages = self._spans.passages
        peaks = np.sqrt(self._question_peaks * self._answer_peaks) if self._question else self._answer_peaks
        scores = peaks * [passage is not None for passage in passages]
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
        last = len(prompt) - 1  # Its query writes the answer's first token.
        # The question leaves the documents out, so that all of those can come from the prefix cache.
        first = last if spans.passages[-1] else max(spans.starts[-1], last - _QUESTION_TOKENS)
        return functools.partial(SourceTally, spans, self.heads(), range(first, last), count)
