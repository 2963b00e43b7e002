"""Farspan with its defaults, through the calls that users make: scheduling and sampling are timed too."""

import random
import time

from bench.contenders import Job, PythonContender, serve
from bench.workload import SHORT_PROMPT


class Farspan(PythonContender):
    name = "farspan"
    module = "bench.contenders.farspan_engine"


def run(job: Job) -> tuple[list[float], str]:
    import farspan
    from bench.checkpoints import read_config

    case = job.case
    # Decode takes its context from the prefix cache after the first run. Prefill must compute every token.
    llm = farspan.LLM(str(job.folder), threads=job.threads, enable_prefix_caching=case.kind == "decode")
    vocabulary = range(read_config(job.folder)["vocab_size"])
    prompt = random.Random(0).choices(
        vocabulary, k=max(case.depth, 1) if case.kind == "decode" else case.tokens
    )

    def greedy(tokens: int) -> farspan.SamplingParams:
        return farspan.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

    def time_prefill(tokens: int) -> float:
        begin = time.perf_counter()
        llm.generate([prompt[:tokens]], greedy(1), use_tqdm=False)
        return time.perf_counter() - begin

    def time_decode(tokens: int) -> float:
        """From the first token, which the prefill gives, to the last."""
        arrivals = [time.perf_counter() for _ in llm.stream(prompt, greedy(1 + tokens))]
        return arrivals[tokens] - arrivals[0]

    measure = time_decode if case.kind == "decode" else time_prefill
    if case.kind != "start":
        measure(min(case.tokens, SHORT_PROMPT))
    seconds = [measure(case.tokens) for _ in range(case.repeats)]
    kernels = ", ".join(sorted(set(llm.stats()["kernels"].values())))
    return seconds, f"{farspan.__version__}, kernels {kernels}"


if __name__ == "__main__":
    serve(run)
