"""What the choices of one prompt share, and what takes a tokenizer and some time to prepare."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farspan._sampling import SamplingParams, bad_words, thinking_budget
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.constraints.grammar import Grammar
from farspan._text.constraints.structured import grammar_of
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.markers import END_THINK, THINK
from farspan._text.tools.grammar import default_grammar

if TYPE_CHECKING:
    from farspan._documents.sources.finder import SourceTally
    from farspan._text.constraints.compiler import Compiler
    from farspan._text.constraints.constraint import Constraint

_MARKER_TOKENS = 8  # A marker of reasoning and the line ends after it take no more.


@dataclass(frozen=True)
class Rules:
    bad_word_ids: list[list[int]] = field(default_factory=list)
    cache_salt: str = ""
    new_constraint: "Callable[[], Constraint] | None" = None
    new_tally: "Callable[[], SourceTally] | None" = None


def own_grammar(
    prompt: Sequence[int], params: SamplingParams, need_tokenizer: Callable[[str], Tokenizer]
) -> Grammar | None:
    """What `structured_outputs` and the prompt's tools ask for. The server makes its own choice."""
    answer = None if params.structured_outputs is None else grammar_of(params.structured_outputs)
    if not (isinstance(prompt, ChatPrompt) and prompt.tools):
        return answer
    vocabulary = need_tokenizer("tools").vocabulary
    return default_grammar(prompt, vocabulary, answer, ignores_eos=params.ignore_eos)


def rules_for(
    prompt: Sequence[int],
    params: SamplingParams,
    grammar: Grammar | None,
    cache_salt: str,
    need_tokenizer: Callable[[str], Tokenizer],
    need_compiler: "Callable[[str], Compiler]",
) -> Rules:
    """The last two are told what they are needed for, and raise if the model has no tokenizer."""
    words = bad_words(params)
    word_ids = _spellings(words, need_tokenizer("bad_words")) if words else []
    budget = thinking_budget(params)
    if grammar is None and budget is None:
        return Rules(word_ids, cache_salt)

    from farspan._text.constraints.constraint import Constraint  # Most programs never need llguidance.

    purpose = "thinking_token_budget" if grammar is None else grammar.param
    if grammar is not None and params.ignore_eos:
        raise ValueError(f"ignore_eos cannot be used with {purpose}, whose answer ends with that token")
    compiler = need_compiler(purpose)
    matcher = None if grammar is None else compiler.compile(grammar)
    marker = _last_marker(prompt, need_tokenizer(purpose), has_grammar=grammar is not None)
    return Rules(word_ids, cache_salt, functools.partial(Constraint, compiler, matcher, budget, marker))


def _spellings(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other tokens at the start of a text than after a space."""
    texts = dict.fromkeys(text for word in words for text in (word, word.lstrip(), f" {word.lstrip()}"))
    spellings = (
        tokenizer.encode(text, add_special_tokens=False) for text in texts if text.strip() or text in words
    )
    return [ids for ids in spellings if ids]


def _last_marker(prompt: Sequence[int], tokenizer: Tokenizer, *, has_grammar: bool) -> str:
    """A grammar holds from the first token of a plain prompt's reply, unless the prompt opens reasoning."""
    if isinstance(prompt, ChatPrompt):
        return prompt.last_marker
    if tokenizer.decode(prompt[-_MARKER_TOKENS:]).rstrip().endswith(THINK):
        return THINK
    return END_THINK if has_grammar else ""
