"""The cases that are timed, and the minimum work that each of them takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from bench.machine import Ceilings

SHORT_PROMPT = 512
DECODE_TOKENS = 32
BATCH = {"requests": 32, "depth": 256, "tokens": 128}
CONCURRENT = {"requests": 8, "depth": 32, "tokens": DECODE_TOKENS // 2}


@dataclass(frozen=True)
class Case:
    """`tokens` tokens go through the model after `depth` others, `repeats` times.

    A "start" case is timed from the start of a process to its first token. In a "batch" case, several
    requests each bring a prompt of `depth` tokens and get `tokens` more, and all of that is timed. In a
    "concurrent" case only their decode is timed, and each repeat goes on from the last.
    """

    name: str
    kind: Literal["prefill", "decode", "concurrent", "batch", "start"]
    tokens: int
    depth: int = 0
    repeats: int = 1
    requests: int = 1

    @property
    def length(self) -> int:
        return self.depth + self.tokens

    @property
    def timed_tokens(self) -> int:
        return self.requests * (self.length if self.kind == "batch" else self.tokens)

    @property
    def keys_seen(self) -> float:
        """How many keys one timed token attends to, on average."""
        return (self.length + 1) / 2 if self.kind == "batch" else self.depth + (self.tokens + 1) / 2

    @property
    def is_long(self) -> bool:
        return self.length > 4 * SHORT_PROMPT

    @property
    def title(self) -> str:
        return {
            "prefill": f"prefill {self.tokens}",
            "decode": f"decode at depth {self.depth}",
            "concurrent": f"{self.requests} requests decoding",
            "batch": f"{self.requests} requests, {self.depth} in and {self.tokens} out",
            "start": "start to first token",
        }[self.kind]

    def shortened(self) -> "Case":
        """A stand-in for choosing settings: far cheaper, yet long enough for attention to count."""
        if self.kind == "start":
            return replace(self, repeats=1)
        if self.kind in ("batch", "concurrent"):
            repeats = 1 if self.kind == "batch" else 2
            return replace(self, depth=self.depth // 4, tokens=self.tokens // 4, repeats=repeats)
        if self.kind == "decode":
            return replace(self, tokens=self.tokens // (8 if self.is_long else 4), repeats=2)
        if self.is_long:
            return replace(self, tokens=min(self.tokens // 4, 8 * SHORT_PROMPT), repeats=1)
        return replace(self, repeats=3)


def standard_cases(*, lengths: Sequence[int], repeats: int, long_repeats: int) -> list[Case]:
    """The long cases come once for each of the `lengths`."""
    cases = [
        Case("prefill-short", "prefill", min(SHORT_PROMPT, *lengths), repeats=repeats),
        Case("decode-short", "decode", DECODE_TOKENS, repeats=repeats),
    ]
    for length in lengths:
        cases.append(Case("prefill-long", "prefill", length, repeats=long_repeats))
        cases.append(Case("decode-long", "decode", DECODE_TOKENS, depth=length, repeats=repeats))
    return [
        *cases,
        Case("concurrent", "concurrent", **CONCURRENT, repeats=repeats),
        Case("batch", "batch", **BATCH, repeats=long_repeats),
        Case("start", "start", 16, repeats=min(repeats, 3)),
    ]


def head_width(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def expert_count(config: dict[str, Any]) -> int:
    return int(config.get("num_experts") or config.get("num_local_experts") or 0)


@dataclass(frozen=True)
class Costs:
    """The work of one token with weights and KV cache of `bits`. Scales, norms, RoPE and softmax are free."""

    bits: int
    linear_flop: int  # without the output head, which a prompt needs only once
    head_flop: int
    flop_per_key: int
    weight_bytes_read: int
    bytes_per_key: int
    weight_bytes: int  # of the whole model

    @classmethod
    def from_config(cls, config: dict[str, Any], bits: int = 16) -> "Costs":
        value_bytes = bits // 8
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        width = head_width(config)
        attending = layers // config.get("full_attention_interval", 1)
        attention = attending * 2 * hidden * width * (heads + kv_heads)
        if attending < layers:
            # The other layers have linear attention, and both kinds have gates.
            delta_heads = 2 * config["linear_num_key_heads"] + 3 * config["linear_num_value_heads"]
            attention += (layers - attending) * hidden * config["linear_key_head_dim"] * delta_heads
            attention += attending * hidden * width * heads
        if experts := expert_count(config):
            expert = 3 * hidden * config["moe_intermediate_size"]
            always = experts * hidden + 3 * hidden * config.get("shared_expert_intermediate_size", 0)
            mlp_used = always + config["num_experts_per_tok"] * expert
            mlp_held = always + experts * expert
        else:
            mlp_used = mlp_held = 3 * hidden * config["intermediate_size"]
        head = config["vocab_size"] * hidden
        embedding = 0 if config.get("tie_word_embeddings") else head
        return cls(
            bits=bits,
            linear_flop=2 * (attention + layers * mlp_used),
            head_flop=2 * head,
            flop_per_key=4 * attending * heads * width,
            weight_bytes_read=value_bytes * (attention + layers * mlp_used + head),
            bytes_per_key=value_bytes * 2 * attending * kv_heads * width,
            weight_bytes=value_bytes * (attention + layers * mlp_held + head + embedding),
        )

    def top_speed(self, case: Case, ceilings: Ceilings) -> float:
        """Tokens a second: memory bounds the decode of a few requests, and arithmetic all else."""
        if case.kind in ("decode", "concurrent"):
            read = self.weight_bytes_read / case.requests + self.bytes_per_key * case.keys_seen
            return ceilings["memory"].per_second / read
        head = self.head_flop * case.tokens / case.length if case.kind == "batch" else 0
        return ceilings["int16"].per_second / (self.linear_flop + head + self.flop_per_key * case.keys_seen)

    def bytes_in_use(self, case: Case) -> int:
        return self.weight_bytes + self.bytes_per_key * case.length * case.requests
