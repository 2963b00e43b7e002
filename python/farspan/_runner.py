"""An engine with its tokenizer. `LLM`, the server and the commands submit their requests through it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from farspan import _checks, _core
from farspan._generation import Job, Reply
from farspan._sampling import ParamsForEach, SamplingParams, engine_params, params_for_each
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.vocabulary import NoTokenizer

Prompt = str | Sequence[int]


class Runner:
    overrun_tokens = 0  # A completion may run so many tokens past max_model_len.

    def __init__(
        self, path: Path, options: _core.EngineOptions, open_tokenizer: Callable[[], Tokenizer]
    ) -> None:
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes as long to load as a small model
            opening = pool.submit(_tokenizer_or_reason, open_tokenizer)
            self.engine = _core.Engine(path, options, self.overrun_tokens)
        self.engine.hooks = {}
        self._process = os.getpid()
        self.tokenizer, self.why_no_tokenizer = opening.result()
        self.tokenizer_eos = [] if self.tokenizer is None else _turn_ends(self.tokenizer, self.engine.info())

    def submit(self, prompts: Sequence[Prompt], sampling_params: ParamsForEach) -> Job:
        """If one of the prompts is refused, none is run."""
        self.require_own_process()
        params_list = params_for_each(sampling_params, len(prompts))
        job = Job(self.engine)
        try:
            for index, (prompt, params) in enumerate(zip(prompts, params_list, strict=True)):
                try:
                    self.submit_to(job, prompt, params)
                except ValueError as error:
                    if len(prompts) == 1:
                        raise
                    raise ValueError(f"prompts[{index}]: {error}") from None
        except BaseException:
            job.close()  # a traceback would keep it alive
            raise
        return job

    def submit_to(self, job: Job, prompt: Prompt, params: SamplingParams) -> None:
        if not isinstance(prompt, str):
            ids = _checks.token_ids("prompt", prompt)
        elif prompt:
            ids = self.need_tokenizer("a text prompt").encode(_checks.text("prompt", prompt))
        else:
            ids = []  # to be refused, even if the tokenizer would add a token
        given = prompt if isinstance(prompt, ChatPrompt) else ids
        job.submit(ids, self.engine_params(params), Reply(given, params, self.tokenizer))

    def engine_params(self, params: SamplingParams) -> _core.SamplingParams:
        core = engine_params(params)
        if not core.ignore_eos:
            core.stop_token_ids += self.tokenizer_eos
        return core

    def require_own_process(self) -> None:
        if os.getpid() != self._process:  # the engine would wait for threads that a fork does not copy
            raise ValueError("an LLM cannot be used after a fork; open one in the new process")

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, so use token ids: {self.why_no_tokenizer}")
        return self.tokenizer


def _turn_ends(tokenizer: Tokenizer, info: dict[str, Any]) -> list[int]:
    """A chat model's end of turn may be named by its tokenizer alone, and Qwen3.5's by nothing at all."""
    ends = [tokenizer.eos_token_id]
    if info["model_type"].startswith("qwen3_5"):
        ends.append(tokenizer.convert_tokens_to_ids("<|im_end|>"))
    return [end for end in dict.fromkeys(ends) if end is not None and end < info["vocab_size"]]


def _tokenizer_or_reason(open_tokenizer: Callable[[], Tokenizer]) -> tuple[Tokenizer | None, str]:
    """Raised from the future, the error would make a cycle that keeps the callers' frames alive."""
    try:
        return open_tokenizer(), ""
    except NoTokenizer as reason:
        return None, str(reason)
