"""A long-context inference engine for large language models."""

import importlib
from types import ModuleType

from farspan import _core, needle
from farspan._documents.document import Document
from farspan._documents.files import read_documents
from farspan._documents.stored import StoredDocument, stored_document
from farspan._generation import CacheError, ConstraintError, NonFiniteError, Piece, RequestError, Stream
from farspan._inspect.hooks import HookHandle
from farspan._llm import LLM
from farspan._outputs import CompletionOutput, Logprob, Output, RequestOutput
from farspan._progress import Speeds
from farspan._prompts import TextPrompt, TokensPrompt
from farspan._sampling import SamplingParams
from farspan._text.constraints.structured import StructuredOutputsParams
from farspan._text.tokenizer import Tokenizer

__all__ = [
    "LLM",
    "CacheError",
    "CompletionOutput",
    "ConstraintError",
    "Document",
    "HookHandle",
    "Logprob",
    "NonFiniteError",
    "Output",
    "Piece",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Speeds",
    "StoredDocument",
    "Stream",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "needle",
    "read_documents",
    "stored_document",
]
__version__: str = _core.version


def __getattr__(name: str) -> ModuleType:
    """`ops` is imported on first use, so that the engine starts without NumPy."""
    if name == "ops":
        return importlib.import_module("farspan.ops")
    raise AttributeError(f"module 'farspan' has no attribute {name!r}")
