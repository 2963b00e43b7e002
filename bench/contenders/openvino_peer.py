"""OpenVINO GenAI's LLMPipeline on token ids, in a Python environment of its own."""

import importlib
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import process
from bench.checkpoints import identity_of, made_once, prepared, read_config
from bench.contenders import Job, LeftOutError, PythonContender, Settings, Timings, serve
from bench.contenders.serving import time_case
from bench.machine import has_beyond_avx2
from bench.workload import DECODE_TOKENS, SHORT_PROMPT, expert_count

UNLIMITED = 2**64 - 1
BLOCK = 32  # tokens of a page of its cache


class OpenVino(PythonContender):
    name = "openvino"
    module = "bench.contenders.openvino_peer"
    prefills_for_depth = True

    def __init__(self, environment: Path) -> None:
        self.environment = environment
        self.python = str(environment / "bin/python")

    def check(self, job: Job) -> None:
        packages = {path.name for path in self.environment.glob("lib/python*/site-packages/*")}
        if not {"openvino_genai", "optimum", "nncf"} <= packages:
            raise LeftOutError(f"no openvino-genai, optimum-intel and nncf in {self.environment}")
        if "openvino_telemetry" in packages:
            raise LeftOutError(f"uninstall openvino-telemetry from {self.environment} first")
        if expert_count(read_config(job.folder)):
            raise LeftOutError("this benchmark does not export experts to OpenVINO")

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        flags = {"bf16": "avx512_bf16", "f16": "avx512_fp16"}
        precisions = [name for name, flag in flags.items() if has_beyond_avx2(flag)]
        precisions = [shorter["precision"]] if shorter else [*precisions, "f32"]
        caches = ["u8"] if job.bits == 8 else ["bf16", "f16"] if "bf16" in precisions else ["f16"]
        pipelines = [{"attention": "paged", "batch": "all"}, {"attention": "stateful", "batch": "all"}]
        if job.case.kind == "batch" or (job.case.kind == "prefill" and job.case.tokens > SHORT_PROMPT):
            pipelines.append({"attention": "paged", "batch": str(SHORT_PROMPT)})
        if job.bits == 16 and job.case.kind != "decode":
            caches.append("f32")
        # It rounds activations to 8 bits, in groups, only where there is VNNI.
        rounds = job.bits == 8 and has_beyond_avx2("avx512_vnni", "avx_vnni")
        return [
            [{"weights": "int8" if job.bits == 8 else "fp16", "precision": name} for name in precisions],
            pipelines,
            [{"cache": name} for name in caches],
            *([[{"activation group": size} for size in ("32", "128", "row", "0")]] if rounds else []),
        ]

    def trial(self, job: Job) -> Job:
        trial = super().trial(job)
        if job.case.kind == "decode" and job.case.is_long:  # each trial pays for its prefill
            case = replace(job.case, depth=min(job.case.depth // 2, 8 * SHORT_PROMPT), repeats=3)
            return replace(trial, folder=prepared("shallow", str(job.folder)), case=case)
        return trial

    def exported(self, folder: Path, weights: str) -> Path:
        def write(path: Path) -> None:
            command = [
                self.python,
                "-m",
                "optimum.commands.optimum_cli",
                "export",
                "openvino",
                "-m",
                str(folder),
            ]
            command += ["--task", "text-generation-with-past", "--weight-format", weights]
            process.run([*command, "--disable-convert-tokenizer", str(path)], threads=1)

        try:
            return made_once(f"openvino-{weights}", identity_of(folder), write)
        except process.ChildError as error:
            print(error, file=sys.stderr)
            raise LeftOutError(f"optimum-cli could not export {folder.name}") from error

    def command(self, job: Job) -> list[str]:
        return super().command(replace(job, folder=self.exported(job.folder, job.settings["weights"])))


def properties(genai: Any, job: Job) -> dict[str, object]:
    settings = job.settings
    chosen: dict[str, object] = {
        "INFERENCE_NUM_THREADS": job.threads,
        "ENABLE_HYPER_THREADING": True,  # or it would leave threads unused
        "INFERENCE_PRECISION_HINT": settings["precision"],
        "KV_CACHE_PRECISION": settings["cache"],
    }
    if group := settings.get("activation group"):
        chosen["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = str(UNLIMITED) if group == "row" else group
    if settings["attention"] == "stateful":
        return chosen | {"ATTENTION_BACKEND": "SDPA"}
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = UNLIMITED if settings["batch"] == "all" else int(settings["batch"])
    # The KV cache gets its full size at once, since growing it copies it.
    decode = job.then or job.case
    scheduler.num_kv_blocks = job.case.requests * (
        (decode.length + decode.repeats * DECODE_TOKENS) // BLOCK + 2
    )
    return chosen | {"scheduler_config": scheduler}


def run(job: Job) -> Timings:
    # These are imported by name, since they are not installed where the types are checked.
    numpy, openvino, genai = map(importlib.import_module, ("numpy", "openvino", "openvino_genai"))
    pipeline = genai.LLMPipeline(str(job.folder), "CPU", **properties(genai, job))

    def generate(prompts: list[list[int]], tokens: int, streamer: object = None) -> None:
        # It insists on an end-of-text token, which a random model lacks.
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, eos_token_id=0)
        ids = numpy.array(prompts)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(numpy.ones_like(ids)))
        results = pipeline.generate(inputs, config, streamer)
        if [len(reply) for reply in results.tokens] != [tokens] * len(prompts):
            raise RuntimeError("a reply is cut short")

    def stream(prompt: list[int], tokens: int) -> list[float]:
        arrivals: list[float] = []

        class Clock(genai.StreamerBase):  # type: ignore[name-defined,misc]
            def write(self, new: int | list[int]) -> object:
                arrivals.extend([time.perf_counter()] * (len(new) if isinstance(new, list) else 1))
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        generate([prompt], tokens, Clock())
        return arrivals

    return time_case(job, stream, generate, f"GenAI {genai.__version__}")


if __name__ == "__main__":
    serve(run)
