"""An engine with its tokenizer. `LLM`, the server and the commands submit their requests through it."""

import dataclasses
import functools
import itertools
import os
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farspan import _checks, _core
from farspan._generation import Job, Reply
from farspan._outputs import Origin
from farspan._prompts import Prompt, unpack_prompt
from farspan._rules import Rules, own_grammar, rules_for
from farspan._sampling import (
    MAX_CHOICES,
    ParamsForEach,
    SamplingParams,
    choice_seed,
    engine_params,
    params_for_each,
    source_count,
)
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.constraints.grammar import Grammar
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.vocabulary import NoTokenizer
from farspan._time_left import counted_key_cost

if TYPE_CHECKING:
    from farspan._documents.sources.finder import SourceFinder
    from farspan._text.constraints.compiler import Compiler


class Runner:
    overrun_tokens = 0  # A completion may run so many tokens past max_model_len.

    def __init__(
        self, path: Path, options: _core.EngineOptions, open_tokenizer: Callable[[], Tokenizer]
    ) -> None:
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes as long to load as a small model
            opening = pool.submit(_tokenizer_or_reason, open_tokenizer)
            self.engine = _core.Engine(path, options, self.overrun_tokens)
        self.key_cost = functools.cache(functools.partial(counted_key_cost, path, options))
        self.engine.hooks = {}
        self.engine.constraints = weakref.WeakValueDictionary()
        self.seeds: random.Random | None = None  # If set, this seeds the requests that have no seed.
        self._numbers = itertools.count()  # for constraints
        self._request_ids = itertools.count()
        self._compiler: Compiler | None = None
        self._source_finder: SourceFinder | None = None
        self._lock = threading.Lock()  # for those two, which are made at their first use
        self._path = path
        self._process = os.getpid()
        self.tokenizer, self.why_no_tokenizer = opening.result()
        self.tokenizer_eos = [] if self.tokenizer is None else _turn_ends(self.tokenizer, self.engine.info())

    def submit(self, prompts: Sequence[Prompt], sampling_params: ParamsForEach) -> Job:
        """If one of the prompts is refused, none is run."""
        self.require_own_process()
        params_list = params_for_each(sampling_params, len(prompts))
        job = Job(self.engine, self.key_cost)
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
        """Submits `params.n` choices, of which the i-th takes the seed plus i."""
        given, cache_salt = unpack_prompt(prompt)
        if not isinstance(given, str):
            ids = _checks.token_ids("prompt", given)
        elif given:
            ids = self.need_tokenizer("a text prompt").encode(_checks.text("prompt", given))
        else:
            ids = []  # to be refused, even if the tokenizer would add a token
        tokens = given if isinstance(given, ChatPrompt) else ids
        grammar = own_grammar(tokens, params, self.need_tokenizer)
        rules = self.rules_for(tokens, params, grammar=grammar, cache_salt=cache_salt)
        origin = Origin(
            str(next(self._request_ids)),
            given if isinstance(given, str) else None,
            ids,
            self.tokenizer,
            None if params.logprob_token_ids else params.logprobs,
            params.prompt_logprobs,
        )
        for index in range(_checks.integer("n", params.n, low=1, high=MAX_CHOICES)):
            reply = Reply(tokens, params, self.tokenizer)
            reply.origin = origin
            core = self.engine_params(params, rules, reply)
            if index > 0:
                core.prompt_logprobs = None  # With them a prompt is computed again.
                core.seed = choice_seed(core.seed, index)
            job.submit(ids, core, reply)

    def rules_for(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        grammar: Grammar | None,
        cache_salt: str = "",
    ) -> Rules:
        """Compiles what a prompt's choices share. It may take seconds, and any thread may call it."""
        rules = rules_for(prompt, params, grammar, cache_salt, self.need_tokenizer, self.compiler)
        if not (count := source_count("sources", params.sources)):
            return rules
        if not (isinstance(prompt, ChatPrompt) and prompt.documents):
            raise ValueError("sources needs a conversation with a document among its messages' parts")
        return dataclasses.replace(
            rules, new_tally=self.source_finder().tallies(prompt, prompt.documents, count)
        )

    def engine_params(self, params: SamplingParams, rules: Rules, reply: Reply) -> _core.SamplingParams:
        """The parameters of one choice. Its constraint and its tally of sources go to the reply."""
        core = engine_params(params)
        if not core.ignore_eos:
            core.stop_token_ids += self.tokenizer_eos
        if core.seed is None and self.seeds is not None:
            core.seed = self.seeds.getrandbits(64)
        core.bad_word_ids, core.cache_salt = rules.bad_word_ids, rules.cache_salt
        if rules.new_constraint is not None:
            key = next(self._numbers)
            self.engine.constraints[key] = reply.constraint = rules.new_constraint()
            core.constrain(self.engine, key)
        if rules.new_tally is not None:
            reply.tally = rules.new_tally()
            reply.tally.ask(core)
        return core

    def source_finder(self) -> "SourceFinder":
        from farspan._documents.sources.finder import SourceFinder  # NumPy is slow to import.

        with self._lock:
            if self._source_finder is None:
                self._source_finder = SourceFinder(self.engine, self._path, self.need_tokenizer("sources"))
            return self._source_finder

    def compiler(self, purpose: str) -> "Compiler":
        from farspan._text.constraints.compiler import Compiler  # Most programs never need llguidance.

        with self._lock:
            if self._compiler is None:
                info = self.engine.info()
                eos_ids = list(dict.fromkeys([*self.tokenizer_eos, *info["eos_token_ids"]]))
                self._compiler = Compiler(
                    self.need_tokenizer(purpose).vocabulary, info["vocab_size"], eos_ids
                )
            return self._compiler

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
