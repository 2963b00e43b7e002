"""Asks a real model about facts that are planted in books, and checks the first source of each answer.

Takes a job as JSON, and prints a line of JSON for each question.
"""

import csv
import json
import math
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from farspan import LLM, Document, Output, SamplingParams
from farspan._documents.document import sections
from farspan._documents.sources.passages import passages_of

FACTS_IN_A_DOCUMENT = 12
_PLACES = {"tuning": 0.5, "test": 0.25}  # where in each book a half's stretch begins
_MAX_ANSWER_TOKENS = 48
_SENTENCE_END = re.compile(r"(?<=[a-z]{4}[.!?])\s+(?=[A-Z])")
_BM25_K1, _BM25_B = 1.2, 0.75

Fact = dict[str, str]  # a row of planted_facts.tsv


def read_facts(half: str) -> list[Fact]:
    with Path(__file__).with_name("planted_facts.tsv").open(encoding="utf-8") as file:
        return [fact for fact in csv.DictReader(file, delimiter="\t") if fact["half"] == half]


def planted(book: Path, facts: Sequence[Fact], characters: int) -> Document:
    """A stretch of a book, with each fact between two of its sentences."""
    whole = book.read_text(encoding="utf-8-sig")
    start = whole.index("\n\n", int(len(whole) * _PLACES[facts[0]["half"]]))
    text = whole[start : whole.rindex("\n\n", start, start + characters)].strip()
    chance = random.Random(0)
    places = chance.sample([found.end() for found in _SENTENCE_END.finditer(text)], len(facts))
    for place, fact in sorted(zip(places, facts, strict=True), key=lambda pair: -pair[0]):
        text = f"{text[:place]}{fact['sentence']} {text[place:]}"
    return Document(book.name, text)


def best_by_words(passages: Sequence[str], query: str) -> str:
    """The passage that BM25 ranks first."""
    counts = [Counter(re.findall(r"\w+", passage.lower())) for passage in passages]
    mean_length = sum(count.total() for count in counts) / len(counts)
    scores = [0.0] * len(passages)
    for word in sorted(set(re.findall(r"\w+", query.lower()))):
        holders = sum(word in count for count in counts)
        rarity = math.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
        for index, count in enumerate(counts):
            damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * count.total() / mean_length)
            scores[index] += rarity * count[word] * (_BM25_K1 + 1) / (count[word] + damping)
    return passages[scores.index(max(scores))]


def ask(llm: LLM, document: Document, question: str, sources: int) -> tuple[Output, float]:
    messages = [{"role": "user", "content": [document, {"type": "text", "text": question}]}]
    params = SamplingParams(temperature=0, max_tokens=_MAX_ANSWER_TOKENS, sources=sources)
    start = time.perf_counter()
    [output] = llm.chat(messages, params, use_tqdm=False)
    return output, time.perf_counter() - start


def answers(llm: LLM, document: Document, facts: Sequence[Fact]) -> Iterator[dict[str, Any]]:
    """Every third question is also asked without sources, in alternating order. The document is cached."""
    passages = [passage.text for section in sections(document) for passage in passages_of(document, section)]
    ask(llm, document, "Who wrote this?", sources=1)
    for index, fact in enumerate(facts):
        counts = (3,) if index % 3 else ((0, 3), (3, 0))[index % 2]
        runs = {count: ask(llm, document, fact["question"], count) for count in counts}
        (plain, plain_seconds), (output, seconds) = runs.get(0, runs[3]), runs[3]
        if plain["token_ids"] != output["token_ids"]:
            sys.exit(f"asking for sources changed the answer to {fact['question']!r}")
        firsts = {
            "attention": output["sources"][0]["text"],
            "question": best_by_words(passages, fact["question"]),
            "question and answer": best_by_words(passages, f"{fact['question']} {output['text']}"),
        }
        yield {
            "question": fact["question"],
            "wording": fact["wording"],
            "answer": output["text"],
            "is_right": fact["answer"].lower() in output["text"].lower(),
            "found": {method: fact["sentence"] in text for method, text in firsts.items()},
            "prompt_tokens": output["prompt_tokens"],
            "passages": len(passages),
            # The second of a pair may find a page that the first wrote, and then computes less.
            "is_timed": plain is not output and plain["cached_tokens"] == output["cached_tokens"],
            "plain_seconds": plain_seconds,
            "seconds": seconds,
        }


def main() -> None:
    job = json.loads(sys.argv[1])
    facts = read_facts(job["half"])
    with LLM(job["model"], threads=job["threads"]) as llm:
        for index, first in enumerate(range(0, len(facts), FACTS_IN_A_DOCUMENT)):
            own = facts[first : first + FACTS_IN_A_DOCUMENT]
            document = planted(Path(job["books"][index % len(job["books"])]), own, job["characters"])
            for answer in answers(llm, document, own):
                print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
