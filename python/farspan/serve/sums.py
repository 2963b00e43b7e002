"""The sum of a stream's chunks, which is the answer that is not streamed.

Lists are written as JSON at once. As objects, log-probabilities would take ten times the memory, and one
`json.dumps` of them all would stop the server for seconds.
"""

import json
from collections.abc import Iterator

from farspan.serve.handler import Json

BLOCK_BYTES = 2**16

# The items of these lists have an index, and their sums are dicts by that.
_INDEXED = ("choices", "tool_calls")


class JsonList:
    """The items of a list, as text in blocks."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._last = bytearray()

    def extend(self, items: list[object]) -> int:
        """Returns the bytes that they take."""
        if not items:
            return 0
        text = (", " if self._blocks or self._last else "") + json.dumps(items)[1:-1]
        self._last += text.encode()
        if len(self._last) >= BLOCK_BYTES:
            self._blocks.append(bytes(self._last))
            self._last.clear()
        return len(text)

    def blocks(self) -> list[bytes]:
        return [b"[", *self._blocks, bytes(self._last), b"]"]


def add_chunk(total: Json, chunk: Json) -> int:
    """Returns about how many bytes it adds."""
    size = 0
    for key, value in chunk.items():
        if key in _INDEXED:
            items = total.setdefault(key, {})
            size += sum(add_chunk(items.setdefault(item["index"], {}), item) for item in value)
        elif isinstance(value, dict):
            total[key] = total.get(key) or {}
            size += add_chunk(total[key], value)
        elif isinstance(value, list):
            total[key] = total.get(key) or JsonList()
            size += total[key].extend(value)
        elif isinstance(value, str):
            total[key] = (total.get(key) or "") + value
            size += len(value)
        elif total.get(key) is None:
            total[key] = value
    return size


def json_blocks(body: Json) -> Iterator[bytes]:
    """The JSON of a body that may hold JsonLists. Their blocks are not copied."""
    small = bytearray()
    for part in _parts(body):
        if len(part) >= BLOCK_BYTES or len(small) >= BLOCK_BYTES:
            yield from (bytes(small), part)
            small.clear()
        else:
            small += part
    yield bytes(small)


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, JsonList):
        yield from value.blocks()
        return
    try:
        yield json.dumps(value).encode()
        return
    except TypeError:  # It holds a JsonList.
        if not isinstance(value, dict | list):
            raise
    is_object = isinstance(value, dict)
    members = value.items() if isinstance(value, dict) else enumerate(value)
    yield b"{" if is_object else b"["
    for place, (name, item) in enumerate(members):
        yield ((", " if place else "") + (f"{json.dumps(name)}: " if is_object else "")).encode()
        yield from _parts(item)
    yield b"}" if is_object else b"]"
