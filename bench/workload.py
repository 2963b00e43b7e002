"""The cases that are timed, and the least work that each of them takes."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from bench.machine import Ceilings

SHORT_PROMPT = 512
DECODE_TOKENS = 32
VALUE_BYTES = 2  # of a weight, or of a value in the cache


@dataclass(frozen=True)
class Case:
    """`tokens` tokens go through the model after `depth` others, `repeats` times.

    A "start" case is timed from the start of a process to its first token.
    """

    name: str
    kind: Literal["prefill", "decode", "start"]
    tokens: int
    depth: int = 0
    repeats: int = 1

    @property
    def length(self) -> int:
        return self.depth + self.tokens

    @property
    def keys_seen(self) -> float:
        """By one token, on average."""
        return self.depth + (self.tokens + 1) / 2

    @property
    def title(self) -> str:
        return {
            "prefill": f"prefill {self.tokens}",
            "decode": f"decode at depth {self.depth}",
            "start": "start to first token",
        }[self.kind]

    def shortened(self) -> "Case":
        """A stand-in for choosing settings: far cheaper, yet long enough for attention to count."""
        long = self.length > 4 * SHORT_PROMPT
        if self.kind == "start":
            return replace(self, repeats=1)
        if self.kind == "decode":
            return replace(self, tokens=self.tokens // (16 if long else 4), repeats=2)
        return replace(self, tokens=self.tokens // 4, repeats=1) if long else replace(self, repeats=2)


def standard_cases(*, long: int, repeats: int, long_repeats: int) -> list[Case]:
    return [
        Case("prefill-short", "prefill", min(SHORT_PROMPT, long), repeats=repeats),
        Case("prefill-long", "prefill", long, repeats=long_repeats),
        Case("decode-short", "decode", DECODE_TOKENS, repeats=repeats),
        Case("decode-long", "decode", DECODE_TOKENS, depth=long, repeats=repeats),
        Case("start", "start", 16, repeats=min(repeats, 3)),
    ]


def head_width(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


@dataclass(frozen=True)
class Costs:
    """Of one token, with 16-bit weights and cache. Norms, RoPE and softmax are counted as free."""

    linear_flop: int  # without the output head, which a prompt needs only once
    flop_per_key: int
    weight_bytes_read: int
    bytes_per_key: int
    weight_bytes: int  # of the whole model

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Costs":
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        width = head_width(config)
        attention = 2 * hidden * width * (heads + kv_heads)
        if experts := config.get("num_experts") or config.get("num_local_experts"):
            expert = 3 * hidden * config["moe_intermediate_size"]
            mlp_used = experts * hidden + config["num_experts_per_tok"] * expert
            mlp_held = experts * (hidden + expert)
        else:
            mlp_used = mlp_held = 3 * hidden * config["intermediate_size"]
        head = config["vocab_size"] * hidden
        embedding = 0 if config.get("tie_word_embeddings") else head
        return cls(
            linear_flop=2 * layers * (attention + mlp_used),
            flop_per_key=4 * layers * heads * width,
            weight_bytes_read=VALUE_BYTES * (layers * (attention + mlp_used) + head),
            bytes_per_key=VALUE_BYTES * 2 * layers * kv_heads * width,
            weight_bytes=VALUE_BYTES * (layers * (attention + mlp_held) + head + embedding),
        )

    def top_speed(self, case: Case, ceilings: Ceilings) -> float:
        """Tokens a second: arithmetic bounds prefill, and memory bounds decode."""
        if case.kind == "prefill":
            return ceilings["int16"].per_second / (self.linear_flop + self.flop_per_key * case.keys_seen)
        return ceilings["memory"].per_second / (self.weight_bytes_read + self.bytes_per_key * case.keys_seen)

    def bytes_in_use(self, case: Case) -> int:
        return self.weight_bytes + self.bytes_per_key * case.length
