"""The names that vLLM's scripts import from its module of this name."""

from farspan import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
