"""The time left in a stream's reports of its prefill."""

import pytest
from checkpoints import random_tokens
from serving import serving
from test_extensions import COMPLETE, answer

from farspan._time_left import Work
from farspan.serve.worker import Worker


def test_it_allows_for_attentions_growth(chat_model, monkeypatch):
    """Each step is given the time of its counted work."""
    deliver, seconds = Worker._deliver, []

    def deliver_with_made_up_time(worker, updates, _):
        done = updates[0].prompt_tokens_done
        seconds.append(Work.between(done - 128, done).cost(worker._key_cost) / 100)
        return deliver(worker, updates, seconds[-1])

    monkeypatch.setattr(Worker, "_deliver", deliver_with_made_up_time)
    with serving(chat_model, max_num_batched_tokens=128) as server:
        prompt = random_tokens(1280)
        chunks = answer(server, COMPLETE, prompt=prompt, max_tokens=1, stream=True, return_progress=True)
    first, *later = [
        chunk["prompt_progress"]["time_left_ms"] for chunk in chunks if "prompt_progress" in chunk
    ]
    assert first is None
    assert later == [pytest.approx(1000 * sum(seconds[done:10]), rel=0.07) for done in range(1, 11)]
