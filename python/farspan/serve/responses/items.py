"""The items of a response's output, and the events that each is streamed with."""

import abc
import json
import re
import uuid
from collections.abc import Iterator

from farspan.serve.agents.cut_json import arguments_so_far
from farspan.serve.agents.packing import pack
from farspan.serve.handler import Json
from farspan.serve.responses.tools import SEARCH, Callee
from farspan.serve.sums import JsonList

_INPUT_START = re.compile(r'\{"input": "')
_STRING_BODY = re.compile(r'[^"\\]*(?:\\(?:u[0-9a-fA-F]{4}|[^u])[^"\\]*)*')


class Item(abc.ABC):
    """An event is written out before the next is asked for, so it may share `body`."""

    def __init__(self, index: int, id_prefix: str, **members: object) -> None:
        self.body: Json = {"id": f"{id_prefix}_{uuid.uuid4().hex}", **members, "status": "in_progress"}
        self._index = index
        self._texts: list[str] = []

    def open(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.body}
        yield from self._begin()

    def add(self, text: str) -> Iterator[Json]:
        if text:
            self._texts.append(text)
            yield from self._delta(text)

    def close(self, status: str) -> Iterator[Json]:
        text, self._texts = "".join(self._texts), []
        yield from self._end(text)
        self.body["status"] = status
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.body}

    def _event(self, kind: str, **members: object) -> Json:
        place = {"item_id": self.body["id"], "output_index": self._index}
        return {"type": f"response.{kind}", **place, **members}

    def _begin(self) -> Iterator[Json]:
        return iter(())

    def _delta(self, text: str) -> Iterator[Json]:
        return iter(())

    @abc.abstractmethod
    def _end(self, text: str) -> Iterator[Json]:
        """Puts the whole text into `body`."""


class Message(Item):
    def __init__(self, index: int) -> None:
        super().__init__(index, "msg", type="message", role="assistant", content=[])
        self.new_logprobs: list[object] = []  # of the tokens that the next text is made of
        self._logprobs = JsonList()

    def _begin(self) -> Iterator[Json]:
        yield self._event("content_part.added", content_index=0, part=_output_text("", []))

    def _delta(self, text: str) -> Iterator[Json]:
        logprobs, self.new_logprobs = self.new_logprobs, []
        self._logprobs.extend(logprobs)
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _end(self, text: str) -> Iterator[Json]:
        self.body["content"] = [part := _output_text(text, self._logprobs)]
        yield self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
        yield self._event("content_part.done", content_index=0, part=part)


def _output_text(text: str, logprobs: object) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


class Reasoning(Item):
    def __init__(self, index: int, *, is_summary: bool) -> None:
        super().__init__(index, "rs", type="reasoning", summary=[], content=[])
        self._member, self._part_type, self._part_event, self._text_event = (
            ("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")
            if is_summary
            else ("content", "reasoning_text", "content_part", "reasoning_text")
        )
        self._place = {f"{self._member}_index": 0}

    def _begin(self) -> Iterator[Json]:
        part = {"type": self._part_type, "text": ""}
        yield self._event(f"{self._part_event}.added", **self._place, part=part)

    def _delta(self, text: str) -> Iterator[Json]:
        yield self._event(f"{self._text_event}.delta", **self._place, delta=text)

    def _end(self, text: str) -> Iterator[Json]:
        self.body[self._member] = [part := {"type": self._part_type, "text": text}]
        # It is sent unasked, since LangChain keeps no other part of a streamed item.
        self.body["encrypted_content"] = pack(text)
        yield self._event(f"{self._text_event}.done", **self._place, text=text)
        yield self._event(f"{self._part_event}.done", **self._place, part=part)


def new_call(index: int, callee: Callee) -> Item:
    call_id = f"call_{uuid.uuid4().hex[:24]}"
    if callee.kind == SEARCH:
        return _Search(
            index, "tsc", type="tool_search_call", call_id=call_id, execution="client", arguments={}
        )
    named = {"call_id": call_id, "name": callee.name}
    named |= {"namespace": callee.namespace} if callee.namespace else {}
    if callee.kind == "custom":
        return _CustomCall(index, "ctc", type="custom_tool_call", **named, input="")
    return _FunctionCall(index, "fc", type="function_call", **named, arguments="")


class _FunctionCall(Item):
    def _delta(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def _end(self, text: str) -> Iterator[Json]:
        self.body["arguments"] = text
        yield self._event("function_call_arguments.done", name=self.body["name"], arguments=text)


class _CustomCall(Item):
    """The model writes {"input": "..."}, and the client gets the characters of that string."""

    _held = ""  # the arguments that are not decoded yet
    _is_in_string = False

    def add(self, text: str) -> Iterator[Json]:
        self._held += text
        if not self._is_in_string and (start := _INPUT_START.match(self._held)):
            self._held, self._is_in_string = self._held[start.end() :], True
        if self._is_in_string and (body := _STRING_BODY.match(self._held)):
            self._held = self._held[body.end() :]
            yield from super().add(json.loads(f'"{body[0]}"'))

    def _delta(self, text: str) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.delta", delta=text)

    def _end(self, text: str) -> Iterator[Json]:
        self.body["input"] = text
        yield self._event("custom_tool_call_input.done", input=text)


class _Search(Item):
    """Its arguments are an object, and have no events of their own."""

    def _end(self, text: str) -> Iterator[Json]:
        self.body["arguments"] = arguments_so_far(text)
        return iter(())
