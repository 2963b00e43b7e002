"""The `LLM` class: its calls, their bad input, and ending them early."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import random_tokens
from text_models import with_tokenizer

from farspan import LLM, SamplingParams

PROMPT = random_tokens(40)
PROMPTS = [PROMPT, PROMPT[7:9], random_tokens(300)[100:]]
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


def greedy(max_tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def tokens_of(llm, prompts, params):
    return [out["token_ids"] for out in llm.generate(prompts, params, use_tqdm=False)]


def is_idle(llm):
    stats = llm.stats()
    return stats["running"] == stats["waiting"] == stats["pages_live"] == 0


def wait_for_a_step(llm, after):
    while llm.stats()["steps"] <= after:
        os.sched_yield()


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("text_model"))


@pytest.fixture
def llm(folder):
    with LLM(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def cold(folder):
    with LLM(folder) as llm:
        return tokens_of(llm, [PROMPT], greedy())


def test_outputs_come_in_order_and_equal_solo_runs(llm):
    params = [greedy(9), SamplingParams(0.8, seed=42, max_tokens=2, ignore_eos=True), greedy(5)]
    together = tokens_of(llm, PROMPTS, params)
    assert list(map(len, together)) == [9, 2, 5]
    assert together == [tokens_of(llm, [prompt], one)[0] for prompt, one in zip(PROMPTS, params, strict=True)]
    assert llm.generate([]) == []


def test_each_way_to_give_a_prompt(llm):
    ids = llm.tokenizer.encode("abc é")
    [out] = llm.generate(["abc é"], greedy(), use_tqdm=False)
    assert out["text"] == llm.tokenizer.decode(out["token_ids"], skip_special_tokens=True)
    assert (out["finish_reason"], out["prompt_tokens"], out["logprobs"]) == ("length", len(ids), None)
    for prompts in ("abc é", ids, [tuple(ids)], np.array([ids]), [np.array(ids, np.int32)], iter([ids])):
        assert llm.generate(prompts, greedy(), use_tqdm=False) == [out]


def test_chat_applies_the_template(llm):
    one, two = [{"role": "user", "content": "One?"}], [{"role": "user", "content": "Two?"}]
    prompts = [f"<|start|>user: {text}<|end|>\n<|start|>assistant:" for text in ("One?", "Two?")]
    assert llm.chat([one, two], greedy(), False) == llm.generate(prompts, greedy(), False)
    thoughtless = llm.chat(one, greedy(), False, chat_template_kwargs={"enable_thinking": False})
    assert thoughtless == llm.generate(f"{prompts[0]} <think></think>", greedy(), False)


def test_logprobs_come_from_the_raw_logits(llm):
    params = SamplingParams(3.0, seed=1, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    [out] = llm.generate([PROMPT], params, use_tqdm=False)
    tokens = PROMPT + out["token_ids"]
    logits = llm.logits(tokens[:-1]).astype(np.float64)
    rows = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    first, *reported = out["prompt_logprobs"] + out["logprobs"]
    assert first is None
    for token, row, entry in zip(tokens[1:], rows, reported, strict=True):
        assert entry == pytest.approx({i: row[i] for i in [token, *np.argsort(-row)[:2].tolist()]}, abs=1e-5)
    assert [piece.logprobs for piece in llm.stream(PROMPT, params)] == out["logprobs"]


def test_prompt_logprobs_are_whole_over_chunks_and_repeats(folder):
    with LLM(folder, max_num_batched_tokens=100) as llm:
        first, again = (
            llm.generate(random_tokens(257), greedy(1, prompt_logprobs=0), False) for _ in range(2)
        )
    assert first == again
    assert [list(entry) for entry in first[0]["prompt_logprobs"][1:]] == [
        [id] for id in random_tokens(257)[1:]
    ]


def test_logits_outlive_the_engine(folder):
    with LLM(folder) as llm:
        whole, last = llm.logits(PROMPT), llm.logits(np.array(PROMPT), last=3)
        [[token]] = tokens_of(llm, [PROMPT], greedy(1))
    assert (whole.dtype, whole.shape, whole[-1].argmax()) == (np.float32, (40, 320), token)
    np.testing.assert_array_equal(last, whole[-3:])


@pytest.mark.parametrize(("caching", "expected"), [(True, 256), (False, 0)])
def test_a_repeated_prompt_is_cached(folder, caching, expected):
    with LLM(folder, enable_prefix_caching=caching) as llm:
        [first], [again] = (llm.generate(random_tokens(300), greedy(), False) for _ in range(2))
        stats = llm.stats()
    assert again == first | {"cached_tokens": expected}
    assert (stats["prompt_tokens"], stats["cached_tokens"], stats["generated_tokens"]) == (600, expected, 16)
    assert stats["kv_bytes"].keys() == {"device", "memory", "disk"}
    assert (stats["kv_bytes"]["memory"] > 0) == caching
    assert json.loads(json.dumps(stats))["kernels"]


def test_preempted_requests_equal_those_with_room(llm, folder):
    prompts = [random_tokens(64)[start : start + 16] for start in range(0, 64, 16)]
    params = SamplingParams(0.8, seed=42, max_tokens=32, ignore_eos=True)
    with LLM(folder, kvcache_block_size=16, kv_memory=6 * 16 * llm.info()["kv_bytes_per_token"]) as tight:
        assert tight.generate(prompts, params, False) == llm.generate(prompts, params, False)
        assert tight.stats()["preemptions"] > 0
        assert is_idle(tight)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_request_gives_the_same_tokens_among_47_others(folder, temperature):
    prompts = [random_tokens(100)[start : 2 * start + 1] for start in range(48)]
    params = SamplingParams(temperature, seed=42, max_tokens=8, ignore_eos=True)
    with LLM(folder, threads=1, enable_prefix_caching=False) as llm:
        alone = [tokens_of(llm, [prompt], params)[0] for prompt in prompts]
    with LLM(folder, threads=2, max_num_batched_tokens=100) as llm:
        assert tokens_of(llm, prompts, params) == alone
        assert tokens_of(llm, prompts[::-1], params) == alone[::-1]


def test_each_growing_turn_reuses_the_one_before(llm):
    history, computed = random_tokens(200), 0
    for _ in range(10):
        [out] = llm.generate([history], greedy(40), use_tqdm=False)
        assert out["cached_tokens"] == computed // 128 * 128
        history += out["token_ids"]
        computed = len(history) - 1  # the last token was never fed back
        history += random_tokens(50)


def test_every_length_near_the_caches_capacity_is_served_or_refused(llm, folder, cold):
    capacity, page = 96, 16
    memory = capacity * llm.info()["kv_bytes_per_token"]
    with LLM(folder, kvcache_block_size=page, kv_memory=memory) as tight:
        for total in range(capacity - page - 1, capacity + 3):
            prompts = [random_tokens(total - 8), PROMPT]
            if total <= capacity:
                assert tokens_of(tight, prompts, greedy()) == tokens_of(llm, prompts, greedy())
            else:
                with pytest.raises(ValueError, match=f"{total}.*{capacity}.*kv_memory"):
                    tight.generate(prompts, greedy())
            assert tokens_of(tight, [PROMPT], greedy()) == cold


def test_the_length_limit(folder):
    with LLM(folder, max_model_len=64) as llm:
        for call in (llm.generate, llm.stream):
            with pytest.raises(ValueError, match=r"65.*64"):
                call(random_tokens(65))
        [out] = llm.generate(random_tokens(60), greedy(None), use_tqdm=False)
    assert (len(out["token_ids"]), out["finish_reason"]) == (4, "length")


def test_a_folder_with_no_tokenizer_works_on_ids(tiny_model, cold):
    with LLM(tiny_model) as llm:
        [out] = llm.generate([PROMPT], greedy(), use_tqdm=False)
        assert (llm.tokenizer, [out["token_ids"]], out["text"]) == (None, cold, "")
        for call in (
            lambda: llm.generate("text"),
            lambda: llm.chat([{"role": "user", "content": "text"}]),
            lambda: llm.generate([PROMPT], greedy(stop="x")),
        ):
            with pytest.raises(ValueError, match=r"no tokenizer\.json"):
                call()


def test_progress_goes_to_standard_error(llm, capsys):
    llm.generate(PROMPTS, greedy())
    shown = capsys.readouterr()
    assert shown.out == ""
    assert all(part in shown.err for part in ("100%", "242/242 tokens", "24 tokens", "3/3 done", "tokens/s"))
    llm.generate(PROMPTS, greedy(), use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_speeds_leave_out_cached_tokens(llm):
    llm.generate(random_tokens(300), greedy(), use_tqdm=False)
    stream = llm.stream(random_tokens(300), greedy())
    assert len(list(stream)) == 8
    assert (stream.speeds.prefill_tokens, stream.speeds.decode_tokens) == (300 - 256, 7)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate([""]), "empty"),
        (lambda llm: llm.generate([PROMPT, []]), r"prompts\[1\].*empty"),
        (lambda llm: llm.generate([PROMPT, [1, 320]]), r"prompts\[1\].*320"),
        (lambda llm: llm.generate([[1, -1]]), "^prompt: .*index 1.*-1"),
        (lambda llm: llm.generate([[1, 2**40]]), "index 1.*1099511627776"),
        (lambda llm: llm.generate([[1, 2.0]]), r"index 1 must be an integer, got 2\.0"),
        (lambda llm: llm.generate([b"bytes"]), "list of token ids"),
        (lambda llm: llm.generate(None), "prompts must be"),
        (lambda llm: llm.generate("a\udc80"), "^prompt must be valid Unicode at index 1"),
        (lambda llm: llm.generate(PROMPTS, [greedy()] * 2), "each of the 3 prompts, got 2"),
        (lambda llm: llm.generate(PROMPTS, {"temperature": 0}), "sampling_params"),
        (lambda llm: llm.generate([PROMPT], greedy(logprobs=321)), "logprobs.*321"),
        (lambda llm: llm.generate([[1] * 5000]), "5000.*4096.*yarn"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.chat("Hi"), "messages"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.logits([]), "empty"),
        (lambda llm: llm.logits("text"), "token_ids"),
        (lambda llm: llm.logits(PROMPT, last=0), "last.*0"),
    ],
)
def test_a_bad_request_is_refused_and_the_engine_goes_on(llm, cold, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(llm)
    assert is_idle(llm)
    assert tokens_of(llm, [PROMPT], greedy()) == cold


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "0"),
        ("temperature", 10**400),
        ("top_p", 0),
        ("top_k", 1.5),
        ("min_p", 2),
        ("seed", -2),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("stop", ["a", ""]),
        ("stop", 5),
        ("stop_token_ids", 5),
        ("ignore_eos", "no"),
        ("logprobs", -2),
        ("repetition_penalty", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_sampling_params(llm, name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})
    changed = SamplingParams()
    setattr(changed, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate([PROMPT], changed)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "float64"),
        ("device", "tpu"),
        ("threads", 0),
        ("max_model_len", 0),
        ("max_num_seqs", "8"),
        ("max_num_batched_tokens", 0),
        ("kvcache_block_size", 100),
        ("kv_cache_dtype", "int3"),
        ("kv_memory", "lots"),
        ("kv_memory", -1),
        ("hf_overrides", "{}"),
        ("hf_overrides", {"a": {1}}),
        ("gpu_memory_utilization", 90),
        ("tensor_parallel_size", 0),
        ("quantization", "int3"),
        ("speculative", "oracle"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        LLM(tmp_path / "missing", **{name: value})


def test_an_unknown_argument_is_an_error(folder):
    with pytest.raises(TypeError, match="thread"):
        LLM(folder, thread=1)
    with pytest.raises(TypeError, match="max_new_tokens"):
        SamplingParams(max_new_tokens=1)


@pytest.mark.parametrize(
    ("size", "expected"), [(2**20, 2**20), ("1MiB", 2**20), ("0.5 m", 2**19), ("1MB", 10**6), (1e6, 10**6)]
)
def test_sizes(folder, size, expected):
    with LLM(folder, kv_memory=size, kvcache_block_size=16) as llm:
        info = llm.info()
    assert info["kv_capacity_tokens"] == expected // info["kv_bytes_per_token"] // 16 * 16


def test_gpu_options_are_accepted_with_one_log_line(folder, caplog):
    LLM(folder).close()
    LLM(folder, enforce_eager=True, num_gpu_blocks=4).close()
    [line] = caplog.messages
    assert "no effect: num_gpu_blocks, enforce_eager" in line


@pytest.mark.parametrize("taken", [0, 3])
def test_closing_or_dropping_a_stream_frees_it(llm, cold, taken):
    closed, dropped = llm.stream(PROMPT, ENDLESS), llm.stream(PROMPT, ENDLESS)
    for _ in range(taken):
        next(closed), next(dropped)
    closed.close()
    assert not is_idle(llm)
    del dropped
    assert is_idle(llm)
    assert (list(closed), len(closed.output["token_ids"]), closed.output["finish_reason"]) == (
        [],
        taken,
        None,
    )
    assert tokens_of(llm, [PROMPT], greedy()) == cold


def test_threads_share_an_engine(llm):
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda prompt: tokens_of(llm, [prompt], greedy(30))[0], PROMPTS * 4))
    assert shared == tokens_of(llm, PROMPTS, greedy(30)) * 4


@pytest.mark.parametrize("length", [1, 4000], ids=["decode", "prefill"])
def test_ctrl_c_stops_within_a_step_and_loses_only_that_call(folder, cold, length):
    def press_ctrl_c():
        wait_for_a_step(llm, after=0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return llm.stats()["steps"]

    with LLM(folder, max_num_seqs=2, enable_prefix_caching=False) as llm, ThreadPoolExecutor(1) as pool:
        bystander = llm.stream(PROMPT, greedy())
        pressed = pool.submit(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([random_tokens(length)] * 200, ENDLESS, use_tqdm=False)
        assert llm.stats()["steps"] <= pressed.result() + 1
        assert [[piece.token_id for piece in bystander]] == cold
        assert is_idle(llm)


def test_closing_ends_calls_in_flight_and_later_ones(llm):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, [PROMPT] * 200, ENDLESS, False)
        wait_for_a_step(llm, after=0)
        llm.close()
        for call in (running.result, llm.stats, lambda: llm.generate("a"), lambda: llm.logits([1])):
            with pytest.raises(ValueError, match="closed"):
                call()


def test_a_forked_process_is_refused(llm, monkeypatch):
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(ValueError, match="fork"):
        llm.generate("a")
