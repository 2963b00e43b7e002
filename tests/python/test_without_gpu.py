"""Where no GPU can be used, any build says why, and runs on the CPU. test_packaging.py has a CUDA build."""

import json
import os
import subprocess
import sys
from pathlib import Path

import farspan

PROGRAM = """
import json, os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import farspan

try:
    farspan.LLM(sys.argv[1], device="cuda")
except ValueError as error:
    refusal = str(error)
llm = farspan.LLM(sys.argv[1])
print(json.dumps([refusal, llm.info()["device"], llm.logits([5, 17, 99]).tolist()]))
"""
NO_BACK_END = "this build has no CUDA back end; install with CMAKE_ARGS=-DFARSPAN_CUDA=ON"
NO_GPU = ("no NVIDIA driver was found", "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES")


def assert_refuses_and_runs(output, reasons, model):
    refusal, device, logits = json.loads(output)
    assert refusal.startswith(tuple(f"device is 'cuda', but {reason}" for reason in reasons))
    assert device == "cpu"
    assert logits == farspan.LLM(model).logits([5, 17, 99]).tolist()


def test_this_build(tiny_model):
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, tiny_model], env=environment)
    has_cuda = os.environ.get("FARSPAN_TEST_DEVICE") == "cuda"
    assert_refuses_and_runs(output, NO_GPU if has_cuda else [NO_BACK_END], tiny_model)
