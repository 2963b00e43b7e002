"""Finds a model's retrieval heads: those that attend to the passage from which an answer is taken.

The mean over all heads hardly tells passages apart, since most heads look at the latest tokens or the first.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from farspan import _core
from farspan._documents.sources.quiz import ITEMS, Item, quiz_text
from farspan._documents.sources.spans import PromptText
from farspan._text.token_texts import TokenTexts
from farspan._text.tokenizer import Tokenizer
from farspan._user_cache import user_cache

Head = tuple[int, int]  # a layer, and one of its query heads

HEADS = 8
_VERSION = 1  # of the file, and of the method


def retrieval_heads(engine: _core.Engine, model: Path, tokenizer: Tokenizer, texts: TokenTexts) -> list[Head]:
    """They are found once for each model, and kept in the user's cache."""
    info = engine.info()
    every = [(layer, head) for layer in range(info["layers"]) for head in range(info["heads"])]
    items = _items_that_fit(tokenizer, min(info["max_model_len"], info["kv_capacity_tokens"]))
    file = user_cache() / "heads" / f"{_key(model, len(every), len(items))}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (heads := [(layer, head) for layer, head in json.loads(file.read_bytes())]) and {*heads} <= {
            *every
        }:
            return heads
    scores = _scores(engine, tokenizer, texts, items, every)
    best = np.argsort(-scores, kind="stable")[:HEADS]
    heads = sorted(every[index] for index in best if np.isfinite(scores[index]))
    if not engine.hooks:  # A hook may have changed what the heads do.
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(heads))
    return heads


def _key(model: Path, heads: int, items: int) -> str:
    paths = [model] if model.is_file() else sorted(model.glob("*.safetensors"))
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(json.dumps([_VERSION, heads, items, files]).encode()).hexdigest()[:32]


def _items_that_fit(tokenizer: Tokenizer, context: int) -> tuple[Item, ...]:
    for count in range(len(ITEMS), 1, -1):
        if (length := len(tokenizer.encode(quiz_text(ITEMS[:count])[0]))) < context:
            return ITEMS[:count]
    raise ValueError(f"sources needs a context of over {length} tokens, and the engine holds {context}")


def _scores(
    engine: _core.Engine, tokenizer: Tokenizer, texts: TokenTexts, items: tuple[Item, ...], heads: list[Head]
) -> NDArray[np.float32]:
    """[heads]: how much more each attends to the right paragraph than to any other, as a fact is written."""
    text, asked = quiz_text(items)
    prompt = tokenizer.encode(text)
    found = PromptText(prompt, tokenizer, texts)
    paragraphs = [found.find(item.paragraph) for item in items]
    facts = [found.find(item.lead) and found.find(item.fact) for item in asked]
    places = [tokens for tokens in (*paragraphs, *facts) if tokens]
    if len(places) < 2 * len(items):
        raise ValueError("sources needs a tokenizer that can spell English text")
    paragraph_tokens, fact_tokens = places[: len(items)], places[len(items) :]

    first = fact_tokens[0].start - 1  # A token is written by the query before it.
    starts = [0, *(tokens.start for tokens in paragraph_tokens), paragraph_tokens[-1].stop]
    attention = _attention(engine, prompt, starts, heads, first)
    reads_tokens = attention.any(axis=(0, 2))  # A head of linear attention reads none.
    attention = attention[:, :, 1:-1]  # [rows, heads, paragraphs]
    margins = []
    for item, tokens in zip(asked, fact_tokens, strict=True):
        shares = attention[tokens.start - 1 - first : tokens.stop - 1 - first].mean(axis=0)
        right = items.index(item)
        margins.append(shares[:, right] - np.delete(shares, right, axis=1).max(axis=1))
    return np.where(reads_tokens, np.mean(margins, axis=0), -np.inf)


def _attention(
    engine: _core.Engine, prompt: list[int], starts: list[int], heads: list[Head], first: int
) -> NDArray[np.float32]:
    """[tokens from `first` on, heads, spans]"""
    params = _core.SamplingParams()
    params.temperature, params.max_tokens, params.skip_writing_prefix_cache = 0, 1, True
    params.attention_starts, params.attention_heads = starts, heads
    params.attention_prompt_tokens = len(prompt) - 1 - first
    inbox, rows = _core.Inbox(engine), []
    try:
        inbox.submit(prompt, params)
        while updates := inbox.collect():
            rows += [update.attention for update in updates]
            if error := updates[-1].error:
                raise ValueError(f"sources could not find the model's retrieval heads: {error}")
    finally:
        inbox.cancel_all()
    return np.frombuffer(b"".join(rows), np.float32).reshape(-1, len(heads), len(starts))
