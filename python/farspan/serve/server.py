"""The socket and uvicorn."""

import socket

import uvicorn
from fastapi import FastAPI

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
_IDLE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: FastAPI, drain_timeout: int | None = None) -> uvicorn.Server:
    """On SIGTERM or SIGINT it accepts no more, and its `run` returns when the requests in flight have ended."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=drain_timeout,
        )
    )
