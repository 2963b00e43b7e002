"""An agent's turns on a model with Qwen3.5-27B's recurrent state. Prints a line of JSON for each.

python -m bench.turns TURNS KV_MEMORY [KV_DIR]    with a folder, each turn has an engine of its own
"""

import json
import random
import sys
import time

from bench.checkpoints import prepared
from farspan import LLM, SamplingParams

SYSTEM_TOKENS = 3000
RESULT_TOKENS = 2450  # of a tool
REASONING_TOKENS = 24
CALL_TOKENS = 16
OPENS_REASONING = [0, 1]


def main(turns: int, kv_memory: str, kv_dir: str | None) -> None:
    model = prepared("folder", "random-qwen3.5-27b-state")
    tokens = random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=REASONING_TOKENS + CALL_TOKENS, ignore_eos=True)
    history = tokens.choices(range(2, 256), k=SYSTEM_TOKENS)
    llm = LLM(model, kv_memory=kv_memory, kv_dir=kv_dir)
    added = len(history)
    for _ in range(turns):
        prompt = history + OPENS_REASONING
        start = time.perf_counter()
        [out] = llm.generate([prompt], params, use_tqdm=False)
        stats = llm.stats()
        row = {
            "prompt": len(prompt),
            "added": added + len(OPENS_REASONING),
            "computed": len(prompt) - out["cached_tokens"],
            "seconds": time.perf_counter() - start,
            "memory": stats["kv_bytes"]["memory"],
            "disk": stats["kv_bytes"]["disk"],
        }
        print(json.dumps(row), flush=True)
        # The template drops the reasoning, and with it the end of the prompt.
        history += out["token_ids"][REASONING_TOKENS:] + tokens.choices(range(2, 256), k=RESULT_TOKENS)
        added = CALL_TOKENS + RESULT_TOKENS
        if kv_dir:
            llm.close()
            llm = LLM(model, kv_memory=kv_memory, kv_dir=kv_dir)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3] if len(sys.argv) > 3 else None)
