"""How a peer's settings are chosen: pinned, taken from an earlier run, or found in trials."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import process
from bench.contenders import Contender, Job, Measurement, Settings, first_choices
from bench.suites import say
from bench.suites.engine_tables import EngineResults, speed
from bench.workload import Case


def pin(text: str) -> tuple[str, Settings]:
    """The argument ENGINE:NAME=VALUE,NAME=VALUE."""
    engine, _, pairs = text.partition(":")
    if not all(pair.count("=") == 1 for pair in pairs.split(",")):
        raise argparse.ArgumentTypeError(f"must be like openvino:cache=f16,attention=paged, not {text}")
    return engine, dict(pair.split("=") for pair in pairs.split(","))


def earlier_runs(paths: Iterable[Path], suite: str) -> list[dict[str, Any]]:
    """A suite's results in these JSON files."""
    return [run for path in paths if (run := json.loads(path.read_bytes())["suites"].get(suite))]


def earlier_settings(runs: Iterable[dict[str, Any]]) -> dict[tuple[str, str], Settings]:
    """The settings by contender and name of the case. A later run, and a longer case, override."""
    return {
        (contender, found["case"]["name"]): found["settings"]
        for run in runs
        for contender, cases in run["measurements"].items()
        for found in cases.values()
    }


def try_settings(contender: Contender, job: Job, axes: list[list[Settings]]) -> list[Measurement]:
    """Returns the trials, fastest first. A setting that the peer fails on is passed over."""
    best = first_choices(axes)
    tried: list[Settings] = []
    trials: list[Measurement] = []
    for axis in axes:
        for settings in (best | choice for choice in axis):
            if settings in tried:
                continue
            tried.append(settings)
            label = f"  trial of {contender.name}, {job.case.title} {settings}"
            try:
                trials += contender.measure(replace(job, settings=settings))
            except process.ChildError as error:
                say(f"{label} failed: {process.last_line(error)}")
            else:
                say(f"{label}: {speed(trials[-1])}")
        trials.sort(key=lambda trial: min(trial.seconds))
        best = trials[0].settings if trials else best
    return trials


class Chooser:
    def __init__(
        self, arguments: argparse.Namespace, results: EngineResults, earlier: Iterable[dict[str, Any]]
    ) -> None:
        """`earlier` are EngineResults as JSON, whose settings need no trial."""
        self._results = results
        self._exhaustive = arguments.exhaustive
        self._pins: list[tuple[str, Settings]] = arguments.pin
        self._known = earlier_settings(earlier)
        self._searched: set[tuple[str, Case]] = set()

    def settings(self, contender: Contender, job: Job) -> Settings:
        pinned = {
            name: value
            for engine, pins in self._pins
            if engine == contender.name
            for name, value in pins.items()
        }
        key = contender.name, job.case.name
        if key not in self._known or (self._exhaustive and (contender.name, job.case) not in self._searched):
            self._known[key] = self._search(contender, job, pinned)
            self._searched.add((contender.name, job.case))
        return self._known[key] | pinned

    def _search(self, contender: Contender, job: Job, pinned: Settings) -> Settings:
        short_case = "decode-short" if job.case.kind == "decode" else "prefill-short"
        inherits = job.case.kind != "start" and not self._exhaustive
        shorter = self._known.get((contender.name, short_case), {}) if inherits else {}
        axes = [[choice | pinned for choice in axis] for axis in contender.axes(job, shorter)]
        first = first_choices(axes)
        if all(first | choice == first for axis in axes for choice in axis):
            return first
        trials = try_settings(contender, job if self._exhaustive else contender.trial(job), axes)
        self._results.trials.setdefault(contender.name, []).extend(trials)
        return trials[0].settings if trials else first
