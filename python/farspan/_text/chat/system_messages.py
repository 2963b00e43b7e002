"""System messages for a template that takes one only at the start, or none at all.

A later one is never moved to the start, which would change the tokens of all the turns in between.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from farspan._text.chat.messages import Format, Messages, joined
from farspan._text.chat.probes import shows_in_order
from farspan._text.tokens.markers import ControlTokens


def with_system_anywhere(format: Format) -> Format:
    if not format.shows_all_messages or shows_in_order(
        format, "system", "user", "assistant", "system", "user"
    ):
        return format
    if not shows_in_order(format, "user"):  # It cannot be judged.
        return format
    takes_first = shows_in_order(format, "system", "user")

    def render(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
        opening = list(itertools.takewhile(_is_system, messages)) if takes_first else []
        first = [joined(opening)] if opening else []
        return format.render(first + _within_turns(messages[len(opening) :]), variables, control)

    return dataclasses.replace(format, render=render)


def _is_system(message: Mapping[str, Any]) -> bool:
    """One that also has tools or a response_format is left to the template."""
    return message["role"] == "system" and not (message.get("tools") or message.get("response_format"))


def _within_turns(messages: Messages) -> Messages:
    """Each joins the message of the user or the tool before it, or else after it, or becomes the user's.

    A new turn of the user would have many templates drop the reasoning of the turns before.
    """
    turns: Messages = []
    for is_reply, neighbours in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        group = list(neighbours)
        if is_reply or not any(map(_is_system, group)):
            turns += group
            continue
        hosts = [index for index, message in enumerate(group) if not _is_system(message)]
        if not hosts:
            turns.append(joined(group) | {"role": "user"})
        for host, start, end in zip(hosts, [0, *hosts[1:]], [*hosts[1:], len(group)], strict=False):
            turns.append(group[host] | {"content": joined(group[start:end])["content"]})
    return turns
