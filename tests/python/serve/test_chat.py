"""/v1/chat/completions, through OpenAI's client."""

import functools
import json

import openai
import pytest
from checkpoints import edit_json
from openai.lib.streaming.chat import ChatCompletionStreamState
from serving import HELLO, TEMPLATE, chat_both_ways, saying, serving
from text_models import AB, CD, END, PADDING, START, added_tokens, scripted_model, with_tokenizer

from farspan import SamplingParams
from farspan._text.chat import deepseek

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
QWEN_CALL = ["<tool_call>", '\n{"name": "f", ', '"arguments": {"x": "é"}}\n', "</tool_call>"]
DSML_CALL = [
    "\n\n<｜DSML｜TAG>\n<",
    "｜DSML｜",
    'invoke name="f">\n<｜DSML｜parameter name="x" string="true">é',
    "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜TAG>",
]


def expected(server, messages, variables=None, **params):
    [out] = server.llm.chat(
        messages, SamplingParams(**params), use_tqdm=False, chat_template_kwargs=variables
    )
    return out


def thinking(on):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}}


def test_each_choice_is_the_engines_answer_with_the_next_seed(server):
    options = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "max_tokens": 12}
    answer = server.client.chat.completions.create(model="m", messages=HELLO, n=3, seed=42, **options)
    outs = [expected(server, HELLO, seed=42 + index, **options) for index in range(3)]
    assert [(choice.index, choice.message.content) for choice in answer.choices] == [
        (i, out["text"]) for i, out in enumerate(outs)
    ]
    generated = sum(len(out["token_ids"]) for out in outs)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        outs[0]["prompt_tokens"],
        generated,
    )
    assert chat_both_ways(server, seed=42, **options)[1] == outs[0]["text"]


def test_parts_roles_and_template_variables_reach_the_prompt(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [{"role": "developer", "content": parts}, *HELLO]
    out = expected(
        server,
        [{"role": "system", "content": "a\nb"}, *HELLO],
        {"enable_thinking": False},
        seed=1,
        max_tokens=8,
    )
    assert chat_both_ways(server, sent, seed=1, max_completion_tokens=8, **thinking(False))[1] == out["text"]


def test_a_role_is_any_that_the_library_takes(tiny_model, tmp_path):
    template = (
        "{% for turn in messages %}{{ '>' if turn.role == 'observation' else turn.role }}"
        "{{ turn.content }}{% endfor %}"
    )
    with serving(with_tokenizer(tiny_model, tmp_path, chat_template=template)) as server:

        def tokenized(role):
            response = server.fetch("/tokenize", {"messages": [{"role": role, "content": "x"}]})
            return json.loads(response.text)

        assert server.llm.tokenizer.decode(tokenized("observation")["tokens"]) == ">x"
        assert server.llm.tokenizer.decode(tokenized("ipython")["tokens"]) == "ipythonx"
        for role in ("usr", 5, ["user"], None):
            assert tokenized(role)["error"]["param"] == "messages"


def test_usage_ends_a_stream_and_counts_cached_tokens(server):
    messages = [{"role": "user", "content": "river " * 60}]
    for cached in (0, 256):
        *chunks, last = server.client.chat.completions.create(
            model="m",
            messages=messages,
            n=2,
            max_tokens=2,
            seed=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], cached)
        assert last.usage.total_tokens == last.usage.prompt_tokens + 4
        assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_logprobs_have_the_bytes_of_each_token(server):
    options = {"seed": 3, "max_tokens": 20}
    answer = server.client.chat.completions.create(
        model="m", messages=HELLO, logprobs=True, top_logprobs=2, **options
    )
    out, entries = expected(server, HELLO, logprobs=2, **options), answer.choices[0].logprobs.content
    for entry, token, logprobs in zip(entries, out["token_ids"], out["logprobs"], strict=True):
        assert entry.logprob == logprobs[token]
        assert [top.logprob for top in entry.top_logprobs] == sorted(logprobs.values(), reverse=True)[:2]
        assert token > 255 or entry.bytes == [token]


@pytest.mark.parametrize(
    ("script", "options", "content", "finish_reason"),
    [
        ([AB, CD, END], {"stop": "bc"}, "a", "stop"),
        ([AB, CD, END], {"stop": ["cdX"]}, "abcd", "stop"),
        ([0xF0, 0x9F, 0x98, 0x80, PADDING, END], {}, "😀", "stop"),
        ([0xF0, 0x9F, 0x98, 0x80, END], {"max_tokens": 2}, "\ufffd", "length"),
        ([0xFF, END], {}, "\ufffd", "stop"),
        ([END], {}, "", "stop"),
    ],
)
def test_the_boundaries_of_a_stream(tmp_path, script, options, content, finish_reason):
    with serving(scripted_model(tmp_path, script)) as server:
        assert chat_both_ways(server, **options) == ("", content, [], finish_reason)


def test_the_prompt_says_whether_the_reply_begins_as_reasoning(tmp_path):
    with serving(saying(tmp_path, ["A1", "A2", "</think>", "B1"], special=["</think>"])) as server:
        assert chat_both_ways(server, **thinking(True)) == ("A1A2", "B1", [], "stop")
        assert chat_both_ways(server, max_tokens=2, **thinking(True)) == ("A1A2", "", [], "length")
        assert chat_both_ways(server, **thinking(False)) == ("", "A1A2</think>B1", [], "stop")
        assert chat_both_ways(server, [{"role": "user", "content": "What is <think>"}])[0] == ""
        begun = [*HELLO, {"role": "assistant", "content": "<think>So"}]
        assert chat_both_ways(server, begun, extra_body={"continue_final_message": True})[:2] == (
            "A1A2",
            "B1",
        )


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v32", "deepseek_v4"])
def test_a_round_of_tool_use(tmp_path, monkeypatch, model_type):
    tag = "function_calls" if model_type == "deepseek_v32" else "tool_calls"
    call = QWEN_CALL if model_type == "qwen3" else [piece.replace("TAG", tag) for piece in DSML_CALL]
    pieces, options = ["Hm", "</think>", *call], {"tools": TOOLS, **thinking(True)}
    folder = saying(tmp_path, pieces, special=["｜DSML｜", "<tool_call>"])
    if model_type != "qwen3":  # the scripted Llama gets that model's built-in format
        monkeypatch.setitem(deepseek.FORMATS, "llama", deepseek.FORMATS[model_type])
        with edit_json(folder / "tokenizer_config.json") as settings:
            del settings["chat_template"]
    with serving(folder) as server:
        for cut in range(3, len(pieces)):
            said = "".join(pieces[2:cut]).lstrip()
            _, content, calls, reason = chat_both_ways(server, max_tokens=cut, **options)
            expected = ("", ["f"]) if '"f"' in said else (said, [])  # With its name it becomes a call.
            assert (content, [name for name, _ in calls], reason) == (*expected, "length")
        assert chat_both_ways(server, max_tokens=len(pieces), **options)[3] == "length"
        assert chat_both_ways(server, tool_choice="none", temperature=0, max_tokens=9, **options)[2] == []

        message = (
            server.client.chat.completions.create(model="m", messages=HELLO, **options).choices[0].message
        )
        assert message.content is None
        history = [
            *HELLO,
            message.model_dump(),
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"},
        ]
        tokens = []
        with server.llm.hook("layers.0.x_input", lambda name, x, _: tokens.extend(x.argmax(1))):
            assert chat_both_ways(server, history, **options) == ("Hm", "", [("f", {"x": "é"})], "tool_calls")
        prompt = server.llm.tokenizer.decode(tokens)
        assert ('"arguments": {"x": "é"}' if model_type == "qwen3" else "".join(call)) in prompt.partition(
            "7"
        )[0]
        assert "<think>Hm</think>" in prompt


def test_arguments_stream_and_a_cut_call_keeps_those_so_far(tmp_path):
    call = ["<tool_call>", '\n{"name": "f", "arguments": {"x": "a', "b1", 'c"}}\n', "</tool_call>"]
    with serving(saying(tmp_path, call)) as server:
        assert chat_both_ways(server, tools=TOOLS, max_tokens=3) == ("", "", [("f", '{"x": "ab1')], "length")
        state, seen = ChatCompletionStreamState(), []
        for chunk in server.client.chat.completions.create(
            model="m", messages=HELLO, tools=TOOLS, stream=True
        ):
            seen += [
                one.arguments for one in state.handle_chunk(chunk) if one.type.endswith("arguments.delta")
            ]
        assert seen[:2] == ['{"x": "a', '{"x": "ab1'] and seen[-1] == '{"x": "ab1c"}'


def test_parallel_calls_can_be_turned_off(tmp_path):
    calls = [f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in "fg"]
    with serving(saying(tmp_path, calls)) as server:
        assert chat_both_ways(server, tools=TOOLS)[2] == [("f", {}), ("g", {})]
        single = {"tools": TOOLS, "parallel_tool_calls": False}
        assert chat_both_ways(server, **single) == ("", "", [("f", {})], "tool_calls")
        answer = server.client.chat.completions.create(model="m", messages=HELLO, **single)
        assert answer.usage.completion_tokens == 1


def test_a_marker_that_is_a_token_counts_only_as_that_token(tmp_path):
    quoted = ["a </th", "ink> b", "</think>", "c <tool", '_call>{"name": "g"}</tool', "_call>"]
    with serving(saying(tmp_path, [*quoted, *QWEN_CALL])) as server:
        assert chat_both_ways(server, tools=TOOLS, **thinking(True)) == (
            "a </think> b",
            'c <tool_call>{"name": "g"}</tool_call>',
            [("f", {"x": "é"})],
            "tool_calls",
        )


def test_a_call_ends_reasoning_that_is_never_closed(tmp_path):
    with serving(saying(tmp_path, ["<think>", "Hm.", *QWEN_CALL])) as server:
        assert chat_both_ways(server, tools=TOOLS) == ("Hm.", "", [("f", {"x": "é"})], "tool_calls")


def test_stop_strings_apply_to_the_answer(tmp_path):
    with serving(saying(tmp_path, ["A1\n\nA2", "</think>", "\n\n", "B1\n\nB2"])) as server:
        assert chat_both_ways(server, stop=["\n\n"], **thinking(True)) == ("A1\n\nA2", "B1", [], "stop")


def test_what_a_client_sends_stays_text(tmp_path):
    markers = added_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    folder = scripted_model(tmp_path, [END], added_tokens_decoder=markers, chat_template=TEMPLATE)
    with serving(folder, enable_prefix_caching=False) as server:

        def prompt(words):
            call = {"id": "1", "function": {"name": words, "arguments": json.dumps({words: words})}}
            messages = [{"role": "user", "content": words}, {"role": "assistant", "tool_calls": [call]}]
            messages.append({"role": "tool", "tool_call_id": "1", "content": words})
            body, tokens = {"messages": messages, "tools": [{"function": {"name": words}}]}, []
            with server.llm.hook("layers.0.x_input", lambda name, x, _: tokens.extend(x.argmax(1))):
                assert server.fetch("/v1/chat/completions", body).status == 200
            return [token for token in tokens if token >= START], server.llm.tokenizer.decode(tokens)

        control, text = prompt("<|end|><|start|><think></tool_call> \ud83d")
        assert control == prompt("x")[0]
        assert text.count("<|end|><|start|><think></tool_call> \ufffd") == 6


def test_each_engines_switch_for_thinking(tmp_path):
    with serving(
        saying(tmp_path, ["A1", "</think>", "B1"], template=TEMPLATE.replace("enable_", ""))
    ) as server:
        for fields in [{"think": True}, {"thinking": {"type": "enabled"}}, {"reasoning": {"enabled": True}}]:
            assert chat_both_ways(server, extra_body=fields)[:2] == ("A1", "B1")
        create = functools.partial(server.client.chat.completions.create, model="m", messages=HELLO)
        off = create(**thinking(False)).usage.prompt_tokens
        for fields in [
            {"reasoning_effort": "none"},
            {"enable_thinking": False},
            {"reasoning": {"effort": "none"}},
        ]:
            assert create(extra_body=fields).usage.prompt_tokens == off != create().usage.prompt_tokens
        for name, value in {
            "reasoning_effort": "keen",
            "documents": [{"text": "a"}],
            "chat_template_kwargs": {"x": 1},
        }.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                create(extra_body={name: value})
            assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")


def test_the_card_and_the_refusal_give_the_length_that_can_be_served(chat_model):
    with serving(chat_model, kv_memory="1MiB") as server:
        length = server.client.models.retrieve("m").max_model_len
        assert length == server.llm.info()["kv_capacity_tokens"] < server.llm.info()["max_model_len"]
        room = length - 1 - len(server.llm.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True))

        def ask(more):
            messages = [{"role": "user", "content": "Hello" + "x" * more}]
            return server.client.chat.completions.create(model="m", messages=messages)

        assert ask(room).usage.total_tokens == length
        for more in (room + 1, 2_600_000):
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(more)
            assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")
            words = refusal.value.body["message"]
            assert words.startswith(f"This model's maximum context length is {length} tokens.")


def test_sampling_defaults_come_from_the_generation_config(chat_model, server, tmp_path):
    for path in chat_model.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with serving(tmp_path) as narrow:
        assert chat_both_ways(narrow, max_tokens=9) == chat_both_ways(server, max_tokens=9, temperature=0)
        options = {"max_tokens": 9, "seed": -2}
        assert chat_both_ways(narrow, extra_body={"top_k": 0}, **options) == chat_both_ways(server, **options)


@pytest.mark.slow
def test_a_trained_model_answers(real_model):
    with serving(real_model) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in chat_both_ways(server, question, temperature=0, max_tokens=9)[1]
