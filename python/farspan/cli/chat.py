"""Holds a conversation, a line a turn. Earlier turns come from the prefix cache."""

import argparse
import contextlib
import importlib
import sys

from farspan.cli._answer import add_answer_arguments, check_sampling
from farspan.cli._context import open_model_for
from farspan.cli._conversation import Conversation
from farspan.cli._input import add_file_arguments, is_stdin, is_typed, read_files, read_lines
from farspan.cli._model import add_model_arguments
from farspan.cli._output import print_error, print_note
from farspan.cli._stored import add_doc_argument, open_stored, restore_stored

_GREETING = "/help lists the commands. Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_file_arguments(parser)
    add_doc_argument(parser)
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_sampling(arguments)
    if any(map(is_stdin, arguments.file or [])):
        raise ValueError("--file must name a file, since the turns come from standard input")
    system = arguments.system  # --doc sets its own, which must not replace that of a saved chat.
    stored = open_stored(arguments)
    documents = [*stored, *read_files(arguments, earlier=stored)]
    with open_model_for(arguments, documents) as llm:
        conversation = Conversation(llm, arguments, documents, system)
        restore_stored(llm, arguments)
        if is_typed():
            print_note(arguments, _GREETING)
            _converse_at_terminal(conversation)
        else:
            for line in read_lines():
                conversation.take(line.rstrip("\n"))
                if conversation.is_over:
                    break
    return 0


def _converse_at_terminal(conversation: Conversation) -> None:
    """Neither a refused line nor an interrupted one ends the conversation."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    while not conversation.is_over and (line := _read_turn()) is not None:
        try:
            conversation.take(line)
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:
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
