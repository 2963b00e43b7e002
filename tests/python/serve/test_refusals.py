"""Bad requests, limits and the key."""

import json
import random

import openai
import pytest
from serving import HELLO, client_for, serving

from farspan.serve.app import Guards

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SOUND = {
    CHAT: {"model": "m", "messages": HELLO, "max_tokens": 1},
    COMPLETE: {"model": "m", "prompt": "a", "max_tokens": 1},
}
TOOL = {"type": "function", "function": {"name": "f"}}
FOR_BOTH = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": float("nan")},
    {"max_tokens": 0},
    {"max_tokens": 2**70},
    {"n": 129},
    {"seed": 1.5},
    {"stop": ["a", 1]},
    {"stop": "x" * 1025},
    {"logit_bias": {"1": 101}},
    {"logit_bias": {"320": 1}},
    {"logit_bias": {"one": 1}},
    {"logit_bias": [[1]]},
    {"allowed_token_ids": [320]},
    {"bad_words": [""]},
    {"min_tokens": 2},
    {"thinking_token_budget": -2},
    {"prompt_logprobs": 101},
    {"truncate_prompt_tokens": 0},
    {"truncation_side": "middle"},
    {"cache_salt": 1},
    {"response_format": {"type": "sound"}},
    {"grammar": "root ::= (a"},
    {"json_schema": {"type": "colour"}},
    {"guided_regex": "[a"},
    {"regex": "[a"},
    {"best_of": 2},
    {"temprature": 0},
]
BAD = [
    *((path, change) for path in SOUND for change in FOR_BOTH),
    *(
        (CHAT, {"messages": messages})
        for messages in (None, [], "Hi", [{"role": "usr", "content": "a"}], [{"role": "user"}])
    ),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}),
    (CHAT, {"tool_choice": "required"}),
    (CHAT, {"tools": [{"type": "web_search"}]}),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"reasoning_effort": "keen"}),
    *(
        (CHAT, {"chat_template_kwargs": {name: "{{ 1 }}"}})
        for name in ("chat_template", "tokenize", "self", "messages")
    ),
    *((COMPLETE, {"prompt": prompt}) for prompt in (None, [], 5, [1, "a"], [-1], ["a"] * 2049, "a" * 10**6)),
    (COMPLETE, {"suffix": "end"}),
    (COMPLETE, {"logprobs": 101}),
]


def error_of(response, status=400):
    assert (response.status, response.getheader("content-type")) == (status, "application/json"), (
        response.text
    )
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(("path", "change"), BAD, ids=lambda value: ascii(value)[:50])
def test_a_bad_parameter_is_named_before_any_stream(server, path, change):
    [name] = change
    for stream in (False, True):
        error = error_of(server.fetch(path, SOUND[path] | change | {"stream": stream}))
        assert (error["param"], error["type"]) == (name, "invalid_request_error") and name in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_engine_refuses_starts_none_of_the_prompts(server, stream):
    for prompt, words in [
        ([1] * 4097, "This model's maximum context length is 4096 tokens. However, the prompt has 4097"),
        ([320], "0 to 319"),
        ("", "empty"),
    ]:
        error = error_of(
            server.fetch(COMPLETE, {"prompt": [[1], prompt], "max_tokens": 4000, "stream": stream})
        )
        assert words in error["message"]
        assert (error["code"] == "context_length_exceeded") == (len(prompt) > 1)
        assert server.llm.stats()["waiting"] == 0


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"\xff{}", b"[" * 100_000, b'{"n": ' + b"1" * 5000 + b"}"], ids=range(6)
)
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in error_of(server.fetch(CHAT, body))["message"]


def test_values_that_ask_for_nothing_are_accepted(server):
    idle = {
        "logit_bias": {},
        "store": False,
        "user": "u",
        "stop": [],
        "tools": [],
        "tool_choice": None,
        "audio": None,
    }
    idle |= {
        "response_format": {"type": "text"},
        "stream_options": {"include_usage": True},
        "logprobs": False,
    }
    assert (
        server.fetch(CHAT, b"\xef\xbb\xbf" + json.dumps(SOUND[CHAT] | idle, indent=1).encode()).status == 200
    )


@pytest.mark.slow
def test_no_value_in_any_place_is_a_fault_of_the_server(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *HELLO,
        {"role": "assistant", "reasoning": "a", "tool_calls": [call]},
        {"role": "tool", "content": "a"},
    ]
    common = {
        "n": 1,
        "seed": 1,
        "stop": ["a"],
        "stop_token_ids": [1],
        "stream": False,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["a"]}}},
        "logit_bias": [["a", 1], [7, False]],
        "allowed_token_ids": [34],
        "bad_words": ["b"],
        "truncate_prompt_tokens": 9,
        "prompt_logprobs": 1,
        "cache_salt": "a",
    }
    bodies = {
        CHAT: {
            "messages": messages,
            "tools": [TOOL],
            "chat_template_kwargs": {"enable_thinking": True},
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}},
            "reasoning": {"max_tokens": 4},
            "echo": True,
        },
        COMPLETE: {"prompt": [[1], "a"], "echo": True, "logprobs": 1, "top_k": 1},
    }
    odd = [None, True, -1, 2, 1e400, "", "\ud800", "\0", [], [None], [[]], {}, {"a": {}}]
    generator = random.Random(0)
    for _ in range(600):
        path = generator.choice([CHAT, CHAT, COMPLETE])
        holder = body = json.loads(json.dumps(common | bodies[path]))
        while True:
            key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or generator.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = generator.choice(odd)
        assert server.fetch(path, body | {"max_tokens": 1}).status in (200, 400), body


def test_a_small_body_cannot_ask_for_gigabytes(server):
    assert (
        "at most 16 prompts"
        in error_of(server.fetch(COMPLETE, {"prompt": [[1]] * 2048, "n": 128}))["message"]
    )
    scores = {"prompt": [1] * 4000, "echo": True, "logprobs": 100, "n": 128}
    assert error_of(server.fetch(COMPLETE, scores))["param"] == "logprobs"


def test_models_and_routes(server):
    [card] = server.client.models.list()
    assert card == server.client.models.retrieve("m") and card.max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="ask for 'm'"):
        server.client.completions.create(model="other", prompt="a")
    assert "/v1/embeddings" in error_of(server.fetch("/v1/embeddings", {}), 404)["message"]
    error_of(server.fetch(CHAT), 405)


def test_a_refusal_is_logged_in_one_line_without_the_prompt(server, caplog):
    for path, body in [
        (CHAT, {"messages": [{"role": "user", "content": ["secret"]}]}),
        (COMPLETE, {"prompt": "secret " * 5000}),
        (COMPLETE, {"prompt": "secret", "a\nb\u2028": 1}),
        ("/v1/a%0Ab?secret", {}),
    ]:
        server.fetch(path, body)
    assert caplog.messages == [
        "POST '/v1/chat/completions': 400, param 'messages'",
        "POST '/v1/completions': 400, param 'prompt', code context_length_exceeded",
        r"POST '/v1/completions': 400, param 'a\nb\u2028', code unsupported_parameter",
        r"POST '/v1/a\nb': 404",
    ]


def test_a_value_cannot_fake_the_cause_of_its_refusal(server):
    assert error_of(server.fetch(CHAT, SOUND[CHAT] | {"top_p": "max_model_len"}))["code"] is None


def test_the_key_the_size_of_a_body_and_origins(chat_model):
    with serving(
        chat_model, Guards(api_keys=["secret"], max_body=1000, allowed_origins=["http://ui.test"])
    ) as server:
        for given in (
            {},
            {"Authorization": "Bearer secre"},
            {"Authorization": "secret"},
            {"Authorization": "Bearer é"},
        ):
            for path, body in [("/v1/models", None), *SOUND.items()]:
                assert error_of(server.fetch(path, body, given), 401)["code"] == "invalid_api_key"
        assert server.fetch("/health").status == 200
        with client_for(f"http://127.0.0.1:{server.port}", "secret") as client:
            assert client.completions.create(**SOUND[COMPLETE]).usage.completion_tokens == 1

        key = {"Authorization": "bearer secret"}
        body = json.dumps(SOUND[COMPLETE]).ljust(1000).encode()
        assert server.fetch(COMPLETE, body, key).status == 200
        for too_large in (body + b" ", iter([body, b" "]), body * 5000):
            assert "1000 bytes" in error_of(server.fetch(COMPLETE, too_large, key), 413)["message"]
        for origin, allowed in (("http://ui.test", "http://ui.test"), ("http://other.test", None)):
            assert (
                server.fetch("/health", None, {"Origin": origin}).getheader("access-control-allow-origin")
                == allowed
            )
