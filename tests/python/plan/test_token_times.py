"""The measurement behind `plan --file`. No test here judges a speed."""

import json

import pytest
from test_plan import LLAMA, V4

from farspan import _core
from farspan._options import engine_options

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"dtype": "float32"}),
        (LLAMA, {"quantization": "int8", "kv_cache_dtype": "int8"}),
        (LLAMA | {"quantization_config": AWQ}, {}),
        (V4, {"kv_cache_dtype": "fp8"}),
    ],
    ids=["float32", "int8", "blocks", "experts, windows and an indexer"],
)
def test_each_format_is_timed_from_the_config_alone(tmp_path, config, options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    times = _core.token_times(tmp_path, engine_options(threads=1, **options))
    assert times.keys() == {"prefill", "prefill_per_key", "decode", "decode_per_key"}
    assert all(0 < seconds < float("inf") for seconds in times.values())


def test_ranks_get_no_estimate(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert _core.token_times(tmp_path, engine_options(tensor_parallel_size=2)) is None
