"""DSML, the markup in which DeepSeek's models are shown their tools and call them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from farspan._text.chat.messages import check_functions, function_of
from farspan._text.chat.values import arguments_as_dict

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


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Dialect:
    instructions: str
    calls_tag: str
    mark: Callable[[str], str] = str  # It marks control tokens, and is given only the format's own text.

    def write_tools(self, name: str, tools: object) -> str:
        schemas = [to_json(function_of(tool)) for tool in check_functions(name, tools)]
        return self.mark(self.instructions).format("\n".join(schemas))

    def write_calls(self, calls: list[Call]) -> str:
        return self._element(self.calls_tag, "", _lines(list(map(self._write_call, calls))))

    def _write_call(self, call: Call) -> str:
        parameters = []
        for key, value in call.arguments.items():
            is_string = isinstance(value, str)
            attributes = f' name="{key}" string="{str(is_string).lower()}"'
            parameters.append(self._element("parameter", attributes, value if is_string else to_json(value)))
        return self._element("invoke", f' name="{call.name}"', _lines(parameters))

    def _element(self, tag: str, attributes: str, body: str) -> str:
        start = (
            self.mark(f"<｜DSML｜{tag}") + f"{attributes}>" if attributes else self.mark(f"<｜DSML｜{tag}>")
        )
        return start + body + self.mark(f"</｜DSML｜{tag}>")


V32 = Dialect(_V32_INSTRUCTIONS, "function_calls")
V4 = Dialect(_V4_INSTRUCTIONS, "tool_calls")


def read_call(call: dict[str, Any]) -> Call:
    function = function_of(call)
    return Call(str(call.get("id", "")), function["name"], arguments_as_dict(function.get("arguments")))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _lines(lines: list[str]) -> str:
    return "\n" + "\n".join(lines) + "\n"
