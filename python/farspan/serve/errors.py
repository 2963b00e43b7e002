"""Refusals and failures, in OpenAI's shape."""

from typing import Any


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def bad_request(cls, error: ValueError, param: str | None = None) -> "ApiError":
        # Agents look for this code, and then shorten their history.
        too_long = "max_model_len" in str(error) or "the cache holds" in str(error)
        return cls(400, str(error), param=param, code="context_length_exceeded" if too_long else None)

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
