"""`speculative="ngram"` through the calls that users make. tests/engine has its bits."""

import pytest
from checkpoints import random_tokens

from farspan import LLM, SamplingParams

PASSAGE = (
    "The lighthouse keeper wrote the weather in a green book every morning, and then he fed the three cats."
)


@pytest.mark.slow
def test_a_real_model_copies_a_passage_in_fewer_steps_and_stops_at_the_same_place(real_model):
    prompt = f"{PASSAGE}\n{PASSAGE}\n{PASSAGE}\nThe lighthouse"

    def run(**options):
        with LLM(real_model, **options) as llm:
            outputs = [
                llm.generate([prompt], SamplingParams(max_tokens=30, logprobs=2, **params), use_tqdm=False)
                for params in ({"temperature": 0, "stop": "he fed"}, {"temperature": 0.5, "seed": 3})
            ]
            return (
                outputs,
                "".join(llm.stream(prompt, SamplingParams(temperature=0, max_tokens=20))),
                llm.stats(),
            )

    *plain, plain_stats = run()
    *drafted, stats = run(speculative="ngram")
    assert drafted == plain
    assert stats["steps"] < plain_stats["steps"] / 2
    assert stats["drafted_tokens"] >= stats["accepted_drafts"] > plain_stats["drafted_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_drafts_over_a_cache_on_disk(tiny_model, tmp_path, size):
    prompt = (
        random_tokens(3000),
        SamplingParams(temperature=0, max_tokens=150, presence_penalty=-2, logprobs=2),
    )
    with LLM(tiny_model, tensor_parallel_size=size) as llm:
        expected = llm.generate(*prompt, use_tqdm=False)
    with LLM(tiny_model, speculative="ngram") as llm:
        llm.generate(*prompt, use_tqdm=False)
        in_memory = llm.stats()
    with LLM(
        tiny_model, tensor_parallel_size=size, kv_memory="700KiB", kv_dir=tmp_path, speculative="ngram"
    ) as llm:
        assert llm.generate(*prompt, use_tqdm=False) == expected
        assert llm.stats()["accepted_drafts"] > 0 < llm.stats()["disk_bytes_read"]
        assert llm.stats()["drafted_tokens"] > in_memory["drafted_tokens"]
