"""A suite is a module with the two functions of `Suite`, listed in bench/__main__.py.

It runs whatever it measures in child processes, through bench.process.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Protocol

from bench.machine import Ceilings


class Results(Protocol):
    """A dataclass, whose fields go into the JSON file."""

    failed: bool

    def markdown(self, ceilings: Ceilings) -> str: ...


class Suite(Protocol):
    def add_arguments(self, add: Callable[..., object]) -> None:
        """Declares its options through `add`, which is argparse's add_argument."""

    def run(self, arguments: argparse.Namespace) -> Results: ...


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
