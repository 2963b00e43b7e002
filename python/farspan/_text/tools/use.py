"""The tools of one request, and how the model may use them."""

from dataclasses import dataclass, field
from typing import Any

from farspan import _checks
from farspan._text.chat.messages import check_functions, function_of


@dataclass(frozen=True)
class ToolUse:
    tools: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's chat form
    choice: str = "auto"  # With "none" the tools stay in the prompt, but the model cannot open a call.
    name: str | None = None  # the tool to call, with "required"
    parallel: bool = True
    allowed: list[dict[str, Any]] | None = None  # If set, these may be called in place of the listed tools.

    def __post_init__(self) -> None:
        for index, tool in enumerate(check_functions("tools", self.tools)):
            _checks.optional(_checks.boolean, f"tools[{index}].strict", function_of(tool).get("strict"))
        if self.choice not in ("auto", "none", "required"):
            _checks.refuse("tool_choice", "'auto', 'none' or 'required'", self.choice)
        if self.choice == "required" and not self.tools:
            raise ValueError("tool_choice asks for a call, but there are no tools")
        if self.name is not None and self.choice != "required":
            _checks.refuse("tool_choice", "'required' if it names a tool", self.choice)
        if self.name is not None and not self.functions:
            _checks.refuse("tool_choice", "the name of one of the tools", self.name)

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that the model may call, by name. Of two with one name, the last counts."""
        offered = (
            []
            if self.choice == "none"
            else map(function_of, self.tools if self.allowed is None else self.allowed)
        )
        return {one["name"]: one for one in offered if self.name in (None, one["name"])}
