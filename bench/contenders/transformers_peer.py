"""transformers on PyTorch: bare forward passes with SDPA attention, so without the overhead of generate()."""

import time

from bench.checkpoints import read_config
from bench.contenders import Job, LeftOutError, PythonContender, Settings, Timings, repeated, serve
from bench.workload import SHORT_PROMPT, expert_count, head_width


class Transformers(PythonContender):
    name = "transformers"
    module = "bench.contenders.transformers_peer"

    def check(self, job: Job) -> None:
        if job.bits == 8:
            raise LeftOutError("it has no 8-bit weights and cache of its own")

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        dtypes = [{"dtype": "bfloat16"}, {"dtype": "float32"}]
        if expert_count(read_config(job.folder)):
            return [dtypes, [{"experts": "eager"}, {"experts": "grouped_mm"}]]
        return [dtypes]


def run(job: Job) -> Timings:
    import torch
    import transformers

    torch.set_num_threads(job.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, job.settings["dtype"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.folder,
        dtype=dtype,
        attn_implementation="sdpa",
        experts_implementation=job.settings.get("experts"),
    )
    config, case = model.config, job.case

    def time_passes(*, depth: int, tokens: int, passes: int, requests: int = 1) -> float:
        cache = transformers.DynamicCache(config=config)
        if depth:
            rows = torch.randn(
                1, config.num_key_value_heads, depth, head_width(config.to_dict()), dtype=dtype
            )
            for layer in range(config.num_hidden_layers):
                cache.update(rows.clone(), rows.clone(), layer)
        ids = torch.randint(config.vocab_size, (requests, tokens))
        begin = time.perf_counter()
        for _ in range(passes):
            ids = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
        return time.perf_counter() - begin

    depth = case.depth if case.kind == "decode" else 0
    tokens, passes = {"decode": (1, case.tokens), "batch": (case.depth, case.tokens)}.get(
        case.kind, (case.tokens, 1)
    )
    with torch.inference_mode():
        if case.kind != "start":
            time_passes(depth=depth, tokens=min(tokens, SHORT_PROMPT), passes=1)
        seconds = repeated(
            job, lambda: time_passes(depth=depth, tokens=tokens, passes=passes, requests=case.requests)
        )
    return Timings(seconds, f"{transformers.__version__}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    serve(run)
