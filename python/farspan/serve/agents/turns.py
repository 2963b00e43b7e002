"""Gathers items or blocks into the messages that chat templates take."""

from dataclasses import dataclass, field

from farspan._text.chat.messages import Messages
from farspan.serve.handler import Json

GAP = "\n\n"  # between the texts of one message


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    labels: Json = field(default_factory=dict)

    def message(self) -> Json:
        said = {"reasoning_content": GAP.join(filter(None, self.reasoning)), "tool_calls": self.calls}
        message = {"role": self.role, "content": GAP.join(filter(None, self.texts))}
        return message | {key: value for key, value in (said | self.labels).items() if value}


class Turns:
    """Neighbours of one role become one message, since many templates refuse a role twice in a row."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._names: dict[str, str] = {}  # of the tools, by the ids of their calls

    def add_text(self, role: str, text: str) -> None:
        if text or role != "system":
            self._of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._names[call_id] = name
        function = {"name": name, "arguments": arguments}
        self._of("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        labels = {"tool_call_id": call_id, "name": self._names.get(call_id)}
        self._turns.append(_Turn("tool", [text], labels=labels))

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
