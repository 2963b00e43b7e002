"""An answer's bytes, from when its tokens come until its client has taken them.

Log-probabilities are written as JSON at once. As objects they would take ten times the memory, and one
`json.dumps` of them all would stop the server for seconds.
"""

import abc
import collections
import json
from collections.abc import Iterator

from farspan.serve.call import Call, Json

_WRITE_BYTES = 2**16


def event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


class Output(abc.ABC):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._ready: collections.deque[bytes] = collections.deque()
        self.ready_bytes = 0  # These wait for the client to take them.
        self.pending_bytes = 0  # These wait for the end of the answer.

    @abc.abstractmethod
    def add(self, part: Json) -> None:
        """Adds a part of one choice."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Ends the answer, after its last part."""

    def take(self) -> bytes:
        taken = bytearray()
        while self._ready and len(taken) < _WRITE_BYTES:
            taken += self._ready.popleft()
        self.ready_bytes -= len(taken)
        return bytes(taken)

    def _put(self, data: bytes) -> None:
        self._ready.append(data)
        self.ready_bytes += len(data)


class Events(Output):
    def add(self, part: Json) -> None:
        self._put(event(self._call.chunk([part])))

    def finish(self) -> None:
        if self._call.include_usage:
            self._put(event(self._call.chunk([], self._call.usage())))


class _List:
    """The items of a JSON list, as text in blocks."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._last = bytearray()

    def extend(self, items: list[object]) -> int:
        """Returns the bytes that they take."""
        if not items:
            return 0
        text = (", " if self._blocks or self._last else "") + json.dumps(items)[1:-1]
        self._last += text.encode()
        if len(self._last) >= _WRITE_BYTES:
            self._blocks.append(bytes(self._last))
            self._last.clear()
        return len(text)

    def blocks(self) -> list[bytes]:
        return [b"[", *self._blocks, bytes(self._last), b"]"]


class Whole(Output):
    """The sum of the chunks of a streamed answer."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._choices: dict[int, Json] = collections.defaultdict(dict)
        self._logprobs: dict[int, dict[str, _List]] = collections.defaultdict(dict)

    def add(self, part: Json) -> None:
        index = part["index"]
        for name, items in (part.pop("logprobs", None) or {}).items():
            self.pending_bytes += self._logprobs[index].setdefault(name, _List()).extend(items)
        self.pending_bytes += _add_part(self._choices[index], part)

    def finish(self) -> None:
        for block in self._blocks():
            self._put(block)
        self.pending_bytes = 0

    def _blocks(self) -> Iterator[bytes]:
        yield _left_open(self._call.heading(), "choices") + b"["
        for index in range(len(self._call.choices)):
            choice = self._call.whole_choice(self._choices.pop(index))
            yield (b", " if index else b"") + _left_open(choice, "logprobs")
            lists = self._logprobs.pop(index, {})
            for place, (name, items) in enumerate(lists.items()):
                yield f"{', ' if place else '{'}{json.dumps(name)}: ".encode()
                yield from items.blocks()
            yield b"}}" if lists else b"null}"
        yield b"]}"


def _left_open(members: Json, name: str) -> bytes:
    """An object up to where the value of one more member goes."""
    return f"{json.dumps(members)[:-1]}, {json.dumps(name)}: ".encode()


def _add_part(total: Json, part: Json) -> int:
    """Returns about how many bytes it adds."""
    size = 0
    for key, value in part.items():
        if isinstance(value, dict):
            size += _add_part(total.setdefault(key, {}), value)
        elif isinstance(value, str | list):
            size += len(value) * (1 if isinstance(value, str) else 8)
            total[key] = total.get(key) or type(value)()
            total[key] += value
        elif total.get(key) is None:
            total[key] = value
    return size
