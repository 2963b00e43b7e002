"""A long text is encoded in windows, to the same ids, and no further than its limit."""

import random

import pytest
from text_models import write_byte_tokenizer, write_piece_tokenizer

from farspan import Tokenizer
from farspan._text.tokens import long_texts
from farspan._text.tokens.long_texts import TooManyTokens, encode_within

WORDS = ["ab", "cd", " a", " b", "river", " ", "\n\n", "12345", "é", "😀", "<|end|>", "<|im_end|>"]
TEXTS = {
    "words": "".join(random.Random(0).choices(WORDS, k=3000)),
    "one word": "c" + "ab" * 3000,
    "digits": "1234567" * 900,
    "blank": "a\n" + " " * 5000 + "\nb",
    "rule": "=" * 6001,
    "short": "a b",
}


class Counting:
    """Records the length of each text that is encoded."""

    def __init__(self, backend):
        self.backend, self.lengths = backend, []

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self.backend.encode_batch(texts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer, None])
def test_windows_give_the_ids_of_the_whole_text(write, tmp_path, monkeypatch, request):
    tokenizer = Tokenizer(write(tmp_path) if write else request.getfixturevalue("real_model"))
    monkeypatch.setattr(long_texts, "WINDOW", 1024)
    monkeypatch.setattr(long_texts, "_OVERLAP", 256)
    for text in TEXTS.values():
        ids = tokenizer.encode(text)
        assert encode_within(tokenizer.vocabulary.backend, text, len(ids), add_special_tokens=True) == ids
        with pytest.raises(TooManyTokens):
            encode_within(tokenizer.vocabulary.backend, text, len(ids) - 1, add_special_tokens=True)


@pytest.mark.slow
def test_a_long_run_of_white_space_is_also_read_in_windows(real_model):
    tokenizer, text = Tokenizer(real_model), "a\n" + " " * 140_000 + "\nb"
    backend = Counting(tokenizer.vocabulary.backend)
    assert tokenizer.decode(encode_within(backend, text, len(text))) == text
    assert max(backend.lengths) == 2**17


@pytest.mark.parametrize(("unit", "max_tokens"), [("a b ", 8191), (" ", 8191), ("abcd", 50_000)])
def test_a_text_that_cannot_fit_is_read_no_further_than_the_limit(tmp_path, unit, max_tokens):
    backend = Counting(Tokenizer(write_byte_tokenizer(tmp_path)).vocabulary.backend)
    with pytest.raises(TooManyTokens, match=f"more than {max_tokens} tokens"):
        encode_within(backend, unit * 2_600_000, max_tokens)
    assert max(backend.lengths) == long_texts.WINDOW
    assert sum(backend.lengths) < 2 * max_tokens + 2 * long_texts.WINDOW
