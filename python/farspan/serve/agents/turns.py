"""Gathers items or blocks into the messages that chat templates take."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from farspan import Document
from farspan._text.chat.messages import Messages
from farspan.serve.handler import Json

GAP = "\n\n"  # between the texts of one message

Said = Sequence[str | Document]  # the paragraphs of a message


@dataclass
class _Turn:
    role: str
    texts: list[str | Document] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    labels: Json = field(default_factory=dict)

    def message(self) -> Json:
        said = {"reasoning_content": GAP.join(filter(None, self.reasoning)), "tool_calls": self.calls}
        message = {"role": self.role, "content": self._content()}
        return message | {key: value for key, value in (said | self.labels).items() if value}

    def _content(self) -> object:
        """A string, unless there are documents."""
        said: list[Any] = list(filter(None, self.texts))
        if all(isinstance(one, str) for one in said):
            return GAP.join(said)
        content: list[Json | Document] = []
        for is_text, run in itertools.groupby(said, lambda one: isinstance(one, str)):
            group = list(run)
            content += [{"type": "text", "text": GAP.join(group)}] if is_text else group
        return content


class Turns:
    """Neighbours of one role become one message, since many templates refuse a role twice in a row."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._names: dict[str, str] = {}  # of the tools, by the ids of their calls

    def add_text(self, role: str, *said: str | Document) -> None:
        if any(said) or role != "system":
            self._of(role).texts += said

    def add_reasoning(self, text: str) -> None:
        if text:
            self._of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._names[call_id] = name
        function = {"name": name, "arguments": arguments}
        self._of("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, *said: str | Document) -> None:
        labels = {"tool_call_id": call_id, "name": self._names.get(call_id)}
        self._turns.append(_Turn("tool", list(said), labels=labels))

    def forget_earlier_reasoning(self) -> None:
        """Only the replies since the user last spoke keep theirs."""
        asked = max((place for place, turn in enumerate(self._turns) if turn.role == "user"), default=0)
        for turn in self._turns[:asked]:
            turn.reasoning.clear()

    def messages(self) -> Messages:
        return [turn.message() for turn in self._turns]

    def _of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
