"""`speculative="mtp"`, on models whose head is right by construction."""

import contextlib

import numpy as np
import pytest
from checkpoints import CSA, FULL, HCA, LINEAR, WINDOW, random_tokens
from draft_heads import ModelWithHead

from farspan import LLM, SamplingParams

# With fewer layers the head would cost too much of a step to pay.
MODELS = {
    "qwen3_5_text": {"num_hidden_layers": 8, "layer_types": [LINEAR, FULL] * 4},
    "deepseek_v32": {"num_hidden_layers": 8, "index_n_heads": 2},
    "deepseek_v4": {
        "num_hidden_layers": 8,
        "layer_types": [WINDOW, CSA, HCA, CSA] * 2,
        "mlp_layer_types": ["moe"] * 8,
        "sliding_window": 8,
        "index_n_heads": 2,
    },
}
TOKENS = random_tokens(2000)
GREEDY = SamplingParams(temperature=0, max_tokens=100, logprobs=2)
SEEDED = SamplingParams(temperature=1, seed=5, max_tokens=70, logprobs=2, repetition_penalty=1.1)


def predictable(family, folder, acceptance=0.9, sharpness=0.35, **config):
    pair = ModelWithHead(family, **MODELS[family], **config)
    cycle = pair.make_predictable(acceptance, sharpness)
    return pair.save(folder), cycle


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: predictable(family, tmp_path_factory.mktemp(family))[0] for family in MODELS}


def engine(folder, **options):
    return LLM(folder, **{"speculative": "mtp", "threads": 1, **options})


def answers(llm, prompts, params=GREEDY):
    return [(out["token_ids"], out["logprobs"]) for out in llm.generate(prompts, params, use_tqdm=False)]


def plain_answers(folder, prompts, params=GREEDY, **options):
    with engine(folder, speculative=None, enable_prefix_caching=False, **options) as llm:
        return answers(llm, prompts, params)


@contextlib.contextmanager
def guesses_of(llm):
    """Collects the head's logits, by request and position. A first guess replaces the last step's second."""
    seen = {}

    def keep(_, array, positions):
        seen.update(
            zip(zip(positions.requests.tolist(), positions.tolist(), strict=True), array, strict=True)
        )

    with llm.hook("draft_logits", keep):
        yield seen


def answer_of(pieces):
    return [piece.token_id for piece in pieces], [piece.logprobs for piece in pieces]


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_the_head_saves_steps_where_ngrams_do_not_and_changes_no_bit(models, family, params):
    expected = plain_answers(models[family], [TOKENS[:100]], params)
    steps = {}
    for method in ("ngram", "mtp"):
        with engine(models[family], speculative=method) as llm:
            assert answers(llm, [TOKENS[:100]], params) == expected
            steps[method], stats = llm.stats()["steps"], llm.stats()
    assert steps["mtp"] < 0.6 * params.max_tokens and steps["ngram"] > 0.95 * params.max_tokens
    assert stats["drafted_tokens"] > stats["accepted_drafts"] == params.max_tokens - steps["mtp"]


# Small steps put prefills beside decodes, so that each of the head's passes leaves some sequences out.
@pytest.mark.parametrize("family", MODELS)
def test_a_batch_on_small_pages_and_the_next_turns_that_reuse_it(models, family):
    prompts = [TOKENS[:120], TOKENS[500:750], [*TOKENS[500:640], 7], TOKENS[:1]]
    params = [GREEDY, SEEDED, GREEDY, SEEDED]
    expected = plain_answers(models[family], prompts, params)
    turns = [[*prompt, *tokens[:-9], 1, 2] for prompt, (tokens, _) in zip(prompts, expected, strict=True)]
    with engine(models[family], kvcache_block_size=16, max_num_batched_tokens=24, max_num_seqs=3) as llm:
        assert answers(llm, prompts, params) == expected
        before = llm.stats()
        assert answers(llm, turns[:2]) == plain_answers(models[family], turns[:2])
        assert llm.stats()["cached_tokens"] - before["cached_tokens"] >= 128 + 256
        assert llm.stats()["accepted_drafts"] - 100 > before["accepted_drafts"] > 30


@pytest.mark.parametrize(
    ("family", "length", "kv_memory"),
    [("qwen3_5_text", 200, "1MiB"), ("deepseek_v32", 200, "750KiB"), ("deepseek_v4", 690, "700KiB")],
)
def test_preemption(models, family, length, kv_memory):
    prompts = [TOKENS[:length], TOKENS[-length:]]
    with engine(models[family], kvcache_block_size=16, max_num_batched_tokens=32, kv_memory=kv_memory) as llm:
        assert answers(llm, prompts) == plain_answers(models[family], prompts)
        assert llm.stats()["preemptions"] > 0 < llm.stats()["accepted_drafts"]


# A wrong row in the head's own cache would change no output, so this compares the last guesses too.
@pytest.mark.parametrize(
    ("family", "length", "options"),
    [
        ("qwen3_5_text", 400, {"kvcache_block_size": 16}),
        ("deepseek_v32", 200, {"kvcache_block_size": 16, "kv_cache_dtype": "fp8"}),
        ("deepseek_v4", 240, {}),
        ("qwen3_5_text", 1800, {"kv_memory": "2MiB"}),
        ("deepseek_v32", 900, {"kv_memory": "1MiB"}),
        ("deepseek_v4", 300, {"kv_memory": "1MiB"}),
    ],
)
def test_hits_restarts_and_abandoned_steps_change_no_answer_and_no_guess(
    models, family, length, options, tmp_path
):
    def fail(*_):
        raise InterruptedError

    prompts, on_disk = [TOKENS[:length], TOKENS[-20:]], "kv_memory" in options
    options = options | {"kv_dir": tmp_path if on_disk else None}
    with engine(models[family], **options) as llm, guesses_of(llm) as expected_guesses:
        expected = answers(llm, prompts, SEEDED)

    with engine(models[family], **options) as llm:
        if not on_disk:
            answers(llm, prompts, SamplingParams(max_tokens=1))
        streams = [llm.stream(prompt, SEEDED) for prompt in prompts]
        pieces = []
        for _ in range(3):
            pieces += [next(streams[0]) for _ in range(12)]
            with llm.hook("draft_logits", fail), pytest.raises(InterruptedError):
                answers(llm, [[1]])
        with guesses_of(llm) as guesses:
            assert [answer_of([*pieces, *streams[0]]), answer_of(list(streams[1]))] == expected
        stats = llm.stats()
    assert stats["cached_tokens"] >= 128 and stats["accepted_drafts"] > 12
    if on_disk and family != "deepseek_v4":  # whose head has only a window, which stays in memory
        assert stats["disk_bytes_read"] > 2 * stats["kv_bytes"]["disk"]
    assert len(guesses) > 30
    for (request, position), logits in guesses.items():
        assert np.array_equal(logits, expected_guesses[request % 2, position])


def test_a_kv_dir_has_other_entries_with_the_head(models, tmp_path):
    def cached_tokens(method):
        with engine(models["deepseek_v32"], speculative=method, kv_dir=tmp_path) as llm:
            return llm.generate([TOKENS[:130]], SamplingParams(max_tokens=1), False)[0]["cached_tokens"]

    assert [cached_tokens(method) for method in (None, "mtp", "ngram", "mtp")] == [0, 0, 128, 128]


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_two_ranks(models, family):
    prompts, params = (
        [TOKENS[:120], TOKENS[200:210]],
        SamplingParams(temperature=0, max_tokens=30, logprobs=2),
    )
    with engine(models[family], dtype="float32") as llm, guesses_of(llm) as of_one_rank:
        answers(llm, prompts, params)
    with engine(models[family], dtype="float32", tensor_parallel_size=2) as llm:
        with guesses_of(llm) as guesses:  # no draft is tried meanwhile
            expected = answers(llm, prompts, params)
        assert llm.stats()["drafted_tokens"] == 0
        assert answers(llm, prompts, params) == expected
        assert llm.stats()["accepted_drafts"] > 25
    assert guesses.keys() == of_one_rank.keys()
    assert max(np.abs(logits - of_one_rank[place]).max() for place, logits in guesses.items()) < 5e-4


@pytest.mark.parametrize("fault", ["wrong", "not finite"])
def test_a_useless_head_costs_few_drafts_and_leaves_the_ngrams(fault, tmp_path):
    pair = ModelWithHead("qwen3_5_text", **MODELS["qwen3_5_text"])
    cycle = pair.make_predictable(acceptance=0)
    if fault == "not finite":
        pair.projection[3, 3] = float("nan")
    folder = pair.save(tmp_path)
    with engine(folder) as llm:
        assert answers(llm, [cycle[:1]]) == plain_answers(folder, [cycle[:1]])
        assert llm.stats()["drafted_tokens"] < 25
        before = llm.stats()["steps"]
        assert answers(llm, [cycle + cycle[:20]])[0][0] == cycle[20:120]
        assert llm.stats()["steps"] - before < 20


def test_a_rare_token_is_drafted_only_if_the_context_has_a_neighbour_of_it(tmp_path):
    folder, cycle = predictable("qwen3_5_text", tmp_path, 1, 1, vocab_size=50_000, intermediate_size=2048)
    rare = sorted({token ^ 1 for token in cycle[1:41] if token >= 32768})
    params = SamplingParams(temperature=0, max_tokens=40)
    rejected = []
    for prompt in (cycle[:1], rare + cycle[:1]):
        with engine(folder) as llm:
            assert answers(llm, [prompt], params)[0][0] == cycle[1:41]
            rejected.append(llm.stats()["drafted_tokens"] - llm.stats()["accepted_drafts"])
    assert rejected[0] > 0 == rejected[1]
