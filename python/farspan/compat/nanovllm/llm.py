"""`farspan.LLM` with nano-vllm's arguments, defaults and members."""

import dataclasses
import functools
import itertools
import math
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import farspan
from farspan import _checks, _core
from farspan._files import of_text_model, read_model_config
from farspan._generation import Job, Reply
from farspan._options import engine_options
from farspan._outputs import Output
from farspan._prompts import Prompt
from farspan._runner import Runner
from farspan._sampling import ParamsForEach, params_for_each
from farspan._sources import find_config
from farspan.compat.nanovllm._bridge import Bridge
from farspan.compat.nanovllm._keywords import FARSPAN_KEYWORDS, farspan_keywords
from farspan.compat.nanovllm._queue import Finished, Queue
from farspan.compat.nanovllm._tokenizer import Tokenizer
from farspan.compat.nanovllm.config import Config
from farspan.compat.nanovllm.sampling_params import SamplingParams

_CONFIG_KEYWORDS = {field.name for field in dataclasses.fields(Config)} & FARSPAN_KEYWORDS
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_LARGEST_PAGE = 4096


@dataclass(frozen=True)
class ModelRunner:
    config: Config
    model: torch.nn.Module
    block_size: int
    enforce_eager: bool
    world_size: int = 1
    rank: int = 0


class _Runner(Runner):
    overrun_tokens = 2**24

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.running: weakref.WeakValueDictionary[int, Reply] = weakref.WeakValueDictionary()

    def submit_to(self, job: Job, prompt: Prompt, params: farspan.SamplingParams) -> None:
        super().submit_to(job, prompt, params)
        self.running.update(itertools.islice(reversed(job.replies.items()), params.n))


class LLM(farspan.LLM):
    """Takes the keywords of nano-vllm and of Farspan, vLLM's `seed`, and others that cannot change an answer.

    `max_model_len` is cut to the model's length, and limits prompts alone, and only if it is given.
    """

    runner_class = _Runner
    runner: _Runner

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **keywords: Any) -> None:
        given = farspan_keywords(keywords)
        super().__init__(model, seed=seed, **_for_farspan(model, given))
        if self.tokenizer is not None:
            self.tokenizer = Tokenizer(self.tokenizer)
        self._queue = Queue(self.runner.engine, self.runner.key_cost)

        config = self._config(given)
        dtype = _hook_dtype(given.get("dtype"), config.settings)
        bridge = Bridge(self, config.settings, dtype, functools.partial(_is_decoding, self.runner.running))
        self.model_runner = ModelRunner(
            config, bridge.model, config.kvcache_block_size, config.enforce_eager, config.tensor_parallel_size
        )

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsForEach = None,
        use_tqdm: bool = True,
        **others: object,
    ) -> list[Output]:
        """The text is that of all the ids, the one that ended it included, unless there are stop strings."""
        sampling_params = SamplingParams() if sampling_params is None else sampling_params
        outputs = super().generate(prompts, sampling_params, use_tqdm, **others)
        for output, params in zip(outputs, params_for_each(sampling_params, len(outputs)), strict=True):
            if self.tokenizer is not None and not params.stop:
                output["text"] = self.tokenizer.decode(output["token_ids"], params.skip_special_tokens)
        return outputs

    def add_request(self, prompt: Prompt, sampling_params: farspan.SamplingParams) -> None:
        self.runner.require_own_process()
        self.runner.submit_to(self._queue, prompt, *params_for_each(sampling_params, 1))

    def step(self) -> tuple[Finished, int]:
        """`(id, token ids)` of each request that ended, and the prompt tokens computed.

        If there were none, the number is minus that of the tokens generated. Ids rise in the order of adding.
        """
        self.runner.require_own_process()
        return self._queue.step()

    def is_finished(self) -> bool:
        return self._queue.is_empty()

    def exit(self) -> None:
        self.close()

    def _config(self, given: Mapping[str, Any]) -> Config:
        settings = of_text_model(read_model_config(self.path)) | of_text_model(
            given.get("hf_overrides") or {}
        )
        chosen = {name: given[name] for name in _CONFIG_KEYWORDS if given.get(name) is not None}
        config = Config(str(self.path), settings, **chosen)
        info = self.info()
        config.max_model_len = min(config.max_model_len, info["max_model_len"])
        config.num_kvcache_blocks = info["kv_capacity_tokens"] // config.kvcache_block_size
        config.eos = next(iter(self.runner.tokenizer_eos), -1)
        return config


def _for_farspan(model: str | os.PathLike[str], given: Mapping[str, Any]) -> dict[str, Any]:
    shared = ("max_num_batched_tokens", "max_num_seqs", "kvcache_block_size")
    keywords = {name: getattr(Config, name) for name in shared} | dict(given)
    if isinstance(keywords.get("dtype"), torch.dtype):
        keywords["dtype"] = _name_of(keywords["dtype"])
    block = _checks.integer("kvcache_block_size", keywords["kvcache_block_size"])
    if block > 0 and block % 256 == 0:  # nano-vllm takes any of these, and a page's size changes no result
        keywords["kvcache_block_size"] = math.gcd(block, _LARGEST_PAGE)
    if (asked := _checks.optional(_checks.integer, "max_model_len", given.get("max_model_len"))) is not None:
        options = engine_options(hf_overrides=given.get("hf_overrides"))
        with find_config(model, _checks.optional(_checks.text, "revision", given.get("revision"))) as path:
            keywords["max_model_len"] = min(asked, _core.footprint(path, None, options)["max_model_len"])
    return keywords


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _hook_dtype(asked: object, settings: Mapping[str, Any]) -> torch.dtype:
    """The dtype that was asked for, or else the checkpoint's."""
    names = map(_name_of, (asked, settings.get("dtype"), settings.get("torch_dtype")))
    return next((_DTYPES[name] for name in names if name in _DTYPES), torch.float32)


def _is_decoding(running: Mapping[int, Reply], request: int, position: int) -> bool:
    reply = running.get(request)  # The requests of `logits` have no reply.
    return reply is not None and position >= reply.prompt_tokens
