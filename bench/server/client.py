"""A client on http.client, which takes little from the engine's cores and knows no proxies."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

Json = dict[str, Any]

HOST = "127.0.0.1"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
PATIENCE_SECONDS = 300


class AnswerError(Exception):
    pass


FAULTS = (AnswerError, HTTPException, OSError)


@dataclass
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Answer:
    """What must not depend on streaming, or on other requests."""

    choices: dict[int, Choice] = field(default_factory=dict)
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def sum_of(cls, chunks: Iterable[Json]) -> "Answer":
        answer = cls()
        for chunk in chunks:
            for part in chunk.get("choices", []):
                choice = answer.choices.setdefault(part["index"], Choice())
                message = part.get("delta") or part.get("message") or {}
                choice.text += part.get("text") or message.get("content") or ""
                choice.token_ids += part.get("token_ids") or []
                choice.finish_reason = part.get("finish_reason") or choice.finish_reason
            if usage := chunk.get("usage"):
                answer.prompt_tokens = usage["prompt_tokens"]
                answer.completion_tokens = usage["completion_tokens"]
        return answer


@dataclass(frozen=True)
class Client:
    port: int

    def get(self, path: str) -> str:
        with closing(HTTPConnection(HOST, self.port, PATIENCE_SECONDS)) as connection:
            connection.request("GET", path)
            return accepted(connection.getresponse()).read().decode()

    def metrics(self) -> dict[str, float]:
        """The metrics that have no labels, by their names without the prefix."""
        samples = re.findall(r"^farspan_(\w+) (\S+)$", self.get("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    @contextmanager
    def post(
        self, path: str, body: Json | bytes, timeout: float = PATIENCE_SECONDS
    ) -> Iterator[HTTPResponse]:
        """The client leaves at the end of the block."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with closing(HTTPConnection(HOST, self.port, timeout)) as connection:
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def ask(self, path: str, body: Json) -> Answer:
        with self.post(path, body) as response:
            return Answer.sum_of(events(response) if body.get("stream") else [json.load(accepted(response))])


def accepted(response: HTTPResponse) -> HTTPResponse:
    if response.status != 200:
        raise AnswerError(f"status {response.status}: {response.read(300).decode(errors='replace')}")
    return response


def events(response: HTTPResponse) -> Iterator[Json]:
    """The server-sent events of a response. A keep-alive comment gives an empty event."""
    for line in accepted(response):
        if line.startswith(b"data: [DONE]"):
            response.read()
            return
        if line.startswith(b"data:"):
            if "error" in (event := json.loads(line.removeprefix(b"data:"))):
                raise AnswerError(f"an error event: {event['error']}")
            yield event
        elif line.startswith(b":"):
            yield {}
    raise AnswerError("a stream ended without [DONE]")


def has_token(event: Json) -> bool:
    """The request must have set `return_token_ids`."""
    return any(part.get("token_ids") for part in event.get("choices", []))
