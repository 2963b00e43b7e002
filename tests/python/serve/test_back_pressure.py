"""Answers that are large or unread, and calls that would take every slot in the engine."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import random_tokens
from serving import HELLO, held_at, serving, wait_until

from farspan.serve import app, connections, dispatcher
from farspan.serve.app import Guards
from farspan.serve.worker import Worker

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HEAVY = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@contextlib.contextmanager
def unread(server, path, body):
    """A client whose kernel takes little."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = socket.socket()
        connection.sock.settimeout(60)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
        connection.sock.connect(("127.0.0.1", server.port))
        connection.request("POST", path, json.dumps(body))
        yield connection


def chunks_of(connection):
    events = connection.getresponse().read().split(b"\n\n")
    return [json.loads(event[6:]) for event in events if event.startswith(b"data: {")]


def choices_of(connection):
    return json.load(connection.getresponse())["choices"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0, "repetition_penalty": 2}, {"seed": 5, "presence_penalty": 1}], ids=str
)
def test_an_unread_stream_pauses_and_loses_nothing(chat_model, sampling):
    body = HEAVY | sampling | {"n": 4, "max_tokens": 250}
    with serving(chat_model, max_num_seqs=4) as server:
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        with unread(server, CHAT, streamed) as connection:
            wait_until(lambda: server.metrics()["farspan_requests_paused"] == 4)
            assert server.fetch(COMPLETE, SHORT).status == 200
            stats = server.llm.stats()
            assert stats["generated_tokens"] < 500 and stats["running"] == stats["pages_live"] == 0
            assert server.metrics()["farspan_answer_bytes"] < 2 * dispatcher.SMALL_BYTES
            *chunks, last = chunks_of(connection)
        entries = [[] for _ in range(4)]
        for [part] in (chunk["choices"] for chunk in chunks):
            entries[part["index"]] += part["logprobs"]["content"] if part["logprobs"] else []
        whole = json.loads(server.fetch(CHAT, body).text)
    assert entries == [choice["logprobs"]["content"] for choice in whole["choices"]]
    assert last["usage"] == whole["usage"]


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_prompt_logprobs_wait_for_the_budget_and_lose_nothing(chat_model, monkeypatch, path):
    monkeypatch.setattr(app, "MIN_BUDGET", 2**20)
    pauses, pause = [], dispatcher.Dispatcher._pause
    monkeypatch.setattr(dispatcher.Dispatcher, "_pause", lambda *given: pauses.append(pause(*given)))
    text = "x" * 400
    prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    body = prompt | {"prompt_logprobs": 40, "max_tokens": 1, "temperature": 0}

    def scores(_=None):
        answer = json.loads(server.fetch(path, body).text)
        return (answer if path == CHAT else answer["choices"][0])["prompt_logprobs"]

    with serving(chat_model, Guards(max_body=2**19), max_num_batched_tokens=32) as server:
        alone = scores()
        with ThreadPoolExecutor(3) as pool:
            with held_at(server.llm, 0):
                together = pool.map(scores, range(3))
                wait_until(lambda: server.metrics()["farspan_request_bytes"] >= 3 * 4 * len(text))
            assert list(together) == [alone] * 3
        assert pauses

        def pause_once(self, submission, *_):
            if submission.prompt_tokens_done == 128 and not pauses:
                [request] = self._dispatcher.submissions
                self._dispatcher._pause(request)

        pauses.clear()
        monkeypatch.setattr(Worker, "_log_progress", pause_once)
        assert scores() == alone and pauses


def test_an_unread_echo_pauses_within_its_prompt(chat_model):
    body = {"prompt": random_tokens(600), "echo": True, "logprobs": 60, "max_tokens": 2, "temperature": 0}
    with serving(chat_model, max_num_batched_tokens=32) as server:
        with unread(server, COMPLETE, body | {"stream": True}) as connection:
            wait_until(lambda: server.metrics()["farspan_requests_paused"] == 1)
            assert server.llm.stats()["prompt_tokens"] < 600
            tables = [chunk["choices"][0]["logprobs"] for chunk in chunks_of(connection)]
        [whole] = choices_of(server.send(COMPLETE, body))
    assert {name: [item for table in tables for item in table[name]] for name in tables[0]} == whole[
        "logprobs"
    ]


def test_a_client_that_never_reads_is_cut_off(server, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.1)
    with unread(server, CHAT, HEAVY | {"stream": True}):
        wait_until(lambda: "farspan_responses_total 499" in server.metrics())
        assert server.metrics()["farspan_answer_bytes"] == 0


@pytest.mark.slow
def test_whole_answers_share_a_budget(chat_model, monkeypatch):
    budget = 2**16
    monkeypatch.setattr(app, "MIN_BUDGET", budget)
    monkeypatch.setattr(dispatcher, "SMALL_BYTES", 2**12)
    body = HEAVY | {"max_tokens": 50, "temperature": 0}
    with serving(chat_model, Guards(max_body=2**12)) as server, contextlib.ExitStack() as stack:
        [expected] = choices_of(server.send(CHAT, body))
        held = []
        with server.llm.hook(
            "layers.0.x_input", lambda *_: held.append(server.metrics()["farspan_answer_bytes"])
        ):
            with held_at(server.llm, 0):
                clients = [stack.enter_context(contextlib.closing(server.send(CHAT, body))) for _ in range(5)]
            with ThreadPoolExecutor(5) as pool:
                assert list(pool.map(choices_of, clients)) == [[expected]] * 5
        assert budget < max(held) < 3 * budget < 4 * len(json.dumps(expected))

        response = server.fetch(CHAT, body | {"n": 2})
        assert (response.status, json.loads(response.text)["error"]["code"]) == (400, "answer_too_large")
        assert len(chunks_of(server.send(CHAT, body | {"n": 2, "stream": True}))) == 2 * 51


def test_a_call_with_many_choices_makes_way_for_another(chat_model):
    with serving(chat_model, Guards(max_queue=16), max_num_seqs=4) as server:
        with held_at(server.llm, 0) as reached:
            wide = server.send(COMPLETE, ENDLESS | {"n": 8, "seed": 1})
            assert reached.wait(60)
            assert server.fetch(COMPLETE, ENDLESS | {"n": 8}).status == 429
            short = server.send(COMPLETE, SHORT)
            wait_until(lambda: server.metrics()["farspan_requests_paused"] == 5)
        assert short.getresponse().status == 200
        assert server.llm.stats()["generated_tokens"] < 4000
        wide.close()


def test_more_such_calls_than_slots_leave_one_for_a_plain_call(chat_model):
    with serving(chat_model, max_num_seqs=2) as server, contextlib.ExitStack() as stack:
        with held_at(server.llm, 0):
            for _ in range(4):
                stack.callback(server.send(COMPLETE, ENDLESS | {"n": 2, "seed": 1}).close)
            wait_until(lambda: server.metrics()["farspan_requests_paused"] == 6)
            short = server.send(COMPLETE, SHORT)
            wait_until(lambda: server.metrics()["farspan_requests_paused"] == 7)
        assert short.getresponse().status == 200
        assert server.llm.stats()["generated_tokens"] < 4000


@pytest.mark.slow
def test_long_answers_take_turns_and_stay_the_same(chat_model):
    body = ENDLESS | {"max_tokens": 600, "temperature": 0, "return_token_ids": True}
    with serving(chat_model, max_num_seqs=1) as server:
        expected = choices_of(server.send(COMPLETE, body))
        positions = []
        with server.llm.hook("layers.0.x_input", lambda name, array, at: positions.append(at[-1])):
            with held_at(server.llm, 0) as reached:
                long = server.send(COMPLETE, body)
                assert reached.wait(60)
                short = server.send(COMPLETE, SHORT)
                wait_until(lambda: server.llm.stats()["waiting"] == 1)
            assert short.getresponse().status == 200
            assert choices_of(long) == expected
        assert 128 <= positions.index(0, 1) <= 130
