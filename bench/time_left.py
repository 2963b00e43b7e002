"""How well the time of a prefill is foretold: by `farspan plan` before it, and by the time left during it.

python -m bench.time_left MODEL --length 32K [--threads N] [--clock cpu] [--steps FILE]
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from farspan import LLM, SamplingParams, _core
from farspan._sampling import engine_params
from farspan._time_left import TimeLeft, foretell
from farspan.cli._extension import options_of
from farspan.cli._model import add_model_arguments, engine_keywords
from farspan.cli._values import count

DECODED_TOKENS = 32
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Step(NamedTuple):
    done: int  # prompt tokens, at its end
    seconds: float


def record(llm: LLM, length: int, clock: Callable[[], float]) -> tuple[list[Step], float]:
    """The steps of a prefill of random tokens, and the tokens a second of the decode after it."""
    inbox = _core.Inbox(llm.runner.engine)
    params = SamplingParams(temperature=0, max_tokens=1 + DECODED_TOKENS, ignore_eos=True)
    inbox.submit(random.choices(range(llm.info()["vocab_size"]), k=length), engine_params(params))
    steps: list[Step] = []
    decode_seconds, start = 0.0, clock()
    while updates := inbox.collect():
        seconds = clock() - start
        if steps and steps[-1].done == length:
            decode_seconds += seconds
        else:
            steps.append(Step(updates[-1].prompt_tokens_done, seconds))
        start = clock()
    return steps, DECODED_TOKENS / decode_seconds


def forecasts(steps: list[Step], key_cost: float) -> Iterator[tuple[float, float, float, float]]:
    """After each step: the share done, and the time left in truth, as shown, and at the mean speed."""
    length, total = steps[-1].done, sum(step.seconds for step in steps)
    time_left, elapsed = TimeLeft([length], key_cost), 0.0
    for before, step in itertools.pairwise([Step(0, 0), *steps[:-1]]):
        elapsed += step.seconds
        time_left.advance(before.done, step.done, 0)
        shown = time_left.end_step(step.seconds) or 0
        yield step.done / length, total - elapsed, shown, elapsed * (length - step.done) / step.done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--length", type=count, default=8000, help="tokens of the prompt")
    parser.add_argument(
        "--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine"
    )
    parser.add_argument("--steps", type=Path, help="also write the steps to this file, as JSON")
    arguments = parser.parse_args(namespace=argparse.Namespace(quiet=True))
    length = arguments.length
    vars(arguments).setdefault("context", length + 1 + DECODED_TOKENS)
    keywords = engine_keywords(arguments)
    with LLM(arguments.model, **keywords) as llm:
        clock = CLOCKS[arguments.clock]
        start, wall_start = clock(), time.perf_counter()
        planned = foretell(llm.path, options_of(keywords), length)
        share = (clock() - start) / (time.perf_counter() - wall_start)  # The plan goes by the wall's clock.
        steps, decode_speed = record(llm, length, clock)
        key_cost = llm.runner.key_cost()
    if arguments.steps:
        arguments.steps.write_text(json.dumps({"key_cost": key_cost, "steps": steps}))

    rows = list(forecasts(steps, key_cost))
    print(" done  true left      shown  at the mean speed")
    for done, true, shown, plain in rows[:: max(len(rows) // 12, 1)]:
        print(f"{done:5.0%} {true:8.1f} s {shown:8.1f} s {plain:16.1f} s")
    if late := [row for row in rows if row[0] >= 0.1]:
        worst, plain = (max(abs(row[column] / row[1] - 1) for row in late) for column in (2, 3))
        print(f"Worst error after a tenth: {worst:.0%}; at the mean speed it would be {plain:.0%}")
    print(f"Measured: {sum(step.seconds for step in steps):.1f} s, then {decode_speed:.1f} tokens/s")
    if planned:
        print(f"Planned:  {planned[0] * share:.1f} s, then {planned[1] / share:.1f} tokens/s")


if __name__ == "__main__":
    main()
