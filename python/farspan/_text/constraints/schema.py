"""Edits a JSON Schema so that all that llguidance allows under it is valid under the original."""

import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

ANY_OBJECT: Schema = {"type": "object"}

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_OF_OBJECTS = {"properties", "required", "minProperties", "items", "enum", "const"}

_MAX_EXACT = 2**53  # llguidance keeps numbers as floats, which round larger integers.
_INWARDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), math.inf),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), -math.inf),
}
# llguidance refuses these keywords, but with these values they say nothing. Zod writes the second.
_IDLE = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def adapt(param: str, schema: Schema, *, is_closed: bool) -> None:
    """A small model invents properties for as long as it may. So objects get only the listed ones where that
    is sure to keep every answer valid and some answer possible, and everywhere if `is_closed`.
    """
    parts = list(_schemas_in(schema))
    may_close = is_closed or not any(map(_combines_objects, parts))
    for part in parts:
        lists_some = part.keys() & {"properties", "patternProperties"}
        if may_close and (_lists_all_it_needs(part) or (is_closed and lists_some)):
            part.setdefault("additionalProperties", False)
        for keyword, idle in _IDLE.items():
            if part.get(keyword) == idle:
                del part[keyword]
        if fault := _inexact_constant(part) or _uncounted_keys(part):
            raise ValueError(f"{param} cannot be enforced: {fault}")
        for keyword, inwards in _INWARDS.items():
            if _is_inexact(bound := part.get(keyword, 0)) and bound.bit_length() < 1000:
                part[keyword] = math.nextafter(bound, inwards)


def resolve(reference: object, root: Any) -> object:
    """None unless it points into the root."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        try:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return root


def lists_required_keys(schema: Schema) -> bool:
    """Whether it has `properties`, and they hold every key in `required`."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return all(isinstance(key, str) and key in listed for key in required)


def _schemas_in(schema: Schema) -> Iterator[Schema]:
    waiting: list[object] = [schema]
    seen: set[int] = set()
    while waiting:
        if not isinstance(part := waiting.pop(), list | dict) or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list):
            waiting += part
            continue
        waiting += [resolve(part.get("$ref"), schema), *map(part.get, _HOLD_SCHEMAS)]
        for keyword in _NAME_SCHEMAS:
            waiting += part[keyword].values() if isinstance(part.get(keyword), dict) else ()
        yield part


def _combines_objects(schema: Schema) -> bool:
    """Whether a value may have to fit two lists of properties, or fit one and not another."""
    joins = schema.keys() & {"$ref", "anyOf"} and schema.keys() & _OF_OBJECTS
    return bool(joins or schema.keys() & {"allOf", "oneOf"} or schema.keys() >= {"$ref", "anyOf"})


def _lists_all_it_needs(schema: Schema) -> bool:
    others = schema.keys() & {"patternProperties", "minProperties", "enum", "const"}
    return bool(schema.get("properties")) and not others and lists_required_keys(schema)


def _is_inexact(value: object) -> bool:
    return isinstance(value, int) and abs(value) > _MAX_EXACT


def _inexact_constant(schema: Schema) -> str:
    for keyword in ("const", "enum"):
        waiting = [schema.get(keyword)]
        while waiting:
            if _is_inexact(value := waiting.pop()):
                return f"{keyword} has an integer beyond 2^53"
            waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return ""


def _uncounted_keys(schema: Schema) -> str:
    """A grammar cannot keep a key that the model chooses from coming twice, and then it counts once."""
    least, required = schema.get("minProperties"), schema.get("required")
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if is_open and isinstance(least, int | float) and least > named + 1:
        return "minProperties may be at most one more than the number of required properties"
    return ""
