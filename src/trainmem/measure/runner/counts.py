"""How many seeds and repeats are wanted, and which of them are still to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from trainmem.errors import InputError, check_count
from trainmem.measure.runner.journal import Journal
from trainmem.measure.runner.seeds import Facts, FinishedBlock
from trainmem.stats import precision
from trainmem.stats.arguments import check_positive

STOP_FROM, STOP_EVERY = 64, 32  # the published rule for stopping early
MAX_REPEATS_IN_ALL = 1_000_000


class Work(NamedTuple):
    seed: int
    repeats: range
    facts: Facts | None  # from earlier work on this seed
    deltas: np.ndarray  # of its earlier repeats, where the stopping rule needs them


@dataclass(frozen=True)
class Counts:
    """With a `precision`, the seeds and repeats are those of the pilot."""

    seeds: tuple[int, ...]
    repeats: int
    precision: float | None = None
    early_stop: float | None = None

    def __post_init__(self) -> None:
        check_count("repeats", self.repeats, 2 if self.precision else 1)
        if len(self.seeds) * self.repeats > MAX_REPEATS_IN_ALL:
            raise InputError(f"Seeds times repeats may be at most {MAX_REPEATS_IN_ALL:,}.")
        if self.precision is not None:
            check_positive("precision", self.precision)
        if self.precision and self.early_stop:
            raise InputError("precision and early_stop both decide the repeats; give only one.")

    def settled(self, deltas: np.ndarray) -> bool:
        """Is one seed's normal 95% half-width small enough, at a point where the rule looks?"""
        if not self.early_stop or len(deltas) < STOP_FROM or len(deltas) % STOP_EVERY:
            return False
        finite = deltas[np.isfinite(deltas)]
        return len(finite) > 1 and 1.96 * finite.std(ddof=1) / len(finite) ** 0.5 <= self.early_stop

    def wanted(self, journal: Journal, cell: str = "") -> tuple[list[int], int]:
        design = journal.notes.get(f"design{cell}")
        if design is None:
            return list(self.seeds), self.repeats
        return design["seeds"], design["repeats"]

    def remaining(self, journal: Journal, cell: str = "") -> list[Work]:
        parts = journal.parts(cell)
        seeds, repeats = self.wanted(journal, cell)
        work = [w for seed in seeds for w in self._gaps(seed, repeats, parts)]
        if work or not self.precision or f"design{cell}" in journal.notes:
            return work
        journal.note(f"design{cell}", self._design(parts))
        return self.remaining(journal, cell)

    def _gaps(self, seed: int, repeats: int, parts: Sequence[FinishedBlock]) -> list[Work]:
        of_seed = [part for part in parts if part.seed == seed]
        gaps, done = [], 0
        deltas = headline(of_seed) if self.early_stop else np.empty(0)
        last = of_seed[-1].stop if of_seed and self.settled(deltas) else repeats
        for start, stop in [*((part.start, part.stop) for part in of_seed), (last, last)]:
            if start > done:
                gaps.append(
                    Work(seed, range(done, start), of_seed[0].facts if of_seed else None, deltas)
                )
            done = stop
        return gaps

    def _design(self, parts: Sequence[FinishedBlock]) -> dict[str, object]:
        assert self.precision is not None
        models: dict[str, list[FinishedBlock]] = {}
        for part in parts:
            models.setdefault(part.facts["model"], []).append(part)
        pilot = [deltas[np.isfinite(deltas)] for deltas in map(headline, models.values())]
        if min(map(len, pilot)) < 2:
            raise InputError("Too few of the pilot's repeats were finite to plan from; lower lr.")
        if len(pilot) == 1:
            design = precision.design_for_one_model(pilot[0], self.precision, len(self.seeds))
        else:
            design = precision.design(pilot, self.precision, *_costs(parts))
        if design.half_width > self.precision:
            raise InputError(
                f"A half-width of {self.precision:g} is out of reach: {design.seeds} seeds × "
                f"{design.repeats} repeats, the most allowed, would give {design.half_width:.2g}."
            )
        first = max(self.seeds) + 1
        more = range(first, first + max(0, design.seeds - len(self.seeds)))
        return {**design._asdict(), "seeds": [*self.seeds, *more], "target": self.precision}


def as_seeds(given: int | Iterable[int]) -> tuple[int, ...]:
    if not isinstance(given, Iterable):
        check_count("seeds", given)
        return tuple(range(min(given, MAX_REPEATS_IN_ALL + 1)))
    seeds = tuple(given)
    whole = all(isinstance(seed, Integral) and 0 <= seed < 2**32 for seed in seeds)
    if not seeds or not whole or len(set(seeds)) < len(seeds):
        raise InputError("seeds must be a count, or a list of distinct whole numbers from 0 up.")
    return tuple(map(int, seeds))


def headline(parts: Iterable[FinishedBlock]) -> np.ndarray:
    """Δ for each repeat, in the first metric, under `carry` or else the first condition."""
    return np.concatenate([np.empty(0), *(_headline(part.frame) for part in parts)])


def _headline(frame: pd.DataFrame) -> np.ndarray:
    conditions, metrics = frame["condition"].to_numpy(), frame["metric"].to_numpy()
    condition = "carry" if "carry" in conditions else conditions[0]
    return frame["delta"].to_numpy()[(conditions == condition) & (metrics == metrics[0])]


def _costs(parts: Sequence[FinishedBlock]) -> tuple[float, float]:
    """Seconds for one more seed and for one more repeat. Medians, as first calls are slow."""
    overhead = max(part.facts.get("block_seconds") or 0.0 for part in parts)
    # Timings are noisy, and repeats are never free.
    per_repeat = [
        max(p.seconds - overhead, p.seconds / 4) / (p.stop - p.start) for p in parts if p.seconds
    ]
    setup = np.median([part.facts["setup_seconds"] for part in parts])
    return float(setup + overhead), float(np.median(per_repeat or [0]))
