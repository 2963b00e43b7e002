"""Translates the body of /v1/messages to a ChatRequest."""

import functools
from dataclasses import dataclass

from farspan import _checks
from farspan._text.chat.messages import Messages, Unsupported
from farspan._text.chat.thinking import SWITCHES
from farspan._text.constraints.grammar import Grammar
from farspan.serve.agents.offers import Offer
from farspan.serve.agents.parts import Part, one_of, parts, skip, take_part, take_variables, texts
from farspan.serve.call import NewGrammar
from farspan.serve.conversation import ChatRequest
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping
from farspan.serve.handler import Json
from farspan.serve.messages.history import History, blocks
from farspan.serve.messages.tools import read_tool, take_use
from farspan.serve.model import ServedModel

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
# Claude Code asks for the last two, which a second model would write. They count as "omitted".
_DISPLAYS = ("summarized", "omitted", "updates", "titles")
_NO_EFFECT = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics")
_NAMES = {
    "stop": "stop_sequences",
    "continue_final_message": "the assistant's prefill",
}


@dataclass(frozen=True)
class _Thinking:
    is_on: bool | None = None
    budget: int | None = None
    is_omitted: bool = False


@dataclass(frozen=True)
class Presentation:
    """What the answer needs to know of the request."""

    max_tokens: int | None  # With 0 the request only fills the prefix cache.
    omits_thinking: bool


def translate(model: ServedModel, fields: Fields) -> tuple[ChatRequest, Presentation]:
    offer = Offer()
    for tool, is_deferred in map(read_tool, fields.take("tools", parts, list[Part]())):
        offer.add(tool, is_deferred=is_deferred)
    history, given = History(offer), fields.need("messages", parts)
    if not given:
        raise ApiError(400, "messages must have at least one message", param="messages")
    history.add_system(fields.take("system", blocks, []))
    history.add_messages(given)
    messages = history.turns.messages()

    config = take_part(fields, "output_config")
    effort = _take_effort(config, given)
    answer = config.take("format", _format, None) or fields.take("output_format", _format, None)
    config.finish()
    thinking = fields.take("thinking", _thinking, _Thinking())
    sampling = fields.sampling() | fields.take("stop_sequences", _stops, Json())
    if thinking.budget is not None:
        sampling["thinking_token_budget"] = thinking.budget

    max_tokens = fields.take("max_tokens", _checks.integer, None, low=0)
    request = ChatRequest(
        model=fields.take("model", _checks.text, ""),
        continues=_ends_in_prefill(messages),
        messages=messages,
        use=take_use(fields, offer),
        variables=_take_variables(model, fields, thinking, effort),
        sampling=sampling,
        max_tokens=1 if max_tokens == 0 else max_tokens,
        answer=answer,
        cache_salt=fields.take("cache_salt", _checks.text, ""),
        stream=fields.take("stream", _checks.boolean, False),
        reports_progress=fields.take("return_progress", _checks.boolean, False),
        names=_NAMES,
    )
    if request.continues and (answer or request.use.choice == "required"):
        param = "output_config.format" if answer else "tool_choice"
        raise ApiError(400, f"{param} shapes a whole reply, so it cannot follow a prefill", param=param)
    fields.take("context_management", _no_edits, None)
    skip(fields, *_NO_EFFECT)
    fields.finish()
    return request, Presentation(max_tokens, thinking.is_omitted)


def _take_variables(model: ServedModel, fields: Fields, thinking: _Thinking, effort: str | None) -> Json:
    if thinking.is_on is False:
        return take_variables(fields, {"enable_thinking": False})
    if thinking.is_on:  # Claude Code asks every model to think.
        own = {"enable_thinking": _has_thinking(model) or None, "reasoning_effort": effort}
        return take_variables(fields, own)
    variables = take_variables(fields, {"reasoning_effort": effort})
    # Unasked, a reply begins with its text, which is where scripts look for it.
    is_unasked = variables.keys().isdisjoint((*SWITCHES, "reasoning_effort"))
    return variables | ({"enable_thinking": False} if is_unasked else {})


def _has_thinking(model: ServedModel) -> bool:
    variables = {"tools": None, "documents": None, "add_generation_prompt": True, "enable_thinking": True}
    try:
        tokenizer = model.tokenizer_for("chat")
        tokenizer.prepare_chat([{"role": "user", "content": "?"}], variables, continues=False)
    except ValueError as error:  # Any other refusal comes again with the whole request.
        return not (isinstance(error, Unsupported) and error.param == "enable_thinking")
    return True


def _ends_in_prefill(messages: Messages) -> bool:
    """An empty prefill is removed."""
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()
    return bool(messages) and messages[-1]["role"] == "assistant"


def _take_effort(config: Part, messages: list[Part]) -> str | None:
    """A system message may change the effort, and the last change holds."""
    effort = config.take("effort", one_of, None, among=_EFFORTS)
    for message in messages:
        if change := message.take("output_config", Part, None):
            effort = change.take("effort", one_of, effort, among=_EFFORTS)
            change.finish()
    return effort


def _thinking(name: str, value: object) -> _Thinking:
    part = Part(name, value)
    kind = part.need("type", one_of, among=["enabled", "adaptive", "disabled"])
    budget = part.take("budget_tokens", _checks.integer, None, low=0) if kind == "enabled" else None
    display = part.take("display", one_of, "summarized", among=_DISPLAYS)
    skip(part, "block_binding")  # A block is not bound to its conversation.
    part.finish()
    return _Thinking(kind != "disabled", budget, display != "summarized")


def _format(name: str, value: object) -> NewGrammar:
    part = Part(name, value)
    part.need("type", one_of, among=["json_schema"])
    schema = part.need("schema", mapping)
    part.finish()
    return functools.partial(Grammar.of_schema, f"{name}.schema", schema)


def _stops(name: str, value: object) -> Json:
    try:
        return Fields({"stop": texts(name, value)}).sampling()
    except ApiError as error:
        raise error.renamed(_NAMES) from None


def _no_edits(name: str, value: object) -> None:
    """The server never edits a history. Claude Code sends the one edit that changes nothing."""
    management = Part(name, value)
    for edit in management.take("edits", parts, list[Part]()):
        keeps_all = edit.peek("keep") in ("all", {"type": "all"})
        if not (keeps_all and edit.need("type", _checks.text).startswith("clear_thinking")):
            message = f"{edit.path} is not supported, since the server does not edit a conversation"
            raise ApiError(400, message, param=edit.path)
    management.finish()
