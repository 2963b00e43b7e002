"""From a conversation to token ids. Only its format makes control tokens; what people wrote stays text."""

import dataclasses
import functools
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import tokenizers

from farspan._documents.document import Document
from farspan._text.chat.messages import REASONING_FIELDS, Chat
from farspan._text.tokens.markers import END_THINK, THINK, is_control
from farspan._text.tokens.vocabulary import Vocabulary
from farspan._text.tools.formats import HERMES, ReplyFormat

Encode = Callable[[tokenizers.Tokenizer, str], list[int]]


class ChatPrompt(list[int]):
    """The ids of a conversation. Its reply may have reasoning, which that of a plain prompt never has."""

    # THINK if the reply begins within reasoning, END_THINK if past it, and "" if the reply decides.
    last_marker = ""
    # These are as in the Format that wrote it.
    reply_format: ReplyFormat = HERMES
    needs_grammar = False
    tools: Sequence[dict[str, Any]] = ()
    documents: Sequence[Document] = ()  # those of its messages, in order


class PromptEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._backend = vocabulary.backend
        self._control = vocabulary.control
        self._unk_id = vocabulary.unk_id  # An unknown character becomes this token, even in ordinary text.

    def encode(self, chat: Chat, encode: Encode) -> ChatPrompt:
        """The text is written twice: as transformers would, and with the format's own tokens marked.

        The first is used unless it would have control tokens that the second does not vouch for.
        """
        control = self._control
        ids = encode(self._backend, chat.render())
        chat = self._with_marked_replies(chat)
        marked = chat.render(control)
        own, rejected = self._own_tokens(chat, marked)
        found = Counter(filter(control.by_id.__contains__, ids))
        found.subtract(control.ids[token] for _, token in own)
        has_more = any(count > 0 for token_id, count in found.items() if token_id != self._unk_id)
        if has_more or rejected or control.is_spelled_in(marked):
            ids = self._encode_only(control.unmark(marked), own, encode)
        prompt = ChatPrompt(ids)
        prompt.last_marker = self._last_marker(chat, marked, own)
        prompt.reply_format, prompt.needs_grammar = chat.format.reply_format, chat.format.needs_grammar
        prompt.tools = chat.variables["tools"] or ()
        prompt.documents = chat.documents
        return prompt

    def _with_marked_replies(self, chat: Chat) -> Chat:
        messages = [dict(message) for message in chat.messages]
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = self._control.mark_reply(message["content"])
                for name in message.keys() & REASONING_FIELDS:
                    message[name] = self._control.mark_calls(message[name])
        return chat.with_messages(messages)

    def _own_tokens(self, chat: Chat, marked: str) -> tuple[list[tuple[int, str]], bool]:
        """The format's tokens with their positions, and whether any other began in the format's text.

        A template may put a token together, as in '<|' + role + '|>'. That counts if the template makes the
        same token without anybody's words.
        """
        found = self._control.find_marked(marked)
        if built := {token for _, token, is_open in found if is_open}:
            probe = self._control.find_marked(_without_parts_of(built, chat).render(self._control))
            built = {token for _, token, is_open in probe if is_open}
        own = [(start, token) for start, token, is_open in found if not is_open or token in built]
        return own, len(own) < len(found)

    def _last_marker(self, chat: Chat, marked: str, own: list[tuple[int, str]]) -> str:
        """A marker further back than the reply's own turn says nothing about the reply."""
        spell, text = self._control.spell, self._control.unmark(marked).rstrip()
        for tag in (THINK, END_THINK):
            if text.endswith(tag) and (spell(tag) == tag or (len(text) - len(tag), tag) in own[-1:]):
                return tag
        begun = chat.messages[-1]["content"] if chat.continues else ""
        places = {begun.rfind(spell(tag)): tag for tag in (THINK, END_THINK)} | {-1: ""}
        return places[max(places)]

    def _encode_only(self, text: str, own: Iterable[tuple[int, str]], encode: Encode) -> list[int]:
        """Encodes a text in which only the given tokens, at their positions, become control tokens."""
        backend, secret, original_ids = self._renamed
        parts, end = [], 0
        for start, token in own:
            if start >= end:
                parts += [text[end:start], _alias(secret, self._control.ids[token])]
                end = start + len(token)
        ids: list[int] = []
        for token_id in encode(backend, "".join([*parts, text[end:]])):
            if token_id in original_ids:
                ids.append(original_ids[token_id])
            elif token_id in self._control.by_id and token_id != self._unk_id:  # Merges can reach a few.
                ids += [
                    one.id for char in self._control.by_id[token_id] for one in backend.model.tokenize(char)
                ]
            else:
                ids.append(token_id)
        return ids

    @functools.cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, str, dict[int, int]]:
        """A tokenizer whose control tokens have secret names, the secret, and its added tokens' real ids.

        It encodes a prompt in one piece, so white space beside a token is treated as usual.
        """
        backend = tokenizers.Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (part := getattr(self._backend, stage)) is not None:
                setattr(backend, stage, part)
        secret = secrets.token_hex(8)
        added = {
            token_id: tokenizers.AddedToken(
                _alias(secret, token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if is_control(token)
            else token
            for token_id, token in self._backend.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        old_ids = {token.content: token_id for token_id, token in added.items()}
        renumbered = backend.get_added_tokens_decoder()
        return backend, secret, {token_id: old_ids[token.content] for token_id, token in renumbered.items()}


def _without_parts_of(tokens: Collection[str], chat: Chat) -> Chat:
    """The conversation without its contents, nor any other string that could complete one of the tokens."""
    endings = tuple(token[start:].lower() for token in tokens for start in range(1, len(token)))

    def blank(value: Any) -> Any:
        if isinstance(value, str) and (words := value.strip().lower()):
            return (
                "?" if words.startswith(endings) or any(one.startswith(words) for one in endings) else value
            )
        if isinstance(value, dict):
            return {blank(key): blank(item) for key, item in value.items()}
        return list(map(blank, value)) if isinstance(value, list | tuple) else value

    def blank_values(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: blank(value) for name, value in fields}

    messages = [
        blank_values(one.items()) | {"role": one["role"], "content": one["content"] and "?"}
        for one in chat.messages
    ]
    return dataclasses.replace(chat, messages=messages, variables=blank_values(chat.variables.items()))


def _alias(secret: str, token_id: int) -> str:
    return f"<{secret}:{token_id}>"
