"""The forms in which a prompt may be given."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from farspan import _checks
from farspan._text.chat.prompts import ChatPrompt


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: Sequence[int]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt


def list_prompts(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | ChatPrompt | Mapping):
        return [prompts]  # type: ignore[list-item]  # unpack_prompt checks a dict's keys.
    if not _checks.is_list(prompts):
        _checks.refuse("prompts", "a list of strings, of lists of token ids or of dicts", prompts)
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def unpack_prompt(prompt: Any) -> tuple[str | Sequence[int], str]:
    """The text or the ids, and the salt. As in vLLM, a text beside ids only describes them."""
    if not isinstance(prompt, Mapping):
        return prompt, ""
    given = {name: value for name, value in prompt.items() if value is not None}
    salt = _checks.text("cache_salt", given.pop("cache_salt", ""))
    text, ids = given.pop("prompt", None), given.pop("prompt_token_ids", None)
    if given:
        raise ValueError(f"a prompt's {next(iter(given))} is not supported")
    if ids is None and text is None:
        _checks.refuse("prompt", "a dict with prompt or prompt_token_ids", prompt)
    if ids is None:
        return _checks.text("prompt", text), salt
    return ids if isinstance(ids, ChatPrompt) else _checks.token_ids("prompt_token_ids", ids), salt
