"""The text layer: from conversations to token ids, and from generated tokens to text."""

from farspan._text.detokenizer import Detokenizer
from farspan._text.stops import StopStrings

__all__ = ["Detokenizer", "StopStrings"]
