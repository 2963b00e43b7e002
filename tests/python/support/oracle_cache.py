"""Keeps slow results of the oracle between runs. Nothing that Farspan computes may go in here."""

import inspect
from importlib.metadata import version

import torch

from bench.checkpoints import identity_of, made_once

_LIBRARIES = ("torch", "transformers", "numpy", "gguf")


def kept(name, write, *, model, inputs, code):
    """The file or folder that `write` makes at the path that it is given, or made in an earlier run.

    It is made again when the checkpoint, the `inputs`, the source of `write` or of the functions and modules
    in `code`, a library's version or PyTorch's instruction set has changed.
    """
    sources = [inspect.getsource(part) for part in (write, *code)]
    platform = [*map(version, _LIBRARIES), torch.backends.cpu.get_cpu_capability()]
    return made_once(name, (identity_of(model), inputs, sources, platform), write)
