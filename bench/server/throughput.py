"""One batch through `LLM.generate`, our server and llama-server, by turns and each time in a new process."""

import json
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from bench import process
from bench.checkpoints import prepared, read_config
from bench.contenders import LeftOutError, Settings, first_choices
from bench.contenders.llama_cpp import LlamaCpp
from bench.markdown import figure, table
from bench.server import CLIENTS
from bench.server.batch import WARM_UP, Batch
from bench.server.child import farspan_server, serving
from bench.server.client import COMPLETIONS, STREAMED, Answer, AnswerError, Client
from bench.suites import say

BATCH = Batch(requests=CLIENTS, prompt_tokens=64, new_tokens=64)
ROUNDS = 3
PEER_PATIENCE_SECONDS = 30  # After a round that takes longer, the peer gets no more.

GENERATE, OURS, PEER = "`LLM.generate`", "`farspan serve`", "`llama-server`"


@dataclass
class Throughput:
    batch: Batch
    seconds: dict[str, list[float]] = field(default_factory=lambda: {GENERATE: [], OURS: [], PEER: []})
    peer_trials: list[tuple[Settings, float]] = field(default_factory=list)  # with their seconds
    peer_note: str = ""  # its version and settings, or why it did not run
    failed: bool = False

    def markdown(self) -> str:
        title = (
            f"{self.batch.requests} requests at once, each of {self.batch.prompt_tokens} token ids in and "
            f"{self.batch.new_tokens} out; the servers stream. Medians, with their ranges."
        )
        return f"{title}\n\n{table(self.rows())}"

    def rows(self) -> Iterable[list[str]]:
        yield ["Through", "Rounds", "Tokens a second, in and out", "Of `generate`", "Notes"]
        notes = {GENERATE: "", OURS: "", PEER: self.peer_note}
        for name, seconds in self.seconds.items():
            if not seconds:
                yield [name, "0", "", "", notes[name]]
                continue
            speeds = [self.batch.tokens / one for one in seconds]
            speed = figure(statistics.median(speeds))
            # Times are compared within a round, since the machine's speed drifts.
            ratios = [base / one for base, one in zip(self.seconds[GENERATE], seconds, strict=False)]
            ratio = f"{statistics.median(ratios):.0%}"
            if len(seconds) > 1:
                speed += f" ({figure(min(speeds))}–{figure(max(speeds))})"
                ratio += f" ({min(ratios):.0%}–{max(ratios):.0%})"
            yield [name, str(len(seconds)), speed, "" if name == GENERATE else ratio, notes[name]]

    def add(self, name: str, seconds: float) -> None:
        say(f"{name}: {figure(self.batch.tokens / seconds)} tokens/s")
        self.seconds[name].append(seconds)


def time_server(client: Client, batch: Batch) -> tuple[float, list[Answer]]:
    for work in (WARM_UP, batch):
        body = STREAMED | {"temperature": 0, "max_tokens": work.new_tokens, "ignore_eos": True}
        bodies = [body | {"prompt": prompt, "return_token_ids": True} for prompt in work.prompts()]
        begin = time.perf_counter()
        with ThreadPoolExecutor(work.requests) as pool:
            answers = list(pool.map(partial(client.ask, COMPLETIONS), bodies))
    seconds = time.perf_counter() - begin
    if (done := sum(answer.prompt_tokens + answer.completion_tokens for answer in answers)) != batch.tokens:
        raise AnswerError(f"the answers count {done} tokens, not {batch.tokens}")
    return seconds, answers


def time_farspan(results: Throughput, folder: Path, threads: int, batch: Batch) -> None:
    outcome = process.run_module(
        "bench.server.batch", folder, threads, json.dumps(asdict(batch)), threads=threads
    )
    seconds, token_ids = json.loads(outcome.lines[-1])
    results.add(GENERATE, seconds)
    with farspan_server(folder, threads) as server:
        seconds, answers = time_server(server.client, batch)
        if [answer.choices[0].token_ids for answer in answers] != token_ids:
            raise AnswerError("the server's tokens differ from those of generate")
    results.add(OURS, seconds)


def time_peer(peer: LlamaCpp, folder: Path, threads: int, batch: Batch, settings: Settings) -> float:
    length = max(work.prompt_tokens + work.new_tokens for work in (WARM_UP, batch))
    command = peer.server_command(folder, threads, settings, batch.requests, length)
    with serving(command, threads=threads) as server:
        return time_server(server.client, batch)[0]


def choose_settings(results: Throughput, peer: LlamaCpp, folder: Path, threads: int) -> Settings:
    """Tries one axis at a time. A batch is compute-bound, so a few layers are enough to compare settings."""
    shallow, whole = prepared("shallow", str(folder)), results.batch
    vocabulary = read_config(shallow)["vocab_size"]
    batch = Batch(whole.requests, whole.prompt_tokens // 2, whole.new_tokens // 4, ids_below=vocabulary)
    axes = peer.server_axes()
    best = first_choices(axes)
    for axis in axes:
        for settings in (best | choice for choice in axis):
            if all(settings != earlier for earlier, _ in results.peer_trials):
                seconds = time_peer(peer, shallow, threads, batch, settings)
                say(f"  trial of {PEER} {settings}: {figure(seconds)} s")
                results.peer_trials.append((settings, seconds))
        best, _ = min(results.peer_trials, key=lambda trial: trial[1])
    return best


def measure(folder: Path, threads: int, peer: LlamaCpp) -> Throughput:
    results = Throughput(BATCH)
    settings: Settings = {}
    peer_goes_on = True
    for index in range(ROUNDS):
        say(f"Throughput: round {index + 1} of {ROUNDS}")
        batch = replace(BATCH, seed=index)
        time_farspan(results, folder, threads, batch)
        if not peer_goes_on:
            continue
        try:
            settings = settings or choose_settings(results, peer, folder, threads)
            results.add(PEER, time_peer(peer, folder, threads, batch, settings))
        except (LeftOutError, process.ChildError) as error:
            say(str(error))
            results.peer_note = f"Left out: {str(error).splitlines()[0]}"
            results.failed = isinstance(error, process.ChildError)
            peer_goes_on = False
        else:
            chosen = ", ".join(f"{name} {value}" for name, value in settings.items())
            results.peer_note = f"{peer.build.version()}; {BATCH.requests} slots, {chosen}"
            peer_goes_on = results.seconds[PEER][-1] <= PEER_PATIENCE_SECONDS
    return results
