"""Connections: how many are open, and how long each may keep the server waiting."""

import asyncio
import json
import logging
import resource
import socket
import time
from collections.abc import Callable, Collection
from http import HTTPStatus

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from farspan.serve.errors import ApiError

# This is longer than clients keep an idle connection, so that none is closed just as it is used again.
IDLE_SECONDS = 120
UPLOAD_SECONDS = 20.0  # how far an upload may fall behind the rate below
UPLOAD_BYTES_PER_SECOND = 8192
UNREAD_SECONDS = 600.0
MIN_AGE_SECONDS = 0.2  # A younger connection is not closed for another, since its request may be coming.
TICK_SECONDS = 0.1

_MIN_SPARE_FILES = 64
_UNSENT_BYTES = 2**16  # in the kernel, which would otherwise take megabytes of an unread answer
# Reads of headers and chunks are short, since a few bytes of those can cost as much as a whole body.
_SHORT_READ, _LONG_READ = 2**11, 2**17

_log = logging.getLogger("farspan.server")


def _files_for(max_queue: int) -> int:
    """The limit on open files from which it no longer bounds the connections."""
    return max(2 * max_queue, 1024) * 4 // 3 + 1


def raise_file_limit(max_queue: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_files_for(max_queue), hard)), hard))


def max_connections(max_queue: int) -> int:
    """A quarter of the process's descriptors is left for the disk tier."""
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _files_for(max_queue))
    return max(min(files * 3 // 4, files - _MIN_SPARE_FILES), 2)


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's protocol, which by itself times only the pause between two requests."""

    error_body: Callable[[str, ApiError], object]  # It is given the path of the latest request.
    waiting_since: float | None = None  # for a request, or for the rest of one
    _upload_deadline: float | None = None
    _unread_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        transport.set_write_buffer_limits(0)
        self.waiting_since = time.monotonic()

    def get_buffer(self, sizehint: int) -> bytearray:
        has_length = self.conn.their_state is h11.SEND_BODY and b"transfer-encoding" not in dict(self.headers)
        self._buffer = bytearray(_LONG_READ if has_length else _SHORT_READ)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(memoryview(self._buffer)[:nbytes]), bytearray()
        latest = time.monotonic() + UPLOAD_SECONDS
        earned = (self._upload_deadline or latest) + nbytes / UPLOAD_BYTES_PER_SECOND
        self._upload_deadline = min(earned, latest)
        self.data_received(data)
        self._note_state()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_state()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_since = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_since = None

    def _note_state(self) -> None:
        state = self.conn.their_state
        if state is not h11.IDLE and state is not h11.SEND_BODY:
            self.waiting_since = self._upload_deadline = None
            return
        self.waiting_since = self.waiting_since or time.monotonic()
        if state is h11.IDLE and not self.conn.trailing_data[0]:
            self._upload_deadline = None

    @property
    def can_make_way(self) -> bool:
        return not (self.waiting_since is None or self._unread_since or self.transport.is_closing())

    def enforce_deadlines(self, now: float) -> None:
        if self._unread_since is not None:
            if now > self._unread_since + UNREAD_SECONDS:
                _log.warning("farspan: a client was cut off, which read nothing for %.0f s", UNREAD_SECONDS)
                self.transport.abort()
        elif self._upload_deadline is not None:
            if now > self._upload_deadline:
                cause = (
                    f"the request fell {UPLOAD_SECONDS:.0f} s behind {UPLOAD_BYTES_PER_SECOND} bytes a second"
                )
                self.end_with(ApiError(408, cause, code="request_timeout"))
        elif self.waiting_since is not None and now > self.waiting_since + IDLE_SECONDS:
            self.transport.close()

    def end_with(self, error: ApiError) -> None:
        """The app, if it is reading a body, then sees a client that has left."""
        _log.warning("farspan: a connection was closed with %d: %s", error.status, error)
        if self.conn.our_state is h11.IDLE or self.conn.our_state is h11.SEND_RESPONSE:
            body = json.dumps(self.error_body(self.scope["path"] if self.scope else "", error))
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
                f"retry-after: 1\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write((head + body).encode())
        self.transport.abort()


class Acceptor:
    """Keeps at most `limit` connections open, where asyncio's own server would take every descriptor.

    At the limit, new clients wait in the kernel's queue, and idle or stalled connections make way for them.
    """

    def __init__(
        self,
        listener: socket.socket,
        connect: Callable[[], Connection],
        connections: Collection[Connection],
        limit: int,
    ) -> None:
        self._listener, self._connect, self._connections, self._limit = listener, connect, connections, limit
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[object]] = set()
        listener.setblocking(False)
        self._tick()

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._listener)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
        self._loop.add_reader(self._listener, self._accept)
        now = time.monotonic()
        for connection in list(self._connections):
            connection.enforce_deadlines(now)

    def _accept(self) -> None:
        room = self._limit - len(self._connections) - len(self._opening)
        if room <= 0 and not self._opening and not self._make_way():
            self._loop.remove_reader(self._listener)  # until the next tick
        for _ in range(room):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                _log.warning("farspan: new clients must wait: %s", error)
                self._loop.remove_reader(self._listener)
                return
            task = self._loop.create_task(self._loop.connect_accepted_socket(self._connect, client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _make_way(self) -> bool:
        """Closes a few of the connections that have waited longest for their clients."""
        latest = time.monotonic() - MIN_AGE_SECONDS
        ages = {one: one.waiting_since or latest for one in self._connections if one.can_make_way}
        oldest = sorted((one for one in ages if ages[one] <= latest), key=ages.__getitem__)
        cause = f"the server has its limit of {self._limit} connections, and this one sent no whole request"
        for connection in oldest[: 1 + self._limit // 8]:
            connection.end_with(ApiError.busy(cause, "too_many_connections"))
        return bool(oldest)
