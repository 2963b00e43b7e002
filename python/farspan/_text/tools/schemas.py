"""What a tool's schema says about one argument, for formats whose values do not show their type."""

from dataclasses import dataclass

from farspan._text.constraints.schema import Schema, resolve

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
_TYPE_OF = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
}
# These say nothing about which values are valid.
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
# References may form a cycle, or double at each level, and a reply is read on the server's event loop.
_MAX_VISITS = 1000
_MAX_ITEMS = 100_000  # the keywords, alternatives and constants of all the visits


@dataclass(frozen=True)
class Argument:
    """The alternatives that a schema allows. Each has one type, and no reference or annotation."""

    branches: list[Schema]
    is_exact: bool  # Otherwise the branches allow more than the schema.

    @property
    def types(self) -> frozenset[str]:
        return frozenset(branch["type"] for branch in self.branches)

    @property
    def is_quoted(self) -> bool:
        """Whether a grammar has to have it written as JSON, even if it is a string."""
        return not (self.is_exact and all(map(_can_stand_bare, self.branches)))


def rules_of(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS and key[:2] != "x-"}


def argument_of(parameters: object, key: str) -> Argument:
    """`parameters` is the schema of all of a tool's arguments. It need not be valid."""
    objects = [one for one in alternatives(parameters, parameters).branches if one["type"] == "object"]
    named = [
        one["properties"][key]
        for one in objects
        if isinstance(one.get("properties"), dict) and key in one["properties"]
    ]
    others = [one.get("additionalProperties", True) for one in objects]
    argument = alternatives({"anyOf": named or others}, parameters)
    return argument if argument.branches else alternatives(True, parameters)


def alternatives(schema: object, root: object) -> Argument:
    branches: list[Schema] = []
    is_exact, items = True, 0
    waiting: list[tuple[object, Schema]] = [(schema, {})]  # a schema, and the rules beside its reference
    for _ in range(_MAX_VISITS):
        if not waiting:
            return Argument(branches, is_exact)
        part, beside = waiting.pop()
        if part is False:
            continue
        own = rules_of(part) if isinstance(part, dict) else {}
        is_exact &= isinstance(part, dict) or part is True
        is_exact &= all(_is_same(own[key], beside[key]) for key in own.keys() & beside.keys())
        rules = beside | own
        items += len(part) if isinstance(part, dict) else 0
        items += sum(len(value) if isinstance(value, list) else 1 for value in rules.values())
        if items > _MAX_ITEMS:
            break
        if "$ref" in rules:
            waiting.append((resolve(rules.pop("$ref"), root), rules))
        elif kind := next(
            (one for one in ("anyOf", "oneOf", "allOf") if isinstance(rules.get(one), list)), ""
        ):
            options = rules.pop(kind)
            is_exact &= kind == "anyOf" or len(options) == 1
            if kind == "allOf" and len(options) > 1:  # One of them is enough to tell the type.
                options = [
                    min(
                        options, key=lambda one: not (isinstance(one, dict) and one.keys() & {"type", "$ref"})
                    )
                ]
            waiting += [(option, rules) for option in reversed(options)]
        else:
            branches += _by_type(rules)
    return Argument(_by_type({}), is_exact=False)


def _is_same(one: object, other: object) -> bool:
    """Python takes True for 1. Lists and objects may be large, so only those of strings are compared."""
    if isinstance(one, list):
        return all(isinstance(item, str) for item in one) and one == other
    return one is other or (not isinstance(one, dict) and type(one) is type(other) and one == other)


def _by_type(rules: Schema) -> list[Schema]:
    given = rules.get("type")
    types = [one for one in TYPES if one in (given if isinstance(given, list) else [given])] or list(TYPES)
    if "const" in rules and "enum" not in rules:
        rules = {key: value for key, value in rules.items() if key != "const"} | {"enum": [rules["const"]]}
    if not isinstance(values := rules.get("enum"), list):
        return [rules | {"type": one} for one in types]
    listed = {one: [value for value in values if _has_type(value, one)] for one in types}
    return [rules | {"type": one, "enum": own} for one, own in listed.items() if own]


def _has_type(value: object, name: str) -> bool:
    own = _TYPE_OF.get(type(value), "object")
    return own == name or (own, name) == ("integer", "number")


def _can_stand_bare(branch: Schema) -> bool:
    """A bare text may read as a number or a constant, so any of those must do if its type is allowed."""
    rules = branch.keys() - {"type"}
    if branch["type"] == "string":
        return rules <= {"enum"} or rules <= {"minLength", "maxLength"}
    return branch["type"] in ("array", "object") or not rules or (branch["type"], rules) == ("null", {"enum"})
