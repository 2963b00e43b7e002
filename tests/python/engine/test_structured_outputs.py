"""Schemas, patterns and grammars. The model is random, so only the masks can give its answers a shape."""

import gc
import json
import random
import re
import shutil

import jsonschema
import pytest
from checkpoints import FULL, LINEAR
from draft_heads import ModelWithHead
from gguf_files import random_gguf
from gguf_vocabularies import tokenizer_keys
from text_models import (
    END,
    added_tokens,
    scripted_model,
    with_tokenizer,
    write_byte_tokenizer,
    write_piece_tokenizer,
)

from farspan import LLM, ConstraintError, SamplingParams, StructuredOutputsParams
from farspan._text.constraints.grammar import MAX_GRAMMAR_BYTES, MAX_RULES
from farspan._text.constraints.structured import grammar_of
from farspan._text.tools.lark import schema_grammar

THINK, END_THINK = 260, 261
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "kind": {"enum": ["cat", "dück <|end|>"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "kind", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"type": "boolean"}, {"type": "string", "format": "date"}]}},
}
QUESTION = [{"role": "user", "content": "Who?"}]


def shaped(shape, **sampling):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**shape), **{"max_tokens": 400} | sampling
    )


def answers(llm, shape, **sampling):
    [output] = llm.generate("Hello", shaped(shape, n=12, seed=0, **sampling), use_tqdm=False)
    assert {choice.finish_reason for choice in output.outputs} == {"stop"}
    return [choice.text for choice in output.outputs]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    markers = added_tokens(["<think>", "</think>"])
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("shaped"), added_tokens_decoder=markers)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1) as llm:
        yield llm


@pytest.mark.parametrize("schema", [RECORD, json.dumps(RECORD)])
def test_answers_fit_their_schema(llm, schema):
    texts = answers(llm, {"json": schema})
    assert len(set(texts)) == len(texts)
    for text in texts:
        jsonschema.validate(json.loads(text), RECORD, format_checker=jsonschema.FormatChecker())


def test_any_object_and_any_json(llm):
    eager = {ord(char): 7 for char in '"}]'}
    assert all(
        isinstance(json.loads(text), dict) for text in answers(llm, {"json_object": True}, logit_bias=eager)
    )
    values = map(json.loads, answers(llm, {"json": {}}, logit_bias={ord('"'): 3, ord("}"): 7, END: 7}))
    assert len({type(value) for value in values}) > 1


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r"\d{3}/[a-cé]+\n(x|\\)"}, r"[0-9]{3}/[a-cé]+\n(x|\\)"),
        ({"regex": ""}, ""),
        ({"choice": ["yes", 'yes, "sir"\n', "いいえ 🙂", "a.*"]}, r'yes|yes, "sir"\n|いいえ 🙂|a\.\*'),
        ({"choice": [f"n{number}" for number in range(5000)]}, r"n\d{1,4}"),
        ({"grammar": 'start: "(" start ")" | /[ab]/'}, r"\(*[ab]\)*"),
        ({"choice": ["a\x7f"]}, "a\x7f"),
        ({"grammar": '?start: "a"'}, "a"),
        ({"grammar": 'root ::= "SELECT " col\ncol ::= "a" | [0-9] "b"'}, r"SELECT (a|\db)"),
    ],
)
def test_answers_match(llm, shape, pattern):
    assert all(re.fullmatch(pattern, text) for text in answers(llm, shape))


def accepts(llm, shape, text):
    grammar = grammar_of(StructuredOutputsParams(**shape))
    matcher, tokens = llm.runner.compiler("a test").compile(grammar).deep_copy(), [*text.encode()]
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("shape", "valid", "invalid"),
    [
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, "cats", "cat"),
        ({"grammar": 'root ::= root0 "bc"\nroot0 ::= "a" | "ab"'}, "abc", "ab"),
        ({"grammar": 'root ::= "(" root ")" | .'}, "(\n)", "(\n"),
        ({"json": {"type": "array"}, "whitespace_pattern": r"\s{1,20}"}, "[\r\n\t 1]", "[\u20031]"),
        ({"json": {"type": "array"}, "whitespace_pattern": r"[\s]?"}, "[ 1]", "[\f1]"),
        ({"json": {"type": "integer", "minimum": 2**53 + 1}}, str(2**54), str(2**53)),
        ({"json": {"type": "integer", "maximum": 2**53 + 3}}, str(2**53), str(2**53 + 4)),
        ({"json": {"type": "array", "uniqueItems": False}}, "[1, 1]", "1"),
        ({"json": {"type": "object", "propertyNames": {"type": "string"}}}, '{"a": 1}', "1"),
        ({"json": {"$ref": "#/own/a", "own": {"a": {"properties": {"a": {}}}}}}, '{"a": 1}', '{"b": 1}'),
    ],
)
def test_a_shape_means_what_its_syntax_says(llm, shape, valid, invalid):
    assert accepts(llm, shape, valid) and not accepts(llm, shape, invalid)


def test_long_chains_of_references_overflow_no_stack(llm):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(10_000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"10000": {"const": 7}}}
    assert set(answers(llm, {"json": schema})) == {"7"}
    rules = "".join(f"r{at}: r{at + 1}\n" for at in range(10_000))
    assert set(answers(llm, {"grammar": f'start: r0\n{rules}r10000: "a"'})) == {"a"}
    assert schema_grammar(schema)


@pytest.mark.parametrize("shape", [{"grammar": 'start: "a" start'}, {"regex": "[xy]a{1000000000}"}])
def test_a_grammar_that_passes_a_limit_at_a_token_fails_and_does_not_let_go(llm, shape):
    with pytest.raises(ConstraintError, match="too complex") as failure:
        llm.generate("Hello", shaped(shape, max_tokens=9), use_tqdm=False)
    assert re.fullmatch("[xy]?a*", failure.value.outputs[0]["text"])


def test_a_grammars_text_that_spells_a_control_token_stays_text(llm):
    text = "a <|end|> <think>b"
    [output] = llm.generate("Hello", shaped({"choice": [text]}), use_tqdm=False)
    assert output["text"] == text and output["token_ids"][-1] == END
    assert not {END, THINK} & set(output["token_ids"][:-1])


def test_a_shape_is_read_when_it_is_made(llm):
    schema = {"const": 1}
    params = shaped({"json": schema})
    schema["const"] = 2
    assert llm.generate("Hello", params, use_tqdm=False)[0]["text"] == "1"
    with pytest.raises(AttributeError):
        params.structured_outputs.json = schema


def test_options_of_json(llm):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    assert set(answers(llm, {"json": schema})) == {'{"a": null}'}
    closed = {"json": {"allOf": [schema]}, "disable_additional_properties": True}
    assert set(answers(llm, closed)) == {'{"a": null}'}
    spaced = answers(
        llm, {"json": schema | {"additionalProperties": False}, "whitespace_pattern": r"\t{1,2}"}
    )
    assert {text.replace("\t", "") for text in spaced} == {'{"a":null}'} and len(set(spaced)) > 1


@pytest.mark.parametrize(
    "more",
    [
        {"required": ["a", "b"]},
        {"minProperties": 2},
        {"allOf": [{"properties": {"b": {"const": 1}}, "required": ["b"]}]},
        {"anyOf": [{"properties": {"b": {"const": 1}}, "required": ["b"]}]},
        {"$ref": "#/$defs/b", "$defs": {"b": {"properties": {"b": {"const": 1}}, "required": ["b"]}}},
        {"const": {"a": None, "b": 1}},
    ],
)
def test_an_object_stays_open_where_its_schema_needs_that(llm, more):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]} | more
    for text in answers(llm, {"json": schema}, logit_bias={ord('"'): 20, ord("}"): 9}):
        jsonschema.validate(json.loads(text), schema)


def test_a_tokenizer_that_adds_a_space_adds_none_to_the_answer(tiny_model, tmp_path):
    with LLM(write_piece_tokenizer(shutil.copytree(tiny_model, tmp_path / "pieces")), threads=1) as llm:
        assert set(answers(llm, {"regex": "a b( a|é)"}, logit_bias={0xC3: 1})) == {"a b a", "a bé"}


def test_forced_tokens_take_few_steps_and_drafts_batches_and_hooks_change_nothing(llm, folder):
    params = shaped({"json": RECORD}, seed=3, logprobs=2)
    before = llm.stats()["steps"]
    [alone] = llm.generate("Hello", params, use_tqdm=False)
    assert llm.stats()["steps"] - before < len(alone["token_ids"]) / 2

    before = llm.stats()["drafted_tokens"]
    with llm.hook("logits", lambda *tap: None):  # No draft is tried under a hook.
        assert llm.generate("Hello", params, use_tqdm=False) == [alone]
    assert llm.stats()["drafted_tokens"] == before
    with LLM(folder, threads=1, speculative="ngram", max_num_batched_tokens=5) as other:
        batch = other.generate(
            ["Hi", "Hello", "Ho"], [shaped({"regex": "(ab){30}"}), params, SamplingParams()], False
        )
    assert batch[1] == alone


def test_a_constraint_depends_on_the_tokens_alone(llm):
    """The engine goes back after an abandoned step, and a GPU asks about drafts that may be wrong."""
    generator = random.Random(1)
    for shape in ({"json": RECORD}, {"grammar": 'start: word "!"\nword[max_tokens=30]: /[a-z]{9}/'}):
        params = shaped(shape, seed=1, thinking_token_budget=3, logit_bias={THINK: 100})
        prompt = llm.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
        ids = llm.generate(prompt, params, use_tqdm=False)[0]["token_ids"]
        new = llm.runner.rules_for(
            prompt, params, grammar=grammar_of(params.structured_outputs)
        ).new_constraint
        kept = new()
        for _ in range(60):
            tokens = ids[: generator.randrange(len(ids))] + generator.choice([[], [], [0, 97]])
            packed = b"".join(token.to_bytes(4, "little") for token in tokens)
            assert kept.allowed_after(packed) == new().allowed_after(packed)


def test_the_grammar_starts_when_the_reasoning_ends(llm):
    def chat(**sampling):
        biases = {THINK: 100, END: -100}
        params = SamplingParams(
            seed=2, logit_bias=biases, bad_words=["<think><think>"], thinking_token_budget=9, **sampling
        )
        return llm.chat(QUESTION, params, use_tqdm=False)[0]

    free, bound = chat(), chat(structured_outputs=StructuredOutputsParams(choice=["cat", "dog"]))
    assert (free["token_ids"][0], free["token_ids"].index(END_THINK)) == (THINK, 10)
    assert bound["token_ids"][:11] == free["token_ids"][:11]
    assert re.fullmatch(r"\n?(cat|dog)", bound["text"].rpartition("</think>")[2])


def test_a_reply_may_skip_the_reasoning_but_not_the_answer(llm):
    shape = {"choice": ["cat"]}
    assert llm.chat(QUESTION, shaped(shape, logit_bias={THINK: -100}), False)[0]["text"] == "cat"
    eager = shaped(shape, logit_bias={END: 100, END_THINK: 50, 10: -100})
    assert llm.generate("Well?<think>\n", eager, False)[0]["text"] == "</think>cat"
    assert llm.generate("Well?", shaped(shape, logit_bias={THINK: 100}), False)[0]["text"] == "cat"


@pytest.mark.parametrize(("budget", "reasoning"), [(None, "abc"), (2, "ab"), (0, ""), (5, "abc")])
def test_markers_of_reasoning_may_be_text(tmp_path, budget, reasoning):
    with LLM(scripted_model(tmp_path, [*b"abc</think>"]), threads=1) as llm:
        params = shaped(
            {"choice": ["dog"]}, temperature=0, thinking_token_budget=budget, logit_bias={10: -100}
        )
        [output] = llm.generate([*b"<think>\n"], params, use_tqdm=False)
    assert output["text"] == f"{reasoning}</think>dog"


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (
            {"json": {"type": "array", "uniqueItems": True}},
            r"structured_outputs.json cannot be enforced.*uniqueItems",
        ),
        ({"json": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "cannot be enforced.*not"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf.*Use anyOf"),
        ({"json": {"enum": [1, {"a": [2**53 + 1]}]}}, r"enum has an integer beyond 2\^53"),
        ({"json": {"type": "object", "minProperties": 2}}, "cannot be enforced: minProperties"),
        ({"json_object": True, "whitespace_pattern": "[ |]"}, "whitespace_pattern must .* only spaces"),
        ({"grammar": "start: " + '("a")' * MAX_RULES}, f"the limit is {MAX_RULES}"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json": '{"a":'}, "json must be a JSON Schema, but is not valid JSON"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": '{"items":' * 500 + "{}" + "}" * 500}, "structured_outputs.json"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": [1]}, "which is an object"),
        ({"json": {"title": "x" * MAX_GRAMMAR_BYTES}}, f"the limit is {MAX_GRAMMAR_BYTES}"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced"),
        ({"regex": "(" * 5000 + ")" * 5000}, "regex cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced.*missing"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "structured_outputs.grammar"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"grammar": " "}, "Lark's syntax or in GBNF"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "ab"}, "one or more strings"),
        ({"choice": ["a", 1]}, r"choice\[1\]"),
        ({}, "exactly one of .* got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"regex": "a", "whitespace_pattern": " "}, "are for JSON"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(llm, shape, words):
    with pytest.raises(ValueError, match=words) as refusal:
        llm.generate("Hello", shaped(shape), use_tqdm=False)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 600


def test_a_grammar_needs_a_tokenizer_and_an_end(llm, tiny_model):
    with pytest.raises(ValueError, match=r"ignore_eos cannot be used with structured_outputs.regex"):
        llm.generate("Hello", shaped({"regex": "a"}, ignore_eos=True))
    with LLM(tiny_model, threads=1) as bare, pytest.raises(ValueError, match="regex needs a tokenizer"):
        bare.generate([1], shaped({"regex": "a"}))


def test_constraints_that_contradict_each_other_fail_only_their_request(llm):
    params = [shaped({"regex": "xy"}), shaped({"regex": "xy"}, bad_words=["y"])]
    with pytest.raises(ConstraintError, match=r"prompts\[1\]: .*no next token") as failure:
        llm.generate(["a", "b"], params, use_tqdm=False)
    assert [(one["text"], one["finish_reason"]) for one in failure.value.outputs] == [
        ("xy", "stop"),
        ("x", "error"),
    ]
    del failure
    gc.collect()
    assert not llm.runner.engine.constraints


def test_the_command_line_takes_each_shape(cli, folder, tmp_path):
    def run(*flags):
        return cli("run", folder, "Hi", "--raw", "--threads", 1, "--temperature", 1, *flags).out.removesuffix(
            "\n"
        )

    (tmp_path / "schema.json").write_text("\ufeff" + json.dumps(RECORD, indent=1), newline="\r\n")
    (tmp_path / "g.gbnf").write_text('\ufeffroot ::= "a" b\nb ::= "b"\n', newline="\r\n")
    jsonschema.validate(json.loads(run("--json-schema", tmp_path / "schema.json")), RECORD)
    assert run("--json-schema", '{"const": 7}') == "7"
    assert run("--json-object", "--logit-bias", '{"125": 100}') == "{}"
    assert run("--choice", "x", "--choice", "y", "--bad-words", "y") == "x"
    assert (
        run("--grammar", tmp_path / "g.gbnf")
        == run("--grammar", 'start: "ab"')
        == run("--regex", "ab")
        == "ab"
    )
    assert "missing.json" in cli("run", folder, "Hi", "--json-schema", "missing.json", status=2).err
    assert "not allowed with" in cli("run", folder, "Hi", "--regex", "a", "--json-object", status=2).err


def test_the_models_own_stop_strings_cut_no_shape(cli, tmp_path):
    scripted_model(tmp_path, [*b"a.b", END])
    (tmp_path / "generation_config.json").write_text('{"stop_strings": ["."]}')
    command = "run", tmp_path, "Hi", "--raw", "--threads", 1
    assert cli(*command).out == cli(*command, "--choice", "a.b", "--stop", ".").out == "a\n"
    assert cli(*command, "--choice", "a.b").out == "a.b\n"


@pytest.mark.parametrize("speculative", [None, "ngram", "mtp"])
def test_a_recurrent_state_goes_back_behind_forced_tokens_and_drafts(tmp_path, speculative):
    pair = ModelWithHead("qwen3_5_text", num_hidden_layers=8, layer_types=[LINEAR, FULL] * 4)
    pair.make_predictable(0.9, 0.35)
    params = [
        shaped({"json": RECORD}, seed=3, logprobs=2),
        shaped({"regex": "(hello [a-z ]{9}){9}"}, temperature=0, logprobs=2),
    ]
    with LLM(write_byte_tokenizer(pair.save(tmp_path)), threads=1, speculative=speculative) as llm:
        with llm.hook("logits", lambda *tap: None):  # No draft is tried under a hook.
            alone = [llm.generate("Hello", one, use_tqdm=False)[0] for one in params]
        assert llm.generate(["Hello"] * 2, params, use_tqdm=False) == alone
        assert (llm.stats()["accepted_drafts"] > 0) == (speculative is not None)


def test_ids_that_only_fill_a_gguf_files_vocabulary_spell_nothing(tmp_path):
    keys = tokenizer_keys(write_byte_tokenizer(tmp_path / "tokenizer"), padded_to=320)
    with LLM(random_gguf("qwen3", tmp_path / "model.gguf", keys=keys), threads=1) as llm:
        for text in answers(llm, {"regex": r"[\[\]A-Z0-9]{20}"}, logit_bias={300: 50}):
            assert len(text) == 20
