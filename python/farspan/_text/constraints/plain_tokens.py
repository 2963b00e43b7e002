"""A tokenizer for llguidance under which a grammar's text stays text."""

import llguidance


class PlainTokens:
    """llguidance tokenizes the text that a grammar forces, and would turn a spelling into its control token.

    The attributes are those that its TokenizerWrapper reads.
    """

    bos_token_id = None

    def __init__(self, usual: llguidance.LLTokenizer) -> None:
        self._usual = usual
        self.eos_token_id = usual.eos_token
        self.tokens = [usual.decode_bytes([token]) for token in range(usual.vocab_size)]
        self.special_token_ids = list(filter(usual.is_special_token, range(usual.vocab_size)))
        self._special = frozenset(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = []
        for token in self._usual.tokenize_bytes(text):
            ids += (
                self._usual.greedy_tokenize(self.tokens[token].decode())
                if token in self._special
                else [token]
            )
        return ids
