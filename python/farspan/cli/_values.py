"""Types of the values that flags take."""

import argparse
import json
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_COUNT = re.compile(r"([1-9]\d{0,11})([KM]?)")
_UNITS = {"": 1, "K": 2**10, "M": 2**20}


def count(text: str) -> int:
    match = _COUNT.fullmatch(text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a count of 1 or more, such as 8000 or 32K, got {text!r}")
    return int(match[1]) * _UNITS[match[2]]


def limit(text: str) -> int | None:
    """A count, or None for the words by which other engines ask for no limit of one's own."""
    return None if text.strip().lower() in ("-1", "auto", "none") else count(text)


def index(text: str) -> int:
    try:
        return 0 if text.strip() == "0" else count(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected 0 or more, such as 5 or 32K, got {text!r}") from None


def fraction(text: str) -> float:
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return value


def json_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


def list_of(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse(text: str) -> list[T]:
        try:
            return [item(part) for part in text.split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected numbers with commas between, got {text!r}") from None

    return parse
