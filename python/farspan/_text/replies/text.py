"""From generated tokens to marked text: whole characters, and no part of a stop string."""

import copy
import functools
from collections.abc import Collection, Sequence

from farspan._text.chat.prompts import ChatPrompt
from farspan._text.replies.detokenizer import Detokenizer
from farspan._text.replies.stops import StopStrings
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.markers import DSML, END_THINK, SPARE_STAND_INS, THINK, ControlTokens


class ReplyText:
    """The text of one reply.

    A stop string with a control token applies everywhere. In a chat, other stop strings skip the reasoning.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        *,
        skip_special_tokens: bool,
        shown_tokens: Collection[int] = (),
        keeps_stop: bool = False,
    ) -> None:
        self._keeps_stop = keeps_stop
        self._vocabulary, self._control = tokenizer.vocabulary, tokenizer.vocabulary.control
        self._detokenizer = Detokenizer(
            tokenizer, prompt, skip_special_tokens=skip_special_tokens, shown_tokens=shown_tokens
        )
        skipped = self._vocabulary.special_ids if skip_special_tokens and stops else frozenset()
        search = _prepare_search(self._control, tuple(stops), skipped, frozenset(shown_tokens))
        self._hidden, self._without_hidden = search.hidden, search.without_hidden
        self._everywhere, self._in_answer = copy.copy(search.everywhere), copy.copy(search.in_answer)
        last_marker = (
            prompt.last_marker if search.needs_answer and isinstance(prompt, ChatPrompt) else END_THINK
        )
        self._reasoning = _Reasoning(last_marker, search.spell(THINK), search.spell(END_THINK))

    @property
    def stop_string(self) -> str:
        """The one that has ended the text, if any."""
        found = self._in_answer.found or self._everywhere.found
        for token, stand_in in self._hidden.items():
            found = found.replace(stand_in, self._control.by_id[token])
        return self._control.unmark(found)

    def add(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """Returns the marked text that a token adds. `token` is None if it has no text, as a stop token."""
        text = "" if token is None else self._text_of(token)
        text = self._everywhere.add(text + self._detokenizer.flush() if last else text, may_stop=may_stop)
        if last := last or bool(self._everywhere.found):
            text += self._everywhere.found if self._keeps_stop else ""
            text += self._everywhere.flush()
        reasoning, answer = self._reasoning.split(text, last=last)
        if self._hidden:
            reasoning, answer = (part.translate(self._without_hidden) for part in (reasoning, answer))
        answer = self._in_answer.add(answer, may_stop=may_stop)
        answer += self._in_answer.found if self._keeps_stop else ""
        return reasoning + answer + (self._in_answer.flush() if last else "")

    def _text_of(self, token: int) -> str:
        text = self._detokenizer.add(token)
        if token in self._hidden:
            return text + self._hidden[token]
        marker = self._control.by_id.get(token)
        if marker and text.endswith(marker):
            text = text.removesuffix(marker) + self._control.spell(marker)
        # This marker is only a part of a tag, so it also counts within a token that has more of the tag.
        if DSML in text and DSML in (self._vocabulary.piece(token) or ""):
            text = text.replace(DSML, self._control.spell(DSML))
        return text


class _Search:
    """Stop strings, spelled as the reply's text will have them.

    A token that is skipped, but looked for, is one character of that text until the search is over.
    """

    def __init__(
        self, control: ControlTokens, stops: tuple[str, ...], skipped: frozenset[int], shown: frozenset[int]
    ) -> None:
        self._control = control
        named = control.find_marked(control.mark("\0".join([THINK, END_THINK, *stops]))) if skipped else []
        hidden = ({control.ids[token] for _, token, _ in named} & skipped) - shown
        if len(hidden) > len(SPARE_STAND_INS):
            raise ValueError(f"stop may name at most {len(SPARE_STAND_INS)} different special tokens")
        self.hidden = dict(zip(hidden, map(chr, SPARE_STAND_INS), strict=False))
        self.without_hidden = dict.fromkeys(map(ord, self.hidden.values()))
        with_markers, plain = [], []
        for stop in stops:
            if (marked := self.spell(stop)) != stop or THINK in stop or END_THINK in stop:
                with_markers.append(marked)
            else:
                plain.append(stop)
        self.everywhere, self.in_answer = StopStrings(with_markers, control), StopStrings(plain, control)
        self.needs_answer = bool(plain)

    def spell(self, text: str) -> str:
        marked = self._control.spell(text) if text in (THINK, END_THINK) else self._control.mark(text)
        for token, stand_in in self.hidden.items():
            marked = marked.replace(self._control.spell(self._control.by_id[token]), stand_in)
        return marked


# The choices of one request have the same stop strings, and there may be thousands of choices.
_prepare_search = functools.lru_cache(maxsize=4)(_Search)


class _Reasoning:
    """Tells where a reply's answer begins, which is after the reasoning and the line ends that follow it."""

    def __init__(self, last_marker: str, think: str, end_think: str) -> None:
        self._think, self._end_think = think, end_think
        self._state = {"": "start", THINK: "reasoning", END_THINK: "answer"}[last_marker]
        self._held = ""  # at the start, what may begin the reasoning
        self._recent = ""  # the end of the reasoning so far, which may begin </think>

    def split(self, text: str, *, last: bool) -> tuple[str, str]:
        """What comes before the answer, and what belongs to it."""
        start = 0
        if self._state == "start":
            text = self._held = self._held + text
            if (words := text.lstrip()).startswith(self._think):
                self._state = "reasoning"
            elif last or not self._think.startswith(words):
                self._state = "answer"
            else:
                return "", ""
        if self._state == "reasoning":
            _, end, rest = (self._recent + text).partition(self._end_think)
            if not end:
                self._recent = (self._recent + text)[-len(self._end_think) :]
                return text, ""
            self._state, start = "gap", len(text) - len(rest)
        if self._state == "gap":
            start = len(text) - len(text[start:].lstrip("\n"))
            self._state = "answer" if start < len(text) else "gap"
        return text[:start], text[start:]
