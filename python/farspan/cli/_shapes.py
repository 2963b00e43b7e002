"""The flags that give an answer its shape. They leave a StructuredOutputsParams, or None, in `shape`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farspan import StructuredOutputsParams
from farspan._files import read_text


class _Choice(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = namespace.shape.choice if namespace.shape else None
        namespace.shape = StructuredOutputsParams(choice=[*(earlier or ()), values])


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("structured output").add_mutually_exclusive_group()

    def add(flag: str, meaning: str, **options: Any) -> None:
        group.add_argument(flag, dest="shape", help=meaning, **options)

    add(
        "--json-schema",
        "answer in JSON that fits this schema, or that in this file",
        metavar="SCHEMA",
        type=_shape("json", is_file=lambda text: not text.lstrip().startswith("{")),
    )
    add(
        "--json-object",
        "answer with any JSON object",
        action="store_const",
        const=StructuredOutputsParams(json_object=True),
    )
    add(
        "--regex",
        "answer with a text that matches",
        metavar="PATTERN",
        type=_shape("regex", is_file=lambda text: False),
    )
    add("--choice", "answer with one of these; repeat it for each", metavar="TEXT", action=_Choice)
    add(
        "--grammar",
        "follow this Lark or GBNF grammar, or that in this file",
        metavar="GRAMMAR",
        type=_shape("grammar", is_file=lambda text: ":" not in text or os.path.isfile(text)),
    )


def _shape(kind: str, is_file: Callable[[str], bool]) -> Callable[[str], StructuredOutputsParams]:
    def parse(text: str) -> StructuredOutputsParams:
        try:
            given: dict[str, Any] = {kind: read_text(Path(text).expanduser()) if is_file(text) else text}
            return StructuredOutputsParams(**given)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse
