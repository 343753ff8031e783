"""Measuring while training, without changing the training."""

from collections.abc import Iterable
from typing import Any

from trainmem.engines.learner import Learner
from trainmem.engines.probe import materialised
from trainmem.errors import check_count
from trainmem.measure.backflow import backflow
from trainmem.measure.conditions import as_conditions
from trainmem.results.backflow import BackflowResult
from trainmem.runner.measurement import Histories
from trainmem.stats.intervals import NO_VERDICT


class Monitor:
    """Call it after each update, as `monitor(learner, step)`, and log the dict that it returns.

    Every `every` steps it runs `backflow` on the live learner, with the same draws each time;
    at other steps the dict is empty. `result` is the latest result in full.
    """

    def __init__(
        self,
        histories: Histories,
        probe: Any,
        *,
        every: int = 500,
        repeats: int = 4,
        conditions: str | Iterable[str] = ("carry", "transplant"),
    ) -> None:
        check_count("every", every)
        check_count("repeats", repeats)
        self._histories, self._probe = histories, materialised(probe)
        self._every, self._repeats, self._conditions = every, repeats, as_conditions(conditions)
        self.result: BackflowResult | None = None

    def due(self, step: int) -> bool:
        return step % self._every == 0

    def __call__(self, learner: Learner, step: int) -> dict[str, float]:
        if not self.due(step):
            return {}
        self.result = result = backflow(
            learner,
            self._histories,
            self._probe,
            repeats=self._repeats,
            conditions=self._conditions,
        )
        logged = {"trainmem/noise_floor": result.noise_floor[result.metric]}
        for row in result.summary.itertuples():
            # On a dashboard a figure loses its caveats, so one without a verdict is left out.
            if row.metric == result.metric and row.verdict != NO_VERDICT:
                ends = {"": row.mean, "_low": row.low, "_high": row.high}
                logged.update(
                    {f"trainmem/{row.condition}{e}": v for e, v in ends.items() if v == v}
                )
        return logged
