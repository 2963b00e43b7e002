"""How far the tuned paths are from a quantised file's own values in float32, by KL divergence."""

import gguf_files
import numpy as np
import pytest
import torch
from checkpoints import logits_of, random_model, random_tokens
from gguf_files import contents_of
from oracle_cache import kept
from transformers import AutoModelForCausalLM

from bench import accuracy

FLOAT16 = {"dtype": "float16"}


def divergences(file, ids, expected, options):
    reference = torch.from_numpy(expected)
    return [
        accuracy.mean_divergence(reference, torch.from_numpy(logits_of(file, ids, **one))) for one in options
    ]


def coarse_types(name, shape):
    return "F32" if len(shape) == 1 else "Q4_0" if "ffn_" in name else "Q5_0"


@pytest.mark.slow
@pytest.mark.parametrize(("types", "bound"), [("Q8_0", 1e-4), (coarse_types, 2e-3)])
def test_real_weights_on_real_text(real_model, types, bound):
    ids = accuracy.first_tokens(real_model, accuracy.default_text(), 256)

    def write(folder):
        folder.mkdir()
        contents = contents_of(AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32), types)
        contents.write(folder / "model.gguf")
        np.save(folder / "logits.npy", contents.logits(ids))

    inputs = ids, getattr(types, "__name__", types)
    folder = kept("gguf", write, model=real_model, inputs=inputs, code=[gguf_files, coarse_types])
    default, float16 = divergences(folder / "model.gguf", ids, np.load(folder / "logits.npy"), [{}, FLOAT16])
    assert 0 < default < bound
    assert 0 < float16 < 1e-4


def plant(attention, where):
    """Makes a RoPE pair of the keys, or a channel of the values, large, and what reads it as much smaller."""
    width = attention.head_dim
    if where == "keys":
        for module, factor in ((attention.k_proj, 64), (attention.q_proj, 1 / 64)):
            for parameter in module.parameters():
                parameter.unflatten(0, (-1, width))[:, 3 :: width // 2] *= factor
    else:
        for parameter in attention.v_proj.parameters():
            parameter[5::width] *= 64
        attention.o_proj.weight[:, 5::width] /= 64


# Blocks round the small weights that read a value to zero, which hides half of its imbalance. Where the
# estimate misses the outliers, Llama's growth is 2 for keys and 100 for values.
@pytest.mark.parametrize(("where", "growth"), [("keys", 1.3), ("values", 10)])
@pytest.mark.parametrize(("family", "types"), [("llama", "Q4_0"), ("qwen2", "Q8_0")])
def test_outliers_in_the_kv_cache_are_balanced(family, types, where, growth, tmp_path):
    """The rows have two slices, and the sizes of keys and values are estimated from the first."""

    def measured(is_planted):
        model = random_model(family, hidden_size=512, head_dim=64).requires_grad_(False)
        for layer in model.model.layers if is_planted else ():
            plant(layer.self_attn, where)
        # In an int8 cache, its own error outweighs all others.
        options = [FLOAT16, FLOAT16 | {"kv_cache_dtype": "int8"}, {"quantization": "int8"}]
        contents, ids = contents_of(model, types), random_tokens(128)
        return divergences(
            contents.write(tmp_path / f"{is_planted}.gguf"), ids, contents.logits(ids), options
        )

    (_, plain, in_bytes), (float16, planted, planted_in_bytes) = measured(False), measured(True)
    assert 0 < float16 < 2e-6
    assert planted < growth * plain
    # With outliers in the values, half of the output projection's groups of inputs have one.
    assert planted_in_bytes < min(2 * in_bytes, 2e-3)
