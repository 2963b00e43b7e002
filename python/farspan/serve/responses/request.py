"""Translates the body of /v1/responses to a ChatRequest."""

import functools
from dataclasses import dataclass

from farspan import _checks
from farspan._text.chat.thinking import EFFORTS
from farspan._text.constraints.grammar import Grammar
from farspan.serve.agents.parts import (
    Part,
    one_of,
    parts,
    skip,
    take_part,
    take_variables,
    text_or_parts,
    texts,
)
from farspan.serve.agents.turns import Turns
from farspan.serve.call import NewGrammar
from farspan.serve.conversation import ChatRequest
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping, objects
from farspan.serve.handler import Json
from farspan.serve.responses.history import add_items
from farspan.serve.responses.tools import Callee, Tools, is_web_search

MAX_TOP_LOGPROBS = 20

_SUMMARIES = ("auto", "concise", "detailed")
_STORED = ("previous_response_id", "conversation", "background", "prompt")
_NO_EFFECT = (
    *("user", "safety_identifier", "client_metadata", "service_tier", "stream_options", "store"),
    *("prompt_cache_key", "prompt_cache_retention"),
    "max_tool_calls",  # It counts only the calls of hosted tools.
)
# A response repeats these, and has these values for those that were left out.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_logprobs": 0,
}
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
}


@dataclass(frozen=True)
class Presentation:
    """What the answer needs to know of the request."""

    echo: Json  # members of the response
    callees: dict[str, Callee]
    summarises: bool  # The reasoning is sent as its own summary.
    top_logprobs: int | None  # None without log-probabilities
    timings_per_token: bool


def translate(fields: Fields) -> tuple[ChatRequest, Presentation]:
    _refuse_stored_state(fields)
    echo = {name: idle if fields.peek(name) is None else fields.peek(name) for name, idle in _ECHOED.items()}
    given_tools: list[Json] = fields.take("tools", objects, [])
    echo["tools"] = [tool for tool in given_tools if not is_web_search(tool.get("type"))]
    tools = Tools()
    tools.declare(parts("tools", given_tools))
    turns = _take_turns(fields, tools)

    reasoning = take_part(fields, "reasoning")
    effort = reasoning.take("effort", one_of, None, among=EFFORTS)
    summaries = [reasoning.take(key, one_of, "", among=_SUMMARIES) for key in ("summary", "generate_summary")]
    if reasoning.take("context", one_of, "", among=["auto", "all_turns", "current_turn"]) == "current_turn":
        turns.forget_earlier_reasoning()
    reasoning.finish()

    included: list[str] = fields.take("include", texts, [])
    top = fields.take("top_logprobs", _checks.integer, 0, low=0, high=MAX_TOP_LOGPROBS)
    logprobs = top if top or "message.output_text.logprobs" in included else None
    request = ChatRequest(
        model=fields.take("model", _checks.text, ""),
        messages=turns.messages(),
        use=tools.take_use(fields),
        variables=take_variables(fields, {"reasoning_effort": effort}),
        sampling=fields.sampling() | {"logprobs": logprobs},
        max_tokens=fields.take("max_output_tokens", _checks.integer, None, low=1),
        answer=fields.take("text", _answer_shape, None),
        cache_salt=fields.take("cache_salt", _checks.text, ""),
        stream=fields.take("stream", _checks.boolean, False),
        reports_progress=fields.take("return_progress", _checks.boolean, False),
        names=_NAMES,
    )
    is_timed = fields.take("timings_per_token", _checks.boolean, False)
    _finish(fields)
    return request, Presentation(echo, tools.callees, any(summaries), logprobs, is_timed)


def _refuse_stored_state(fields: Fields) -> None:
    for name in _STORED:
        if fields.peek(name):
            message = f"{name} is not supported, since the server stores nothing; send all items in input"
            raise ApiError(400, message, param=name, code="unsupported_parameter")
    skip(fields, *_STORED)


def _take_turns(fields: Fields, tools: Tools) -> Turns:
    turns = Turns()
    turns.add_text("system", fields.take("instructions", _checks.text, ""))
    if isinstance(given := fields.need("input", text_or_parts), str):
        turns.add_text("user", given)
    else:
        add_items(given, turns, tools)
    return turns


def _answer_shape(name: str, value: object) -> NewGrammar | None:
    """A schema is enforced with or without `strict`."""
    text = Part(name, value)
    skip(text, "verbosity")
    shape = text.take("format", Part, None)
    text.finish()
    if shape is None:
        return None
    kind = shape.need("type", one_of, among=["text", "json_object", "json_schema"])
    schema = shape.need("schema", mapping) if kind == "json_schema" else {"type": "object"}
    skip(shape, "name", "description", "strict")
    shape.finish()
    return None if kind == "text" else functools.partial(Grammar.of_schema, f"{shape.path}.schema", schema)


def _finish(fields: Fields) -> None:
    """Takes what cannot change the answer, and refuses the rest."""
    fields.take("metadata", mapping, None)
    fields.take("truncation", one_of, "", among=["auto", "disabled"])  # A prompt that fits is never cut.
    caching = take_part(fields, "prompt_cache_options")
    skip(caching, "mode", "ttl")
    caching.finish()
    skip(fields, *_NO_EFFECT)
    fields.finish()
