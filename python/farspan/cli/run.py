"""Answers one prompt, through the model's chat template if it has one."""

import argparse

from farspan._documents.document import Document
from farspan.cli._answer import add_answer_arguments, check_sampling, show_answer, start_answer
from farspan.cli._context import open_model_for
from farspan.cli._input import (
    NO_STDIN_FLAG,
    add_file_arguments,
    is_typed,
    read_files,
    read_question,
    refuse_text_beside_tokens,
)
from farspan.cli._model import add_model_arguments
from farspan.cli._prompt import PromptWriter, wants_chat
from farspan.cli._stored import add_doc_argument, open_stored, restore_stored
from farspan.cli._values import list_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: --file, or standard input")
    add_file_arguments(parser)
    add_doc_argument(parser)
    parser.add_argument("--no-stdin", **NO_STDIN_FLAG)
    parser.add_argument("--tokens", type=list_of(int), metavar="ID,...", help="token ids in place of text")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_sampling(arguments)
    if wants_chat(arguments) and (arguments.raw or arguments.tokens):
        raise ValueError(
            "--system, --think and --sources need the chat template, which --raw and --tokens leave out"
        )
    if arguments.tokens:
        if arguments.doc is not None:
            raise ValueError("--tokens takes the place of the prompt and --doc; give only one")
        refuse_text_beside_tokens(arguments)
    stored = open_stored(arguments)
    documents, question = ([], "") if arguments.tokens else _read_question(arguments, stored)
    documents = [*stored, *documents]
    if arguments.sources and not documents:
        raise ValueError("--sources needs a document to point to; give one with --file or --doc")

    with open_model_for(arguments, documents, question) as llm:
        restore_stored(llm, arguments)
        prompt = arguments.tokens or PromptWriter.of(llm, arguments).question(documents, question)
        show_answer(llm, arguments, start_answer(llm, arguments, prompt))
    return 0


def _read_question(arguments: argparse.Namespace, stored: list[Document]) -> tuple[list[Document], str]:
    documents, question = read_question(arguments, stored)
    if not documents and question is None and not arguments.no_stdin and not is_typed():
        read_files(arguments, ["-"])  # Its error says whether it is closed or empty.
    if not documents and not question:
        raise ValueError("the prompt is empty; give it as PROMPT, with --file or on standard input")
    return documents, question or ""
