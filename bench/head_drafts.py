"""Times the cycles of a file from bench.hybrid_gguf, plainly and with speculative="mtp" by turns.

Takes a job as JSON, and prints a line of JSON for each turn of both.
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from bench.hybrid_gguf import CYCLE, SPAN
from farspan import LLM, SamplingParams

COUNTERS = ("steps", "drafted_tokens", "accepted_drafts")


def follow(llm: LLM, cycle: int, start: int, tokens: int) -> dict[str, Any]:
    """The time and the counters start at the first token, which the prefill gives."""
    prompt, *expected = (cycle * CYCLE + (start + place) % CYCLE for place in range(-1, tokens + 1))
    with llm.stream(
        [prompt], SamplingParams(temperature=0, max_tokens=tokens + 1, ignore_eos=True)
    ) as stream:
        next(stream)
        before, begin = llm.stats(), time.perf_counter()
        for _ in stream:
            pass
        seconds, after = time.perf_counter() - begin, llm.stats()
    if stream.output["token_ids"] != expected:
        sys.exit(f"cycle {cycle} went {stream.output['token_ids']}, and not {expected}")
    counts = {name: after.get(name, 0) - before.get(name, 0) for name in COUNTERS}
    return {"seconds_per_token": seconds / tokens, "tokens": tokens, **counts}


def turns(file: str, rates: list[int], tokens: int, rounds: int, threads: int) -> Iterator[dict[str, Any]]:
    with LLM(file, threads=threads) as plain, LLM(file, threads=threads, speculative="mtp") as drafting:
        for llm in (plain, drafting):
            follow(llm, 0, 0, 4)
        for start in range(0, rounds * tokens, tokens):
            for cycle, rate in enumerate(rates):
                # Plain steps are all alike, so a few will do.
                found = follow(plain, cycle, start, SPAN)
                yield {"rate": rate, "plain": found, "drafting": follow(drafting, cycle, start, tokens)}


if __name__ == "__main__":
    for record in turns(**json.loads(sys.argv[1])):
        print(json.dumps(record))
