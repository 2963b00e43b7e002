"""The settings that a script reads back from `llm.model_runner.config`."""

import copy
import functools
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Config:
    """Changing it changes nothing in the engine."""

    model: str
    settings: dict[str, Any] = field(repr=False)  # config.json, under hf_overrides
    max_num_batched_tokens: int = 16384
    max_num_seqs: int = 512
    max_model_len: int = 4096
    gpu_memory_utilization: float = 0.9
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    eos: int = -1
    kvcache_block_size: int = 256
    num_kvcache_blocks: int = -1
    enable_cpu_offload: bool = False
    num_gpu_blocks: int = -1

    @functools.cached_property
    def hf_config(self) -> Any:
        """This needs transformers to be installed."""
        from transformers import AutoConfig

        settings = copy.deepcopy(self.settings)  # transformers edits nested values
        if theta := (settings.get("rope_parameters") or {}).get("rope_theta"):
            settings["rope_theta"] = theta  # or rope_scaling would replace it with the default
        return AutoConfig.for_model(**settings)
