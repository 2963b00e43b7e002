"""DSML, the markup in which DeepSeek's models are shown their tools and call them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farspan import _checks

# The models were trained on these words, so not a character of them may change.
_V32_INSTRUCTIONS = """\
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your \
reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and \
objects should use JSON format. The "string" attribute should be set to "true" for string type parameters \
and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a \
thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""

_V4_INSTRUCTIONS = """\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, \
arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""

_INVOKE = re.compile(r'\s*<｜DSML｜invoke\s+name="([^"]*)"\s*>(.*?)</｜DSML｜invoke>', re.DOTALL)
_PARAMETER = re.compile(
    r'\s*<｜DSML｜parameter\s+name="([^"]*)"\s+string="(true|false)"\s*>(.*?)</｜DSML｜parameter>', re.DOTALL
)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Dialect:
    instructions: str
    calls_tag: str

    def write_tools(self, name: str, tools: object) -> str:
        schemas = [to_json(name, function) for _, function in _functions(name, tools)]
        return self.instructions.format("\n".join(schemas))

    def write_calls(self, calls: list[Call]) -> str:
        return _block(self.calls_tag, "", [_write_call(call) for call in calls])


V32 = Dialect(_V32_INSTRUCTIONS, "function_calls")
V4 = Dialect(_V4_INSTRUCTIONS, "tool_calls")


def read_calls(name: str, calls: object) -> list[Call]:
    return [
        Call(str(call.get("id", "")), function["name"], _read_arguments(name, function.get("arguments")))
        for call, function in _functions(name, calls)
    ]


def read_invocations(body: str) -> list[tuple[str, dict[str, Any]]]:
    """The names and arguments in a block that a model wrote. Raises ValueError if it is malformed."""
    return [
        (
            name,
            {
                key: text if is_string == "true" else json.loads(text)
                for key, is_string, text in _elements(_PARAMETER, inner)
            },
        )
        for name, inner in _elements(_INVOKE, body)
    ]


def _elements(element: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    found, end = [], 0
    while match := element.match(text, end):
        found.append(match.groups())
        end = match.end()
    if text[end:].strip():
        raise ValueError(f"not DSML: {text[end:][:80]}")
    return found


def to_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        _checks.refuse(name, "made of values that JSON can hold", value)


def _functions(name: str, items: Any) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Each item with its function, which OpenAI's form wraps and others give bare."""
    if not _checks.is_list(items):
        _checks.refuse(name, "a list", items)
    pairs = []
    for index, item in enumerate(items):
        function = item.get("function", item) if isinstance(item, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            _checks.refuse(f"{name}[{index}]", "a dict whose 'function' has a 'name'", item)
        pairs.append((item, dict(function)))
    return pairs


def _read_arguments(name: str, arguments: object) -> Mapping[str, Any]:
    if isinstance(arguments, Mapping | None):
        return arguments or {}
    if not isinstance(arguments, str):
        _checks.refuse(f"the arguments in {name}", "a dict or its JSON", arguments)
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        parsed = None
    # A model may have written a malformed call, which must not make its conversation unusable.
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _write_call(call: Call) -> str:
    parameters = []
    for key, value in call.arguments.items():
        is_string = isinstance(value, str)
        text = value if is_string else to_json(f"the argument {key} of {call.name}", value)
        attributes = f'name="{key}" string="{str(is_string).lower()}"'
        parameters.append(f"<｜DSML｜parameter {attributes}>{text}</｜DSML｜parameter>")
    return _block("invoke", f' name="{call.name}"', parameters)


def _block(tag: str, attributes: str, lines: list[str]) -> str:
    return "\n".join([f"<｜DSML｜{tag}{attributes}>", "\n".join(lines), f"</｜DSML｜{tag}>"])
