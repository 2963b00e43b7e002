"""/v1/messages, through Anthropic's SDK."""

import json
import re
from typing import Literal

import anthropic
import jiter
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from serving import LOOPBACK, held_at, saying, serving

from farspan.serve import answer
from farspan.serve.agents.cut_json import arguments_so_far
from farspan.serve.app import Guards
from farspan.serve.conversation import encode_prompt
from farspan.serve.fields import Fields
from farspan.serve.messages.request import translate
from farspan.serve.model import ServedModel

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
CALL = [
    "<tool_call>",
    '{"name": "weather", ',
    '"arguments": {"days": 2, "city": "Os',
    'lo"}}',
    "</tool_call>",
]
QUESTION = {"role": "user", "content": "Q"}
THINKING = {"type": "adaptive"}
PLAIN_TEMPLATE = "{% for one in messages %}<|start|>{{ one.role }}:{{ one.content }}<|end|>{% endfor %}"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """The prompt opens its reasoning, so it needs THINKING."""
    pieces = ["Let me", " look.", "</think>", "One", " moment.", *CALL]
    with serving(saying(tmp_path_factory.mktemp("caller"), pieces)) as server:
        yield server


def client_of(server, key="none"):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(**LOOPBACK),
    )


def events_of(text):
    frames = [frame.split("\n") for frame in text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def gist(message):
    blocks = [block.model_dump(exclude={"id", "parsed_output"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def both_ways(server, **options):
    """The message, which must be the same whole and as the SDK gathers it, and the stream's events."""
    body = {"model": "m", "messages": [QUESTION], "max_tokens": 200, "temperature": 0} | options
    whole = server.fetch("/v1/messages", body)
    assert whole.status == 200, whole.text
    message = Message.model_validate_json(whole.text)
    with (
        client_of(server) as client,
        client.messages.stream(model="m", messages=[], max_tokens=1, extra_body=body) as stream,
    ):
        assert gist(stream.get_final_message()) == gist(message)
    events = events_of(server.fetch("/v1/messages", body | {"stream": True}).text)
    kinds = " ".join(EVENT.validate_python(event).type for event in events if event["type"] != "ping")
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", kinds)
    return message, events


def prompt_of(server, **body):
    model = ServedModel(server.llm, ["m"])
    return server.llm.tokenizer.decode(encode_prompt(model, translate(model, Fields(body))[0]))


def test_text_is_that_of_a_chat_without_thinking(server):
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    chat = server.client.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=9, reasoning_effort="none"
    )
    message, _ = both_ways(server, system="Be brief.", max_tokens=9)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    with client_of(server) as client:
        counted = client.messages.count_tokens(model="m", system="Be brief.", messages=[QUESTION])
    assert counted.input_tokens == chat.usage.prompt_tokens


def test_thinking_text_and_a_call_are_blocks(caller):
    message, events = both_ways(caller, tools=[WEATHER], thinking=THINKING)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Let me look.", "One moment.", "tool_use")
    assert (call.name, call.input) == ("weather", {"days": 2, "city": "Oslo"})
    assert sum("partial_json" in event.get("delta", ()) for event in events) > 1


@pytest.mark.parametrize(
    ("display", "shown"), [("summarized", "Let me look."), ("omitted", ""), ("updates", "")]
)
def test_a_reply_that_is_sent_back_keeps_its_reasoning(caller, display, shown):
    message, _ = both_ways(caller, tools=[WEATHER], thinking=THINKING | {"display": display})
    assert message.content[0].thinking == shown
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "Rain"}
    history = [
        QUESTION,
        message.model_dump(include={"role", "content"}),
        {"role": "user", "content": [result]},
    ]
    assert prompt_of(caller, messages=history, thinking=THINKING) == (
        "<|start|>user:Q<|end|><|start|>assistant:<think>Let me look.</think>One moment."
        '<tool_call>{"name": "weather", "arguments": {"days": 2, "city": "Oslo"}}</tool_call><|end|>'
        "<|start|>tool:Rain<|end|><|start|>assistant:<think>\n"
    )


def test_a_cut_call_stays_a_call(caller):
    message, _ = both_ways(caller, tools=[WEATHER], thinking=THINKING, max_tokens=8)
    assert (message.content[-1].input, message.stop_reason) == ({"days": 2}, "max_tokens")


def test_cut_arguments_are_those_that_the_sdk_reads_from_a_stream():
    text = json.dumps({"a": [1, {"b": 'x"}\\', "c": []}, "d", None], "e:": {"f": -25, "g": True}, "h": ""})
    for end in range(1, len(text) + 1):
        assert arguments_so_far(text[:end]) == jiter.from_json(text[:end].encode(), partial_mode=True)
    assert arguments_so_far("") == {}
    assert arguments_so_far(f'{{"a": 1e999, "b": {"9" * 5000}}}') == {"a": "1e999", "b": "9" * 5000}


def test_a_stop_sequence_is_named(caller):
    message, _ = both_ways(caller, thinking=THINKING, stop_sequences=["never", " mom"])
    assert gist(message)[1:3] == ("stop_sequence", " mom") and message.content[-1].text == "One"


def test_the_budget_ends_the_thinking(caller):
    message, _ = both_ways(caller, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1})
    assert (message.content[0].thinking, message.content[1].text) == ("Let me", "One moment.")


def test_thinking_is_off_unless_it_is_asked_for(server):
    def thinks(**options):
        return prompt_of(server, messages=[QUESTION], **options).endswith("<think>\n")

    effort = {"output_config": {"effort": "high"}}
    assert thinks(thinking=THINKING) and thinks(**effort)
    assert thinks(chat_template_kwargs={"enable_thinking": True})
    assert not thinks() and not thinks(thinking={"type": "disabled"}, **effort)


@pytest.mark.parametrize("thinking", [THINKING, {"type": "enabled", "budget_tokens": 1024}])
def test_a_model_that_cannot_think_just_answers(tmp_path, thinking):
    with serving(saying(tmp_path, ["Hi"], template=PLAIN_TEMPLATE)) as server:
        message, _ = both_ways(server, thinking=thinking, output_config={"effort": "max"})
    assert (message.content[0].text, message.stop_reason) == ("Hi", "end_turn")


def test_a_prefill_is_continued(server):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert prompt_of(server, messages=messages).endswith("<|start|>assistant:It is")
    empty = [QUESTION, {"role": "assistant", "content": ""}]
    assert prompt_of(server, messages=empty) == prompt_of(server, messages=[QUESTION])


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    is_far: bool


def test_the_output_format_is_enforced(server):
    with client_of(server) as client:
        message = client.messages.parse(model="m", messages=[QUESTION], max_tokens=99, output_format=Trip)
    assert isinstance(message.parsed_output, Trip)


@pytest.mark.parametrize(
    "choice", [{"type": "any"}, {"type": "tool", "name": "weather"}, {"type": "tool", "name": "clock"}]
)
def test_tool_choice_forces_a_call(server, choice):
    tools = [WEATHER | {"strict": True}, CLOCK]
    message, _ = both_ways(server, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    [call] = message.content
    assert message.stop_reason == "tool_use" and choice.get("name") in (None, call.name)
    assert call.input in ([{}] if call.name == "clock" else [{"city": "Oslo"}, {"city": "Rome"}])


def test_tool_choice_none_makes_no_call(caller):
    message, _ = both_ways(caller, tools=[WEATHER], tool_choice={"type": "none"}, thinking=THINKING)
    assert [block.type for block in message.content] == ["thinking", "text"]


def test_blocks_become_turns(server):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    found = {"type": "search_result", "title": "U", "source": "S", "content": [{"type": "text", "text": "F"}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [found], "is_error": True}
    messages = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Q"},
        {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "clock", "input": {}}]},
        {"role": "user", "content": [{"type": "text", "text": "More"}, result]},
        {"role": "system", "content": "Here", "clear_at": "next_user_message"},
    ]
    assert prompt_of(server, messages=messages).split("<|end|><|start|>")[:-1] == [
        "<|start|>user:==> T <==\nD\n\nQ",
        'assistant:<tool_call>{"name": "clock", "arguments": {}}</tool_call>',
        "tool:The call failed. U\n\nS\n\nF",
        "user:More",
        "system:Here",
    ]


def test_tools_come_and_go_without_a_change_of_the_prefix(server):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    tools, later = (
        [WEATHER, CLOCK | {"defer_loading": True}],
        [QUESTION, {"role": "system", "content": changes}],
    )
    before, after = (prompt_of(server, messages=messages, tools=tools) for messages in ([QUESTION], later))
    assert after.startswith(before.rpartition("<|start|>")[0]) and "clock" not in before and "clock" in after
    forced = {"tools": tools, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    assert both_ways(server, **forced)[0].content[0].name == "weather"
    assert both_ways(server, messages=later, **forced)[0].content[0].name == "clock"


def test_no_tokens_fill_the_cache_and_usage_adds_up(caller):
    warming, _ = both_ways(caller, system="z" * 600, max_tokens=0)
    assert (warming.content, warming.usage.output_tokens, warming.stop_reason) == ([], 0, "max_tokens")
    message, events = both_ways(caller, system="z" * 600)
    for usage in (message.usage.model_dump(), events[0]["message"]["usage"], events[-2]["usage"]):
        assert usage["cache_read_input_tokens"] == 512
        assert usage["input_tokens"] == warming.usage.input_tokens - 512


def test_the_end_of_the_context_has_its_own_stop_reason(tmp_path):
    with serving(saying(tmp_path, ["Hi"]), max_model_len=128) as server:
        message, _ = both_ways(server, max_tokens=128000, ignore_eos=True)
    assert message.stop_reason == "model_context_window_exceeded"


def asking(block):
    return {"messages": [{"role": "user", "content": [block]}]}


def replying(block):
    return {"messages": [QUESTION, {"role": "assistant", "content": [block]}, QUESTION]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": "Q"}]}, "messages[0].role must"),
        (asking({"type": "image"}), "messages[0].content[0] is an image"),
        (asking({"type": "document", "source": {"type": "other"}}), "messages[0].content[0].source.type"),
        (asking({"type": "document", "citations": {"enabled": True}}), "messages[0].content[0].citations"),
        (asking({"type": "tool_reference", "tool_name": "bell"}), "messages[0].content[0].tool_name"),
        (replying({"type": "redacted_thinking", "data": "x"}), "messages[1].content[0] has the type"),
        (replying({"type": "thinking", "signature": "Eq4B"}), "messages[1].content[0]: Invalid `signature`"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0] has the type"),
        ({"tools": [CLOCK | {"name": "c" * 257}]}, "tools[0].name must"),
        ({"tools": [{"name": "clock"}]}, "tools[0].input_schema"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "bell"}}, "tool_choice must"),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences must"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": CITY}}}},
            "output_config.format",
        ),
        ({"thinking": THINKING, "chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs."),
        ({"mcp_servers": [{"name": "far"}]}, "mcp_servers is not"),
        ({"safeguards": [{"type": "dangerous_tool_use"}]}, "safeguards is not"),
        (
            {
                "messages": [QUESTION, {"role": "assistant", "content": "It is"}],
                "tools": [CLOCK],
                "tool_choice": {"type": "any"},
            },
            "tool_choice shapes",
        ),
    ],
)
def test_refusals_name_the_parameter(server, options, words):
    with client_of(server) as client, pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(model="m", messages=[QUESTION], max_tokens=1, stream=True, extra_body=options)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert refusal.value.body["error"]["message"].startswith(words)


def test_a_long_prompt_is_counted_and_refused_in_anthropics_words(caller):
    request = {"model": "m", "messages": [{"role": "user", "content": "x" * 50000}]}
    with client_of(caller) as client:
        count = client.messages.count_tokens(**request).input_tokens
        with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 4095 max"):
            client.messages.create(**request, max_tokens=1)


def test_the_key_and_the_model_are_checked(chat_model):
    with serving(chat_model, Guards(api_keys=["right"])) as server:
        for key, kind in [("wrong", "authentication_error"), ("right", "not_found_error")]:
            with client_of(server, key) as client, pytest.raises(anthropic.APIStatusError) as refusal:
                client.messages.count_tokens(model="other", messages=[QUESTION])
            assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


def test_a_failure_ends_the_stream(server):
    def fail(name, array, positions):
        raise RuntimeError("broken")

    with server.llm.hook("layers.0.x_input", fail), client_of(server) as client:
        stream = client.messages.create(model="m", messages=[QUESTION], max_tokens=1, stream=True)
        with pytest.raises(anthropic.APIStatusError, match="broken") as failure:
            list(stream)
    assert failure.value.body["error"]["type"] == "api_error"


def test_a_waiting_stream_gets_pings(caller, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    body = {"messages": [QUESTION], "stream": True, "return_progress": True}
    with held_at(caller.llm, 0):
        connection = caller.send("/v1/messages", body)
        response = connection.getresponse()
        first = response.readline()
    events = events_of((first + response.read()).decode())
    connection.close()
    assert events[0]["type"] == "ping" and events[-1]["type"] == "message_stop"
    reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert reports and all("time_left_ms" in report for report in reports)
