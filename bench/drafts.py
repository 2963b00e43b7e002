"""Times a real model's answers about one long document, plainly and with speculative="ngram" by turns.

Takes a job as JSON, and prints a line of JSON for each answer.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bench.suites.tiers import empty_file_cache
from farspan import LLM, SamplingParams, Tokenizer

COUNTERS = ("steps", "drafted_tokens", "accepted_drafts", "disk_bytes_read")
PASSAGE = (
    "The keeper of the lighthouse climbed the stairs every evening at six, carrying a can of oil and a clean "
    "cloth. He trimmed the wick, polished the great lens, and wrote the state of the weather in a book. "
    "When fog came in from the sea, the keeper rang a bell twice a minute until it had lifted. Ships that "
    "passed in the night never saw him, but their captains knew his light by its slow white flash. In winter "
    "the supply boat came only once a month, bringing flour, tea, letters and more oil. The keeper read each "
    "letter three times, and answered it before the boat had left the rocks. After thirty years an electric "
    "lamp took his place, and he moved to a cottage from which he could still watch it turn."
)
# Each task gives its answer's first words, or so small a model would retell the passage whatever it is asked.
TASKS = {
    "copy": ("Copy the story about the lighthouse, word for word.", "The keeper of the"),
    "edit a word": (
        'Copy the story about the lighthouse, but write "watchman" in place of "keeper".',
        "The watchman of the",
    ),
    "edit every verb": (
        "Copy the story about the lighthouse, but put it in the present tense.",
        "The keeper of the lighthouse climbs",
    ),
    "other": ("Now write a long, new story about a fox who learns to bake bread.", "Once upon a time, a fox"),
    # Code repeats itself in short spans, which invite wrong drafts.
    "other code": ("Now write a Python class for a linked list.", "```python\nclass Node:"),
}


def prompts(tokenizer: Tokenizer, tokens: int) -> dict[str, list[int]]:
    """The prompts differ only in their last sentences, so that one prefill serves all."""
    reference = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "compound"))
    filler = tokenizer.decode(tokenizer.encode(reference)[: max(tokens - 240, 0)])
    document = f"{filler}\n\nThe story about the lighthouse:\n\n{PASSAGE}"
    return {
        name: tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{document}\n\n{task}"}, {"role": "assistant", "content": opening}],
            continue_final_message=True,
        )
        for name, (task, opening) in TASKS.items()
    }


def answer(llm: LLM, prompt: list[int], tokens: int, kv_dir: Path) -> dict[str, Any]:
    """The time and the counters start at the first token, which the prefill gives."""
    with llm.stream(prompt, SamplingParams(temperature=0, max_tokens=tokens)) as stream:
        next(stream)
        empty_file_cache(kv_dir)
        before, begin = llm.stats(), time.perf_counter()
        for _ in stream:
            pass
        seconds, after = time.perf_counter() - begin, llm.stats()
    counts = {name: after.get(name, 0) - before.get(name, 0) for name in COUNTERS}
    output = stream.output
    return {"seconds": seconds, "token_ids": output["token_ids"], "text": output["text"], **counts}


def answers(
    model: str, tokens: int, new_tokens: int, rounds: int, options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    with LLM(model, **options) as plain, LLM(model, **options, speculative="ngram") as drafting:
        assert plain.tokenizer
        for task, prompt in prompts(plain.tokenizer, tokens).items():
            for turn in range(rounds):
                for llm in (drafting, plain) if turn % 2 else (plain, drafting):
                    found = answer(llm, prompt, new_tokens, Path(options["kv_dir"]))
                    yield {
                        "task": task,
                        "speculative": llm is drafting,
                        "prompt_tokens": len(prompt),
                        **found,
                    }


if __name__ == "__main__":
    for record in answers(**json.loads(sys.argv[1])):
        print(json.dumps(record))
