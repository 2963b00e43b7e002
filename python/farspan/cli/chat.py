"""Holds a conversation, a line a turn. Earlier turns come from the prefix cache."""

import argparse
import contextlib
import importlib
import sys
from typing import Any

from farspan import LLM
from farspan._text.chat.messages import Message
from farspan.cli._answer import (
    add_answer_arguments,
    chat_prompt,
    check_sampling,
    refuse_huge_text,
    show_answer,
    start_answer,
)
from farspan.cli._input import FILE_FLAG, is_stdin, is_typed, read_documents, read_lines
from farspan.cli._model import add_model_arguments, open_model
from farspan.cli._output import print_error, print_note

_GREETING = (
    "Ctrl-C stops an answer, /clear starts again, /exit or Ctrl-D leaves. End a line with \\ to go on."
)


class _Conversation:
    def __init__(self, llm: LLM, arguments: argparse.Namespace, document: str | None) -> None:
        self._llm = llm
        self._arguments = arguments
        self._document = document
        self._turns: list[Message] = []
        chat_prompt(llm, arguments, [{"role": "user", "content": ""}])  # refuses before anything is typed

    def take(self, line: str) -> bool:
        """Returns whether the conversation goes on."""
        command = line.strip()
        if command == "/clear":
            self._turns.clear()
        elif command and command != "/exit":
            self._answer(line)
        return command != "/exit"

    def _answer(self, line: str) -> None:
        text = f"{self._document}\n\n{line}" if self._document and not self._turns else line
        refuse_huge_text(self._llm, text)
        turns = [*self._turns, {"role": "user", "content": text}]
        stream = start_answer(self._llm, self._arguments, chat_prompt(self._llm, self._arguments, turns))
        try:
            show_answer(self._llm, self._arguments, stream)
        finally:
            if stream.output["token_ids"]:  # an interrupted answer stays, as far as it came
                self._turns = [*turns, {"role": "assistant", "content": stream.output["text"]}]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    file_flag: dict[str, Any] = FILE_FLAG | {"help": "UTF-8 text to put before the first turn; takes several"}
    parser.add_argument("-f", "--file", **file_flag)
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_sampling(arguments)
    if any(map(is_stdin, arguments.file or [])):
        raise ValueError("--file must name a file, since the turns come from standard input")
    document = None if arguments.file is None else read_documents(arguments.file)
    with open_model(arguments) as llm:
        conversation = _Conversation(llm, arguments, document)
        if is_typed():
            print_note(arguments, _GREETING)
            _converse_at_terminal(conversation)
        else:
            for line in read_lines("-"):
                if not conversation.take(line.rstrip("\n")):
                    break
    return 0


def _converse_at_terminal(conversation: _Conversation) -> None:
    """Neither a refused turn nor an interrupted one ends the conversation."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    while (line := _read_turn()) is not None:
        try:
            if not conversation.take(line):
                return
        except ValueError as error:
            print_error(error)
        except KeyboardInterrupt:
            print(file=sys.stderr)


def _read_turn() -> str | None:
    try:
        line = _ask("> ")
        while line.endswith("\\"):
            line = f"{line[:-1]}\n{_ask('. ')}"
    except EOFError:
        print(file=sys.stderr)
        return None
    return line


def _ask(sign: str) -> str:
    if sys.stdout.isatty():
        return input(sign)
    print(sign, end="", file=sys.stderr, flush=True)  # `input` would write it among the results
    return input()
