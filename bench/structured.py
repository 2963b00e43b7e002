"""Times a real model's constrained answers against free ones, and validates its answers to many schemas.

Takes a job as JSON, and prints a line of JSON for each answer.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

from farspan import LLM, SamplingParams, StructuredOutputsParams

_SHOWN_SCHEMA_CHARACTERS = 600
_MAX_ANSWER_TOKENS = 384


def record(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


_YES_OR_NO, _COUNT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 999}
TASKS = {
    "One long string": (
        "Write a long story about a fox who learns to bake bread, as JSON with the key story.",
        record(story={"type": "string", "minLength": 1500}),
    ),
    "A list of numbers": (
        "List the squares of the numbers from 1 to 60, as a JSON list.",
        {"type": "array", "items": {"type": "integer"}, "minItems": 60},
    ),
    "A record of keys and short values": (
        "Order 412 is 3 red chairs for Ann Lee of Leeds. It is paid, not yet shipped, and no gift. "
        "Give it as JSON.",
        record(
            order_number=_COUNT,
            customer=record(
                first_name={"type": "string"}, last_name={"type": "string"}, home_town={"type": "string"}
            ),
            item=record(
                product_name={"type": "string"}, colour={"enum": ["red", "green", "blue"]}, quantity=_COUNT
            ),
            status=record(is_paid=_YES_OR_NO, is_shipped=_YES_OR_NO, is_gift=_YES_OR_NO),
        ),
    ),
}


def chat_prompt(llm: LLM, question: str) -> list[int]:
    return llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )


def timed(llm: LLM, prompt: list[int], params: SamplingParams) -> dict[str, Any]:
    """The time and the steps start at the first token, which the prefill gives."""
    with llm.stream(prompt, params) as stream:
        next(stream)
        steps, begin = llm.stats()["steps"], time.perf_counter()
        tokens = sum(1 for _ in stream)
        seconds = time.perf_counter() - begin
    return {
        "seconds": seconds,
        "tokens": tokens,
        "steps": llm.stats()["steps"] - steps,
        "text": stream.output["text"],
    }


def speeds(llm: LLM, tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """A dense model's step costs the same whatever its token, so the free answer only has the same length."""
    for task, (question, schema) in TASKS.items():
        prompt = chat_prompt(llm, question)
        bound = SamplingParams(
            temperature=0, max_tokens=tokens, structured_outputs=StructuredOutputsParams(json=schema)
        )
        free = SamplingParams(
            temperature=0, max_tokens=timed(llm, prompt, bound)["tokens"] + 1, ignore_eos=True
        )
        for turn in range(rounds):
            for params in (free, bound) if turn % 2 else (bound, free):
                yield {"task": task, "constrained": params is bound, **timed(llm, prompt, params)}


def verdicts(llm: LLM, paths: list[Path]) -> Iterator[dict[str, Any]]:
    """All the answers are sampled in one batch, and judged by the jsonschema package."""
    accepted = []
    for seed, path in enumerate(paths):
        schema = json.loads(path.read_text())
        prompt = chat_prompt(
            llm, f"Give a short example of JSON for: {json.dumps(schema)[:_SHOWN_SCHEMA_CHARACTERS]}"
        )
        try:
            shape = StructuredOutputsParams(json=schema)
            params = SamplingParams(
                temperature=0.7, seed=seed, max_tokens=_MAX_ANSWER_TOKENS, structured_outputs=shape
            )
            llm.stream(prompt, params).close()
        except ValueError as refusal:
            yield {"schema": path.name, "verdict": "refused", "reason": str(refusal)}
        else:
            accepted.append((path.name, schema, prompt, params))
    outputs = llm.generate([one[2] for one in accepted], [one[3] for one in accepted], use_tqdm=False)
    for (name, schema, _, _), output in zip(accepted, outputs, strict=True):
        if output["finish_reason"] != "stop":
            yield {"schema": name, "verdict": "cut off"}
            continue
        kind = jsonschema.validators.validator_for(schema)
        try:
            kind(schema, format_checker=kind.FORMAT_CHECKER).validate(json.loads(output["text"]))
            yield {"schema": name, "verdict": "valid"}
        except (ValueError, jsonschema.ValidationError) as fault:
            yield {"schema": name, "verdict": "invalid", "reason": str(fault)[:300], "text": output["text"]}


def answers(
    model: str, threads: int, tokens: int, rounds: int, schemas: list[str]
) -> Iterator[dict[str, Any]]:
    with LLM(model, threads=threads) as llm:
        yield from speeds(llm, tokens, rounds) if rounds else ()
        yield from verdicts(llm, list(map(Path, schemas)))


if __name__ == "__main__":
    for line in answers(**json.loads(sys.argv[1])):
        print(json.dumps(line))
