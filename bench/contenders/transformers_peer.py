"""transformers on PyTorch: bare forward passes with SDPA attention, so without the overhead of generate()."""

import time

from bench.contenders import Job, PythonContender, Settings, serve
from bench.workload import SHORT_PROMPT, Case, head_width


class Transformers(PythonContender):
    name = "transformers"
    module = "bench.contenders.transformers_peer"

    def axes(self, case: Case, shorter: Settings) -> list[list[Settings]]:
        return [[{"dtype": "bfloat16"}, {"dtype": "float32"}]]


def run(job: Job) -> tuple[list[float], str]:
    import torch
    import transformers

    torch.set_num_threads(job.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, job.settings["dtype"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.folder, dtype=dtype, attn_implementation="sdpa"
    )
    config, case = model.config, job.case

    def time_passes(*, depth: int, tokens: int, passes: int) -> float:
        cache = transformers.DynamicCache(config=config)
        if depth:
            rows = torch.randn(
                1, config.num_key_value_heads, depth, head_width(config.to_dict()), dtype=dtype
            )
            for layer in range(config.num_hidden_layers):
                cache.update(rows.clone(), rows.clone(), layer)
        ids = torch.randint(config.vocab_size, (1, tokens))
        begin = time.perf_counter()
        for _ in range(passes):
            ids = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
        return time.perf_counter() - begin

    tokens, passes = (1, case.tokens) if case.kind == "decode" else (case.tokens, 1)
    with torch.inference_mode():
        if case.kind != "start":
            time_passes(depth=case.depth, tokens=min(tokens, SHORT_PROMPT), passes=1)
        seconds = [time_passes(depth=case.depth, tokens=tokens, passes=passes) for _ in range(case.repeats)]
    return seconds, f"{transformers.__version__}, PyTorch {torch.__version__}"


if __name__ == "__main__":
    serve(run)
