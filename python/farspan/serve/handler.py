"""What answers a POST. A handler is made from the body's fields, on one of the intake's threads."""

import abc
import json
from collections.abc import Sequence
from typing import Any, ClassVar

from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.model import ServedModel

Json = dict[str, Any]


class Handler(abc.ABC):
    translates: ClassVar[bool] = False  # whether `dialects.translate` applies to the body
    prompt_field: ClassVar[str] = "messages"  # It is blamed for a ValueError that names no other.

    held_bytes = 0  # of the budget for requests, once the body is gone
    notes: Sequence[str] = ()  # what is left out of the request's files

    @abc.abstractmethod
    def __init__(self, model: ServedModel, fields: Fields) -> None: ...

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """Every refusal on the route has this shape, also one that comes before the body is read."""
        return error.body()


class Query(Handler):
    """A request that needs no engine."""

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        self.body = json.dumps(self.answer(model, fields)).encode()
        self.held_bytes = len(self.body)

    @abc.abstractmethod
    def answer(self, model: ServedModel, fields: Fields) -> Json: ...
