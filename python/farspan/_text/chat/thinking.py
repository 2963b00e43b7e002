"""The switch that has a model reason before it answers, in each engine's spelling."""

from collections.abc import Mapping
from typing import Any

from farspan import _checks

SWITCHES = ("enable_thinking", "thinking", "thinking_mode")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def wants_thinking(variables: Mapping[str, Any]) -> bool | None:
    """None if the variables do not say."""
    mode = variables.get("thinking_mode")
    if mode not in (None, "chat", "thinking"):
        _checks.refuse("thinking_mode", "'chat' or 'thinking'", mode)
    wishes = {
        name: _checks.optional(_checks.boolean, name, variables.get(name))
        for name in ("enable_thinking", "thinking")
    }
    wishes["thinking_mode"] = None if mode is None else mode == "thinking"
    wishes["reasoning_effort"] = False if variables.get("reasoning_effort") == "none" else None
    given = {name: wish for name, wish in wishes.items() if wish is not None}
    if len(set(given.values())) > 1:
        raise ValueError(f"{' and '.join(given)} disagree; give only one")
    return next(iter(given.values()), None)


def efforts_near(effort: str) -> list[str]:
    """The efforts that have a model reason, the nearest first. Of two as near, the higher comes first."""
    return sorted(EFFORTS[:0:-1], key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(effort)))


def switches(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "thinking": on, "thinking_mode": "thinking" if on else "chat"}
