"""All that a conversation holds reaches the prompt, or is refused by name."""

import dataclasses

import pytest
from text_models import write_byte_tokenizer

from farspan import Tokenizer
from farspan._text.chat.values import decode_arguments

PLAIN = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }};{% endfor %}"
CUE = "{% if add_generation_prompt %}assistant:{% endif %}"
# As in Llama 3.1's, a reply has either content or exactly one call.
ONE_CALL = """\
{% for turn in messages %}{% if 'tool_calls' in turn %}
{% if turn.tool_calls | length != 1 %}{{ raise_exception('one call only') }}{% endif %}
{% set call = turn.tool_calls[0].function %}{{ call.name }}({{ ARGUMENTS }});
{%- else %}{{ turn.content }};{% endif %}{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, content=None):
    return say(
        "assistant", content, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": arguments}}]
    )


def one_call(expression="call.arguments | tojson"):
    return ONE_CALL.replace("ARGUMENTS", expression)


Q = say("user", "Q")


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("conversations")))

    def render(template, *messages, **options):
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        assert (
            tokenizer.decode(tokenizer.apply_chat_template(messages, chat_template=template, **options))
            == text
        )
        return text

    return render


@pytest.mark.parametrize(
    ("template", "messages", "options", "cause"),
    [
        ("{{ messages[-1].content[-1] }}", [Q], {"tools": TOOLS}, "tools is not supported"),
        (PLAIN, [Q], {"documents": [{"text": "D"}]}, "documents is not supported"),
        (PLAIN, [Q], {"enable_thinking": True}, "enable_thinking"),
        (PLAIN, [Q], {"thinking": True}, "thinking"),
        (PLAIN + "{{ enable_thinking }}", [Q], {"enable_thinking": "false"}, "True or False"),
        (PLAIN + "{{ enable_thinking }}", [Q], {"enable_thinkng": False}, "it reads enable_thinking"),
        (PLAIN, [Q], {"reasoning_effort": "hihg"}, "reasoning_effort.*'hihg'"),
        (PLAIN, [Q], {"date_string": "today"}, "date_string"),
        (
            PLAIN,
            [Q, say("assistant", "A", reasoning="R"), Q],
            {"preserve_thinking": True},
            "preserve_thinking",
        ),
        (PLAIN, [Q], {"thinking_budget": 512}, "thinking_budget"),
        (PLAIN, [say("usr", "Q")], {}, r"role of messages\[0\].*'usr'"),
        (PLAIN, [say("user", "Q", images=["a.png"])], {}, r"messages\[0\] has 'images'"),
        (PLAIN + "{{ 'video' }}", [say("user", "Q", video="a.mp4")], {}, "a video, but .* only text"),
        (PLAIN, [say("user", [{"image": object()}])], {}, r"content of messages\[0\].* an image"),
        (PLAIN, [say("user", [{"type": "input_audio"}])], {}, "audio, but .* only text"),
        (PLAIN, [Q, say("assistant", "", function_call={"name": "f"})], {}, "'function_call'"),
        (PLAIN + "{{ tools }}", [Q, calling({})], {}, r"tool_calls\[0\] of messages\[1\]"),
        (one_call("''"), [Q, calling({"x": 1})], {}, r"tool_calls\[0\] of messages\[1\]"),
        (PLAIN.replace("messages", "messages if turn.role != 'tool'"), [Q, say("tool", "Q")], {}, "'tool'"),
        (PLAIN.replace("messages", "messages[1:]"), [say("system", "S"), Q], {}, r"content of messages\[0\]"),
        (one_call(), [Q, calling({}, "A")], {"continue_final_message": True}, "tool_calls"),
        (PLAIN, [Q, say("assistant", "A", reasoning="R")], {"continue_final_message": True}, "reasoning"),
        (
            PLAIN + CUE.replace(" %}", " and messages[-1].role == 'user' %}", 1),
            [Q, say("assistant", "A")],
            {"add_generation_prompt": True},
            "continue_final_message",
        ),
    ],
)
def test_what_a_template_has_no_place_for_is_refused(render, template, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        render(template, *messages, **options)


def test_what_asks_for_nothing_is_accepted(render):
    off = {"tools": [], "documents": [], "enable_thinking": False, "reasoning_effort": "none", "keep": False}
    labels = {
        "id": "7",
        "images": [],
        "audio": None,
        "tool_calls": [],
        "reasoning_content": "R",
        "name": "bot",
    }
    assert render(one_call(), Q, say("assistant", "A", **labels), **off) == "Q;A;"


def test_variables_that_cannot_change_the_prompt_are_accepted(render):
    idle = {"preserve_thinking": True, "clear_thinking": True, "thinking_budget": -1}
    assert render(PLAIN, Q, say("assistant", "A"), Q, **idle) == "user:Q;assistant:A;user:Q;"


def test_a_template_that_shortens_the_content_has_not_dropped_it(render):
    assert render(PLAIN.replace("content", "content[:1]"), say("user", "Quite")) == "user:Q;"


@pytest.mark.parametrize("reads", ["enable_thinking", "thinking", "thinking_mode == 'thinking'"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"enable_thinking": True}, "True"),
        ({"thinking": False}, "False"),
        ({"reasoning_effort": "none"}, "False"),
    ],
)
def test_any_switch_for_thinking_sets_that_of_the_template(render, reads, options, expected):
    assert render("{{ " + reads + " }}", Q, **options) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reasoning_effort": "low"}, "True low"),
        ({"reasoning_effort": "minimal"}, "True low"),
        ({"reasoning_effort": "high"}, "True xhigh"),
        ({"reasoning_effort": "none"}, "False "),
        ({"reasoning_effort": "medium", "enable_thinking": False}, "False medium"),
    ],
)
def test_an_effort_sets_the_switch_and_the_nearest_level_that_the_template_has(render, options, expected):
    levels = (
        "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] }}"
    )
    assert render(levels + "{{ enable_thinking }} {{ reasoning_effort }}", Q, **options) == expected
    assert render("{{ enable_thinking }}", Q, **options) == expected.split()[0]
    assert render(PLAIN, Q, **options) == "user:Q;"


@pytest.mark.parametrize("start", ["", "<think>\n"])
def test_a_whole_reply_is_split_for_a_template_that_would_close_its_reasoning_twice(render, start):
    block = "{% if turn.role == 'assistant' %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    reply = say("assistant", f"{start}R\n</think>\n\nA")
    assert render(PLAIN.replace(":", f":{block}"), Q, reply) == "user:Q;assistant:<think>R</think>A;"
    assert render(PLAIN, Q, reply) == f"user:Q;assistant:{reply['content']};"


def test_a_model_that_always_thinks(render):
    template, cued = PLAIN + CUE.replace(":", ":<think>\n"), {"add_generation_prompt": True}
    assert render(template, Q, enable_thinking=True, **cued) == "user:Q;assistant:<think>\n"
    assert render(template, Q, enable_thinking=False, **cued) == "user:Q;assistant:<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("expression", "arguments", "expected"),
    [
        ("'' + call.arguments", {"x": "é"}, '{"x": "é"}'),
        ("'' + call.arguments", decode_arguments('{"x":true}'), '{"x":true}'),
        ("call.arguments", decode_arguments('{"x":true}'), '{"x":true}'),
        ("call.arguments.items() | list", '{"x": "\\ud83d"}', "[('x', '\ufffd')]"),
        ("call.arguments.items() | list", '{"x', "[('arguments', '{\"x')]"),
        ("call.arguments | tojson if call.arguments is mapping", '{"x":1}', '{"x": 1}'),
    ],
)
def test_arguments_come_in_the_form_that_the_template_expects(render, expression, arguments, expected):
    assert render(one_call(expression), Q, calling(arguments)) == f"Q;f({expected});"


def test_words_beside_a_call_are_kept(render):
    assert render(one_call(), Q, calling({}, "A")) == "Q;A;f({});"


def test_results_without_their_ids_are_in_the_order_of_the_calls(render):
    template = PLAIN.replace(";", "{{ turn.tool_calls | map(attribute='function.name') | join }};")
    calls = say("assistant", "", tool_calls=[{"id": name, "function": {"name": name}} for name in "fg"])
    results = [say("tool", name.upper(), tool_call_id=name) for name in "gf"]
    assert render(template, calls, *results) == "assistant:fg;tool:F;tool:G;"


def test_names_are_shown(render):
    messages = [
        say("user", "Q", name="Ann"),
        say("assistant", "A", name="X"),
        say("assistant", "B", name="Y"),
    ]
    assert render(PLAIN, *messages) == "user:Ann: Q;assistant:X: A;assistant:Y: B;"
    assert render(PLAIN.replace("role", "name"), *messages) == "Ann:Q;X:A;Y:B;"


def test_other_clients_spellings(render):
    message = dataclasses.make_dataclass("Message", ["role", "content"])("developer", "S")
    parts = [{"type": "input_text", "text": "notes \ud83d"}, {"type": "text", "text": "\ud83d\ude00"}]
    replies = [say("assistant", None, refusal="No."), say("assistant", "A", thinking="R")]
    text = render(PLAIN.replace(";", "{{ turn.reasoning_content }};"), message, say("user", parts), *replies)
    assert text == "system:S;user:notes \ufffd\n😀;assistant:No.;assistant:AR;"
