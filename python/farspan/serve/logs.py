"""What clients can make the server log: a line for a refusal, and each warning once."""

import logging
import re

from starlette.requests import Request

from farspan.serve.errors import CLIENT_LEFT, ApiError

_MAX_REMEMBERED = 1024

_log = logging.getLogger("farspan")
_once = logging.getLogger("farspan.server")


def log_refusal(request: Request, error: ApiError) -> None:
    """A 400's message may quote the prompt, so it is left out. What the client chose is cut and escaped."""
    if error.status == 429:
        _once.warning("farspan: requests get 429: %s", error)
    elif error.status < CLIENT_LEFT:
        route = f"{request.method[:10]} {request.scope['path'][:100]!a}"
        details = {"param": error.param and ascii(error.param[:100]), "code": error.code}
        described = "".join(f", {name} {value}" for name, value in details.items() if value)
        _log.warning("%s: %d%s", route, error.status, described)


class SayOnce(logging.Filter):
    """Drops a record that differs from an earlier one only in its numbers."""

    LOGGERS = ("farspan.server", "uvicorn.error", "asyncio")

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        first_line = record.getMessage().partition("\n")[0]
        key = re.sub(r"\d+", "", f"{first_line} {record.exc_info and record.exc_info[1]!r}"[:500])
        if key in self._said:
            return False
        if len(self._said) == _MAX_REMEMBERED:
            self._said.clear()
        self._said.add(key)
        return True
