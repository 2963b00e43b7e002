"""Refusals and failures, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

CLIENT_LEFT = 499


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def bad_request(cls, error: ValueError, param: str | None = None) -> "ApiError":
        return cls(400, str(error).replace("must be True or False", "must be true or false", 1), param=param)

    @classmethod
    def busy(cls, cause: str, code: str) -> "ApiError":
        return cls(429, f"{cause}; try again later", code=code)

    @classmethod
    def engine_failed(cls, error: Exception) -> "ApiError":
        return cls(500, f"the engine failed: {type(error).__name__}: {error}")

    @classmethod
    def server_failed(cls) -> "ApiError":
        return cls(500, "the server failed; its log has the cause")

    def copy(self) -> "ApiError":
        """The same error without the traceback, whose frames may hold a request's body."""
        return ApiError(self.status, str(self), param=self.param, code=self.code)

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The same error in an API that has other names for some parameters."""
        if self.param is None or self.param not in names:
            return self.copy()
        message, param = str(self), names[self.param]
        if message.startswith(self.param):
            message = param + message.removeprefix(self.param)
        return ApiError(self.status, message, param=param, code=self.code)

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
