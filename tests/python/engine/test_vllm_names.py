"""What vLLM's scripts use, with the import changed."""

import copy
import dataclasses
import importlib
import json
import math
import pickle

import pytest
from text_models import END, scripted_model, with_tokenizer

import farspan
from farspan import LLM, RequestOutput, SamplingParams, TextPrompt, TokensPrompt

LONG = list(range(250)) + list(range(60))


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(model=str(folder), threads=1) as llm:
        yield llm


def test_an_output_has_attributes_beside_its_keys(llm):
    params = SamplingParams(seed=1, max_tokens=20, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    output, other = llm.generate(["Hi", [72, 105]], params, use_tqdm=False)
    [choice] = output.outputs
    assert isinstance(output, RequestOutput) and output.finished and output.request_id != other.request_id
    assert (output.prompt, other.prompt, output.prompt_token_ids) == ("Hi", None, [72, 105])
    assert (choice.index, choice.text, choice.token_ids) == (0, output["text"], output["token_ids"])
    assert (choice.finish_reason, choice.stop_reason, output.num_cached_tokens) == ("length", None, 0)
    assert output.prompt_logprobs[0] is None and output.prompt_logprobs[1][105].decoded_token == "i"
    chosen = [row[token] for token, row in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert math.isclose(choice.cumulative_logprob, sum(one.logprob for one in chosen))
    assert None in {one.rank for one in chosen}
    for row, plain in zip(choice.logprobs, output["logprobs"], strict=True):
        assert {token: one.logprob for token, one in row.items()} == plain
        assert [row[token].rank for token in sorted(plain, key=plain.get, reverse=True)[:2]] == [1, 2]

    assert json.loads(json.dumps(output))["text"] == choice.text
    for twin in (pickle.loads(pickle.dumps(output)), copy.deepcopy(output)):
        assert twin == output and twin.outputs == output.outputs


def test_listed_tokens_are_scored_in_place_of_the_best(llm):
    [everything] = llm.generate("Hi", SamplingParams(seed=1, max_tokens=3, logprobs=320), use_tqdm=False)
    [listed] = llm.generate("Hi", SamplingParams(seed=1, max_tokens=3, logprob_token_ids=[9, 5, 9]), False)
    rows = zip(everything["token_ids"], everything["logprobs"], strict=True)
    assert listed["logprobs"] == [{token: row[token] for token in (chosen, 9, 5)} for chosen, row in rows]
    assert listed.outputs[0].logprobs[0][9].rank is None


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("sampling_params", ["SamplingParams", "StructuredOutputsParams"]),
        ("inputs", ["TextPrompt", "TokensPrompt"]),
        ("outputs", ["CompletionOutput", "RequestOutput"]),
    ],
)
def test_names_are_also_in_vllms_modules(module, names):
    theirs = importlib.import_module(f"farspan.{module}")
    assert all(getattr(theirs, name) is getattr(farspan, name) for name in names)


def test_prompts_may_be_dicts(llm):
    params = SamplingParams(temperature=0, max_tokens=5)
    [expected] = llm.generate("Hi", params, use_tqdm=False)
    prompts = [{"prompt": "Hi"}, TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=[72, 105])]
    assert llm.generate(prompts, params, use_tqdm=False) == [expected] * 3
    assert llm.generate({"prompt_token_ids": llm.get_tokenizer().encode("Hi")}, params, False) == [expected]
    for prompt, words in [
        ({"prompt": "Hi", "multi_modal_data": {}}, "multi_modal_data"),
        ({}, "prompt_token_ids"),
    ]:
        with pytest.raises(ValueError, match=words):
            llm.generate(prompt)


def test_a_salt_keeps_prefixes_apart(llm):
    prompts = [{"prompt_token_ids": LONG, "cache_salt": salt} for salt in "aba"]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 256]


def test_choices_share_the_prompts_pages_and_count_up_from_the_seed(folder):
    params = SamplingParams(n=4, seed=7, max_tokens=6, ignore_eos=True, prompt_logprobs=0)
    with LLM(folder, threads=1) as llm:
        output, short = llm.generate([LONG, [1]], params, use_tqdm=False)
        assert llm.stats()["cached_tokens"] == 3 * 256
        alone = llm.generate(
            [LONG] * 4, [dataclasses.replace(params, n=1, seed=7 + i) for i in range(4)], False
        )
        with pytest.raises(ValueError, match="n must be 1 in a stream"):
            llm.stream(LONG, params)
    assert [choice.token_ids for choice in output.outputs] == [one["token_ids"] for one in alone]
    assert output == alone[0] and [choice.index for choice in short.outputs] == [0, 1, 2, 3]


def test_the_engines_seed_repeats_a_script(folder):
    def script(seed):
        with LLM(folder, threads=1, seed=seed) as llm:
            return [
                one["token_ids"] for one in llm.generate(["a", "a"], SamplingParams(ignore_eos=True), False)
            ]

    first, second = script(0)
    assert first != second and script(0) == [first, second] != script(1)


@pytest.mark.parametrize(
    ("sampling", "text", "stop_reason"),
    [
        ({}, "xy.z", None),
        ({"min_tokens": 5}, "xy.zxy.z", None),
        ({"stop": "."}, "xy", "."),
        ({"stop": "y.", "include_stop_str_in_output": True}, "xy.", "y."),
        ({"stop": "y.", "min_tokens": 5}, "xy.zx", "y."),
        ({"stop_token_ids": [46]}, "xy", 46),
        ({"stop_token_ids": [46], "include_stop_str_in_output": True}, "xy.", 46),
        ({"bad_words": ["y.z"]}, "xy.xy.xy.x", None),
        ({"allowed_token_ids": [120, 121]}, "xyxyxyxyxy", None),
    ],
)
def test_what_ends_an_answer(tmp_path, sampling, text, stop_reason):
    with LLM(scripted_model(tmp_path, [*b"xy.z", END]), threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=10, logit_bias={"120": 1}, **sampling)
        [choice] = llm.generate("Go", params, use_tqdm=False)[0].outputs
    assert (choice.text, choice.stop_reason) == (text, stop_reason)


@pytest.mark.parametrize(
    ("sampling", "words"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"min_tokens": 65}, "min_tokens must be at most max_tokens"),
        ({"logit_bias": {"a": 1}}, "logit_bias: a token id"),
        ({"logit_bias": {1: 1, "1": 2}}, "twice"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must be from -100 to 100"),
        ({"allowed_token_ids": []}, "allowed_token_ids must be a list of 1 to"),
        ({"bad_words": "word"}, "bad_words must be a list"),
        ({"bad_words": [""]}, r"bad_words\[0\]"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"structured_outputs": {"regex": "a"}}, "a StructuredOutputsParams"),
        ({"best_of": 3}, "best_of is not supported.*use n"),
    ],
)
def test_bad_sampling_is_refused_by_name(sampling, words):
    with pytest.raises(ValueError, match=words):
        SamplingParams(**sampling)


def test_keywords_that_mean_nothing_here_get_one_line(folder, caplog):
    theirs = {"trust_remote_code": True, "swap_space": 4, "tokenizer_mode": "auto"}
    drafts = {"method": "ngram", "num_speculative_tokens": 5}
    with LLM(folder, threads=1, kv_cache_memory_bytes=2**20, speculative_config=drafts, **theirs) as llm:
        assert caplog.messages == [
            "farspan: these are ignored: swap_space, tokenizer_mode, trust_remote_code"
        ]
        assert llm.info()["kv_capacity_tokens"] * llm.info()["kv_bytes_per_token"] <= 2**20
        params = [SamplingParams(detokenize=True, skip_clone=True, allowed_token_ids=[7]) for _ in range(3)]
        llm.generate(["a"] * 3, params, use_tqdm=False)
        assert caplog.messages[1:] == ["farspan: these are ignored: detokenize, skip_clone"]
        assert llm.stats()["accepted_drafts"] > 0


def test_other_keywords_are_errors(llm, folder):
    for call in (
        lambda **given: LLM(folder, **given),
        SamplingParams,
        lambda **given: llm.generate("a", **given),
    ):
        with pytest.raises(TypeError, match="trust_remote_cod"):
            call(trust_remote_cod=True)
    with pytest.raises(ValueError, match=r"rope_scaling is not supported.*hf_overrides"):
        LLM(folder, rope_scaling={"rope_type": "yarn"})
    with pytest.raises(ValueError, match="lora_request is not supported"):
        llm.chat([{"role": "user", "content": "Hi"}], lora_request=object())
