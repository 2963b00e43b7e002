"""What the clients of other engines send, and what generation_config.json recommends."""

import json
import logging
import shutil

import pytest
from serving import HELLO, serving
from text_models import AB, scripted_model

from farspan import SamplingParams
from farspan._recommended import recommended_sampling

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETE: {"prompt": "Hello"}}
SEEDED = {"seed": 3, "max_tokens": 24, "ignore_eos": True}
DEFAULTS = [
    # llama.cpp
    {"cache_prompt": True, "id_slot": -1, "n_keep": 0, "n_probs": 0, "min_keep": 0, "grammar": ""},
    {"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "typical_p": 1.0, "top_n_sigma": -1},
    {"repeat_penalty": 1.0, "repeat_last_n": 64, "dry_multiplier": 0.0, "dry_base": 1.75},
    {"xtc_probability": 0, "xtc_threshold": 0.1, "logit_bias": [], "timings_per_token": True},
    # vLLM and SGLang
    {"priority": 0, "top_k": -1, "min_tokens": 0, "use_beam_search": False, "length_penalty": 1.0},
    {"echo": False, "include_stop_str_in_output": False, "spaces_between_special_tokens": True},
    {"bad_words": [], "request_id": "a", "stream_options": {"continuous_usage_stats": False}},
    {"separate_reasoning": True, "stream_reasoning": True, "no_stop_trim": False, "rid": "a"},
    {"allowed_token_ids": [], "logits_processors": [], "stop_regex": [], "parse_tool_calls": True},
    # Ollama, LM Studio, OpenAI and web forms
    {"keep_alive": "5m", "format": "", "options": {"num_ctx": 4096, "num_gpu": 0, "tfs_z": 1}, "ttl": 300},
    {"verbosity": "low", "prompt_cache_retention": "24h", "best_of": 1, "store": False},
    {"stop": ["", None], "logit_bias": {"5": 0}, "extra_body": {}, "n": 1.0},
]


def tokens(server, path, **fields):
    response = server.fetch(path, PROMPTS[path] | {"return_token_ids": True} | fields)
    assert response.status == 200, response.text
    return json.loads(response.text)["choices"][0]["token_ids"]


@pytest.mark.parametrize("path", PROMPTS)
def test_values_that_ask_for_nothing_change_nothing(server, path):
    plain = tokens(server, path, **SEEDED)
    for fields in DEFAULTS:
        assert tokens(server, path, **SEEDED, **fields) == plain, fields


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 5}, {"repetition_penalty": 5}),
        ({"top_k": 2.0}, {"top_k": 2}),
        ({"thinking": {"type": "disabled", "budget_tokens": 0}}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "none", "exclude": True}}, {"enable_thinking": False}),
        ({"logit_bias": [["a", 100], [98, False]]}, {"logit_bias": {"97": 100, "98": -100}}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"options": {"temperature": 0}}, {"temperature": 0}),
        ({"extra_body": {"top_k": 2}}, {"top_k": 2}),
        ({"max_tokens": None, "n_predict": 5}, {"max_tokens": 5}),
        ({"max_tokens": None, "options": {"num_predict": 5}}, {"max_tokens": 5}),
    ],
)
def test_other_spellings_take_effect(server, theirs, ours):
    answer = tokens(server, CHAT, **SEEDED | theirs)
    assert answer == tokens(server, CHAT, **SEEDED | ours) != tokens(server, CHAT, **SEEDED)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"max_tokens": 5, "n_predict": 6}, "max_tokens"),
        ({"top_k": 2.5}, "top_k"),
    ],
)
def test_values_that_ask_for_more_are_refused_by_name(server, fields, param):
    response = server.fetch(CHAT, PROMPTS[CHAT] | fields)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, param)


def test_a_seed_of_minus_one_is_random(server):
    assert len({tuple(tokens(server, COMPLETE, **SEEDED | {"seed": -1})) for _ in range(3)}) == 3
    params = SamplingParams(max_tokens=24, ignore_eos=True)
    params.seed = -1
    outs = server.llm.generate(["Hello"] * 3, params, use_tqdm=False)
    assert len({tuple(out["token_ids"]) for out in outs}) == 3
    assert SamplingParams(seed=-1, max_tokens=-1) == SamplingParams(seed=None, max_tokens=None)


def test_a_limit_of_minus_one_is_no_limit(tmp_path):
    scripted_model(tmp_path, [AB])
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "max_new_tokens": 7}))
    with serving(tmp_path, max_model_len=64) as server:
        assert len(tokens(server, CHAT)) == 7
        for name in ("max_tokens", "max_completion_tokens", "n_predict"):
            for path in PROMPTS:
                usage = json.loads(server.fetch(path, PROMPTS[path] | {name: -1}).text)["usage"]
                assert usage["total_tokens"] == 64
        assert len(tokens(server, CHAT, max_completion_tokens=-1, max_tokens=9)) == 9


def test_half_an_emoji_becomes_a_replacement_character(server):
    def conversation(mark):
        tool = {"type": "function", "function": {"name": "f", "parameters": {mark: [mark]}}}
        return {"messages": [*HELLO, {"role": "tool", "content": f"notes {mark}"}], "tools": [tool]}

    assert tokens(server, CHAT, **SEEDED, **conversation("\ud83d")) == tokens(
        server, CHAT, **SEEDED, **conversation("\ufffd")
    )
    body = {"prompt": "\ud83da\ude00😀\\ud83d", "echo": True, "max_tokens": 0}
    for sent in (
        json.dumps(body).encode(),
        json.dumps(body, ensure_ascii=False).encode("utf-8", "surrogatepass"),
    ):
        assert json.loads(server.fetch(COMPLETE, sent).text)["choices"][0]["text"] == "\ufffda\ufffd😀\\ud83d"


def test_a_config_that_does_not_sample_keeps_its_penalty(chat_model, server, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, "repetition_penalty": 5}))
    with serving(folder) as greedy:
        for given, meant in [({}, {"temperature": 0}), ({"top_k": 9}, {"top_k": 9})]:
            expected = tokens(server, CHAT, **SEEDED, **meant, repetition_penalty=5)
            assert (
                tokens(greedy, CHAT, **SEEDED, **given) == expected != tokens(server, CHAT, **SEEDED, **meant)
            )


def test_each_key_of_a_generation_config_is_used_or_named(tmp_path, caplog):
    settings = {"top_k": 20.0, "presence_penalty": 1.5, "max_new_tokens": 9, "stop_strings": ["a"]}
    settings |= {"num_beams": 1, "suppress_tokens": [], "no_repeat_ngram_size": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with caplog.at_level(logging.WARNING):
        chosen = recommended_sampling(tmp_path)
    assert chosen == {"top_k": 20, "presence_penalty": 1.5, "max_tokens": 9, "stop": ["a"], "do_sample": None}
    [warning] = caplog.messages
    assert "sets no_repeat_ngram_size, which is not supported" in warning
