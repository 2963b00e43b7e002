"""Checks of an argument's type. Ranges are the engine's to check."""

import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}")


def integer(name: str, value: object, *, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(name, "an integer", value)
    whole = int(value)
    if not low <= whole <= high:
        refuse(name, f"at least {low}" if whole < low else f"at most {high}", whole)
    return whole


def as_integer(value: Any) -> Any:
    """JSON has one kind of number, so 20.0 is 20. Other values are returned as they are."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        refuse(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        refuse(name, "a number that a float can hold", value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        refuse(name, f"valid Unicode at index {error.start}", value[error.start])
    return value


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        refuse(name, "a path", value)
    return Path(os.path.expanduser(value))  # Path's own raises for an unknown user


def optional(check: Callable[..., T], name: str, value: object, **limits: int) -> T | None:
    return None if value is None else check(name, value, **limits)


def is_list(value: object) -> bool:
    """Whether a value holds items in an order, as a list, a tuple, an array or an iterator does."""
    is_scalar_array = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not (
        is_scalar_array or isinstance(value, str | bytes | Mapping | Set)
    )


def token_ids(name: str, value: Any) -> list[int]:
    if not is_list(value):
        refuse(name, "a list of token ids", value)
    ids: list[int] = []
    for item in value.tolist() if hasattr(value, "tolist") else value:
        if type(item) is not int or not 0 <= item < 2**31:
            item = integer(f"{name}: the token id at index {len(ids)}", item, low=0, high=2**31 - 1)
        ids.append(item)
    return ids
