"""What `run` and `chat` share: choosing the sampling and showing the answer."""

import argparse
import sys
from typing import Any

from farspan import LLM, SamplingParams, Stream
from farspan._recommended import recommended_sampling
from farspan.cli import _flags
from farspan.cli._flags import switch, value
from farspan.cli._output import describe_speeds, print_json, print_note, speed_fields
from farspan.cli._prompt import add_template_arguments
from farspan.cli._shapes import add_shape_arguments
from farspan.cli._sources import SOURCES_FLAG, print_sources
from farspan.cli._values import index, json_value, limit, list_of

_MAX_TOKENS = 4096
_LONG_PROMPT = 512  # A prompt of fewer tokens is done before a progress bar is of use.
_FILTERS = ("top_p", "top_k", "min_p")

SAMPLING_FLAGS = {
    "max_tokens": value(
        limit,
        "N",
        f"the longest answer, or -1 for no limit; default {_MAX_TOKENS}, or what the KV cache holds",
    ),
    "temperature": value(float, "T", "0 is greedy"),
    "top_p": value(float, "P", "keep the best tokens whose probabilities add up to P"),
    "top_k": value(int, "K", "keep the best K tokens"),
    "min_p": value(float, "P", "keep tokens at least this share as likely as the best"),
    "seed": value(int, "N", "makes sampling repeatable"),
    "stop": {"action": "append", "metavar": "TEXT", "help": "end before this text; may be repeated"},
    "stop_token_ids": value(list_of(int), "ID,...", "end at these tokens"),
    "ignore_eos": switch("go on past the end of the text"),
    "logprobs": value(int, "K", "with --json: log-probabilities of each chosen token and the K best"),
    "logprob_token_ids": value(list_of(int), "ID,...", "with --json: report these in place of the best"),
    "prompt_logprobs": value(int, "K", "with --json: the same for the prompt's tokens"),
    "presence_penalty": value(float, "X", "from -2 to 2"),
    "frequency_penalty": value(float, "X", "from -2 to 2"),
    "repetition_penalty": value(float, "X", "above 0; 1 is none"),
    "skip_special_tokens": switch("leave special tokens out of the text; on by default"),
    "include_stop_str_in_output": switch("keep the stop string in the text"),
    "min_tokens": value(index, "N", "do not stop before so many tokens"),
    "logit_bias": value(json_value, "JSON", 'from token ids to what is added to their logits: {"7": -100}'),
    "allowed_token_ids": value(list_of(int), "ID,...", "choose only among these tokens"),
    "bad_words": {"action": "append", "metavar": "TEXT", "help": "never write this; may be repeated"},
    "thinking_token_budget": value(index, "N", "end the reasoning after so many tokens"),
}


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    add_template_arguments(parser)
    parser.add_argument("--sources", **SOURCES_FLAG)
    _flags.add(parser, "sampling (defaults come from the model)", SAMPLING_FLAGS)
    add_shape_arguments(parser)


def check_sampling(arguments: argparse.Namespace) -> None:
    """Checks the sampling flags early, before a download that may take minutes."""
    given = _flags.given(arguments, SAMPLING_FLAGS)
    SamplingParams(**given)
    for keyword in ("logprobs", "logprob_token_ids", "prompt_logprobs"):
        if keyword in given and not arguments.json:
            raise ValueError(f"{_flags.spell(keyword)} needs --json")


def start_answer(llm: LLM, arguments: argparse.Namespace, prompt: list[int]) -> Stream:
    room = max(llm.info()["kv_capacity_tokens"] - len(prompt), 1)
    given = _flags.given(arguments, SAMPLING_FLAGS)
    defaults = _recommended(llm, given)
    defaults["max_tokens"] = min(
        max(defaults.get("max_tokens", _MAX_TOKENS), given.get("min_tokens", 0)), room
    )
    if arguments.shape is not None:
        defaults.pop("stop", None)  # The model's own stop strings would cut a valid answer short.
    params = SamplingParams(
        **defaults | given, structured_outputs=arguments.shape, sources=arguments.sources or 0
    )
    return llm.stream(prompt, params, use_tqdm=not arguments.quiet and len(prompt) >= _LONG_PROMPT)


def show_answer(llm: LLM, arguments: argparse.Namespace, stream: Stream) -> None:
    with stream:
        for place, piece in enumerate(stream):
            if not arguments.json:
                shown = piece if llm.tokenizer is not None else f"{',' if place else ''}{piece.token_id}"
                print(shown, end="", flush=True)
    output = stream.output
    if arguments.json:
        print_json({**output, **speed_fields(stream.speeds)})
    else:
        print(flush=True)
        if arguments.sources:
            print_sources(output["sources"])
            sys.stdout.flush()
    cached = f" ({output['cached_tokens']:,} cached)" if output["cached_tokens"] else ""
    cut = ", cut off at the length limit" if output["finish_reason"] == "length" else ""
    counts = f"{output['prompt_tokens']:,} tokens in{cached}, {len(output['token_ids']):,} out{cut}"
    print_note(arguments, f"[{counts}; {describe_speeds(stream.speeds)}]")


def _recommended(llm: LLM, given: dict[str, Any]) -> dict[str, Any]:
    """What the model asks for. As in transformers, that is greedy unless it says otherwise."""
    chosen = recommended_sampling(llm.path, given, llm.modelfile.parameters)
    if not chosen.pop("do_sample") and given.keys().isdisjoint(_FILTERS):
        chosen["temperature"] = 0
    return chosen
