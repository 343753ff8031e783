"""Intervals for an excess loss along a run, and what they allow one to decide."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import stdtr, stdtrit

from trainmem.stats.effect import LEAST_MARGIN, Effect, effect_of

PARTS = 16  # disjoint parts of a probe, whose spread gives its sampling error
CAP = 10  # margins; see `Excess.shown_harm`
HARDLY = 0.7  # of a variance; a ratio above this is too often chance
_FACTORS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Excess:
    """A table of units × probe parts × steps, given by its means over parts and over units.

    Both are samples, so their variances add, with Satterthwaite's degrees of freedom. Their
    interaction is in both, so the intervals err on the wide side.
    """

    units: np.ndarray  # (unit, step)
    parts: np.ndarray  # (part, step); it may have no rows
    shared: np.ndarray | float = 0.0  # the variance of chance that all units have in common
    more: tuple[int, int] = (1, 1)  # as if there were this many times the units and probe rows
    level: float = 0.95

    @property
    def mean(self) -> np.ndarray:
        return self.units.mean(axis=0) if len(self.units) else self.units.sum(axis=0) * math.nan

    def _error(self) -> tuple[np.ndarray, np.ndarray]:
        """The standard error at each step, and its degrees of freedom."""
        count = len(self.units) * self.more[0]
        if len(self.units) < 2:
            return np.full_like(self.mean, math.nan), np.ones_like(self.mean)
        terms = [(self.units.var(axis=0, ddof=1) / count + self.shared, count - 1)]
        if (parts := len(self.parts)) > 1:
            terms.append((self.parts.var(axis=0, ddof=1) / parts / self.more[1], parts - 1))
        total = np.sum([variance for variance, _ in terms], axis=0)
        inverse = sum((v / np.where(total > 0, total, 1)) ** 2 / freedom for v, freedom in terms)
        return np.sqrt(total), 1 / np.where(total > 0, inverse, 1)

    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """For each step by itself."""
        error, freedom = self._error()
        half = stdtrit(freedom, (1 + self.level) / 2) * error
        return self.mean - half, self.mean + half

    def floor(self) -> np.ndarray:
        """A lower bound that holds for all steps at once, and so also for the peak.

        Neighbouring steps are nearly the same test. The bound of Hunter and Worsley counts them
        by the length of the path that their residuals trace on a sphere.
        """
        error, freedom = self._error()
        if not (error > 0).any():
            return self.mean - error
        usual = float(np.median(freedom[error > 0]))
        risk = (1 - self.level) / 2
        tails = np.geomspace(risk, risk / len(error), 64)  # the last is Bonferroni's
        heights = stdtrit(usual, 1 - tails)
        crossings = self._length() / (2 * math.pi) * (1 + heights**2 / usual) ** ((1 - usual) / 2)
        tail = max(tails[-1], *tails[stdtr(usual, -heights) + crossings <= risk], 0)
        return self.mean - stdtrit(freedom, 1 - tail) * error

    def _length(self) -> float:
        samples = [rows for rows in (self.units, self.parts) if len(rows) > 1]
        residuals = np.vstack([(rows - rows.mean(axis=0)) / len(rows) for rows in samples])
        norms = np.linalg.norm(residuals, axis=0)
        directions = residuals[:, norms > 0] / norms[norms > 0]
        return float(np.arccos((directions[:, 1:] * directions[:, :-1]).sum(0).clip(-1, 1)).sum())

    def shown_harm(self, margin: float) -> np.ndarray:
        """The lower bound that `harmful` rests on.

        A loss that blows up in a few units would widen the interval until nothing is shown. So
        harm may also be shown on values cut off at `CAP` margins, whose mean is no larger.
        """
        low = self.floor()
        if (self.units > CAP * margin).any():
            capped = np.minimum(self.units, CAP * margin)
            shrunk = capped.mean(axis=0).clip(0) / np.where(self.mean > 0, self.mean, 1)
            parts = self.parts * np.where(self.mean > 0, shrunk, 1)
            low = np.fmax(low, replace(self, units=capped, parts=parts).floor())
        return low

    def effect(self, margin: float, noise_floor: float = 0.0) -> Effect:
        """Harmless is a claim about every step, so one test for each step is enough for it."""
        low, high = self.shown_harm(margin), self.interval()[1]
        return effect_of(low - noise_floor, high + noise_floor, margin)

    def is_helped_by_units(self, margin: float, noise_floor: float = 0.0) -> bool:
        """Not once the probe's error is all that is left, and the excess stays open even so."""
        endless = replace(self, more=(_FACTORS[-1] ** 2, 1))
        narrows = (endless._error()[0] < 0.9 * self._error()[0]).any()
        return bool(narrows) or endless.effect(margin, noise_floor) != "unclear"

    def settled_by(self, margin: float, noise_floor: float = 0.0) -> tuple[int, int] | None:
        """The least multiples of the units and probe rows that decide, if the means stay."""
        for more in sorted(product(_FACTORS, _FACTORS), key=lambda m: (m[0] * m[1], m[1])):
            if replace(self, more=more).effect(margin, noise_floor) != "unclear":
                return more
        return None


def default_margin(losses: list[np.ndarray]) -> float:
    """The loss's spread between data orders, from each model's table of (repeat, step)."""
    variances = [table.var(axis=0, ddof=1).mean() for table in losses if len(table) > 1]
    level = np.mean([np.abs(table).mean() for table in losses])
    return float(max(math.sqrt(np.mean(variances or [0])), LEAST_MARGIN * level))


def unaveraged_variance(
    losses: list[np.ndarray], reference: list[np.ndarray]
) -> np.ndarray | float:
    """A stream whose order hardly varies has the same luck in every repeat, good or bad.

    The variance of that luck is what its losses lack of the variance between reshuffles.
    """
    if any(len(table) < 2 for table in losses):
        return 0.0
    variance, reference_variance = (
        np.mean([t.var(axis=0, ddof=1) for t in tables], 0) for tables in (losses, reference)
    )
    known = np.isfinite(variance) & (reference_variance > 0)
    ratio = float(np.median(variance[known] / reference_variance[known])) if known.any() else 1.0
    return reference_variance * (1 - ratio) if ratio < HARDLY else 0.0


def recovery(steps: np.ndarray, excess: np.ndarray, margin: float) -> float:
    """The first reading from which the excess stays within the margin: 0 if it never leaves."""
    above = np.flatnonzero(~(excess <= margin))
    if not len(above):
        return 0.0
    return float(steps[above[-1] + 1]) if above[-1] + 1 < len(steps) else math.inf
