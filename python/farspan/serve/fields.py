"""The parameters of a request's body. Each is taken once, and any that is left over is refused by name."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from farspan import SamplingParams, _checks
from farspan.serve import dialects
from farspan.serve.errors import ApiError

T = TypeVar("T")

MAX_LOGPROBS = 100
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("ignore_eos", "skip_special_tokens", "seed", "stop", "stop_token_ids"),
    *("min_tokens", "logit_bias", "allowed_token_ids", "bad_words"),
    *("include_stop_str_in_output", "thinking_token_budget"),
)


class Fields:
    """A null counts as left out."""

    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix = prefix
        self.asks_for_no_limit = False  # max_tokens or its like was -1, and then counts as left out.

    @classmethod
    def of_body(cls, body: object, *, translates: bool) -> "Fields":
        if not isinstance(body, dict):
            raise ApiError(400, f"the body must be a JSON object, got {reprlib.repr(body)}")
        if not translates:
            return cls(body)
        given = dialects.translate(body)
        unlimited = [name for name in dialects.TOKEN_LIMITS if given.get(name) in dialects.NO_LIMIT]
        fields = cls({name: value for name, value in given.items() if name not in unlimited})
        fields.asks_for_no_limit = bool(unlimited)
        return fields

    def peek(self, name: str) -> object:
        return self._left.get(name)

    def take(self, name: str, check: Callable[..., T], default: T, **limits: Any) -> T:
        return self.need(name, check, **limits) if name in self._left else default

    def need(self, name: str, check: Callable[..., T], **limits: Any) -> T:
        try:
            return check(self._prefix + name, self._left.pop(name, None), **limits)
        except ValueError as error:
            raise ApiError.bad_request(error, self._prefix + name) from None

    def sampling(self) -> dict[str, Any]:
        """Keywords of SamplingParams, each checked."""
        return {name: self.need(name, _sampling_value) for name in _SAMPLING if name in self._left}

    def finish(self) -> None:
        for name, value in self._left.items():
            idle = dialects.OFF_VALUES.get(name, ())
            if value not in idle:
                param = self._prefix + name[:100]
                other = f", other than as {json.dumps(idle[0])}" if idle else ""
                raise ApiError(
                    400, f"{param} is not supported{other}", param=param, code="unsupported_parameter"
                )


def mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        _checks.refuse(name, "an object", value)
    return value


def objects(name: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        _checks.refuse(name, "a list", value)
    return [mapping(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _sampling_value(name: str, value: Any) -> Any:
    if name == "seed":  # OpenAI's are signed
        return _checks.integer(name, value, high=2**64 - 1) % 2**64
    if name == "stop" and isinstance(value, str | list):  # a form's empty field is no stop string
        value = [stop for stop in ([value] if isinstance(value, str) else value) if stop not in ("", None)]
    if name in ("allowed_token_ids", "logit_bias") and value in ([], {}):
        return None
    if (
        name == "logit_bias"
        and isinstance(value, dict)
        and (words := [key for key in value if not key.isdigit()])
    ):
        _checks.refuse("the keys of logit_bias", "token ids", words)
    if name == "thinking_token_budget":
        return SamplingParams(thinking_token_budget=value).thinking_token_budget
    keywords: dict[str, Any] = {"max_tokens": None, name: value}
    SamplingParams(**keywords)
    if name == "stop" and (len(value) > MAX_STOPS or max(map(len, value), default=0) > MAX_STOP_CHARACTERS):
        _checks.refuse(
            name, f"at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters", value
        )
    if name == "stop_token_ids" and len(value) > MAX_STOP_TOKENS:
        _checks.refuse(name, f"at most {MAX_STOP_TOKENS} ids", value)
    return value
