"""Tools that come and go during a conversation.

Templates write the tools first, so a change of that list would miss the prefix cache. The list therefore
stays, and a tool that comes later is defined where it comes.
"""

import json
from collections.abc import Iterable

from farspan._text.tools.use import ToolUse
from farspan.serve.errors import ApiError
from farspan.serve.handler import Json


def function_tool(name: str, notes: Iterable[str], parameters: Json | None, *, is_strict: bool) -> Json:
    """A tool in OpenAI's chat form, whose description is the notes."""
    function: Json = {"name": name, "description": "\n\n".join(filter(None, notes))}
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function | ({"strict": True} if is_strict else {})}


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Offer:
    """Each of its dicts holds tools by name."""

    def __init__(self) -> None:
        self.known: dict[str, Json] = {}
        self.allowed: dict[str, Json] = {}  # The model may call these.
        self._listed: dict[str, Json] = {}  # The template writes these.
        self._shown: set[str] = set()

    def add(self, tool: Json, *, is_deferred: bool) -> None:
        name = tool["function"]["name"]
        self.known[name] = tool
        if not is_deferred:
            self._listed[name] = self.allowed[name] = tool
            self._shown.add(name)

    def load(self, name: str) -> str:
        """Lets the model call a known tool, and returns the text that tells it so."""
        tool = self.known[name]
        is_new = name not in self._shown or self.allowed.get(name, tool) != tool
        self.allowed[name] = tool
        self._shown.add(name)
        return f"You can now call this tool: {as_text(tool)}" if is_new else f"You can call the tool {name}."

    def withdraw(self, name: str) -> str:
        self.allowed.pop(name, None)
        return f"You can no longer call the tool {name}."

    def narrow(self, names: set[str], *, is_forced: bool) -> None:
        """Only a forced call is sure to have a grammar. Otherwise the other tools must leave the list."""
        self.allowed = {name: tool for name, tool in self.allowed.items() if name in names}
        if not is_forced:
            self._listed = {name: tool for name, tool in self._listed.items() if name in names}

    def use(self, choice: str, name: str | None, *, parallel: bool) -> ToolUse:
        if name in self.known and name not in self._shown:  # The model must see what it is made to call.
            self.add(self.known[name], is_deferred=False)
        if choice == "required" and not self.allowed:
            raise ApiError(400, "tool_choice asks for a call, but there are no tools", param="tool_choice")
        # Only a list of tools makes a template say how to call one.
        listed = list((self._listed or self.allowed).values())
        try:
            return ToolUse(
                listed, choice if self.allowed else "none", name, parallel, list(self.allowed.values())
            )
        except ValueError as error:
            raise ApiError.bad_request(error, "tool_choice") from None
