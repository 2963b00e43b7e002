"""Encodes a long text in bounded memory, and gives up once it has too many tokens.

The tokenizers library takes hundreds of bytes for each character. So the text is encoded in windows that
overlap, and two windows are joined only where they agree on the tokens, away from the edges of both.
"""

import bisect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tokenizers

# These sizes are in characters.
WINDOW = 2**15
_OVERLAP = 2**11
_MAX_BLANK_WINDOW = 2**17

# All callers share these threads, which bounds the memory and serves the windows in the order of arrival.
_encoders = ThreadPoolExecutor(2, "tokenizer")


class TooManyTokens(Exception):
    """The message is the number of tokens, as far as that is known."""


@dataclass(frozen=True)
class _Window:
    start: int
    end: int
    ids: list[int]
    starts: list[int]  # where each token begins in the whole text

    def index(self, position: int) -> int:
        return bisect.bisect_left(self.starts, position)

    def between(self, first: int, last: int) -> tuple[list[int], list[int]]:
        tokens = slice(self.index(first), self.index(last))
        return self.ids[tokens], self.starts[tokens]


def encode_within(
    backend: tokenizers.Tokenizer, text: str, max_tokens: int, *, add_special_tokens: bool = False
) -> list[int]:
    ids, closing = _special_tokens(backend) if add_special_tokens else ([], [])
    window, taken = _encode(backend, text, 0, WINDOW), 0
    while window.end < len(text):
        if len(ids) + window.index(window.end - _OVERLAP) - taken > max_tokens:
            raise TooManyTokens(f"more than {max_tokens} tokens")
        seam = window.end - _OVERLAP * 3 // 4
        if following := _following(backend, text, window, seam):
            ids += window.ids[taken : window.index(seam)]
            window, taken = following, following.index(seam)
        else:
            window = _encode(backend, text, window.start, 2 * (window.end - window.start))
    ids += window.ids[taken:] + closing
    if len(ids) > max_tokens:
        raise TooManyTokens(f"{len(ids)} tokens")
    return ids


def _following(backend: tokenizers.Tokenizer, text: str, window: _Window, seam: int) -> _Window | None:
    """The next window, if one has the same tokens as this one for a stretch from `seam` on."""
    last = seam + _OVERLAP // 2
    # How a span of white space is split depends on both of its ends.
    if text[seam:last].isspace() and window.end - window.start < _MAX_BLANK_WINDOW:
        return None
    before = window.index(window.end - _OVERLAP) - 1
    start = max(window.starts[before] if before >= 0 else 0, window.end - 2 * _OVERLAP)
    # A tokenizer that puts a space before each text shifts the tokens of a repeated character.
    for shift in range(4):
        following = _encode(backend, text, start - shift, WINDOW)
        if following.between(seam, last) == window.between(seam, last):
            return following
    return None


def _encode(backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> _Window:
    def encode() -> _Window:
        # The batch call is the one that releases the GIL.
        [encoding] = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
        return _Window(start, start + size, encoding.ids, [start + first for first, _ in encoding.offsets])

    return _encoders.submit(encode).result()


def _special_tokens(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoding = backend.encode("a")
    own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])
