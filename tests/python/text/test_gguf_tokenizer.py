"""The tokenizer and the chat templates that are built from a GGUF file."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from gguf_vocabularies import KEY, tokenizer_keys, write_keys
from text_models import AB, END, START, write_byte_tokenizer

from farspan import Tokenizer
from farspan._text.tokens.splitting import SPLITTINGS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
BITS = [
    *PROSE.split()[:60],
    *" \n\t\r'.,!/<|>_0179",
    "  ",
    "    ",
    "'S",
    "'ll",
    "e\u0301",
    "é",
    "漢字",
    "かな",
    "🦙",
    "²",
    "٣",
]
QUESTION = [{"role": "user", "content": "ab"}]


def varied_texts(count=300):
    generator = random.Random(0)
    return [PROSE, "", *("".join(generator.choices(BITS, k=generator.randint(1, 30))) for _ in range(count))]


@pytest.fixture
def keys(tmp_path):
    return tokenizer_keys(write_byte_tokenizer(tmp_path / "original", bos_token="<|start|>"))


@pytest.fixture
def opened(tmp_path, keys):
    """Opens the byte-level tokenizer with other values for some keys, and more tokens from id 260 on."""

    def opened(more=(), others=(), architecture="llama", **changed):
        tokens = keys[KEY + "tokens"] + [token for token, _ in more]
        kinds = keys[KEY + "token_type"] + [kind for _, kind in more]
        changed = {"tokens": tokens, "token_type": kinds} | changed
        all_keys = keys | {KEY + key: value for key, value in changed.items()} | dict(others)
        return Tokenizer(write_keys(tmp_path / "vocabulary.gguf", all_keys, architecture))

    return opened


@pytest.mark.slow
def test_a_trained_tokenizer_gives_the_ids_of_the_original(real_model, tmp_path):
    original = Tokenizer(real_model)
    if len(original) != 49152:
        pytest.skip("the rules for splitting are known for SmolLM2 only")
    ours = Tokenizer(write_keys(tmp_path / "a.gguf", tokenizer_keys(real_model, "smollm", padded_to=49200)))
    for text in [*varied_texts(), "a<|im_end|> <repo_name>b"]:
        ids = original.encode(text)
        assert (ours.encode(text), ours.decode(ids, True)) == (ids, original.decode(ids, True))
    chat = [{"role": "user", "content": "1234 <|im_end|>"}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert len(ours) == len(original)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| getUser| 12345| कम|ी| a漢|!|\n"),
        ("smollm", "I|'|M| getUser| |1|2|3|4|5| कम|ी| a漢|!|\n"),
        ("llama-bpe", "I|'M| getUser| |123|45| कम|ी| a漢|!\n"),
        ("qwen2", "I|'M| getUser| |1|2|3|4|5| कम|ी| a漢|!\n"),
        ("qwen35", "I|'M| getUser| |1|2|3|4|5| कमी| a漢|!\n"),
        ("tekken", "I|'M| get|User| |1|2|3|4|5| कमी| a漢|!\n"),
        ("gpt-4o", "I'M| get|User| |123|45| कमी| a漢|!\n"),
        ("deepseek-v3", "I|'M| getUser| |123|45| कमी| a|漢|!\n"),
        ("deepseek-coder", "I|'|M| getUser| |1|2|3|4|5| |कम|ी| a|漢|!|\n"),
        ("deepseek-llm", "I|'|M| getUser| |12345| |कमी| a|漢|!|\n"),
    ],
)
def test_each_kind_splits_text_in_its_own_way(opened, pre, words):
    text = words.replace("|", "")
    pieces = opened(pre=pre).vocabulary.backend.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_no_text_is_lost_and_only_qwens_is_composed(opened, pre):
    tokenizer = opened(pre=pre)
    for text in varied_texts(30):
        expected = tokenizers.normalizers.NFC().normalize_str(text) if "qwen" in pre else text
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == expected


def test_llama_3_takes_a_word_whole_that_no_merge_makes(opened):
    ids = {pre: opened([("xy", NORMAL)], pre=pre).encode("xy") for pre in ("llama-bpe", "qwen2")}
    assert ids == {"llama-bpe": [START, 260], "qwen2": list(b"xy")}


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_gives_the_ids_of_its_own_library(tmp_path, adds_space, has_scores):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), *(" " * count + "a" for count in range(20))]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(theirs.vocab_size())
    keys = {
        "model": "llama",
        "tokens": list(map(theirs.id_to_piece, ids)),
        "scores": [theirs.get_score(one) if has_scores else -1000.0 for one in ids],
        "token_type": [
            UNKNOWN,
            CONTROL,
            CONTROL,
            *(BYTE if theirs.is_byte(one) else NORMAL for one in ids[3:]),
        ],
        "add_space_prefix": None if adds_space else False,
    }
    ours = Tokenizer(write_keys(tmp_path / "a.gguf", {KEY + key: value for key, value in keys.items()}))
    for text in [*varied_texts(), *(" " * count for count in range(40)), "<0x41>"]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.special_tokens_map == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    chat = ours.apply_chat_template([{"role": "user", "content": "a </s>"}], chat_template=template)
    assert chat == theirs.encode("a </s>", add_bos=True, add_eos=True)


def test_each_type_of_token(opened):
    more = [("<think>", USER_DEFINED), ("[PAD261]", UNUSED), ("<c>", CONTROL), ("<｜tool▁sep｜>", CONTROL)]
    tokenizer = opened([*more, ("<eot>", NORMAL), ("[PAD265]", UNUSED)], eot_token_id=264)
    assert len(tokenizer) == 265
    assert tokenizer.encode("<think><c><eot>[PAD261]") == [260, 262, 264, *b"[PAD261]"]
    assert tokenizer.decode(range(260, 270)) == "<think><c><｜tool▁sep｜><eot>"
    assert tokenizer.decode(range(260, 270), skip_special_tokens=True) == "<think><｜tool▁sep｜>"


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe"])
def test_what_a_user_writes_stays_text(opened, pre):
    more = [("[PAD260]", UNUSED), ("<think>", USER_DEFINED), ("xy", NORMAL)]
    tokenizer = opened(more, pre=pre, merges=["x y"])
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<|end|><think>\nxy"}])
    assert ids == [START, *b"user: <|end|><think>\n", 262, END, *b"\n"]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, [AB]),
        ({"add_bos_token": True}, [START, AB]),
        ({"pre": "llama-bpe"}, [START, AB]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [AB, END]),
        ({"add_bos_token": True, "bos_token_id": -1}, [AB]),
    ],
)
def test_the_file_says_what_stands_around_a_plain_prompt(opened, changed, expected):
    tokenizer = opened(**changed)
    assert (tokenizer.encode("ab"), tokenizer.encode("ab", add_special_tokens=False)) == (expected, [AB])


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_a_chat_has_one_start_token_whether_or_not_the_template_writes_it(opened, start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    assert opened(others=template, add_bos_token=True).apply_chat_template(QUESTION) == [START, AB]


def test_a_named_template_is_chosen_for_tools_and_runs_in_the_sandbox(opened):
    templates = {
        "tokenizer.chat_template.tool_use": "{{ tools | tojson }}{{ messages[0].content }}",
        "tokenizer.chat_template.prying": "{{ messages[0].content }}{{ messages.__class__.__mro__ }}",
        "tokenizer.chat_templates": ["tool_use", "prying"],
    }
    tokenizer, tools = opened(others=templates), [{"name": "f"}]
    assert set(tokenizer.chat_template) == {"default", "tool_use", "prying"}
    assert tokenizer.apply_chat_template(QUESTION, tokenize=False) == "<|start|>user: ab<|end|>\n"
    assert tokenizer.apply_chat_template(QUESTION, tools=tools, tokenize=False) == '[{"name": "f"}]ab'
    with pytest.raises(ValueError, match="unsafe"):
        tokenizer.apply_chat_template(QUESTION, chat_template="prying")


def test_deepseeks_format_is_built_in_for_a_file_without_a_template(opened):
    no_template = {"tokenizer.chat_template": None}
    assert not opened(others=no_template, architecture="deepseek2").can_chat
    for architecture in ("deepseek32", "deepseek4"):
        text = opened(others=no_template, architecture=architecture).apply_chat_template(
            QUESTION, tokenize=False
        )
        assert text == "<｜begin▁of▁sentence｜><｜User｜>ab"


@pytest.mark.parametrize(
    ("changed", "error", "cause"),
    [
        ({"pre": "falcon"}, ValueError, "pre 'falcon' is not supported; give tokenizer="),
        ({"pre": None}, ValueError, r"lacks tokenizer\.ggml\.pre.*give tokenizer="),
        ({"model": "t5"}, ValueError, "model 't5' is not supported; give tokenizer="),
        ({"model": "no_vocab"}, FileNotFoundError, "has no vocabulary"),
        ({"merges": None}, ValueError, r"lacks tokenizer\.ggml\.merges"),
        ({"more": [("ab", NORMAL)]}, ValueError, "the token 'ab' twice"),
        ({"merges": ["a c"]}, OSError, "merges must be pairs of tokens"),
        ({"merges": ["a b c"]}, OSError, "merges must be pairs of tokens"),
        ({"merges": ["<|start|> <|end|>"]}, OSError, "merges must be pairs of tokens"),
        ({"tokens": [1, 2]}, OSError, "tokens must be a list of str"),
        ({"tokens": None}, OSError, "tokens must be a list of tokens"),
        ({"token_type": [1]}, OSError, "token_type must be as long as the 260 tokens"),
        ({"eos_token_id": "2"}, OSError, "eos_token_id must be of type int, got '2'"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(opened, changed, error, cause):
    with pytest.raises(error, match=rf"vocabulary\.gguf.*{cause}"):
        opened(**changed)
