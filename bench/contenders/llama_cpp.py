"""llama.cpp, through its own llama-bench and llama-server, or through its library where those fall short."""

from dataclasses import replace
from pathlib import Path

from bench.contenders import Job, Measurement, Settings
from bench.contenders.llama_build import FLOATS, LlamaBuild, float_gguf
from bench.contenders.llama_family import LlamaFamily, batch_axis, needs_all_logits
from bench.workload import SHORT_PROMPT

# Where a build has no instructions to convert 16-bit floats, f32 is faster.
WEIGHTS = [{"weights": name} for name in FLOATS]
ATTENTION = [{"flash attention": on, "cache": name} for name in ("f16", "bf16") for on in ("on", "off")]


class LlamaCpp(LlamaFamily):
    name = "llama.cpp"

    def find_build(self, llama_bench: str | None) -> LlamaBuild:
        return LlamaBuild.of_llama_cpp(llama_bench)

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        if job.file:
            return self.file_axes(job, shorter)
        if job.bits == 8:  # Only flash attention can read a quantised V cache.
            return [[{"weights": "q8_0", "flash attention": "on", "cache": "q8_0"}], batch_axis(job)]
        weights = [{"weights": shorter["weights"]}] if shorter else WEIGHTS
        if shorter and job.case.kind != "decode":
            # A short prompt has compared them, and only flash attention gains on the others with length.
            return [weights, [shorter, shorter | {"flash attention": "on"}], batch_axis(job)]
        return [weights, ATTENTION, batch_axis(job)]

    def trial(self, job: Job) -> Job:
        trial = super().trial(job)
        if job.case.kind == "decode" and job.case.is_long and not self.build.has_driver:
            return replace(trial, case=replace(trial.case, depth=job.case.depth // 4))
        return trial

    def uses_driver(self, job: Job) -> bool:
        """Without the driver, llama-bench fills the KV cache by a prefill."""
        deep = job.case.depth >= SHORT_PROMPT and self.build.has_driver
        return bool(job.file) or deep or job.case.requests > 1 or needs_all_logits(job)

    def command(self, job: Job) -> list[str]:
        if self.uses_driver(job):
            return super().command(job)
        case, cache = job.case, job.settings["cache"]
        model = str(self.build.gguf(job.folder, job.settings["weights"]))
        flash = str(int(job.settings["flash attention"] == "on"))
        program = self.build.program("llama-bench")
        command = [str(program), "-o", "jsonl", "-dev", "none", "-t", str(job.threads), "-m", model]
        command += ["-fa", flash, "-ctk", cache, "-ctv", cache, "-ub", job.settings["batch"]]
        command += ["-r", str(case.repeats)]
        if case.kind == "decode":
            # It fills the cache once, and restores it for each repeat.
            return [*command, "-p", "0", "-n", str(case.tokens), "-d", str(case.depth)]
        if case.kind == "start":
            return [*command, "-n", "0", "-p", str(case.tokens), "--no-warmup"]
        if case.tokens <= SHORT_PROMPT:
            return [*command, "-n", "0", "-p", str(case.tokens)]
        # Its own warm-up would be the whole prompt again; a short prompt goes first instead.
        return [*command, "-n", "0", "-p", f"{SHORT_PROMPT},{case.tokens}", "--no-warmup"]

    def measure(self, job: Job) -> list[Measurement]:
        """llama-bench cannot stop when the patience ends, so a first prefill tells how many more fit."""
        case = job.case
        if case.kind != "prefill" or self.uses_driver(job):
            return super().measure(job)
        [first] = super().measure(replace(job, case=replace(case, repeats=1)))
        more = min(case.repeats, int(job.patience / first.seconds[0])) - 1
        rest = super().measure(replace(job, case=replace(case, repeats=more)))[0].seconds if more > 0 else []
        return [replace(first, case=case, seconds=first.seconds + rest)]

    def server_axes(self) -> list[list[Settings]]:
        """Short contexts leave room for a cache in f32, which needs no converting."""
        return [WEIGHTS, [*ATTENTION, {"flash attention": "off", "cache": "f32"}]]

    def server_command(
        self, folder: Path, threads: int, settings: Settings, slots: int, tokens: int
    ) -> list[str]:
        """Starts the llama-server beside llama-bench, for `slots` greedy requests of `tokens` tokens."""
        program, cache = self.build.program("llama-server"), settings["cache"]
        model = float_gguf(folder, settings["weights"], "--made-up-vocabulary")
        command = [str(program), "-m", str(model), "--host", "127.0.0.1", "--port", "0", "--offline"]
        command += ["-dev", "none", "-t", str(threads), "--top-k", "1"]
        command += ["-fa", settings["flash attention"], "-ctk", cache, "-ctv", cache]
        # In a unified cache, each token would attend through the cells of every slot.
        command += ["-np", str(slots), "-c", str(slots * (tokens + 1)), "--no-kv-unified"]
        # No prompt comes twice, so saving them would be wasted.
        return [*command, "--cache-ram", "0", "--threads-http", str(slots + 2)]
