"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence

from farspan._text.tokens.markers import NO_TOKENS, ControlTokens


class StopStrings:
    """Passes text on up to the first stop string, holding back what may turn out to begin one.

    The text and the stop strings may be marked. A marked token in a stop string matches only that token.
    """

    def __init__(self, stops: Sequence[str], control: ControlTokens = NO_TOKENS) -> None:
        self._unmark = control.unmark
        self._stops = {stop: control.unmark(stop) for stop in stops}
        self._held = ""
        self.found = ""  # the stop string, once there is one

    def add(self, new: str, *, may_stop: bool = True) -> str:
        """Unless `may_stop`, a stop string that ends in the new text is text like any other."""
        if not self._stops:
            return new
        text = self._held + new
        plain = self._unmark(text)
        starts = [(start, stop) for stop in self._stops if (start := self._find(stop, text, plain)) >= 0]
        if starts and may_stop:
            start, stop = min(starts)
            self.found, self._held = stop, ""
            return text[:start]
        safe = next((i for i in range(len(text)) if self._begins_a_stop(plain[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held

    def _find(self, stop: str, text: str, plain: str) -> int:
        spelling, start = self._stops[stop], -1
        while (start := plain.find(spelling, start + 1)) >= 0:
            if all(char in (spelling[at], text[start + at]) for at, char in enumerate(stop)):
                break
        return start

    def _begins_a_stop(self, plain: str) -> bool:
        return any(spelling.startswith(plain) and spelling != plain for spelling in self._stops.values())
