import gc
import os
import signal
from pathlib import Path

import pytest

from farspan.cli import main

REAL_MODEL = os.environ.get("FARSPAN_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"

# PyTorch's threads spin while they wait for each other. On a busy machine, a tiny model then takes seconds.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave many objects that never die, and each full garbage collection would visit all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and Python and its children leave it so.

    With a handler, the signal raises KeyboardInterrupt here, and children start with the default action.
    """
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, checks its status and returns what it wrote."""

    def cli(*arguments, status=0):
        actual = main(list(map(str, arguments)))
        shown = capsys.readouterr()
        assert actual == status, shown.err or shown.out
        return shown

    return cli


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Qwen3: 320 ids, 4096 positions, no tokenizer and no end-of-text id."""
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    return random_checkpoint("qwen3", tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def real_model():
    """The folder of a trained model, downloaded if need be. FARSPAN_TEST_MODEL names another."""
    if Path(REAL_MODEL).is_dir():
        return Path(REAL_MODEL)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code < 500:
            raise  # the hub answered, and refused
        pytest.skip(f"{REAL_MODEL} is not downloaded and the hub cannot be reached")
