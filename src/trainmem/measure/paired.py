"""What the measurements of held-out loss share: branches scored step by step, in pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.learner.engine import ScoringPlan, has_losses
from trainmem.learner.learner import OnBatch, check_takes_model_and_batch
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Phase, window
from trainmem.learner.scoring import ByBatch, CrossEntropy, Scorer, size_of
from trainmem.measure.results.excess import EXCESS_PARTS
from trainmem.measure.runner.measurement import Branches, Drawn, Histories, Measurement, Row
from trainmem.state.snapshot import State

# The placebo is an identical rerun. So few steps are enough to expose state outside the Learner.
PLACEBO_STEPS = 10
PLACEBO = "placebo"
POINTS = 1000


def readings(steps: int, points: int) -> list[int]:
    """The steps after which to evaluate: all, or `points` that lie closer at the start."""
    if steps <= points:
        return list(range(1, steps + 1))
    extra = np.geomspace(steps - points + 1, 1, points)[::-1] - 1
    return (np.arange(1, points + 1) + extra.round().astype(int)).tolist()


def scorer_for(
    loop: LoopEngine, batches: Sequence[Any] | None = None, metric: OnBatch | None = None
) -> Scorer:
    """For the metric, or else the loss, on these batches or else the probe."""
    learner, chunks = loop.learner, loop.examine(batches)[0] if batches else loop.probe
    scorer: Scorer
    if metric is not None:
        given = batches or loop.probe_batches
        scorer = ByBatch(learner, metric, given, list(map(size_of, given)))
    elif not has_losses(chunks):
        raise InputError(
            "The loss could not be computed on a probe; give it labelled batches of the kind that "
            "training uses."
        )
    elif any(chunk.labels is None for chunk in chunks):
        sizes = [len(chunk.examples) for chunk in chunks]
        scorer = ByBatch(learner, learner.loss, [chunk.batch for chunk in chunks], sizes)
    else:
        scorer = CrossEntropy(learner, chunks, loop.outputs)
    if isinstance(scorer, ByBatch):
        with loop.probing(loop.base):
            scorer.add_parts(learner.model)
    scorer.changes_nothing = not loop.changed_by(scorer)
    return scorer


class Paired(Measurement):
    may_fuse = True  # see `ScoringPlan`

    def __init__(self, histories: Histories, metric: OnBatch | None, points: int) -> None:
        check_count("points", points)
        check_takes_model_and_batch("metric", metric)
        self.histories, self.metric, self.points = histories, metric, points
        self.lengths: set[int] = set()

    def settings(self) -> dict[str, Any]:
        name = getattr(self.metric, "__name__", "metric").replace("<lambda>", "metric")
        return {"metric": self.metric and name, "points": self.points}

    def count_in_updates(self, accumulate: int) -> None:
        super().count_in_updates(accumulate)
        if hasattr(self.histories, "accumulated"):
            self.lengths = set()

    def with_placebo(self, drawn: Drawn) -> Drawn:
        self.lengths.update(map(len, drawn.values()))
        if len(self.lengths) > 1:
            raise InputError(
                f"One run has {min(self.lengths)} batches and another {max(self.lengths)}; losses "
                "are compared step by step, so give them all the same number."
            )
        return {**drawn, PLACEBO: window(next(iter(drawn.values())), 0, PLACEBO_STEPS)}

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return [PLACEBO]

    def prepare(self, loop: LoopEngine) -> list[str]:
        self.scorers = [scorer_for(loop, metric=self.metric)]
        return []

    @property
    def steps(self) -> list[int]:
        """In batches."""
        size = self.per_step(max(self.lengths))
        return [size * step for step in readings(max(self.lengths) // size, self.points)]

    def losses(
        self, run: Branches, state: State, phases: Sequence[Phase], key: str = "b"
    ) -> np.ndarray:
        """Shape: (repeats, evaluated steps, the whole probe's loss and then each part's)."""
        watch = ScoringPlan(self.scorers, self.steps, may_fuse=self.may_fuse)
        return run.track(state, phases, key, watch)[0][:, :, 0]

    def reference(
        self, run: Branches, phases: Sequence[Phase], name: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The unchanged state's losses, and for each repeat a reason if its weights never moved."""
        table, stalled = self.scored(run, run.start, phases, self.steps, "b", name)
        return table[:, :, 0], stalled

    def scored(
        self,
        run: Branches,
        state: State,
        phases: Sequence[Phase],
        steps: list[int],
        key: str,
        name: str,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The table of `Engine.track`, and for each repeat a reason if its weights never moved."""
        watch = ScoringPlan(self.scorers, steps, end=True, may_fuse=self.may_fuse)
        table, end = run.track(state, phases, key, watch)
        assert end is not None
        return table, run.stalled([run.start], [end], name)

    def row(self, losses: np.ndarray, reference: np.ndarray) -> Row:
        whole, *parts = np.moveaxis(losses - reference, -1, 0)
        return {
            "step": np.array([self.steps]) // self.per_step(max(self.lengths)),
            **{"loss": losses[..., 0], "reference": reference[..., 0], "excess": whole},
            **dict(zip(EXCESS_PARTS, parts, strict=True)),
        }
