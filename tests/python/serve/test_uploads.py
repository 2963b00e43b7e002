"""Bodies that are large, wasteful or slow, and more connections than the server can hold."""

import contextlib
import http.client
import json
import logging
import random
import socket
import tracemalloc

import pytest
from serving import serving, wait_until

from farspan.serve import app, connections, intake, json_text
from farspan.serve.app import Guards
from farspan.serve.errors import ApiError

COMPLETE = "/v1/completions"
SOUND = {"prompt": "a", "max_tokens": 1}


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def opened(server, data):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall(data)
    return client


def status_on(client):
    with contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        response.read()
        return response.status


def padded(size):
    return json.dumps(SOUND).ljust(size).encode()


@pytest.mark.parametrize("item", ["[]", "{}", '"ab"', "1.5"])
def test_too_many_values_are_refused_before_any_is_made(item):
    text = '{"metadata": [' + f"{item}," * (20 * 2**20 // (len(item) + 1)) + "0]}"
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="over the limit"):
            json_text.load_json(text)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_only_what_is_outside_strings_counts(monkeypatch):
    generator = random.Random(0)
    for _ in range(300):
        strings = ["".join(generator.choices('\\\\""[{,a\n', k=generator.randrange(9))) for _ in range(6)]
        monkeypatch.setattr(json_text, "_SLICE", generator.randint(1, 9))
        for name, count in (("MAX_OBJECTS", 7), ("MAX_VALUES", 6)):
            with monkeypatch.context() as patch:
                patch.setattr(json_text, name, count)
                assert json_text.load_json(json.dumps(strings)) == strings
                patch.setattr(json_text, name, count - 1)
                with pytest.raises(ApiError):
                    json_text.load_json(json.dumps(strings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_server_refuses_a_wasteful_body_in_any_encoding(server, encoding):
    wasteful = json.dumps(SOUND | {"user": "∀", "metadata": [[]] * 2**18}, ensure_ascii=False)
    assert server.fetch(COMPLETE, wasteful.encode(encoding)).status == 413
    assert server.fetch(COMPLETE, json.dumps(SOUND | {"user": "[]," * 2**19}).encode(encoding)).status == 200


def test_the_json_within_the_arguments_of_calls_counts_too(server):
    arguments = json.dumps({"a": [[]] * 2**17})
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('"', arguments, arguments)]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}]}
    assert server.fetch("/v1/chat/completions", body).status == 413


def test_wide_characters_have_a_quarter_of_the_limit(chat_model, monkeypatch):
    monkeypatch.setattr(intake, "MIN_UNICODE_LIMIT", 0)
    with serving(chat_model, Guards(max_body=4000)) as server:
        for ensure_ascii in (False, True):
            body = json.dumps(SOUND | {"user": "😀"}, ensure_ascii=ensure_ascii).encode()
            assert [server.fetch(COMPLETE, body.ljust(size)).status for size in (1000, 1001)] == [200, 413]


def test_large_bodies_share_a_budget_and_leave_room_for_smaller_ones(chat_model, monkeypatch):
    monkeypatch.setattr(app, "MIN_BUDGET", 0)
    size = 2**20
    with serving(chat_model, Guards(max_body=size)) as server:
        with opened(server, head(size) + padded(size)[:-1]) as first:
            wait_until(lambda: server.metrics()["farspan_request_bytes"] == size - 1)
            statuses = [server.fetch(COMPLETE, padded(bytes_)).status for bytes_ in (size, size // 2, 100)]
            assert statuses == [429, 200, 200]
            first.sendall(b" ")
            assert status_on(first) == 200
        wait_until(lambda: server.metrics()["farspan_request_bytes"] == 0)
        assert server.fetch(COMPLETE, padded(size)).status == 200


def test_stalled_uploads_take_no_place_in_the_queue(chat_model):
    with serving(chat_model, Guards(max_queue=2)) as server, contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(opened(server, head(2**26) + b'{"p'))
        wait_until(lambda: server.metrics()["farspan_request_bytes"] == 60)
        assert server.fetch(COMPLETE, padded(2**20)).status == 200


def test_a_request_that_stalls_or_drips_gets_408(server, monkeypatch):
    monkeypatch.setattr(connections, "UPLOAD_SECONDS", 0.2)
    with opened(server, b"POST /v1/comp") as in_head, opened(server, head(9) + b'{"p') as in_body:
        assert status_on(in_head) == status_on(in_body) == 408
    with opened(server, head(10**6)) as dripping, pytest.raises(ConnectionError):
        wait_until(lambda: dripping.sendall(b" "))
    wait_until(lambda: server.metrics()["farspan_request_bytes"] == 0)


def test_a_connection_that_sends_nothing_is_closed(server, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    with opened(server, b"") as idle:
        assert idle.recv(1) == b""


def test_idle_and_stalled_connections_make_way_and_that_is_said_once(chat_model, monkeypatch, caplog):
    monkeypatch.setattr(app, "max_connections", lambda max_queue: 8)
    monkeypatch.setattr(connections, "MIN_AGE_SECONDS", 0.1)
    with serving(chat_model) as server, contextlib.ExitStack() as stack:
        starts = [b"", b"POST /v1", head(9) + b"{"] * 8
        clients = [stack.enter_context(opened(server, start)) for start in starts]
        assert server.fetch(COMPLETE, SOUND).status == 200
        assert [status_on(client) for client in clients[:17]] == [429] * 17
    assert caplog.text.count("limit of 8 connections") == 1


def test_uvicorn_says_a_warning_once(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "handlers", [caplog.handler])
    for _ in range(3):
        with opened(server, b"nonsense\r\n\r\n") as client:
            assert status_on(client) == 400
    assert len({id(record) for record in caplog.records}) == 1


def test_a_flood_of_tiny_chunks_is_read_a_little_at_a_time(server, monkeypatch):
    reads, receive = [], connections.Connection.data_received
    monkeypatch.setattr(
        connections.Connection,
        "data_received",
        lambda self, data: reads.append(len(data)) or receive(self, data),
    )
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in padded(5000)) + b"0\r\n\r\n"
    with opened(
        server, head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + chunks
    ) as client:
        assert status_on(client) == 200
    assert max(reads) <= 2048
