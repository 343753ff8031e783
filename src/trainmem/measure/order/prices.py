"""What each order of a run's rows costs in final loss, and which order to train on next."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from trainmem.measure.order.result import MIMIC
from trainmem.stats.effect import Effect
from trainmem.stats.excess import PARTS, Excess, default_margin

SCRIPT, RESHUFFLED = "the script's order", "reshuffled"
REGIME_MIMIC = SCRIPT + MIMIC
HELD_OUT = "held out"  # in the column `rows`, which otherwise names a regime
LOSSES = ["loss", *(f"part_{index}" for index in range(PARTS))]
FEWEST_RESHUFFLES, MOST_RESHUFFLES = 4, 8
_MOST_OF_A_BUFFER = 4  # runs


def buffer_name(size: int) -> str:
    return f"a buffer of {size:,} rows"


def buffer_sizes(rows: int, batch: int) -> list[int]:
    """Three quarters of the rows, half, a quarter and so on, rounded up to two digits."""
    shares = [0.75, *0.5 ** np.arange(1, math.log2(rows))]
    sizes = [math.ceil(share * rows) for share in shares]
    units = [10 ** max(0, len(str(size)) - 2) for size in sizes]
    rounded = {-(-size // unit) * unit for size, unit in zip(sizes, units, strict=True)}
    return sorted(size for size in rounded if batch <= size < rows)


@dataclass(frozen=True)
class Prices:
    """`frame` has a row for each order, repeat, step and set of rows that was read."""

    frame: pd.DataFrame
    is_independent: bool  # as far as the stream's gradients show
    given_margin: float | None = None

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        """For each order: (repeat, reading, the whole probe and its parts)."""
        held_out = self.frame[self.frame["rows"] == HELD_OUT]
        return {
            str(order): rows[LOSSES].to_numpy().reshape(rows["repeat"].nunique(), -1, len(LOSSES))
            for order, rows in held_out.groupby("order", sort=False)
        }

    def runs(self, order: str) -> int:
        return len(self._tables.get(order, ()))

    def final(self, order: str) -> float:
        table = self._reshuffles if order == RESHUFFLED else self._tables[order]
        return float(table[:, -1, 0].mean()) if len(table) else math.nan

    def cost(self, order: str) -> float:
        """It is infinite if only this order diverges."""
        if math.isnan(self.final(order)) and len(self._reshuffles):
            return math.inf
        return self.final(order) - self.final(RESHUFFLED)

    @cached_property
    def _reshuffles(self) -> np.ndarray:
        """Those that stayed finite."""
        table = self._tables[RESHUFFLED]
        return table[np.isfinite(table[:, -1, 0])]

    @property
    def diverged_reshuffles(self) -> int:
        return self.runs(RESHUFFLED) - len(self._reshuffles)

    @cached_property
    def margin(self) -> float:
        if self.given_margin is not None:
            return self.given_margin
        return default_margin([self._reshuffles[:, -1:, 0]]) if len(self._reshuffles) else math.nan

    def excess(self, order: str, readings: int = 1) -> Excess:
        """At its last readings. Each run of an order has luck, at least as much as a reshuffle."""
        table, reshuffles = self._tables[order][:, -readings:], self._reshuffles[:, -readings:]
        gaps = table.mean(axis=0) - reshuffles
        if len(reshuffles) < 2:
            return Excess(gaps[..., 0], gaps[:0, :, 0])
        spreads = [
            runs[..., 0].var(axis=0, ddof=1) for runs in (reshuffles, table) if len(runs) > 1
        ]
        parts = gaps[..., 1:].mean(axis=0).T
        return Excess(
            gaps[..., 0], parts[np.isfinite(parts).all(1)], np.max(spreads, 0) / len(table)
        )

    def effect(self, order: str) -> Effect:
        """Within the span."""
        if len(self._reshuffles) < 2:
            return "unclear"
        if math.isinf(self.cost(order)):
            return "unclear" if self.diverged_reshuffles else "harmful"
        excess = self.excess(order)
        if order == SCRIPT and self.is_independent and self._is_luck(excess):
            return "harmless"
        return excess.effect(self.margin)

    def _is_luck(self, excess: Excess) -> bool:
        """Could one more reshuffle end there? With under three, any loss could."""
        if excess.mean[0] <= self.margin:
            return True
        low, _ = replace(excess, parts=excess.parts[:0]).interval()
        return len(excess.units) > 2 and bool(low[0] <= 0)

    @property
    def long_memory(self) -> float | None:
        """What the script's order costs beyond its mimic, if that is more than a mimic's luck."""
        if self.runs(REGIME_MIMIC) < 2:
            return None
        gaps = self.final(SCRIPT) - self._tables[REGIME_MIMIC][:, -1:, 0]
        low, _ = Excess(gaps, gaps[:0], gaps.var(ddof=1)).interval()
        return float(gaps.mean()) if low[0] > 0 and gaps.mean() > self.margin else None

    def smallest_harmless(self, sizes: list[int]) -> int | None:
        """Of the buffers that were tried. None counts that lies below a harmful one."""
        smallest = None
        for size in reversed(sizes):
            effect = self.effect(buffer_name(size)) if self.runs(buffer_name(size)) else "unclear"
            if effect == "harmful":
                break
            if effect == "harmless":
                smallest = size
        return smallest


def next_order(prices: Prices, sizes: list[int], mimics: int, repeats: int | None) -> str | None:
    """The order that is worth one more pass, once the script's own and a reshuffle have had one."""
    reshuffles, most = prices.runs(RESHUFFLED), repeats or MOST_RESHUFFLES
    effect = prices.effect(SCRIPT)
    if reshuffles < (repeats or FEWEST_RESHUFFLES) or (effect == "unclear" and reshuffles < most):
        return RESHUFFLED
    if effect == "harmless" or prices.is_independent or math.isnan(prices.margin):
        return None
    if prices.runs(REGIME_MIMIC) < mimics:
        return REGIME_MIMIC
    low, high = 0, len(sizes)
    while low < high:  # a larger buffer is taken to be no worse
        middle = (low + high) // 2
        order = buffer_name(sizes[middle])
        if _is_open(prices, order, repeats or _MOST_OF_A_BUFFER):
            return RESHUFFLED if reshuffles < min(most, 2 * prices.runs(order) + 2) else order
        if prices.effect(order) == "harmless":
            high = middle
        else:
            low = middle + 1
    return None


def _is_open(prices: Prices, order: str, most: int) -> bool:
    """Could more runs show it to be harmless? Whether it is harmful decides nothing."""
    if not (runs := prices.runs(order)):
        return True
    if runs >= most or prices.cost(order) > prices.margin * (2 if runs == 1 else 1):
        return False
    return runs == 1 or prices.effect(order) == "unclear"
