"""A nano-vllm script but for its imports: statistics of two layers' attention during a needle run.

    python examples/nanovllm_needle.py [MODEL] [--length 32768] [--layers 0 -1]

It exits with 1 if the answer is wrong.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from farspan.compat.nanovllm import LLM, SamplingParams
from farspan.needle import generate_needle_prompt

ROOM_TO_ANSWER = 128  # tokens


@dataclass
class Statistics:
    """Running sums. Hooks are called for each chunk of the prompt and each new token, and keep no tensor."""

    tokens: int = 0
    values: int = 0
    total: float = 0.0
    squares: float = 0.0
    peak: float = 0.0

    def add(self, tensor: torch.Tensor) -> None:
        self.tokens += len(tensor)
        self.values += tensor.numel()
        self.total += tensor.sum(dtype=torch.float64).item()
        self.squares += tensor.double().square_().sum().item()
        self.peak = max(self.peak, tensor.abs().max().item())

    def __str__(self) -> str:
        mean = self.total / self.values
        deviation = math.sqrt(max(self.squares / self.values - mean**2, 0))
        return f"{self.tokens:>8} {mean:>9.4f} {deviation:>9.4f} {self.peak:>9.3f}"


def watch(attn: torch.nn.Module, statistics: dict[str, Statistics]) -> list[Any]:
    def before(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        for name, tensor in zip("qkv", inputs, strict=True):  # [tokens, heads, width], after RoPE
            statistics[name].add(tensor)

    def after(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        statistics["output"].add(output)

    return [attn.register_forward_pre_hook(before), attn.register_forward_hook(after)]


def yarn_for(model: str, length: int) -> dict[str, Any]:
    """The overrides that stretch a model to `length`, if it is shorter."""
    path = Path(model, "config.json") if Path(model).is_dir() else Path(hf_hub_download(model, "config.json"))
    trained = json.loads(path.read_bytes())["max_position_embeddings"]
    factor = float(math.ceil(length / trained))
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    return {"rope_scaling": yarn} if factor > 1 else {}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Statistics of attention during a needle run.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=32768, help="tokens of the context")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, -1], help="-1 is the last")
    args = parser.parse_args(arguments)

    llm = LLM(
        args.model,
        enforce_eager=True,
        max_model_len=args.length,
        max_num_batched_tokens=args.length,
        enable_cpu_offload=True,
        kvcache_block_size=1024,
        num_gpu_blocks=4,
        dtype="float16",
        hf_overrides=yarn_for(args.model, args.length),
    )
    layers = llm.model_runner.model.model.layers
    if not all(-len(layers) <= index < len(layers) for index in args.layers):
        parser.error(f"--layers must be below {len(layers)}, got {args.layers}")
    statistics: dict[int, dict[str, Statistics]] = {
        index % len(layers): defaultdict(Statistics) for index in args.layers
    }
    handles = [handle for i in statistics for handle in watch(layers[i].self_attn.attn, statistics[i])]

    prompt, needle = generate_needle_prompt(llm.tokenizer, args.length - ROOM_TO_ANSWER)
    [output] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=32))
    for handle in handles:
        handle.remove()
    llm.exit()

    print(f"layer tensor {'tokens':>8} {'mean':>9} {'std':>9} {'peak':>9}")
    for index, tensors in statistics.items():
        for name, figures in tensors.items():
            print(f"{index:>5} {name:<6} {figures}")
    found = needle in output["text"]
    print(f"{'found' if found else 'missed'} {needle}: {output['text']!r}")
    return 0 if found else 1


if __name__ == "__main__":
    sys.exit(main())
