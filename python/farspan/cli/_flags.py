"""Flags that stand for the keyword arguments of a call."""

import argparse
from collections.abc import Mapping
from typing import Any

from farspan.cli._parser import Switch

# From a keyword to the options of `add_argument`.
Flags = Mapping[str, Mapping[str, Any]]


def value(kind: object, metavar: str, meaning: str) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": meaning}


def switch(meaning: str) -> dict[str, Any]:
    return {"action": Switch, "help": meaning}


def spell(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def add(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for keyword, options in flags.items():
        group.add_argument(spell(keyword), default=argparse.SUPPRESS, **options)


def given(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """A flag that was left out is absent, so that the call's own default holds."""
    return {keyword: getattr(arguments, keyword) for keyword in flags if keyword in arguments}
