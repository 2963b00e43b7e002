"""The tokens that all questions about some documents share, and the words by which people know them."""

import contextlib
import itertools
import re
from collections.abc import Sequence

from farspan._documents.document import Document, as_plain_text, render, sections
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.long_texts import encode_within

_MAX_TOKENS = 2**31 - 1
_TAIL = 512  # characters; a question changes no token further back
_QUESTIONS = ("A", " ?", "\n", "")
_DISTINCT_TOKENS = 16  # A shorter text could be part of any other.
_WORDS_LENGTH = 60
_HEADING = re.compile(r"==> (.+) <==\n(?:\[page \d+\]\n)?")
_SYSTEM, _USER = "\ue000", "\ue001"  # No template has these characters.


def shared_prefix(
    tokenizer: Tokenizer, documents: Sequence[Document], system: str | None, *, is_chat: bool
) -> list[int]:
    """The whole text is encoded once. Where questions part is found from its end alone."""

    def encode(documents: Sequence[Document], question: str) -> list[int]:
        if is_chat:
            messages = messages_for([*documents, {"type": "text", "text": question}], system)
            return tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return tokenizer.encode(as_plain_text(documents, question))

    last = documents[-1]
    text = render(last) if is_chat or len(documents) > 1 else last.text
    tails = [encode([Document(last.name, text[-_TAIL:], stored_at=0)], question) for question in _QUESTIONS]
    shared = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*tails, strict=False))
    own = len(tails[0]) - len(list(shared))
    whole = encode(documents, _QUESTIONS[0])
    return whole[: len(whole) - own]


def messages_for(content: object, system: str | None) -> list[dict[str, object]]:
    opening: list[dict[str, object]] = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": content}]


def text_tokens(tokenizer: Tokenizer, documents: Sequence[Document]) -> list[list[int]]:
    """The ids by which each file is found in any prompt. Only a very short one needs its heading for that."""

    def encode(text: str) -> list[int]:
        return encode_within(tokenizer.vocabulary.backend, text, _MAX_TOKENS, add_special_tokens=False)

    texts = []
    for document in documents:
        whole = render(document)
        ids = encode(whole.removeprefix(next((section.heading for section in sections(document)), "")))
        texts.append(ids if len(ids) >= _DISTINCT_TOKENS else encode(whole)[-2 * _DISTINCT_TOKENS :])
    return texts


def first_words(text: str) -> str:
    """One line that is safe to show in a terminal."""
    words = " ".join(text.lstrip()[: 20 * _WORDS_LENGTH].split())
    if len(words) > _WORDS_LENGTH:
        words = words[:_WORDS_LENGTH].rsplit(" ", 1)[0] + "..."
    return harmless(words)


def harmless(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def describe_prompt(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[list[str], str]:
    """The name of a prompt's first file, if it has one, and its first words past the template's own."""
    text = tokenizer.decode(ids)
    if heading := _HEADING.search(text):
        name, text = [harmless(heading[1])], text[heading.end() :]
    else:
        name, text = [], _past_the_head(tokenizer, text)
    return name, first_words(tokenizer.decode(tokenizer.encode(text, False), skip_special_tokens=True))


def _past_the_head(tokenizer: Tokenizer, text: str) -> str:
    for system in (_SYSTEM, None):
        with contextlib.suppress(ValueError):  # There may be no template, or it may refuse a system message.
            written = tokenizer.apply_chat_template(messages_for(_USER, system), tokenize=False)
            opener = written.partition(_USER)[0].rpartition(_SYSTEM)[2]
            if opener.strip() and opener in text:
                return text.partition(opener)[2]
    return text
