"""A hundred clients that send costly requests to a server with little memory, beside an ordinary one."""

import json
import random
import re
import resource
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.markdown import figure, table
from bench.server import expect_zero
from bench.server.child import Server, farspan_server
from bench.server.client import CHAT, FAULTS, HOST, Answer, AnswerError, Json
from bench.server.jobs import chat_about, story
from bench.suites import say

CLIENTS = 100
MEMORY_BYTES = 2 * 2**30
OPEN_FILES = 1024
KV_MEMORY = "512MiB"
STALLED_PER_CLIENT = 20
MIXED = "A mix of these"

ORDINARY = chat_about("A sailor lost the map.") | {"max_tokens": 8, "temperature": 0}

_HEALTH_PAUSE_SECONDS = 0.1
_RETRY_SECONDS = 1.0  # as the server's Retry-After asks
_MIXED_STAY_SECONDS = 10.0  # the longest that a client stays for one request


@dataclass
class Phase:
    health_seconds: list[float]
    ordinary_seconds: list[float]
    faults: list[str]  # of the ordinary client and of /health
    statuses: dict[str, int]  # how many costly requests got each HTTP status
    peak_bytes: int  # since the server started


@dataclass
class Overload:
    seconds: int
    idle_bytes: int
    phases: dict[str, Phase]
    log_bytes: int

    @property
    def failed(self) -> bool:
        return any(phase.faults or "500" in phase.statuses for phase in self.phases.values())

    def markdown(self) -> str:
        title = (
            f"{CLIENTS} clients send each kind of request for {self.seconds} s, and the mix for three times "
            f"that. The server may allocate {MEMORY_BYTES // 2**30} GiB and open {OPEN_FILES} files, and has "
            f"a disk tier and a cache of {KV_MEMORY}. It took {figure(self.idle_bytes / 2**20)} MiB before "
            f"the load, and logged {figure(self.log_bytes / 1024)} KiB."
        )
        return f"{title}\n\n{table(self.rows())}"

    def rows(self) -> Iterable[list[str]]:
        yield [
            *("Requests", "They got", "`/health`, max s"),
            *("Ordinary answers", "Median s", "Max s", "Faults", "Peak MiB so far"),
        ]
        for name, phase in self.phases.items():
            health, ordinary = max(phase.health_seconds, default=0), phase.ordinary_seconds or [0]
            yield [
                name,
                ", ".join(f"{status} × {count}" for status, count in sorted(phase.statuses.items())),
                figure(health),
                str(len(phase.ordinary_seconds)),
                figure(statistics.median(ordinary)),
                figure(max(ordinary)),
                expect_zero(len(phase.faults)),
                figure(phase.peak_bytes / 2**20),
            ]


@dataclass(frozen=True)
class Costly:
    data: bytes  # all that a connection sends
    reads: bool = True  # If not, the client reads only the status, and stays connected.
    connections: int = 1


def _head(length: int) -> bytes:
    return f"POST {CHAT} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {length}\r\n\r\n".encode()


def _post(body: Json | bytes) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return _head(len(data)) + data


def costly_requests() -> dict[str, Costly]:
    scored = chat_about("Hello.") | {"logprobs": True, "top_logprobs": 100, "ignore_eos": True}
    wasteful = json.dumps(ORDINARY)[:-1].encode() + b', "metadata": [' + b"[]," * 20_000_000 + b"[]]}"
    return {
        "A message of 2.6 MB": Costly(_post(chat_about(story(random.Random(0), 90_000)))),
        "60 MB of `[],`": Costly(_post(wasteful)),
        "`n=128, top_logprobs=100`": Costly(_post(scored | {"n": 128, "max_tokens": 16})),
        "An unread stream, `n=16`": Costly(_post(scored | {"n": 16, "stream": True}), reads=False),
        f"{STALLED_PER_CLIENT} uploads that stall": Costly(
            _head(2**20) + b'{"m', reads=False, connections=STALLED_PER_CLIENT
        ),
    }


def _send(port: int, request: Costly, deadline: float) -> list[str]:
    """The status that each connection had got when its client left."""
    with ExitStack() as stack:
        statuses, clients = [], []
        for _ in range(request.connections):
            clients.append(stack.enter_context(socket.socket()))
            with suppress(OSError):
                clients[-1].settimeout(max(deadline - time.monotonic(), 0.01))
                clients[-1].connect((HOST, port))
                clients[-1].sendall(request.data)
        for client in clients:
            start = b""
            with suppress(OSError):
                client.settimeout(max(deadline - time.monotonic(), 0.01))
                start = client.recv(1024)
                if request.reads and (length := re.search(rb"content-length: (\d+)", start)):
                    left = int(length[1]) - len(start.partition(b"\r\n\r\n")[2])
                    while left > 0 and (more := client.recv(2**20)):
                        left -= len(more)
            statuses.append(start[9:12].decode() or "none yet")
        stay = deadline - time.monotonic()
        time.sleep(max(min(stay, _RETRY_SECONDS) if request.reads or statuses == ["429"] else stay, 0))
    return statuses


def _run_phase(server: Server, requests: list[Costly], seconds: int, alone: Answer) -> Phase:
    end, faults, over = time.monotonic() + seconds, [], threading.Event()

    def costly_client(seed: int) -> list[str]:
        rng, statuses = random.Random(seed), []
        while (now := time.monotonic()) < end:
            deadline = end if len(requests) == 1 else min(end, now + rng.uniform(1, _MIXED_STAY_SECONDS))
            statuses += _send(server.client.port, rng.choice(requests), deadline)
        return statuses

    def timed(action: Callable[[], object], pause: float) -> list[float]:
        times = []
        while not over.wait(pause):
            begin = time.monotonic()
            try:
                action()
                times.append(time.monotonic() - begin)
            except FAULTS as error:
                faults.append(repr(error))
        return times

    def ask() -> None:
        if (answer := server.client.ask(CHAT, ORDINARY)) != alone:
            raise AnswerError(f"the ordinary request gave {answer}, but alone {alone}")

    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        health = pool.submit(timed, lambda: server.client.get("/health"), _HEALTH_PAUSE_SECONDS)
        ordinary = pool.submit(timed, ask, _RETRY_SECONDS)
        try:
            statuses = Counter(one for own in pool.map(costly_client, range(CLIENTS)) for one in own)
        finally:
            over.set()
    if server.child.poll() is not None:
        raise ChildProcessError(f"the server ended with {server.child.returncode}")
    return Phase(health.result(), ordinary.result(), faults, dict(statuses), server.peak_bytes())


def measure(folder: Path, threads: int, seconds: int) -> Overload:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # for the clients
    requests = costly_requests()
    mixes = {name: [request] for name, request in requests.items()} | {MIXED: list(requests.values())}
    limits = [f"--data={MEMORY_BYTES}", f"--nofile={OPEN_FILES}"]
    with (
        TemporaryDirectory() as kv_dir,
        farspan_server(folder, threads, ["prlimit", *limits], kv_memory=KV_MEMORY, kv_dir=kv_dir) as server,
    ):
        alone, idle_bytes, phases = server.client.ask(CHAT, ORDINARY), server.peak_bytes(), {}
        for name, mix in mixes.items():
            say(f"Overload: {name}")
            phases[name] = _run_phase(server, mix, seconds * (3 if name == MIXED else 1), alone)
            for fault in dict.fromkeys(phases[name].faults):
                say(fault)
        return Overload(seconds, idle_bytes, phases, server.log.stat().st_size)
