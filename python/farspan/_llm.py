"""The engine, with text in and out."""

import logging
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farspan import _checks, _core
from farspan._generation import Job, Output, Reply, Stream, log_warnings
from farspan._hub import find_model
from farspan._inspect.hooks import Hook, HookHandle, tap_pattern
from farspan._options import OPTIONS, EngineKeywords, engine_options, name_keywords
from farspan._sampling import SamplingParams, engine_params
from farspan._text.chat.messages import Message
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.vocabulary import has_tokenizer, why_no_tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

Prompt = str | Sequence[int]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None

_log = logging.getLogger("farspan")


class LLM:
    """A loaded model with its KV cache. Several threads may use it at once, and then share its batches.

    `model` is a folder or a hub name. docs/python.md describes the other arguments.
    """

    _overrun_tokens = 0  # A completion may run so many tokens past max_model_len.

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        **keywords: "Unpack[EngineKeywords]",
    ) -> None:
        options = engine_options(**keywords)  # before a download that may take minutes
        self.folder = find_model(
            model,
            _checks.optional(_checks.text, "revision", revision),
            check_config=lambda folder: _core.footprint(folder, None, options),
        )
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes as long to load as a small model
            tokenizer = pool.submit(_open_tokenizer, self.folder)
            engine = _core.Engine(self.folder, options, self._overrun_tokens)
        self.tokenizer = tokenizer.result()
        engine.hooks = {}
        self._engine = engine
        self._process = os.getpid()
        self._tokenizer_eos = self._usable_tokenizer_eos()
        log_warnings(engine)
        for_the_gpu = [name for name, option in OPTIONS.items() if option.for_gpu and getattr(options, name)]
        if for_the_gpu and options.device != "cuda":
            _log.warning("farspan: on the CPU these have no effect: %s", ", ".join(for_the_gpu))

    name_keywords(__init__)

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the cache. Calls in flight, and later ones, raise ValueError."""
        self._engine.close()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: ParamsForEach = None, use_tqdm: bool = True
    ) -> list[Output]:
        """Completes strings or lists of token ids, in one batch. If one is refused, none is run."""
        with closing(self._submit(_list_prompts(prompts), sampling_params)) as job:
            job.finish(use_tqdm=use_tqdm)
            return job.outputs()

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsForEach = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        tokenizer = self._need_tokenizer("chat")
        if not isinstance(messages, Sequence) or isinstance(messages, str):
            _checks.refuse("messages", "a list of messages, or a list of such lists", messages)
        if not isinstance(chat_template_kwargs, Mapping | None):
            _checks.refuse("chat_template_kwargs", "a dict", chat_template_kwargs)
        for name in ("tokenize", "return_dict", *(["tools"] if tools else [])):
            if name in (chat_template_kwargs or {}):
                raise ValueError(f"chat_template_kwargs may not set {name}")
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        conversations: Sequence[Any] = messages if messages and _is_conversation(messages[0]) else [messages]
        prompts = [tokenizer.apply_chat_template(conversation, **options) for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, use_tqdm: bool = False
    ) -> Stream:
        """Yields the completion of one prompt in pieces, which join to the text that `generate` gives."""
        return Stream(self._submit([prompt], sampling_params), use_tqdm=use_tqdm)

    def logits(self, token_ids: Sequence[int], last: int | None = None) -> "NDArray[np.float32]":
        """[tokens, vocabulary], or only the `last` rows of that."""
        self._require_own_process()
        ids = _checks.token_ids("token_ids", token_ids)
        logits = self._engine.logits(ids, _checks.optional(_checks.integer, "last", last))
        log_warnings(self._engine)
        return logits.reshape(len(ids) if last is None else last, -1)

    def attention_mass(
        self, token_ids: Sequence[int], starts: Sequence[int], last: int = 1
    ) -> "NDArray[np.float32]":
        """[last, layers, spans]: the fraction of each of the last tokens' attention that goes to each span.

        A span reaches from one of `starts`, which rise from 0, to the next. Heads are averaged.
        """
        self._require_own_process()
        ids, firsts = _checks.token_ids("token_ids", token_ids), _checks.token_ids("starts", starts)
        shares = self._engine.attention_mass(ids, firsts, _checks.integer("last", last))
        log_warnings(self._engine)
        return shares.reshape(last, -1, len(firsts))

    def taps(self, pattern: str | Sequence[str] = "*") -> list[str]:
        """The names that a pattern matches, in forward order."""
        return self._engine.taps(tap_pattern("pattern", pattern))

    def hook(self, pattern: str | Sequence[str], fn: Hook) -> HookHandle:
        """Calls `fn(name, array, positions)` at each matching tap. What it returns or edits is a patch."""
        return HookHandle(self._engine, tap_pattern("pattern", pattern), fn)

    @contextmanager
    def trace(self, path: str | os.PathLike[str], taps: str | Sequence[str] = "*") -> Iterator[None]:
        """Saves the taps of all that runs within the block as safetensors, also if the block raises."""
        with closing(_core.Trace(self._engine, _checks.path("path", path), tap_pattern("taps", taps))):
            yield

    def stats(self) -> dict[str, Any]:
        """The state of the cache and the queue, counters since loading, and the kernels in use."""
        return self._engine.stats()

    def info(self) -> dict[str, Any]:
        """What was settled at loading: the model's type, sizes and limits."""
        info = self._engine.info()
        info["eos_token_ids"] = sorted({*info["eos_token_ids"], *self._tokenizer_eos})
        return info

    def _submit(self, prompts: Sequence[Prompt], sampling_params: ParamsForEach) -> Job:
        self._require_own_process()
        params_list = _list_params(sampling_params, len(prompts))
        job = Job(self._engine)
        try:
            for index, (prompt, params) in enumerate(zip(prompts, params_list, strict=True)):
                try:
                    self._submit_one(job, prompt, params)
                except ValueError as error:
                    if len(prompts) == 1:
                        raise
                    raise ValueError(f"prompts[{index}]: {error}") from None
        except BaseException:
            job.close()  # a traceback would keep it alive
            raise
        return job

    def _submit_one(self, job: Job, prompt: Prompt, params: SamplingParams) -> None:
        if not isinstance(prompt, str):
            ids = _checks.token_ids("prompt", prompt)
        elif prompt:
            ids = self._need_tokenizer("a text prompt").encode(_checks.text("prompt", prompt))
        else:
            ids = []  # to be refused, even if the tokenizer would add a token
        given = prompt if isinstance(prompt, ChatPrompt) else ids
        job.submit(ids, self._engine_params(params), Reply(given, params, self.tokenizer))

    def _engine_params(self, params: SamplingParams) -> _core.SamplingParams:
        core = engine_params(params)
        if not core.ignore_eos:
            core.stop_token_ids += self._tokenizer_eos
        return core

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:  # the engine would wait for threads that a fork does not copy
            raise ValueError("an LLM cannot be used after a fork; open one in the new process")

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, so use token ids: {why_no_tokenizer(self.folder)}"
            )
        return self.tokenizer

    def _usable_tokenizer_eos(self) -> list[int]:
        """A chat model's end of turn may be named by its tokenizer alone."""
        eos = None if self.tokenizer is None else self.tokenizer.eos_token_id
        return [eos] if eos is not None and eos < self._engine.info()["vocab_size"] else []


def _open_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if has_tokenizer(folder) else None


def _is_conversation(item: object) -> bool:
    return _checks.is_list(item) and not hasattr(item, "role")  # A message of OpenAI's client is iterable.


def _list_prompts(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | ChatPrompt):
        return [prompts]
    if not _checks.is_list(prompts):
        _checks.refuse("prompts", "a list of strings or of lists of token ids", prompts)
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def _list_params(given: ParamsForEach, count: int) -> Sequence[SamplingParams]:
    if given is None or isinstance(given, SamplingParams):
        return [given or SamplingParams()] * count
    if not isinstance(given, Sequence) or not all(isinstance(params, SamplingParams) for params in given):
        _checks.refuse("sampling_params", "a SamplingParams or a list of them", given)
    if len(given) != count:
        _checks.refuse(
            "sampling_params", f"one SamplingParams or one for each of the {count} prompts", len(given)
        )
    return given
