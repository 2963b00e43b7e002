"""Farspan with its defaults, through the calls that users make: scheduling and sampling are timed too."""

import time
from typing import Any

from bench.contenders import Job, PythonContender, Timings, serve
from bench.contenders.serving import time_case

INT8: dict[str, Any] = {"quantization": "int8", "kv_cache_dtype": "int8"}


class Farspan(PythonContender):
    name = "farspan"
    module = "bench.contenders.farspan_engine"
    prefills_for_depth = True


def run(job: Job) -> Timings:
    import farspan

    options = INT8 if job.bits == 8 else {}
    llm = farspan.LLM(str(job.folder), threads=job.threads, enable_prefix_caching=False, **options)

    def greedy(tokens: int) -> farspan.SamplingParams:
        return farspan.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

    kernels = ", ".join(sorted(set(llm.stats()["kernels"].values())))
    return time_case(
        job,
        stream=lambda prompt, tokens: [time.perf_counter() for _ in llm.stream(prompt, greedy(tokens))],
        generate=lambda prompts, tokens: llm.generate(prompts, greedy(tokens), use_tqdm=False),
        version=f"{farspan.__version__}, kernels {kernels}",
    )


if __name__ == "__main__":
    serve(run)
