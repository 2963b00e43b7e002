"""The names that vLLM's scripts import from its module of this name."""

from farspan import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
