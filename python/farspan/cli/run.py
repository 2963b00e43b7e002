"""Answers one prompt, through the model's chat template if it has one."""

import argparse

from farspan import LLM
from farspan.cli._answer import (
    add_answer_arguments,
    chat_prompt,
    check_sampling,
    refuse_huge_text,
    show_answer,
    start_answer,
)
from farspan.cli._input import (
    FILE_FLAG,
    NO_STDIN_FLAG,
    is_typed,
    read_documents,
    read_prompt,
    refuse_text_beside_tokens,
)
from farspan.cli._model import add_model_arguments, open_model
from farspan.cli._values import list_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: --file, or standard input")
    parser.add_argument("-f", "--file", **FILE_FLAG)
    parser.add_argument("--no-stdin", **NO_STDIN_FLAG)
    parser.add_argument("--tokens", type=list_of(int), metavar="ID,...", help="token ids in place of text")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_sampling(arguments)
    wants_chat = arguments.system is not None or arguments.think is not None
    if wants_chat and (arguments.raw or arguments.tokens):
        raise ValueError("--system and --think need the chat template, which --raw and --tokens leave out")
    if arguments.tokens:
        refuse_text_beside_tokens(arguments)
    text = "" if arguments.tokens else _read_prompt(arguments)

    with open_model(arguments) as llm:
        prompt = arguments.tokens or _encode(llm, arguments, text, wants_chat=wants_chat)
        show_answer(llm, arguments, start_answer(llm, arguments, prompt))
    return 0


def _read_prompt(arguments: argparse.Namespace) -> str:
    text = read_prompt(arguments)
    if text is None and not arguments.no_stdin and not is_typed():
        return read_documents(["-"])  # Its error says whether it is closed or empty.
    if not text:
        raise ValueError("the prompt is empty; give it as PROMPT, with --file or on standard input")
    return text


def _encode(llm: LLM, arguments: argparse.Namespace, text: str, *, wants_chat: bool) -> list[int]:
    if llm.tokenizer is None:
        raise ValueError(f"{llm.runner.why_no_tokenizer}. --tokens needs none")
    refuse_huge_text(llm, text)
    is_for_chat = llm.tokenizer.can_chat or llm.modelfile.has_template
    if wants_chat or (is_for_chat and not arguments.raw):
        return chat_prompt(llm, arguments, [{"role": "user", "content": text}])
    return llm.tokenizer.encode(text)
