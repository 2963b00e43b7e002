"""Requests of the shapes that guidellm, Open WebUI and lm-evaluation-harness send."""

import json

import pytest
from checkpoints import random_tokens
from serving import HELLO

from farspan import SamplingParams

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The next high tide",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
ROUND = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [CALL | {"index": 0}]},
    {"role": "tool", "tool_call_id": "1", "content": "Noon"},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


def post(server, path, body):
    response = server.fetch(path, {"model": "m"} | body)
    assert response.status == 200, response.text
    if not body.get("stream"):
        return json.loads(response.text)
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event[6:]) for event in events if event.startswith("data: ")]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETE, {"prompt": "Hello", "max_tokens": 30}),
        (CHAT, {"messages": PARTS, "max_completion_tokens": 30}),
        (CHAT, {"messages": ROUND, "max_completion_tokens": 30, "tools": [TOOL], "tool_choice": "none"}),
    ],
)
def test_guidellm_gets_exactly_the_tokens_that_it_asks_for(server, path, body):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = post(server, path, body | {"stream": True, "stream_options": usage, "ignore_eos": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 30


@pytest.mark.parametrize(
    "body",
    [
        {"messages": HELLO, "user": {"name": "Ada", "id": "7", "role": "admin"}},
        {"messages": HELLO, "min_p": 0.05, "logit_bias": {"97": -5}, "stop": ["\n\n"], "seed": 1},
        {"messages": HELLO, "reasoning_effort": "medium", "response_format": {"type": "json_object"}},
        {"messages": ROUND, "tools": [TOOL]},
        {
            "messages": [*HELLO, {"role": "assistant", "content": "Good"}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ],
    ids=["user", "sampling", "shape", "tools", "continued"],
)
def test_open_webui_gets_its_turn_with_usage_and_speeds(server, body):
    streamed = {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
    *_, end, totals = post(server, CHAT, body | streamed)
    assert end["choices"][0]["finish_reason"]
    assert totals["timings"]["predicted_n"] == totals["usage"]["completion_tokens"] > 0


def test_the_harness_scores_a_batch_as_the_library_does(server):
    prompts = [random_tokens(20), random_tokens(150)]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    outs = server.llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    for prompt, choice, out in zip(prompts, post(server, COMPLETE, body)["choices"], outs, strict=True):
        scores, tops = (choice["logprobs"][name][1:-1] for name in ("token_logprobs", "top_logprobs"))
        rows = out["prompt_logprobs"][1:]
        assert scores == [row[token] for token, row in zip(prompt[1:], rows, strict=True)]
        assert [max(top.values()) for top in tops] == [max(row.values()) for row in rows]
