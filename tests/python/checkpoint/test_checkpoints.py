"""A model gives the same logits however it was saved, and a damaged one an error that names the cause."""

import codecs
import json
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_json, edit_tensors, random_checkpoint, random_tokens

from farspan import LLM, SamplingParams

IDS = random_tokens(40)
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}


def logits(folder, **options):
    with LLM(folder, **options) as llm:
        result = llm.logits(IDS)
    assert np.isfinite(result).all()
    return result.tobytes()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return random_checkpoint(
        "qwen3_moe", tmp_path_factory.mktemp("moe"), dtype="bfloat16", rope_parameters=rope
    )


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my modèle")


@pytest.fixture
def sharded(original, tmp_path):
    random_checkpoint("qwen3_moe", tmp_path, dtype="bfloat16", max_shard_size="100KB")
    shutil.copy(original / "config.json", tmp_path)
    return tmp_path


def test_shards_equal_one_file(original, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert logits(sharded) == logits(original)


def test_json_files_as_windows_saves_them(original, sharded):
    for path in sharded.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert logits(sharded) == logits(original)


def test_stacked_experts_equal_single_ones(original, folder):
    with edit_tensors(folder) as tensors:
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.{index}.{part}_proj.weight") for index in range(4)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{experts}.gate_up_proj"] = torch.cat([gate, up], dim=1)
            tensors[f"{experts}.down_proj"] = down
    assert logits(folder) == logits(original)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_each_tensor_has_its_own_format(original, folder, dtype):
    with edit_tensors(folder) as tensors:
        for name in tensors:
            if re.search("k_proj|up_proj|norm|embed", name):
                tensors[name] = tensors[name].float()
    assert logits(folder, dtype=dtype) == logits(original, dtype=dtype)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_tensors_at_odd_addresses(original, folder, dtype):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    path.write_bytes(
        (length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :]
    )
    assert logits(folder, dtype=dtype) == logits(original, dtype=dtype)


def test_tensors_that_no_layer_reads_are_passed_over(original, folder):
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16, dtype=torch.float64)
        tensors["step"] = torch.tensor(7)
    assert logits(folder) == logits(original)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_table_may_be_stored_under_either_name_or_both(folder, dropped):
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    both = logits(folder)
    with edit_tensors(folder) as tensors:
        del tensors[dropped]
    assert logits(folder, hf_overrides={"tie_word_embeddings": True}) == both
    with pytest.raises(ValueError, match=f"{dropped} is missing"):
        LLM(folder)


@pytest.mark.parametrize(
    ("removed", "added"),
    [
        (["dtype"], {}),
        (["dtype"], {"torch_dtype": "bfloat16"}),
        ([], {"torch_dtype": None}),
        ([], {"dtype": "float16"}),
        (["head_dim"], {}),
        ([], {"head_dim": None}),
        (["rope_parameters"], {"rope_theta": 1000000, "rope_scaling": None}),
        (["num_local_experts"], {"num_experts": 4}),
        (["architectures"], {}),
        ([], {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}),
        ([], {"quantization_config": {"load_in_8bit": True}}),
        ([], {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}),
        ([], {"quantization": {"bits": 4}, "expert_dtype": "bf16"}),
    ],
    ids=str,
)
def test_config_spellings(original, folder, removed, added):
    with edit_json(folder / "config.json") as config:
        for key in removed:
            del config[key]
        config.update(added)
    assert logits(folder) == logits(original)


def test_yarn_from_an_override_keeps_the_models_theta(original, folder):
    with edit_json(folder / "config.json") as config:
        config["rope_parameters"].update(rope_type="yarn", **YARN)
    scaled = logits(folder)
    assert scaled != logits(original)
    assert logits(original, hf_overrides={"rope_scaling": {"type": "yarn", **YARN}}) == scaled
    assert logits(original, hf_overrides={"rope_parameters": {"rope_type": "yarn", **YARN}}) == scaled
    assert logits(folder, hf_overrides={"rope_scaling": None}) == logits(original)


def test_the_option_that_a_refusal_shows_allows_the_prompt(folder):
    with edit_json(folder / "config.json") as config:
        config["max_position_embeddings"] = 16
    with pytest.raises(ValueError, match="yarn") as refusal:
        logits(folder)
    overrides = json.loads(str(refusal.value).partition("hf_overrides=")[2])
    with LLM(folder, hf_overrides=overrides) as llm:
        assert llm.logits(IDS).shape == (40, 320)


def test_attn_factor_multiplies_yarns_scale_and_is_kept_by_the_advice(folder):
    yarn = {"rope_type": "yarn", "truncate": False, **YARN}
    undone = {"rope_scaling": yarn | {"attn_factor": 1 / (1 + 0.1 * np.log(4))}}
    found = logits(folder, hf_overrides=undone)
    assert found == logits(folder, hf_overrides={"rope_scaling": yarn | {"attention_factor": 1}})
    assert found != logits(folder, hf_overrides={"rope_scaling": yarn})
    with pytest.raises(ValueError, match="yarn") as refusal:
        LLM(folder, hf_overrides=undone, max_model_len=8192)
    advice = json.loads(str(refusal.value).partition("hf_overrides=")[2])
    assert advice == {"rope_scaling": undone["rope_scaling"] | {"factor": 8}}


@pytest.mark.parametrize(
    "options",
    [{"rope_type": "linear"}, {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}],
    ids=["linear", "llama3"],
)
def test_the_advice_keeps_the_scaling_that_a_model_was_trained_with(folder, options):
    with edit_json(folder / "config.json") as config:
        config["rope_parameters"].update(options | YARN)
    with pytest.raises(ValueError, match="hf_overrides=") as refusal:
        LLM(folder, max_model_len=8192)
    advice = json.loads(str(refusal.value).partition("hf_overrides=")[2])
    assert advice["rope_scaling"] == options | YARN | {"factor": 8}
    assert logits(folder, hf_overrides=advice, max_model_len=8192) != logits(folder)


def test_qwen3s_yarn_starts_from_its_trained_length(folder):
    with pytest.raises(ValueError, match=r'"factor": 4\.0, "original_max_position_embeddings": 32768'):
        LLM(folder, hf_overrides={"max_position_embeddings": 40960}, max_model_len=131072)


@pytest.mark.parametrize("suffix", ["qweight", "weight.absmax", "SCB", "weight_scale", "scale"])
def test_tensors_that_are_really_quantised_are_refused_by_their_method(folder, suffix):
    with edit_tensors(folder) as tensors:
        tensors[f"model.layers.1.mlp.experts.3.up_proj.{suffix}"] = torch.ones(1)
    with pytest.raises(ValueError, match=f'"other".*up_proj.{suffix} shows'):
        LLM(folder, hf_overrides={"quantization_config": {"quant_method": "other"}})


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused_beside_its_base_and_alone(folder, tmp_path, file):
    for place in (folder, tmp_path):
        (place / file).write_text("{}")
        with pytest.raises(ValueError, match=f"{file} belongs to an adapter.*merge it"):
            LLM(place)


def test_an_adapter_among_the_weights_is_refused(folder):
    with edit_tensors(folder) as tensors:
        tensors["model.layers.1.self_attn.q_proj.lora_A.default.weight"] = torch.ones(1, 64)
    with pytest.raises(ValueError, match=r"lora_A\.default\.weight belongs to an adapter.*merge it"):
        LLM(folder)


def test_any_end_of_text_id_of_the_generation_config_stops(folder):
    def generate(**options):
        with LLM(folder) as llm:
            [out] = llm.generate([IDS], SamplingParams(seed=1, max_tokens=8, **options), use_tqdm=False)
        return out["token_ids"], out["finish_reason"]

    free, _ = generate()
    assert 2 not in free
    with edit_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = [2, free[3]]
    assert generate() == (free[: free.index(free[3]) + 1], "stop")
    assert generate(ignore_eos=True) == (free, "length")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"BF16"', b'"F32" ', 1)), "data_offsets"),
    ],
    ids=["missing", "short", "empty", "pointer", "lying"],
)
def test_a_damaged_shard_is_named_and_loads_once_mended(original, sharded, damage, cause):
    path = max(sharded.glob("*.safetensors"))
    sound = path.read_bytes()
    damage(path)
    with pytest.raises(OSError, match=f"{path.name}.*{cause}"):
        LLM(sharded)
    path.write_bytes(sound)
    assert logits(sharded) == logits(original)


def test_every_missing_tensor_is_named(folder):
    with edit_tensors(folder) as tensors:
        names = [name for name in tensors if "layers.0." not in name]
    for name in names:
        with edit_tensors(folder) as tensors:
            removed = tensors.pop(name)
        with pytest.raises(ValueError, match=f"tensor {name} is missing"):
            LLM(folder)
        with edit_tensors(folder) as tensors:
            tensors[name] = removed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensor: tensor.T, r"shape \[32, 64\], but the config implies \[64, 32\]"),
        (lambda tensor: tensor.flatten(), r"shape \[2048\]"),
        (lambda tensor: tensor.to(torch.int32), "dtype int32"),
        (lambda tensor: tensor.to(torch.float8_e5m2), "dtype F8_E5M2"),
    ],
    ids=["transposed", "flat", "integer", "float8"],
)
def test_a_misshapen_tensor_is_named(folder, change, cause):
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    with edit_tensors(folder) as tensors:
        tensors[name] = change(tensors[name])
    with pytest.raises(ValueError, match=f"{name} has {cause}"):
        LLM(folder)


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_looked_for(folder, option, name):
    (folder / "model.safetensors").unlink()
    with edit_json(folder / "config.json") as config:
        config.update(option)
    with pytest.raises(ValueError, match=name):
        LLM(folder)


@pytest.mark.parametrize("value", [{"type": "yarn", **YARN}, None])
def test_a_mistyped_override_is_refused_before_the_weights_are_looked_for(folder, value):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"hf_overrides: rope_scalling .* no such key"):
        LLM(folder, hf_overrides={"rope_theta": 1e6, "rope_scalling": value})


def test_an_override_may_name_what_the_file_has_or_the_model_reads(original, folder):
    with edit_json(folder / "config.json") as config:
        del config["eos_token_id"], config["rms_norm_eps"]
    overrides = {"attention_dropout": 0.5, "rms_norm_eps": 1e-6, "num_experts": 4, "eos_token_id": 7}
    assert logits(folder, hf_overrides=overrides) == logits(original)
    with LLM(folder, hf_overrides=overrides) as llm:
        assert llm.info()["eos_token_ids"] == [7]
