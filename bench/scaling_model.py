"""Replays the recorded tasks of a step on more workers than this machine has."""

import heapq
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """One call of the thread pool. All times are in seconds."""

    caller: str
    in_order: bool
    serial: float  # what the calling thread did alone since the job before
    tasks: list[float]


@dataclass(frozen=True)
class Replay:
    serial: float
    barriers: float
    jobs: float  # from each one's start to the end of its last task

    def seconds(self, streaming: float = 0) -> float:
        """`streaming` is what memory needs for the step's bytes. The jobs cannot end sooner."""
        return self.serial + self.barriers + max(self.jobs, streaming)


def typical_step(steps: Sequence[Sequence[Job]]) -> list[Job]:
    """Takes medians over the steps that were cut alike, since one interruption would stall all workers."""
    shapes = [tuple(len(job.tasks) for job in step) for step in steps]
    [(common, _)] = Counter(shapes).most_common(1)
    alike = [step for step, shape in zip(steps, shapes, strict=True) if shape == common]
    return [
        Job(
            same[0].caller,
            same[0].in_order,
            statistics.median(job.serial for job in same),
            [statistics.median(times) for times in zip(*(job.tasks for job in same), strict=True)],
        )
        for same in zip(*alike, strict=True)
    ]


def job_seconds(job: Job, speeds: Sequence[float]) -> float:
    """Hands out the tasks as src/platform/thread_pool.cpp does, to workers of these relative speeds."""
    count, total = len(speeds), sum(speeds)
    if job.in_order:
        ranges = [deque(job.tasks)] * count
    else:
        edges = [int(len(job.tasks) * sum(speeds[:i]) / total + 1 - 1e-6) for i in range(count + 1)]
        ranges = [deque(job.tasks[edges[i] : edges[i + 1]]) for i in range(count)]
    # A worker that is given no task is not woken.
    free = [(0.0, worker) for worker in range(count) if worker == 0 or ranges[worker]]
    end = 0.0
    while free:
        end, worker = heapq.heappop(free)
        others = (ranges[(worker + distance) % count] for distance in range(count))
        if tasks := next(filter(None, others), None):
            task = tasks.popleft() if tasks is ranges[worker] else tasks.pop()
            heapq.heappush(free, (end + task / speeds[worker], worker))
    return end


def replay(step: Sequence[Job], speeds: Sequence[float], barrier: float) -> Replay:
    return Replay(
        serial=sum(job.serial for job in step),
        barriers=barrier * sum(bool(job.tasks) for job in step),
        jobs=sum(job_seconds(job, speeds) for job in step),
    )
