"""Turns `system` and the blocks of `messages` into messages. Labels, such as cache_control, are ignored."""

import re

from farspan import Document, _checks
from farspan._documents.uploads import UNNAMED, file_name
from farspan.serve.agents.offers import Offer
from farspan.serve.agents.packing import unpack
from farspan.serve.agents.parts import Part, one_of, parts, text_or_parts, tool_name
from farspan.serve.agents.turns import GAP, Said, Turns
from farspan.serve.attachments import documents_of
from farspan.serve.errors import ApiError
from farspan.serve.fields import mapping
from farspan.serve.handler import Json
from farspan.serve.messages.tools import read_tool

# Claude Code begins its system prompt with this line for Anthropic's accounts. It differs between
# conversations, so no prefix would be shared.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def blocks(name: str, value: object) -> list[Part]:
    content = text_or_parts(name, value)
    return [Part(name, {"type": "text", "text": content})] if isinstance(content, str) else content


class History:
    def __init__(self, offer: Offer) -> None:
        self.turns = Turns()
        self._offer = offer

    def add_system(self, system: list[Part]) -> None:
        for block in system:
            self.turns.add_text("system", _BILLING_LINE.sub("", self._text(block)))

    def add_messages(self, messages: list[Part]) -> None:
        roles = [one.need("role", one_of, among=["user", "assistant", "system"]) for one in messages]
        asked = max((place for place, role in enumerate(roles) if role == "user"), default=0)
        for place, (role, message) in enumerate(zip(roles, messages, strict=True)):
            if role == "user":
                self._add_question(message.need("content", blocks))
            elif role == "assistant":
                self._add_reply(message.need("content", blocks))
            else:
                lasts = message.take("clear_at", one_of, "never", among=["never", "next_user_message"])
                if lasts == "never" or place > asked:
                    for block in message.take("content", blocks, list[Part]()):
                        self.turns.add_text("system", self._directive(block))

    def _add_question(self, content: list[Part]) -> None:
        """Templates want the results right after their calls, so the user's words come last."""
        words = [block for block in content if block.peek("type") != "tool_result"]
        for block in content:
            if block.peek("type") == "tool_result":
                said = [
                    one for part in block.take("content", blocks, list[Part]()) for one in self._said(part)
                ]
                if block.take("is_error", _checks.boolean, False):
                    opening = said.pop(0) if said and isinstance(said[0], str) else ""
                    said.insert(0, f"The call failed. {opening}")
                self.turns.add_result(block.need("tool_use_id", _checks.text), *said)
        for block in words:
            self.turns.add_text("user", *self._said(block))

    def _add_reply(self, content: list[Part]) -> None:
        for block in content:
            if block.peek("type") == "tool_use":
                call_id, name = block.need("id", _checks.text), block.need("name", tool_name)
                self.turns.add_call(call_id, name, block.need("input", mapping))
            elif block.peek("type") == "thinking":
                self.turns.add_reasoning(_reasoning(block))
            else:
                self.turns.add_text("assistant", *self._said(block))

    def _directive(self, block: Part) -> str:
        """A system message may also add a tool or take one away."""
        if (kind := block.peek("type")) not in ("tool_addition", "tool_removal"):
            return self._text(block)
        tool = block.need("tool", Part)
        if tool.need("type", one_of, among=["tool_reference", "tool_definition"]) == "tool_reference":
            name = tool.need("name", self._known)
        else:
            defined, _ = read_tool(tool.need("definition", Part))
            self._offer.add(defined, is_deferred=True)
            name = defined["function"]["name"]
        return self._offer.load(name) if kind == "tool_addition" else self._offer.withdraw(name)

    def _said(self, block: Part) -> Said:
        return _document(block) if block.peek("type") == "document" else [self._text(block)]

    def _text(self, block: Part) -> str:
        match kind := block.need("type", _checks.text):
            case "text":
                return block.need("text", _checks.text)
            case "tool_reference":
                return self._offer.load(block.need("tool_name", self._known))
            case "search_result":
                return _search_result(block)
            case "image":  # At the last words, Claude Code takes the image out and tries again.
                problem = "is an image, but Farspan reads only text. Could not process image"
            case _:
                problem = f"has the type {kind[:100]!r}, which is not supported there"
        raise ApiError(400, f"{block.path} {problem}", param=block.path)

    def _known(self, name: str, value: object) -> str:
        if tool_name(name, value) not in self._offer.known:
            _checks.refuse(name, "the name of one of the tools", value)
        return str(value)


def _reasoning(block: Part) -> str:
    """Where the text was omitted, the signature holds it."""
    text, signature = block.take("thinking", _checks.text, ""), block.take("signature", _checks.text, "")
    if text or not signature:
        return text
    if (unpacked := unpack(signature)) is None:
        message = f"{block.path}: Invalid `signature` in `thinking` block, since Farspan did not write it"
        raise ApiError(400, message, param=block.path)
    return unpacked


def _document(block: Part) -> Said:
    """Its context is no part of it, and so comes before its heading."""
    _refuse_citations(block)
    context = block.take("context", _checks.text, "")
    if block.peek("source") is None and (attachment := block.peek("attachment")):
        return [context, *documents_of(block.path, attachment)]
    name, source = block.take("title", file_name, "") or UNNAMED, block.need("source", Part)
    if source.peek("type") == "url":
        message = f"{source.path} is a URL, and no URL is opened; send the file as base64"
        raise ApiError(400, message, param=source.path)
    if source.need("type", one_of, among=["base64", "text", "content", "file"]) == "text":
        return [context, Document(name, source.need("data", _checks.text))]
    return [context, Document(name, _joined(source.need("content", blocks)), has_lines=False)]


def _search_result(block: Part) -> str:
    _refuse_citations(block)
    heading = [block.take(key, _checks.text, "") for key in ("title", "source")]
    return GAP.join(filter(None, [*heading, _joined(block.need("content", parts))]))


def _refuse_citations(block: Part) -> None:
    if block.take("citations", mapping, Json()).get("enabled"):
        raise ApiError(400, f"{block.path}.citations is not supported", param=f"{block.path}.citations")


def _joined(content: list[Part]) -> str:
    for part in content:
        part.need("type", one_of, among=["text"])
    return GAP.join(filter(None, (part.need("text", _checks.text) for part in content)))
