"""Needle prompts, and a trained model that answers them."""

import json

import pytest
from text_models import START, TEMPLATE, write_byte_tokenizer, write_piece_tokenizer
from transformers import AutoTokenizer

from farspan import LLM, SamplingParams, Tokenizer
from farspan.cli import main
from farspan.needle import generate_needle_prompt


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_byte_tokenizer(tmp_path))


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
@pytest.mark.parametrize("templated", [True, False])
def test_the_length_is_within_16_of_the_target(write, templated, tmp_path):
    tokenizer = Tokenizer(write(tmp_path, chat_template=TEMPLATE))
    for target in [*range(100, 400, 7), 20_000]:
        prompt, value = generate_needle_prompt(tokenizer, target, use_chat_template=templated)
        assert target - 16 <= len(tokenizer.encode(prompt)) <= target
        assert prompt.count(value) == prompt.count("The secret number is 7492.") == 1
        assert ("<|end|>" in prompt) == templated


@pytest.mark.parametrize("position", [0, 0.1, 0.5, 0.9, 1])
def test_the_needle_stands_where_it_is_asked_to(tokenizer, position):
    prompt, value = generate_needle_prompt(tokenizer, 10_000, position, "31{0}4")
    assert value == "31{0}4"
    assert prompt.index(value) / len(prompt) == pytest.approx(position, abs=0.015)


def test_it_asks_with_thinking_off(tokenizer):
    prompt, _ = generate_needle_prompt(tokenizer, 300)
    assert prompt.endswith("\n\nWhat is the secret number?<|end|>\n<|start|>assistant: <think></think>")


def test_there_is_one_start_token(tmp_path):
    tokenizer = Tokenizer(
        write_piece_tokenizer(tmp_path, chat_template="{{ bos_token + messages[0].content }}")
    )
    assert tokenizer.encode(generate_needle_prompt(tokenizer, 300)[0]).count(START) == 1


def test_a_transformers_tokenizer_gives_the_same_prompt(tokenizer, tmp_path):
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert generate_needle_prompt(theirs, 1000) == generate_needle_prompt(tokenizer, 1000)


def test_the_work_is_linear(tokenizer, monkeypatch):
    encode, texts = tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda text: texts.append(text) or encode(text))
    prompt, _ = generate_needle_prompt(tokenizer, 100_000)
    assert len(prompt) <= sum(map(len, texts)) < 2.1 * len(prompt)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_length": 10}, r"target_length must be at least \d+.*got 10"),
        ({"target_length": 2**40}, "target_length must be at most"),
        ({"needle_position": 50}, "needle_position must be from 0 to 1"),
        ({"needle_position": float("nan")}, "needle_position"),
        ({"needle_value": " "}, "needle_value"),
        ({"tokenizer": None}, "tokenizer"),
    ],
)
def test_bad_arguments(tokenizer, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate_needle_prompt(**{"tokenizer": tokenizer, "target_length": 500, **options})


@pytest.mark.slow
def test_a_trained_model_finds_the_number(real_model, capsys):
    assert main(["needle", str(real_model), "--length", "1000", "--value", "5183", "--json"]) == 0
    [trial] = json.loads(capsys.readouterr().out)["trials"]
    assert "5183" in trial["answer"]
    assert 984 <= trial["prompt_tokens"] <= 1000


@pytest.mark.slow
def test_a_trained_model_chats(real_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    prompt = AutoTokenizer.from_pretrained(real_model).apply_chat_template(messages, **options)["input_ids"]
    with LLM(real_model) as llm:
        assert llm.tokenizer.apply_chat_template(messages, **options) == prompt
        params = SamplingParams(temperature=0, max_tokens=16)
        [out] = llm.chat(messages, params, use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
        assert "Paris" in out["text"]
        assert "".join(llm.stream(prompt, params)) == out["text"]
