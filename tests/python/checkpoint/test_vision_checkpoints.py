"""Qwen3.5 as it is published: beside a vision tower, and with only some of its layers quantised."""

import json
import shutil

import four_bits
import numpy as np
import published
import pytest
import torch
from checkpoints import (
    HYBRID,
    TOLERANCES,
    edit_json,
    edit_tensors,
    logits_of,
    random_checkpoint,
    random_tokens,
    relative_errors,
)
from text_models import added_tokens, with_tokenizer

from farspan import LLM

IDS = random_tokens(24)
DENSE, MOE, _ = HYBRID
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def beside_a_tower(folder, **outer):
    """Rewrites a text model. The index puts the tower in a shard that does not exist."""
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith("model.") and "language_model" not in name]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
    (folder / "model.safetensors").rename(folder / "text.safetensors")
    shards = dict.fromkeys(tensors, "text.safetensors") | {"model.visual.norm.weight": "tower.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with edit_json(folder / "config.json") as config:
        text = dict(config)
        config.clear()
        config |= {
            "model_type": text["model_type"].removesuffix("_text"),
            "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
            "quantization_config": text.pop("quantization_config", None),
            "text_config": text | dict.fromkeys(outer),
            "vision_config": {"depth": 1},
            **outer,
        }
    return folder


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return random_checkpoint(MOE, tmp_path_factory.mktemp("floats"), dtype="bfloat16", **SIZES)


def test_the_head_may_be_tied_at_the_top_level_and_overrides_stand_at_either(tmp_path, cli):
    folder = random_checkpoint(DENSE, tmp_path, tie_word_embeddings=True)
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    plain, scaled = logits_of(folder, IDS), logits_of(folder, IDS, hf_overrides=yarn)
    beside_a_tower(folder, tie_word_embeddings=True)
    assert np.array_equal(logits_of(folder, IDS), plain) and not np.array_equal(plain, scaled)
    for overrides in (yarn, {"text_config": yarn}):
        assert np.array_equal(logits_of(folder, IDS, hf_overrides=overrides), scaled)
    assert (
        "rope_scalling"
        in cli("plan", folder, "--hf-overrides", '{"text_config": {"rope_scalling": 1}}', status=2).err
    )


def test_experts_may_be_stacked_in_some_layers(floats, tmp_path):
    folder = shutil.copytree(floats, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        name = next(name for name in tensors if "layers.1.mlp.experts." in name).partition("experts.")[0]
        gate, up, down = (
            torch.stack([tensors.pop(f"{name}experts.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}experts.gate_up_proj": torch.cat([gate, up], 1), f"{name}experts.down_proj": down}
    expected = logits_of(floats, IDS, dtype="float32")
    assert np.array_equal(logits_of(beside_a_tower(folder), IDS, dtype="float32"), expected)


def fp8():
    def pack(weight, generator):
        codes, scales, values = published.as_fp8(weight, torch.float32, generator)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return four_bits.Format(published.FP8_CONFIG, pack)


LINEAR_LAYERS = [f"model.language_model.layers.{layer}.linear_attn" for layer in (0, 2)]


@pytest.mark.parametrize(
    ("packing", "excluded", "modules"),
    [
        (fp8(), {}, r"(proj|in_proj_qkv|in_proj_z)\.weight"),
        (fp8(), {"modules_to_not_convert": [*LINEAR_LAYERS, "self_attn.q_proj"]}, r"(mlp.*|\.[kvo])_proj"),
        (four_bits.awq(32), {"modules_to_not_convert": ["visual", "linear_attn"]}, r"(mlp|self_attn).*_proj"),
        (four_bits.gptq(32), {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}}, r"\.experts\."),
        (
            four_bits.compressed(32, symmetric=False),
            {"ignore": ["lm_head"]},
            r"(proj|in_proj_qkv|in_proj_z)\.weight",
        ),
        (
            four_bits.nvfp4("modelopt"),
            {"ignore": ["lm_head", *(f"{name}*" for name in LINEAR_LAYERS)]},
            r"(mlp|self_attn).*_proj",
        ),
    ],
    ids=["fp8", "fp8 in part", "awq", "gptq", "compressed-tensors", "nvfp4"],
)
def test_quantised_layers_are_read_and_planned(floats, tmp_path, cli, packing, excluded, modules):
    twin = shutil.copytree(floats, tmp_path / "twin")
    folder = four_bits.pack(
        twin, tmp_path / "model", packing._replace(config=packing.config | excluded), modules
    )
    errors = relative_errors(
        *(logits_of(one, IDS, dtype="float32") for one in (beside_a_tower(folder), twin))
    )
    assert errors.max() < TOLERANCES["float32"]
    with (folder / "text.safetensors").open("rb") as file:
        stored = (folder / "text.safetensors").stat().st_size - int.from_bytes(file.read(8), "little")
    # Blocks pack the scales and zero points a little differently from the file.
    assert json.loads(cli("plan", folder, "--json").out)["weight_bytes"] == pytest.approx(stored, rel=0.04)


def test_plan_and_info_show_the_state_and_the_head_for_drafts(floats, cli):
    config = HYBRID[MOE]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    state = 2 * 4 * (values * config["linear_key_head_dim"] + 3 * channels)
    plain, drafting = (
        json.loads(cli("plan", floats, "--json", *flags).out) for flags in ([], ["--speculative", "mtp"])
    )
    assert (
        plain["state_bytes"] == json.loads(cli("info", floats, "--json").out)["model"]["state_bytes"] == state
    )
    assert drafting["kv_bytes_per_token"] == 2 * plain["kv_bytes_per_token"]
    assert drafting["weight_bytes"] > plain["weight_bytes"]
    assert "one state" in cli("plan", floats).out


def test_a_turn_ends_at_im_end_though_no_file_names_it_as_the_end(floats, tmp_path):
    folder = with_tokenizer(
        floats, tmp_path, added_tokens_decoder=added_tokens(["<|im_end|>"], ["<|im_end|>"])
    )
    with LLM(folder) as llm:
        assert llm.tokenizer.convert_tokens_to_ids("<|im_end|>") in llm.info()["eos_token_ids"]
