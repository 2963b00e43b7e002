"""The model that is served, and what requests need to know of it."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from farspan import LLM, Tokenizer, _checks
from farspan._recommended import recommended_sampling
from farspan._text.chat.messages import Chat
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.token_texts import TokenTexts
from farspan._text.tokens.long_texts import TooManyTokens, encode_within
from farspan._text.tokens.markers import MARKUP_TOKENS
from farspan.serve.errors import ApiError
from farspan.serve.stored import StoredFiles

MAX_COUNTED_TOKENS = 2**22  # of a prompt that is only counted, or is then cut


@dataclass(frozen=True)
class Truncation:
    tokens: int
    keeps_end: bool

    def apply(self, prompt: list[int]) -> bool:
        """Cuts a prompt in place, and returns whether it was too long."""
        is_long = len(prompt) > self.tokens
        del prompt[slice(-self.tokens) if self.keeps_end else slice(self.tokens, None)]
        return is_long


class ServedModel:
    def __init__(self, llm: LLM, names: Sequence[str]) -> None:
        self.llm = llm
        self.names = list(names)
        self.capacity: int = llm.info()["kv_capacity_tokens"]
        # The tokens of a prompt and its answer that can be served, which a small cache limits too.
        self.max_model_len: int = min(llm.info()["max_model_len"], self.capacity)
        self.vocab_size: int = llm.info()["vocab_size"]
        self.token_texts = TokenTexts(llm.tokenizer)
        self.sampling = recommended_sampling(llm.path, ollama_parameters=llm.modelfile.parameters)
        self.stored = StoredFiles(llm)
        self._created = int(time.time())
        found = map(llm.tokenizer.convert_tokens_to_ids, MARKUP_TOKENS) if llm.tokenizer else ()
        self.markup_tokens = frozenset(token for token in found if token is not None)

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, and this model has none; send token ids to /v1/completions"
            )
        return self.llm.tokenizer

    def encode(self, text: str, *, add_special_tokens: bool, must_fit: bool = True) -> list[int]:
        """A text that is too long is refused as soon as enough of it has been read to tell."""
        backend = self.tokenizer_for("text").vocabulary.backend
        if not _checks.text("prompt", text) and must_fit:
            return []  # It is refused later, even if the tokenizer would add a token.
        with self._limit("prompt", must_fit=must_fit) as limit:
            return encode_within(backend, text, limit, add_special_tokens=add_special_tokens)

    def encode_chat(self, chat: Chat, *, must_fit: bool = True) -> ChatPrompt:
        with self._limit("messages", must_fit=must_fit) as limit:
            encode = functools.partial(encode_within, max_tokens=limit)
            return self.tokenizer_for("chat").encode_chat(chat, encode)

    def add_special_tokens(self, prompt: list[int]) -> None:
        """Adds the tokens that the tokenizer puts around a text."""
        tokenizer = self.tokenizer_for("text")
        plain, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        start = whole.index(plain[0])
        prompt[:0] = whole[:start]
        prompt += whole[start + len(plain) :]

    @contextlib.contextmanager
    def _limit(self, param: str, *, must_fit: bool) -> Iterator[int]:
        limit = self.max_prompt_tokens if must_fit else max(MAX_COUNTED_TOKENS, self.max_prompt_tokens)
        try:
            yield limit
        except TooManyTokens as error:
            if must_fit:
                raise self.too_long(param, str(error)) from None
            message = f"{param} has {error}, and at most {limit} can be counted or cut"
            raise ApiError(400, message, param=param, code="context_length_exceeded") from None

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_model_len - 1

    def check_length(self, ids: Sequence[int]) -> None:
        """Refuses a prompt of token ids that leaves no room for an answer."""
        if len(ids) > self.max_prompt_tokens:
            raise self.too_long("prompt", f"{len(ids)} tokens")

    def too_long(self, param: str, length: str) -> ApiError:
        """Clients know the first sentence and the code from OpenAI, and then shorten their history."""
        message = (
            f"This model's maximum context length is {self.max_model_len} tokens. However, the prompt has "
            f"{length}, which leaves no room for an answer. Please reduce the length of the {param}."
        )
        return ApiError(400, message, param=param, code="context_length_exceeded")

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
            "do_sample": bool(self.sampling["do_sample"]),
        }
