"""The multi-time table: every sequence of named histories, and what each choice leaves behind."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.learner.engine import Figures
from trainmem.learner.phase import as_phase
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.measure.tomography.result import TomographyResult
from trainmem.state.snapshot import State
from trainmem.stats import factorial

MAX_SLOTS = 32
TABLE_VALUES = 2**24  # for all sequences together; longer responses are sketched


def tomography(
    source: Source,
    histories: Histories | Mapping[str, Any],
    probe: Any,
    *,
    slots: int = 3,
    budget: int = 1024,
    sample: int | None = None,
    seeds: Seeds = None,
    repeats: int = 4,
    engine: str = "auto",
    out: str | Path | None = None,
) -> TomographyResult:
    """Train on every sequence of `slots` histories, and split the predictions' variation by lag.

    With m histories and T slots, that takes m + m² + … + mᵀ phases. The effects are ANOVA terms of
    the probe's probabilities, as root mean squares. `order_effects` is the distance between XY and
    YX in the last two slots. `depth` is the fewest last slots that predict a left-out sequence with
    R² ≥ 0.95.

    With `sample` the terms are fitted by least squares, which makes small ones too large. A table
    of over 2²⁴ values is folded into that many by a count sketch, which at the default budget moves
    a term by about 1% at most.

    Args:
        source: A function `build(seed)` that returns a trained `Learner`, or one `Learner`.
        histories: A dict from names to lists of batches, or `histories(rng)` that returns one.
        probe: The held-out batches, or a `Dataset`, that predictions are compared on.
        slots: The length of a sequence. Lag 0 is the last slot.
        budget: The most sequences to run in one repeat.
        sample: Run this many random sequences in place of all.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Fresh draws of the histories for each seed.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result with the `effects` of each lag, their `interactions`, the `order_effects`, and the
        memory's `depth`.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> named = {name: [(torch.randn(8, 4), torch.randint(3, (8,)))] for name in "xy"}
        >>> len(tm.tomography(learner, named, [torch.randn(32, 4)], slots=2, repeats=1).effects)
        2
    """
    drawing = (lambda rng: histories) if isinstance(histories, Mapping) else histories
    measurement = Tomography(drawing, slots=slots, budget=budget, sample=sample)
    return measure(
        TomographyResult,
        measurement,
        source,
        probe,
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class Tomography(Measurement):
    name = "tomography"

    def __init__(
        self, histories: Histories, *, slots: int = 3, budget: int = 1024, sample: int | None = None
    ) -> None:
        check_count("slots", slots, 2)
        check_count("budget", budget)
        check_count("sample", 1 if sample is None else sample)
        if slots > MAX_SLOTS:
            raise InputError(f"slots may be at most {MAX_SLOTS}; make each history longer instead.")
        self.histories, self.slots, self.budget, self.sample = histories, slots, budget, sample

    def settings(self) -> dict[str, Any]:
        return {"slots": self.slots, "sample": self.sample}

    def phases(self, given: Any) -> Drawn:
        if not isinstance(given, Mapping) or len(given) < 2:
            raise InputError("Tomography needs a dict of two or more named lists of batches.")
        self._check_size(len(given))
        return {
            str(name): as_phase(batches, f"History {name!r}") for name, batches in given.items()
        }

    def _check_size(self, levels: int) -> None:
        least = 2 * factorial.term_count(levels, self.slots)
        if min(self.sample or levels**self.slots, levels**self.slots) > self.budget:
            raise InputError(
                f"{levels} histories in {self.slots} slots make {levels**self.slots:,} sequences, "
                f"and the budget is {self.budget:,}; pass sample= (from {least} up to the "
                "budget) for a random design, or raise budget=."
            )
        if self.sample and self.sample < min(least, levels**self.slots):
            raise InputError(
                f"sample must be at least {least} to fit the effects and interactions."
            )

    def design(self, levels: int) -> np.ndarray:
        """Sorted, so that sequences with one beginning are neighbours."""
        if not self.sample or self.sample >= levels**self.slots:
            return factorial.full_design(levels, self.slots)
        rng = np.random.default_rng(0)
        # One beginning gets every pair of endings, for the order effects.
        beginning = rng.integers(levels, size=self.slots - 2).tolist()
        chosen = {(*beginning, *ending) for ending in factorial.full_design(levels, 2).tolist()}
        while len(chosen) < self.sample:
            chosen.add(tuple(rng.integers(levels, size=self.slots).tolist()))
        return np.array(sorted(chosen))

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return [list(drawn)[slot % len(drawn)] for slot in range(self.slots)]

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        design = self.design(len(drawn))
        phases = sum(len(np.unique(design[:, : slot + 1], axis=0)) for slot in range(self.slots))
        steps = phases * max(map(len, drawn.values()))
        return Cost(steps, 2 * len(design), self.slots + len(drawn) ** 2, responses=len(design))

    def rows(self, run: Branches) -> list[Row]:
        names = list(run.drawn[0])
        design, responses = self.design(len(names)), []
        orders: dict[tuple[int, int], list[Figures]] = {}
        moved = np.zeros(len(run.repeats), dtype=bool)
        for ends in self._families(run, run.start, design, 0):
            limit = max(1024, TABLE_VALUES // len(design))
            responses += [run.engine.respond(state, limit) for state in ends.values()]
            swaps = [
                (x, y)
                for x, y in combinations(range(len(names)), 2)
                if {(x, y), (y, x)} <= set(ends)
            ]
            distances = (
                run.engine.compare([(ends[x, y], ends[y, x]) for x, y in swaps]) if swaps else []
            )
            for swap, figures in zip(swaps, distances, strict=True):
                orders.setdefault(swap, []).append(figures)
            if not moved.all():
                stalled = run.stalled([run.start] * len(ends), list(ends.values()), names[0])
                moved |= stalled == ""
        rows = self._terms(design, np.stack(responses, axis=1))
        for (x, y), readings in sorted(orders.items()):
            for metric in run.engine.metrics:
                value = np.mean([figures[metric] for figures in readings], axis=0)
                rows.append(_row("order", value, metric, pair=f"{names[x]} / {names[y]}"))
        return [{**row, "stalled": np.where(moved, "", stalled)} for row in rows]

    def _families(
        self, run: Branches, state: State, design: np.ndarray, slot: int
    ) -> Iterator[dict[tuple[int, int], State]]:
        """Depth first, to train each beginning once. Yields its ends by their last two slots."""
        names = list(run.drawn[0])

        def after(start: State, choice: int, at: int) -> State:
            return run.train([start], names[choice], key=f"slot {at}")[0]

        if slot < self.slots - 2:
            for choice in np.unique(design[:, slot]):
                rest = design[design[:, slot] == choice]
                yield from self._families(run, after(state, choice, slot), rest, slot + 1)
            return
        ends = {}
        for x in np.unique(design[:, -2]).tolist():
            middle = after(state, x, slot)
            ends.update(
                {
                    (x, y): after(middle, y, slot + 1)
                    for y in design[design[:, -2] == x, -1].tolist()
                }
            )
        yield ends

    def _terms(self, design: np.ndarray, tables: np.ndarray) -> list[Row]:
        finite = np.isfinite(tables).all(axis=(1, 2))
        tables[~finite] = 0
        sizes = [factorial.term_sizes(design, table) for table in tables]
        scores = np.array([factorial.held_out_r2(design, table) for table in tables])
        rows = []
        for term in sorted(sizes[0], key=lambda term: (len(term), [-slot for slot in term[::-1]])):
            value = np.where(finite, [size[term] for size in sizes], np.nan)
            kind = "effect" if len(term) == 1 else "interaction"
            rows.append(_row(kind, value, "rms", [self.slots - 1 - slot for slot in term[::-1]]))
        return rows + [
            _row("r2", np.where(finite, r2, np.nan), "r2", [lag]) for lag, r2 in enumerate(scores.T)
        ]


def _row(term: str, value: Any, metric: str, lags: Sequence[int] = (0, 1), pair: str = "") -> Row:
    where = {"term": term, "lag": lags[0], "other_lag": lags[-1], "pair": pair}
    return {**where, "metric": metric, "value": value}
