"""Asks a real model about a long document. Prints a line at the first token, and then a line of JSON."""

import hashlib
import json
import sys
from typing import Any

from farspan import LLM, SamplingParams
from farspan.needle import generate_needle_prompt

QUESTION = "What is the secret number?"


def ask(model: str, tokens: int, question: str, options: dict[str, Any]) -> dict[str, Any]:
    llm = LLM(model, **options)
    assert llm.tokenizer
    prompt, value = generate_needle_prompt(llm.tokenizer, tokens, needle_position=0.5, needle_value="7492")
    assert QUESTION in prompt
    ids = llm.tokenizer.encode(prompt.replace(QUESTION, question))
    with llm.stream(ids, SamplingParams(temperature=0, max_tokens=32)) as stream:
        for index, _ in enumerate(stream):
            if index == 0:
                print(flush=True)
    reply = stream.output["token_ids"]
    return {
        "found": value in stream.output["text"],
        "logits": hashlib.sha256(llm.logits(ids + reply, last=len(reply) + 1).tobytes()).hexdigest(),
        "weight_bytes": llm.info()["weight_bytes"],
        "decode": stream.speeds.decode,
    }


if __name__ == "__main__":
    print(json.dumps(ask(**json.loads(sys.argv[1]))))
