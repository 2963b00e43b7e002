"""Written replies, cut at every character."""

import json
import random

import pytest

from farspan._text.chat import dsml
from farspan._text.replies.parser import ReplyParser

ARGUMENTS = {"city": 'São "P" </tool_call>\n\\', "days": 3, "also": [1.5, None, {"a": True}], "zip": "007"}
CALLS = [("weather", ARGUMENTS), ("now", {})]
QWEN = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in CALLS
)
V32, V4 = (dialect.write_calls([dsml.Call("", *call) for call in CALLS]) for dialect in (dsml.V32, dsml.V4))
MALFORMED = [
    "<tool_call>{name: 1}</tool_call>",
    '<tool_call>{"arguments": {}}</tool_call>',
    '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
    "<tool_call>[]</tool_call>",
    '<tool_call>{"name": "f", "arguments": false}</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": 1, "x": 2}}</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": 1}, "parameters": {"x": 2}}</tool_call>',
    '<tool_call>{"name": "f"} but only if it is safe</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": 1, "x": true}}</tool_call>',
    "<tool_call>{'name': 'f', 'arguments': {'x': 'it's'}}</tool_call>",
    '<tool_call>[{"name": "f"}, 5]</tool_call>',
    V4.replace('name="zip"', 'name="city"'),
    V4.replace("\\</｜DSML｜parameter>", ""),
    V4.replace(">3<", ">three<"),
    V32.replace(' string="true"', "", 1),
    "<｜DSML｜tool_calls></｜DSML｜tool_calls>",
]
# The end of the prompt, the reply, and its reasoning, content and calls.
REPLIES = [
    ("", "<think>\nA <b.\n\nSo.\n</think>\n\nYes </think> no.\n", "A <b.\n\nSo.", "Yes </think> no.\n", []),
    ("", "\n<think></think>", "", "", []),
    ("", " <thinker> x <tool", "", " <thinker> x <tool", []),
    ("", "a</think>b", "", "a</think>b", []),
    ("<think>", "a</think>b", "a", "b", []),
    ("<think>", f"Perhaps {QWEN} </thin", f"Perhaps {QWEN} </thin", "", []),
    ("</think>", "<think>a</think>b", "", "<think>a</think>b", []),
    *(
        ("<think>", f"Hm.</think>Let me see.\n\n{calls}\n", "Hm.", "Let me see.", CALLS)
        for calls in (QWEN, V32, V4)
    ),
    *(("", f"{calls}\nDone.", "", "Done.", CALLS) for calls in (QWEN, V4)),
    ("", '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', "", "", [("f", {"x": 1})]),
    *(("", f"So \n{bad} and\n{QWEN}", "", f"So \n{bad} and", CALLS) for bad in MALFORMED),
]


def parse(before, pieces, with_tools=True, is_whole=False, **options):
    parser = ReplyParser(before, with_tools=with_tools, **options)
    parts = [
        parser.add(piece, last=index == len(pieces) - 1, is_whole=is_whole)
        for index, piece in enumerate(pieces)
    ]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("before", "reply", "reasoning", "content", "calls"), REPLIES, ids=range(len(REPLIES))
)
def test_a_reply_reads_the_same_however_it_is_cut(before, reply, reasoning, content, calls):
    for pieces in [[*reply, ""], *([reply[:cut], reply[cut:]] for cut in range(len(reply) + 1))]:
        assert parse(before, pieces) == (reasoning, content, calls)


@pytest.mark.parametrize("calls", [QWEN.partition("\n<tool_call>")[0], V32, V4], ids=["Qwen", "V3.2", "V4"])
def test_a_call_that_is_cut_off_stays_content(calls):
    for cut in range(len(calls)):
        text = f"Wait.\n\n{calls[:cut]}"
        assert parse("", [text]) == parse("", list(text)) == ("", text, [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "parameters": {"x": ",}", "y": true}}',
        '{"name": "f", "args": {"x": ",}", "y": true}, "type": "function", "id": "call_1"}',
        '{"name": "f", "x": ",}", "y": true}',
        '{"name": "f", "arguments": {"x": ",}"}, "y": true}',
        '{"name": "f", "arguments": {}, "parameters": {"x": ",}", "y": true}}',
        '{"function": {"name": "f", "arguments": {"x": ",}", "y": true}}}',
        '[{"name": "f", "arguments": {"x": ",}", "y": true,},}]',
        '```json\n{"name": "f", "arguments": {"x": ",}", "y": true}}}\n```',
        '{"name": "f", "arguments": {"x": ",}", "y": true}',
        "{'name': 'f', 'arguments': {'x': ',}', 'y': True}}",
    ],
)
@pytest.mark.parametrize("end", ["</tool_call>", "\n"])
def test_a_slip_in_a_call_loses_nothing(body, end):
    assert parse("", list(f"<tool_call>{body}{end}"), is_whole=True) == (
        "",
        "",
        [("f", {"x": ",}", "y": True})],
    )


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ('"id": "call_7", "type": "function"', {"id": "call_7", "type": "function"}),
        ('"id": "caller", "arguments": {"x": 1}', {"x": 1, "id": "caller"}),
        (
            r"""'x': 'it\'s "None"\\', "y": "it's True", 'z': None""",
            {"x": 'it\'s "None"\\', "y": "it's True", "z": None},
        ),
        (r'"arguments": {"x": "notes \ud83d"}', {"x": "notes \ufffd"}),
    ],
)
def test_mending_a_call_keeps_its_values(fields, arguments):
    assert parse("", [f'<tool_call>{{"name": "f", {fields}}}</tool_call>']) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("between", ["\n", ", ", "\n<tool_call>\n"])
def test_two_calls_in_one_block(between):
    text = f'<tool_call>{{"name": "f"}}{between}{{"name": "g"}}</tool_call>'
    assert parse("", [text]) == ("", "", [("f", {}), ("g", {})])
    assert parse("", [text], one_call=True) == ("", '{"name": "g", "arguments": {}}', [("f", {})])


@pytest.mark.parametrize("calls", [QWEN, V32, V4], ids=["Qwen", "V3.2", "V4"])
def test_calls_in_the_reasoning_count_if_no_answer_follows(calls):
    for rest, expected in [
        ("", ("Hm.", "", CALLS)),
        ("\nDone.", ("Hm.", "Done.", CALLS)),
        ("\n</think>\n\n", ("Hm.", "", CALLS)),
        ("\n</think>\n\nNo.", (f"Hm.\n{calls}", "No.", [])),
        (" is wrong.</think>", (f"Hm.\n{calls} is wrong.", "", [])),
    ]:
        text = f"<think>Hm.\n{calls}{rest}"
        assert parse("", [text], is_whole=True) == parse("", list(text), is_whole=True) == expected
    assert parse("<think>", [calls]) == (calls, "", [])  # It was cut off.


@pytest.mark.parametrize("calls", [QWEN, V32, V4], ids=["Qwen", "V3.2", "V4"])
def test_a_single_call_is_given_before_the_next_begins(calls):
    assert parse("", [calls.partition("now")[0]], one_call=True)[2] == CALLS[:1]


def test_without_tools_a_call_is_text():
    assert parse("", list(QWEN), with_tools=False) == ("", QWEN, [])


def test_text_is_held_back_only_while_it_is_in_doubt():
    parser = ReplyParser("", with_tools=True)
    assert [parser.add(piece, last=False).content for piece in ["a", " <", "b", "\n<tool", "s"]] == [
        "a",
        "",
        " <b",
        "",
        "\n<tools",
    ]


@pytest.mark.slow
def test_any_jumble_of_markup_reads_the_same_whole_and_by_character():
    words = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        '{"name":"f"}',
        '"',
        "\\",
        "\n",
        " ",
        "<",
        "x",
        V4,
    ]
    generator = random.Random(0)
    for _ in range(1500):
        before, text = generator.choice(["", "<think>"]), "".join(generator.choices(words, k=7))
        options = {"is_whole": generator.random() < 0.5, "one_call": generator.random() < 0.2}
        assert parse(before, [text], **options) == parse(before, list(text), **options), (before, text)
