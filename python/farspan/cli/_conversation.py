"""What a line of `chat` does: it is a command, or a turn for the model."""

import argparse
import dataclasses
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from farspan import LLM
from farspan._documents.document import Document
from farspan._documents.text import printable
from farspan.cli import _transcript
from farspan.cli._answer import show_answer, start_answer
from farspan.cli._context import Demand, NoRoom, limits_of, require_room_for, subject_of
from farspan.cli._input import is_stdin, read_files
from farspan.cli._output import print_note
from farspan.cli._prompt import PromptWriter
from farspan.cli._transcript import Transcript

_KEYS = """\
//TEXT         sends /TEXT to the model
At a terminal, Ctrl-C stops an answer, Ctrl-D leaves, and a line that ends in \\ goes on."""


class _Command(NamedTuple):
    act: Callable[[str], None]
    operand: str
    meaning: str


class Conversation:
    """A line that is refused leaves it as it was."""

    def __init__(
        self, llm: LLM, arguments: argparse.Namespace, documents: Sequence[Document], given_system: str | None
    ) -> None:
        self.is_over = False
        self._llm = llm
        self._arguments = arguments
        self._given_system = given_system
        self._opening = self._transcript = Transcript(arguments.system, documents=tuple(documents))
        self._commands = {
            "/file": _Command(
                self._add_files, "PATH...", "puts files, folders or patterns before the next turn"
            ),
            "/save": _Command(self._save, "PATH", "writes the conversation and its documents to a file"),
            "/load": _Command(self._load, "PATH", "goes on from a saved conversation, in place of this one"),
            "/clear": _Command(self._clear, "", "starts again, with the documents of the command line"),
            "/help": _Command(self._help, "", "shows this"),
            "/exit": _Command(self._exit, "", "leaves"),
        }
        self._write(Transcript(arguments.system), "")  # refuses a model that cannot chat

    def take(self, line: str) -> None:
        text = line.strip()
        if text.startswith("//"):
            self._answer(line.replace("/", "", 1))
        elif text.startswith("/"):
            self._obey(*text.split(maxsplit=1))
        elif text:
            self._answer(line)

    def _obey(self, name: str, operand: str = "") -> None:
        if (command := self._commands.get(name)) is None:
            raise ValueError(
                f"there is no command {printable(name[:40])}; /help lists them, and a line that begins with "
                "// goes to the model with one slash"
            )
        if bool(operand) != bool(command.operand):
            raise ValueError(f"{name} takes {command.operand or 'nothing after it'}")
        command.act(operand)

    def _answer(self, question: str) -> None:
        transcript = self._transcript
        if self._arguments.sources and not transcript.all_documents:
            raise ValueError("--sources needs a document to point to; give one with /file, --file or --doc")
        prompt = self._fitting_prompt(
            transcript, question, "the context is full: the conversation would have"
        )
        stream = start_answer(self._llm, self._arguments, prompt)
        try:
            show_answer(self._llm, self._arguments, stream)
        finally:
            if stream.output["token_ids"]:  # An interrupted answer stays, as far as it came.
                self._transcript = transcript.answered(question, stream.output["text"])
        if len(prompt) + len(stream.output["token_ids"]) >= min(limits_of(self._llm)):
            advice = "/clear starts again, and /save PATH keeps the conversation for a chat with more room"
            print(f"farspan: the context is full. {advice}", file=sys.stderr)

    def _add_files(self, operand: str) -> None:
        paths = _paths(operand)
        if any(map(is_stdin, paths)):
            raise ValueError("/file must name a file, since the turns come from standard input")
        documents = read_files(self._arguments, paths, earlier=self._transcript.all_documents)
        longer = self._transcript.adding(documents)
        prompt = self._fitting_prompt(longer, "", subject_of(documents))
        self._transcript = longer
        self._note(f"{_counted(len(documents), 'file')} will go before the next turn", prompt)

    def _save(self, operand: str) -> None:
        _transcript.save(self._transcript, _one_path("/save", operand))
        print_note(self._arguments, f"[saved {_describe(self._transcript)}]")

    def _load(self, operand: str) -> None:
        loaded = _transcript.load(_one_path("/load", operand))
        system = loaded.system if self._given_system is None else self._given_system
        transcript = dataclasses.replace(loaded, system=system)
        prompt = self._fitting_prompt(transcript, "", "the saved chat has")
        self._transcript = transcript
        replaced = ", and --system in place of its own" if loaded.system not in (None, system) else ""
        self._note(f"loaded {_describe(transcript)}{replaced}", prompt)

    def _clear(self, _: str) -> None:
        self._transcript = self._opening

    def _help(self, _: str) -> None:
        for name, command in self._commands.items():
            print(f"{name + ' ' + command.operand:15}{command.meaning}", file=sys.stderr)
        print(_KEYS, file=sys.stderr)

    def _exit(self, _: str) -> None:
        self.is_over = True

    def _write(self, transcript: Transcript, question: str) -> list[int]:
        arguments = argparse.Namespace(**vars(self._arguments) | {"system": transcript.system})
        return PromptWriter.of(self._llm, arguments).conversation(transcript.asking(question))

    def _demand(self, prompt: Sequence[int], question: str) -> Demand:
        length, _ = limits_of(self._llm)
        return Demand.of(self._arguments, len(prompt), length, is_asked=bool(question), keeps_room=True)

    def _fitting_prompt(self, transcript: Transcript, question: str, subject: str) -> list[int]:
        prompt = self._write(transcript, question)
        try:
            require_room_for(self._llm, self._arguments, self._demand(prompt, question), subject)
        except NoRoom as refusal:
            raise refusal.saying(self._way_out(transcript, question, refusal)) from None
        return prompt

    def _way_out(self, transcript: Transcript, question: str, refusal: NoRoom) -> str:
        """The steps before the flags are added. /clear is among them only if it makes enough room."""
        new_chat = "a new chat without --doc" if refusal.outgrows_doc else "a new chat"
        if transcript.exchanges != self._transcript.exchanges:
            return f"/load it in {new_chat}, where you"
        if not transcript.exchanges:
            return "" if refusal.outgrows_doc else "start the chat again and"
        move = f"/save PATH and /load it in {new_chat}, where you"
        cleared = self._write(self._opening.adding(transcript.documents), question)
        return (
            f"either /clear, or {move}"
            if self._demand(cleared, question).fits(*limits_of(self._llm))
            else move
        )

    def _note(self, done: str, prompt: Sequence[int]) -> None:
        room = min(limits_of(self._llm))
        print_note(self._arguments, f"[{done}; {len(prompt):,} of {room:,} tokens are taken]")


def _paths(operand: str) -> list[str]:
    """A path that exists needs no quotes. Otherwise the words are split as a shell splits them."""
    if os.path.lexists(os.path.expanduser(operand)):
        return [operand]
    try:
        return shlex.split(operand)
    except ValueError:  # A lone apostrophe is part of a name.
        return [operand]


def _one_path(command: str, operand: str) -> str:
    words = _paths(operand)
    if not (path := words[0] if len(words) == 1 else operand):
        raise ValueError(f"{command} takes PATH")
    return os.path.expanduser(path)


def _describe(transcript: Transcript) -> str:
    turns, files = len(transcript.exchanges), len(transcript.all_documents)
    return f"{_counted(turns, 'turn')} with {_counted(files, 'file')}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
