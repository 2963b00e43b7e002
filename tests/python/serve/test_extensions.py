"""The parameters that vLLM and llama.cpp add to OpenAI's."""

import json

import pytest
from checkpoints import random_tokens
from serving import HELLO, chat_both_ways, serving
from text_models import AB, CD, END, scripted_model

from farspan import SamplingParams

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETE: {"prompt": "Hello"}}


def answer(server, path, **fields):
    response = server.fetch(path, PROMPTS[path] | {"max_tokens": 1} | fields)
    assert response.status == 200, response.text
    if not fields.get("stream"):
        return json.loads(response.text)
    return [json.loads(event[6:]) for event in response.text.split("\n\n") if event.startswith("data: {")]


def about_prompt(path, body):
    """A chat has one prompt, and a completion one for each choice."""
    return body if path == CHAT else body["choices"][0]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with serving(scripted_model(tmp_path_factory.mktemp("scripted"), [AB, CD, END])) as server:
        yield server


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize(
    ("fields", "tokens", "stop_reason"),
    [
        ({}, [AB, CD, END], None),
        ({"stop": "bc"}, [AB, CD], "bc"),
        ({"stop_token_ids": [CD]}, [AB, CD], CD),
        ({"min_tokens": 3}, [AB, CD, 0, AB, CD, END], None),
        ({"allowed_token_ids": [7]}, [7] * 6, None),
        ({"logit_bias": {"7": 1}, "bad_words": ["cd"], "max_tokens": 2}, [AB, 7], None),
    ],
    ids=str,
)
def test_limits_on_tokens(scripted, path, fields, tokens, stop_reason):
    options = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
    [choice] = answer(scripted, path, **options | fields)["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == (tokens, stop_reason)


def test_a_stop_string_can_be_kept(scripted):
    assert chat_both_ways(scripted, stop="bc", extra_body={"include_stop_str_in_output": True})[1] == "abc"


def test_echo_repeats_the_message_that_is_continued(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "So "}]
    assert chat_both_ways(scripted, begun, extra_body={"continue_final_message": True, "echo": True})[1] == (
        "So abcd"
    )


@pytest.mark.parametrize("path", PROMPTS)
def test_prompt_logprobs_are_the_engines(chat_model, path):
    with serving(chat_model, max_num_batched_tokens=8) as server:
        text = "river " * 5
        long = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
        body = answer(server, path, prompt_logprobs=2, return_token_ids=True, n=2, **long)
        ids, (first, *rows) = map(about_prompt(path, body).get, ("prompt_token_ids", "prompt_logprobs"))
        [out] = server.llm.generate([ids], SamplingParams(prompt_logprobs=2, max_tokens=1), use_tqdm=False)
    assert first is None
    for row, expected in zip(rows, out.prompt_logprobs[1:], strict=True):
        assert {int(token): (one["logprob"], one["rank"]) for token, one in row.items()} == {
            token: (one.logprob, one.rank) for token, one in expected.items()
        }


def test_echo_and_prompt_logprobs_each_get_their_own_number(server):
    [choice] = answer(server, COMPLETE, echo=True, logprobs=0, prompt_logprobs=3)["choices"]
    assert {len(row) for row in choice["logprobs"]["top_logprobs"][1:]} == {1}
    assert {len(row) for row in choice["prompt_logprobs"][1:]} <= {3, 4}


def test_with_token_ids_the_prompt_is_echoed_as_ids(scripted):
    options = {"prompt": "x", "echo": True, "logprobs": 0, "return_token_ids": True}
    [plain] = answer(scripted, COMPLETE, **options | {"echo": False}, temperature=0)["choices"]
    assert answer(scripted, COMPLETE, **options, temperature=0)["choices"] == [plain]
    assert len(plain["logprobs"]["tokens"]) == len(plain["token_ids"]) and plain["prompt_token_ids"] == [120]
    assert answer(scripted, COMPLETE, **options, max_tokens=0)["choices"][0]["text"] == "x"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_logprobs": 100, "n": 128}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"allowed_token_ids": [1] * 10_000, "n": 128}, "allowed_token_ids"),
        ({"prompt": [[1] * 4000] * 9, "n": 128, "return_token_ids": True}, "return_token_ids"),
        ({"prompt_token_ids": [1]}, "prompt_token_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_their_limits(server, fields, param):
    response = server.fetch(COMPLETE, {"prompt": [1] * 4000} | fields)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", PROMPTS)
def test_a_prompt_beyond_the_context_can_be_cut(server, path):
    text = "river " * 1000
    long = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    ids = json.loads(server.fetch("/tokenize", long).text)["tokens"]
    for fields, kept in [
        ({"truncate_prompt_tokens": 9}, ids[-9:]),
        ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, ids[:9]),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4090, "stop_token_ids": list(range(320))}, ids[-6:]),
    ]:
        body = answer(server, path, return_token_ids=True, **long, **fields)
        assert about_prompt(path, body)["prompt_token_ids"] == kept


def test_a_prompt_may_come_as_prompt_token_ids(server):
    body = answer(server, COMPLETE, prompt="", prompt_token_ids=[[5, 6], [7]], return_token_ids=True)
    assert [choice["prompt_token_ids"] for choice in body["choices"]] == [[5, 6], [7]]


@pytest.mark.parametrize("path", PROMPTS)
def test_each_chunk_can_have_usage_and_timings(scripted, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = answer(scripted, path, max_tokens=9, stream=True, stream_options=options, timings_per_token=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == [0] * (path == CHAT) + [1, 2, 3, 3]
    assert [chunk["timings"]["predicted_n"] for chunk in chunks[-4:]] == counts[-4:]


def test_a_stream_reports_its_prefill(chat_model):
    with serving(chat_model, max_num_batched_tokens=128) as server:
        for cached, steps in [(0, [0, 128, 256, 300]), (256, [256, 300])]:
            chunks = answer(server, COMPLETE, prompt=random_tokens(300), stream=True, return_progress=True)
            reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
            assert [(one["total"], one["cache"], one["processed"]) for one in reports] == [
                (300, cached, done) for done in steps
            ]
        _, last, *_ = answer(server, CHAT, stream=True, return_progress=True)
        assert last["prompt_progress"]["processed"] == last["prompt_progress"]["total"]
        assert not any("prompt_progress" in chunk for chunk in answer(server, CHAT, stream=True))
