"""Farspan with its defaults, through the calls that users make: scheduling and sampling are timed too."""

import random
import time
from itertools import islice, pairwise
from typing import Any

from bench.checkpoints import read_config
from bench.contenders import Job, PythonContender, Settings, Timings, serve
from bench.contenders.serving import time_case
from bench.workload import expert_count

INT8: dict[str, Any] = {"quantization": "int8", "kv_cache_dtype": "int8"}


class Farspan(PythonContender):
    name = "farspan"
    module = "bench.contenders.farspan_engine"
    prefills_for_depth = True
    times_concurrent = True

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        """Settings are keywords of `LLM`. With Q8_0 the default is far more exact than the peers are."""
        is_q8_0 = job.file and read_config(job.folder)["main_type"] == "Q8_0"
        return [[{"quantization": "int8"}]] if is_q8_0 else []


def time_concurrent(job: Job, llm: Any, params: Any) -> list[float]:
    """Open streams share their steps. They must outlast the timing, so that every timed step has them all."""
    case, choose = job.case, random.Random(0).choices
    vocabulary = range(read_config(job.folder)["vocab_size"])
    streams = [llm.stream(choose(vocabulary, k=case.depth), params) for _ in range(case.requests)]
    steps = (time.perf_counter() for _ in zip(*streams, strict=True))
    # The first step is the prefill, and the second warms up.
    arrivals = list(islice(steps, 1, 2 + case.tokens * case.repeats, case.tokens))
    return [end - start for start, end in pairwise(arrivals)]


def run(job: Job) -> Timings:
    import farspan

    options: dict[str, Any] = {name: value for name, value in job.settings.items() if value}
    options |= INT8 if job.bits == 8 else {}
    llm = farspan.LLM(
        str(job.file or job.folder), threads=job.threads, enable_prefix_caching=False, **options
    )
    # Greedy tokens soon repeat, and their experts would stay in the CPU's caches. The peers get random ones.
    temperature = 1 if job.file and expert_count(read_config(job.folder)) else 0

    def params(tokens: int) -> farspan.SamplingParams:
        return farspan.SamplingParams(temperature=temperature, max_tokens=tokens, ignore_eos=True)

    kernels = ", ".join(sorted(set(llm.stats()["kernels"].values())))
    version = f"{farspan.__version__}, kernels {kernels}"
    if job.case.kind == "concurrent":
        return Timings(time_concurrent(job, llm, params(job.case.tokens * (job.case.repeats + 1))), version)
    return time_case(
        job,
        stream=lambda prompt, tokens: [time.perf_counter() for _ in llm.stream(prompt, params(tokens))],
        generate=lambda prompts, tokens: llm.generate(prompts, params(tokens), use_tqdm=False),
        version=version,
    )


if __name__ == "__main__":
    serve(run)
