"""A program that hides every GPU and asks for one, and the check of what it prints."""

import json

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
