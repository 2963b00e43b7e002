"""nano-vllm's interface: a script for it runs once `nanovllm` is `farspan.compat.nanovllm` in its imports."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(f"farspan.compat.nanovllm needs PyTorch: pip install torch ({error})") from error

from farspan.compat.nanovllm.llm import LLM
from farspan.compat.nanovllm.sampling_params import SamplingParams
from farspan.compat.nanovllm.utils.context import get_context

__all__ = ["LLM", "SamplingParams", "get_context"]
