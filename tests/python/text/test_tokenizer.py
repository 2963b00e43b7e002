"""The tokenizer and chat templates, against transformers and against texts written out."""

import json
from pathlib import Path

import numpy as np
import pytest
from text_models import (
    AB,
    CD,
    END,
    PADDING,
    START,
    TEMPLATE,
    scripted_model,
    write_byte_tokenizer,
    write_piece_tokenizer,
)
from transformers import AutoTokenizer

from farspan import LLM, Tokenizer

QUESTION = [{"role": "user", "content": "Hi"}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"z": "<é>", "a": 1}}}
CONVERSATION = [
    {"role": "system", "content": "Be {{ brief }}."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "<think>old</think>\n\nOne."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "<think>new</think>", "tool_calls": [CALL]},
    {"role": "user", "content": "!result"},
]


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_byte_tokenizer(tmp_path))


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
def test_encode_and_decode_as_transformers_does(write, tmp_path):
    ours, theirs = Tokenizer(write(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    assert (len(ours), ours.bos_token_id, ours.eos_token_id) == (len(theirs), theirs.bos_token_id, END)
    for text in ["", " a b , abcd .", "naïve 😀\r\n\0", "<|start|>a<|end|>"]:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == ids
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)


@pytest.mark.parametrize(
    "settings", [{"legacy": False}, {"legacy": True}, {}, {"legacy": False, "add_prefix_space": False}]
)
def test_llama_2s_leading_spaces_are_those_of_transformers(settings, tmp_path):
    write_piece_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer", unk_token="<|end|>", **settings)
    path = tmp_path / "tokenizer.json"
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    published = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | published))
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ["a b", " a  b", "<|start|>a<|end|>b<|end|> a"]:
        ids = theirs.encode(text)
        assert (ours.encode(text), ours.decode(ids)) == (ids, theirs.decode(ids))


@pytest.mark.parametrize("older", [["vocab.json", "merges.txt"], ["tokenizer.model"]])
def test_older_files_are_named_with_the_way_to_convert_them(tmp_path, older):
    (scripted_model(tmp_path, [END]) / "tokenizer.json").unlink()
    for name in older:
        (tmp_path / name).touch()
    advice = f"no tokenizer.json, only {' and '.join(older)};.*save_pretrained"
    with pytest.raises(OSError, match=advice):
        Tokenizer(tmp_path)
    with LLM(tmp_path) as llm, pytest.raises(ValueError, match=advice):
        llm.generate("a")


def test_dict_and_namespace_work_in_the_sandbox(tokenizer):
    template = (
        "{% set n = namespace(dict(a=1), self=2) %}{% set n.a = 3 %}{{ n.a, n.self, dict.fromkeys('k') }}"
    )
    text = tokenizer.apply_chat_template(QUESTION, chat_template=template, tokenize=False)
    assert text == "(3, 2, {'k': None})"


def test_decode_takes_one_id_or_an_array(tokenizer):
    assert tokenizer.decode(AB) == tokenizer.decode(np.int64(AB)) == "ab"
    assert tokenizer.decode(np.array([AB, PADDING, CD])) == "abcd"


def test_a_template_with_qwen3s_constructs(tokenizer):
    text = tokenizer.apply_chat_template(
        CONVERSATION,
        tools=[{"name": "look"}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    assert text.splitlines() == [
        '<|start|>tool {"name": "look"}<|end|>',
        "<|start|>system: Be {{ brief }}.<|end|>",
        "<|start|>user: One?<|end|>",
        "<|start|>assistant: One.<|end|>",
        "<|start|>user: Two?<|end|>",
        '<|start|>assistant: <think>new</think>{"name": "look", "arguments": {"z": "<é>", "a": 1}}<|end|>',
        "<|start|>user: !result<|end|>",
        "<|start|>assistant: <think></think>",
    ]


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": True},
        {"add_generation_prompt": True, "enable_thinking": False, "tools": [CALL]},
        {"continue_final_message": True},
        {"chat_template": "{{ bos_token }}{% generation %}{{ messages[1].content }}{% endgeneration %}"},
    ],
)
def test_templates_give_transformers_ids(write, options, tmp_path):
    folder = write(tmp_path, chat_template=TEMPLATE)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CONVERSATION, **options)
    assert Tokenizer(folder).apply_chat_template(CONVERSATION, **options) == expected["input_ids"]
    assert Tokenizer(folder).apply_chat_template(CONVERSATION, return_dict=True, **options) == dict(expected)


def test_a_tool_call_may_have_no_content(tokenizer):
    def render(**content):
        turn = {"role": "assistant", "tool_calls": [CALL], **content}
        return tokenizer.apply_chat_template([*QUESTION, turn], tokenize=False)

    assert render(content=None) == render() == render(content="")


def test_content_in_parts_is_joined(tokenizer):
    def render(content):
        return tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)

    assert render([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == render("a\nb")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("inline", [None, "the file wins"])
def test_a_template_in_its_own_file_equals_one_inline(tokenizer, tmp_path, inline, encoding, newline):
    folder = write_byte_tokenizer(tmp_path / "apart", chat_template=inline)
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding=encoding, newline=newline)
    assert Tokenizer(folder).apply_chat_template(CONVERSATION) == tokenizer.apply_chat_template(CONVERSATION)


def test_named_templates(tmp_path):
    named = [{"name": "default", "template": "ab"}, {"name": "tool_use", "template": "cd"}]
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, chat_template=named))
    assert tokenizer.apply_chat_template(QUESTION) == [AB]
    assert tokenizer.apply_chat_template(QUESTION, tools=[CALL]) == [CD]
    assert tokenizer.apply_chat_template(QUESTION, chat_template="tool_use") == [CD]


def test_older_spellings_of_special_tokens(tmp_path):
    added = {"260": {"content": "<new>", "special": True, "lstrip": False}}
    write_byte_tokenizer(tmp_path, eos_token={"content": "<new>"}, added_tokens_decoder=added)
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<|start|>"}')
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.encode("<new>")) == (START, 260, [260])


def test_a_stored_truncation_cuts_no_prompt(tmp_path):
    path = write_byte_tokenizer(tmp_path) / "tokenizer.json"
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": limit}))
    assert Tokenizer(tmp_path).encode("x" * 9) == [ord("x")] * 9


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "at least one message"),
        ([{"content": "Hi"}], {}, r"messages\[0\].*'role'"),
        ([{"role": "user", "text": "Hi"}], {}, r"messages\[0\].*'content'"),
        ([{"role": "user", "content": 5}], {}, r"content of messages\[0\].*got 5"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, r"content of messages\[0\].*image"),
        ([{"role": "cat", "content": "Hi"}], {}, "no such role: cat"),
        (QUESTION, {"chat_template": "\n{% if %}"}, "line 2"),
        (QUESTION, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
        (QUESTION, {"chat_template": "{{ dict.update(messages[0], role='system') }}"}, "update"),
        (QUESTION, {"chat_template": "{{ namespace(__html__=range) }}"}, "unsafe"),
        (QUESTION, {"chat_template": "{% set n = namespace() %}{% set n._x = 1 %}"}, "unsafe"),
        (QUESTION, {"chat_template": "{{ path.touch() }}", "path": Path("x")}, "path must be.*JSON"),
        (QUESTION, {"return_tensors": "pt"}, "return_tensors"),
        (QUESTION, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
    ],
)
def test_bad_conversations(tokenizer, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenizer.apply_chat_template(messages, **options)


def test_no_template(tmp_path):
    with pytest.raises(ValueError, match="no chat template"):
        Tokenizer(write_piece_tokenizer(tmp_path)).apply_chat_template(QUESTION)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": ', "not a valid tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("tokenizer_config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", b'{"chat_template": 5}', "malformed"),
        ("chat_template.jinja", b"\xff\xfe", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    (write_byte_tokenizer(tmp_path) / name).write_bytes(content)
    with pytest.raises(OSError, match=f"{name}.*{cause}"):
        Tokenizer(tmp_path)
