"""The names that vLLM's scripts import from its module of this name."""

from farspan import TextPrompt, TokensPrompt

__all__ = ["TextPrompt", "TokensPrompt"]
