"""ik_llama.cpp through its library, since its llama-bench cannot batch or skip the prefill to a depth."""

from pathlib import Path

from bench.contenders import Job, LeftOutError, Settings
from bench.contenders.llama_build import LlamaBuild
from bench.contenders.llama_family import LlamaFamily, batch_axis, either


class IkLlamaCpp(LlamaFamily):
    name = "ik_llama.cpp"
    switches = ("merge", "rope cache", "huge pages")

    def find_build(self, llama_bench: str | None) -> LlamaBuild:
        if not llama_bench:
            raise LeftOutError("no --ik-llama-bench was given")
        build = LlamaBuild(Path(llama_bench).resolve(), is_ik=True)
        build.require_driver()
        return build

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        """`repack` is its -rtr, `merge` its -mqkv and -muge, and `rope cache` its -rcache."""
        if job.file:
            return self.file_axes(job, shorter)
        decodes = job.case.kind == "decode"
        if job.bits == 8:
            weights, caches = ["q8_0", "q8_k_r8", "q8_KV"], ["q8_0", "q8_KV"]
        elif "avx512_bf16" in (self.build.instruction_sets or []):
            weights, caches = ["bf16", "f16"], ["bf16", "f16"]
        else:
            weights, caches = ["f16", "bf16", *([] if decodes else ["f32"])], ["f16"]
        attention = [{"flash attention": "on", "cache": name} for name in caches]
        if shorter:
            return [[shorter], attention, batch_axis(job)]
        if job.bits == 16 and not job.case.is_long:
            attention.append({"flash attention": "off", "cache": "f16"})
        # Repacking copies the weights, which a start has to wait for.
        repack = "off" if job.case.kind == "start" else "on"
        return [
            [{"weights": name, "repack": repack} for name in weights],
            attention,
            batch_axis(job),
            *(either(name, "off") for name in self.switches),
        ]
