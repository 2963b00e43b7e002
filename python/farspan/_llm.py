"""The engine, with text in and out."""

import logging
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farspan import _checks, _core, _vllm
from farspan._documents import stored
from farspan._documents.document import Document
from farspan._documents.opening import Opening, lasting_name
from farspan._generation import Stream, log_warnings
from farspan._inspect.hooks import Hook, HookHandle, tap_pattern
from farspan._options import OPTIONS, EngineKeywords, engine_options, name_keywords
from farspan._outputs import Output
from farspan._prompts import Prompt, list_prompts
from farspan._recommended import recommended_sampling
from farspan._runner import Runner
from farspan._sampling import ParamsForEach, SamplingParams
from farspan._sources import find_model_for, find_tokenizer
from farspan._sources.ollama import Modelfile, modelfile_of
from farspan._text.chat.given_template import read_given_template
from farspan._text.chat.messages import Message
from farspan._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

_log = logging.getLogger("farspan")


class LLM:
    """A loaded model with its KV cache. Several threads may use it at once, and then share its batches.

    `model` is a folder, a GGUF file, a hub name such as "owner/repo" or "owner/repo:Q4_K_M", or a name such
    as "ollama:qwen3:8b". docs/python.md describes the other arguments, and lists the public members.
    """

    runner_class: type[Runner] = Runner

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **keywords: "Unpack[EngineKeywords]",
    ) -> None:
        # The arguments are checked first, since a download may take minutes.
        options = engine_options(**_vllm.engine_keywords(keywords, revision))
        seed = _checks.optional(_checks.integer, "seed", seed, low=-1)
        revision = _checks.optional(_checks.text, "revision", revision)
        template = None if chat_template is None else read_given_template(chat_template)
        other = None if tokenizer is None or tokenizer == model else find_tokenizer(tokenizer)
        self.path = find_model_for(options, model, revision)
        self.folder = self.path.parent if self.path.is_file() else self.path
        self.modelfile = modelfile_of(model)
        open_tokenizer = partial(_open_tokenizer, other or self.path, template, self.modelfile)
        self.runner = self.runner_class(self.path, options, open_tokenizer)
        self._engine = self.runner.engine
        given_tokenizer = None if tokenizer is None or other is None else lasting_name(tokenizer)
        text_settings = {"revision": revision, "tokenizer": given_tokenizer, "chat_template": template}
        self.opening = Opening(model, self.path, options, self._engine.info()["device"], text_settings)
        self.runner.seeds = None if seed in (None, -1) else random.Random(seed)
        if self.tokenizer is None and (other or template):
            self.close()
            keyword = "tokenizer" if other else "chat_template"
            raise ValueError(f"{keyword} cannot be used: {self.runner.why_no_tokenizer}")
        log_warnings(self._engine)
        for_the_gpu = [name for name, option in OPTIONS.items() if option.for_gpu and getattr(options, name)]
        if for_the_gpu and self._engine.info()["device"] == "cpu":
            _log.warning("farspan: on the CPU these have no effect: %s", ", ".join(for_the_gpu))

    name_keywords(__init__)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.runner.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self.runner.tokenizer = tokenizer

    def get_tokenizer(self) -> Tokenizer:
        return self.runner.need_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """The sampling that the model's authors recommend."""
        chosen = recommended_sampling(self.path, ollama_parameters=self.modelfile.parameters)
        return SamplingParams(**chosen | {"temperature": 0} if chosen.pop("do_sample") is False else chosen)

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV cache. Calls in flight, and later ones, raise ValueError."""
        self._engine.close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsForEach = None,
        use_tqdm: bool = True,
        **others: object,
    ) -> list[Output]:
        """Completes strings, lists of token ids or dicts, in one batch. If one is refused, none is run."""
        _vllm.check_call_keywords("LLM.generate", others)
        with closing(self.runner.submit(list_prompts(prompts), sampling_params)) as job:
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
        **others: object,
    ) -> list[Output]:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        _vllm.check_call_keywords("LLM.chat", others)
        tokenizer = self.runner.need_tokenizer("chat")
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
        if isinstance(sampling_params, SamplingParams) and sampling_params.n != 1:
            _checks.refuse("n", "1 in a stream", sampling_params.n)
        return Stream(self.runner.submit([prompt], sampling_params), use_tqdm=use_tqdm)

    def read(
        self,
        documents: Document | Iterable[Document],
        name: str,
        *,
        system: str | None = None,
        use_tqdm: bool = True,
    ) -> stored.StoredDocument:
        """Computes documents now, and keeps them in the kv_dir. If interrupted, another call goes on."""
        return stored.read(self, documents, name, system, use_tqdm=use_tqdm)

    def document(self, name: str, *, use_tqdm: bool = True) -> stored.StoredDocument:
        """What `read` has stored under a name. Entries that are missing or outdated are computed again."""
        return stored.load(self, name, use_tqdm=use_tqdm)

    def logits(self, token_ids: Sequence[int], last: int | None = None) -> "NDArray[np.float32]":
        """[tokens, vocabulary], or only the `last` rows of that."""
        self.runner.require_own_process()
        ids = _checks.token_ids("token_ids", token_ids)
        logits = self._engine.logits(ids, _checks.optional(_checks.integer, "last", last))
        log_warnings(self._engine)
        return logits.reshape(len(ids) if last is None else last, -1)

    def attention_mass(
        self, token_ids: Sequence[int], starts: Sequence[int], last: int = 1
    ) -> "NDArray[np.float32]":
        """[last, layers, spans]: the fraction of each of the last tokens' attention that goes to each span.

        A span reaches from one of `starts`, which rise from 0, to the next. Heads are averaged. A layer of
        linear attention has zeros.
        """
        self.runner.require_own_process()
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
        """The state of the KV cache and the queue, counters since loading, and the kernels in use."""
        return self._engine.stats()

    def info(self) -> dict[str, Any]:
        """What was settled at loading: the model's type, sizes and limits."""
        info = self._engine.info()
        info["eos_token_ids"] = sorted({*info["eos_token_ids"], *self.runner.tokenizer_eos})
        return info


def _open_tokenizer(path: Path, template: str | None, modelfile: Modelfile) -> Tokenizer:
    tokenizer = Tokenizer(path)
    tokenizer.opening_messages = modelfile.messages
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _is_conversation(item: object) -> bool:
    return _checks.is_list(item) and not hasattr(item, "role")  # A message of OpenAI's client is iterable.
