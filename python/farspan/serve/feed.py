"""A call that has been admitted: which of its choices are in the engine, and what they have said."""

import asyncio
import collections
from dataclasses import dataclass

from farspan._time_left import TimeLeft
from farspan.serve.call import Call
from farspan.serve.errors import ApiError
from farspan.serve.handler import Json
from farspan.serve.output import Events, Whole


@dataclass
class Submission:
    """One engine request for a choice. A choice that is paused gets a new one when it resumes."""

    feed: "Feed"
    index: int
    repeated_tokens: collections.deque[int]  # generated before a pause, and to be generated again
    repeated_rows: int  # rows of the prompt's log-probabilities that will come again
    prompt_tokens_done: int = 0
    cost: int = 0  # prompt tokens that it had to compute
    generated: int = 0
    time_left: TimeLeft | None = None  # of its prefill, from the first update on
    seconds_left: float | None = None
    advanced: float = 0.0  # the engine's busy seconds when it last had an update


class Feed:
    def __init__(self, call: Call, arrived: float) -> None:
        self.call = call
        self.arrived = self.logged = arrived
        self.output = Events(call) if call.stream else Whole(call)
        self.queued = collections.deque(range(len(call.choices)))  # choices that are not in the engine
        self.submissions: dict[int, Submission] = {}  # by the engine's request, oldest first
        self.unfinished = len(call.choices)
        self.last_token: dict[int, float] = {}  # by choice
        self.sent_bytes = 0
        self.is_unread = False  # from when a stream is far ahead of its client, until that has caught up
        self.error: ApiError | None = None
        self._news = asyncio.Event()

    @property
    def held_bytes(self) -> int:
        return self.output.ready_bytes + self.output.pending_bytes

    def add(self, event: Json) -> None:
        self.output.add(event)
        if self.output.ready_bytes:
            self._news.set()

    def finish_choice(self) -> None:
        if self.error:
            return
        if self.unfinished == 1:
            self.output.finish()
            self._news.set()
        self.unfinished -= 1

    def fail(self, error: ApiError) -> None:
        self.error, self.unfinished = self.error or error, 0
        self.queued.clear()
        self._news.set()

    async def wait(self) -> None:
        """Waits until there are bytes for the client, or no more will come."""
        while self.unfinished and not self.output.ready_bytes:
            self._news.clear()
            await self._news.wait()
