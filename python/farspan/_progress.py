"""Speeds, and the bars or lines that show them on standard error."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

_PREFILL_FORMAT = "prefill {percentage:3.0f}%|{bar}| {n:,}/{total:,} tokens [{elapsed}<{remaining}{postfix}]"
_DECODE_FORMAT = "decode  {n:,} tokens [{elapsed}{postfix}]"
_LINE_SECONDS = 10


@dataclass
class Speeds:
    """A step that holds any prompt tokens counts as prefill. Tokens from the prefix cache do not count."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0

    def add_step(self, seconds: float, *, prompt_tokens: int, generated_tokens: int) -> None:
        if prompt_tokens:
            self.prefill_tokens += prompt_tokens
            self.prefill_seconds += seconds
        else:
            self.decode_tokens += generated_tokens
            self.decode_seconds += seconds

    @property
    def prefill(self) -> float | None:
        """Tokens a second, or None if there were none."""
        return self.prefill_tokens / self.prefill_seconds if self.prefill_tokens else None

    @property
    def decode(self) -> float | None:
        return self.decode_tokens / self.decode_seconds if self.decode_tokens else None


def format_speed(tokens_per_second: float | None) -> str:
    if tokens_per_second is None:
        return "-"
    return f"{tokens_per_second:,.{0 if tokens_per_second >= 100 else 1}f} tokens/s"


class _Lines:
    """Replaces the bar in a log, where every redraw would stay. Its lines grow rarer as time goes on."""

    def __init__(self, bar_format: str, total: int | None, initial: int) -> None:
        self.bar_format = bar_format
        self._total = total or 0
        self._initial = self._count = self._written = initial
        self._notes = ""
        self._start = time.monotonic()
        self._due: float = _LINE_SECONDS

    def set_postfix_str(self, notes: str, *, refresh: bool) -> None:
        self._notes = notes

    def update(self, tokens: int) -> None:
        self._count += tokens
        if time.monotonic() - self._start >= self._due:
            self._write()

    def close(self) -> None:
        if self._count != self._written:
            self._write()

    def _write(self) -> None:
        from tqdm import tqdm  # slow to import

        elapsed = time.monotonic() - self._start
        line = tqdm.format_meter(
            self._count,
            self._total,
            elapsed,
            bar_format=self.bar_format.replace("|{bar}|", ""),
            postfix=self._notes,
            initial=self._initial,
        )
        print(line, file=sys.stderr, flush=True)
        self._written = self._count
        self._due = elapsed + max(_LINE_SECONDS, elapsed / 10)


class Progress:
    """A bar until every prompt has been read, and then a count of the generated tokens."""

    def __init__(self, *, prompt_tokens: int, requests: int, show_prefill: bool, show_decode: bool) -> None:
        self.unfinished = requests
        self._requests = requests
        self._unread = prompt_tokens
        self._generated = 0
        self._show_decode = show_decode
        is_shown = show_prefill and requests and sys.stderr is not None
        self._bar = _open_bar(_PREFILL_FORMAT, total=prompt_tokens) if is_shown else None

    def advance(
        self,
        speeds: Speeds,
        *,
        prompt_tokens: int,
        generated_tokens: int,
        finished: int,
        seconds_left: float | None = None,
    ) -> None:
        """Without `seconds_left`, the tokens to come are taken to be as quick as those before."""
        was_reading = self._unread > 0
        self._unread -= prompt_tokens
        self._generated += generated_tokens
        self.unfinished -= finished
        if self._bar is None:
            return
        if not was_reading:
            self._show(self._bar, generated_tokens, speeds.decode)
            return
        if seconds_left is not None:
            self._bar.bar_format = _PREFILL_FORMAT.replace("{remaining}", _format_interval(seconds_left))
        self._show(self._bar, prompt_tokens, speeds.prefill)
        if self._unread == 0:
            self.close()
            if self._show_decode and self.unfinished:
                self._bar = _open_bar(_DECODE_FORMAT, initial=self._generated)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _show(self, bar: "tqdm[NoReturn] | _Lines", tokens: int, speed: float | None) -> None:
        notes = [] if speed is None else [format_speed(speed)]
        if self._requests > 1:
            notes.append(f"{self._requests - self.unfinished}/{self._requests} done")
        bar.set_postfix_str(", ".join(notes), refresh=False)
        bar.update(tokens)


def _format_interval(seconds: float) -> str:
    from tqdm import tqdm  # slow to import

    return tqdm.format_interval(round(seconds))


def _open_bar(bar_format: str, *, total: int | None = None, initial: int = 0) -> "tqdm[NoReturn] | _Lines":
    if not sys.stderr.isatty():
        return _Lines(bar_format, total, initial)
    from tqdm import tqdm  # slow to import

    return tqdm(total=total, initial=initial, bar_format=bar_format, miniters=1)
