"""The parameters that switch, limit and hide a model's reasoning, as each vendor's clients spell them."""

from dataclasses import dataclass, field

from farspan import _checks
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.handler import Json

# Alibaba's, Ollama's, DeepSeek's and Anthropic's, and OpenRouter's.
_SWITCHES = ("enable_thinking", "think", "thinking", "reasoning")


@dataclass
class Reasoning:
    variables: Json = field(default_factory=dict)  # of the template
    budget: int | None = None
    is_hidden: bool = False


def take_reasoning(fields: Fields) -> dict[str, Reasoning]:
    """What each parameter asks for."""
    wishes = {name: fields.take(name, _switch, Reasoning()) for name in _SWITCHES}
    wishes["reasoning_effort"] = fields.take("reasoning_effort", _effort, Reasoning())
    is_shown = fields.take("include_reasoning", _checks.boolean, True)
    wishes["include_reasoning"] = Reasoning(is_hidden=not is_shown)
    return wishes


def one_budget(budget: int | None, wishes: dict[str, Reasoning]) -> int | None:
    """`budget` is the request's thinking_token_budget."""
    for name, wish in wishes.items():
        if budget is None:
            budget = wish.budget
        elif wish.budget not in (None, budget):
            raise ApiError(400, f"{name} gives another budget for reasoning; give only one", param=name)
    return budget


def _effort(name: str, value: object) -> Reasoning:
    return Reasoning({"reasoning_effort": _checks.text(name, value)})


def _switch(name: str, value: object) -> Reasoning:
    """A boolean, a reasoning effort, or an object that holds those."""
    if isinstance(value, str):
        return _effort(name, value)
    if not isinstance(value, dict):
        return Reasoning({"enable_thinking": _checks.boolean(name, value)})
    options = Fields(value, f"{name}.")
    wish = options.take("effort", _effort, Reasoning())
    if (kind := options.take("type", _checks.text, None)) not in (None, "enabled", "disabled"):
        _checks.refuse(f"{name}.type", "'enabled' or 'disabled'", kind)
    if (on := options.take("enabled", _checks.boolean, kind and kind == "enabled")) is not None:
        wish.variables["enable_thinking"] = on
    budget_name = "budget_tokens" if options.peek("max_tokens") is None else "max_tokens"
    budget = options.take(budget_name, _checks.integer, -1, low=-1)
    if budget >= 0 and on is not False and wish.variables.get("reasoning_effort") != "none":
        wish.budget = budget
    wish.is_hidden = options.take("exclude", _checks.boolean, False)
    options.finish()
    return wish
