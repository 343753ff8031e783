"""How back-flow's estimate moves with the number of probe examples."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.measure.sensitivity.result import SensitivityResult
from trainmem.state.snapshot import State

MOST_SUBSETS = 16


def probe_sensitivity(
    source: Source,
    histories: Histories,
    probe: Any,
    *,
    sizes: Sequence[int] | None = None,
    seeds: Seeds = None,
    repeats: int = 16,
    metrics: Sequence[str] | None = None,
    engine: str = "auto",
    out: str | Path | None = None,
) -> SensitivityResult:
    """Measure Δ under `carry` on disjoint random subsets of the probe.

    All come from the same training, so this costs no more than `backflow`.

    Args:
        source: A function `build(seed)` that returns a trained `Learner`, or one `Learner`.
        histories: `histories(rng)` returns three lists of batches: A, A′ and B.
        probe: The held-out batches, or a `Dataset`, that predictions are compared on.
        sizes: Examples in a subset. By default they halve from the whole probe to a sixteenth.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Fresh draws of the histories for each seed.
        metrics: Any of "tv", "js", "hellinger" and "rms". The first makes the headline.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result whose `summary` has Δ for each size, and its `spread` between subsets.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> rows = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randint(3, (400,)))
        >>> histories, probe = tm.histories.rows(rows), [torch.randn(32, 4)]
        >>> result = tm.probe_sensitivity(learner, histories, probe, sizes=[8], repeats=2)
        >>> int(result.summary["subsets"][0])
        4
    """
    return measure(
        SensitivityResult,
        Sensitivity(histories, sizes=sizes),
        source,
        probe,
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
        metrics=metrics,
    )


class Sensitivity(Measurement):
    name = "probe_sensitivity"

    def __init__(self, histories: Histories, *, sizes: Sequence[int] | None = None) -> None:
        for size in sizes or ():
            check_count("A size", size)
        self.histories, self.sizes = histories, [int(size) for size in sizes or ()]

    def settings(self) -> dict[str, Any]:
        return {"sizes": self.sizes}

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        return Cost(sum(map(len, drawn.values())) + len(drawn["b"]), 4, 5)

    def _subsets(self, run: Branches) -> Iterator[tuple[int, int, np.ndarray]]:
        """Whole examples go into a subset, never single tokens."""
        numbered, count = [], 0
        for chunk in run.engine.probe:
            _, codes = np.unique(chunk.examples, return_inverse=True)
            numbered.append(codes + count)
            count += int(codes.max()) + 1
        if max(self.sizes, default=0) > count:
            raise InputError(f"The probe has {count} examples, so no size can exceed that.")
        place = np.random.default_rng(0).permutation(count)[np.concatenate(numbered)]
        for size in sorted({count, *(self.sizes or (max(1, count >> n) for n in range(5)))}):
            for subset in range(min(MOST_SUBSETS, count // size)):
                yield size, subset, place // size == subset

    def rows(self, run: Branches) -> list[Row]:
        subsets = list(self._subsets(run))
        a, a_prime = run.diverge()
        end, end_prime = run.train([a, a_prime], "b")
        d1, d2 = run.engine.compare([(a, a_prime), (end, end_prime)], by_row=True)
        stalled = run.stalled([a, a_prime], [end, end_prime], "b")
        return [
            {
                **{"size": size, "subset": subset, "metric": metric},
                "delta": (d2[metric] - d1[metric])[:, rows].mean(axis=1),
                "stalled": stalled,
            }
            for metric in run.engine.metrics
            for size, subset, rows in subsets
        ]
