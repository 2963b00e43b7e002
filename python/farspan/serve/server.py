"""The socket and uvicorn."""

import asyncio
import logging
import socket
import time
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI

from farspan.serve.app import error_body
from farspan.serve.connections import IDLE_SECONDS, Acceptor, Connection
from farspan.serve.logs import SayOnce
from farspan.serve.worker import Worker

_BACKLOG = 4096
_MAX_HEADER_BYTES = 2**16
_LAST_WORDS_SECONDS = 1


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it accepts no more, and `run` returns when the requests in flight have ended.

    After `drain_seconds`, or at a second signal, those get an error, and then their connections are cut.
    """

    def __init__(self, app: FastAPI, drain_seconds: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="on",
                loop="asyncio",
                http=Connection,
                ws="none",
                h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
                log_level="warning",
                access_log=False,
                timeout_keep_alive=IDLE_SECONDS,
            )
        )
        self._worker: Worker = app.state.worker
        self._max_connections: int = app.state.max_connections
        self._drain_seconds = drain_seconds
        self._acceptors: list[Acceptor] = []
        self._say_once = SayOnce()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for name in SayOnce.LOGGERS:
            logging.getLogger(name).addFilter(self._say_once)
        await super().startup([])

        def connect() -> Connection:
            connection = Connection(self.config, self.server_state, self.lifespan.state)
            connection.error_body = error_body
            return connection

        connections = cast("set[Connection]", self.server_state.connections)
        self._acceptors = [
            Acceptor(one, connect, connections, self._max_connections) for one in sockets or []
        ]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again, before the engine has been closed."""
        if self.should_exit:
            self._drain_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        ending = asyncio.create_task(self._end_stragglers())
        await super().shutdown(sockets)
        ending.cancel()
        for name in SayOnce.LOGGERS:
            logging.getLogger(name).removeFilter(self._say_once)

    async def _end_stragglers(self) -> None:
        start = time.monotonic()
        while time.monotonic() < start + self._drain_seconds:
            await asyncio.sleep(0.05)
        self._worker.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
