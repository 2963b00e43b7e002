"""`tools` and `tool_choice`. To the model every kind of tool is a function."""

from dataclasses import dataclass

from farspan import _checks
from farspan._text.tools.use import ToolUse
from farspan.serve.agents.offers import Offer, as_text, function_tool
from farspan.serve.agents.parts import Part, direct_callers, one_of, parts, tool_name
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping
from farspan.serve.handler import Json

SEARCH = "tool_search"  # the type of the tool that finds deferred ones, and its name

_KINDS = ("function", "custom", SEARCH)
_DEFAULT_NAMESPACE = "functions"


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str = ""

    @classmethod
    def named_in(cls, part: Part, kind: str, namespace: str = "") -> "Callee":
        name = SEARCH if kind == SEARCH else part.need("name", tool_name)
        return cls(kind, name, namespace or part.take("namespace", _checks.text, ""))

    @property
    def flat_name(self) -> str:
        """The name that the model knows."""
        is_plain = self.namespace in ("", _DEFAULT_NAMESPACE)
        return self.name if is_plain else f"{self.namespace.rstrip('_')}__{self.name}"


def is_web_search(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith("web_search")


class Tools:
    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # by flat name
        self._offer = Offer()
        self._web_search = ""  # the path of such a tool

    def declare(self, given: list[Part]) -> None:
        """Tools that the conversation begins with."""
        for tool, is_deferred in self._read(given):
            self._offer.add(tool, is_deferred=is_deferred)

    def load(self, given: list[Part]) -> str:
        """Tools that come later. Returns the text that defines them."""
        lines = []
        for tool, _ in self._read(given):
            self._offer.add(tool, is_deferred=True)
            lines.append(self._offer.load(tool["function"]["name"]))
        return "\n".join(lines)

    def take_use(self, fields: Fields) -> ToolUse:
        # Codex CLI offers a web search to every model, so it is refused only where it is all that is asked.
        if self._web_search and not self.callees:
            raise _hosted(self._web_search, "web_search")
        choice, name = fields.take("tool_choice", self._choose, None) or ("auto", None)
        parallel = fields.take("parallel_tool_calls", _checks.boolean, True)
        return self._offer.use(choice, name, parallel=parallel)

    def _read(self, given: list[Part]) -> list[tuple[Json, bool]]:
        """Each function, and whether it is deferred."""
        found = []
        for part in given:
            if is_web_search(part.peek("type")):
                self._web_search = part.path
            elif part.peek("type") == "namespace":
                namespace, about = part.need("name", tool_name), part.take("description", _checks.text, "")
                about = about and f"About the tools of {namespace}: {about}"
                for place, member in enumerate(part.need("tools", parts)):
                    found.append(self._read_one(member, namespace, "" if place else about))
            else:
                found.append(self._read_one(part, "", ""))
        return found

    def _read_one(self, part: Part, namespace: str, about: str) -> tuple[Json, bool]:
        if (kind := part.need("type", _checks.text)) not in _KINDS:
            raise _hosted(part.path, kind)
        if kind == SEARCH:
            part.need("execution", one_of, among=["client"])
        callee = Callee.named_in(part, kind, namespace)
        if self.callees.setdefault(callee.flat_name, callee) != callee:
            message = f"{part.path} and another tool both have the name {callee.flat_name[:100]!r}"
            raise ApiError(400, message, param=f"{part.path}.name")
        description = part.take("description", _checks.text, "")
        if kind == "custom":
            parameters, note = part.take("format", _custom_format, _takes_text())
            is_strict = True  # The call then has its text and nothing else.
        else:
            parameters = part.take("parameters", mapping, {})
            returned = part.take("output_schema", mapping, None)
            note = f"Its result has this schema: {as_text(returned)}" if returned else ""
            is_strict = part.take("strict", _checks.boolean, False)
        is_deferred = part.take("defer_loading", _checks.boolean, False)
        part.take("allowed_callers", direct_callers, None)
        if part.peek("async") is False:
            part.need("async", _checks.boolean)
        part.finish()
        tool = function_tool(callee.flat_name, [description, note, about], parameters, is_strict=is_strict)
        return tool, is_deferred

    def _choose(self, name: str, value: object) -> tuple[str, str | None]:
        """The choice of ToolUse, and the name of the tool that it must call."""
        if not isinstance(value, dict):
            return one_of(name, value, ["auto", "none", "required"]), None
        part = Part(name, value)
        if value.get("type") != "allowed_tools":
            return "required", self._chosen(part)
        mode = part.need("mode", one_of, among=["auto", "required"])
        self._offer.narrow(set(map(self._chosen, part.need("tools", parts))), is_forced=mode == "required")
        return mode, None

    def _chosen(self, part: Part) -> str:
        name = Callee.named_in(part, part.need("type", one_of, among=_KINDS)).flat_name
        if name not in self.callees:
            _checks.refuse(f"{part.path}.name", "the name of one of the tools", name)
        return name


def _hosted(path: str, kind: str) -> ApiError:
    message = (
        f"{path} has the type {kind[:100]!r}, but the server has no tools of its own; "
        "give a tool of the type 'function' or 'custom'"
    )
    return ApiError(400, message, param=f"{path}.type", code="unsupported_parameter")


def _takes_text(note: str = "", **rules: str) -> tuple[Json, str]:
    """The parameters of a custom tool, and what its description gains."""
    text = {"type": "string", **rules}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return parameters, f"Give all of its input as the string `input`.{note}"


def _custom_format(name: str, value: object) -> tuple[Json, str]:
    """A pattern can hold within a JSON string. A Lark grammar cannot, so the model is only shown it."""
    part = Part(name, value)
    if part.need("type", one_of, among=["text", "grammar"]) == "text":
        return _takes_text()
    syntax, definition = (
        part.need("syntax", one_of, among=["lark", "regex"]),
        part.need("definition", _checks.text),
    )
    if syntax == "regex":
        return _takes_text(pattern=f"^(?:{definition})$")
    return _takes_text(f" That string must follow this Lark grammar:\n{definition}")
