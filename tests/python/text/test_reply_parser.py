"""Written replies, cut at every character."""

import json
import random
import time

import pytest
import tokenizers
from text_models import parse_reply, reply_parser, tool

from farspan._text.chat import dsml
from farspan._text.tokens.markers import MARKUP_TOKENS, ControlTokens
from farspan._text.tools import formats
from farspan._text.tools.formats import DEEPSEEK_V4, FORMATS, HERMES, HERMES_LIST, LLAMA_3, QWEN_XML

STRING = {"type": "string"}
TOOLS = [tool("weather", city=STRING, zip=STRING, days={"type": "integer"}), tool("now"), tool("f")]
ARGUMENTS = {
    "city": '\n São "P" </tool_call>\n\\\n',
    "days": 3,
    "also": [1.5, None, {"a": True}],
    "zip": "007",
}
CALLS = [("weather", ARGUMENTS), ("now", {})]
QWEN = HERMES.write(CALLS)
TAGGED = [one for one in FORMATS if not one.is_bare]
TOKENS = ControlTokens({at: tokenizers.AddedToken(one, special=True) for at, one in enumerate(MARKUP_TOKENS)})


def each(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: form.name)


def read(text, form=HERMES, *, tools=TOOLS, is_whole=True, **options):
    """The reasoning, the content and the calls, which must be the same whole and by character."""
    whole, by_character = (
        parse_reply(pieces, form, tools, is_whole=is_whole, **options) for pieces in ([text], [*text, ""])
    )
    assert whole == by_character
    reasoning, content, calls = whole
    return reasoning, content, [(name, json.loads(given) if is_whole else given) for name, given in calls]


def xml(value, key="x"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("before", "reply", "reasoning", "content"),
    [
        ("", "<think>\nA <b.\n\nSo.\n</think>\n\nYes </think> no.\n", "A <b.\n\nSo.", "Yes </think> no.\n"),
        ("", "\n<think></think>", "", ""),
        ("", " <thinker> x <tool", "", " <thinker> x <tool"),
        ("", "<thi", "", "<thi"),
        ("", "a</think>b", "", "a</think>b"),
        ("<think>", "a</think>b", "a", "b"),
        ("<think>", "a\n</thi", "a\n</thi", ""),
        ("</think>", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_reasoning_is_told_from_the_answer(before, reply, reasoning, content, is_whole):
    assert read(reply, before=before, is_whole=is_whole) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"x": "a", "y": 1}}\n</tool_call>'),
        (HERMES_LIST, '<tool_call>[{"name": "f", "arguments": {"x": "a", "y": 1}}]</tool_call>'),
        (QWEN_XML, xml("a\n</parameter>\n<parameter=y>\n1")),
        (LLAMA_3, '{"name": "f", "parameters": {"x": "a", "y": 1}}'),
        (
            formats.DEEPSEEK_V3,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
            '```json\n{"x": "a", "y": 1}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
        ),
        (
            formats.DEEPSEEK_V31,
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": "a", "y": 1}'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (formats.DEEPSEEK_V32, dsml.V32.write_calls([dsml.Call("", "f", {"x": "a", "y": 1})])),
        (DEEPSEEK_V4, dsml.V4.write_calls([dsml.Call("", "f", {"x": "a", "y": 1})])),
    ],
)
def test_each_row_reads_and_writes_its_family(form, reply):
    calls = [("f", {"x": "a", "y": 1})]
    assert read(reply, form) == ("", "", calls)
    assert form.write(calls) == reply


@each(TAGGED)
@pytest.mark.parametrize("control", [ControlTokens({}), TOKENS], ids=["text", "tokens"])
def test_calls_among_reasoning_and_words(form, control):
    text = control.mark("Hm.</think>Let me see.\n\n") + form.write(CALLS, control.mark) + "\n"
    assert read(text, form, before="<think>", control=control) == ("Hm.", "Let me see.", CALLS)
    assert read(form.write(CALLS, control.mark) + "\nDone.", form, control=control) == ("", "Done.", CALLS)


@each([HERMES, formats.DEEPSEEK_V3, DEEPSEEK_V4])
def test_a_marker_that_is_a_token_counts_only_as_that_token(form):
    assert read(form.write(CALLS), form, control=TOKENS) == ("", form.write(CALLS), [])
    quoting = [("weather", {"city": form.write(CALLS)})]
    assert read(form.write(quoting, TOKENS.mark), form, control=TOKENS) == ("", "", quoting)


@each(FORMATS)
def test_a_call_that_is_cut_off_has_its_arguments_so_far(form):
    text, whole = form.write(CALLS[:1]), json.dumps(ARGUMENTS, ensure_ascii=False)
    named = text.index("weather") + len('weather", "parameters":' if form.is_bare else "weather>")
    for cut in range(len(text) + 1):
        _, content, calls = read(text[:cut], form, is_whole=False)
        if cut < named:
            assert (content, calls) == (text[:cut], [])
        else:
            [(name, given)] = calls
            assert (content, name) == ("", "weather") and whole.startswith(given), text[:cut]
    assert given == whole


@each(FORMATS)
def test_arguments_stream_as_they_are_written(form):
    text = form.write([("weather", {"city": "one two", "also": [{"a": "three four"}]})])
    for word, expected in [
        ("one t", '{"city": "one t'),
        ("three", '{"city": "one two", "also": [{"a": "three'),
    ]:
        parser = reply_parser(
            form, [tool("weather", city={"type": ["string", "null"]}, also={"type": "array"})]
        )
        [piece] = parser.add(text[: text.index(word) + len(word)], last=False).calls
        assert (piece.index, piece.name, piece.arguments) == (0, "weather", expected)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "parameters": {"x": ",}", "y": true}}',
        '{"arguments": {"x": ",}", "y": true}, "name": "f"}',
        '{"name": "f", "args": {"x": ",}", "y": true}, "type": "function", "id": "call_1"}',
        '{"name": "f", "x": ",}", "y": true}',
        '{"name": "f", "arguments": {"x": ",}"}, "y": true}',
        '{"name": "f", "arguments": {}, "parameters": {"x": ",}", "y": true}}',
        '{"name": "f", "arguments": "{\\"x\\": \\",}\\", \\"y\\": true}"}',
        '{"function": {"name": "f", "arguments": {"x": ",}", "y": true}}}',
        '[{"name": "f", "arguments": {"x": ",}", "y": true,},}]',
        '[{"name": "f", "arguments": {"x": ",}", "y": true}]',
        '```json\n{"name": "f", "arguments": {"x": ",}", "y": true}}}\n```',
        '{"name": "f", "arguments": {"x": ",}", "y": true}',
        "{'name': 'f', 'arguments': {'x': ',}', 'y': True}}",
    ],
)
@pytest.mark.parametrize("end", ["</tool_call>", "\n"])
def test_a_slip_in_a_call_loses_nothing(body, end):
    assert read(f"<tool_call>{body}{end}") == ("", "", [("f", {"x": ",}", "y": True})])


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ('"id": "call_7", "type": "function"', {"id": "call_7", "type": "function"}),
        ('"id": "caller", "arguments": {"x": 1}', {"x": 1, "id": "caller"}),
        (
            r"""'x': 'it\'s "None"\\', "y": "it's True", 'z': None""",
            {"x": 'it\'s "None"\\', "y": "it's True", "z": None},
        ),
        (r'"arguments": {"x": "\ud83d \ud83d\ude00 \u00e9 \d \users"}', {"x": "\ufffd 😀 é \\d \\users"}),
        ('"arguments": {"x": [[1,],{"a":"\n",},]}', {"x": [[1], {"a": "\n"}]}),
        ('"arguments": [1]', {"arguments": [1]}),
        ('"arguments": null', {}),
    ],
)
def test_mending_a_call_keeps_its_values(fields, arguments):
    assert read(f'<tool_call>{{"name": "f", {fields}}}</tool_call>') == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("form", "bad"),
    [
        (HERMES, "<tool_call>{name: 1}</tool_call>"),
        (HERMES, '<tool_call>{"arguments": {}}</tool_call>'),
        (HERMES, "<tool_call>[]</tool_call>"),
        (HERMES, "the <tool_call> tag"),
        (QWEN_XML, "<function=unknown>\n</function>"),
        (DEEPSEEK_V4, "<｜DSML｜tool_calls></｜DSML｜tool_calls>"),
    ],
)
def test_what_gets_no_name_stays_content(form, bad):
    assert read(f"So \n{bad} and\n{form.write(CALLS)}", form) == ("", f"So \n{bad} and", CALLS)


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ('{"x": NaN}}', {"x": None, "_malformed": " NaN}}"}),
        ("{'x': 'it's'}}", {"x": "it", "_malformed": "s'}}"}),
        ('{"x": [{"a": 1 b}]}}', {"x": [{"a": 1}], "_malformed": " b}]}}"}),
        ("f(x=1)}", {"_malformed": ', "arguments": f(x=1)}'}),
    ],
)
def test_what_cannot_be_read_after_the_name_is_an_argument(given, arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {given}</tool_call>\n{QWEN}'
    assert read(text) == ("", "", [("f", arguments), *CALLS])


@each(FORMATS)
def test_a_value_in_which_the_model_stops_is_flagged(form):
    text = form.write([("weather", {"city": "Paris"})]).partition("is")[0]
    assert read(text, form) == ("", "", [("weather", {"city": "Par", "_malformed": ""})])


def test_nesting_has_a_limit():
    [(_, arguments)] = read('<tool_call>{"name": "f", "x": ' + "[" * 2000)[2]
    assert arguments["_malformed"] == "[" * 1800


def test_words_within_the_tags_are_content():
    assert read('<tool_call>{"name": "f"} if it is safe</tool_call>') == ("", "if it is safe", [("f", {})])


@pytest.mark.parametrize("between", ["\n", ", ", "\n<tool_call>\n"])
def test_two_calls_in_one_block(between):
    text = f'<tool_call>{{"name": "f"}}{between}{{"name": "g"}}</tool_call>'
    assert read(text) == ("", "", [("f", {}), ("g", {})])


@pytest.mark.parametrize(
    ("reply", "content", "names"),
    [
        (
            '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "now", "parameters": {}}',
            "",
            ["f", "now"],
        ),
        ('\n{"type": "function", "name": "f", "parameters": {}}', "", ["f"]),
        ('So: <|python_tag|>{"name": "other"}', "So:", ["other"]),
        ('{"name": "Ann", "parameters": {}}', None, []),
        ('{"name": "f", "age": 3}', None, []),
        ('See {"name": "f", "parameters": {}}', None, []),
        ("<|python_tag|>print(1)", None, []),
    ],
)
def test_llama_calls_with_or_without_its_tag(reply, content, names):
    assert read(reply, LLAMA_3) == ("", reply if content is None else content, [(one, {}) for one in names])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, '\n  "a"\n', '\n  "a"\n'),
        (STRING, "", ""),
        (
            STRING,
            "<a>b</parameter> c\n</function>\n<parameter>",
            "<a>b</parameter> c\n</function>\n<parameter>",
        ),
        (STRING, "a</parameter>", "a</parameter>"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "array"]}, "[x] done", "[x] done"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "3", 3),
        ({"allOf": [{"minLength": 1}, {"$ref": "#/$defs/code"}]}, "3", "3"),
        ({"oneOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "string", "format": "date"}, '"2020-01-02"', "2020-01-02"),
        ({"$ref": "#/$defs/loop"}, "3", 3),
        ({"$ref": "#/nowhere", "type": 5}, "a b", "a b"),
    ],
)
def test_a_bare_value_has_the_type_of_its_schema(schema, text, value):
    given = tool("f", x=schema)
    defined = {"count": {"type": "integer"}, "code": STRING, "loop": {"$ref": "#/$defs/loop"}}
    given["function"]["parameters"]["$defs"] = defined
    [(_, arguments)] = read(xml(text), QWEN_XML, tools=[given])[2]
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize("lost", ["<tool_call>\n", "</parameter>\n", "</function>\n", "\n</tool_call>"])
def test_a_missing_tag_is_forgiven(lost):
    calls = [("weather", {"city": "a", "zip": "1"})]
    assert read(QWEN_XML.write(calls).replace(lost, ""), QWEN_XML) == ("", "", calls)


def test_in_dsml_the_schema_overrules_the_attribute():
    text = DEEPSEEK_V4.write([("weather", {"zip": 7, "days": "3", "other": "4"})])
    assert read(text, DEEPSEEK_V4)[2] == [("weather", {"zip": "7", "days": 3, "other": "4"})]


@each(TAGGED)
def test_calls_in_the_reasoning_count_if_no_answer_follows(form):
    calls = form.write(CALLS)
    for rest, expected in [
        ("", ("Hm.", "", CALLS)),
        ("\nDone.", ("Hm.", "Done.", CALLS)),
        ("\n</think>\n\n", ("Hm.", "", CALLS)),
        ("\n</think>\n\nNo.", (f"Hm.\n{calls}", "No.", [])),
        (" is wrong.</think>", (f"Hm.\n{calls} is wrong.", "", [])),
    ]:
        assert read(f"<think>Hm.\n{calls}{rest}", form) == expected
    assert read(f"{calls} </thi", form, before="<think>", is_whole=False) == (f"{calls} </thi", "", [])


@each(FORMATS)
def test_without_parallel_calls_the_reply_is_done_before_the_second(form):
    text, parser = form.write(CALLS), reply_parser(form, TOOLS, parallel=False)
    done = [parser.add(char, last=False) and parser.is_done for char in text]
    assert text.index("007") < done.index(True) < text.index("now")
    assert read(text, form, parallel=False) == ("", "", CALLS[:1])


def test_a_call_is_text_unless_one_may_be_made():
    assert read(QWEN, tools=[]) == read(QWEN, choice="none") == ("", QWEN, [])


def test_text_is_held_back_only_while_it_is_in_doubt():
    parser, pieces = reply_parser(HERMES, TOOLS), ["a", " <", "b", "\n<tool", "s"]
    assert [parser.add(piece, last=False).content for piece in pieces] == ["a", "", " <b", "", "\n<tools"]


@each(FORMATS)
def test_any_jumble_reads_the_same_however_it_is_chunked_and_ends_as_json(form):
    generator, written = random.Random(0), form.write(CALLS)
    slips = [
        "<think>",
        "</think>",
        *form.openers,
        form.closer,
        *"\"'\\\n <x{}[],:",
        "\\ud83d",
        "None",
        written,
    ]
    for _ in range(250):
        text = written
        for _ in range(generator.randrange(4)):
            start = generator.randrange(len(text) + 1)
            text = text[:start] + generator.choice(slips) + text[start + generator.choice([0, 1, 9, 999]) :]
        control = generator.choice([ControlTokens({}), TOKENS]) if generator.random() < 0.1 else TOKENS
        text = control.mark(text)
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.choice([3, 40, 400])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        options = {"before": generator.choice(["", "", "<think>"]), "control": control}
        options |= {"is_whole": generator.random() < 0.6, "parallel": generator.random() < 0.8}
        whole = parse_reply([text], form, TOOLS, **options)
        assert parse_reply(pieces, form, TOOLS, **options) == whole, text
        for _, given in whole[2] if options["is_whole"] else whole[2][:-1]:
            assert isinstance(json.loads(given.encode()), dict)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        (HERMES, '<tool_call>{"name": "f", "x": "', "a\\n<"),
        (HERMES, '<tool_call>{"x": [', "1, "),
        (HERMES, "", "<tool_call>x"),
        (HERMES, "a", "\n"),
        (HERMES, "<think><tool_call>", "a </"),
        (QWEN_XML, "<function=f><parameter=x>[", "</parameter> a"),
    ],
)
@pytest.mark.parametrize("size", [4, 10**9])
def test_the_time_is_linear_in_the_text(form, start, repeated, size):
    def seconds(count):
        text, begun = start + repeated * count, time.thread_time()
        parse_reply([text[at : at + size] for at in range(0, len(text), size)], form, TOOLS)
        return time.thread_time() - begun

    assert seconds(16_000) < 50 * seconds(1000)
