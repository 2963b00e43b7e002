"""A checkpoint of AWQ, GPTQ, compressed-tensors or ModelOpt gives the logits of its twin in floats."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_json, edit_tensors, logits_of, random_checkpoint, random_tokens, relative_errors
from four_bits import LAYERS, awq, compressed, compressed_config, gptq, mxfp4, nvfp4, pack, pack_in_place
from published import E8M0, FP8_CONFIG, twins

from bench.accuracy import oracle_logits
from farspan import LLM

IDS = random_tokens(40)
# Rows of more than one slice. The widths allow blocks of 128, 64 and 32, and the last needs padding.
SIZES = {"hidden_size": 384, "head_dim": 48, "intermediate_size": 208, "num_hidden_layers": 1}
FORMATS = {
    "awq": awq(128),
    "awq by 16": awq(16),
    "gptq": gptq(128),
    "gptq by row": gptq(-1, sym=False),
    "gptq desc_act": gptq(64, sym=False, desc_act=True),
    "gptq_v2": gptq(32, sym=False, layout="gptq_v2"),
    "compressed": compressed(128, actorder="weight"),
    "compressed by channel": compressed(-1, symmetric=False),
    "compressed actorder": compressed(32, symmetric=False, actorder="group"),
    "compressed float32": compressed(64, dtype=torch.float32),
    "compressed nvfp4": nvfp4("compressed-tensors"),
    "compressed mxfp4": mxfp4(),
    "modelopt": nvfp4("modelopt"),
}
DOWN = "model.layers.0.mlp.down_proj"


def packed_twins(folder, name, family="qwen3", modules=LAYERS, **config):
    floats = random_checkpoint(family, folder / "floats", dtype="bfloat16", **config)
    return floats, pack(floats, folder / "packed", FORMATS[name], modules)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Returns a Qwen3 in the format of a name, and the logits of its twin."""
    models = {}

    def made(name):
        if name not in models:
            floats, packed = packed_twins(tmp_path_factory.mktemp("packed"), name, **SIZES)
            models[name] = packed, oracle_logits(floats, IDS).numpy()
        return models[name]

    return made


@pytest.fixture
def copy_of(made, tmp_path):
    return lambda name: shutil.copytree(made(name)[0], tmp_path / "copy")


def error_in_float32(folder, expected, **options):
    return np.abs(logits_of(folder, IDS, dtype="float32", **options) - expected).max()


def divergence(logits, expected):
    ours, theirs = (torch.as_tensor(one).double().log_softmax(-1) for one in (logits, expected))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("name", FORMATS)
def test_each_dtype_is_close_to_the_twin(made, name):
    folder, expected = made(name)
    assert error_in_float32(folder, expected) < 2e-4
    assert relative_errors(logits_of(folder, IDS, dtype="float16"), expected).max() < 2e-3
    assert divergence(logits_of(folder, IDS), expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq desc_act", "compressed actorder", "modelopt"])
def test_ranks_take_their_rows_and_columns(made, name):
    folder, expected = made(name)
    assert error_in_float32(folder, expected, tensor_parallel_size=2) < 2e-4
    assert divergence(logits_of(folder, IDS, tensor_parallel_size=2), expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "gptq desc_act"),
        ("qwen2", "awq"),
        ("qwen3_moe", "gptq"),
        ("qwen3_moe", "compressed nvfp4"),
        ("deepseek_v3", "awq by 16"),
        ("deepseek_v3", "compressed actorder"),
        ("deepseek_v32", "gptq_v2"),
        ("deepseek_v4", "compressed by channel"),
    ],
)
def test_every_family_runs_with_a_packed_head(family, name, tmp_path):
    floats, packed = packed_twins(tmp_path, name, family, LAYERS + r"|head\.weight")
    expected = oracle_logits(floats, IDS).numpy()
    assert error_in_float32(packed, expected) < 2e-4
    # A position where rounding changes the choice of experts or of keys is far off.
    assert np.median(relative_errors(logits_of(packed, IDS, dtype="float16"), expected)) < 2e-3


@pytest.mark.slow
def test_v4_has_nvfp4_experts_among_fp8_layers(tmp_path):
    floats, folder = twins("deepseek_v4", tmp_path, {"scales": E8M0, "experts": "fp4"})
    pack_in_place(floats, folder, FORMATS["modelopt"], r"\.experts\.")
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = FP8_CONFIG | {
            "quant_algo": "MIXED_PRECISION",
            "moe_quant_algo": "NVFP4",
            "producer": {"name": "modelopt"},
            "quantized_layers": {"layers.0.ffn.experts": {"group_size": 16, "quant_algo": "NVFP4"}},
        }
    assert error_in_float32(folder, oracle_logits(floats, IDS).numpy()) < 2e-4


@pytest.mark.slow
def test_compressed_tensors_mixes_integers_with_tiles_of_fp8(tmp_path):
    floats, folder = twins("qwen3_moe", tmp_path, {})
    pack_in_place(floats, folder, FORMATS["compressed"], r"\.experts\.")
    with edit_tensors(folder) as tensors:
        tensors.update({name.removesuffix("_inv"): tensors.pop(name) for name in list(tensors)})
    fp8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
    groups = FORMATS["compressed"].config["config_groups"] | {"fp8": {"weights": fp8}}
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = compressed_config("mixed-precision") | {"config_groups": groups}
    assert error_in_float32(folder, oracle_logits(floats, IDS).numpy()) < 2e-4


def test_layers_that_read_one_input_may_differ_in_format(tmp_path):
    floats, folder = packed_twins(tmp_path, "gptq desc_act", modules="q_proj|gate_proj", **SIZES)
    pack_in_place(floats, folder, gptq(32, sym=False), "v_proj|up_proj")
    with edit_json(folder / "config.json") as config:
        own = {r"+:.*\.(v|up)_proj": {"bits": 4, "group_size": 32, "desc_act": False}, "-:.*k_proj": {}}
        config["quantization_config"]["dynamic"] = own
        del config["head_dim"]  # so it comes from the packed tensors
    expected = oracle_logits(floats, IDS).numpy()
    assert error_in_float32(folder, expected) < 2e-4
    assert divergence(logits_of(folder, IDS), expected) < 2e-3


def test_a_packed_table_serves_as_embedding_and_tied_head(tmp_path):
    floats, folder = packed_twins(tmp_path, "compressed", modules="embed", tie_word_embeddings=True)
    assert error_in_float32(folder, oracle_logits(floats, IDS).numpy()) < 2e-4


def test_modelopt_may_describe_itself_in_a_file_of_its_own(made, copy_of):
    folder = copy_of("modelopt")
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert error_in_float32(folder, made("modelopt")[1]) < 2e-4
    with edit_json(folder / "hf_quant_config.json") as config:
        config["quantization"]["quant_algo"] = "NVFP4_AWQ"
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: quantization\.quant_algo is .NVFP4_AWQ"):
        LLM(folder)


def test_modelopt_may_name_itself_as_the_library(made):
    folder, expected = made("modelopt")
    older = FORMATS["modelopt"].config | {"quant_method": None, "quant_library": "modelopt"}
    assert error_in_float32(folder, expected, hf_overrides={"quantization_config": older}) < 2e-4


@pytest.mark.parametrize(("label", "stored"), [("gptq", 8), ("gptq_v2", 7)])
def test_symmetric_gptq_survives_the_wrong_label(made, copy_of, label, stored):
    folder = copy_of("gptq")
    with edit_json(folder / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = label
    with edit_tensors(folder) as tensors:
        for name in filter(lambda name: name.endswith("qzeros"), tensors):
            tensors[name].view(torch.uint8).fill_(0x11 * stored)
    assert error_in_float32(folder, made("gptq")[1]) < 2e-4


def test_gptqs_zero_point_of_0_is_stored_as_15(tmp_path):
    floats = random_checkpoint("qwen3", tmp_path / "floats")
    with edit_tensors(floats) as tensors:
        tensors[f"{DOWN}.weight"][::3].abs_()
    folder = pack(floats, tmp_path / "packed", FORMATS["gptq by row"])
    with edit_tensors(folder) as tensors:
        assert tensors[f"{DOWN}.qzeros"][0, 0] & 15 == 15
    assert error_in_float32(folder, oracle_logits(floats, IDS).numpy()) < 2e-4


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("name", ["awq", "compressed", "compressed float32"])
def test_a_scale_that_is_nan_stays_so(copy_of, name, dtype):
    folder = copy_of(name)
    with edit_tensors(folder) as tensors:
        scales = tensors[f"{DOWN}.{'scales' if name == 'awq' else 'weight_scale'}"]
        scales.view(torch.int32 if name == "compressed float32" else torch.int16)[1, 1] = -1
    with pytest.raises(ValueError, match="layer 0 gave a value that is not finite"):
        logits_of(folder, IDS, dtype=dtype)


def with_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qweight", lambda codes: codes.T, r"has shape \[48, 208\], but .* implies \[208, 48\]"),
        ("awq", "scales", lambda scales: scales[:1], r"has shape \[1, 384\]"),
        ("awq", "scales", lambda scales: scales.int(), "has dtype int32"),
        ("gptq", "qweight", lambda codes: codes.repeat(2, 1), r"has shape \[52, 384\]"),
        ("gptq", "g_idx", with_first(2), "each value must be from 0 to 1, but that at index 0 is 2"),
        ("gptq", "g_idx", with_first(-1), "each value must be from 0 to 1"),
        ("gptq", "g_idx", with_first(1), "puts more than 80 inputs in group 1"),
        ("gptq desc_act", "g_idx", None, "is missing"),
        ("compressed by channel", "weight_zero_point", None, "is missing"),
        ("compressed nvfp4", "weight_global_scale", None, "is missing"),
        ("compressed nvfp4", "weight_global_scale", with_first(0), "is 0; it must be finite"),
        ("modelopt", "weight_scale_2", with_first(np.nan), "is nan; it must be finite"),
        ("modelopt", "weight_scale", with_first(0x7F), "holds a NaN or a negative scale"),
        ("modelopt", "weight_scale", with_first(0xB8), "holds a NaN or a negative scale"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(208), "changes what its layer computes"),
    ],
)
def test_a_faulty_tensor_is_named(copy_of, name, part, change, cause):
    folder = copy_of(name)
    with edit_tensors(folder) as tensors:
        tensor = tensors.pop(f"{DOWN}.{part}", None)
        if change:
            tensors[f"{DOWN}.{part}"] = change(tensor)
    with pytest.raises(ValueError, match=f"tensor {DOWN}.{part}:? {cause}"):
        LLM(folder)


@pytest.mark.parametrize("config", [None, FORMATS["compressed"].config])
def test_integers_need_a_config_that_describes_them(made, config):
    with pytest.raises(ValueError, match=r"qweight holds packed integers, but .* no quantization_config"):
        LLM(made("awq")[0], hf_overrides={"quantization_config": config})


def with_weights(**weights):
    return compressed_config("pack-quantized", **{"strategy": "group", "group_size": 128} | weights)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"version": "marlin"}, "marlin"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"group_size": 24}, "group_size is 24"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"adapter": {"rank": 8}}, "adapter"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "down_proj.bits is 8"),
        ("compressed", {"format": "marlin-24"}, "marlin-24"),
        ("compressed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed", with_weights(num_bits=8), "num_bits is 8"),
        ("compressed", with_weights(strategy="tensor"), "strategy"),
        ("compressed", with_weights(type="float", num_bits=8, strategy="channel"), "channel"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt", {"group_size": 32}, "group_size"),
        ("modelopt", {"pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt", {"quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}, "lm_head.quant_algo"),
    ],
)
def test_other_options_are_refused_by_name(made, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(made(name)[0], hf_overrides={"quantization_config": FORMATS[name].config | options})


@pytest.mark.parametrize("name", ["awq", "gptq", "compressed", "compressed mxfp4", "modelopt"])
def test_check_refuses_what_transformers_would_misread(cli, made, name):
    error = cli("check", made(name)[0], "--no-stdin", status=2).err
    assert "cannot be compared with transformers" in error
    assert "farspan diff" in error


def test_check_names_a_file_that_is_cut_off(cli, copy_of):
    folder = copy_of("awq")
    os.truncate(folder / "model.safetensors", 100)
    assert "model.safetensors: the file is cut off" in cli("check", folder, "--no-stdin", status=2).err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("awq", "AWQ INT4 in groups of 128"),
        ("gptq by row", "GPTQ INT4 by row"),
        ("compressed actorder", "compressed-tensors INT4 in groups of 32"),
        ("compressed mxfp4", "MXFP4"),
        ("modelopt", "NVFP4"),
    ],
)
def test_the_plan_names_the_type(cli, made, name, expected):
    assert f"stored ({expected})," in cli("plan", made(name)[0]).out


def planned_bytes(cli, folder):
    return json.loads(cli("plan", folder, "--json").out)["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "modules", "options"),
    [
        ("awq", "self_attn", {"modules_to_not_convert": ["mlp"]}),
        ("gptq", LAYERS + "|lm_head", {"lm_head": True}),
        ("compressed", "mlp", {"ignore": ["lm_head", r"re:.*self_attn\..*_proj$"]}),
        ("modelopt", "mlp|lm_head", {"ignore": ["*.self_attn*"]}),
    ],
)
def test_the_plan_knows_the_size_from_the_config_alone(cli, tmp_path, name, modules, options):
    sizes = SIZES | {"head_dim": 64, "intermediate_size": 256}
    floats, folder = packed_twins(tmp_path, name, modules=modules, **sizes)
    with edit_json(folder / "config.json") as config:
        config["quantization_config"].update(options)
    size = (folder / "model.safetensors").stat().st_size
    (folder / "model.safetensors").unlink()
    assert planned_bytes(cli, folder) == pytest.approx(size, rel=0.025)

    plain = planned_bytes(cli, floats)
    shutil.copy(folder / "config.json", floats)
    assert planned_bytes(cli, floats) == plain > 1.2 * size
