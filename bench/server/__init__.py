"""The cases of the `server` suite. Each starts its own servers on loopback."""

from bench.suites.tiers import NEEDLE_MODEL, NEEDLE_OPTIONS

MODEL = NEEDLE_MODEL
YARN_OPTIONS = NEEDLE_OPTIONS
CLIENTS = 64
TOKEN_IDS = range(1000, 40_000)  # none of them is special


def expect_zero(count: float) -> str:
    """A table's cell for a count of faults or leaks, which is bold unless there are none."""
    return f"**{count:.0f}**" if count else "0"
