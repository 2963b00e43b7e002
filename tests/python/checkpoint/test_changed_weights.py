"""Weights that change on the disk. tests/checkpoint has more cases."""

import shutil
import signal
import subprocess
import sys

import pytest

from farspan import LLM, SamplingParams

PROMPT = list(range(200))
GREEDY = SamplingParams(temperature=0, max_tokens=1)

CUT_WITHIN_A_STEP = """
import faulthandler, mmap, os, sys
from farspan import LLM

llm = LLM(sys.argv[1], dtype="float32")
faulthandler.enable()
weights = os.path.join(sys.argv[1], "model.safetensors")
with open(weights, "rb") as file:
    unguarded = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
llm.hook("layers.0.x_input", lambda *tap: os.truncate(weights, 0))
try:
    llm.logits([1, 2, 3])
except OSError as error:
    print(error, flush=True)
unguarded[-1]
"""


def change_a_weight(file):
    with file.open("r+b") as opened:
        opened.seek(-200, 2)
        opened.write(b"\x10\x3f\x10\x3f")


def test_a_copy_over_a_snapshots_file_is_a_miss(tiny_model, tmp_path):
    def cached_tokens():
        with LLM(snapshot, kv_dir=tmp_path) as llm:
            return llm.generate([PROMPT], GREEDY, use_tqdm=False)[0]["cached_tokens"]

    snapshot = shutil.copytree(tiny_model, tmp_path / "snapshots" / "commit")
    weights, blob = snapshot / "model.safetensors", tmp_path / "blobs" / ("a" * 64)
    blob.parent.mkdir()
    weights.rename(blob)
    weights.symlink_to(blob)
    change_a_weight(other := shutil.copy(blob, tmp_path / "other.safetensors"))
    assert [cached_tokens(), cached_tokens()] == [0, 128]
    shutil.copy(other, weights)
    assert [cached_tokens(), cached_tokens()] == [0, 128]


def test_faulthandler_gets_only_the_faults_that_are_not_of_weights(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    command = [sys.executable, "-c", CUT_WITHIN_A_STEP, folder]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False, timeout=60)
    assert f"{folder / 'model.safetensors'}: the file was changed" in ended.stdout
    assert ended.stderr.count("Fatal Python error: Bus error") == 1
    assert ended.returncode == -signal.SIGBUS


@pytest.mark.slow
def test_ranks_with_other_weights_are_refused(tiny_model, tmp_path, monkeypatch):
    """Each rank finds a copy of its own at the same path, as on several hosts."""
    for rank in "01":
        shutil.copytree(tiny_model, tmp_path / rank)
    script = f'shift; exec mpirun -n 1 -wdir {tmp_path}/0 "$@" : -n 1 -wdir {tmp_path}/1 "$@"'
    monkeypatch.chdir(tmp_path / "0")
    LLM("/proc/self/cwd", tensor_parallel_size=2, launcher=["sh", "-c", script]).close()
    change_a_weight(tmp_path / "1" / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors differs between rank 0 and rank 1"):
        LLM("/proc/self/cwd", tensor_parallel_size=2, launcher=["sh", "-c", script])
