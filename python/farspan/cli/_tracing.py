"""What `trace` and `check` share: the tokens, the part of the model that they need, and the tracing."""

import argparse
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from farspan import Speeds, Tokenizer, _checks, _core
from farspan._options import OPTIONS, engine_options
from farspan._progress import Progress
from farspan._sources import DRAFT_HEAD, find_config, find_model, find_tokenizer
from farspan._text.tokens.vocabulary import NoTokenizer
from farspan.cli import _flags
from farspan.cli._flags import value
from farspan.cli._input import ENCODING_FLAG, FILE_FLAG, NO_STDIN_FLAG, read_prompt, refuse_text_beside_tokens
from farspan.cli._model import ENGINE_FLAGS, hide_downloads_if_quiet
from farspan.cli._values import index, list_of

TRACING_ENGINE_FLAGS = {
    **ENGINE_FLAGS,
    "dtype": value(str, "TYPE", "default float32, which rounds nothing; auto is the tuned path"),
}
TRACE_FLAGS = {
    "prompt": value(str, "TEXT", "text to trace, as it is, with no chat template"),
    "file": FILE_FLAG,
    "encoding": ENCODING_FLAG,
    "no_stdin": NO_STDIN_FLAG,
    "tokens": value(list_of(int), "ID,...", "token ids in place of text"),
    "taps": value(str, "PATTERN", "such as 'q_roped,layers.3.*'; default: all"),
    "layer": value(list_of(index), "N,...", "only these layers; the later ones are not even opened"),
    "decode": value(index, "N", "run the last N tokens one by one, through the KV cache"),
    "start_position": value(index, "N", "the first token's position for RoPE; default 0"),
    "round": value(str, "TYPE", "bfloat16 or float16: round after each stage, as a port does"),
}
_IN_LAYER = re.compile(r"layers\.(\d+)\.(mlp\.|ffn\.)?")


@dataclass
class PreparedTrace:
    """A trace that is ready to be made. `scope` has its taps, and how much of the model they need."""

    path: Path
    engine: _core.EngineOptions
    options: _core.ReplayOptions
    scope: dict[str, Any]

    def write(self, tokens: list[int], output: Path, *, quiet: bool) -> None:
        progress = Progress(prompt_tokens=len(tokens), requests=1, show_prefill=not quiet, show_decode=False)
        shown = 0

        def advance(done: int) -> None:
            nonlocal shown
            progress.advance(Speeds(), prompt_tokens=done - shown, generated_tokens=0, finished=0)
            shown = done

        try:
            _core.replay(self.path, self.engine, self.options, tokens, output, advance)
        finally:
            progress.close()


def prepare_trace(
    arguments: argparse.Namespace,
    model: str,
    *,
    raw: bool = False,
    whole: bool = False,
    output: Path | None = None,
) -> PreparedTrace:
    """From the hub this downloads only the files that the taps need, unless the `whole` model is wanted.

    It downloads none if the trace may not be written to `output`.
    """
    hide_downloads_if_quiet(arguments)
    given = _flags.given(arguments, ENGINE_FLAGS)
    if "int8" not in (given.get("quantization"), given.get("kv_cache_dtype")):
        given.setdefault("dtype", "float32")
    engine = engine_options(**{name: setting for name, setting in given.items() if name in OPTIONS})
    if unused := sorted(given.keys() - {"revision", "tokenizer", *OPTIONS}):
        raise ValueError(f"{_flags.spell(unused[0])} does not apply to a trace")
    options = _core.ReplayOptions()
    options.raw = raw
    options.taps = _checks.text("--taps", getattr(arguments, "taps", "*"))
    options.layers = getattr(arguments, "layer", [])
    options.decode = getattr(arguments, "decode", 0)
    options.start_position = getattr(arguments, "start_position", 0)
    options.round = _checks.text("--round", getattr(arguments, "round", ""))

    revision = given.get("revision")
    with find_config(model, revision) as config:
        scope = _core.replay_scope(config, engine, options)
    needed = scope | {"head": whole or scope["head"], "drafts": engine.speculative == "mtp"}
    path = find_model(
        model,
        revision,
        check_config=lambda _: None if output is None else _core.check_replay_output(output, options),
        needs_tensor=partial(_needs_tensor, needed),
    )
    return PreparedTrace(path, engine, options, scope)


def _needs_tensor(scope: dict[str, Any], name: str) -> bool:
    if name.startswith(DRAFT_HEAD):
        return bool(scope["head"] and scope["drafts"])
    if scope["head"] or not (found := _IN_LAYER.search(name)):
        return bool(scope["head"]) or "embed" in name
    layers_after: int = scope["layers"] - 1 - int(found[1])
    return layers_after > 0 or (layers_after == 0 and (scope["last_feed_forward"] or not found[2]))


def given_input(arguments: argparse.Namespace) -> list[int] | str | None:
    """Token ids or text, if there is either."""
    if "tokens" not in arguments:
        return _checks.optional(_checks.text, "--prompt", read_prompt(arguments))
    for name in ("prompt", "file"):
        if name in arguments:
            raise ValueError(f"give only one of {_flags.spell(name)} and --tokens")
    refuse_text_beside_tokens(arguments)
    return _checks.token_ids("--tokens", arguments.tokens)


def token_ids(arguments: argparse.Namespace, given: list[int] | str, model: Path) -> list[int]:
    if not isinstance(given, str):
        return given
    try:
        tokenizer = Tokenizer(find_tokenizer(arguments.tokenizer) if "tokenizer" in arguments else model)
    except NoTokenizer as reason:
        raise ValueError(f"{reason}. --tokens needs none") from None
    return tokenizer.encode(given)
