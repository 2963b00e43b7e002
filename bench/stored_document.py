"""Times a question about a long document, cold and then stored. Each is a process, timed from its start.

python -m bench.stored_document FILE [TOKENS [MODEL]]    FILE is text, of which the first TOKENS are taken
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.process import run_module
from farspan import Tokenizer
from farspan._sources import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 32768
ROOM = 768  # tokens for the template, the question and the answer
QUESTIONS = ["Who is the narrator?", "Where is it set?", "How does it begin?", "What happens?", "Who dies?"]


def timed(*words: object) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    outcome = run_module("farspan", *words, "--json", threads=1)
    return time.perf_counter() - start, json.loads(outcome.lines[-1])


def main(file: Path, context: int, model: str) -> None:
    tokenizer = Tokenizer(find_model(model))
    ids = tokenizer.encode(file.read_text(encoding="utf-8-sig"), add_special_tokens=False)
    if len(ids) < context - ROOM:
        sys.exit(f"{file} has {len(ids)} tokens, and {context - ROOM} are needed")
    with tempfile.TemporaryDirectory() as folder:
        document, kv_dir = Path(folder, "document.txt"), Path(folder, "kv")
        document.write_text(tokenizer.decode(ids[: context - ROOM]), encoding="utf-8")
        answer = ["--max-tokens", 1, "--no-stdin"]
        cold, first = timed("run", model, QUESTIONS[0], "-f", document, "--context", context, *answer)
        read, _ = timed("read", model, document, "--context", context, "--kv-dir", kv_dir)
        warm = [
            timed("run", model, one, "--doc", "document", "--kv-dir", kv_dir, *answer) for one in QUESTIONS
        ]
    seconds = statistics.median(seconds for seconds, _ in warm)
    row = {
        "prompt_tokens": first["prompt_tokens"],
        "cached_tokens": warm[0][1]["cached_tokens"],
        "same_token": first["token_ids"] == warm[0][1]["token_ids"],
        "cold_seconds": cold,
        "read_seconds": read,
        "stored_seconds": seconds,
        "times_sooner": cold / seconds,
    }
    print(json.dumps(row))


if __name__ == "__main__":
    path, *rest = sys.argv[1:]
    main(Path(path).resolve(), int(rest[0]) if rest else CONTEXT, rest[1] if rest[1:] else MODEL)
