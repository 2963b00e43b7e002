"""What the engine asks before each token of one constrained reply."""

import array
import enum
from typing import NamedTuple

import llguidance

from farspan._text.constraints.compiler import Compiler, brief
from farspan._text.tokens.markers import END_THINK, THINK

_THINK, _END_THINK = THINK.encode(), END_THINK.encode()


class _Phase(enum.Enum):
    START = enum.auto()  # The reply may begin with reasoning.
    REASONING = enum.auto()
    GAP = enum.auto()  # The reasoning has just ended, and a line end may come before the answer.
    BEFORE_ANSWER = enum.auto()
    ANSWER = enum.auto()  # The matcher has taken the last token.
    REJECTED = enum.auto()  # A draft was not allowed, or the grammar passed a limit. Nothing may follow.


class _State(NamedTuple):
    phase: _Phase
    spent: int = 0  # tokens of reasoning
    recent: bytes = b""  # The end of the text, where a marker of reasoning is no token.


class Constraint:
    """A limit on the reasoning, and then a grammar for the answer; either may be None.

    Both questions get all the generated tokens as int32, and the answer depends on those alone.
    """

    def __init__(
        self, compiler: Compiler, grammar: llguidance.LLMatcher | None, budget: int | None, last_marker: str
    ) -> None:
        """`last_marker` is as in ChatPrompt."""
        self._compiler, self._grammar, self._budget = compiler, grammar, budget
        self._first = _State(
            {"": _Phase.START, THINK: _Phase.REASONING, END_THINK: _Phase.BEFORE_ANSWER}[last_marker]
        )
        self._seen: bytes | None = None  # It is None until the states and the matcher agree with it.
        self._states: list[_State] = []  # The i-th is that after i tokens.
        self._matcher: llguidance.LLMatcher | None = None
        self.error = ""  # why no token is allowed, if the grammar has passed a limit

    def allowed_after(self, generated: bytes) -> bytes | None:
        """The mask of the next token, or None if any will do."""
        state, compiler = self._follow(generated), self._compiler
        if state.phase is _Phase.REASONING:
            if closing := self._closing(state):
                return compiler.mask_of(closing[:1])
            return None if self._matcher is None else compiler.all_but_eos  # An answer must follow.
        if self._matcher is None:
            return None
        mask = None if state.phase is _Phase.REJECTED else compiler.allowed_by(self._matcher)
        if mask is None or self._matcher.is_error():
            self.error = brief(self._matcher.get_error())
            return compiler.mask_of([])
        if state.phase is _Phase.GAP:
            return compiler.with_tokens(mask, compiler.line_ends)
        if state.phase is _Phase.START and compiler.think_id is not None:
            return compiler.with_tokens(mask, [compiler.think_id])
        return mask

    def forced_after(self, generated: bytes) -> list[int]:
        """The tokens of the text that must follow. The last may turn out to be part of a longer token."""
        state = self._follow(generated)
        if state.phase is _Phase.REASONING:
            return self._closing(state)
        if self._matcher is None or state.phase not in (_Phase.BEFORE_ANSWER, _Phase.ANSWER):
            return []
        if not (text := self._matcher.compute_ff_bytes()):
            return []
        tokenizer, sure = self._compiler.tokenizer, self._matcher.compute_ff_tokens()
        rest = text.removeprefix(tokenizer.decode_bytes(sure))
        has_control_token = b"\xff" in rest
        return sure if has_control_token else sure + tokenizer.tokenize_bytes(rest)

    def _closing(self, state: _State) -> list[int]:
        """The tokens that must now end the reasoning, if any."""
        compiler = self._compiler
        is_spent = self._budget is not None and state.spent >= self._budget
        if compiler.end_think_id is not None:
            return [compiler.end_think_id] if is_spent else []
        written = max(size for size in range(len(_END_THINK)) if state.recent.endswith(_END_THINK[:size]))
        # The marker's last token must hold nothing of the answer, which the grammar would not see.
        must_end_alone = self._matcher is not None and written == len(_END_THINK) - 1
        return compiler.tokenizer.tokenize_bytes(_END_THINK[written:]) if is_spent or must_end_alone else []

    def _follow(self, generated: bytes) -> _State:
        seen, self._seen = self._seen, None  # A KeyboardInterrupt may come at any line.
        if seen is None or not (generated.startswith(seen) or self._go_back(seen, generated)):
            self._states = [self._first]
            self._matcher = self._grammar and self._grammar.deep_copy()
        for token in array.array("i", generated[4 * (len(self._states) - 1) :]):
            self._states.append(self._after(self._states[-1], token))
        self._seen = generated
        return self._states[-1]

    def _go_back(self, seen: bytes, generated: bytes) -> bool:
        """Forgets the tokens that are no longer there. Returns False if the grammar cannot."""
        kept = min(len(seen), len(generated)) // 4
        while not generated.startswith(seen[: 4 * kept]):
            kept -= 1
        matched = sum(state.phase is _Phase.ANSWER for state in self._states[kept + 1 :])
        del self._states[kept + 1 :]
        if self._matcher is None:
            return True
        return not self._matcher.is_error() and (not matched or self._matcher.rollback(matched))

    def _after(self, state: _State, token: int) -> _State:
        compiler = self._compiler
        if state.phase is _Phase.REJECTED:
            return state
        if state.phase is _Phase.REASONING:
            if compiler.end_think_id is not None:
                ends, recent = token == compiler.end_think_id, b""
            else:
                recent = state.recent + compiler.tokenizer.decode_bytes([token])
                ends = _END_THINK in recent
            return (
                _State(_Phase.GAP)
                if ends
                else _State(state.phase, state.spent + 1, recent[-len(_END_THINK) :])
            )
        if state.phase is _Phase.START and (opened := self._opening(state, token)):
            return opened
        if state.phase is _Phase.GAP and token in compiler.line_ends:
            return _State(_Phase.BEFORE_ANSWER)
        is_allowed = self._matcher is None or self._matcher.try_consume_tokens([token])
        return _State(_Phase.ANSWER if is_allowed else _Phase.REJECTED)

    def _opening(self, state: _State, token: int) -> _State | None:
        """The next state, unless the token begins an answer. Under a grammar only a token opens reasoning."""
        if token == self._compiler.think_id:
            return _State(_Phase.REASONING)
        if self._matcher is not None:
            return None
        words = (state.recent + self._compiler.tokenizer.decode_bytes([token])).lstrip()
        if self._compiler.think_id is None and words.startswith(_THINK):
            return _State(_Phase.REASONING)
        return _State(_Phase.START, recent=words) if _THINK.startswith(words) else None
