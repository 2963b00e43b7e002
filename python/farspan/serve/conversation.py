"""The one request that every chat API is translated to, and the deltas that it is answered with."""

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from farspan import Piece
from farspan._generation import marked_text
from farspan._outputs import Logprobs
from farspan._text.chat.messages import Messages, Unsupported
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.constraints.grammar import Grammar
from farspan._text.replies.parser import ReplyParser
from farspan._text.tools.grammar import reply_grammar
from farspan._text.tools.pieces import CallPiece
from farspan._text.tools.use import ToolUse
from farspan.serve.call import Call, Choice, Settings
from farspan.serve.errors import ApiError
from farspan.serve.handler import Json
from farspan.serve.model import ServedModel, Truncation

_TOOL_BYTES = 8  # about how much memory the tools take, for each character of their JSON


@dataclass(kw_only=True)
class ChatRequest(Settings):
    messages: Messages  # as templates take them: the arguments of a past call are an object
    use: ToolUse = field(default_factory=ToolUse)
    variables: Json = field(default_factory=dict)  # of the template, such as enable_thinking
    continues: bool = False  # The reply goes on from the last message.
    opens_a_turn: bool | None = None  # add_generation_prompt; by default, unless it continues
    adds_special_tokens: bool = False  # as to a plain prompt, beside those of the template
    truncation: Truncation | None = None

    @property
    def is_shaped(self) -> bool:
        return super().is_shaped or self.use.choice == "required"


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]  # A reply that is cut within a call has "length".
    stop: str | int | None  # the stop string or stop token that ended the reply, unless that is EOS


@dataclass(frozen=True)
class Delta:
    """What one token adds to a choice, in the order of the fields. It may add nothing."""

    index: int
    reasoning: str
    content: str
    calls: list[CallPiece]  # The first piece of a call has its name.
    token_id: int
    logprobs: Logprobs | None
    finish: Finish | None


def encode_prompt(model: ServedModel, request: ChatRequest, *, must_fit: bool = True) -> ChatPrompt:
    """A prompt that is only counted need not fit the context."""
    try:
        tokenizer = model.tokenizer_for("chat")
        if not tokenizer.can_chat:
            raise ValueError("this model has no chat template; use /v1/completions")
        opens_a_turn = not request.continues if request.opens_a_turn is None else request.opens_a_turn
        variables = {"documents": None, **request.variables}
        variables |= {"tools": list(request.use.tools), "add_generation_prompt": opens_a_turn}
        chat = tokenizer.prepare_chat(request.messages, variables, continues=request.continues)
        prompt = model.encode_chat(chat, must_fit=must_fit and request.truncation is None)
        if request.adds_special_tokens:
            model.add_special_tokens(prompt)
        if request.truncation is not None:
            request.truncation.apply(prompt)
        return prompt
    except Unsupported as error:
        refusal = ApiError(400, str(error), param=error.param, code="unsupported_parameter")
    except ValueError as error:
        refusal = ApiError.bad_request(error, "messages")
    except ApiError as error:
        refusal = error
    raise refusal.renamed(request.names)


class Conversation(Call):
    """A chat API's subclass parses its body into a ChatRequest, and writes each Delta in its own shape."""

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        super().__init__(model, request)
        prompt = encode_prompt(model, request)
        self._add_choices(prompt, model.markup_tokens)
        self._use = use = request.use
        self.held_bytes += _TOOL_BYTES * len(str(use.tools)) if use.tools else 0
        self._prompt: ChatPrompt | None = prompt  # As a list it is large, so `prepare` lets go of it.
        new_parser = functools.partial(
            ReplyParser, prompt, model.tokenizer_for("chat").vocabulary.control, use
        )
        self._parsers = [new_parser() for _ in self.choices]
        self._callers: set[int] = set()  # the choices that have begun a call
        # Such a reply ends with its first call, so there is no second to drop.
        if use.tools and (use.name is not None or not use.parallel):
            for choice in self.choices:
                choice.reply.is_complete = functools.partial(_is_done_after, new_parser())

    @property
    def may_prepare_slowly(self) -> bool:
        return super().may_prepare_slowly or bool(self._use.tools)

    def prepare(self, key_id: str) -> None:
        super().prepare(key_id)
        self._prompt = None

    def _grammar(self) -> Grammar | None:
        assert self._prompt is not None
        answer, vocabulary = super()._grammar(), self.model.tokenizer_for("chat").vocabulary
        return reply_grammar(self._prompt, vocabulary, self._use, answer, ignores_eos=self._params.ignore_eos)

    def _prompt_of(self, choice: Choice) -> Sequence[int]:
        assert self._prompt is not None
        return self._prompt

    def render(self, index: int, piece: Piece) -> Iterator[Json]:
        choice, reason = self.choices[index], piece.finish_reason
        parts = self._parsers[index].add(
            marked_text(piece), last=reason is not None, is_whole=reason == "stop"
        )
        if parts.reasoning:
            choice.reasoning_tokens = choice.reply.generated_tokens
        if parts.calls:
            self._callers.add(index)
        finish = None
        if reason == "stop":
            finish = Finish("tool_calls" if index in self._callers else "stop", choice.reply.stop_reason)
        elif reason is not None:
            finish = Finish("length", None)
        yield from self.write(
            Delta(index, parts.reasoning, parts.content, parts.calls, piece.token_id, piece.logprobs, finish)
        )

    @abc.abstractmethod
    def write(self, delta: Delta) -> Iterable[Json]:
        """The API's events for a delta. It is called whether or not the answer is streamed."""


def _is_done_after(parser: ReplyParser, text: str) -> bool:
    parser.add(text, last=False, is_whole=False)
    return parser.is_done
