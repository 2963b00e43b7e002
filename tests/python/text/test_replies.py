"""From generated tokens to text: characters and stop strings that span tokens, and the ways to end."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_models import (
    AB,
    CD,
    END,
    PADDING,
    START,
    added_tokens,
    scripted_model,
    write_byte_tokenizer,
    write_piece_tokenizer,
)

from farspan import LLM, SamplingParams, Tokenizer
from farspan._text.replies.detokenizer import Detokenizer
from farspan._text.replies.stops import StopStrings

EMOJI = [0xF0, 0x9F, 0x98, 0x80]
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def complete(folder, **options):
    """The output and its pieces, which have to agree."""
    params = SamplingParams(**options)
    with LLM(folder) as llm:
        [whole] = llm.generate(["?"], params, use_tqdm=False)
        stream = llm.stream("?", params)
        pieces = list(stream)
        assert llm.stats()["pages_live"] == llm.stats()["running"] == 0
    assert stream.output == whole
    assert "".join(pieces) == whole["text"]
    assert [piece.token_id for piece in pieces] == whole["token_ids"]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    return whole, pieces


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        ({}, ["ab", "cd", ""], "stop"),
        ({"stop": "bc"}, ["a", ""], "stop"),
        ({"stop": "cdX"}, ["ab", "", "cd"], "stop"),
        ({"stop": "cdX", "max_tokens": 2}, ["ab", "cd"], "length"),
        ({"stop": "d", "max_tokens": 2}, ["ab", "c"], "stop"),
        ({"stop": ["d", "bcd"]}, ["a", ""], "stop"),
        ({"stop": "a"}, [""], "stop"),
        ({"stop": "?a"}, ["ab", "cd", ""], "stop"),  # the prompt does not count
        ({"stop": "<|start|>"}, ["ab", "cd", ""], "stop"),
        ({"stop_token_ids": [CD]}, ["ab", ""], "stop"),
    ],
)
def test_stop_strings(tmp_path, options, expected, reason):
    whole, pieces = complete(scripted_model(tmp_path, [AB, CD, END]), **options)
    assert (pieces, whole["finish_reason"]) == (expected, reason)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (EMOJI, ["", "", "", "😀"]),
        (EMOJI[:2], ["", "\ufffd"]),
        ([*EMOJI[:2], END], ["", "", "\ufffd"]),
        ([0xFF, AB], ["", "\ufffdab"]),
        ([0xEF, 0xBF, 0xBD, AB], ["", "", "", "\ufffdab"]),  # U+FFFD itself
        ([AB, PADDING, CD], ["ab", "", "cd"]),
        ([0xC3, START, 0xA9], ["", "", "é"]),
    ],
)
def test_characters_that_span_tokens(tmp_path, script, expected):
    whole, pieces = complete(scripted_model(tmp_path, script), max_tokens=len(script))
    assert pieces == expected
    assert json.loads(json.dumps(whole, ensure_ascii=False).encode()) == whole


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "<|start|>"}, "<|start|><tag>ab"),
        ({"stop": "<|start|>", "skip_special_tokens": False}, "<|start|><tag>ab"),
        ({"stop": "b<|start|>c"}, "<|start|><tag>a"),
        ({"stop": ["<|start|>x", "bc"]}, "<|start|><tag>a"),
        ({"stop": "<tag>"}, "<|start|><tag>abcd"),
        ({"stop": "d<t"}, "<|start|><tag>abc"),
        ({"stop": "<|start|>x"}, "<|start|><tag>abcd<tag>"),
    ],
)
def test_a_control_token_in_a_stop_string_matches_only_that_token(tmp_path, options, expected):
    added = added_tokens(["<|sta", "rt|><ta", "g>", "<tag>"])
    folder = scripted_model(tmp_path, [260, 261, 262, AB, START, CD, 263, END], added_tokens_decoder=added)
    assert complete(folder, **options)[0]["text"] == expected


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_in_a_chat_stop_strings_apply_to_the_answer(tmp_path, special):
    pieces = ["<think>", "A1\n\nA2", "</think>", "\n\n", "B1\n\nB2"]
    folder = scripted_model(
        tmp_path, [*range(260, 265), END], added_tokens_decoder=added_tokens(pieces, special)
    )
    reasoning, messages = (
        "".join(one for one in pieces[:2] if one not in special),
        [{"role": "user", "content": "?"}],
    )
    with LLM(folder) as llm:
        ids = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        blank_line = SamplingParams(stop="\n\n")
        [out] = llm.chat(messages, blank_line, use_tqdm=False)
        assert out["text"] == "".join(llm.stream(ids, blank_line))
        assert out["text"] == reasoning + ("" if special else "</think>") + "\n\nB1"
        assert "".join(llm.stream(ids, SamplingParams(stop="</think>"))) == reasoning
        assert "".join(llm.stream(list(ids), blank_line)).endswith("A1")  # A plain prompt has no reasoning.


def test_reasoning_whose_markers_are_no_tokens(tmp_path):
    added = added_tokens([" <thi", "nk>A.</", "think>\nB.C"])
    with LLM(scripted_model(tmp_path, [260, 261, 262, END], added_tokens_decoder=added)) as llm:
        [out] = llm.chat([{"role": "user", "content": "<think>"}], SamplingParams(stop="."), use_tqdm=False)
        assert out["text"] == " <think>A.</think>\nB"


def test_special_tokens_can_be_kept(tmp_path):
    folder = scripted_model(tmp_path, [AB, START, CD, END])
    assert complete(folder)[0]["text"] == "abcd"
    assert complete(folder, skip_special_tokens=False)[0]["text"] == "ab<|start|>cd"


@pytest.mark.parametrize(
    ("listed", "script", "expected"),
    [([END, 7], [5, 7, 6], [5, 7]), (7, [5, END, 6], [5, END]), (None, [5, END, 6], [5, END])],
)
def test_any_end_of_text_id_stops(tmp_path, listed, script, expected):
    folder = scripted_model(tmp_path, script, eos_token_id=listed)
    whole, _ = complete(folder)
    assert (whole["token_ids"], whole["text"], whole["finish_reason"]) == (expected, "\x05", "stop")
    whole, _ = complete(folder, ignore_eos=True, max_tokens=6)
    assert (whole["token_ids"], whole["finish_reason"]) == (script * 2, "length")


def test_a_stop_string_holds_when_another_call_steps_past_it(tmp_path):
    with LLM(scripted_model(tmp_path, [AB, CD])) as llm:
        waiting = llm.stream("?", SamplingParams(stop="da", max_tokens=8))
        llm.generate("?", SamplingParams(max_tokens=16), use_tqdm=False)
        assert "".join(waiting) == "abc"
        assert (waiting.output["token_ids"], waiting.output["finish_reason"]) == ([AB, CD, AB], "stop")


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def piece_tokenizer(tmp_path_factory):
    return Tokenizer(write_piece_tokenizer(tmp_path_factory.mktemp("pieces")))


def detokenize(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@seeded
@given(tokens=st.lists(st.sampled_from([*EMOJI, 0xC3, 0xEF, 0xBF, 0xBD, 0xFF, 32, AB, START, PADDING])))
def test_any_bytes_decode_in_pieces_as_they_do_at_once(byte_tokenizer, tokens):
    assert detokenize(byte_tokenizer, [CD], tokens) == byte_tokenizer.decode(tokens, skip_special_tokens=True)


@seeded
@given(start=st.text("ab é😀", min_size=1), rest=st.text("ab \né😀"))
def test_a_completion_keeps_its_first_space(piece_tokenizer, start, rest):
    prompt = piece_tokenizer.encode(start)
    tokens = piece_tokenizer.encode(f"{start} {rest}")[len(prompt) :]
    assert detokenize(piece_tokenizer, prompt, tokens) == f" {rest}"


@seeded
@given(parts=st.lists(st.text("abc", max_size=3)), stops=st.lists(st.text("abc", min_size=1, max_size=4)))
def test_stop_strings_cut_the_first_text_that_holds_one(parts, stops):
    expected = "".join(parts)
    for text in itertools.accumulate(parts):
        if starts := [text.index(stop) for stop in stops if stop in text]:
            expected = text[: min(starts)]
            break
    scanner = StopStrings(stops)
    shown = "".join(scanner.add(part) for part in parts if not scanner.found)
    assert shown + scanner.flush() == expected


@pytest.mark.parametrize("unit", [[0xFF], [0xEF, 0xBF, 0xBD], [0xF0, 0x9F, 0x98]], ids=str)
def test_a_long_run_of_broken_bytes_is_not_held_back(tmp_path, unit):
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path))
    for count in range(100, 165):
        tokens = [*unit * count, *EMOJI]
        detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=True)
        pieces = list(map(detokenizer.add, tokens))
        assert "".join(pieces) == tokenizer.decode(tokens) and len(pieces[-1]) < 70
