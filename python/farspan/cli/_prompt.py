"""From a command's documents, question or conversation to token ids."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from farspan import LLM, _checks
from farspan._documents.document import Document, as_plain_text, with_documents
from farspan._llm import _open_tokenizer
from farspan._sources import find_tokenizer
from farspan._sources.ollama import modelfile_of
from farspan._text.chat.given_template import read_given_template
from farspan._text.chat.messages import Message
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.long_texts import TooManyTokens, encode_within
from farspan._text.tokens.vocabulary import NoTokenizer
from farspan.cli._flags import switch

_MIN_COUNTED_TOKENS = 2**20
_COUNTED_LENGTHS = 8  # Counting gives up at so many times the model's length.


def add_template_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--think", **switch("reason before answering; default: as the chat template has it"))


def user_turn(documents: Sequence[Document], question: str) -> Message:
    # Python gives bytes that are not UTF-8 as surrogates, which a message would turn into U+FFFD.
    _checks.text("the prompt", question)
    parts = [*documents, {"type": "text", "text": question}]
    return {"role": "user", "content": parts if documents else question}


@dataclass(frozen=True)
class PromptWriter:
    """It reads `system`, `think` and `raw` from the arguments, of which any may be absent."""

    arguments: argparse.Namespace
    tokenizer: Tokenizer | None
    why_no_tokenizer: str
    has_go_template: bool
    model_len: int

    @classmethod
    def of(cls, llm: LLM, arguments: argparse.Namespace) -> "PromptWriter":
        reason, length = llm.runner.why_no_tokenizer, llm.info()["max_model_len"]
        return cls(arguments, llm.tokenizer, reason, llm.modelfile.has_template, length)

    @classmethod
    def without_weights(cls, path: Path, arguments: argparse.Namespace, model_len: int) -> "PromptWriter":
        """It writes what the loaded model's would. `path` has the model's config and tokenizer."""
        other, template = getattr(arguments, "tokenizer", None), getattr(arguments, "chat_template", None)
        modelfile = modelfile_of(arguments.model)
        try:
            tokenizer = _open_tokenizer(
                path if other in (None, arguments.model) else find_tokenizer(str(other)),
                None if template is None else read_given_template(template),
                modelfile,
            )
        except NoTokenizer as reason:
            return cls(arguments, None, str(reason), modelfile.has_template, model_len)
        return cls(arguments, tokenizer, "", modelfile.has_template, model_len)

    def question(self, documents: Sequence[Document], question: str) -> list[int]:
        """One turn, through the chat template if the model has one."""
        if self.tokenizer is None:
            raise ValueError(f"{self.why_no_tokenizer}. `farspan run --tokens` needs none")
        is_for_chat = self.tokenizer.can_chat or self.has_go_template
        if wants_chat(self.arguments) or (is_for_chat and not getattr(self.arguments, "raw", False)):
            return self.conversation([user_turn(documents, question)])
        # The files of --doc must be written as they were read, whatever follows them.
        first = len(self.arguments.stored[1] if "stored" in self.arguments else documents)
        rest = with_documents(documents[first:], question)
        text = _checks.text("the prompt", as_plain_text(documents[:first], rest))
        return self._encode(self.tokenizer.vocabulary.backend, text, add_special_tokens=True)

    def conversation(self, turns: Sequence[Message]) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"there is no chat template without a tokenizer: {self.why_no_tokenizer}")
        if not self.tokenizer.can_chat:
            problem = "only a Go template, which is not run" if self.has_go_template else "no chat template"
            raise ValueError(
                f"{self.arguments.model} has {problem}; give the original model's hub name as --tokenizer, "
                "or a Jinja file as --chat-template. `farspan run --raw` continues a text without one"
            )
        system = _checks.optional(_checks.text, "--system", getattr(self.arguments, "system", None))
        opening = [] if system is None else [{"role": "system", "content": system}]
        variables = {"tools": None, "documents": None, "add_generation_prompt": True}
        if (think := getattr(self.arguments, "think", None)) is not None:
            variables["enable_thinking"] = think
        chat = self.tokenizer.prepare_chat([*opening, *turns], variables, continues=False)
        return self.tokenizer.encode_chat(chat, self._encode)

    def _encode(
        self, backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False
    ) -> list[int]:
        """Encoding takes hundreds of bytes a character, so a long text is encoded in parts."""
        limit = max(_MIN_COUNTED_TOKENS, _COUNTED_LENGTHS * self.model_len)
        try:
            return encode_within(backend, text, limit, add_special_tokens=add_special_tokens)
        except TooManyTokens as length:
            raise ValueError(
                f"the text has {length}, far past the model's length of {self.model_len}; "
                "give less of it, or take a model with a longer context"
            ) from None


def wants_chat(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, name, None) is not None for name in ("system", "think", "sources"))
