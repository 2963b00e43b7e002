"""A mixture of experts larger than memory opens unread, and pages in only the experts in use."""

import json
import math
import mmap
import os
from pathlib import Path

import pytest
from checkpoints import edit_json, edit_tensors, random_checkpoint

from farspan import LLM

WIDTH, INNER = 64, 2**16
SIZES = {"BF16": 2, "F8_E4M3": 1, "I8": 1, "F8_E8M0": 1}


def expert_tensors(name, count, rows, columns, dtype):
    if dtype == "BF16":
        return {name: (dtype, [count, rows, columns])}
    if dtype == "I8":
        codes, scales = [rows, columns // 2], [rows, columns // 32]
    else:
        codes, scales = [rows, columns], [math.ceil(rows / 128), math.ceil(columns / 128)]
    return {name: (dtype, [count, *codes]), f"{name}_scale_inv": ("F8_E8M0", [count, *scales])}


def write_zeros(path, tensors):
    """As a sparse file, which takes no room on disk."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * SIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.parametrize(("dtype", "bits"), [("BF16", 16), ("F8_E4M3", 8), ("I8", 4)])
def test_only_the_experts_in_use_are_read(dtype, bits, tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    count = memory // (3 * WIDTH * INNER * bits // 8) + 1
    random_checkpoint("qwen3_moe", tmp_path, num_hidden_layers=1)
    with edit_json(tmp_path / "config.json") as config:
        config |= {"num_experts": count, "num_local_experts": count, "moe_intermediate_size": INNER}
    with edit_tensors(tmp_path) as small:
        tensors = {name: ("BF16", list(one.shape)) for name, one in small.items() if ".mlp." not in name}
    mlp = "model.layers.0.mlp"
    tensors[f"{mlp}.gate.weight"] = ("BF16", [count, WIDTH])
    tensors |= expert_tensors(f"{mlp}.experts.gate_up_proj", count, 2 * INNER, WIDTH, dtype)
    tensors |= expert_tensors(f"{mlp}.experts.down_proj", count, WIDTH, INNER, dtype)
    path = tmp_path / "model.safetensors"
    write_zeros(path, tensors)

    try:
        before = resident_bytes()
        with LLM(tmp_path, threads=2) as llm:
            assert not llm.logits([1, 2]).any()
            assert resident_bytes() - before < 256 << 20
    finally:
        path.unlink()
