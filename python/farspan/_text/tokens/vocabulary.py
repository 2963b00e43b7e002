"""The tokens of a model, whichever kind of file they came from."""

import tokenizers

from farspan._text.tokens.markers import ControlTokens


class NoTokenizer(FileNotFoundError):
    """The model has none, and so works on token ids. The message says how to get one."""


class Vocabulary:
    """The tokens of a model, as the rest of the text layer needs them. Arguments are not checked here."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        *,
        unused_ids: frozenset[int] = frozenset(),
        chat_start_id: int | None = None,
    ) -> None:
        """`unused_ids` only fill gaps between tokens. A chat begins with `chat_start_id`, if there is one."""
        self.backend = backend
        self.special_tokens = special_tokens
        self.unused_ids = unused_ids
        self.chat_start_id = chat_start_id
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.control = ControlTokens(added)
        unknown = getattr(self.backend.model, "unk_token", self.special_tokens.get("unk_token"))
        self.unk_id = self.control.ids.get(unknown or "")

    def piece(self, token_id: int) -> str | None:
        """A token as tokenizer.json spells it, or None for an id in the padding of a model's vocabulary."""
        piece: str | None = None if token_id in self.unused_ids else self.backend.id_to_token(token_id)
        return piece

    def is_silent(self, token_id: int, *, skip_special_tokens: bool) -> bool:
        """Whether decoding leaves this id out."""
        return (skip_special_tokens and token_id in self.special_ids) or self.piece(token_id) is None


def encode_whole(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL and keeps no offsets.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
