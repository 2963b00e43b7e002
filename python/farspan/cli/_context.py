"""Refuses a prompt that is too long before the wait, with every change that it needs."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farspan import LLM, SamplingParams
from farspan._documents.document import Document, with_documents
from farspan._documents.text import printable
from farspan._sources import find_config
from farspan.cli import _flags
from farspan.cli._extension import Plan, plan_for
from farspan.cli._model import ENGINE_FLAGS, engine_keywords, load_model
from farspan.cli._prompt import PromptWriter
from farspan.cli._remedies import Remedy, disk_cap, disk_room, find_remedy

# These count tokens. Documents are refused if they leave less than the first two, or a sixteenth of a short
# context. The advice leaves the third, since a model that reasons needs that much.
_QUESTION = 128
_SHORT_ANSWER = 128
_AMPLE_ANSWER = 2048
_TEMPLATE = 2048  # more than a chat template adds to one turn

_READ_AGAIN = "store it again under another name with `farspan read`, and to both commands"


class NoRoom(ValueError):
    """The message names the flags that make room. They come last, so that they can be copied."""

    def __init__(self, problem: str, remedy: Remedy, way: str = "") -> None:
        self.outgrows_doc = remedy.outgrows_doc
        way = way or (_READ_AGAIN if self.outgrows_doc else "")
        super().__init__(" ".join(filter(None, [problem, way, remedy.instruction()])))
        self._parts = problem, remedy

    def saying(self, way: str) -> "NoRoom":
        """The same, with the steps that come before the flags are added."""
        return NoRoom(*self._parts, way)


@dataclass(frozen=True)
class Demand:
    """What a prompt asks of the context. All are counts of tokens."""

    prompt: int
    least: int  # With less room in all, it is refused.
    held: int  # The KV cache must hold these, as far as the length allows.
    wanted: int  # what a refusal advises
    purpose: str

    @classmethod
    def of(
        cls, arguments: argparse.Namespace, prompt: int, length: int, *, is_asked: bool, keeps_room: bool
    ) -> "Demand":
        answer = getattr(arguments, "max_tokens", None)
        question = 0 if is_asked else _QUESTION
        room = min(question + min(answer or _SHORT_ANSWER, _SHORT_ANSWER), length // 16) if keeps_room else 1
        least = prompt + max(room, 1)
        # The engine sets room aside for all of an answer whose length is given.
        held = max(least, prompt + (answer or 0))
        wanted = -(-(prompt + _QUESTION + (answer or _AMPLE_ANSWER)) // 1024) * 1024
        return cls(
            prompt, least, held, wanted, "the answer too" if is_asked else "a question and its answer too"
        )

    def fits(self, length: int, capacity: int) -> bool:
        return self.least <= length and min(self.held, length) <= capacity

    def remedy(self, path: Path, arguments: argparse.Namespace, capacity: int | None = None) -> Remedy:
        given = _flags.given(arguments, ENGINE_FLAGS)
        remedy = find_remedy(path, given, least=self.least, wanted=self.wanted, capacity=capacity)
        if getattr(arguments, "doc", None) is not None and "--context" in remedy.flags:
            remedy.outgrows_doc, remedy.without = True, []  # The overrides are the document's own.
        return remedy

    def refusal(self, subject: str, remedy: Remedy) -> NoRoom:
        remarks = f" ({'; '.join(remedy.remarks)})" if remedy.remarks else ""
        problem = f"{subject} {self.prompt:,} tokens, but {' and '.join(remedy.causes)}"
        return NoRoom(f"{problem}. To have room for {self.purpose}{remarks},", remedy)


def open_model_for(arguments: argparse.Namespace, documents: Sequence[Document], question: str = "") -> LLM:
    """`open_model`, unless the documents leave no room. If the plan shows that, no weights are fetched."""
    keywords = engine_keywords(arguments)
    # No tokenizer makes more tokens than there are bytes, so most prompts need not be counted.
    if "stored" in arguments:
        record, own = arguments.stored
        counted, text = record.tokens, with_documents(documents[len(own) :], question)
    else:
        counted, text = 0, with_documents(documents, question) + (getattr(arguments, "system", None) or "")
    at_most = counted + len(text.encode(errors="replace")) + _TEMPLATE

    def demand(tokens: int, length: int) -> Demand:
        return Demand.of(arguments, tokens, length, is_asked=bool(question), keeps_room=bool(documents))

    tokens = None
    if documents or at_most > 2 * _TEMPLATE:
        with find_config(arguments.model, keywords.get("revision"), with_tokenizer=True) as path:
            plan = _plan_if_possible(path, keywords)
            limits = None if plan is None else (plan["max_model_len"], _most_capacity(plan, keywords))
            if limits and not demand(at_most, limits[0]).fits(*limits):
                writer = PromptWriter.without_weights(path, arguments, limits[0])
                tokens = len(writer.question(documents, question))
                asked = demand(tokens, limits[0])
                if not asked.fits(*limits) and (remedy := asked.remedy(path, arguments)).flags:
                    raise asked.refusal(subject_of(documents), remedy)

    llm = load_model(arguments.model, keywords)
    try:
        length, capacity = limits_of(llm)
        if (documents or question) and not demand(tokens or at_most, length).fits(length, capacity):
            tokens = tokens or len(PromptWriter.of(llm, arguments).question(documents, question))
            require_room_for(llm, arguments, demand(tokens, length), subject_of(documents))
    except BaseException:
        llm.close()
        raise
    return llm


def require_room_for(llm: LLM, arguments: argparse.Namespace, demand: Demand, subject: str) -> None:
    """`subject` begins the refusal, and ends in a verb."""
    length, capacity = limits_of(llm)
    if demand.fits(length, capacity):
        return
    if (remedy := demand.remedy(llm.path, arguments, capacity)).flags:
        raise demand.refusal(subject, remedy)
    # The plan sees no cause, as when the kv_dir cannot be written to. The engine does.
    llm.stream([0] * (min(demand.held, length) - 1), SamplingParams(max_tokens=1)).close()


def require_length(llm: LLM, arguments: argparse.Namespace, tokens: int, subject: str) -> None:
    """The same for a command that makes its own prompts, of so many tokens with their answers."""
    require_room_for(llm, arguments, Demand(tokens, tokens, tokens, tokens, "them"), subject)


def limits_of(llm: LLM) -> tuple[int, int]:
    info = llm.info()
    return info["max_model_len"], info["kv_capacity_tokens"]


def subject_of(documents: Sequence[Document]) -> str:
    if not documents:
        return "the prompt has"
    names = printable(documents[0].name) if len(documents) == 1 else f"the {len(documents)} files"
    return f"with {names} the prompt has"


def _plan_if_possible(path: Path, keywords: dict[str, object]) -> Plan | None:
    """Loading reports a bad config, or finds that the weights' headers make up for it."""
    try:
        return plan_for(path, keywords, None)
    except (ValueError, OSError):
        return None


def _most_capacity(plan: Plan, keywords: dict[str, object]) -> int:
    """An upper bound on the tokens that the KV cache will hold."""
    in_memory: int = plan["kv_capacity_tokens"]
    if "kv_dir" not in keywords or not plan["kv_bytes_per_token"]:
        return in_memory
    on_disk = min(disk_cap(keywords), disk_room(str(keywords["kv_dir"]))) // int(plan["kv_bytes_per_token"])
    return max(in_memory, plan["cache_budget"] // plan["kv_bytes_per_token"]) + on_disk
