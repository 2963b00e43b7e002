"""What /metrics shows; docs/server.md lists it."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farspan import LLM, Speeds

# The gauges and counters are listed by their keys in `LLM.stats()`.
_GAUGES = {
    "running": ("requests_running", "Sequences that hold pages"),
    "waiting": ("requests_waiting", "Sequences in the queue"),
    "pages_live": ("pages_live", "Pages that unfinished sequences hold"),
    "pages_total": ("pages", "Pages that the KV cache has room for"),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Generated tokens",
    "drafted_tokens": "Tokens guessed from the context",
    "accepted_drafts": "Guesses that were right",
    "steps": "Forward passes",
    "preemptions": "Sequences that gave up their pages to older ones",
    "disk_bytes_read": "Bytes read from the disk tier",
    "disk_bytes_written": "Bytes written to the disk tier",
    "disk_damaged_entries": "Entries of the disk tier that could not be used",
    "disk_failed_writes": "Writes to the disk tier that failed",
}

# These gauges show the server's own state.
_WATCHED = {
    "paused": ("requests_paused", "Sequences that the server keeps out of the engine's queue"),
    "request_bytes": ("request_bytes", "Bytes of bodies and prompts"),
    "answer_bytes": ("answer_bytes", "Bytes of answers that have not been sent"),
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self.responses = Counter(
            "farspan_responses",
            "Completions by status; 499 if the client left",
            ["status"],
            registry=registry,
        )
        self._first_token = Histogram(
            "farspan_time_to_first_token_seconds",
            "From arrival to the first token",
            buckets=[2.0**n for n in range(-5, 14)],
            registry=registry,
        )
        self._later_token = Histogram(
            "farspan_time_per_output_token_seconds",
            "From a token to the next",
            buckets=[2.0**n for n in range(-8, 5)],
            registry=registry,
        )
        self._prefill = Gauge(
            "farspan_prefill_tokens_per_second", "Of the latest step with prompt tokens", registry=registry
        )
        self._decode = Gauge(
            "farspan_decode_tokens_per_second", "Of the latest step without any", registry=registry
        )

    def watch(self, **values: Callable[[], float]) -> None:
        for key, value in values.items():
            name, meaning = _WATCHED[key]
            Gauge(f"farspan_{name}", meaning, registry=self._registry).set_function(value)

    def add_token(self, seconds: float, *, is_first: bool) -> None:
        (self._first_token if is_first else self._later_token).observe(seconds)

    def add_step(self, speeds: Speeds) -> None:
        for gauge, speed in ((self._prefill, speeds.prefill), (self._decode, speeds.decode)):
            if speed is not None:
                gauge.set(speed)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for key, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"farspan_{name}", meaning, stats[key])
        for key, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"farspan_{key}", meaning, stats[key])
        tiers = GaugeMetricFamily("farspan_kv_bytes", "Bytes of the KV cache in each tier", labels=["tier"])
        for tier, size in stats["kv_bytes"].items():
            tiers.add_metric([tier], size)
        yield tiers

    def page(self) -> bytes:
        return generate_latest(self._registry)
