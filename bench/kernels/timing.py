"""How calls are timed, and how PyTorch's fastest settings are found."""

import math
import statistics
import time
from dataclasses import dataclass, field

import torch

from bench.kernels.problem import Call, Problem
from bench.kernels.results import Settings, settings_text

DTYPES = ("bfloat16", "float32", "float16")
TRIAL_SECONDS = 0.08
ROUND_SECONDS = 0.25
WARM_UP_SECONDS = 0.5  # the most that a first call is taken to lose to later ones
SLOW_SECONDS = 4  # a call this long needs no warm-up
PATIENCE_SECONDS = 15  # a call's rounds end when they have taken this long
HOPELESS = 5  # a dtype that starts so many times slower than another did is not tuned
FINALISTS = 3


class DisagreementError(Exception):
    pass


class Timer:
    """Makes a first call, which warms up and gives the result of turn 0."""

    def __init__(self, problem: Problem, call: Call) -> None:
        self.problem, self.call = problem, call
        begin = time.perf_counter()
        self.result = call(0)
        self.first_seconds = time.perf_counter() - begin
        self.rounds = [self.first_seconds] if self.first_seconds > SLOW_SECONDS else []

    def median(self, duration: float) -> float:
        """The median seconds of the calls that fit in `duration`. At least one call is made."""
        seconds: list[float] = []
        end = time.perf_counter() + duration
        while not seconds or time.perf_counter() < end:
            turn, begin = next(self.problem.turns), time.perf_counter()
            self.call(turn)
            seconds.append(time.perf_counter() - begin)
        return statistics.median(seconds)


def take_rounds(timers: list[Timer], rounds: int) -> None:
    """The timers take turns, so that a slow moment of the machine meets all alike."""
    for _ in range(rounds):
        for timer in timers:
            if len(timer.rounds) < rounds and sum(timer.rounds) < PATIENCE_SECONDS:
                time.sleep(0.05)  # The other engine's idle threads stop spinning meanwhile.
                timer.rounds.append(timer.median(ROUND_SECONDS))


def checked_peer(problem: Problem, settings: Settings, ours: torch.Tensor) -> Timer:
    """Raises unless PyTorch's result agrees with Farspan's for turn 0, `ours`."""
    timer = Timer(problem, problem.peer(getattr(torch, str(settings["dtype"])), settings))
    difference = problem.difference(ours, timer.result)
    if not difference <= problem.tolerance:
        raise DisagreementError(
            f"{problem.case.title}: Farspan and PyTorch ({settings_text(settings)}) differ by "
            f"{difference:.2%}, where {problem.tolerance:.0%} is allowed"
        )
    return timer


@dataclass
class Search:
    """For each dtype, changes one setting at a time until none helps, and times the leaders again."""

    problem: Problem
    ours: torch.Tensor
    trials: list[tuple[float, Settings]] = field(default_factory=list)

    def fastest(self) -> Settings:
        first = {name: choices[0] for name, choices in self.problem.axes().items()}
        starts, finals = [], []
        for dtype in DTYPES:
            start: Settings = {"dtype": dtype, **first}
            # Whether a dtype is emulated depends on the kind of product too.
            kinds = self.problem.axes().get("products", [])
            start = min([start, *(start | {"products": kind} for kind in kinds)], key=self.seconds)
            starts.append(self.seconds(start))
            if starts[-1] < HOPELESS * min(starts):
                self.descend(start)
                finals += self.final(dtype)
        return min(finals, key=lambda final: final[0])[1]

    def seconds(self, settings: Settings) -> float:
        for seconds, tried in self.trials:
            if tried == settings:
                return seconds
        timer = checked_peer(self.problem, settings, self.ours)
        best = min((seconds for seconds, _ in self.trials), default=math.inf)
        once = timer.rounds or timer.first_seconds > WARM_UP_SECONDS + HOPELESS * best
        self.trials.append((timer.first_seconds if once else timer.median(TRIAL_SECONDS), settings))
        return self.trials[-1][0]

    def descend(self, best: Settings) -> None:
        before = None
        while best != before:
            before = best
            for name, choices in self.problem.axes().items():
                best = min([best, *(best | {name: choice} for choice in choices)], key=self.seconds)

    def final(self, dtype: str) -> list[tuple[float, Settings]]:
        fastest_first = sorted(self.trials, key=lambda trial: trial[0])
        # A dtype whose best is far behind has no finalist.
        close = [settings for seconds, settings in fastest_first if seconds < 1.5 * fastest_first[0][0]]
        leaders = [settings for settings in close if settings["dtype"] == dtype][:FINALISTS]
        timers = [checked_peer(self.problem, settings, self.ours) for settings in leaders]
        return [
            (timer.median(ROUND_SECONDS), settings) for timer, settings in zip(timers, leaders, strict=True)
        ]
