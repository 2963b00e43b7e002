"""The server on top of tensor parallelism."""

import os
import signal
from pathlib import Path

import pytest
from serving import HELLO, serving

pytestmark = pytest.mark.slow


def test_it_answers_as_one_process_does_and_is_unwell_once_the_ranks_have_died(chat_model):
    def reply(server):
        answer = server.client.chat.completions.create(model="m", messages=HELLO, temperature=0, max_tokens=8)
        return answer.choices[0].message.content

    with serving(chat_model, dtype="float32") as server:
        expected = reply(server)
    children = Path("/proc/thread-self/children")
    before = set(children.read_text().split())
    with serving(chat_model, dtype="float32", tensor_parallel_size=2) as server:
        assert reply(server) == expected
        assert server.fetch("/health").status == 200
        [launcher] = set(children.read_text().split()) - before
        os.kill(int(launcher), signal.SIGTERM)
        os.waitid(os.P_PID, int(launcher), os.WEXITED | os.WNOWAIT)
        health = server.fetch("/health")
        assert (health.status, "a rank has died" in health.text) == (503, True)
        assert server.fetch("/v1/completions", {"model": "m", "prompt": "Hello"}).status == 500
