"""The time left of a prefill, on made-up step times."""

import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest

from farspan import LLM, SamplingParams, _generation
from farspan._options import engine_options
from farspan._time_left import TimeLeft, Work, counted_key_cost

LENGTH = 32768
KEY_COST = 1 / 3000  # as in a small dense model


def steps(key_cost, *, start=0, end=LENGTH):
    """Each takes about a second, as the scheduler's do."""
    while start < end:
        stop = min(start + max(int(600 / (1 + key_cost * start)), 64), end)
        yield start, stop, Work.between(start, stop).cost(key_cost) / 600
        start = stop


def worst_error(timed, *, cached=0, prior=KEY_COST):
    """Once a tenth is done, and while several steps are left, so that the noise of one does not decide."""
    time_left, errors = TimeLeft([LENGTH], prior), []
    for index, (start, stop, seconds) in enumerate(timed[:-8]):
        time_left.advance(start if index else 0, stop, cached)
        shown = time_left.end_step(seconds)
        if stop - cached >= (LENGTH - cached) / 10:
            errors.append(abs(shown / sum(later for *_, later in timed[index + 1 :]) - 1))
    return max(errors)


@pytest.mark.parametrize("times", [0.5, 1, 2])
def test_the_steps_correct_a_prior_that_is_wrong(times):
    assert worst_error(list(steps(times * KEY_COST))) < 0.1


@pytest.mark.parametrize("seed", range(10))
def test_noise_does_not_wreck_it(seed):
    noise = random.Random(seed)
    timed = [(*span, seconds * noise.uniform(0.85, 1.15)) for *span, seconds in steps(1.1 * KEY_COST)]
    assert worst_error(timed) < 0.2


def test_a_slow_first_step_is_forgotten():
    (start, stop, seconds), *later = steps(KEY_COST)
    assert worst_error([(start, stop, 20 * seconds), *later]) < 0.02


def test_a_model_whose_cost_hardly_grows():
    assert worst_error(list(steps(1e-6)), prior=2e-6) < 0.05


def test_cached_tokens_take_no_time_but_add_depth():
    assert worst_error(list(steps(KEY_COST, start=16384)), cached=16384) < 0.02


def test_each_prompt_of_a_batch_begins_at_depth_zero():
    lengths = [6000, 2000, 6000]
    timed = list(itertools.chain(*(steps(KEY_COST, end=length) for length in lengths)))
    time_left = TimeLeft(lengths, KEY_COST)
    for index, (start, stop, seconds) in enumerate(timed):
        time_left.advance(start, stop, 0)
        left = sum(later for *_, later in timed[index + 1 :])
        assert time_left.end_step(seconds) == pytest.approx(left, rel=0.03)


def test_there_is_no_time_until_a_step_has_computed_something():
    time_left = TimeLeft([1000], KEY_COST)
    time_left.advance(0, 512, 512)
    assert time_left.end_step(0.1) is None


def test_the_prior_follows_the_models_shape(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    width, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    weights = width * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    assert counted_key_cost(tiny_model, engine_options()) == pytest.approx(2 * queries / weights)
    assert counted_key_cost(tmp_path / "gone", engine_options()) > 0


def test_a_log_shows_it(tiny_model, monkeypatch, capsys):
    """The clock gives each step of 256 tokens the time of its counted work."""
    with LLM(tiny_model, max_num_batched_tokens=256) as llm:
        seconds = [Work.between(at, at + 256).cost(llm.runner.key_cost()) / 20 for at in range(0, 4000, 256)]
        ticks = itertools.chain.from_iterable((0, one) for one in seconds)
        monkeypatch.setattr(_generation, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
        lines = itertools.count(step=100)
        monkeypatch.setattr("farspan._progress.time", SimpleNamespace(monotonic=lambda: next(lines)))
        llm.generate([[1] * 3840], SamplingParams(max_tokens=1))
    shown = re.findall(r"([\d,]+)/3,840 tokens \[[\d:]+<([\d:]+)", capsys.readouterr().err)
    assert len(shown) >= 8
    for done, left in shown:
        left = sum(int(part) * 60**place for place, part in enumerate(reversed(left.split(":"))))
        assert left == pytest.approx(sum(seconds[int(done.replace(",", "")) // 256 : 15]), rel=0.07)
