"""Many clients for a long time, of which some leave and some send nonsense."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.markdown import figure, table
from bench.server import CLIENTS, expect_zero
from bench.server.child import Server, farspan_server
from bench.server.client import CHAT, FAULTS, STREAMED, Answer, AnswerError, accepted, events, has_token
from bench.server.jobs import MAX_BODY, Job, bad_requests, chat_about, job_pool, story
from bench.suites import say

# The KV cache cannot hold all clients at once, so requests wait, are preempted and lose cached prefixes.
OPTIONS = {"kv_memory": "320MiB", "max_body": MAX_BODY}
# If it were not cancelled, such a request would still hold pages at the end.
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
LONG_SENTENCES = 450
WHOLE_WAIT_SECONDS = 20.0  # the longest that a client waits for an unstreamed answer before it leaves
SETTLE_SECONDS = 5.0
GAUGES = ("pages_live", "requests_running", "requests_waiting")


@dataclass
class Soak:
    seconds: float
    jobs: int
    sent: dict[str, int]  # by kind
    faults: dict[str, list[str]]  # by kind
    metrics: dict[str, float]  # at the end
    peak_bytes: int
    drained: bool
    exit_status: int

    @property
    def failed(self) -> bool:
        held = any(self.metrics[name] for name in GAUGES)
        return bool(self.faults or held or self.exit_status or not self.drained)

    def markdown(self) -> str:
        title = (
            f"{CLIENTS} clients for {self.seconds:.0f} s, with a cache of {OPTIONS['kv_memory']}. "
            f"Each answer is compared with the solo run of its job, one of {self.jobs}."
        )
        return "\n\n".join([title, table(self.request_rows()), table(self.server_rows())])

    def request_rows(self) -> Iterable[list[str]]:
        yield ["Request", "Sent", "Faults"]
        for kind, count in self.sent.items():
            faults = len(self.faults.get(kind, []))
            yield [kind, str(count), expect_zero(faults)]

    def server_rows(self) -> Iterable[list[str]]:
        yield ["The server", "At the end"]
        for name in GAUGES:
            yield [f"`{name}`", expect_zero(self.metrics[name])]
        for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"):
            yield [f"`{name}`", f"{self.metrics[f'{name}_total']:.0f}"]
        yield ["Peak MiB", figure(self.peak_bytes / 2**20)]
        yield ["An answer under way at SIGTERM", "complete" if self.drained else "**wrong**"]
        yield ["Exit status", expect_zero(self.exit_status)]


class Crowd:
    """Each kind of request is a method, which raises one of FAULTS if the server does wrong."""

    def __init__(self, server: Server, solo: list[tuple[Job, Answer]]) -> None:
        self._server, self._client, self._solo = server, server.client, solo
        self._bad = list(bad_requests().items())
        # Each kind comes with its percentage of all requests.
        self.kinds: dict[str, tuple[int, Callable[[random.Random], None]]] = {
            "Chat, streamed": (19, partial(self._ask, chat=True, streamed=True)),
            "Chat, whole": (19, partial(self._ask, chat=True, streamed=False)),
            "Completion, streamed": (19, partial(self._ask, chat=False, streamed=True)),
            "Completion, whole": (19, partial(self._ask, chat=False, streamed=False)),
            "Leaves as soon as it is queued": (4, self._leave_queued),
            "Leaves before the first token of a long prompt": (2, self._leave_in_prefill),
            "Leaves in decode": (4, self._leave_in_decode),
            "Leaves before a whole answer": (4, self._leave_whole),
            "Bad request": (10, self._send_bad),
        }

    def run_client(self, seed: int, deadline: float) -> list[tuple[str, str | None]]:
        """The kind of each request, and its fault."""
        rng = random.Random(seed)
        outcomes: list[tuple[str, str | None]] = []
        while time.monotonic() < deadline and self._server.child.poll() is None:
            [kind] = rng.choices(list(self.kinds), [weight for weight, _ in self.kinds.values()])
            try:
                self.kinds[kind][1](rng)
                outcomes.append((kind, None))
            except FAULTS as error:
                say(f"{kind}: {error!r}")
                outcomes.append((kind, repr(error)))
        return outcomes

    def _ask(self, rng: random.Random, *, chat: bool, streamed: bool) -> None:
        job, alone = rng.choice([pair for pair in self._solo if (pair[0].path == CHAT) == chat])
        answer = self._client.ask(job.path, job.body | STREAMED if streamed else job.body)
        if answer != alone:
            raise AnswerError(f"job {job.body['seed']} gave {answer}, but alone {alone}")

    def _endless_job(self, rng: random.Random) -> Job:
        job, _ = rng.choice(self._solo)
        return Job(job.path, job.body | ENDLESS | {"stop": None})

    def _leave_queued(self, rng: random.Random) -> None:
        job = self._endless_job(rng)
        with self._client.post(job.path, job.body | STREAMED) as response:
            accepted(response)

    def _leave_in_prefill(self, rng: random.Random) -> None:
        """It leaves at the stream's first comment. A quick machine may reach a token first."""
        body = chat_about(story(rng, LONG_SENTENCES)) | ENDLESS | STREAMED
        with self._client.post(CHAT, body) as response:
            if next(events(response)):
                say("A prefill ended before its client could leave")

    def _leave_in_decode(self, rng: random.Random) -> None:
        job = self._endless_job(rng)
        with self._client.post(job.path, job.body | STREAMED) as response:
            list(itertools.islice(filter(has_token, events(response)), rng.randint(1, 16)))

    def _leave_whole(self, rng: random.Random) -> None:
        job, wait = self._endless_job(rng), rng.uniform(0.01, WHOLE_WAIT_SECONDS)
        with suppress(TimeoutError), self._client.post(job.path, job.body, wait) as response:
            accepted(response)

    def _send_bad(self, rng: random.Random) -> None:
        name, (path, body) = rng.choice(self._bad)
        with self._client.post(path, body) as response:
            if not 400 <= response.status < 500 or b'"error"' not in response.read():
                raise AnswerError(f"{name} got status {response.status}, or no error in the body")


def settled_metrics(server: Server) -> dict[str, float]:
    """The server may have yet to notice the last clients that left."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while any(map((metrics := server.client.metrics()).get, GAUGES)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return metrics


def answer_through_sigterm(server: Server, job: Job) -> Answer:
    with server.client.post(job.path, job.body | STREAMED) as response:
        server.child.terminate()
        return Answer.sum_of(events(response))


def measure(folder: Path, threads: int, seconds: int) -> Soak:
    say("The soak: each job alone")
    with farspan_server(folder, threads, enable_prefix_caching=False) as server:
        solo = [(job, server.client.ask(job.path, job.body)) for job in job_pool()]

    say(f"The soak: {CLIENTS} clients for {seconds} s")
    with ThreadPoolExecutor(CLIENTS) as pool, farspan_server(folder, threads, **OPTIONS) as server:
        crowd, begin = Crowd(server, solo), time.monotonic()
        by_client = pool.map(partial(crowd.run_client, deadline=begin + seconds), range(CLIENTS))
        outcomes = list(itertools.chain.from_iterable(by_client))
        elapsed = time.monotonic() - begin
        metrics, peak_bytes = settled_metrics(server), server.peak_bytes()
        longest, alone = max(solo, key=lambda pair: pair[1].completion_tokens)
        drained = answer_through_sigterm(server, longest) == alone
        exit_status = server.child.wait(timeout=30)

    counts = Counter(kind for kind, _ in outcomes)
    faults: dict[str, list[str]] = {}
    for kind, fault in outcomes:
        if fault:
            faults.setdefault(kind, []).append(fault)
    sent = {kind: counts[kind] for kind in crowd.kinds}
    return Soak(elapsed, len(solo), sent, faults, metrics, peak_bytes, drained, exit_status)
