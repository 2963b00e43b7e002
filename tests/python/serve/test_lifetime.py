"""Requests that share the engine, wait, leave or fail, and a server that is told to stop."""

import contextlib
import http.client
import json
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from checkpoints import random_tokens
from serving import HELLO, client_for, held_at, serving, wait_until

from farspan import LLM, SamplingParams
from farspan.serve import answer, worker
from farspan.serve.app import Guards

COMPLETE = "/v1/completions"
PROMPT = random_tokens(200)
LONG = {"prompt": PROMPT, "max_tokens": 3000, "ignore_eos": True}


def alone(model, prompts, params):
    with LLM(model) as llm:
        return [out["token_ids"] for out in llm.generate(prompts, params, use_tqdm=False)]


def ask(client, prompt, **options):
    extra = {"return_token_ids": True, "ignore_eos": True}
    return client.completions.create(model="m", prompt=prompt, extra_body=extra, **options)


def test_a_seeded_answer_is_the_same_among_47_others_and_preempted(chat_model):
    jobs = [
        (PROMPT[index : 20 + 2 * index], {"temperature": 0.8 * (index % 2), "seed": 42, "max_tokens": 40})
        for index in range(48)
    ]
    expected = alone(
        chat_model,
        [prompt for prompt, _ in jobs],
        [SamplingParams(**options, ignore_eos=True) for _, options in jobs],
    )
    with (
        serving(chat_model, kv_memory="400KiB", kvcache_block_size=16) as server,
        ThreadPoolExecutor(48) as pool,
    ):
        with held_at(server.llm, 0):
            answers = [pool.submit(ask, server.client, prompt, **options) for prompt, options in jobs]
            wait_until(lambda: sum(server.llm.stats()[key] for key in ("running", "waiting")) == 48)
        assert [one.result().choices[0].token_ids for one in answers] == expected
        stats = server.llm.stats()
        assert stats["preemptions"] > 0 and stats["pages_live"] == 0 and stats["steps"] < 48 * 40 / 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_cancelled_within_the_step(chat_model, phase, stream):
    with serving(chat_model, max_num_seqs=1, max_num_batched_tokens=64) as server:
        with held_at(server.llm, 210 if phase == "decode" else 100) as reached:
            first = (
                server.send(COMPLETE, {"prompt": PROMPT[::-1], "max_tokens": 1})
                if phase == "queued"
                else None
            )
            assert not first or reached.wait(60)
            leaving = server.send(COMPLETE, LONG | {"stream": stream})
            assert reached.wait(60)
            wait_until(lambda: server.llm.stats()["waiting"] == int(phase == "queued"))
            before = server.llm.stats()
            leaving.close()
            wait_until(lambda: "farspan_responses_total 499" in server.metrics())
        assert not first or first.getresponse().status == 200
        wait_until(lambda: server.llm.stats()["pages_live"] == 0)
        after = server.llm.stats()
        assert after["prompt_tokens"] == (200 if first else before["prompt_tokens"])
        assert first or after["steps"] == before["steps"]
        expected = alone(chat_model, [PROMPT], SamplingParams(seed=1, max_tokens=16, ignore_eos=True))
        assert [ask(server.client, PROMPT, seed=1).choices[0].token_ids] == expected


def test_leaving_a_shared_batch_frees_a_place_and_changes_no_other_answer(chat_model):
    with serving(chat_model, Guards(max_queue=2)) as server:
        with held_at(server.llm, 210) as reached:
            staying = ask(server.client, PROMPT[:150], seed=1, max_tokens=3000, stream=True)
            leaving = server.send(COMPLETE, LONG | {"stream": True})
            assert reached.wait(60) and leaving.getresponse().status == 200
            leaving.close()
            wait_until(lambda: "farspan_responses_total 499" in server.metrics())
            ask(server.client, "a", stream=True).close()
        tokens = [next(staying).choices[0].token_ids[0] for _ in range(100)]
        assert [tokens] == alone(
            chat_model, [PROMPT[:150]], SamplingParams(seed=1, max_tokens=100, ignore_eos=True)
        )


def test_a_full_queue_refuses_until_there_is_room(chat_model):
    with serving(chat_model, Guards(max_queue=3)) as server:
        with held_at(server.llm, 0) as reached:
            first = server.send(COMPLETE, {"prompt": "a", "n": 2})
            assert reached.wait(60)
            with pytest.raises(openai.RateLimitError, match="limit of 3") as refusal:
                ask(server.client, "a", n=2, stream=True)
            assert refusal.value.response.headers["retry-after"] == "1"
            with pytest.raises(openai.BadRequestError, match="the queue holds 3"):
                ask(server.client, "a", n=4)
        assert first.getresponse().status == 200
        assert len(ask(server.client, "a", n=3).choices) == 3


def test_a_long_prefill_keeps_its_stream_alive_and_logs_its_progress(chat_model, monkeypatch, caplog):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(worker, "PROGRESS_SECONDS", 0)
    with serving(chat_model, max_num_batched_tokens=64) as server, caplog.at_level(logging.INFO, "farspan"):
        with held_at(server.llm, 100):
            response = server.send(COMPLETE, {"prompt": PROMPT, "stream": True}).getresponse()
            assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert "read 128 of 200 prompt tokens" in caplog.text


def test_a_step_that_fails_is_reported_and_the_server_goes_on(server):
    with server.llm.hook("out", lambda *_: 1 / 0):
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(server.client, "a")
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(ask(server.client, "a", stream=True))
    assert ask(server.client, "a").usage.completion_tokens == 16


def test_the_server_is_unwell_while_its_steps_fail_for_a_file(server):
    def cut(*_):
        raise OSError("model.safetensors has changed")

    with (
        server.llm.hook("out", cut),
        pytest.raises(openai.InternalServerError, match="safetensors has changed"),
    ):
        ask(server.client, "a")
    health = server.fetch("/health")
    assert (health.status, "model.safetensors has changed" in health.text) == (503, True)
    ask(server.client, "a")
    assert server.fetch("/health").status == 200


def test_the_role_comes_with_the_first_token(chat_model, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    with serving(chat_model) as server:
        with held_at(server.llm, 0):
            body = {"messages": HELLO, "stream": True, "max_tokens": 1}
            response = server.send("/v1/chat/completions", body).getresponse()
            assert response.readline() == b": keep-alive\n"
        assert response.read().count(b'"role": "assistant"') == 1


def test_metrics_count_drafts(chat_model):
    with serving(chat_model, speculative="ngram") as server:
        ask(server.client, PROMPT, max_tokens=100, temperature=0, presence_penalty=-2)
        metrics, stats = server.metrics(), server.llm.stats()
    assert metrics["farspan_drafted_tokens_total"] == stats["drafted_tokens"]
    assert metrics["farspan_accepted_drafts_total"] == stats["accepted_drafts"] > 0


def test_metrics(chat_model, tmp_path):
    with serving(chat_model, kv_dir=tmp_path) as server:
        for _ in range(2):
            ask(server.client, PROMPT, max_tokens=5)
        server.fetch(COMPLETE, {})
        wait_until(lambda: server.metrics()["farspan_responses_total 200"] == 2)
        metrics = {name.removeprefix("farspan_"): value for name, value in server.metrics().items()}
    counts = {
        "prompt_tokens_total": 400,
        "cached_tokens_total": 128,
        "generated_tokens_total": 10,
        "requests_waiting": 0,
    }
    counts |= {
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 8,
        "responses_total 400": 1,
    }
    assert metrics.items() >= counts.items()
    assert all(
        metrics[name] > 0
        for name in (
            "kv_bytes memory",
            "kv_bytes disk",
            "prefill_tokens_per_second",
            "decode_tokens_per_second",
        )
    )


@contextlib.contextmanager
def own_process(model, *flags, **options):
    """Gives the process and its URL."""
    command = [
        sys.executable,
        "-m",
        "farspan",
        "serve",
        model,
        "--port",
        "0",
        "--json",
        "--served-model-name",
        "m",
        *flags,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "FARSPAN_API_KEY": "secret"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, **options) as process:
        try:
            yield process, json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


@pytest.mark.slow
def test_repeated_keys_take_the_place_of_the_environments(chat_model):
    with own_process(chat_model, "--api-key", "one", "--api-key", "two") as (_, url):
        for key in ("one", "two"):
            with client_for(url, key) as client:
                assert ask(client, PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
        with client_for(url, "secret") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()


@pytest.mark.slow
def test_sigterm_drains_the_requests(chat_model):
    with own_process(chat_model) as (process, url), client_for(url, "secret") as client:
        assert url.startswith("http://127.0.0.1:")
        with client_for(url) as stranger, pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        stream = ask(client, PROMPT, max_tokens=2000, stream=True)
        process.send_signal(signal.SIGTERM)
        assert (sum(len(chunk.choices[0].token_ids) for chunk in stream), process.wait(60)) == (2000, 0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--drain-timeout", "0"]], ids=["second signal", "timeout"])
def test_a_stop_that_cannot_wait_says_so_and_flushes_the_disk(chat_model, tmp_path, flags):
    with (
        own_process(chat_model, "--kv-dir", tmp_path, "--max-num-seqs", "1", *flags) as (process, url),
        client_for(url, "secret") as client,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as stalled,
    ):
        stalled.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            b"Authorization: Bearer secret\r\nContent-Length: 9\r\n\r\n{"
        )
        # No choice fills an extent of the disk, which would be written anyway.
        stream = ask(client, PROMPT, max_tokens=600, n=128, stream=True)
        next(stream)
        for stop in [signal.SIGTERM] if flags else [signal.SIGINT, signal.SIGTERM]:
            process.send_signal(stop)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        assert process.wait(60) == 0
    with LLM(chat_model, kv_dir=tmp_path) as llm:
        assert llm.generate([PROMPT], use_tqdm=False)[0]["cached_tokens"] == 128


@pytest.mark.slow
def test_more_clients_than_open_files_are_served_or_get_429(chat_model, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    flags = ["--kv-dir", tmp_path / "kv", "--kv-memory", "4MiB"]
    with (
        open(tmp_path / "log", "w") as log,
        own_process(chat_model, *flags, preexec_fn=limit_files, stderr=log) as (_, url),
        contextlib.ExitStack() as stack,
    ):
        clients = [http.client.HTTPConnection(url.removeprefix("http://"), timeout=60) for _ in range(200)]
        for seed, client in enumerate(clients):
            stack.callback(client.close)
            body = json.dumps({"prompt": [seed, *PROMPT], "max_tokens": 4}).encode()
            client.request("POST", COMPLETE, body, {"Authorization": "Bearer secret"})
        statuses = [client.getresponse().status for client in clients]
    assert set(statuses) <= {200, 429} and statuses.count(200) >= 56
    warnings = [line for line in (tmp_path / "log").read_text().splitlines() if "farspan: " in line]
    assert len(warnings) <= 2 and not any("Too many open files" in line for line in warnings)


def test_a_cache_that_is_shorter_than_the_model_is_said_at_the_start(chat_model):
    flags = ["--kv-memory", "100KiB", "--kvcache-block-size", "16"]
    with own_process(chat_model, *flags, stderr=subprocess.PIPE) as (process, url):
        with client_for(url, "secret") as client:
            length = client.models.retrieve("m").max_model_len
        assert length < 4096 and f"the KV cache holds {length} tokens".encode() in process.stderr.readline()


def test_bad_flags_are_refused_before_the_model_is_opened(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in cli("serve", "./none", "--port", taken.getsockname()[1], status=2).err
    for flags, words in [
        (["--port", 70000], "at most 65535"),
        (["--api-key", " "], "is empty"),
        (["--max-body", "big"], "--max-body"),
    ]:
        assert words in cli("serve", "./none", *flags, status=2).err
