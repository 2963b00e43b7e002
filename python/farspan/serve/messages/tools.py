"""`tools` and `tool_choice`."""

from farspan import _checks
from farspan._text.tools.use import ToolUse
from farspan.serve.agents.offers import Offer, as_text, function_tool
from farspan.serve.agents.parts import Part, direct_callers, one_of, skip, tool_name
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping, objects
from farspan.serve.handler import Json

_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def read_tool(part: Part) -> tuple[Json, bool]:
    """The function, and whether it is deferred."""
    if (kind := part.take("type", _checks.text, "custom")) != "custom":
        message = (
            f"{part.path} has the type {kind[:100]!r}, but the server has no tools of its own; "
            "give a tool with an input_schema"
        )
        raise ApiError(400, message, param=f"{part.path}.type")
    name, description = part.need("name", tool_name), part.take("description", _checks.text, "")
    inputs: list[Json] = part.take("input_examples", objects, [])
    examples = [f"An example of its input: {as_text(one)}" for one in inputs]
    schema, is_strict = part.need("input_schema", mapping), part.take("strict", _checks.boolean, False)
    is_deferred = part.take("defer_loading", _checks.boolean, False)
    part.take("allowed_callers", direct_callers, None)
    skip(part, "cache_control", "eager_input_streaming")
    part.finish()
    return function_tool(name, [description, *examples], schema, is_strict=is_strict), is_deferred


def take_use(fields: Fields, offer: Offer) -> ToolUse:
    choice = fields.take("tool_choice", Part, Part("tool_choice", {"type": "auto"}))
    kind = choice.need("type", one_of, among=list(_CHOICES))
    name = choice.need("name", tool_name) if kind == "tool" else None
    is_single = choice.take("disable_parallel_tool_use", _checks.boolean, False)
    choice.finish()
    return offer.use(_CHOICES[kind], name, parallel=not is_single)
