"""Sizes in bytes, as people write and read them."""

import re

from farspan import _checks

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(I?B?)|B)?\s*", re.IGNORECASE | re.ASCII)


def parse_size(name: str, value: object) -> int:
    """Takes a number of bytes, or a string: "2GiB", "2Gi" and "2G" count in 1024s, "2GB" in 1000s."""
    if not isinstance(value, str):
        return _checks.integer(name, _checks.as_integer(value))
    match = _SIZE.fullmatch(value.upper())
    if not match:
        _checks.refuse(name, "a number of bytes, or a size such as '512MiB' or '2GB'", value)
    count, prefix, suffix = match.groups()
    unit = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return _checks.integer(name, round(float(count) * unit))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
