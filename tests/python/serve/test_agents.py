"""Conversations in the shapes that Codex CLI 0.173 and Claude Code 2.1 send, with our own words."""

import json
import uuid

import pytest
from serving import saying, serving

UNIT = 128  # Prefixes are reused in units of so many tokens.
RULES = "Work in small steps, and say what you changed. " * 12
OUTPUT = "notes.txt\n" * 30
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
REPLY = ["<think>", "The folder may hold the answer. " * 9, "</think>", "I will look."]
# It keeps the reasoning of every reply, and takes a system message only at the start, like Qwen3.5's.
TEMPLATE = """\
{%- for tool in tools or [] %}{{ '<|start|>tool ' + tool | tojson + '<|end|>' }}{% endfor %}
{%- for turn in messages %}
  {%- if turn.role == 'system' and not loop.first %}{{ raise_exception('system must be first') }}{% endif %}
  {{- '<|start|>' + turn.role + ':' }}
  {%- if turn.reasoning_content %}{{ '<think>' + turn.reasoning_content + '</think>' }}{% endif %}
  {{- turn.content }}
  {%- for call in turn.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
  {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant:' }}{% endif %}"""


@pytest.fixture
def server(tmp_path):
    with serving(saying(tmp_path, REPLY, template=TEMPLATE)) as server:
        yield server


def stream(server, path, body):
    response = server.fetch(path, body)
    assert response.status == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def assert_each_turn_is_cached(usages):
    """A usage is the tokens of a prompt, and the cached ones among them."""
    prompts, cached = zip(*usages, strict=True)
    assert list(cached) == [0, *(prompt // UNIT * UNIT for prompt in prompts[:-1])]


def said(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": content}


def function(name):
    return {
        "type": "function",
        "name": name,
        "description": "Does it.",
        "strict": False,
        "parameters": COMMAND,
    }


TEAM = {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [function("spawn")]}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/ "END"'},
}
OWN = {"type": "namespace", "name": "functions", "description": "", "tools": [function("shell"), PATCH]}


@pytest.mark.parametrize(
    ("first_items", "options"),
    [
        pytest.param(
            [],
            {
                "tools": [function("shell"), TEAM, {"type": "web_search", "external_web_access": False}],
                "parallel_tool_calls": True,
                "reasoning": {"summary": "auto"},
            },
            id="a model that it does not know",
        ),
        pytest.param(
            [{"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [OWN, TEAM]}],
            {
                "parallel_tool_calls": False,
                "reasoning": {"effort": "low", "context": "all_turns"},
                "text": {"verbosity": "low"},
            },
            id="its default model",
        ),
    ],
)
def test_codex_hits_the_prefix_cache(server, first_items, options):
    items = [*first_items, said("developer", RULES), said("developer", "No network.", "Read only.")]
    items += [said("user", "The folder is /project."), said("user", "What is here?")]
    usages = []
    for turn in range(3):
        body = {"model": "m", "stream": True, "input": items, "tool_choice": "auto", "store": False}
        body |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "thread"}
        body |= {"client_metadata": {"turn_id": str(uuid.uuid4())}}
        response = stream(server, "/v1/responses", body | options)[-1]["response"]
        usage = response["usage"]
        usages.append((usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]))
        assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
        call = {
            "type": "function_call",
            "call_id": f"call_{turn}",
            "name": "shell",
            "arguments": '{"cmd":"ls"}',
        }
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": OUTPUT}
        items += [*response["output"], call, result]
        if turn == 1:
            items += [said("developer", "You may now write."), said("user", "And now?")]
    assert_each_turn_is_cached(usages)


def gathered(events):
    """The blocks of a streamed reply."""
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in events:
        if event["type"] == "content_block_delta":
            [(key, text)] = [item for item in event["delta"].items() if item[0] != "type"]
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + text
    return blocks


def test_claude_code_hits_the_prefix_cache(server):
    mark = {"cache_control": {"type": "ephemeral"}}
    tools = [
        {"name": "shell", "description": "Runs a command.", "input_schema": COMMAND},
        {"name": "placeholder", "input_schema": {"type": "object"}, "defer_loading": True},
    ]
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": text} for text in ("A note.", "What is here?")],
        },
        {"role": "system", "content": "The folder is /project.", "output_config": {"effort": "medium"}},
    ]
    usages = []
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cc_version=2.1.358.{turn}; cc_entrypoint=sdk-cli;"
        body = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 128000, "stream": True}
        body |= {
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": RULES, **mark}],
            "metadata": {"user_id": json.dumps({"session_id": str(uuid.uuid4())})},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "medium"},
        }
        events = stream(server, "/v1/messages?beta=true", body)
        usage, blocks = events[-2]["usage"], gathered(events)
        cached = usage["cache_read_input_tokens"]
        usages.append((usage["input_tokens"] + cached, cached))
        assert [block["type"] for block in blocks] == ["thinking", "text"]
        blocks.append({"type": "tool_use", "id": f"toolu_{turn}", "name": "shell", "input": {"cmd": "ls"}})
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": OUTPUT, **mark}
        if turn == 1:  # A search has found a tool, which joins the list.
            tools.insert(0, {"name": "fetch", "input_schema": COMMAND, "defer_loading": True})
            result["content"] = [{"type": "tool_reference", "tool_name": "fetch"}]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    assert_each_turn_is_cached(usages)
