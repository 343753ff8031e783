"""Whether a replay is the script's own step, and why."""

from typing import Literal, NamedTuple

from trainmem.state.ranks import gathered

Faithful = Literal["no", "unknown", "yes"]


class ReplayVerdict(NamedTuple):
    faithful: Faithful
    reason: str = ""
    line: str | None = None  # at fault


YES = ReplayVerdict("yes")


def agreed(verdict: ReplayVerdict) -> ReplayVerdict:
    """The worst of all ranks', so that they go on alike."""
    return min(
        gathered(verdict), key=lambda verdict: ("no", "unknown", "yes").index(verdict.faithful)
    )
