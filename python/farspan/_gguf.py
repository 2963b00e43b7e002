"""The metadata of a GGUF file. A value of the wrong type raises an OSError that names its key."""

import reprlib
from pathlib import Path
from typing import NoReturn, TypeVar

from farspan import _core

T = TypeVar("T")


class Metadata:
    def __init__(self, path: Path, prefix: str = "") -> None:
        """Reads the keys that begin with `prefix`. The vocabulary's take far longer than all others."""
        self.path = path
        self._values = _core.gguf_metadata(path, prefix)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self._values.get(key)
        if value is None or isinstance(value, kind):
            return value
        self.refuse(key, f"of type {kind.__name__}", value)

    def get_list(self, key: str, kind: type[T]) -> list[T]:
        """The list is empty if there is no such key."""
        items = self.get(key, list) or []
        if not set(map(type, items)) <= {kind}:
            self.refuse(key, f"a list of {kind.__name__}", items)
        return items

    def under(self, prefix: str) -> dict[str, object]:
        """The values whose keys begin with `prefix`, by the rest of their keys."""
        return {key.removeprefix(prefix): one for key, one in self._values.items() if key.startswith(prefix)}

    def refuse(self, key: str, expected: str, value: object) -> NoReturn:
        raise OSError(f"{self.path}: {key} must be {expected}, got {reprlib.repr(value)}")
