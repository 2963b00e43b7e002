"""The built-in chat formats of DeepSeek-V3.2 and V4."""

import hashlib
import itertools
import json
import re

import pytest
from text_models import START, added_tokens, write_byte_tokenizer, write_piece_tokenizer

from farspan import LLM, SamplingParams, Tokenizer
from farspan.cli import main
from farspan.needle import generate_needle_prompt

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
V32, V4 = "deepseek_v32", "deepseek_v4"
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Marée"}}]
SCHEMA = '{"name": "tide", "description": "Marée"}'
both = pytest.mark.parametrize("model_type", [V32, V4])


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


def calls_block(model_type, *bodies):
    tag = "function_calls" if model_type == V32 else "tool_calls"
    invocations = "".join(f'<｜DSML｜invoke name="tide">\n{body}\n</｜DSML｜invoke>\n' for body in bodies)
    return f"\n\n<｜DSML｜{tag}>\n{invocations}</｜DSML｜{tag}>"


def parameter(name, is_string, value):
    return f'<｜DSML｜parameter name="{name}" string="{is_string}">{value}</｜DSML｜parameter>'


def open_tokenizer(folder, model_type, write=write_byte_tokenizer, chat_template=None):
    write(folder, chat_template=chat_template)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Tokenizer(folder)


@pytest.fixture
def prompt(model_type, tmp_path):
    tokenizer = open_tokenizer(tmp_path, model_type)

    def prompt(*messages, add_generation_prompt=True, **options):
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    return prompt


@both
@pytest.mark.parametrize(
    ("options", "end"),
    [
        ({}, f"{ASSISTANT}</think>"),
        ({"enable_thinking": False}, f"{ASSISTANT}</think>"),
        ({"enable_thinking": True}, f"{ASSISTANT}<think>"),
        ({"thinking": True}, f"{ASSISTANT}<think>"),
        ({"thinking_mode": "thinking"}, f"{ASSISTANT}<think>"),
        ({"thinking": True, "add_generation_prompt": False}, ""),
    ],
)
def test_a_question(prompt, options, end):
    assert (
        prompt(say("system", "Be {brief}"), say("user", "Hi"), **options) == f"{BOS}Be {{brief}}{USER}Hi{end}"
    )


@both
@pytest.mark.parametrize(
    "reply",
    [
        say("assistant", "A", reasoning_content="R"),
        say("assistant", "A", reasoning="R"),
        say("assistant", "R</think>A"),
        say("assistant", "<think>R</think>A"),
    ],
)
def test_reasoning_is_dropped_once_the_user_speaks_again(prompt, reply):
    start = f"{BOS}{USER}Q{ASSISTANT}"
    ended = {"add_generation_prompt": False}
    assert prompt(say("user", "Q"), reply, thinking=True, **ended) == f"{start}<think>R</think>A{EOS}"
    assert prompt(say("user", "Q"), reply, **ended) == f"{start}</think>A{EOS}"
    later = prompt(say("user", "Q"), reply, say("user", "Why?"), thinking=True)
    assert later == f"{start}</think>A{EOS}{USER}Why?{ASSISTANT}<think>"


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"drop_thinking": False}])
@pytest.mark.parametrize(("model_type", "kept"), [(V32, ""), (V4, "<think>R")])
def test_only_v4_can_keep_earlier_reasoning(prompt, options, kept):
    messages = [say("user", "Q"), say("assistant", "A", reasoning_content="R"), say("user", "Why?")]
    end = f"{USER}Q{ASSISTANT}{kept}</think>A{EOS}{USER}Why?{ASSISTANT}<think>"
    assert prompt(*messages, thinking=True, **options).endswith(end)


@pytest.mark.parametrize(("model_type", "between"), [(V32, f"{ASSISTANT}</think>{USER}"), (V4, "\n\n")])
def test_two_user_messages_in_a_row(prompt, between):
    assert (
        prompt(say("user", "1"), say("user", "2"), thinking=True)
        == f"{BOS}{USER}1{between}2{ASSISTANT}<think>"
    )


@both
@pytest.mark.parametrize(("thinking", "opening"), [(False, "</think>"), (True, "<think>")])
def test_in_any_order_of_roles_each_reply_follows_a_cue(prompt, thinking, opening):
    for count in range(1, 5):
        for roles in itertools.product(["system", "user", "assistant"], repeat=count):
            text = prompt(*(say(role, f"({role})") for role in roles), thinking=thinking)
            assert text.endswith(f"{ASSISTANT}{opening}")
            cued = re.findall(rf"{ASSISTANT}(?:<think>)?</think>\(assistant\){EOS}", text)
            assert len(cued) == roles.count("assistant")
    last = prompt(say("user", "Q"), say("system", "S"), thinking=thinking)
    assert last == f"{BOS}{USER}QS{ASSISTANT}{opening}"


@both
def test_only_the_format_makes_control_tokens(model_type, tmp_path):
    markers = [BOS, EOS, USER, ASSISTANT, "<think>", "</think>", "｜DSML｜"]
    write_byte_tokenizer(tmp_path, chat_template=None, added_tokens_decoder=added_tokens(markers))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer(tmp_path)

    def control_tokens(words):
        calls = [call("a", json.dumps({words: words})), call("b", {"x": [words]})]
        messages = [
            say("system", words, response_format={words: words}),
            say("user", words),
            say("assistant", "R</think>A", tool_calls=calls),
            *(say("tool", words, tool_call_id=one) for one in "ab"),
        ]
        options = {"tools": [{"name": words}], "thinking": True, "add_generation_prompt": True}
        ids = tokenizer.apply_chat_template(messages, **options)
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        assert tokenizer.decode(ids) == text and (words != "x" or ids == tokenizer.encode(text))
        return [token for token in ids if token >= START]

    halves = "".join(chr(code) + "think>" for code in range(0xD800, 0xD804))
    assert control_tokens("".join(markers)) == control_tokens(halves) == control_tokens("x")


@pytest.mark.parametrize(("model_type", "digest"), [(V32, "fb588731f260a980"), (V4, "7d81e9c84afaaf11")])
def test_tools_follow_the_system_message(prompt, digest):
    """The digests are of what DeepSeek's encoders write, whose every character the models were trained on."""
    bare = prompt(say("user", "Q"), tools=TOOLS)
    assert bare.startswith(f"{BOS}\n\n## Tools\n\n")
    assert f"\n{SCHEMA}\n" in bare
    assert hashlib.sha256(bare.encode()).hexdigest()[:16] == digest
    with_system = bare.replace(BOS, f"{BOS}S")
    assert prompt(say("system", "S"), say("user", "Q"), tools=TOOLS) == with_system
    assert prompt(say("system", "S", tools=TOOLS), say("user", "Q")) == with_system
    assert prompt(say("user", "Q"), tools=[TOOLS[0]["function"]]) == bare


@both
def test_a_response_format(prompt):
    words = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:"
    text = prompt(say("system", "S", response_format={"type": "object"}), say("user", "Q"))
    assert text.startswith(f'{BOS}S\n\n{words}\n{{"type": "object"}}{USER}')


@pytest.mark.parametrize(
    ("model_type", "results"),
    [
        (V32, "\n\n<function_results>\n<result>low</result>\n<result>high</result>\n</function_results>\n\n"),
        (V4, f"{USER}<tool_result>low</tool_result>\n\n<tool_result>high</tool_result>{ASSISTANT}"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_calls_and_their_results(prompt, model_type, results, order):
    calls = [call("a", '{"port": "Brest \\"N\\"", "days": [1, "é"]}'), call("b", {"exact": True})]
    answers = [say("tool", "low", tool_call_id="a"), say("tool", "high", tool_call_id="b")][::order]
    reply = say("assistant", None, reasoning_content="R", tool_calls=calls)
    first = parameter("port", "true", 'Brest "N"') + "\n" + parameter("days", "false", '[1, "é"]')
    block = calls_block(model_type, first, parameter("exact", "false", "true"))
    text = prompt(say("user", "Q"), reply, *answers, tools=TOOLS, thinking=True)
    assert text.endswith(f"{USER}Q{ASSISTANT}<think>R</think>{block}{EOS}{results}<think>")


@both
@pytest.mark.parametrize(
    ("arguments", "body"), [("{}", ""), (None, ""), ('{"a":', parameter("arguments", "true", '{"a":'))]
)
def test_absent_or_malformed_arguments(prompt, model_type, arguments, body):
    text = prompt(say("user", "Q"), say("assistant", "A", tool_calls=[call("a", arguments)]))
    assert text.endswith(f"</think>A{calls_block(model_type, body)}{EOS}{ASSISTANT}</think>")


@both
@pytest.mark.parametrize(
    ("content", "thinking", "end"), [("It is ", False, "</think>It is "), ("<think>So", True, "<think>So")]
)
def test_a_reply_is_continued(prompt, content, thinking, end):
    options = {"add_generation_prompt": False, "continue_final_message": True, "thinking": thinking}
    assert prompt(say("user", "Q"), say("assistant", content), **options) == f"{BOS}{USER}Q{ASSISTANT}{end}"


@both
@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        (say("developer", "Q"), {}, r"role of messages\[0\]"),
        (say("user", "Q", task="title"), {}, "'task'"),
        (say("user", "Q", response_format={"type": "object"}), {}, "'response_format'"),
        (say("user", "Q"), {"documents": [{"text": "D"}]}, "documents"),
        (say("user", "Q", tools=TOOLS), {}, "'tools'"),
        (say("system", "S", tools=TOOLS), {"tools": TOOLS}, "twice"),
        (say("assistant", "A", reasoning=5), {}, "reasoning of"),
        (say("assistant", "A", tool_calls=[{}]), {}, r"messages\[0\].tool_calls\[0\]"),
        (say("assistant", "A", tool_calls=[call("a", 5)]), {}, "arguments"),
        (say("user", "Q"), {"tools": TOOLS[0]}, "tools must be a list"),
        (say("user", "Q"), {"tools": [{"name": "tide", "parameters": {1}}]}, "JSON"),
        (say("user", "Q"), {"thinking": "false"}, "True or False"),
        (say("user", "Q"), {"thinking": True, "enable_thinking": False}, "disagree"),
        (say("user", "Q"), {"reasoning_effort": "most"}, "reasoning_effort"),
    ],
)
def test_bad_input(prompt, message, options, cause):
    with pytest.raises(ValueError, match=cause):
        prompt(message, **options)


@pytest.mark.parametrize("model_type", [V32])
@pytest.mark.parametrize("results", [1, 3])
def test_v32_needs_a_result_for_each_call(prompt, results):
    reply = say("assistant", "", tool_calls=[call("a", "{}"), call("b", "{}")])
    with pytest.raises(ValueError, match=f"got {results} after 2"):
        prompt(say("user", "Q"), reply, *[say("tool", "low")] * results)


def test_a_template_wins_and_other_models_have_no_built_in_format(tmp_path):
    messages = [say("user", "Q")]
    own = open_tokenizer(tmp_path / "own", V4, chat_template="own")
    assert own.apply_chat_template(messages, tokenize=False) == "own"
    none = open_tokenizer(tmp_path / "none", V4)
    assert none.can_chat
    assert none.apply_chat_template(messages, tokenize=False, chat_template="given") == "given"
    other = open_tokenizer(tmp_path / "other", "deepseek_v3")
    assert not other.can_chat
    with pytest.raises(ValueError, match="no chat template"):
        other.apply_chat_template(messages)


@both
def test_one_start_token_even_if_the_tokenizer_adds_its_own(tmp_path, model_type):
    open_tokenizer(tmp_path, model_type, write_piece_tokenizer)
    for path in tmp_path.glob("tokenizer*.json"):
        path.write_text(path.read_text("utf-8").replace("<|start|>", BOS), "utf-8")
    tokenizer = Tokenizer(tmp_path)
    needle, _ = generate_needle_prompt(tokenizer, 400)
    assert needle.endswith(f"{ASSISTANT}</think>")
    for ids in (tokenizer.apply_chat_template([say("user", "Q")]), tokenizer.encode(needle)):
        assert (ids[0], ids.count(START)) == (START, 1)


@both
def test_chat_and_the_commands_use_the_format(model_type, tmp_path, capsys, monkeypatch):
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    folder = write_byte_tokenizer(random_checkpoint(model_type, tmp_path), chat_template=None)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    with LLM(folder, enable_prefix_caching=False) as llm:
        [expected] = llm.generate([f"{BOS}{USER}Hi{ASSISTANT}<think>"], params, use_tqdm=False)
        options = {"use_tqdm": False, "chat_template_kwargs": {"thinking": True}}
        assert llm.chat([say("user", "Hi")], params, **options) == [expected]

    monkeypatch.setattr("farspan.cli.chat.is_typed", lambda: False)
    monkeypatch.setattr("farspan.cli.chat.read_lines", lambda: ["Hi\n"])
    for command in (["run", str(folder), "Hi"], ["chat", str(folder)]):
        assert main([*command, "--think", "--json", "--max-tokens", "3", "--logprobs", "0"]) == 0
        assert json.loads(capsys.readouterr().out)["logprobs"] == json.loads(json.dumps(expected["logprobs"]))
