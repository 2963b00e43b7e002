"""The cases, for an engine that takes requests and fills its cache only by computing a prompt."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from bench.checkpoints import read_config
from bench.contenders import Job, Timings, repeated
from bench.workload import SHORT_PROMPT, Case

# Each takes token ids and the number of new tokens, chooses them greedily, and reuses no prefix.
Stream = Callable[[list[int], int], list[float]]  # returns each token's time.perf_counter()
Generate = Callable[[list[list[int]], int], object]


def time_case(job: Job, stream: Stream, generate: Generate, version: str) -> Timings:
    case, choose = job.case, random.Random(0).choices
    vocabulary = range(read_config(job.folder)["vocab_size"])
    decodes: list[float] = []

    def time_request(length: int, then: Case | None = None) -> float:
        """The time to the first token. The repeats of `then` follow one another, each a little deeper."""
        prompt, count = choose(vocabulary, k=length), 1 + then.tokens * then.repeats if then else 1
        begin = time.perf_counter()
        arrivals = stream(prompt, count)
        if len(arrivals) != count:
            raise RuntimeError(f"{count} tokens were asked for, and {len(arrivals)} came")
        if then:
            decodes.extend(end - start for start, end in pairwise(arrivals[:: then.tokens]))
        return arrivals[0] - begin

    def time_short_decode() -> float:
        time_request(1, replace(case, repeats=1))
        return decodes.pop()

    def time_batch() -> float:
        prompts = [choose(vocabulary, k=case.depth) for _ in range(case.requests)]
        begin = time.perf_counter()
        generate(prompts, case.tokens)
        return time.perf_counter() - begin

    if case.kind != "start":
        stream(choose(vocabulary, k=1 if case.kind == "decode" else min(case.length, SHORT_PROMPT)), 3)
    if case.kind == "batch":
        return Timings(repeated(job, time_batch), version)
    if case.kind == "decode" and not case.depth:
        return Timings(repeated(job, time_short_decode), version)
    if case.kind == "decode":
        time_request(case.depth, case)
        return Timings(decodes, version)
    seconds = repeated(job, lambda: time_request(case.tokens, None if decodes else job.then))
    return Timings(seconds, version, decodes)
