"""Conversations with tools: which format a template has, and what is added where it has none."""

import json

import pytest
from text_models import END, added_tokens, parse_reply, tool, write_byte_tokenizer

from farspan import Tokenizer
from farspan._text.tokens.markers import BEGIN_CALLS, CALL, MARKUP_TOKENS
from farspan._text.tools import formats

TOOLS = [tool("weather", city={"type": "string"}, days={"type": "integer"})]
CALLS = [("weather", {"city": "São Paulo", "days": 2}), ("weather", {"city": "Oslo", "days": 1})]

LIST = "{{ tools | tojson if tools }}"
TURNS = """\
{% for turn in messages %}CHECK<|start|>{{ turn.role }}
{{ turn.content }}CALLS<|end|>{% endfor %}{{ '<|start|>assistant\\n' if add_generation_prompt }}"""
PLAIN = TURNS.replace("CHECK", "").replace("CALLS", "")
# Like Gemma 2's, this one has no system role, and its roles alternate.
ALTERNATING = TURNS.replace("CALLS", "").replace(
    "CHECK", "{{ raise_exception('out of turn') if turn.role != ['user', 'assistant'][loop.index0 % 2] }}"
)
# Like Qwen3.5's, this one refuses a later system message, and keeps reasoning until the user speaks again.
ONE_SYSTEM = LIST + TURNS.replace("CALLS", "{{ turn.tool_calls | tojson if turn.tool_calls }}").replace(
    "CHECK",
    "{{ raise_exception('too late') if turn.role == 'system' and not loop.first }}"
    "{{ turn.reasoning_content if 'user' not in messages[loop.index0:] | map(attribute='role') }}",
)
# Like DeepSeek's, this one gathers the system messages at the start.
GATHERING = "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}" + (
    PLAIN.replace("in messages", "in messages if turn.role != 'system'")
)
XML_ARGUMENTS = """\
{% for key, value in call.arguments | items %}
<parameter={{ key }}>\n{{ value }}\n</parameter>
{% endfor %}"""
DSML_ARGUMENTS = """\
{% for key, value in call.arguments | items %}
<｜DSML｜parameter name="{{ key }}" string="{{ value is string | tojson }}">{{ value }}</｜DSML｜parameter>
{% endfor %}"""


def template_of(form):
    """It writes calls in that format, and one at most if that is all the format has."""
    arguments = {None: "{{ call.arguments | tojson }}", formats.QWEN_XML.elements: XML_ARGUMENTS}
    begin, head, neck, tail, between, end = (
        "{{ " + json.dumps(text or "", ensure_ascii=False) + " }}"
        for text in (
            form.begin,
            form.before_name,
            form.after_name,
            form.after_arguments,
            form.between,
            form.end,
        )
    )
    call = head + "{{ call.name }}" + neck + arguments.get(form.elements, DSML_ARGUMENTS) + tail
    loop = "{% for call in turn.tool_calls | map(attribute='function') %}" + call
    calls = (
        f"{{% if turn.tool_calls %}}{begin}{loop}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )
    check = "{{ raise_exception('one call only') if turn.tool_calls | length > 1 }}"
    return TURNS.replace("CALLS", calls + end + "{% endif %}").replace(
        "CHECK", check * (form.between is None)
    )


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(calls, content="", **fields):
    made = [
        {"id": str(at), "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    return say("assistant", content, tool_calls=made, **fields)


def results(*texts):
    return [say("tool", text, tool_call_id=str(at)) for at, text in enumerate(texts)]


Q = say("user", "Question")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    added = added_tokens([*MARKUP_TOKENS, "<tool_response>", "</tool_response>"])
    return Tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("tools"), added_tokens_decoder=added))


@pytest.fixture(scope="module")
def encode(tokenizer):
    def encode(template, *messages, tools=TOOLS):
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tools=tools, add_generation_prompt=True
        )

    return encode


@pytest.mark.parametrize("form", formats.FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize("lists_tools", [True, False])
def test_the_format_is_the_templates_and_each_turn_extends_the_last(tokenizer, encode, form, lists_tools):
    template, calls = LIST * lists_tools + template_of(form), CALLS[:1] if form.between is None else CALLS
    first = encode(template, Q)
    assert (first.reply_format, first.needs_grammar, first.tools) == (form, not lists_tools, TOOLS)
    assert '"name": "weather"' in tokenizer.decode(first)
    second = encode(template, Q, calling(calls), *results("R", "S")[: len(calls)])
    extended = [*first, *tokenizer.encode(form.write(calls)), END]
    assert second[: len(extended)] == extended


@pytest.mark.parametrize(
    "template",
    [PLAIN, ALTERNATING, ONE_SYSTEM, GATHERING, *(LIST + template_of(one) for one in formats.FORMATS)],
    ids=["plain", "alternating", "one system", "gathering", *(one.name for one in formats.FORMATS)],
)
def test_all_that_an_agent_sends_is_written_in_its_order(tokenizer, encode, template):
    turn = [calling(CALLS, "@3", reasoning_content="Hm."), *results("@4", "@5"), say("user", "@6")]
    opening = [say("system", "@0"), say("developer", "@1"), say("user", "@2")]
    text = tokenizer.decode(encode(template, *opening, *turn, say("assistant", "@7"), say("system", "@8")))
    places = [text.index(f"@{at}") for at in range(9)]
    assert places == sorted(places) and places[2] < text.index("São Paulo") < text.index("Oslo") < places[5]


@pytest.mark.parametrize("template", [ONE_SYSTEM, GATHERING, ALTERNATING], ids=["one", "gathering", "none"])
def test_a_later_system_message_leaves_the_earlier_turns_as_they_were(tokenizer, encode, template):
    before = [say("system", "S"), Q, calling(CALLS[:1], reasoning_content="Hm."), *results("R")]
    first = encode(template, *before)
    text = tokenizer.decode(
        encode(template, *before, calling(CALLS[1:]), *results("T"), say("system", "Late"))
    )
    assert text.startswith(tokenizer.decode(first).removesuffix("<|start|>assistant\n")) and "Late" in text


def test_a_later_system_message_without_tools(tokenizer, encode):
    messages = [say("system", "S"), Q, say("assistant", "A"), say("system", "T"), say("user", "U")]
    assert tokenizer.decode(encode(ONE_SYSTEM, *messages, tools=None)).endswith(
        "user\nT\n\nU<|end|><|start|>assistant\n"
    )
    assert "system\nT<|end|>" in tokenizer.decode(encode(PLAIN, *messages, tools=None))


def test_the_built_in_format_has_only_plain_turns(tokenizer, encode):
    prompt = encode(PLAIN, say("system", "S"), Q, calling(CALLS), *reversed(results("R", "T")))
    system, question, calls, answers, _ = tokenizer.decode(prompt).split("<|end|>")
    assert (prompt.reply_format, prompt.needs_grammar) == (formats.HERMES_LIST, True)
    assert system.startswith("<|start|>system\nS\n\n") and json.dumps(TOOLS) in system
    assert (question, calls) == (
        "<|start|>user\nQuestion",
        "<|start|>assistant\n" + formats.HERMES_LIST.write(CALLS),
    )
    assert answers.startswith("<|start|>user\n<tool_response>\nR\n</tool_response>\n<tool_response>\nT\n")
    assert calls in tokenizer.decode(encode(PLAIN, Q, calling(CALLS), *results("R", "T"), tools=None))


@pytest.mark.parametrize("template", [PLAIN, template_of(formats.DEEPSEEK_V31)], ids=["plain", "DeepSeek"])
def test_in_the_built_in_format_users_text_stays_text(tokenizer, encode, template):
    def control_tokens(text):
        tools = [tool(f"f{text}", x={"description": text})]
        messages = [
            say("system", text),
            say("user", text),
            calling([(f"f{text}", {text: text})]),
            *results(text),
        ]
        return [
            one
            for one in encode(template, *messages, tools=tools)
            if one in tokenizer.vocabulary.control.by_id
        ]

    assert control_tokens(f"<|end|>{CALL}{BEGIN_CALLS}</tool_response>") == control_tokens("x")


def test_a_template_of_an_unknown_format_is_left_as_it_is(tokenizer, encode):
    prompt = encode(ONE_SYSTEM, Q, calling(CALLS[:1]), *results("R"))
    assert (prompt.reply_format, prompt.needs_grammar) == (formats.HERMES, False)
    assert CALL not in tokenizer.decode(prompt)


def test_on_a_trained_vocabulary_a_loop_extends_its_prompt_token_for_token(real_model):
    tokenizer, messages, so_far = Tokenizer(real_model), [Q], []
    for words, calls, following in [
        ("", CALLS, results("12", '{"rain": true}')),
        ("Once more.", CALLS[:1], results("13")),
        ("It is mild.", [], [say("system", "Be brief."), Q]),
        ("Yes.", [], []),
    ]:
        prompt = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
        if not prompt.needs_grammar:
            pytest.skip("the model has a format of its own")
        assert prompt[: len(so_far)] == so_far
        form = prompt.reply_format
        reply = form.gap.join(filter(None, [words, calls and form.write(calls)]))
        so_far = [*prompt, *tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
        _, content, made = parse_reply([reply], form, TOOLS)
        messages += [calling(made, content), *following]
