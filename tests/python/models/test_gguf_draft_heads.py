"""A GGUF file's last block drafts as the same head does from safetensors."""

import numpy as np
import pytest
from checkpoints import HYBRID, TOLERANCES, random_tokens, relative_errors
from draft_heads import ModelWithHead
from gguf_files import contents_of

from farspan import LLM, SamplingParams


def guesses(model):
    seen = []
    with (
        LLM(model, dtype="float32", speculative="mtp") as llm,
        llm.hook("draft_logits", lambda _name, array, _positions: seen.append(array.copy())),
    ):
        llm.generate([random_tokens(20)], SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
    return np.concatenate(seen)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v32"])
def test_the_head_is_read_and_a_file_without_one_is_refused(family, tmp_path):
    whole = ModelWithHead(family)
    expected = guesses(whole.save(tmp_path / "folder"))
    contents = contents_of(whole.model, "F32")
    with pytest.raises(ValueError, match="this checkpoint has none"):
        guesses(contents.write(tmp_path / "without.gguf"))

    layers = whole.model.config.num_hidden_layers
    norms = {
        "enorm": whole.embedding_norm,
        "hnorm": whole.hidden_norm,
        "shared_head_norm": whole.block.model.norm,
    }
    own = {name: norm.weight + (family in HYBRID) for name, norm in norms.items()} | {
        "eh_proj": whole.projection
    }
    contents.tensors |= {f"blk.{layers}.nextn.{name}.weight": one.numpy() for name, one in own.items()}
    for name, tensor in contents_of(whole.block, "F32").tensors.items():
        if name.startswith("blk.0."):
            contents.tensors[name.replace("blk.0.", f"blk.{layers}.")] = tensor
    contents.keys[f"{contents.architecture}.block_count"] = layers + 1
    contents.keys[f"{contents.architecture}.nextn_predict_layers"] = 1
    errors = relative_errors(guesses(contents.write(tmp_path / "with.gguf")), expected)
    assert errors.max() < TOLERANCES["float32"]
