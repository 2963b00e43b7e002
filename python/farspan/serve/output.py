"""An answer's bytes, from when its tokens come until its client has taken them."""

import abc
import collections

from farspan.serve.call import Call
from farspan.serve.handler import Json
from farspan.serve.sums import BLOCK_BYTES, json_blocks


class Output(abc.ABC):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._ready: collections.deque[bytes] = collections.deque()
        self.ready_bytes = 0  # These wait for the client to take them.
        self.pending_bytes = 0  # These wait for the end of the answer.

    @abc.abstractmethod
    def add(self, event: Json) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Ends the answer, after its last event."""

    def take(self) -> bytes:
        taken = bytearray()
        while self._ready and len(taken) < BLOCK_BYTES:
            taken += self._ready.popleft()
        self.ready_bytes -= len(taken)
        return bytes(taken)

    def _put(self, data: bytes) -> None:
        self._ready.append(data)
        self.ready_bytes += len(data)


class Events(Output):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        for event in call.opening():
            self.add(event)

    def add(self, event: Json) -> None:
        self._put(self._call.frame(event))

    def finish(self) -> None:
        for event in self._call.closing():
            self.add(event)


class Whole(Output):
    def add(self, event: Json) -> None:
        self.pending_bytes += self._call.keep(event)

    def finish(self) -> None:
        for block in json_blocks(self._call.whole()):
            self._put(block)
        self.pending_bytes = 0
