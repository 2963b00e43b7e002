"""How far Farspan and transformers' bfloat16 are from transformers' float32. The tests use this too.

python -m bench.accuracy MODEL TOKENS THREADS [TEXT_FILE]   prints the divergences as JSON
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import farspan
from bench.checkpoints import model_folder
from bench.contenders.farspan_engine import INT8

OUTLIER = 64
VARIANTS = {"float16": {"dtype": "float16"}, "fp8": {"kv_cache_dtype": "fp8"}, "int8": INT8}


def default_text() -> str:
    """English with some code that every Python has: chapters of the language reference, about 30K tokens."""
    return "\n".join(topics[name] for name in ("execmodel", "objects", "types", "compound", "specialnames"))


def first_tokens(folder: Path, text: str, count: int) -> list[int]:
    ids = farspan.Tokenizer(folder).encode(text)
    if len(ids) < count:
        raise ValueError(f"the text has {len(ids)} tokens, and {count} are needed")
    return ids[:count]


def oracle_logits(folder: Path, ids: Sequence[int], dtype: str = "float32") -> torch.Tensor:
    """transformers' logits [tokens, vocabulary], in `dtype`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def mean_divergence(reference: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(reference || logits) in nats, averaged over positions. Float32's own rounding would drown it."""
    total = 0.0
    for expected, actual in zip(reference.split(8), logits.split(8), strict=True):
        log_p, log_q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).sum())
    return total / len(reference)


def _plant_in_keys(attention: Any, pair: int) -> None:
    width = attention.head_dim
    normed = hasattr(attention, "k_norm")
    keys, queries = (attention.k_norm, attention.q_norm) if normed else (attention.k_proj, attention.q_proj)
    for module, factor in ((keys, OUTLIER), (queries, 1 / OUTLIER)):
        for parameter in module.parameters():
            parameter.unflatten(0, (-1, width))[:, pair :: width // 2] *= factor


def _plant_in_norm(norm: Any, readers: list[torch.Tensor], channel: int) -> None:
    norm.weight[channel] *= OUTLIER
    for weight in readers:
        weight[..., channel] /= OUTLIER


def plant_outliers(folder: Path, destination: Path) -> Path:
    """Saves the model with one RoPE pair of each layer's keys, and one channel of each norm, made large.

    What reads them is made smaller by the same power of two, so floats give the same logits as before.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").requires_grad_(False)
    if model.dtype == torch.float16:
        model.float()  # small weights would lose bits
    choose = random.Random(0).randrange
    width = model.config.hidden_size
    for layer in model.model.layers:
        attention = layer.self_attn
        _plant_in_keys(attention, choose(attention.head_dim // 2))
        projections = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        _plant_in_norm(layer.input_layernorm, projections, choose(width))
        mlp = layer.mlp.named_parameters()
        readers = [weight for name, weight in mlp if weight.ndim > 1 and "down_proj" not in name]
        _plant_in_norm(layer.post_attention_layernorm, readers, choose(width))
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    _plant_in_norm(model.model.norm, [model.lm_head.weight], choose(width))
    model.save_pretrained(destination)
    return destination


def divergences(
    folder: Path,
    ids: Sequence[int],
    threads: int | None = None,
    variants: Iterable[str] = (),
) -> dict[str, float]:
    """The KL divergences of transformers in `bfloat16`, of Farspan `tuned`, and with outliers `planted`.

    Each of the `variants` adds two more, such as `fp8` and `fp8, planted`.
    """
    reference = oracle_logits(folder, ids)

    def of_farspan(model: Path, **options: Any) -> float:
        with farspan.LLM(model, threads=threads, **options) as llm:
            return mean_divergence(reference, torch.from_numpy(llm.logits(ids)))

    with tempfile.TemporaryDirectory() as scratch:
        planted = plant_outliers(folder, Path(scratch))
        kl = {
            "bfloat16": mean_divergence(reference, oracle_logits(folder, ids, "bfloat16")),
            "tuned": of_farspan(folder),
            "planted": of_farspan(planted),
        }
        for name in variants:
            options = VARIANTS[name]
            kl |= {name: of_farspan(folder, **options), f"{name}, planted": of_farspan(planted, **options)}
    return kl


def model_and_tokens(model: str, count: int, text_file: str | None) -> tuple[Path, list[int]]:
    folder = model_folder(model)
    text = Path(text_file).read_text(encoding="utf-8-sig") if text_file else default_text()
    return folder, first_tokens(folder, text, count)


def main(model: str, tokens: str, threads: str, text_file: str | None = None) -> None:
    folder, ids = model_and_tokens(model, int(tokens), text_file)
    print(json.dumps(divergences(folder, ids, int(threads), VARIANTS)))


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
