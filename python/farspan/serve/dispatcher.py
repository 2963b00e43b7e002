"""Decides which choices are in the engine, so that no call keeps others waiting or outgrows the memory.

A choice is paused by cancelling its request. That frees its slot in the batch and its pages, and leaves its
tokens in the prefix cache, from which it resumes. All of this runs on the event loop.
"""

import asyncio
import collections
from collections.abc import Callable

from farspan import _core
from farspan.serve.errors import CLIENT_LEFT, ApiError
from farspan.serve.feed import Feed, Submission

SMALL_BYTES = 2**18  # an answer may always hold this much, and a stream be this far ahead of its client

_REUSE_UNIT = 128  # The prefix cache reuses whole multiples of this many tokens.
_MIN_TURN_TOKENS = 32
_TURN_PER_COST = 4  # tokens that a choice may generate for each that it took to start


class Dispatcher:
    def __init__(self, inbox: _core.Inbox, wake: Callable[[], None], *, slots: int, budget: int) -> None:
        """`slots` is the engine's max_num_seqs, and `budget` the bytes for answers."""
        self._inbox, self._wake = inbox, wake
        self._slots, self._budget = slots, budget
        self.max_answer_bytes = 2 * budget
        self.feeds: dict[Feed, None] = {}  # in the order of their turns
        self.submissions: dict[int, Submission] = {}
        self._is_crowded = False  # some call waits for a slot
        self._is_due = False

    def add(self, feed: Feed) -> None:
        """Submits the call's first choice at once, so this raises if the engine refuses its parameters."""
        self._start(feed)
        self.feeds[feed] = None
        self.review_soon()

    def remove(self, feed: Feed) -> None:
        self.fail(feed, ApiError(CLIENT_LEFT, "the client left"))
        del self.feeds[feed]

    def fail(self, feed: Feed, error: ApiError) -> None:
        feed.fail(error)
        for request in list(feed.submissions):
            self.end(request)
        self.review_soon()

    def end(self, request: int) -> None:
        del self.submissions.pop(request).feed.submissions[request]
        self._inbox.cancel(request)

    def end_turn_if_due(self, request: int) -> None:
        """While other calls wait for a slot, a long answer goes to the back of the queue.

        That happens where nearly all of its tokens can be reused, and seldom enough to pay if they are lost.
        """
        submission = self.submissions[request]
        choice = submission.feed.call.choices[submission.index]
        if (
            self._is_crowded
            and submission.generated >= max(_MIN_TURN_TOKENS, _TURN_PER_COST * submission.cost)
            and (len(choice.prompt) + choice.reply.generated_tokens) % _REUSE_UNIT == 1
            and not choice.must_repeat
        ):
            self._pause(request)
            self.feeds[submission.feed] = self.feeds.pop(submission.feed)

    def note_unread_streams(self) -> None:
        """This runs before a step's tokens are added, when clients have had that step's time to read.

        A stream that resumes from its start may be further ahead each time, so that its work stays linear.
        """
        for feed in self.feeds:
            if feed.call.stream and (ahead := feed.output.ready_bytes) > SMALL_BYTES:
                feed.is_unread |= not feed.call.choices[0].must_repeat or ahead > feed.sent_bytes

    def review_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        """A call with one choice goes straight to the engine.

        Calls with several divide the slots that are left, which are at least half of all.
        """
        self._is_due = False
        feeds = self._may_go_on()
        single = [feed for feed in feeds if len(feed.call.choices) == 1]
        room = max(self._slots - len(single), self._slots // 2, 1)
        wide = [feed for feed in feeds if len(feed.call.choices) > 1][:room]
        self._is_crowded = len(feeds) > self._slots
        for feed in self.feeds.keys() - {*single, *wide}:
            for request in reversed(list(feed.submissions)):
                self._pause(request)
        for feed in (*single, *wide):
            if feed.queued and not feed.submissions:
                self._resume(feed)
        self._divide_slots(wide, room)

    def _divide_slots(self, feeds: list[Feed], room: int) -> None:
        spare = room - sum(len(feed.submissions) for feed in feeds)
        for _ in range(-spare):
            self._pause(next(reversed(max(feeds, key=lambda feed: len(feed.submissions)).submissions)))
        for _ in range(spare):
            if not (waiting := [feed for feed in feeds if feed.queued]):
                return
            self._resume(min(waiting, key=lambda feed: len(feed.submissions)))

    def _may_go_on(self) -> list[Feed]:
        """An answer may hold as much of the budget as is still free, so small ones never wait for large ones.

        The largest is outside the budget, so that one always ends. It waits only for bytes to be sent.
        """
        sizes = {
            feed: feed.held_bytes + feed.call.first_step_bytes
            for feed in self.feeds
            if feed.unfinished and not feed.is_unread
        }
        if not sizes:
            return []
        largest = max(sizes, key=sizes.__getitem__)
        free = self._budget - sum(feed.held_bytes for feed in self.feeds if feed is not largest)
        unsent = sum(feed.output.ready_bytes for feed in self.feeds)
        exempt = largest if largest.output.pending_bytes + unsent <= self.max_answer_bytes else None
        return [feed for feed, size in sizes.items() if size <= max(free, SMALL_BYTES) or feed is exempt]

    def _pause(self, request: int) -> None:
        submission = self.submissions[request]
        self.end(request)
        submission.feed.queued.appendleft(submission.index)

    def _resume(self, feed: Feed) -> None:
        try:
            self._start(feed)
        except Exception as error:  # the other calls must still get their slots
            self.fail(feed, ApiError.engine_failed(error))

    def _start(self, feed: Feed) -> None:
        index = feed.queued.popleft()
        choice = feed.call.choices[index]
        prompt, params, said = (
            choice.prompt.tolist(),
            choice.engine_params,
            choice.reply.fields()["token_ids"],
        )
        if said:
            params.prompt_logprobs = None
        if said and not choice.must_repeat:
            params.max_tokens = choice.params.max_tokens and choice.params.max_tokens - len(said)
            prompt, said = prompt + said, []
        request = self._inbox.submit(prompt, params)
        self.submissions[request] = feed.submissions[request] = Submission(
            feed, index, collections.deque(said), choice.scored_rows
        )
        self._wake()
