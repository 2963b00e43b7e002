"""The work whose throughput is measured. Run as a module, it times that work through `LLM.generate`."""

import json
import random
import sys
import time
from dataclasses import dataclass

from bench.server import TOKEN_IDS


@dataclass(frozen=True)
class Batch:
    """Greedy requests that all arrive at once."""

    requests: int
    prompt_tokens: int
    new_tokens: int
    seed: int = 0
    ids_below: int = TOKEN_IDS.stop

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt_tokens + self.new_tokens)

    def prompts(self) -> list[list[int]]:
        rng, ids = random.Random(self.seed), range(TOKEN_IDS.start, self.ids_below)
        return [rng.choices(ids, k=self.prompt_tokens) for _ in range(self.requests)]


WARM_UP = Batch(requests=4, prompt_tokens=16, new_tokens=2, seed=2**32, ids_below=2 * TOKEN_IDS.start)


def time_generate(folder: str, threads: int, batch: Batch) -> tuple[float, list[list[int]]]:
    from farspan import LLM, SamplingParams

    llm = LLM(folder, threads=threads)
    for work in (WARM_UP, batch):
        prompts = work.prompts()
        params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)
        begin = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - begin, [output["token_ids"] for output in outputs]


if __name__ == "__main__":
    print(json.dumps(time_generate(sys.argv[1], int(sys.argv[2]), Batch(**json.loads(sys.argv[3])))))
