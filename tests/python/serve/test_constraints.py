"""Shapes of answers, forced tool calls and budgets for reasoning."""

import contextlib
import json
import threading

import pytest
from serving import HELLO, TEMPLATE, chat_both_ways, saying, serving, wait_until
from text_models import END, with_tokenizer

from farspan import LLM, SamplingParams
from farspan._text.constraints.compiler import Compiler
from farspan.serve.dispatcher import Dispatcher

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETE: {"prompt": "Hello"}}
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "L"]}},
    "required": ["size"],
    "additionalProperties": False,
}
RECORDS = ['{"size": "S"}', '{"size": "L"}']
WORDS = ["yes", "no"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
SHAPES = [
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, RECORDS),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, RECORDS),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, RECORDS),
    ({"structured_outputs": {"choice": WORDS}}, WORDS),
    ({"json_schema": SCHEMA}, RECORDS),
    ({"format": SCHEMA}, RECORDS),
    ({"grammar": 'root ::= "yes" | "no"'}, WORDS),
    ({"guided_json": SCHEMA}, RECORDS),
    ({"guided_regex": "yes|no"}, WORDS),
    ({"guided_choice": WORDS}, WORDS),
    ({"guided_grammar": 'start: "yes" | "no"'}, WORDS),
]


def texts(server, path, **fields):
    response = server.fetch(path, PROMPTS[path] | {"max_tokens": 64} | fields)
    assert response.status == 200, response.text
    choices = json.loads(response.text)["choices"]
    return [choice["message"]["content"] if path == CHAT else choice["text"] for choice in choices]


def refusal(server, **fields):
    response = server.fetch(CHAT, PROMPTS[CHAT] | {"max_tokens": 8} | fields)
    assert response.status == 400, response.text
    return json.loads(response.text)["error"]


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize(("shape", "answers"), SHAPES, ids=lambda value: str(value)[:40])
def test_each_spelling_of_a_shape_holds_for_each_choice(server, path, shape, answers):
    assert set(texts(server, path, n=3, seed=0, **shape)) <= set(answers)


def test_any_json_is_an_object(server):
    [text] = texts(server, CHAT, response_format={"type": "json_object"}, logit_bias={ord("}"): 100})
    assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"regex": "[a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regx": "a"}}, "structured_outputs.regx"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}},
            "response_format.json_schema.schema",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}, "schema": SCHEMA}},
            "response_format",
        ),
        ({"json_schema": SCHEMA, "guided_regex": "a"}, "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "h"}}}, "tool_choice"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "colour"}}}]},
            "tools",
        ),
        ({"thinking_token_budget": 1, "reasoning": {"max_tokens": 2}}, "reasoning"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, fields, param):
    assert refusal(server, stream=True, **fields)["param"] == param


def test_constraints_that_leave_no_token_are_the_clients_fault(server):
    assert refusal(server, guided_regex="a", allowed_token_ids=[ord("b")])["code"] == "no_token_allowed"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", "fg"),
        ({"type": "function", "function": {"name": "g"}}, "g"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}, "f"),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_call_can_be_forced(server, choice, names):
    for seed in range(3):
        _, content, [(name, arguments)], reason = chat_both_ways(
            server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=seed, max_tokens=200
        )
        assert (content, reason) == ("", "tool_calls")
        assert name in names and json.dumps(arguments) in RECORDS


def test_a_strict_tool_corrects_the_models_arguments(tmp_path):
    call = ["<tool_call>", '\n{"name": "f", "arguments": {"size": "', 'XL"}}\n', "</tool_call>"]
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    options = {"parallel_tool_calls": False, "temperature": 0, "max_tokens": 64}
    with serving(saying(tmp_path, call)) as server:
        assert chat_both_ways(server, tools=TOOLS, **options)[2] == [("f", {"size": "XL"})]
        [(_, arguments)] = chat_both_ways(server, tools=[strict], **options)[2]
        assert json.dumps(arguments) in RECORDS


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 2},
        {"thinking_budget": 2},
        {"reasoning_budget": 2},
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"reasoning": {"max_tokens": 2}},
    ],
    ids=str,
)
def test_a_budget_ends_the_reasoning(tmp_path, budget):
    with serving(saying(tmp_path, ["A1", "A2", "A3", "</think>", "B1"])) as server:
        fields = {"enable_thinking": True} | budget
        assert chat_both_ways(server, extra_body=fields) == ("A1A2", "B1", [], "stop")


def test_hidden_reasoning_still_counts(tmp_path):
    with serving(saying(tmp_path, ["A1", "A2", "</think>", "B1"])) as server:
        for fields, shown in [({}, "A1A2"), ({"include_reasoning": False}, None)]:
            answer = server.client.chat.completions.create(
                model="m", messages=HELLO, extra_body={"enable_thinking": True} | fields
            )
            message = answer.choices[0].message
            assert (message.reasoning, message.reasoning_content, message.content) == (shown, shown, "B1")
            assert answer.usage.completion_tokens_details.reasoning_tokens == 2


def test_a_slow_grammar_delays_no_other_request(server, monkeypatch):
    compile_now, held, released = Compiler.compile, threading.Semaphore(0), threading.Event()

    def compile_slowly(self, grammar):
        if "slow" in grammar.definition:
            held.release()
            released.wait(120)
        return compile_now(self, grammar)

    monkeypatch.setattr(Compiler, "compile", compile_slowly)
    with contextlib.ExitStack() as stack:
        stack.callback(released.set)
        body = PROMPTS[COMPLETE] | {"guided_regex": "slow"}
        slow = [stack.enter_context(contextlib.closing(server.send(COMPLETE, body))) for _ in range(4)]
        assert all(held.acquire(timeout=60) for _ in slow)
        assert texts(server, CHAT, guided_regex="quick") == ["quick"]
        assert texts(server, COMPLETE, max_tokens=1)
        released.set()
        assert {json.load(one.getresponse())["choices"][0]["text"] for one in slow} == {"slow"}
    wait_until(lambda: server.metrics()["farspan_request_bytes"] == 0)


@pytest.mark.parametrize(
    "limit", [{"guided_regex": "[a-m]{70}[n-z]{70}"}, {"min_tokens": 140, "logit_bias": {END: 100}}], ids=str
)
def test_a_paused_choice_keeps_its_place_in_its_constraint(chat_model, limit, monkeypatch):
    def pause_once(self, request):
        submission = self.submissions[request]
        if submission.feed.call.choices[0].reply.generated_tokens == 100:
            self._pause(request)

    with serving(chat_model) as server:
        options = {"temperature": 0, "max_tokens": 200} | limit
        unpaused = texts(server, COMPLETE, **options)
        before = server.llm.stats()["prompt_tokens"]
        monkeypatch.setattr(Dispatcher, "end_turn_if_due", pause_once)
        assert texts(server, COMPLETE, **options) == unpaused
        assert server.llm.stats()["prompt_tokens"] >= 3 * before


def test_the_models_own_stop_strings_cut_no_shape(tiny_model, tmp_path):
    with_tokenizer(tiny_model, tmp_path, chat_template=TEMPLATE)
    (tmp_path / "generation_config.json").write_text('{"stop_strings": ["size"]}')
    with serving(tmp_path) as server:
        assert texts(server, CHAT, json_schema=SCHEMA)[0] in RECORDS
        assert texts(server, CHAT, json_schema=SCHEMA, stop="size") == ['{"']
        [(_, arguments)] = chat_both_ways(server, tools=TOOLS[:1], tool_choice=TOOLS[0], seed=0)[2]
        assert json.dumps(arguments) in RECORDS


def test_a_benchmark_may_ignore_eos_beside_tools_in_the_built_in_format(tiny_model, tmp_path):
    template = "{% for turn in messages %}{{ turn.role + turn.content }}{% endfor %}"
    with serving(with_tokenizer(tiny_model, tmp_path, chat_template=template)) as server:
        options = {"max_tokens": 5, "ignore_eos": True}
        assert server.fetch(CHAT, PROMPTS[CHAT] | {"tools": TOOLS} | options).status == 200
        assert refusal(server, tools=TOOLS, tool_choice="required", ignore_eos=True)["param"] == "ignore_eos"
    with LLM(tmp_path, threads=1) as llm:
        assert len(llm.chat(HELLO, SamplingParams(**options), False, tools=TOOLS)[0]["token_ids"]) == 5
