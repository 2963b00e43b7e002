"""What `plan` says of a prompt: its tokens, its time, and the flags that it needs."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farspan._documents.document import Document
from farspan._progress import format_speed
from farspan._time_left import foretell
from farspan.cli._context import Demand, subject_of
from farspan.cli._extension import Keywords, options_of, plan_for
from farspan.cli._prompt import PromptWriter


@dataclass(frozen=True)
class Estimate:
    files: int
    prompt_tokens: int
    context: int  # with room for the answer
    flags: list[str]
    advice: str  # empty if no flags are needed
    prefill_seconds: float | None
    decode_speed: float | None

    @classmethod
    def of(
        cls, path: Path, arguments: argparse.Namespace, keywords: Keywords, documents: list[Document]
    ) -> "Estimate":
        plan, question = plan_for(path, keywords, None), arguments.prompt or ""
        length = plan["max_model_len"]
        tokens = len(PromptWriter.without_weights(path, arguments, length).question(documents, question))
        demand = Demand.of(arguments, tokens, length, is_asked=bool(question), keeps_room=bool(documents))
        flags, advice = [], ""
        if not demand.fits(length, plan["kv_capacity_tokens"]):
            remedy = demand.remedy(path, arguments)
            flags, advice = remedy.flags, str(demand.refusal(subject_of(documents), remedy))
        context = demand.wanted if demand.least > length else min(demand.wanted, length)

        prefill, decode = foretell(path, options_of(keywords), tokens) or (None, None)
        return cls(len(documents), tokens, context, flags, advice, prefill, decode)

    def fields(self) -> dict[str, Any]:
        return {
            "files": self.files,
            "prompt_tokens": self.prompt_tokens,
            "flags": self.flags,
            "prefill_seconds": self.prefill_seconds,
            "decode_tokens_per_second": self.decode_speed,
        }

    def lines(self, *, weights_fit: bool) -> list[str]:
        files = f" with {self.files:,} file{'' if self.files == 1 else 's'}" if self.files else ""
        time = "not estimated for a GPU or for several ranks; `farspan bench` measures their speeds"
        if self.prefill_seconds is not None:
            time = (
                f"an estimated {format_duration(self.prefill_seconds)} to the first token, then "
                f"{format_speed(self.decode_speed)}{'' if weights_fit else ', if the disk kept up'}"
            )
        return [f"Prompt   {self.prompt_tokens:,} tokens{files}", f"Time     {time}"]


def format_duration(seconds: float) -> str:
    """With no more digits than an estimate deserves."""
    for unit, size in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:,.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
