"""The model that a command opens. Every argument of `LLM` is a flag."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from farspan import LLM, SamplingParams, _core
from farspan._options import OPTIONS
from farspan._sources import find_config
from farspan.cli import _flags
from farspan.cli._extension import extend, options_of
from farspan.cli._flags import switch, value
from farspan.cli._values import count, json_value, limit

_FLAG_TYPES = {"integer": int, "count": count, "power_of_two": count, "fraction": float, "json": json_value}


def _flag(option: _core.Option) -> dict[str, Any]:
    if option.kind == "boolean":
        return switch(option.help + ("; on by default" if option.default else ""))
    parse = limit if option.kind == "count" and option.default is None else _FLAG_TYPES.get(option.kind, str)
    default = f"; default {option.default}" if isinstance(option.default, int | float) else ""
    return value(parse, option.metavar, option.help + default)


TEXT_FLAGS = {
    "tokenizer": value(str, "NAME", "a folder or a hub name to take the tokenizer and chat template from"),
    "chat_template": value(str, "TEMPLATE", "a Jinja template or its file, in place of the model's"),
}
ENGINE_FLAGS = {
    "revision": value(str, "NAME", "a branch, tag or commit of a model on the hub"),
    **TEXT_FLAGS,
    "context": value(count, "N", "tokens to allow, such as 32K, with YaRN if the model's length is less"),
    **{name: _flag(option) for name, option in OPTIONS.items()},
}


def add_model_arguments(
    parser: argparse.ArgumentParser, *, optional: bool = False, flags: _flags.Flags = ENGINE_FLAGS
) -> None:
    nargs = "?" if optional else None
    names = "a folder, a GGUF file, a hub name (OWNER/REPO, or OWNER/REPO:Q4_K_M for GGUF) or ollama:NAME"
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help=names)
    _flags.add(parser, "engine", flags)


def hide_downloads_if_quiet(arguments: argparse.Namespace) -> None:
    """Their bars are hidden from a log too, where every redraw would stay."""
    if arguments.quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # read when a hub name imports the library


@contextmanager
def interruptible_load(ranks: int) -> Iterator[None]:
    """Python's handler would run only after the load, which without ranks has nothing to clean up."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler and ranks == 1:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def engine_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `LLM` that the flags stand for. --context becomes the overrides that it needs."""
    hide_downloads_if_quiet(arguments)
    keywords = _flags.given(arguments, ENGINE_FLAGS)
    options_of(keywords)  # refuses a bad one before any download
    if (context := keywords.pop("context", None)) is None:
        return keywords
    with find_config(arguments.model, keywords.get("revision")) as path:
        keywords, extension = extend(path, keywords, context)
    if extension and (extension.is_far or not arguments.quiet):
        print(f"farspan: for --context {context}, {extension.describe()}", file=sys.stderr)
    return keywords


def load_model(model: str, keywords: dict[str, Any]) -> LLM:
    with interruptible_load(keywords.get("tensor_parallel_size", 1)):
        return LLM(model, **keywords)


def open_model(arguments: argparse.Namespace) -> LLM:
    return load_model(arguments.model, engine_keywords(arguments))


def require_room(llm: LLM, prompt_tokens: int, params: SamplingParams) -> None:
    """Has the engine refuse a request that can never fit, before time goes into it or into shorter ones."""
    llm.stream([0] * prompt_tokens, params).close()
