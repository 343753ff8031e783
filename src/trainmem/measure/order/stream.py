"""What is known of a script's stream before any order is trained on."""

import math
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from trainmem.measure.order.prices import buffer_sizes

MOSTLY = 0.9  # of the updates; a short last batch in each epoch needs no caution
_MIMICS = 3  # runs, whose spread shows how much luck there is in an order of regimes


def regime_name(number: int) -> str:
    """A to Z, and then A2 and so on."""
    rounds, letter = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[letter] + (str(rounds + 1) if rounds else "")


@dataclass(frozen=True)
class StreamFacts:
    """Rows are counted on one rank."""

    regimes: list[dict[str, Any]]  # each stretch's name, and its first and last update
    correlated: float | None  # updates, within a regime; None if the gradients do not vary
    clumped: float  # a batch's variance, over that of one whose rows are drawn independently
    batch: int
    rows: int
    movable: float  # the share of the updates whose rows can part
    is_ragged: bool  # do their shapes keep many rows from meeting?
    begins_early: bool  # is the span at the start of the run?
    horizon: float  # updates over which the optimizer's momentum averages

    @property
    def first(self) -> int:
        return int(self.regimes[0]["first"])

    @property
    def last(self) -> int:
        return int(self.regimes[-1]["last"])

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(regime["name"] for regime in self.regimes))

    @property
    def recurring(self) -> list[str]:
        stretches = [regime["name"] for regime in self.regimes]
        return [name for name in self.names if stretches.count(name) > 1]

    @property
    def inflation(self) -> float:
        """So many rows of the stream are worth one that is drawn independently."""
        if self.correlated is None:
            return math.nan
        return max(1.0, self.clumped * self.correlated)

    @property
    def is_independent(self) -> bool:
        # The bound leaves room for the estimates' noise, also where gradients have one direction.
        bound = 1.25 + 6 / math.sqrt(self.length)
        return len(self.regimes) == 1 and self.inflation <= bound and self.clumped <= bound

    @property
    def mimics(self) -> int:
        """The runs that the mimic needs. That of one regime is a reshuffle."""
        return _MIMICS if len(self.regimes) > 1 else 0

    @property
    def buffer_sizes(self) -> list[int]:
        return buffer_sizes(self.rows, self.batch)
