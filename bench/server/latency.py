"""Short requests that arrive during one long prefill."""

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from bench.markdown import figure, table
from bench.server import TOKEN_IDS, YARN_OPTIONS
from bench.server.child import farspan_server
from bench.server.client import CHAT, COMPLETIONS, STREAMED, AnswerError, Client, Json, events, has_token
from bench.server.jobs import chat_about, story
from bench.suites import say

LONG_TOKENS = 16_384
# The pause between short requests varies by more than a step takes, so they arrive at every point of one.
PAUSE_SECONDS = (1.0, 4.0)


@dataclass(frozen=True)
class Timing:
    first_token: float
    longest_silence: float
    prompt_tokens: int


@dataclass
class Latency:
    long: Timing
    alone: list[Timing]
    beside: list[Timing]
    failed: bool = False

    def markdown(self) -> str:
        rows = [["Short requests", "Sent", "First token, median s", "Max s"]]
        for title, timings in (("Alone", self.alone), ("During the prefill", self.beside)):
            seconds = [timing.first_token for timing in timings]
            rows.append([title, str(len(seconds)), figure(statistics.median(seconds)), figure(max(seconds))])
        title = (
            f"With YaRN, {self.long.prompt_tokens} prompt tokens took {figure(self.long.first_token)} s, "
            f"and their stream was silent for at most {figure(self.long.longest_silence)} s. A short "
            f"request has about {statistics.median(one.prompt_tokens for one in self.beside):.0f} tokens."
        )
        return f"{title}\n\n{table(rows)}"


def time_stream(client: Client, path: str, body: Json) -> Timing:
    body = body | STREAMED | {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    begin = time.perf_counter()
    with client.post(path, body) as response:
        arrivals = [(time.perf_counter() - begin, event) for event in events(response)]
    tokens = [seconds for seconds, event in arrivals if has_token(event)]
    if not tokens:
        raise AnswerError("a stream had no token")
    moments = [0.0, *(seconds for seconds, _ in arrivals)]
    silence = max(later - earlier for earlier, later in itertools.pairwise(moments))
    return Timing(tokens[0], silence, arrivals[-1][1]["usage"]["prompt_tokens"])


def measure(folder: Path, threads: int) -> Latency:
    say(f"Latency: short requests during a prefill of {LONG_TOKENS} tokens")
    rng = random.Random(0)
    with ThreadPoolExecutor(1) as pool, farspan_server(folder, threads, **YARN_OPTIONS) as server:

        def time_short() -> Timing:
            return time_stream(server.client, CHAT, chat_about(story(rng, 2)))

        alone = [time_short() for _ in range(4)][1:]  # the first warms up
        prompt = rng.choices(TOKEN_IDS, k=LONG_TOKENS)
        long = pool.submit(time_stream, server.client, COMPLETIONS, {"prompt": prompt})
        beside = []
        while not wait([long], rng.uniform(*PAUSE_SECONDS)).done:
            beside.append(time_short())
        timing = long.result()
        if not beside:
            raise AnswerError("the prefill ended before any short request was sent")
    return Latency(timing, alone, beside)
