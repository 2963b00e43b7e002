"""The bytes and the text of single tokens. One may hold only a part of a character."""

import functools
import itertools
import re

from farspan._text.tokenizer import Tokenizer

# Byte-level vocabularies write these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | dict(
    zip(map(chr, itertools.count(256)), sorted(set(range(256)).difference(_PRINTABLE)), strict=False)
)
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenTexts:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.bytes_of = functools.cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _bytes_of(self, token: int) -> bytes:
        if self._tokenizer is None:
            return f"token_id:{token}".encode()
        piece = self._tokenizer.vocabulary.piece(token) or ""
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        first = self._tokenizer.decode([token])
        if "\ufffd" in first and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        # Some tokenizers drop the space that a text starts with, so the token is read in second place.
        return self._tokenizer.decode([token, token]).removeprefix(first).encode()
