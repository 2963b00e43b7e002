"""Hides a number in a long prompt and has the model find it. Exits with 1 if any is missed."""

import argparse
import re
from typing import TYPE_CHECKING, Any

from farspan import LLM, SamplingParams
from farspan._progress import format_speed
from farspan.cli._context import require_length
from farspan.cli._html import add_html_argument
from farspan.cli._model import add_model_arguments, open_model, require_room
from farspan.cli._output import print_json, print_note, print_table, speed_fields
from farspan.cli._values import count, fraction, list_of
from farspan.needle import MAX_LENGTH, generate_needle_prompt

if TYPE_CHECKING:
    from farspan._inspect.pages import Attention

Trial = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--length", type=list_of(count), default=[8000], metavar="N,...", help="tokens; default 8000")
    add("--depth", type=list_of(fraction), default=[0.5], metavar="D,...", help="0 is the start; default 0.5")
    add("--value", default="7492", metavar="TEXT", help="the number to hide; default 7492")
    add("--max-tokens", type=count, default=32, metavar="N", help="the longest answer; default 32")
    add("--raw", action="store_true", help="ask with no chat template")
    add_html_argument(parser, "the grid, and where the model looked")


def run(arguments: argparse.Namespace) -> int:
    lengths, depths = sorted(set(arguments.length)), sorted(set(arguments.depth))
    if lengths[-1] > MAX_LENGTH:
        raise ValueError(f"--length must be at most {MAX_LENGTH}, got {lengths[-1]}")
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    with open_model(arguments) as llm:
        if llm.tokenizer is None:
            raise ValueError(f"needle needs a tokenizer: {llm.runner.why_no_tokenizer}")
        require_length(llm, arguments, lengths[-1], "--length is")
        require_room(llm, _prompt_length(llm, arguments, lengths[-1]), params)
        tried = [[_try(llm, arguments, params, length, depth) for depth in depths] for length in lengths]

    grid = [[trial for trial, _ in row] for row in tried]
    trials = [trial for row in grid for trial in row]
    found = all(trial["found"] for trial in trials)
    if arguments.json:
        print_json({"model": arguments.model, "value": arguments.value, "found": found, "trials": trials})
    elif len(trials) == 1:
        _print_trial(trials[0], arguments.value)
    else:
        _print_grid(grid, arguments.value)
    if arguments.html is not None:
        from farspan._inspect.pages import write_needle_page

        attention = [own for row in tried for _, own in row if own is not None]
        write_needle_page(arguments.html, arguments.model, arguments.value, grid, attention)
    return 0 if found else 1


def _prompt_length(llm: LLM, arguments: argparse.Namespace, length: int) -> int:
    """At the very end of the context, the answer's room comes out of the prompt."""
    context: int = llm.info()["max_model_len"]
    return min(length, max(context - int(arguments.max_tokens), 1))


def _try(
    llm: LLM, arguments: argparse.Namespace, params: SamplingParams, length: int, depth: float
) -> tuple[Trial, "Attention | None"]:
    target = _prompt_length(llm, arguments, length)
    prompt, value = generate_needle_prompt(llm.tokenizer, target, depth, arguments.value, not arguments.raw)
    print_note(arguments, f"Hiding {value} at depth {depth:g} of {target:,} tokens")
    with llm.stream(prompt, params, use_tqdm=not arguments.quiet) as stream:
        answer = "".join(stream).strip()
    trial = {
        "length": length,
        "depth": depth,
        "found": re.search(rf"(?<!\d){re.escape(value)}(?!\d)", answer) is not None,
        "answer": answer,
        "prompt_tokens": stream.output["prompt_tokens"],
        "cached_tokens": stream.output["cached_tokens"],
        "seconds": stream.speeds.prefill_seconds + stream.speeds.decode_seconds,
        **speed_fields(stream.speeds),
    }
    if arguments.html is None:
        return trial, None
    from farspan.cli._needle_attention import measure_attention  # NumPy and Jinja are slow to import

    # Attention is measured now, while the prefix cache has the prompt.
    return trial, measure_attention(llm, prompt, value, stream.output["token_ids"])


def _print_trial(trial: Trial, value: str) -> None:
    print(f"Answer: {trial['answer']}")
    print(
        f"{'Found' if trial['found'] else 'Missed'} {value} in {trial['prompt_tokens']:,} tokens, "
        f"in {trial['seconds']:.1f} s: prefill {format_speed(trial['prefill_tokens_per_second'])}, "
        f"decode {format_speed(trial['decode_tokens_per_second'])}"
    )


def _print_grid(grid: list[list[Trial]], value: str) -> None:
    """A row's speeds are those of its first trial, which takes the least from the prefix cache."""
    rows = [["length \\ depth", *(f"{trial['depth']:g}" for trial in grid[0]), "prefill", "decode"]]
    for row in grid:
        marks = ["found" if trial["found"] else "MISSED" for trial in row]
        speeds = [format_speed(row[0][f"{phase}_tokens_per_second"]) for phase in ("prefill", "decode")]
        rows.append([f"{row[0]['length']:,}", *marks, *speeds])
    print_table(rows)
    hits = sum(trial["found"] for row in grid for trial in row)
    print(f"Found {value} in {hits} of {len(grid) * len(grid[0])} prompts")
