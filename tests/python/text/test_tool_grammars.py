"""Grammars of calls, followed by written replies and by random ones."""

import json
import random

import jsonschema
import numpy as np
import pytest
from text_models import END, VOCAB_SIZE, added_tokens, chat_prompt, parse_reply, tool, write_byte_tokenizer

from farspan import Tokenizer
from farspan._text.constraints.compiler import Compiler, try_to_compile
from farspan._text.constraints.grammar import Grammar
from farspan._text.tokens.markers import DSML, MARKUP_TOKENS
from farspan._text.tools.formats import DEEPSEEK_V4, FORMATS, HERMES, LLAMA_3, QWEN_XML
from farspan._text.tools.grammar import MAX_TOOLS, default_grammar, reply_grammar
from farspan._text.tools.schemas import TYPES, alternatives
from farspan._text.tools.use import ToolUse

STRING, COUNT = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 9}
TOOLS = [tool("get", city=STRING, days=COUNT), tool("get_time")]
STRICT = [tool("get", strict=True, city=STRING, days=COUNT), tool("get_time")]
GET, TIME = ("get", {"city": 'a <b> "c"\n', "days": 3}), ("get_time", {})
ANSWER = Grammar.of_schema("response_format", tool("", name=STRING, n=COUNT)["function"]["parameters"])
UNENFORCEABLE = [{"propertyNames": {"pattern": "^a"}}, {"type": "string", "format": "no-such"}, {"type": 5}]

each_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
with_tokens = pytest.mark.parametrize("model", ["tokens"], indirect=True)


class Model:
    def __init__(self, folder, tokens, special):
        self.tokenizer = Tokenizer(
            write_byte_tokenizer(folder, added_tokens_decoder=added_tokens(tokens, special))
        )
        self.vocabulary = self.tokenizer.vocabulary
        self.compiler = Compiler(self.vocabulary, VOCAB_SIZE, [END])

    def matcher(self, form, tools, answer=None, before="</think>", **use):
        return self.compiler.compile(
            reply_grammar(chat_prompt(form, before), self.vocabulary, ToolUse(tools, **use), answer)
        )

    def allowed(self, matcher):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error()
        return np.unpackbits(mask, count=VOCAB_SIZE, bitorder="little").nonzero()[0]

    def accepts(self, shared, text):
        matcher = shared.deep_copy()
        return all(
            token in self.allowed(matcher) and matcher.consume_token(token)
            for token in [*self.tokenizer.encode(text), END]
        )

    def ramble(self, shared, generator):
        """The marked text of a random reply, which favours markup so that it ends."""
        matcher, tokens = shared.deep_copy(), []
        weights = np.ones(VOCAB_SIZE)
        weights[self.tokenizer.encode('\n<>"]}1,')] = weights[END:] = 20
        phrases = [
            "\n</parameter>\n",
            f"</{DSML}parameter>\n",
            "null",
            "[1]",
            "12",
            "</function>",
            "\n<parameter=",
        ]
        phrases = list(map(self.tokenizer.encode, phrases))
        for _ in range(2000):
            phrase = generator.choice(phrases)
            if generator.random() < 0.3 and matcher.deep_copy().try_consume_tokens(phrase) == len(phrase):
                step = phrase
            else:
                allowed = self.allowed(matcher)
                step = [int(*generator.choices(allowed, cum_weights=weights[allowed].cumsum()))]
            if step == [END]:
                return self.vocabulary.control.mark(self.tokenizer.decode(tokens))
            assert matcher.consume_tokens(step)
            tokens += step
        pytest.fail(f"no end to {self.tokenizer.decode(tokens)!r}")


@pytest.fixture(scope="module", params=["text", "tokens", "special"])
def model(request, tmp_path_factory):
    """Its markers are no tokens, added tokens, or special tokens."""
    tokens = () if request.param == "text" else MARKUP_TOKENS
    return Model(tmp_path_factory.mktemp("grammars"), tokens, tokens if request.param == "special" else ())


@each_format
def test_required_allows_only_valid_calls(model, form):
    matcher = model.matcher(form, TOOLS, choice="required")
    assert model.accepts(matcher, form.write([GET])) and model.accepts(matcher, form.gap + form.write([TIME]))
    assert model.accepts(matcher, form.write([GET, TIME])) == (form is not LLAMA_3)
    bad = [("ge", {}), ("get", {"city": "a"}), ("get", {"city": "a", "days": 10}), ("get_time", {"x": 1})]
    for text in ["", "Hello", "So " + form.write([GET]), *(form.write([call]) for call in bad)]:
        assert not model.accepts(matcher, text), text


@each_format
@pytest.mark.parametrize("use", [{"name": "get"}, {"parallel": False}], ids=["named", "single"])
@with_tokens
def test_one_call(model, form, use):
    matcher = model.matcher(form, TOOLS, choice="required", **use)
    assert model.accepts(matcher, form.write([GET])) and not model.accepts(matcher, form.write([GET, GET]))
    assert model.accepts(matcher, form.write([TIME])) == ("name" not in use)


@each_format
def test_with_a_strict_tool_a_reply_is_words_or_ends_in_valid_calls(model, form):
    matcher, tag = model.matcher(form, STRICT), form.openers[0] if form.is_bare else ""
    for text in [
        "",
        "a < b {",
        form.write([GET]),
        tag + form.write([GET]),
        f"So <\n{tag}{form.write([GET])}",
    ]:
        assert model.accepts(matcher, text), text
    bad = form.write([("get", {"city": "a", "days": 0})])
    for text in [bad, f" {bad}", f"So {tag}{bad}", *(f"So {opener} x" for opener in form.openers)]:
        assert not model.accepts(matcher, text), text


def test_in_the_built_in_format_a_model_cannot_write_a_result(model):
    prompt = chat_prompt(HERMES)
    prompt.needs_grammar = True
    matcher = model.compiler.compile(reply_grammar(prompt, model.vocabulary, ToolUse(TOOLS), None))
    assert model.accepts(matcher, "<tool>3</tool>") and not model.accepts(matcher, "<tool_response>3")


def test_with_none_an_answer_cannot_begin_as_an_opener_that_is_text(model):
    matcher = model.matcher(HERMES, TOOLS, choice="none")
    assert model.accepts(matcher, "\n<tool_cal>") == bool(model.vocabulary.control.ids.get(HERMES.openers[0]))


def test_an_answer_must_follow_reasoning_in_which_a_call_may_be_drafted(model):
    matcher = model.matcher(HERMES, STRICT, before="<think>")
    assert model.accepts(matcher, "\nNo.") and not model.accepts(matcher, "\n")


@each_format
def test_with_none_no_call_can_be_opened(model, form):
    matcher = model.matcher(form, TOOLS, choice="none")
    assert model.accepts(matcher, "a < b {")
    for text in [form.write([GET]), *(f"So {opener}" for opener in form.openers)]:
        assert not model.accepts(matcher, text), text


@each_format
@pytest.mark.parametrize(("choice", "expected"), [("auto", [1, 1]), ("required", [1, 0]), ("none", [0, 1])])
def test_with_a_response_format_a_reply_is_calls_or_that_shape(model, form, choice, expected):
    matcher = model.matcher(form, TOOLS, ANSWER, choice=choice)
    texts = [form.write([GET]), '{"name": "get", "n": 1}', '{"name": "Ann", "n": 1}', '{"n": 0}', "Hello"]
    assert [model.accepts(matcher, text) for text in texts] == [*expected, expected[1], False, False]


@each_format
@pytest.mark.parametrize("schema", UNENFORCEABLE)
@with_tokens
def test_only_a_strict_tool_is_refused_for_its_schema(model, form, schema):
    with pytest.raises(ValueError, match="strict tool 'odd'"):
        model.matcher(form, [*TOOLS, tool("odd", strict=True, x=schema)])
    matcher = model.matcher(form, [*TOOLS, tool("odd", x=schema)], choice="required")
    assert model.accepts(matcher, form.write([("odd", {"y": [1], "z": "a"})]))
    assert not model.accepts(matcher, form.write([("get", {})]))


@pytest.mark.parametrize("form", [QWEN_XML, DEEPSEEK_V4], ids=["Qwen", "DSML"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"patternProperties": {"^a": STRING}},
        {"properties": {"a\nb": STRING}},
        {"properties": {"a": {"enum": ["</parameter>", f"</{DSML}parameter>"]}}},
    ],
)
def test_what_elements_cannot_ensure_is_refused(model, form, parameters):
    tools = [{"function": {"name": "odd", "strict": True, "parameters": parameters}}]
    model.matcher(HERMES, tools)
    with pytest.raises(ValueError, match=r"strict tool 'odd'.*cannot"):
        model.matcher(form, tools)


@pytest.mark.slow
@with_tokens
def test_schemas_that_are_too_large_together_do_not_refuse_lax_tools(model):
    tools = [tool(f"f{at}", x=COUNT | {"description": "x" * 2**20 + str(at)}) for at in range(5)]
    assert model.accepts(model.matcher(HERMES, tools, choice="required"), HERMES.write([("f4", {})]))


@with_tokens
def test_schemas_that_do_not_compile_together_refuse_only_strict_tools(model, monkeypatch):
    tried = []

    def take_one_schema(tokenizer, definition):
        tried.append(definition)
        matcher, fault = try_to_compile(tokenizer, definition)
        return matcher, "too many" if definition.count('"required"') > 1 else fault

    monkeypatch.setattr("farspan._text.constraints.compiler.try_to_compile", take_one_schema)
    tools = [tool("one", a=COUNT), tool("two", b=COUNT)]
    matcher = model.matcher(HERMES, tools, choice="required")
    assert model.accepts(matcher, HERMES.write([("one", {"c": 0})]))
    tried.clear()
    assert model.matcher(HERMES, tools, choice="required") is matcher and not tried
    with pytest.raises(ValueError, match="tools cannot be enforced: too many"):
        model.matcher(HERMES, [tool("one", strict=True, a=COUNT), tool("three", strict=True, b=COUNT)])


@with_tokens
def test_arguments_that_each_need_a_copy_of_a_large_schema_stop_at_the_limit(model):
    lists = {"type": "array", "items": {"$ref": "#/$defs/list"}}
    large = tool("f", **{f"x{at}": lists | {"maxItems": at} for at in range(200)})
    large["function"]["parameters"] |= {"description": "x" * 2**20, "$defs": {"list": {"type": "array"}}}
    assert model.accepts(model.matcher(QWEN_XML, [large], choice="required"), QWEN_XML.write([("f", {})]))
    large["function"]["strict"] = True
    with pytest.raises(ValueError, match=r"strict tool 'f'.*the schemas together are over the limit"):
        model.matcher(QWEN_XML, [large], choice="required")


def test_a_wide_cycle_of_references_is_not_followed_far():
    class Counted(dict):
        visits = 0

        def items(self):
            self.visits += 1
            return super().items()

    schema = Counted(anyOf=[{"$ref": "#"}] * 60_000)
    assert alternatives(schema, schema).types == set(TYPES) and schema.visits == 2


@pytest.mark.slow
@with_tokens
def test_the_number_of_tools_has_a_limit(model):
    tools = [tool(f"f{at}", **{f"x{at}": STRING}) for at in range(MAX_TOOLS + 1)]
    for form in (HERMES, QWEN_XML):
        assert model.accepts(
            model.matcher(form, tools[1:], choice="required"), form.write([("f7", {"x7": "a"})])
        )
    with pytest.raises(ValueError, match=f"limit .* {MAX_TOOLS}"):
        model.matcher(HERMES, tools, choice="required")


PROPERTIES = {
    "text": STRING,
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "day": {"type": "string", "format": "date"},
    "unit": {"enum": ["1", "null", "c"]},
    "mixed": {"enum": ["1", 2, None]},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "either": {"anyOf": [STRING, {"type": "integer", "minimum": 100, "maximum": 200}]},
    "some": {"anyOf": [STRING, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
    "flag": {"type": "boolean"},
    "size": {"type": "integer"},
    "count": {"$ref": "#/$defs/count"},
    "again": {"type": "array", "items": {"$ref": "#/properties/unit"}, "maxItems": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", [HERMES, QWEN_XML, DEEPSEEK_V4], ids=lambda form: form.name)
@pytest.mark.parametrize("key", PROPERTIES)
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(model, form, key):
    properties = {key: PROPERTIES[key], "unit": PROPERTIES["unit"]}
    schema = {"type": "object", "properties": properties, "required": [key], "$defs": {"count": COUNT}}
    tools = [{"function": {"name": "f", "strict": True, "parameters": schema}}]
    matcher, generator = model.matcher(form, tools, choice="required", parallel=False), random.Random(0)
    validator = jsonschema.Draft202012Validator(schema | {"additionalProperties": False})
    for _ in range(8):
        text = model.ramble(matcher, generator)
        _, content, [(_, given)] = parse_reply([text], form, tools, control=model.vocabulary.control)
        validator.validate(json.loads(given))
        assert not content


@each_format
@with_tokens
def test_the_parameters_may_be_a_reference(model, form):
    parameters = {"$ref": "#/$defs/all", "$defs": {"all": TOOLS[0]["function"]["parameters"]}}
    matcher = model.matcher(form, [{"function": {"name": "get", "strict": True, "parameters": parameters}}])
    assert model.accepts(matcher, form.write([GET]))
    assert not model.accepts(matcher, form.write([("get", {"city": "a"})]))


def test_trained_tokens_may_span_the_parts_of_a_grammar(real_model):
    tokenizer = Tokenizer(real_model)
    compiler = Compiler(tokenizer.vocabulary, len(tokenizer), [tokenizer.eos_token_id])
    for form in FORMATS:
        grammar = reply_grammar(chat_prompt(form), tokenizer.vocabulary, ToolUse(STRICT), None)
        matcher = compiler.compile(grammar).deep_copy()
        text = form.write([GET]) if form.is_bare else f"So:{form.gap}{form.write([GET, TIME])}"
        for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
            assert matcher.compute_bitmask()[token // 8] >> token % 8 & 1, (
                form.name,
                tokenizer.decode(token),
            )
            assert matcher.consume_token(token)


def test_a_grammar_is_made_only_where_one_is_needed(model):
    prompt = chat_prompt(HERMES)
    assert reply_grammar(prompt, model.vocabulary, ToolUse(), ANSWER) is ANSWER
    for tools, needs_grammar, expected in [(TOOLS, False, False), (STRICT, False, True), (TOOLS, True, True)]:
        prompt.tools, prompt.needs_grammar = [*tools, "a tool of a template's own form"], needs_grammar
        assert (default_grammar(prompt, model.vocabulary, None) is not None) == expected


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        ({"choice": "required"}, "no tools"),
        ({"tools": TOOLS, "choice": "required", "name": "put"}, "tool_choice.*'put'"),
        ({"tools": TOOLS, "name": "get"}, "tool_choice.*'auto'"),
        ({"tools": TOOLS, "choice": "any"}, "tool_choice.*'any'"),
        ({"tools": [tool("f", strict="yes")]}, r"tools\[0\].strict"),
    ],
)
def test_a_use_that_makes_no_sense_is_refused(use, cause):
    with pytest.raises(ValueError, match=cause):
        ToolUse(**use)
