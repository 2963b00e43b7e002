"""/v1/completions, through OpenAI's client."""

import numpy as np
import openai
import pytest
from serving import serving
from text_models import AB, CD, scripted_model, write_piece_tokenizer

from farspan import SamplingParams, Tokenizer
from farspan._text.token_texts import TokenTexts


@pytest.mark.parametrize("prompt", ["abc", [AB, 99], ["abc", "é"], [[AB, 99], [1]]])
def test_prompts_as_text_or_ids_alone_or_in_a_list(server, prompt):
    options = {"model": "m", "prompt": prompt, "n": 2, "seed": 5}
    by_seed = [
        server.llm.generate(prompt, SamplingParams(seed=seed, max_tokens=16), use_tqdm=False)
        for seed in (5, 6)
    ]
    outs = [out for pair in zip(*by_seed, strict=True) for out in pair]
    answer = server.client.completions.create(**options, extra_body={"return_token_ids": True})
    found = [(choice.text, choice.token_ids, choice.finish_reason) for choice in answer.choices]
    assert found == [(out["text"], out["token_ids"], out["finish_reason"]) for out in outs]
    assert answer.usage.prompt_tokens == sum(out["prompt_tokens"] for out in by_seed[0])

    texts = [""] * len(outs)
    for chunk in server.client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [out["text"] for out in outs]


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_scores_the_prompt_as_evaluation_harnesses_ask(server, max_tokens):
    prompt = "abé cd" + "x" * 260
    options = {
        "model": "m",
        "prompt": prompt,
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    ids = server.llm.tokenizer.encode(prompt)
    logits = server.llm.logits(ids)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))

    answer = server.client.completions.create(**options)
    [choice], table = answer.choices, answer.choices[0].logprobs
    assert choice.text.startswith(prompt) and choice.finish_reason == "length"
    assert (len(table.tokens), answer.usage.completion_tokens) == (len(ids) + max_tokens, max_tokens)
    assert table.tokens[:5] == ["ab", r"bytes:\xc3", r"bytes:\xa9", " ", "cd"]
    assert table.text_offset[:6] == [0, 2, 2, 3, 4, 6]
    assert table.token_logprobs[0] is table.top_logprobs[0] is None
    np.testing.assert_allclose(
        table.token_logprobs[1 : len(ids)], expected[range(len(logits)), ids[1:]], atol=1e-5
    )
    np.testing.assert_allclose(
        [max(top.values()) for top in table.top_logprobs[1 : len(ids)]], expected.max(1), atol=1e-5
    )

    parts = [chunk.choices[0] for chunk in server.client.completions.create(**options, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    assert [value for part in parts for value in part.logprobs.token_logprobs] == table.token_logprobs


def test_offsets_count_the_special_tokens_that_the_text_has(server):
    options = {"model": "m", "echo": True, "logprobs": 0, "max_tokens": 1}
    for prompt, offsets in [("<|start|>hi", [0, 9, 10, 11]), ([258, 104, 105], [0, 9, 10, 11])]:
        assert (
            server.client.completions.create(prompt=prompt, **options).choices[0].logprobs.text_offset
            == offsets
        )


def test_max_tokens_beyond_the_cache_means_as_many_as_fit(chat_model):
    with serving(chat_model, kv_memory="100KiB", kvcache_block_size=16) as server:
        answer = server.client.completions.create(
            model="m", prompt="a", max_tokens=32000, extra_body={"ignore_eos": True}
        )
        assert answer.usage.total_tokens == server.llm.info()["kv_capacity_tokens"] < 4096


def test_a_model_without_a_tokenizer_works_on_ids(tiny_model):
    with serving(tiny_model) as server:
        [out] = server.llm.generate([[1, 2]], SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
        [choice] = server.client.completions.create(
            model="m", prompt=[1, 2], temperature=0, logprobs=0
        ).choices
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in out["token_ids"]]
        assert "needs a tokenizer" in server.fetch("/v1/completions", {"prompt": "a"}).text


def test_a_completion_ends_with_the_context(tmp_path):
    with serving(scripted_model(tmp_path, [AB]), max_model_len=64) as server:
        answer = server.client.completions.create(model="m", prompt=[1] * 60)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("ab" * 4, "length")
        answer = server.client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a"}])
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (64, "length")


def test_a_token_keeps_the_space_that_a_text_would_lose(tmp_path):
    texts = TokenTexts(Tokenizer(write_piece_tokenizer(tmp_path)))
    assert [texts.text_of(token) for token in (AB, CD, 260, 261, 0xC3, 319)] == [
        " a",
        " b",
        " ",
        "a",
        r"bytes:\xc3",
        "",
    ]


def test_a_request_that_meets_a_nan_gets_a_500_and_others_go_on(server):
    def spoil(name, array, positions):
        array[positions == 20] = np.nan

    with server.llm.hook("layers.0.out", spoil):
        failed = server.fetch("/v1/completions", {"prompt": [1] * 30})
        assert failed.status == 500 and "not finite" in failed.text
        streamed = server.fetch("/v1/completions", {"prompt": [1] * 30, "stream": True})
        assert '"error"' in streamed.text and "not finite" in streamed.text
        assert server.fetch("/v1/completions", {"prompt": [1, 2], "max_tokens": 4}).status == 200
    assert server.fetch("/health").status == 200


def test_listed_tokens_are_reported_in_place_of_the_best(server):
    extra = {"logprob_token_ids": [9, 5], "allowed_token_ids": [42], "return_tokens_as_token_ids": True}
    options = {"model": "m", "max_tokens": 1, "extra_body": extra}
    names = {"token_id:42", "token_id:9", "token_id:5"}
    table = (
        server.client.completions.create(prompt=[1, 2], logprobs=1, echo=True, **options).choices[0].logprobs
    )
    assert set(table.top_logprobs[2]) == names and len(table.top_logprobs[1]) <= 2
    chat = server.client.chat.completions.create(
        messages=[{"role": "user", "content": "Hi"}], logprobs=True, **options
    )
    assert {entry.token for entry in chat.choices[0].logprobs.content[0].top_logprobs} == names
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        server.client.completions.create(prompt=[1, 2], **options)
