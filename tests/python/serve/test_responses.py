"""/v1/responses, through OpenAI's SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from serving import held_at, saying, serving

from farspan.serve import answer
from farspan.serve.conversation import encode_prompt
from farspan.serve.fields import Fields
from farspan.serve.model import ServedModel
from farspan.serve.responses.request import translate

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
CALL = ["<tool_call>", '{"name": "weather", ', '"arguments": {"city": "Os', 'lo"}}', "</tool_call>"]
THOUGHT = ["<think>", "Let me", " look.", "</think>"]
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with serving(saying(tmp_path_factory.mktemp("caller"), [*THOUGHT, "One", " moment.", *CALL])) as server:
        yield server


def events_of(text):
    frames = [frame.split("\n") for frame in text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def text_of(item):
    parts = item.get("content") or item.get("summary")
    return parts[0]["text"] if parts else item.get("input", item.get("arguments"))


def both_ways(server, **options):
    """The response, which must be the same whole and streamed, and the stream's events."""
    body = {"model": "m", "input": "Hello", "temperature": 0} | options
    whole = json.loads(server.fetch("/v1/responses", body).text)
    assert not whole["error"]
    response = Response.model_validate(whole)
    events = events_of(server.fetch("/v1/responses", body | {"stream": True}).text)
    assert [events[0]["type"], events[-1]["type"]] == ["response.created", f"response.{response.status}"]
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[0]["item"]["status"]) == ("response.output_item.added", "in_progress")
        assert (own[-1]["type"], own[-1]["item"]) == ("response.output_item.done", item)
        assert all(event["item_id"] == item["id"] for event in own[1:-1])
        if item["type"] != "tool_search_call":
            assert "".join(event.get("delta", "") for event in own) == text_of(item)
    return response, events


def prompt_of(server, **body):
    request, _ = translate(Fields(body))
    return server.llm.tokenizer.decode(encode_prompt(ServedModel(server.llm, ["m"]), request))


def test_text_is_that_of_a_chat(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = server.client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=9)
    response, _ = both_ways(server, instructions="Be brief.", max_output_tokens=9, metadata={"a": "b"})
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    counted = server.client.responses.input_tokens.count(model="m", instructions="Be brief.", input="Hello")
    assert counted.input_tokens == chat.usage.prompt_tokens


def test_reasoning_text_and_a_call_are_items(caller):
    response, events = both_ways(caller, tools=[WEATHER])
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Let me look.", "One moment.")
    assert (call.name, call.arguments, response.status) == ("weather", '{"city": "Oslo"}', "completed")
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 1
    assert 0 < response.usage.output_tokens_details.reasoning_tokens <= len(THOUGHT)


def test_the_sdk_gathers_a_stream_and_sends_it_back(caller):
    with caller.client.responses.stream(model="m", input=[QUESTION], tools=[WEATHER]) as stream:
        output = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Rain"}
    assert prompt_of(caller, input=[QUESTION, *(item.model_dump() for item in output), result]) == (
        "<|start|>user:Q<|end|><|start|>assistant:<think>Let me look.</think>One moment."
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|end|>'
        "<|start|>tool:Rain<|end|><|start|>assistant:"
    )
    assert caller.client.responses.create(model="m", input=[QUESTION, *output, result]).output_text


def test_a_cut_call_stays_a_call(caller):
    response, _ = both_ways(caller, tools=[WEATHER], max_output_tokens=9)
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    assert (response.output[-1].arguments, response.status) == ('{"city": "Os', "incomplete")


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_comes_back_in_any_field(caller, kept):
    response, _ = both_ways(caller, reasoning={"summary": "auto"})
    item = {"type": "reasoning", kept: response.output[0].model_dump()[kept]}
    history = [QUESTION, item, {"role": "assistant", "content": "A"}, {"role": "developer", "content": "Go"}]
    assert "<think>Let me look.</think>A" in prompt_of(caller, input=history)


def test_reasoning_of_earlier_turns_can_be_left_out():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    body = {"input": [QUESTION, thought, QUESTION, thought], "reasoning": {"context": "current_turn"}}
    messages = translate(Fields(body))[0].messages
    assert [message.get("reasoning_content") for message in messages] == [None, None, None, "Hm"]


def test_effort_switches_thinking(server):
    assert prompt_of(server, input="Q", reasoning={"effort": "high"}).endswith("<think>\n")
    assert prompt_of(server, input="Q", reasoning={"effort": "none"}).endswith("</think>\n\n")


def test_template_variables_reach_the_template(server):
    prompt = prompt_of(server, input="Q", chat_template_kwargs={"enable_thinking": True})
    assert prompt.endswith("<think>\n")


def test_another_agent_speaks_as_the_user(server):
    content = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Q"},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    assert prompt_of(server, input=[item]) == prompt_of(server, input="Task:\n\nQ")


def test_a_stop_string_ends_the_text(caller):
    response, _ = both_ways(caller, stop=[" mom"])
    assert (response.output_text, response.status) == ("One", "completed")


def test_logprobs_spell_the_text(caller):
    response, events = both_ways(caller, tools=[WEATHER], top_logprobs=2)
    logprobs = response.output[1].content[0].logprobs
    assert [(one.token, len(one.top_logprobs)) for one in logprobs] == [("One", 2), (" moment.", 2)]
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [one["token"] for event in deltas for one in event["logprobs"]] == ["One", " moment."]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    is_far: bool


def test_text_format_is_enforced(server):
    assert isinstance(
        server.client.responses.parse(model="m", input="Q", text_format=Trip).output_parsed, Trip
    )
    response, _ = both_ways(server, text={"format": {"type": "json_object"}}, max_output_tokens=4)
    assert response.output_text.startswith("{")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ["weather", "clock"]),
        ({"type": "function", "name": "weather"}, ["weather"]),
        ({"type": "function", "name": "clock"}, ["clock"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}, ["weather"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}, ["clock"]),
    ],
)
def test_tool_choice_forces_a_call_and_keeps_the_prompt(server, choice, names):
    tools = [WEATHER | {"strict": True}, CLOCK]
    [call] = both_ways(server, tools=tools, tool_choice=choice, parallel_tool_calls=False)[0].output
    assert call.name in names
    assert json.loads(call.arguments) in (
        [{}] if call.name == "clock" else [{"city": "Oslo"}, {"city": "Rome"}]
    )
    given = {"input": "Q", "tools": tools}
    assert prompt_of(server, **given, tool_choice=choice) == prompt_of(server, **given)


def test_tools_that_are_not_allowed_are_not_offered(server):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}
    narrowed = prompt_of(server, input="Q", tools=[WEATHER, CLOCK], tool_choice=choice)
    assert narrowed == prompt_of(server, input="Q", tools=[CLOCK])


def test_tool_choice_none_makes_no_call(caller):
    response, _ = both_ways(caller, tools=[WEATHER], tool_choice="none", max_output_tokens=20)
    assert {item.type for item in response.output} == {"reasoning", "message"}


def test_a_custom_tool_gets_plain_text_that_fits_its_pattern(server):
    shape = {"type": "grammar", "syntax": "regex", "definition": r'a"\\\n(é|ü)'}
    tools = [{"type": "custom", "name": "note", "format": shape}]
    [call] = both_ways(server, tools=tools, tool_choice={"type": "custom", "name": "note"})[0].output
    assert (call.type, call.name) == ("custom_tool_call", "note") and call.input in ('a"\\\né', 'a"\\\nü')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Kept"}
    written = json.dumps({"input": call.input}, ensure_ascii=False)
    assert written in prompt_of(server, input=[QUESTION, call.model_dump(), result], tools=tools)


def test_a_call_names_its_namespace(server):
    tools = [{"type": "namespace", "name": "sky", "description": "Looks up.", "tools": [CLOCK]}]
    [call] = both_ways(server, tools=tools, tool_choice="required", parallel_tool_calls=False)[0].output
    assert (call.namespace, call.name) == ("sky", "clock")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    prompt = prompt_of(server, input=[QUESTION, call.model_dump(), result], tools=tools)
    assert prompt.count('"sky__clock"') == 2 and "Looks up." in prompt


def test_a_found_tool_is_defined_in_the_result_and_can_be_called(server):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    deferred = CLOCK | {"defer_loading": True}
    options = {"tools": [search, deferred], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = both_ways(server, input=[QUESTION], **options)[0].output
    assert call.type == "tool_search_call" and call.arguments["city"] in ("Oslo", "Rome")

    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    history = [QUESTION, call.model_dump(), found]
    before, after = (prompt_of(server, input=items, **options) for items in ([QUESTION], history))
    assert after.startswith(before) and "clock" not in before and "clock" in after
    options["tool_choice"] = {"type": "function", "name": "clock"}
    assert prompt_of(server, input=history, **options) == after
    assert both_ways(server, input=history, **options)[0].output[0].name == "clock"


def test_web_search_beside_other_tools_is_left_out(caller):
    response, _ = both_ways(caller, tools=[WEATHER, {"type": "web_search"}])
    assert [tool.type for tool in response.tools] == ["function"]


def test_the_model_is_told_of_an_image_in_a_result(server):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]}
    assert "an image, which you cannot see" in prompt_of(server, input=[QUESTION, call, result])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "pilot", "content": "Q"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [QUESTION, {"type": "web_search_call"}]}, "input[1].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAAAB"}]}, "input[0].encrypted_content"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [CLOCK, {"type": "code_interpreter"}]}, "tools[1].type"),
        ({"tools": [{"type": "tool_search"}]}, "tools[0].execution"),
        ({"tools": [CLOCK | {"async": True}]}, "tools[0].async"),
        ({"tools": [CLOCK, {"type": "custom", "name": "clock"}]}, "tools[1].name"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "bell"}}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": CITY}}}}, "text.format.schema"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
    ],
)
def test_refusals_name_the_parameter(server, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(model="m", input="Q", stream=True, extra_body=options)
    assert refusal.value.param == param


def test_a_long_prompt_has_the_code_that_codex_knows(caller):
    with pytest.raises(openai.BadRequestError) as refusal:
        caller.client.responses.create(model="m", input="x" * 5000, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_a_failure_ends_the_stream(server):
    def fail(name, array, positions):
        raise RuntimeError("broken")

    with server.llm.hook("layers.0.x_input", fail):
        *_, error, failed = events_of(server.fetch("/v1/responses", {"input": "Q", "stream": True}).text)
        with pytest.raises(openai.APIError, match="broken"):
            list(server.client.responses.create(model="m", input="Q", stream=True))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"]["code"] == "server_error"


def test_a_waiting_stream_gets_events(caller, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    with held_at(caller.llm, 0):
        stream = caller.client.responses.create(model="m", input="Q", stream=True)
        early = [next(stream) for _ in range(4)]
    assert [event.type for event in early[1:]] == ["response.in_progress"] * 3
    events = [*early, *stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_a_stream_reports_progress(caller):
    response, events = both_ways(caller, input="y" * 600, return_progress=True)
    reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert reports and {report["total"] for report in reports} == {response.usage.input_tokens}
    assert all(
        report.keys() == {"total", "cache", "processed", "time_ms", "time_left_ms"} for report in reports
    )


def test_timings_come_with_each_delta_and_at_the_end_if_asked_for(caller):
    response, events = both_ways(caller, tools=[WEATHER], timings_per_token=True)
    timed = [event for event in events if "timings" in event]
    assert timed == [*(event for event in events if "delta" in event), events[-1]]
    counts = [event["timings"]["predicted_n"] for event in timed]
    assert counts == sorted(counts) and counts[0] < counts[-1]
    assert counts[-1] == response.timings["predicted_n"] == response.usage.output_tokens
    assert not any("timings" in event for event in both_ways(caller)[1])
