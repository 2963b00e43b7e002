"""The cases of the `server` suite. Each starts its own servers on loopback."""

from bench.suites.tiers import NEEDLE_MODEL, NEEDLE_OPTIONS

MODEL = NEEDLE_MODEL
YARN_OPTIONS = NEEDLE_OPTIONS
CLIENTS = 64
TOKEN_IDS = range(1000, 40_000)  # none of them is special


def against_goal(text: str, *, met: bool) -> str:
    return text if met else f"**{text}**"
