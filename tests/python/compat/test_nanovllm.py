"""Scripts for nano-vllm: its calls, and hooks that see and change what they do under transformers."""

import dataclasses
import os
import subprocess
import sys
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import logits_of, random_checkpoint, random_tokens
from text_models import END, scripted_model
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import farspan
from examples import nanovllm_needle
from farspan.compat.nanovllm import LLM, SamplingParams
from farspan.compat.nanovllm.utils.context import get_context

IDS = random_tokens(45)
CHUNKED = {"max_num_batched_tokens": 16, "kvcache_block_size": 16}
KINDS = ("layer", "self_attn", "attn")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def greedy(max_tokens):
    return SamplingParams(0, max_tokens)


def generate(llm, ids=IDS, max_tokens=3):
    return llm.generate([ids], greedy(max_tokens), use_tqdm=False)[0]


def module_of(layers, index, kind):
    layer = layers[index]
    return {"layer": layer, "self_attn": layer.self_attn, "attn": layer.self_attn.attn}[kind]


def layers_of(llm):
    return llm.model_runner.model.model.layers


class Attn(torch.nn.Module):
    def forward(self, q, k, v):
        heads_first = [tensor.transpose(0, 1)[None] for tensor in (q, k, v)]
        return sdpa_attention_forward(self.owner(), *heads_first, None)[0][0]


def through_attn(module, q, k, v, mask, **options):
    return module.attn(*(tensor[0].transpose(0, 1) for tensor in (q, k, v)))[None], None


AttentionInterface.register("through_attn", through_attn)


class SelfAttn(torch.nn.Module):
    def __init__(self, inner, rotary):
        super().__init__()
        self.inner, self.rotary = inner, rotary
        self.attn = inner.attn = Attn()
        self.attn.owner = weakref.ref(inner)

    def forward(self, positions, hidden_states):
        return self.inner(hidden_states[None], self.rotary(hidden_states, positions[None]), None)[0][0]


class Layer(torch.nn.Module):
    def __init__(self, inner, rotary):
        super().__init__()
        self.inner, self.self_attn = inner, SelfAttn(inner.self_attn, rotary)

    def forward(self, positions, hidden_states, residual):
        x = hidden_states if residual is None else hidden_states + residual
        x = x + self.self_attn(positions, self.inner.input_layernorm(x))
        return self.inner.mlp(self.inner.post_attention_layernorm(x)), x


class Oracle:
    """transformers' modules, called with nano-vllm's arguments. PyTorch itself runs the hooks."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="through_attn")
        self.layers = [Layer(layer, self.model.model.rotary_emb) for layer in self.model.model.layers]

    @torch.no_grad()
    def logits(self, ids):
        parts = self.model.model.embed_tokens(torch.tensor(ids)), None
        for layer in self.layers:
            parts = layer(torch.arange(len(ids)), *parts)
        return self.model.lm_head(self.model.model.norm(parts[0] + parts[1])).numpy()


@pytest.fixture
def llm(tiny_model):
    with LLM(tiny_model, dtype="float32", **CHUNKED) as llm:
        yield llm


def record(layers, places):
    """By place and argument, the tensors of each call."""
    seen = defaultdict(list)

    def keep(place, values):
        for number, value in enumerate(values if isinstance(values, tuple) else [values]):
            seen[(*place, number)].append(None if value is None else value.clone())

    for place in places:
        module = module_of(layers, *place)
        module.register_forward_pre_hook(lambda _, args, place=place: keep((*place, "before"), args))
        module.register_forward_hook(lambda _, args, out, place=place: keep((*place, "args"), args))
        module.register_forward_hook(lambda _, args, out, place=place: keep((*place, "output"), out))
    return seen


def assert_same_records(seen, expected):
    assert list(seen) == list(expected)  # in the order of the first calls
    for key, [whole] in expected.items():
        if whole is None:
            assert set(seen[key]) == {None}
        else:
            torch.testing.assert_close(torch.cat(seen[key]), whole, atol=1e-4, rtol=1e-4)


EVERYWHERE = [(index, kind) for index in (0, 1) for kind in KINDS]


def test_the_oracle_is_transformers(tiny_model):
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([IDS])).logits[0]
    np.testing.assert_allclose(Oracle(tiny_model).logits(IDS), expected, atol=1e-5)


@pytest.mark.parametrize("places", [EVERYWHERE, *([(1, kind)] for kind in KINDS)], ids=["all", *KINDS])
def test_hooks_see_transformers_tensors_in_chunks_and_decoding(llm, tiny_model, places):
    oracle = Oracle(tiny_model)
    seen, expected = record(layers_of(llm), places), record(oracle.layers, places)
    oracle.logits(IDS + generate(llm)["token_ids"][:-1])
    assert all(len(calls) >= 5 for calls in seen.values())
    assert_same_records(seen, expected)


def zero_a_key_head(module, args):
    args[1][:, 1] = 0


def halve_in_place(module, args, output):
    (output[0] if isinstance(output, tuple) else output).mul_(0.5)


def keys_by_name(module, args, kwargs):
    return args[:1], {"v": args[1], "k": args[2]}


PATCHES = {
    "q, k and v": ("attn", "pre", lambda _, args: (args[0] * 2, args[2], args[1].flip(1))),
    "k in place": ("attn", "pre", zero_a_key_head),
    "by name": ("attn", "pre with kwargs", keys_by_name),
    "attn's output": ("attn", "post", lambda _, args, out: out.flip(1) + args[0]),
    "attn's output, flat": ("attn", "post", lambda _, args, out: -out.flatten(1)),
    "attn's output in place": ("attn", "post", halve_in_place),
    "self_attn's input": ("self_attn", "pre", lambda _, args: (args[0], args[1].flip(1))),
    "self_attn's output": ("self_attn", "post with kwargs", lambda _, args, kwargs, out: out * 0),
    "self_attn's output in place": ("self_attn", "post", halve_in_place),
    "the layer's input": ("layer", "pre", lambda _, args: (args[0], args[1] * 2, args[1].flip(1))),
    "no residual": ("layer", "pre", lambda _, args: (args[0], args[1] + 1, None)),
    "the layer's output": ("layer", "post", lambda _, args, out: (out[0], out[1].flip(1))),
    "the layer's output in place": ("layer", "post", halve_in_place),
}


def register(module, when, hook):
    add = module.register_forward_pre_hook if when.startswith("pre") else module.register_forward_hook
    return add(hook, with_kwargs=when.endswith("kwargs"), prepend=True)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_does_what_it_does_in_pytorch(llm, tiny_model, patch, index):
    kind, when, hook = PATCHES[patch]
    oracle, plain = Oracle(tiny_model), llm.logits(IDS)
    seen, expected = record(layers_of(llm), EVERYWHERE), record(oracle.layers, EVERYWHERE)
    for layers in (layers_of(llm), oracle.layers):
        register(module_of(layers, index, kind), when, hook)
    logits = llm.logits(IDS)
    np.testing.assert_allclose(logits, oracle.logits(IDS), atol=1e-4)
    assert np.abs(logits - plain).max() > 0.05
    assert_same_records(seen, expected)


@pytest.mark.parametrize("dtype", ["float16", torch.bfloat16, "float32"])
def test_looking_changes_no_bit(tiny_model, dtype):
    with LLM(tiny_model, dtype=dtype, **CHUNKED) as llm:
        plain = llm.logits(IDS)
        seen = record(layers_of(llm), EVERYWHERE)
        for place in EVERYWHERE:
            module_of(layers_of(llm), *place).register_forward_hook(lambda _, args, out: out)
        layers_of(llm)[0].self_attn.attn.register_forward_pre_hook(
            lambda _, args: tuple(tensor.double() for tensor in args)
        )
        np.testing.assert_array_equal(llm.logits(IDS), plain)
    q, k, v = (seen[1, "attn", "before", number][0] for number in range(3))
    assert q.dtype == k.dtype == v.dtype == getattr(torch, str(dtype).removeprefix("torch."))
    assert (q.shape, k.shape, v.shape) == ((16, 4, 32), (16, 2, 32), (16, 2, 32))


def test_looking_at_values_beyond_float16_changes_no_bit(tiny_model):
    with LLM(tiny_model, dtype="float16") as llm, llm.hook("layers.0.final_out", lambda _, x, at: x * 1e6):
        plain = llm.logits(IDS)
        seen = record(layers_of(llm), EVERYWHERE)
        np.testing.assert_array_equal(llm.logits(IDS), plain)
    assert np.isfinite(plain).all()
    assert seen[1, "layer", "before", 2][0].isinf().any()


def test_the_default_dtype_is_the_checkpoints(tmp_path):
    with LLM(random_checkpoint("llama", tmp_path, dtype="bfloat16")) as llm:
        seen = record(layers_of(llm), [(0, "attn")])
        generate(llm)
    assert seen[0, "attn", "output", 0][0].dtype == torch.bfloat16


def test_only_changed_values_are_patched(tiny_model):
    def zero_head(name, v, positions):
        v[:, 1] = 0
        return v

    def steer_from_30(module, args, output):
        output[0][args[0] >= 30] += 1

    with LLM(tiny_model, dtype="bfloat16", **CHUNKED) as llm:
        plain = llm.logits(IDS)
        with llm.hook("layers.0.k_roped", zero_head):
            expected = llm.logits(IDS)
        with layers_of(llm)[0].self_attn.attn.register_forward_pre_hook(zero_a_key_head):
            np.testing.assert_array_equal(llm.logits(IDS), expected)
        layers_of(llm)[0].register_forward_hook(steer_from_30)
        assert (llm.logits(IDS) != plain).any(axis=1).tolist() == [False] * 30 + [True] * 15


def test_the_prefix_cache_works_whenever_there_is_no_hook(llm):
    layer, calls = layers_of(llm)[1], []
    generate(llm)
    assert generate(llm)["cached_tokens"] == 32
    first = layer.register_forward_hook(lambda *_: calls.append("layer"))
    second = layer.self_attn.attn.register_forward_pre_hook(lambda *_: calls.append("attn"))
    first.remove()
    assert generate(llm)["cached_tokens"] == 0
    second.remove()
    second.remove()
    assert generate(llm)["cached_tokens"] == 32
    assert set(calls) == {"attn"}

    layer.register_forward_hook(lambda *_: None)
    layer._forward_hooks.clear()
    generate(llm)
    assert generate(llm)["cached_tokens"] == 32


def test_a_hook_may_remove_itself_and_add_another(llm):
    layers, rows = layers_of(llm), []

    def once(module, args):
        rows.append(len(args[0]))
        layers[1].register_forward_hook(lambda _, args, out: rows.append(-len(out[0])))
        handle.remove()

    handle = layers[1].self_attn.attn.register_forward_pre_hook(once)
    llm.logits(IDS)
    assert rows == [16, -16, -13]


@pytest.mark.parametrize(
    ("kind", "when", "hook", "message"),
    [
        ("attn", "pre", lambda _, args: args[0], r"attn takes \(q, k, v\), but its hooks left 1"),
        ("attn", "pre", lambda _, args: (args[0], args[1][:1], args[2]), r"k must be of shape \(16, 2, 32\)"),
        ("attn", "pre with kwargs", lambda _, args, kwargs: args, r"must be \(args, kwargs\)"),
        ("attn", "post", lambda _, args, out: out.long(), "floating-point tensor, got torch.int64"),
        ("self_attn", "pre", lambda _, args: (args[0] + 1, args[1]), "self_attn changed positions"),
        ("self_attn", "post", lambda _, args, out: (args[0].add_(1), out)[1], "changed positions"),
        ("self_attn", "post", lambda _, args, out: (out,), "the output must be a floating-point tensor"),
        ("layer", "post", lambda _, args, out: out[0], r"layers.1: the output must be \(hidden_states, res"),
        ("layer", "pre", lambda *_: int("my own fault"), "my own fault"),
    ],
)
def test_what_cannot_be_honoured_raises_and_leaves_the_engine_usable(llm, kind, when, hook, message):
    plain = llm.logits(IDS)
    record(layers_of(llm), EVERYWHERE)
    with register(module_of(layers_of(llm), 1, kind), when, hook), pytest.raises(ValueError, match=message):
        generate(llm)
    np.testing.assert_array_equal(llm.logits(IDS), plain)


def test_the_tree_of_modules(llm):
    model, layers = llm.model_runner.model, layers_of(llm)
    attn = layers[-1].self_attn.attn
    assert dict(model.named_modules())["model.layers.1.self_attn.attn"] is attn
    assert (len(layers), len(layers[1:])) == (2, 1)
    assert (attn.num_heads, attn.num_kv_heads, attn.head_dim, attn.scale) == (4, 2, 32, 32**-0.5)
    attn.layer_id = 1
    for attempt in (
        lambda: setattr(attn, "forward", print),
        lambda: setattr(attn, "scale", 1.0),
        lambda: setattr(layers[0], "self_attn", torch.nn.Identity()),
        lambda: setattr(layers[0], "mlp", torch.nn.Identity()),
        lambda: layers[0].self_attn.add_module("rotary_emb", torch.nn.Identity()),
        lambda: model.load_state_dict({"lm_head.weight": torch.ones(1)}, strict=False),
        lambda: layers.extend([torch.nn.Identity()]),
        lambda: layers.pop(0),
        lambda: layers.append(torch.nn.Identity()),
        lambda: attn(1, 2, 3),
        lambda: attn.register_forward_hook(print, always_call=True),
        lambda: model.model.register_forward_hook(print),
    ):
        with pytest.raises(NotImplementedError):
            attempt()
    with pytest.raises(AttributeError, match=r"model.layers.0 has no mlp.*llm.hook"):
        _ = layers[0].mlp


def test_deepseek_takes_the_hooks_that_fit_it(tmp_path):
    folder = random_checkpoint("deepseek_v3", tmp_path / "v3")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder)
        expected = model(torch.tensor([IDS]), output_hidden_states=True).hidden_states[2][0]
    with LLM(folder, dtype="float32", **CHUNKED) as llm:
        with pytest.raises(NotImplementedError, match="deepseek_v3 has no keys and values for each head"):
            layers_of(llm)[1].self_attn.attn.register_forward_pre_hook(print)
        streams = []
        layers_of(llm)[1].register_forward_hook(lambda _, args, out: streams.append(sum(out)))
        llm.logits(IDS)
    torch.testing.assert_close(torch.cat(streams), expected, atol=1e-4, rtol=1e-4)

    with LLM(random_checkpoint("deepseek_v4", tmp_path / "v4"), max_model_len=64) as llm:
        with pytest.raises(NotImplementedError, match="deepseek_v4 has no single residual stream"):
            layers_of(llm)[0].register_forward_hook(print)
        assert len(generate(llm)["token_ids"]) == 3


def test_a_hook_can_tell_prefill_from_decoding(llm):
    steps = []

    def note(module, args):
        context = get_context()
        steps.append((context.is_prefill, context.cu_seqlens_q.tolist(), context.context_lens.tolist()))

    layers_of(llm)[1].self_attn.attn.register_forward_pre_hook(note)
    generate(llm, IDS[:17], 2)
    llm.generate([IDS[:3], IDS[:5]], greedy(2), use_tqdm=False)
    assert steps == [
        (True, [0, 16], [16]),
        (True, [0, 1], [17]),
        (False, [0, 1], [18]),
        (True, [0, 3, 8], [3, 5]),
        (False, [0, 1, 2], [4, 6]),
    ]
    assert get_context().cu_seqlens_q is None


def test_a_prompt_may_fill_the_models_length_and_still_generate(tmp_path):
    folder = random_checkpoint("qwen3", tmp_path, max_position_embeddings=len(IDS))
    with LLM(folder, max_model_len=32768, dtype="float32") as llm:
        assert llm.model_runner.config.max_model_len == len(IDS)
        tokens = generate(llm, IDS, 60)["token_ids"]
        with pytest.raises(ValueError, match="max_model_len is 45"):
            generate(llm, [*IDS, 1])
    assert tokens == Oracle(folder).logits(IDS + tokens[:-1])[-60:].argmax(axis=1).tolist()


def test_keywords(tiny_model, caplog):
    options = {"dtype": "float32", "hf_overrides": {"rope_scaling": YARN}}
    with LLM(tiny_model, max_model_len=10**6, kvcache_block_size=768, swap_space=4, **options) as llm:
        config = llm.model_runner.config
        assert (config.max_model_len, config.kvcache_block_size, config.max_num_seqs) == (16384, 768, 512)
        np.testing.assert_array_equal(llm.logits(IDS), logits_of(tiny_model, IDS, **options))
    assert caplog.messages == ["farspan: these are ignored: swap_space"]
    with pytest.raises(ValueError, match="max_model_len must be an integer"):
        LLM(tiny_model, max_model_len="long")


@pytest.mark.parametrize(
    "keyword",
    [
        {"rope_scaling": YARN},
        {"tokenizer_mode": "mistral"},
        {"sparse_policy": "quest"},
        {"eos": 5},
        {"hf_overides": {}},
    ],
    ids=str,
)
def test_a_keyword_that_may_change_the_answer_is_refused(tiny_model, keyword):
    with pytest.raises(ValueError, match=f"keyword {next(iter(keyword))} is not supported"):
        LLM(tiny_model, **keyword)


def test_the_llms_seed_is_used_and_keywords_without_effect_are_accepted(tiny_model):
    def samples(**keywords):
        with LLM(tiny_model, **keywords) as llm:
            return [out["token_ids"] for out in llm.generate([IDS] * 2, SamplingParams(1, 8), use_tqdm=False)]

    idle = {"num_kvcache_blocks": 9, "trust_remote_code": True, "rope_scaling": None, "tokenizer": tiny_model}
    first = samples(seed=1)
    assert first == samples(seed=1, eos=-1, **idle) != samples(seed=2)
    assert first[0] != first[1]


def test_the_default_length_is_reported_but_refuses_no_prompt(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    folder = random_checkpoint("llama", tmp_path, rope_parameters=rope, num_hidden_layers=1)
    with LLM(folder, hf_overrides={"rope_scaling": YARN}) as llm:
        assert generate(llm, random_tokens(4100), 1)["prompt_tokens"] == 4100
        config = llm.model_runner.config
    assert config.max_model_len == 4096
    assert config.hf_config.num_hidden_layers == 1
    assert config.hf_config.rope_parameters == {**YARN, "rope_theta": 5e5}


def test_sampling_params_have_nanovllms_order():
    params = dataclasses.replace(SamplingParams(0.6, 256, True), top_k=5)
    assert (params.temperature, params.max_tokens, params.ignore_eos, params.top_k) == (0.6, 256, True, 5)
    assert (SamplingParams().temperature, SamplingParams().max_tokens) == (1.0, 64)


def test_text_and_tokenizer(tmp_path):
    folder = scripted_model(tmp_path, [*b"hi", END])
    theirs = AutoTokenizer.from_pretrained(folder)
    with LLM(folder) as llm:
        outputs = llm.generate(["?", [63]], [SamplingParams(), SamplingParams(stop="i")], use_tqdm=False)
        assert [output["text"] for output in outputs] == ["hi<|end|>", "h"]
        assert outputs[0]["token_ids"] == [*b"hi", END]
        assert llm.model_runner.config.eos == END
    ours = llm.tokenizer
    assert ours("abc").input_ids == ours.encode("abc") == theirs.encode("abc")
    assert ours.encode("abc", return_tensors="pt").tolist() == [theirs.encode("abc")]
    assert ours.convert_tokens_to_ids(ours.tokenize("abc")) == theirs.encode("abc")
    assert ours.decode([97, END], clean_up_tokenization_spaces=False) == "a<|end|>"


def test_a_script_may_step_the_engine_itself(tiny_model):
    llm = LLM(tiny_model, enable_prefix_caching=False)
    assert llm.is_finished()
    llm.add_request(IDS, greedy(3))
    llm.add_request(IDS[:7], greedy(2))
    steps = []
    while not llm.is_finished():
        steps.append(llm.step())
    first, second = generate(llm)["token_ids"], generate(llm, IDS[:7], 2)["token_ids"]
    assert steps == [([], 52), ([(1, second)], -2), ([(0, first)], -1)]
    assert llm.step() == ([], 0)

    handle = layers_of(llm)[0].register_forward_hook(print)
    llm.exit()
    handle.remove()
    with pytest.raises(ValueError, match="closed"):
        generate(llm)


def test_dropping_the_llm_frees_it_without_the_collector(tiny_model):
    dropped = weakref.ref(LLM(tiny_model))
    assert dropped() is None


def test_without_pytorch_only_this_import_fails():
    program = "import sys; sys.modules['torch'] = None; import farspan.compat; import farspan.compat.nanovllm"
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: farspan.compat.nanovllm needs PyTorch")


@pytest.mark.slow
def test_the_example_finds_the_needle(real_model, capsys):
    assert nanovllm_needle.main([str(real_model), "--length", "320"]) == 0
    _, *rows, verdict = capsys.readouterr().out.splitlines()
    assert verdict.startswith("found 7492")
    assert [row.split()[1] for row in rows] == ["q", "k", "v", "output"] * 2
    [tokens] = {int(row.split()[2]) for row in rows}
    assert 192 - 16 <= tokens < 192 + 32


def test_the_example_stretches_a_short_model_and_reports_a_miss(tmp_path, capsys):
    folder = str(scripted_model(tmp_path, [*b"no", END]))
    assert nanovllm_needle.yarn_for(folder, 16384) == {"rope_scaling": YARN}
    assert nanovllm_needle.main([folder, "--length", "4300"]) == 1
    assert capsys.readouterr().out.endswith("missed 7492: 'no<|end|>'\n")


def test_the_examples_statistics():
    values = torch.randn(50, 3, 8, generator=torch.Generator().manual_seed(0)).half() * 300 - 7
    statistics = nanovllm_needle.Statistics()
    for chunk in values.split(16):
        statistics.add(chunk)
    exact = values.double()
    expected = [50, exact.mean(), exact.std(correction=0), exact.abs().max()]
    np.testing.assert_allclose(list(map(float, str(statistics).split())), expected, atol=1e-3)
