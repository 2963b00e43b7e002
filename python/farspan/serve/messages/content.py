"""The blocks of a message's content, and the events that they are streamed with."""

import uuid
from collections.abc import Iterator

from farspan.serve.agents.cut_json import arguments_so_far
from farspan.serve.agents.packing import pack
from farspan.serve.conversation import Delta
from farspan.serve.handler import Json

# By the type of a block: the type of its deltas, and the key of their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class Content:
    def __init__(self, *, omits_thinking: bool) -> None:
        self.blocks: list[Json] = []  # those that are closed
        self._omits_thinking = omits_thinking
        self._block: Json = {}  # the one that is open
        self._texts: list[str] = []

    def write(self, delta: Delta) -> Iterator[Json]:
        for piece in delta.calls[:1]:  # One token may end a call and begin what follows it.
            if piece.name is None:
                yield from self._add(piece.arguments)
        if delta.reasoning:
            if self._block.get("type") != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield from self._add(delta.reasoning)
        if delta.content:
            if self._block.get("type") != "text":
                yield from self._open({"type": "text", "text": ""})
            yield from self._add(delta.content)
        for piece in delta.calls:
            if piece.name is not None:
                call_id = f"toolu_{uuid.uuid4().hex[:24]}"
                yield from self._open({"type": "tool_use", "id": call_id, "name": piece.name, "input": {}})
                yield from self._add(piece.arguments)
        if delta.finish:
            yield from self._close()

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._block = block
        yield self._event("start", content_block=dict(block))

    def _add(self, text: str) -> Iterator[Json]:
        self._texts.append(text)
        kind, key = _DELTAS[self._block["type"]]
        if text and not (key == "thinking" and self._omits_thinking):
            yield self._event("delta", delta={"type": kind, key: text})

    def _close(self) -> Iterator[Json]:
        if not (block := self._block):
            return
        text = "".join(self._texts)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = arguments_so_far(text)
        else:  # Clients send back only a block that has a signature.
            shown, hidden = ("", text) if self._omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": pack(hidden)}
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self.blocks.append(block)
        self._block, self._texts = {}, []

    def _event(self, kind: str, **members: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks), **members}
