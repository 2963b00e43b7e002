"""From generated tokens to whole characters."""

from collections.abc import Collection, Sequence

from farspan._text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
_MAX_PENDING_TOKENS = 64


class Detokenizer:
    """Decodes a token at a time, at a cost that does not grow with the text.

    A token's text depends on its neighbours: a character may span tokens, and some tokenizers drop the
    space that a text starts with. So new tokens are decoded behind a few older ones, the context.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special_tokens: bool,
        shown_tokens: Collection[int] = (),
    ) -> None:
        """`shown_tokens` are not skipped, even if they are special."""
        self._shown_tokens = shown_tokens
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._context = self._last_whole_characters(prompt)
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens that have been returned

    def add(self, token: int) -> str:
        skips = self._skip_special_tokens and token not in self._shown_tokens
        if self._tokenizer.vocabulary.is_silent(token, skip_special_tokens=skips):
            return ""
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._given :]
        if whole == text:
            self._context, self._pending, self._given = self._pending, [], 0
        else:
            self._given += len(new)
        return new + self._release_old_bytes(text) if len(self._pending) > _MAX_PENDING_TOKENS else new

    def flush(self) -> str:
        """What is left at the end: U+FFFD for a character that was cut off."""
        return self._pending_text()[self._given :]

    def _release_old_bytes(self, text: str) -> str:
        """A long span of U+FFFD is released, since only its last few tokens can still become a character."""
        for kept in range(4, 8):
            head, recent = (
                self._tokenizer.decode(self._pending[:-kept]),
                self._tokenizer.decode(self._pending[-kept:]),
            )
            if text.endswith(recent) and head + recent == self._tokenizer.decode(self._pending):
                end = len(text) - len(recent)
                released = text[self._given : end]
                self._context, self._pending, self._given = (
                    [],
                    self._pending[-kept:],
                    max(self._given - end, 0),
                )
                return released
        return ""

    def _pending_text(self) -> str:
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._pending)
        # With byte fallback, one stray byte spoils the whole span of bytes, those of the context too.
        return text[len(before) :] if text.startswith(before) else self._tokenizer.decode(self._pending)

    def _last_whole_characters(self, prompt: Sequence[int]) -> list[int]:
        recent = list(prompt[-_MAX_CONTEXT_TOKENS:])
        for count in range(1, len(recent) + 1):
            if _REPLACEMENT not in self._tokenizer.decode(recent[-count:]):
                return recent[-count:]
        return []
