"""The engine on machines that hwloc makes up. Each needs a process, which reads its topology once."""

import json
import os
import subprocess
import sys

import pytest
from gguf_files import WIDE, random_gguf

from farspan import _core

pytestmark = pytest.mark.slow

PROGRAM = """
import hashlib, json, os, sys
os.sched_setaffinity(0, {0, 1})
import farspan

found = []
for model in sys.argv[1:]:
    with farspan.LLM(model) as llm:
        digest = hashlib.sha256(llm.logits(list(range(1, 40))).tobytes()).hexdigest()
        masks = [sorted(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")]
        found.append({"threads": llm.info()["threads"], "digest": digest, "is_bound": [1] in masks})
print(json.dumps(found))
"""


def run_on(machine, models):
    environment = os.environ | {"HWLOC_SYNTHETIC": machine}
    command = [sys.executable, "-c", PROGRAM, *map(str, models)]
    return json.loads(subprocess.check_output(command, env=environment, timeout=300))


@pytest.mark.skipif(_core.system_info()["threads"] < 2, reason="needs the time of two cores")
@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs processors 0 and 1")
def test_threads_follow_the_cores_and_nodes_and_change_no_bit(tiny_model, tmp_path):
    models = [tiny_model, random_gguf("qwen3_moe", tmp_path / "experts.gguf", "Q4_K", **WIDE["qwen3_moe"])]
    one_core = run_on("core:1 pu:2", models)
    two_nodes = run_on("package:2 numa:1 core:1 pu:1", models)
    for alone, spread in zip(one_core, two_nodes, strict=True):
        assert (alone["threads"], alone["is_bound"]) == (1, False)
        assert (spread["threads"], spread["is_bound"]) == (2, True)
        assert spread["digest"] == alone["digest"]
