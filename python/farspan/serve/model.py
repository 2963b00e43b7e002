"""The model that is served, and what requests need to know of it."""

import time
from collections.abc import Sequence
from typing import Any

from farspan import LLM, Tokenizer, _checks
from farspan._sampling import recommended_sampling
from farspan.serve.errors import ApiError
from farspan.serve.markup import MARKUP_TOKENS
from farspan.serve.token_texts import TokenTexts


class ServedModel:
    def __init__(self, llm: LLM, names: Sequence[str]) -> None:
        self.llm = llm
        self.names = list(names)
        self.max_model_len: int = llm.info()["max_model_len"]
        self.capacity: int = llm.info()["kv_capacity_tokens"]
        self.token_texts = TokenTexts(llm.tokenizer)
        recommended = recommended_sampling(llm.folder)
        self.sampling = recommended if recommended.pop("do_sample") else {}
        self._created = int(time.time())
        found = map(llm.tokenizer.convert_tokens_to_ids, MARKUP_TOKENS) if llm.tokenizer else ()
        self.markup_tokens = frozenset(token for token in found if token is not None)

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, and this model has none; send token ids to /v1/completions"
            )
        return self.llm.tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A text that cannot fit is refused before it takes seconds and gigabytes to encode."""
        tokenizer = self.tokenizer_for("text")
        if len(text) > max(2**16, 4 * self.max_model_len * self.token_texts.longest):
            raise ValueError(
                f"the prompt has {len(text)} characters, but max_model_len is {self.max_model_len} tokens"
            )
        return tokenizer.encode(_checks.text("prompt", text), add_special_tokens) if text else []

    def card(self, name: str) -> dict[str, Any]:
        if name not in self.names:
            message = f"the model {name[:200]!r} is not served here; ask for {self.names[0]!r}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "farspan",
            "max_model_len": self.max_model_len,
        }
