"""Hooks, traces and verdicts for the models with linear attention. Layer 1 has gated attention."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import FULL, LINEAR, edit_json, edit_tensors, random_checkpoint, random_tokens
from draft_heads import ModelWithHead
from safetensors.numpy import load_file, save_file
from transformers.models.qwen3_5 import modeling_qwen3_5 as source

from farspan import LLM, SamplingParams
from farspan._inspect.transformers_trace import trace_transformers

IDS = random_tokens(70)
TOKENS = ("--tokens", ",".join(map(str, IDS)))
PATCHABLE = ["0.conv_in", "0.conv_out", "0.beta", "0.log_decay", "0.delta_out", "0.gate", "1.gate"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_checkpoint("qwen3_5_text", tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture
def report(cli):
    return lambda *command, status=0: json.loads(cli(*command, "--json", status=status).out)


@pytest.fixture
def trace(cli, model, tmp_path):
    def trace(name, *flags):
        cli("trace", model, *TOKENS, "-o", tmp_path / name, *flags)
        return tmp_path / name

    return trace


def having(verdict, report):
    return [tap["tap"].removeprefix("layers.") for tap in report["taps"] if tap["verdict"] == verdict]


def test_watching_changes_no_bit_and_a_trace_is_the_same_however_it_is_cut(model, tmp_path):
    params = SamplingParams(temperature=0, max_tokens=9, logprobs=3)
    traces = []
    for chunk in (13, 256):
        with LLM(model, threads=1, max_num_batched_tokens=chunk, enable_prefix_caching=False) as llm:
            expected = llm.generate([IDS[:60], IDS[30:]], params, use_tqdm=False)
            with llm.trace(tmp_path / "trace"):
                assert llm.generate([IDS[:60], IDS[30:]], params, use_tqdm=False) == expected
        traces.append(load_file(tmp_path / "trace"))
    np.testing.assert_equal(*traces)
    assert traces[0]["rows.layers.2.state"].tolist() == [31, 63, 68 + 31]
    assert traces[0]["layers.2.state"].shape == (3, 6, 16 * 32)


def test_a_patch_of_each_tap_reaches_the_logits_from_its_position_on(model):
    def halve(name, x, positions):
        x[positions == 40] /= 2

    with LLM(model, threads=1, dtype="float32") as llm:
        plain = llm.logits(IDS)
        for tap in PATCHABLE:
            with llm.hook(f"layers.{tap}", halve):
                changed = (llm.logits(IDS) != plain).any(axis=1)
            assert changed.tolist() == [False] * 40 + [True] * 30, tap
        with (
            llm.hook("state", lambda name, x, _: x * 2),
            pytest.raises(ValueError, match=r"layers\.0\.state can be read"),
        ):
            llm.logits(IDS)
        assert llm.logits(IDS).tobytes() == plain.tobytes()


def test_a_layer_of_linear_attention_has_no_attention_mass(model):
    with LLM(model, threads=1, dtype="float32") as llm:
        mass = llm.attention_mass(IDS, [0, 1, 40], last=3)
        np.testing.assert_allclose(mass.sum(axis=2), [[0, 1, 0]] * 3, atol=1e-6)


@pytest.mark.slow
def test_two_ranks_show_and_patch_whole_taps(tmp_path):
    def look(size):
        with LLM(folder, dtype="float32", threads=1, tensor_parallel_size=size) as llm:
            with llm.trace(tmp_path / "trace"):
                llm.logits(IDS)
            with llm.hook([f"layers.{tap}" for tap in PATCHABLE], lambda name, x, _: np.roll(x, 1, axis=1)):
                return load_file(tmp_path / "trace") | {"patched": llm.logits(IDS)}

    folder = random_checkpoint("qwen3_next", tmp_path / "model")
    torch.testing.assert_close(look(2), look(1), rtol=0, atol=5e-4)


def test_linear_layers_alone_are_traced_without_the_later_ones(model, trace, cli, tmp_path):
    folder = shutil.copytree(model, tmp_path / "first")
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if "embed" not in name and "layers.0." not in name]:
            del tensors[name]
    cli("trace", folder, *TOKENS, "--layer", 0, "--decode", 9, "-o", tmp_path / "part")
    part, whole = load_file(tmp_path / "part"), load_file(trace("whole"))
    np.testing.assert_equal(part, {name: x for name, x in whole.items() if name in part})
    assert "layers.0.state" in part
    assert cli("check", model, *TOKENS, "--layer", 0).out.endswith("agree within the rounding of float32.\n")


@pytest.mark.parametrize("types", [[LINEAR, FULL, LINEAR], [FULL] * 3], ids=["hybrid", "gated"])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_raw_folder_is_refused(model, cli, tmp_path, types, layer):
    flags = ["--format", "raw", "--layer", layer, "--hf-overrides", json.dumps({"layer_types": types})]
    error = cli("trace", model, *TOKENS, "-o", tmp_path / "raw", *flags, status=2).err
    assert "a raw folder cannot hold the gated attention or the linear attention of qwen3_5" in error
    assert not (tmp_path / "raw").exists()


def test_a_draft_head_changes_no_trace_and_its_own_tap_is_refused(report, cli, tmp_path):
    folder = ModelWithHead("qwen3_5_text").save(tmp_path / "model")
    flags = [*TOKENS, "--speculative", "mtp", "--decode", 9]
    assert report("check", folder, *flags)["verdict"] == "ok"
    error = cli("trace", folder, *flags, "--taps", "out,draft_logits", "-o", tmp_path / "trace", status=2).err
    assert "draft_logits cannot be traced" in error
    with (
        LLM(folder, speculative="mtp") as llm,
        pytest.raises(ValueError, match="draft_logits cannot be traced"),
    ):
        llm.trace(tmp_path / "trace", "draft_logits").__enter__()


def test_check_beside_a_vision_tower_that_was_not_downloaded(report, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    folder = random_checkpoint("qwen3_5_moe_text", tmp_path, tie_word_embeddings=True, rope_parameters=rope)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    shards = dict.fromkeys(tensors, "model-1.safetensors") | {
        "model.visual.pos_embed.weight": "model-2.safetensors"
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    with edit_json(folder / "config.json") as config:
        text = {key: config.pop(key) for key in list(config) if key != "tie_word_embeddings"}
        config |= {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {"depth": 2}}

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    for overrides in ({}, {"text_config": {"rope_parameters": yarn}}, {"partial_rotary_factor": 1.0}):
        found = report("check", folder, *TOKENS, "--hf-overrides", json.dumps(overrides))
        assert (found["verdict"], found["taps"][-1]["tap"]) == ("ok", "logits")


def ported_rule(fault):
    """The delta rule token by token, as a port has it."""

    def rule(q, k, v, g, beta, initial_state=None, **_):
        group = v.shape[2] // k.shape[2]
        q, k = (
            x.repeat(1, 1, group, 1) if fault == "pairing" else x.repeat_interleave(group, 2)
            for x in map(source.l2norm, (q, k))
        )
        q = q if fault == "unscaled" else q / q.shape[-1] ** 0.5
        state = torch.zeros(1, *k.shape[2:], v.shape[-1]) if initial_state is None else initial_state
        reads = []
        for t in range(v.shape[1]):
            key, decay = k[:, t, :, :, None], g[:, t, :, None, None].exp()
            state = state * (0 if fault == "lost" and t % 32 == 0 else 1 if fault == "late decay" else decay)
            error = v[:, t, :, None] - (state * key).sum(2, keepdim=True)
            state = (state + beta[:, t, :, None, None] * key * error) * (
                decay if fault == "late decay" else 1
            )
            reads.append((state * q[:, t, :, :, None]).sum(2))
        return torch.stack(reads, 1), state

    return source, "torch_chunk_gated_delta_rule", rule


def norm_adding(one):
    return source.Qwen3_5RMSNorm, "forward", lambda self, x: self._norm(x) * (one + self.weight)


def output_norm(one, activation):
    def forward(self, x, z):
        return torch.rms_norm(x, x.shape[-1:], one + self.weight, self.variance_epsilon) * activation(z)

    return source.Qwen3_5RMSNormGated, "forward", forward


def convolution_by_chunks(x, *arguments, convolve=source.causal_conv1d_fn, **options):
    return torch.cat([convolve(chunk, *arguments, **options) for chunk in x.split(50, -1)], -1)


FAULTS = {
    "no 1 in the norms": (norm_adding(0), "0.x_normed", 0),
    "the 1 twice": (norm_adding(2), "0.x_normed", 0),
    "the convolution's inputs lost": ((source, "causal_conv1d_fn", convolution_by_chunks), "0.conv_out", 50),
    "no softplus": ((source.F, "softplus", torch.exp), "0.log_decay", 0),
    "heads paired by remainder": (ported_rule("pairing"), "0.state", 31),
    "the state lost": (ported_rule("lost"), "0.state", 63),
    "the decay after the update": (ported_rule("late decay"), "0.state", 31),
    "unscaled queries": (ported_rule("unscaled"), "0.delta_out", 0),
    "a 1 in the output's norm": (output_norm(1, source.F.silu), "0.attn_out", 0),
    "no gate on the output": (output_norm(0, torch.ones_like), "0.attn_out", 0),
    "no gate on attention": ((torch, "sigmoid", torch.ones_like), "1.attn_out", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_ports_fault_is_blamed_on_its_tap_alone(fault, model, report, monkeypatch):
    patch, tap, position = FAULTS[fault]
    monkeypatch.setattr(*patch)
    found = report("check", model, *TOKENS, status=1)
    assert (having("differs", found), found["first_divergence"]["position"]) == ([tap], position)
    assert ("0.gate" in having("ok", found)) == (tap != "0.x_normed")
    if fault == "the state lost":
        assert found["notes"][0].endswith("delta_out, which reads it, first differs at position 32")


def test_the_same_port_without_a_fault_agrees(model, report, monkeypatch):
    for patch in (ported_rule(None), norm_adding(1), output_norm(0, source.F.silu)):
        monkeypatch.setattr(*patch)
    assert report("check", model, *TOKENS)["verdict"] == "ok"


def test_rope_on_the_whole_head_is_blamed_on_q_and_k(trace, report):
    whole = trace("whole", "--hf-overrides", '{"partial_rotary_factor": 1.0}')
    assert having("differs", report("diff", trace("sound"), whole, status=1)) == ["1.q_roped", "1.k_roped"]


def test_a_port_may_keep_the_axes_of_a_state_and_is_told_the_value_head(model, cli, report, tmp_path):
    cli("trace", model, "--tokens", ",".join(map(str, IDS[:40])), "--layer", 0, "-o", tmp_path / "ours")
    port = {name: x for name, x in load_file(tmp_path / "ours").items() if name.startswith("layers.")}
    port["layers.0.state"] = port["layers.0.state"].reshape(1, 6, 16, 32)
    port["layers.0.attn_out"][7, 5 * 32 :] *= 2
    save_file(port, tmp_path / "port")
    found = report("diff", tmp_path / "ours", tmp_path / "port", status=1)
    assert "0.state" in having("ok", found)
    assert [found["first_divergence"][key] for key in ("tap", "position", "head")] == [
        "layers.0.attn_out",
        7,
        5,
    ]


@pytest.mark.parametrize(("layer", "status"), [(1, 1), (2, 0)])
def test_one_head_may_be_further_off_only_in_linear_attention(trace, cli, tmp_path, layer, status):
    ours = trace("ours", "--taps", f"layers.{layer}.attn_out")
    port = load_file(ours)
    port[f"layers.{layer}.attn_out"][7] *= 1.5
    save_file(port, tmp_path / "port")
    cli("diff", ours, tmp_path / "port", "--precision", "bfloat16", status=status)


def test_sound_runs_in_lower_precision_are_not_blamed(model, trace, report, tmp_path):
    exact = trace("exact")
    taps = [tap["tap"] for tap in report("diff", exact, exact)["taps"]]
    theirs = tmp_path / "theirs"
    trace_transformers(model, IDS, theirs, taps=taps, hf_overrides=None, start_position=0, dtype="bfloat16")
    for other in (theirs, trace("rounded", "--round", "bfloat16"), trace("tuned", "--dtype", "auto")):
        found = report("diff", exact, other)
        assert found["verdict"] == "ok"
        assert found["taps"][-1]["relative_l2"] > 1e-5
