"""What a model with recurrent state computes again, in memory and from the disk after a restart."""

import random
import re

import pytest
from checkpoints import random_checkpoint

from farspan import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=40, logprobs=3)
INTERVAL = 4096


def text(count, seed):
    return random.Random(seed).choices(range(320), k=count)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_checkpoint("qwen3_5_text", tmp_path_factory.mktemp("hybrid"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def cold(model):
    with LLM(model, threads=1, enable_prefix_caching=False) as llm:
        yield llm


def answer(llm, prompt):
    return llm.generate([prompt], PARAMS, use_tqdm=False)[0]


def minimum_of(model, **options):
    with pytest.raises(ValueError, match="recurrent state") as refusal:
        LLM(model, kv_memory=1, **options)
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


@pytest.fixture(params=["memory", "disk", "disk, in the least memory"])
def computed(request, model, cold, tmp_path):
    """Answers a prompt, checks the bits, and returns how many of its tokens were computed."""
    options = {"threads": 1} | ({"kv_dir": tmp_path} if "disk" in request.param else {})
    if "least" in request.param:
        options["kv_memory"] = minimum_of(model, **options)
    engines = [LLM(model, **options)]

    def run(prompt):
        if "kv_dir" in options:
            engines.pop().close()
            engines.append(LLM(model, **options))
        warm, expected = answer(engines[0], prompt), answer(cold, prompt)
        assert (warm["token_ids"], warm["logprobs"]) == (expected["token_ids"], expected["logprobs"])
        return len(prompt) - warm["cached_tokens"]

    yield run
    engines[0].close()


def test_the_next_turn_though_its_reasoning_is_dropped(computed):
    history, opens_reasoning = text(638, 0), text(4, 1)
    computed(history + opens_reasoning)
    for turn in range(2, 5):
        history += text(200, turn)
        assert computed(history + opens_reasoning) < 204 + 128


def test_the_same_prompt_and_a_new_question(computed):
    document = text(1000, 0)
    computed(document + text(200, 1))
    assert computed(document + text(200, 1)) <= 128
    assert computed(document + text(200, 2)) <= 200 + 512
    assert computed(document + text(20, 3)) < 20 + 128


def test_a_system_prompt_that_was_seen_twice(computed):
    system = text(500, 0)
    assert [computed(system + text(600, seed)) for seed in (1, 2, 3)] == [1100, 1100, 600 + 500 % 128]


def test_an_edit(computed):
    prompt = text(INTERVAL + 700, 0)
    computed(prompt)
    prompt[INTERVAL + 100] += 1
    assert computed(prompt) == 700


def test_snapshots_count_in_the_budget_and_give_way_to_a_request(model, cold):
    budget = minimum_of(model) + 400_000
    with LLM(model, threads=1, kv_memory=budget) as llm:
        answer(llm, text(700, 0))
        assert answer(llm, text(700, 0))["cached_tokens"] > 0
        # There are five full pages and two snapshots. The minimum is one page and two states.
        page = 128 * llm.info()["kv_bytes_per_token"]
        assert llm.stats()["kv_bytes"]["memory"] == minimum_of(model) + 4 * page
        longest = text(llm.info()["kv_capacity_tokens"] - PARAMS.max_tokens, 0)
        assert answer(llm, longest)["logprobs"] == answer(cold, longest)["logprobs"]
        assert llm.stats()["kv_bytes"]["memory"] <= budget


def test_plan_names_a_budget_in_which_the_next_turn_is_reused(cli, tmp_path):
    random_checkpoint("qwen3_5_text", tmp_path, linear_key_head_dim=128, linear_value_head_dim=256)
    notes = cli("plan", tmp_path, "--context", "700", "--kv-memory", "1MiB").out
    for_one_request, for_turns = re.findall(r"--kv-memory (\w+)", notes)
    for budget, cached in (for_one_request, 0), (for_turns, 256):
        notes = cli("plan", tmp_path, "--context", "700", "--kv-memory", budget).out
        assert ("read it again" in notes) == (cached == 0)
        with LLM(tmp_path, threads=1, kv_memory=budget) as llm:
            answer(llm, text(380, 0) + text(4, 1))
            assert answer(llm, text(380, 0) + text(200, 2))["cached_tokens"] == cached


def test_a_full_disk_keeps_the_snapshots_that_conversations_need_next(model, tmp_path, caplog):
    histories = [text(1000, 0), text(1000, 1)]
    for turn in range(8):
        for history in histories:
            with LLM(model, threads=1, kv_dir=tmp_path, kv_disk=2_700_000) as llm:
                out = answer(llm, history)
                assert turn == 0 or len(history) - out["cached_tokens"] < 600 + 128
                assert llm.stats()["kv_bytes"]["disk"] <= 2_700_000
            history += text(600, len(history))
    assert len(list(tmp_path.rglob("*.tail"))) < 2 * 8 * 2
    assert not caplog.records


def test_a_damaged_snapshot_is_a_miss(model, cold, tmp_path):
    prompt = text(700, 0)
    with LLM(model, threads=1, kv_dir=tmp_path) as llm:
        answer(llm, prompt)
    for path in tmp_path.rglob("*.tail"):
        contents = bytearray(path.read_bytes())
        contents[-100] ^= 1
        path.write_bytes(contents)
    with LLM(model, threads=1, kv_dir=tmp_path) as llm:
        out = answer(llm, prompt)
        assert (out["cached_tokens"], out["logprobs"]) == (0, answer(cold, prompt)["logprobs"])
        assert llm.stats()["disk_damaged_entries"] > 0
        assert answer(llm, prompt)["cached_tokens"] == 640
