"""Compiles grammars for one model's vocabulary."""

import functools
import threading
from collections.abc import Iterable, Sequence

import llguidance

from farspan._text.constraints.deep_stack import on_deep_stack
from farspan._text.constraints.grammar import Grammar
from farspan._text.constraints.plain_tokens import PlainTokens
from farspan._text.tokens.markers import END_THINK, THINK
from farspan._text.tokens.vocabulary import Vocabulary

_KEPT_GRAMMARS = 16  # An agent sends the same tools with each turn.
_MAX_MESSAGE = 400


class Compiler:
    """Any thread may use it, and compiling releases the GIL. A mask is a bit for each token, in bytes."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, list(eos_ids)
        self._vocab_size = max(vocab_size, vocabulary.backend.get_vocab_size())
        self._mask_bytes = (self._vocab_size + 31) // 32 * 4
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._matchers: dict[str, llguidance.LLMatcher] = {}  # by definition, least recently used first

        # A marker of reasoning that is no token is looked for as text.
        self.think_id = vocabulary.backend.token_to_id(THINK)
        self.end_think_id = vocabulary.backend.token_to_id(END_THINK)

    @property
    def tokenizer(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                text = self._vocabulary.backend.to_str()
                usual = llguidance.LLTokenizer(text, self._vocab_size, self._eos_ids or None, slices=[])
                plain = llguidance.TokenizerWrapper(PlainTokens(usual))
                self._tokenizer = llguidance.LLTokenizer(plain, eos_token=self._eos_ids or None)
            return self._tokenizer

    def compile(self, grammar: Grammar) -> llguidance.LLMatcher:
        """Returns a matcher that is shared, so it is only to be copied. Raises ValueError."""
        if not self._eos_ids:
            raise ValueError(f"{grammar.param} needs a model that has an end-of-text token")
        with self._lock:
            matcher = self._matchers.pop(grammar.definition, None)
        if matcher is None:
            matcher = self._new_matcher(grammar)
        with self._lock:
            self._matchers[grammar.definition] = matcher
            if len(self._matchers) > _KEPT_GRAMMARS:
                del self._matchers[next(iter(self._matchers))]
        return matcher

    def _new_matcher(self, grammar: Grammar) -> llguidance.LLMatcher:
        try:
            tokenizer = self.tokenizer
        except ValueError as error:
            raise ValueError(f"{grammar.param} cannot be used with this tokenizer: {error}") from None
        matcher, fault = try_to_compile(tokenizer, grammar.definition)
        if not fault:
            return matcher
        if grammar.fallback is None:
            raise ValueError(f"{grammar.param} cannot be enforced: {fault}")
        return self._new_matcher(grammar.fallback())

    def mask_of(self, tokens: Iterable[int]) -> bytes:
        mask = bytearray(self._mask_bytes)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def with_tokens(self, mask: bytes, tokens: Iterable[int]) -> bytes:
        return self._as_bytes(_as_integer(mask) | _as_integer(self.mask_of(tokens)))

    def allowed_by(self, matcher: llguidance.LLMatcher) -> bytes:
        """Ids that only fill gaps have a spelling in the tokenizer, but add no text to an answer."""
        mask = matcher.compute_bitmask()
        return self._as_bytes(_as_integer(mask) & ~self._unused) if self._vocabulary.unused_ids else mask

    @functools.cached_property
    def all_but_eos(self) -> bytes:
        return bytes(~byte & 0xFF for byte in self.mask_of(self._eos_ids))

    @functools.cached_property
    def line_ends(self) -> list[int]:
        """The tokens that models put between their reasoning and their answer."""
        spellings = map(self.tokenizer.tokenize_str, ("\n", "\n\n"))
        return [tokens[0] for tokens in spellings if len(tokens) == 1]

    @functools.cached_property
    def _unused(self) -> int:
        return _as_integer(self.mask_of(self._vocabulary.unused_ids))

    def _as_bytes(self, mask: int) -> bytes:
        return mask.to_bytes(self._mask_bytes, "little")


def try_to_compile(tokenizer: llguidance.LLTokenizer, definition: str) -> tuple[llguidance.LLMatcher, str]:
    """The matcher is of no use if the text is not empty, which then says what cannot be enforced."""

    def work() -> tuple[llguidance.LLMatcher, str]:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = trial = llguidance.LLMatcher(tokenizer, definition, log_level=0, limits=limits)
        if not matcher.is_error():
            trial = matcher.deep_copy()  # Some grammars pass their limits only at the first mask.
            trial.compute_bitmask()
        faults = [trial.get_error()] if trial.is_error() else matcher.get_grammar_warnings()
        return matcher, brief(faults[0]) if faults else ""

    return on_deep_stack(work)


def brief(message: str) -> str:
    """llguidance's message on one line. After the first it may quote the whole grammar."""
    line = " ".join(message.split())[:_MAX_MESSAGE]
    # That option would apply a part of the schema, so it cannot be set here.
    return line.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf")


def _as_integer(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
