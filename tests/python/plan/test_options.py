"""The engine's options: their table, and how the users of other engines spell them."""

import ast
import inspect
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from farspan import LLM
from farspan._options import OPTIONS, EngineKeywords, engine_options

NAMES = ["revision", "tokenizer", "chat_template", "seed"]  # the keywords that are not the engine's
SPELLINGS = [
    ("dtype", "float16", ["half", "fp16", "F16", torch.float16, np.float16, np.dtype("float16")]),
    ("dtype", "bfloat16", ["bf16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16]),
    ("dtype", "float32", ["float", "fp32", torch.float, np.float32]),
    ("device", "cpu", ["CPU", torch.device("cpu")]),
    ("kv_cache_dtype", "fp8", ["fp8_e4m3", "FP8", torch.float8_e4m3fn]),
    ("kv_cache_dtype", "float16", ["f16", "bfloat16"]),
    ("kv_cache_dtype", "int8", ["q8_0"]),
    ("quantization", None, ["none", "None", "", False]),
    ("speculative", None, ["none", "off"]),
    ("max_model_len", None, [-1, "auto", np.int64(-1)]),
    ("threads", None, [-1]),
    ("kv_memory", None, ["auto"]),
    ("kv_memory", 2**29, ["512Mi", ".5G", "0.5 GiB"]),
]


@pytest.mark.parametrize(("name", "meaning", "spellings"), SPELLINGS)
def test_spellings(name, meaning, spellings):
    assert {getattr(engine_options(**{name: spelling}), name) for spelling in spellings} == {meaning}


def test_none_is_the_default():
    given, default = engine_options(**dict.fromkeys(OPTIONS)), engine_options()
    assert all(getattr(given, name) == getattr(default, name) for name in OPTIONS)


def test_a_float32_cache_goes_with_float32_alone():
    assert engine_options(dtype="float", kv_cache_dtype="f32").kv_cache_dtype == "auto"
    with pytest.raises(ValueError, match="needs dtype 'float32'"):
        engine_options(kv_cache_dtype="f32")


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("dtype", torch.float64, "torch.float64"),
        ("kv_cache_dtype", "fp8_e5m2", "fp8_e5m2"),
        ("device", "cuda:1", "cuda:1"),
        ("quantization", True, "True"),
        ("max_model_len", -2, "-2"),
    ],
)
def test_what_means_something_else_is_refused(name, value, shown):
    with pytest.raises(ValueError, match=f"{name} must be .*{shown}"):
        engine_options(**{name: value})


def test_the_signature_and_the_types_name_every_option():
    parameters = inspect.signature(LLM).parameters
    assert list(parameters) == ["model", *NAMES, *OPTIONS]
    assert list(EngineKeywords.__annotations__) == list(OPTIONS)
    assert (parameters["max_num_seqs"].default, parameters["max_num_seqs"].annotation) == (64, int)
    assert (parameters["dtype"].default, parameters["launcher"].default) == ("auto", None)


@pytest.mark.parametrize("value", [1, None])
def test_an_unknown_keyword_is_a_type_error(value):
    with pytest.raises(TypeError, match="unexpected keyword argument 'overrun_tokens'"):
        LLM("no model is opened", overrun_tokens=value)


def test_the_docs_give_every_option_with_its_default():
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    rows = page.partition("| Keyword | Default | Meaning |\n")[2].partition("\n\n")[0].splitlines()[1:]
    documented = {}
    for row in rows:
        keywords, cell = row.split("|")[1:3]
        names = re.findall(r"`(\w+)`", keywords)
        defaults = ast.literal_eval(f"[{cell.replace('`', '')}]")
        documented |= zip(names, defaults * len(names) if len(defaults) == 1 else defaults, strict=True)
    assert documented == dict.fromkeys(NAMES) | {name: option.default for name, option in OPTIONS.items()}
