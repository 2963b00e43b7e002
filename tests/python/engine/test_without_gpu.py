"""Where no GPU can be used, any build says why, and runs on the CPU. test_packaging.py has a CUDA build."""

import os
import subprocess
import sys
from pathlib import Path

from without_gpu import NO_BACK_END, NO_GPU, PROGRAM, assert_refuses_and_runs

import farspan


def test_this_build(tiny_model):
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, tiny_model], env=environment)
    has_cuda = os.environ.get("FARSPAN_TEST_DEVICE") == "cuda"
    assert_refuses_and_runs(output, NO_GPU if has_cuda else [NO_BACK_END], tiny_model)
