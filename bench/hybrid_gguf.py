"""Writes Qwen3.5's shapes as Q4_K_M files of random blocks, since quantising them would take many minutes.

python -m bench.hybrid_gguf MODEL [RATE...]   prints the file's path

With rates, in percent, the file has a head for multi-token prediction, and a cycle of tokens for each rate.
The model goes round the cycle that it starts in, and the head guesses that share of its tokens.
"""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.checkpoints import made_once
from bench.gguf_writer import writer_for

_QWEN3_5 = {
    "model_type": "qwen35",
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "vocab_size": 248320,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SHAPES: dict[str, dict[str, Any]] = {
    "random-qwen3.5-0.8b": {
        **_QWEN3_5,
        "tie_word_embeddings": True,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "random-qwen3.5-9b": {
        **_QWEN3_5,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    # This has four of the model's 40 layers, and next to no vocabulary.
    "random-qwen3.5-35b-a3b-layers": {
        **_QWEN3_5,
        "model_type": "qwen35moe",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "intermediate_size": 512,  # of the shared expert
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "vocab_size": 512,
    },
}
ATTENTION_INTERVAL = 4
DELTA_WIDTH = 128  # of a head of linear attention
TAPS = 4
DEVIATION = 0.02
CYCLE = 1000  # Cycle i has the tokens from i * CYCLE on.
SPAN = 20  # Each span of a cycle has its share of right guesses, to the nearest token.
# A token of a cycle has so large an embedding that the layers hardly turn it.
LOUD = 64

Shape = tuple[int, ...]


def layer_shapes(config: dict[str, Any], *, attends: bool) -> dict[str, Shape]:
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    shapes: dict[str, Shape] = {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    if attends:
        queries, keys = width * config["num_attention_heads"], width * config["num_key_value_heads"]
        shapes |= {"attn_q": (2 * queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
        shapes |= {"attn_q_norm": (width,), "attn_k_norm": (width,), "attn_output": (hidden, queries)}
    else:
        heads = config["linear_num_value_heads"]
        values = DELTA_WIDTH * heads
        channels = values + 2 * DELTA_WIDTH * config["linear_num_key_heads"]
        shapes |= {"attn_qkv": (channels, hidden), "attn_gate": (values, hidden)}
        shapes |= {"ssm_alpha": (heads, hidden), "ssm_beta": (heads, hidden), "ssm_conv1d": (channels, TAPS)}
        shapes |= {"ssm_a": (heads,), "ssm_dt": (heads,), "ssm_norm": (DELTA_WIDTH,)}
        shapes |= {"ssm_out": (hidden, values)}
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if not (experts := config.get("num_experts")):
        return shapes | mlp
    shapes |= {"ffn_gate_inp": (experts, hidden), "ffn_gate_inp_shexp": (hidden,)}
    shapes |= {f"{name}_shexp": shape for name, shape in mlp.items()}
    return shapes | {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}


def inventory(config: dict[str, Any], heads: int) -> Iterator[tuple[str, Shape, str]]:
    """Each tensor's name, shape and type, which is the one that llama-quantize gives it in Q4_K_M."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table, is_tied = (config["vocab_size"], hidden), config["tie_word_embeddings"]
    if not is_tied:
        yield "output.weight", table, "Q6_K"
    yield "token_embd.weight", table, "Q6_K" if is_tied else "Q4_K"
    yield "output_norm.weight", (hidden,), "F32"
    blocks = layers + heads
    for layer in range(blocks):
        shapes = layer_shapes(config, attends=layer >= layers or (layer + 1) % ATTENTION_INTERVAL == 0)
        if layer >= layers:
            shapes |= {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
            shapes |= {"nextn.eh_proj": (hidden, 2 * hidden)}
        is_fine = not blocks // 8 <= layer < 7 * blocks // 8 or (layer - blocks // 8) % 3 == 2
        for name, shape in shapes.items():
            kind = "Q6_K" if is_fine and name.startswith(("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"
            is_float = len(shape) == 1 or name in ("ssm_conv1d", "ffn_gate_inp")
            suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name, ".weight")
            yield f"blk.{layer}.{name}{suffix}", shape, "F32" if is_float else kind


def q4_k_header(step: float, lowest: float) -> Any:
    """What precedes the codes of a block, so that each stands for lowest + code * step."""
    import numpy as np

    return np.append(np.array([step / 63, -lowest / 63], np.float16).view(np.uint8), [0xFF] * 12)


def q4_k_of(codes: Any, step: float, lowest: float) -> Any:
    import numpy as np

    halves = codes.astype(np.uint8).reshape(-1, 4, 2, 32)
    blocks = np.empty((len(halves), 144), np.uint8)
    blocks[:, :16] = q4_k_header(step, lowest)
    blocks[:, 16:] = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(-1, 128)
    return blocks.reshape(len(codes), -1)


def random_tensor(name: str, shape: Shape, kind: str, generator: Any) -> Any:
    import numpy as np

    if kind == "F32":
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        # With these, a head of linear attention remembers for ten to a thousand tokens.
        ranges = {"ssm_a": (-2, -0.05), "ssm_dt": (-4.5, -2.5), "ssm_conv1d": (-0.5, 0.5)}
        low, high = ranges.get(name.split(".")[2], (-DEVIATION, DEVIATION))
        return generator.uniform(low, high, shape).astype(np.float32)
    count, size = math.prod(shape) // 256, {"Q4_K": 144, "Q6_K": 210}[kind]
    blocks = generator.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
    if kind == "Q4_K":
        step = DEVIATION / np.arange(16).std()
        blocks[:, :16] = q4_k_header(step, -7.5 * step)
    else:
        scale = np.array([DEVIATION / np.arange(64).std() / 16], np.float16)
        blocks[:, 192:] = np.append(np.array([16, -16] * 8, np.int8).view(np.uint8), scale.view(np.uint8))
    return blocks.reshape(*shape[:-1], -1)


def embed_cycles(embedding: Any, output: Any, rates: Sequence[int]) -> None:
    """The first half of a token's embedding has the signs of the next token's row of the output head.

    The second half has those of the guess's row. The draft head moves it to the first.
    """
    import gguf
    import numpy as np

    sample = random.Random(0).sample
    following, guesses = [], []
    for token in range(len(rates) * CYCLE):
        cycle, place = divmod(token, CYCLE)
        if place % SPAN == 0:
            right = sample(range(SPAN), round(SPAN * rates[cycle] / 100))
        following.append(cycle * CYCLE + (place + 1) % CYCLE)
        guesses.append(following[-1] if place % SPAN in right else token)
    rows = gguf.dequantize(output[: len(following)], gguf.GGMLQuantizationType.Q6_K)
    signs = rows[:, : rows.shape[1] // 2] > 0
    embedding[: len(following)] = q4_k_of(np.hstack([signs[following], signs[guesses]]), 2 * LOUD, -LOUD)


def write(path: Path, config: dict[str, Any], rates: Sequence[int]) -> None:
    import gguf
    import numpy as np

    heads, hidden = int(bool(rates)), config["hidden_size"]
    blocks = {"num_hidden_layers": config["num_hidden_layers"] + heads}
    writer = writer_for(config | blocks, path, "MOSTLY_Q4_K_M", with_vocabulary=False)
    writer.add_nextn_predict_layers(heads)
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(DELTA_WIDTH)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(DELTA_WIDTH * config["linear_num_value_heads"])
    if "num_experts" in config:
        writer.add_expert_shared_feed_forward_length(config["intermediate_size"])
    tensors = list(inventory(config, heads))
    for name, shape, kind in tensors:
        raw_dtype = gguf.GGMLQuantizationType[kind]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, raw_dtype))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    generator, previous = np.random.default_rng(0), None
    for name, shape, kind in tensors:
        data = random_tensor(name, shape, kind, generator)
        if rates and name == "token_embd.weight":
            embed_cycles(data, previous, rates)
        elif name.endswith("eh_proj.weight"):
            moves = np.eye(hidden, 2 * hidden, hidden // 2, dtype=np.uint8)
            moves[hidden // 2 :] = 0
            data = q4_k_of(moves, LOUD, 0)
        writer.write_tensor_data(data)
        previous = data
    writer.close()


if __name__ == "__main__":
    match sys.argv[1:]:
        case [model, *given] if model in SHAPES:
            settings = SHAPES[model], list(map(int, given))
            print(made_once(f"{model}-Q4_K_M.gguf", settings, lambda path: write(path, *settings)))
        case _:
            sys.exit(__doc__)
